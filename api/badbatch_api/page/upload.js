// The form for a new job. A log alone is explained, with no job.

import { h, show } from "./dom.js";
import { dropZone } from "./drop-zone.js";
import { explanationOf } from "./explain.js";
import { field, moreOptions, textsOf } from "./fields.js";
import { Parts } from "./parts.js";
import { dismiss, refuse, send } from "./transfer.js";
import { prose } from "./widgets.js";

const TWO_LOGS = {
  message: "There are two logs: a file, and the pasted text.",
  remedy: "Remove the file, or clear the text.",
};
const LOG = {
  name: "log",
  label: "Or paste an error log",
  example: "RuntimeError: CUDA error: …",
  control: "textarea",
};
const HOW_TO_SAVE = 'torch.save({"model": model, "inputs": batch}, "bundle.pt")';

/** The caller keeps the view, so that the chosen files are still there after a look at a job. */
export function uploadView() {
  return [
    h("h1", "Find the value that broke your batch"),
    h("p.soft", "Get the smallest input that still fails, its cause, and a test that shows it."),
    uploadForm(),
    h(
      "section.card",
      h("h2", "No bundle yet?"),
      h("p", "A bundle is one file with your model and the batch that it fails on."),
      h("p", prose("`badbatch run train.py` catches the failure and writes one. Or save it:")),
      h("pre.command", HOW_TO_SAVE),
    ),
  ];
}

function uploadForm() {
  const parts = new Parts();
  const zone = dropZone(
    parts,
    "Drop a bundle here, with its code and log",
    "or choose files: bundle.pt, model.py, train.log. A folder will do, such as badbatch-out",
  );
  const button = h("button.primary", "Shrink");
  const fields = h("fieldset", zone, field(LOG), moreOptions(), button);
  const form = h("form.card", { onsubmit, oninput: onChange }, fields);
  const explanation = h("div");
  const pasted = () => form.elements.log.value.trim();
  const loneLog = () => !parts.having("bundle") && (pasted() || parts.having("log"));
  let explained;

  function onChange() {
    show(button, loneLog() ? "Explain the log" : "Shrink");
    if (loneLog() !== explained) show(explanation);
  }

  async function onsubmit(event) {
    event.preventDefault();
    dismiss();
    if (pasted() && parts.having("log")) return refuse(TWO_LOGS);
    if (loneLog()) return show(explanation, explanationOf((explained = loneLog())));
    const texts = textsOf(form);
    fields.disabled = true;
    if (await send(texts, parts)) {
      form.reset();
      parts.remove(...parts.all);
    }
    fields.disabled = false;
    button.focus({ preventScroll: true });
  }

  parts.addEventListener("change", onChange);
  return [form, explanation];
}
