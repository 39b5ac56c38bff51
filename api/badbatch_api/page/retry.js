// Runs a job again with a file or an option added, and with no new upload.

import { h } from "./dom.js";
import { dropZone } from "./drop-zone.js";
import { moreOptions, textsOf } from "./fields.js";
import { send } from "./transfer.js";

export function retryForm(job) {
  const files = dropZone("Drop what is missing here", "or choose files");
  function onsubmit(event) {
    event.preventDefault();
    send([["from_job", job.id], ...textsOf(event.target)], files.parts());
  }
  return h(
    "form.card.retry",
    { onsubmit },
    h("h2", "Try again"),
    h("p.soft", "The server still has this job's files and options. Add only what should change."),
    files.shown(),
    moreOptions(),
    h("button.primary", "Run again"),
  );
}
