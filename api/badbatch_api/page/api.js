// Calls the HTTP API. `server` emits "reached", "unreachable" and "unauthorized".

import { token } from "./session.js";

export const JOBS = "/v1/jobs";
const OUTAGES = [502, 503, 504];
export const server = new EventTarget();

class Refusal extends Error {
  constructor(status, { message, remedy }) {
    super(message);
    Object.assign(this, { status, remedy });
  }

  get passing() {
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

/** Calls `step` until it returns false or `signal` aborts. It outlasts a server's restart. */
export async function poll(step, milliseconds, signal) {
  while (!signal.aborted) {
    try {
      if ((await step()) === false) return;
    } catch (error) {
      if (!error.passing && !signal.aborted) throw error;
    }
    await new Promise((resolve) => setTimeout(resolve, milliseconds));
  }
}

/** Resolves to the new job, or to null if aborted. Only XMLHttpRequest reports upload progress. */
export function submit(form, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const call = new XMLHttpRequest();
    call.open("POST", JOBS);
    call.responseType = "json";
    call.setRequestHeader("Authorization", authorization());
    call.upload.onprogress = ({ loaded, total }) => onProgress(loaded, total);
    call.onload = () =>
      call.status === 202 ? resolve(call.response) : reject(refusal(call.status, call.response));
    call.onerror = () => reject(unreachable());
    call.onabort = () => resolve(null);
    signal.addEventListener("abort", () => call.abort());
    call.send(form);
  });
}
