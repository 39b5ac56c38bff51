// Collects files, and guesses from each one's name which part of the job it is.

import { h } from "./dom.js";
import { bytes } from "./format.js";

const PARTS = ["bundle", "code", "log", "model", "state"];

export function dropZone(signal) {
  const chosen = new Map(); // File -> the name of its part
  const list = h("ul.files");
  const picker = h("input.unseen", { type: "file", multiple: true, onchange: pick });
  const zone = h(
    "label.drop",
    picker,
    h("strong", "Drop a bundle here, with its code and log"),
    h("span.soft", "or choose files: bundle.pt, model.py or a zip, train.log"),
  );

  function guess({ name }) {
    if (/\.(py|zip)$/i.test(name)) return "code";
    if (/\.(log|txt|out|err)$/i.test(name)) return "log";
    return name.endsWith(".safetensors") ? "state" : "bundle";
  }

  function add(files) {
    for (const file of files) {
      chosen.set(file, guess(file));
      list.append(entry(file));
    }
  }

  function pick() {
    add(picker.files);
    picker.value = "";
  }

  function entry(file) {
    const onchange = ({ target }) => chosen.set(file, target.value);
    const options = PARTS.map((part) => h("option", { selected: part === chosen.get(file) }, part));
    const onclick = () => {
      chosen.delete(file);
      item.remove();
      picker.focus();
    };
    const item = h(
      "li",
      h("span.name", file.name),
      h("span.soft", bytes(file.size)),
      h("select", { "aria-label": `What ${file.name} is`, onchange }, options),
      h("button.quiet", { type: "button", "aria-label": `Remove ${file.name}`, onclick }, "Remove"),
    );
    return item;
  }

  // The whole window takes a drop: on a near miss, the browser would open the file instead.
  function onDrag(event) {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    zone.classList.toggle("over", event.type === "dragover");
    if (event.type === "drop") add(event.dataTransfer.files);
  }
  for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, onDrag, { signal });

  return { element: h("div", zone, list), chosen };
}
