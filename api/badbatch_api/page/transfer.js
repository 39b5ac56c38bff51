// Uploads a job. Its progress and its refusal stand above every view, so they outlast a change of it.

import { h, show } from "./dom.js";
import { bytes } from "./format.js";
import { requireUnchanged, sizeOf } from "./parts.js";
import { account } from "./session.js";
import { submit } from "./submit.js";
import { problem } from "./widgets.js";

const NO_BUNDLE = {
  message: "There is no bundle yet.",
  remedy: "Add the file that holds the failing batch. If it is listed, choose “bundle” in its menu.",
};

const outlet = document.querySelector("#transfer");
let running = null; // stops the upload that is under way

addEventListener("beforeunload", (event) => running && event.preventDefault());

/** Takes away what an upload that has ended left on the screen. */
export const dismiss = () => running || show(outlet);

export function cancelUpload() {
  running?.abort();
  show(outlet);
}

const notice = (content) => h("div.row", content, h("button.quiet", { onclick: dismiss }, "Dismiss"));

export function refuse(error) {
  if (!running) show(outlet, notice(problem(error)));
  outlet.scrollIntoView({ block: "nearest" });
}

/** `texts` holds `[name, text]` pairs, and `parts` is a `Parts`. Resolves to whether a job was made. */
export async function send(texts, parts) {
  if (running || !parts.having("bundle")) {
    refuse(NO_BUNDLE);
    return false;
  }
  const [from, files, { signal }] = [location.hash, parts.toSend, (running = new AbortController())];
  try {
    const job = await upload([...texts, ...parts.roleTexts], files, signal).finally(() => (running = null));
    const link = h("a", { href: `#job=${job.id}`, onclick: dismiss }, "Open it");
    const hasLeft = location.hash !== from;
    show(outlet, hasLeft && notice(h("p", `${job.name} is uploaded. `, link)));
    if (!hasLeft) location.hash = `job=${job.id}`;
    return true;
  } catch (error) {
    const reason = await requireUnchanged(files).then(() => error, (changed) => changed);
    if (!signal.aborted) refuse(reason);
    return false;
  }
}

async function upload(texts, files, signal) {
  requireRoom(files);
  const bar = h("progress", { "aria-label": "Upload" });
  const text = h("span", "Reading the files");
  const cancel = h("button", { type: "button", onclick: cancelUpload }, "Cancel upload");
  show(outlet, bar, h("div.row", text, cancel));
  cancel.focus();
  function onProgress(value, max) {
    Object.assign(bar, { max, value });
    show(text, `Uploading: ${bytes(value)} of ${bytes(max)}`);
  }
  return submit(texts, files, onProgress, signal);
}

function requireRoom(files) {
  const size = files.reduce((sum, part) => sum + sizeOf(part), 0);
  if (size > account.max_upload) {
    const message = `The files have ${bytes(size)}. This server takes ${bytes(account.max_upload)}.`;
    throw { message, remedy: "Run `badbatch shrink` on the machine that has them." };
  }
}
