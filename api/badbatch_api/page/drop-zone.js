// Collects files and folders, and lets the user say which part of the job each one is.

import { h, show } from "./dom.js";
import { bytes } from "./format.js";
import { KINDS, entriesOf, ofFile, ofFolder } from "./parts.js";
import { problem } from "./widgets.js";

let latest; // takes what is dropped, while it is on the page

export function dropZone(title, hint) {
  const chosen = new Map(); // name -> part
  const [list, refusals] = [h("ul.files"), h("div")];
  const picker = h("input.unseen", { type: "file", multiple: true, onchange: pick });
  const zone = h("label.drop", picker, h("strong", title), h("span.soft", hint));
  const folder = h("button", { type: "button", onclick: pickFolder }, "Choose a folder");
  const parts = () => [...chosen.values()];
  const draw = () => show(list, parts().map(entry));

  function add(part) {
    chosen.set(part.name, part);
    draw();
  }

  function addFile(file) {
    const others = parts().filter(({ name }) => name !== file.name);
    add(ofFile(file, others));
  }

  async function addFolder(name, entries) {
    try {
      add(ofFolder(name, await entries));
      show(refusals);
    } catch (error) {
      show(refusals, problem(error));
    }
  }

  function pick() {
    [...picker.files].forEach(addFile);
    picker.value = "";
  }

  function pickFolder() {
    function onchange({ target }) {
      const entries = [...target.files].map((file) => [file.webkitRelativePath, file]);
      if (entries.length > 0) addFolder(entries[0][0].split("/")[0], entries);
    }
    h("input", { type: "file", webkitdirectory: true, onchange }).click();
  }

  function take({ items }) {
    for (const item of [...items].filter(({ kind }) => kind === "file")) {
      const found = item.webkitGetAsEntry();
      if (found?.isDirectory) addFolder(found.name, entriesOf(found));
      else addFile(item.getAsFile());
    }
  }

  function entry(part) {
    const onchange = ({ target }) => (part.kind = target.value);
    const option = ([value, label]) => h("option", { value, selected: value === part.kind }, label);
    const onclick = () => {
      chosen.delete(part.name);
      draw();
      picker.focus();
    };
    const about = { "aria-label": `What ${part.name} is`, onchange };
    return h(
      "li",
      h("span.name", part.name),
      h("span.soft", bytes(part.size)),
      h("select", about, Object.entries(KINDS).map(option)),
      h("button.quiet", { type: "button", "aria-label": `Remove ${part.name}`, onclick }, "Remove"),
    );
  }

  function clear() {
    chosen.clear();
    draw();
  }

  const element = h("div", zone, folder, refusals, list);
  const shown = () => ((latest = { zone, take }), element);
  return { shown, parts, clear };
}

// The whole window takes a drop: on a near miss, the browser would open the file instead.
function onDrag(event) {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  if (!latest?.zone.isConnected) return;
  latest.zone.classList.toggle("over", event.type === "dragover");
  if (event.type === "drop") latest.take(event.dataTransfer);
}
for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, onDrag);
