// The form for a new job, and its upload.

import { submit } from "./api.js";
import { h, show } from "./dom.js";
import { dropZone } from "./drop-zone.js";
import { bytes } from "./format.js";
import { OPTIONS } from "./options.js"; // not a file: the server generates it
import { problem, prose } from "./widgets.js";

const NO_BUNDLE = {
  message: "There is no bundle yet.",
  remedy: "Add the file that holds the model and its failing batch.",
};
// These two parts may be files or text, so they are not among the options.
const FACTORY = {
  name: "model",
  label: "Model factory",
  example: "package.module:factory",
  control: "input",
};
const LOG = {
  name: "log",
  label: "Error log, as text",
  example: "RuntimeError: CUDA error: …",
  control: "textarea",
};
const HOW_TO_SAVE = 'torch.save({"model": model, "inputs": batch}, "bundle.pt")';

export function uploadView(signal) {
  const { element: files, chosen } = dropZone(signal);
  const send = h("button.primary", "Shrink");
  const fields = h("fieldset", files, options(), send);
  const outlet = h("div");

  async function onsubmit(event) {
    event.preventDefault();
    if (![...chosen.values()].includes("bundle")) return show(outlet, problem(NO_BUNDLE));
    const body = parts(event.target, chosen);
    fields.disabled = true;
    try {
      const job = await upload(body, outlet);
      show(outlet);
      if (job && !signal.aborted) location.hash = `job=${job.id}`;
    } catch (error) {
      show(outlet, problem(error));
    }
    fields.disabled = false;
    send.focus();
  }

  return [
    h("h1", "Find the value that broke your batch"),
    h("p.soft", "Get the smallest input that still fails, its cause, and a test that shows it."),
    h("form.card", { onsubmit }, fields, outlet),
    h(
      "section.card",
      h("h2", "No bundle yet?"),
      h("p", prose("`badbatch run train.py` catches the failure and writes one. Or save it:")),
      h("pre", { tabindex: 0 }, HOW_TO_SAVE),
    ),
  ];
}

const optionsWith = (control) => OPTIONS.filter((option) => option.control === control);

function options() {
  const field = ({ label, name, example: placeholder, control: tag }) =>
    h("label", label, h(tag, { name, placeholder, spellcheck: "false", autocapitalize: "off" }));
  const tick = ({ label, name, example: value }) =>
    h("label.tick", h("input", { type: "checkbox", name, value }), label);
  return h(
    "details",
    h("summary", "More options"),
    h(
      "div.options",
      [FACTORY, ...optionsWith("input"), ...optionsWith("textarea"), LOG].map(field),
      optionsWith("checkbox").map(tick),
    ),
  );
}

function parts(form, files) {
  const body = new FormData();
  for (const [name, value] of new FormData(form)) {
    const repeats = optionsWith("textarea").some((option) => option.name === name);
    const texts = repeats ? value.split("\n") : [value];
    for (const text of texts) if (text.trim()) body.append(name, text);
  }
  for (const [file, name] of files) body.append(name, file);
  return body;
}

function upload(body, outlet) {
  const stop = new AbortController();
  const bar = h("progress", { "aria-label": "Upload" });
  const text = h("span", "Uploading");
  const cancel = h("button", { type: "button", onclick: () => stop.abort() }, "Cancel upload");
  show(outlet, bar, h("div.row", text, cancel));
  cancel.focus();
  function onProgress(value, max) {
    Object.assign(bar, { max, value });
    show(text, `Uploading: ${bytes(value)} of ${bytes(max)}`);
  }
  return submit(body, onProgress, stop.signal);
}
