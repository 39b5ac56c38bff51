// Uploads a job. Its progress and its refusal stand above every view, so they outlast a change of it.

import { submit } from "./api.js";
import { h, show } from "./dom.js";
import { bytes } from "./format.js";
import { contentOf, requireUnchanged } from "./parts.js";
import { account } from "./session.js";
import { problem } from "./widgets.js";

const outlet = document.querySelector("#transfer");
let isBusy = false;

const dismiss = () => h("button.quiet", { onclick: () => show(outlet) }, "Dismiss");

export function refuse(error) {
  show(outlet, h("div.row", problem(error), dismiss())).scrollIntoView({ block: "nearest" });
}

/** `texts` holds `[name, text]` pairs. Resolves to whether a job was made. */
export async function send(texts, parts) {
  if (isBusy) return false;
  const from = location.hash;
  isBusy = true;
  try {
    const job = await upload(texts, parts);
    const link = job && h("a", { href: `#job=${job.id}`, onclick: () => show(outlet) }, "Open it");
    const hasLeft = job && location.hash !== from;
    show(outlet, hasLeft && h("div.row", h("p", `${job.name} is uploaded. `, link), dismiss()));
    if (job && !hasLeft) location.hash = `job=${job.id}`;
    return Boolean(job);
  } catch (error) {
    refuse(await requireUnchanged(parts).then(() => error, (changed) => changed));
    return false;
  } finally {
    isBusy = false;
  }
}

async function upload(texts, parts) {
  requireSendable(parts);
  const [stop, body] = [new AbortController(), new FormData()];
  const bar = h("progress", { "aria-label": "Upload" });
  const text = h("span", "Reading the files");
  const cancel = h("button", { type: "button", onclick: () => stop.abort() }, "Cancel upload");
  show(outlet, bar, h("div.row", text, cancel));
  cancel.focus();
  for (const pair of texts) body.append(...pair);
  for (const part of parts) body.append(part.kind, await contentOf(part), part.name);
  function onProgress(value, max) {
    Object.assign(bar, { max, value });
    show(text, `Uploading: ${bytes(value)} of ${bytes(max)}`);
  }
  return stop.signal.aborted ? null : submit(body, onProgress, stop.signal);
}

function requireSendable(parts) {
  const size = parts.reduce((sum, part) => sum + part.size, 0);
  if (size > account.max_upload) {
    const message = `The files have ${bytes(size)}. This server takes ${bytes(account.max_upload)}.`;
    throw { message, remedy: "Run `badbatch shrink` on the machine that has them." };
  }
  for (const part of parts) {
    const twin = parts.find(({ kind }) => kind === part.kind);
    if (twin !== part && part.kind !== "code") {
      const message = `${twin.name} and ${part.name} are marked as the same part of the job.`;
      throw { message, remedy: "Change the menu beside one of them, or remove it." };
    }
  }
}
