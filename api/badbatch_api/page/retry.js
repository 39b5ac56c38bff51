// Runs a job again with other files or options, and with no new upload of those that it has.

import { h } from "./dom.js";
import { dropZone } from "./drop-zone.js";
import { keptOptions, moreOptions, textsOf } from "./fields.js";
import { Parts } from "./parts.js";
import { send } from "./transfer.js";

export function retryForm(job) {
  const parts = new Parts(job.parts);
  function onsubmit(event) {
    event.preventDefault();
    send([["from_job", job.id], ...textsOf(event.target)], parts);
  }
  return h(
    "form.card.retry",
    { onsubmit },
    h("h2", "Try again"),
    h("p.soft", "The server still has this job's files and options. Change only what should differ."),
    dropZone(parts, "Drop what is missing here", "or choose files"),
    keptOptions(job.options),
    moreOptions(),
    h("button.primary", "Run again"),
  );
}
