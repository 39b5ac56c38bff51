// The form for a new job. A log alone is explained, with no job.

import { request } from "./api.js";
import { h, show } from "./dom.js";
import { dropZone } from "./drop-zone.js";
import { field, moreOptions, textsOf } from "./fields.js";
import { requireUnchanged } from "./parts.js";
import { refuse, send } from "./transfer.js";
import { facts, prose } from "./widgets.js";

const NO_BUNDLE = {
  message: "There is no bundle yet.",
  remedy: "Add the file that holds the model and its failing batch, or an error log to explain.",
};
const LOG = {
  name: "log",
  label: "Or paste an error log",
  example: "RuntimeError: CUDA error: …",
  control: "textarea",
};
const HOW_TO_SAVE = 'torch.save({"model": model, "inputs": batch}, "bundle.pt")';

// Made once, so that the chosen files are still there after a look at another job.
const files = dropZone(
  "Drop a bundle here, with its code and log",
  "or choose files: bundle.pt, model.py or a project's folder, train.log",
);
const button = h("button.primary", "Shrink");
const fields = h("fieldset", files.shown(), field(LOG), moreOptions(), button);
const form = h("form.card", { onsubmit, oninput: label }, fields);
const explanation = h("div");
new MutationObserver(label).observe(fields.querySelector(".files"), { childList: true });

export function uploadView() {
  files.shown();
  return [
    h("h1", "Find the value that broke your batch"),
    h("p.soft", "Get the smallest input that still fails, its cause, and a test that shows it."),
    form,
    explanation,
    h(
      "section.card",
      h("h2", "No bundle yet?"),
      h("p", "A bundle is one file with your model and the batch that it fails on."),
      h("p", prose("`badbatch run train.py` catches the failure and writes one. Or save it:")),
      h("pre.command", HOW_TO_SAVE),
    ),
  ];
}

export function clearUpload() {
  files.clear();
  form.reset();
  show(explanation);
}

const has = (kind) => files.parts().find((part) => part.kind === kind);
const loneLog = () => !has("bundle") && (has("log")?.file ?? form.elements.log.value.trim());

function label() {
  show(button, loneLog() ? "Explain the log" : "Shrink");
}

async function onsubmit(event) {
  event.preventDefault();
  if (loneLog()) return explain(loneLog()).catch(refuse);
  if (!has("bundle")) return refuse(NO_BUNDLE);
  const texts = textsOf(form);
  fields.disabled = true;
  if (await send(texts, files.parts())) clearUpload();
  fields.disabled = false;
  button.focus();
}

async function explain(log) {
  await requireUnchanged(files.parts());
  const body = new FormData();
  body.append("log", log);
  const { error, lines, command, purpose } = await (
    await request("/v1/explain", { method: "POST", body })
  ).json();
  const rows = lines.map(({ label, text }) => [label, label === "Assert" ? text : prose(text)]);
  const next = h("p", h("strong", "Next: "), `this command ${purpose}.`);
  const card = [h("h2.cause", error), facts(rows), next, h("pre.command", command)];
  show(explanation, h("section.card", { role: "status" }, card)).scrollIntoView();
}
