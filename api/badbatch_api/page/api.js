// Calls the HTTP API. `server` emits "reached", "unreachable" and "unauthorized".

import { token } from "./session.js";

export const JOBS = "/v1/jobs";
const OUTAGES = [0, 502, 503, 504]; // 0 stands for no answer
const RETRY_MS = 1000;
export const server = new EventTarget();

class Refusal extends Error {
  constructor(status, { code, message, remedy }) {
    super(message);
    Object.assign(this, { status, code, remedy });
  }

  get isTemporary() {
    return this.status === 0 || this.status >= 500;
  }
}

const announce = (name) => server.dispatchEvent(new Event(name));

function unreachable() {
  const remedy = "Check that `badbatch serve` is running, and try again.";
  return new Refusal(0, { message: "The server does not answer.", remedy });
}

function refusal(status, body) {
  if (status === 401) announce("unauthorized");
  const fromProxy = { message: `The server answered with status ${status}.`, remedy: "Try again." };
  return new Refusal(status, body?.error ?? fromProxy);
}

// A header cannot hold every character that can be pasted. Such a token is simply wrong.
const authorization = () => `Bearer ${token()?.replace(/[^ -~]/g, "?")}`;

export async function request(url, options = {}) {
  const headers = url.startsWith("/v1/") ? { Authorization: authorization() } : {};
  const answer = await fetch(url, { ...options, headers, cache: "no-store" }).catch((error) => {
    if (options.signal?.aborted) throw error;
    announce("unreachable");
    throw unreachable();
  });
  announce(OUTAGES.includes(answer.status) ? "unreachable" : "reached");
  if (!answer.ok) throw refusal(answer.status, await answer.json().catch(() => null));
  return answer;
}

export const get = async (url, signal) => (await request(url, { signal })).json();

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Calls `step` until it returns false or `signal` aborts. It outlasts a server's restart. */
export async function poll(step, milliseconds, signal) {
  while (!signal.aborted) {
    try {
      if ((await step()) === false) return;
    } catch (error) {
      if (!error.isTemporary && !signal.aborted) throw error;
    }
    await pause(milliseconds);
  }
}

/** Resolves to what `call` does, and repeats it for as long as the server is out of reach. */
export async function outlasting(call, signal) {
  for (;;) {
    signal.throwIfAborted();
    try {
      return await call();
    } catch (error) {
      if (!OUTAGES.includes(error.status)) throw error;
    }
    await pause(RETRY_MS);
  }
}

/** Resolves to the answer's JSON. Only XMLHttpRequest reports how many bytes it has sent. */
export function transmit(method, url, body, onProgress, signal) {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const call = new XMLHttpRequest();
    call.open(method, url);
    call.responseType = "json";
    call.setRequestHeader("Authorization", authorization());
    call.upload.onprogress = ({ loaded }) => onProgress(loaded);
    call.onload = () =>
      call.status < 300 ? resolve(call.response) : reject(refusal(call.status, call.response));
    call.onerror = () => reject(unreachable());
    call.onabort = () => reject(signal.reason);
    const abort = () => call.abort();
    signal.addEventListener("abort", abort);
    call.onloadend = () => signal.removeEventListener("abort", abort);
    call.send(body);
  });
}
