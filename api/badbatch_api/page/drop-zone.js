// Collects the files and folders that the user drops or chooses.

import { h, show } from "./dom.js";
import { entriesOf, ofFolder } from "./folders.js";
import { partList } from "./part-list.js";
import { ofFile } from "./parts.js";
import { problem } from "./widgets.js";

const takers = new WeakMap(); // for each zone, the function that takes what is dropped

export function dropZone(parts, title, hint) {
  const status = h("div");
  const picker = h("input.unseen", { type: "file", multiple: true, onchange: pick });
  const zone = h("label.drop", picker, h("strong", title), h("span.soft", hint));
  const folder = h("button", { type: "button", onclick: pickFolder }, "Choose a folder");

  async function addFolder(name, entries) {
    const reading = h("p.soft", `Reading the folder ${name}…`);
    status.append(reading);
    try {
      for (const part of await ofFolder(name, await entries)) parts.add(part);
      reading.remove();
    } catch (error) {
      reading.replaceWith(problem(error));
    }
  }

  function pick() {
    show(status);
    for (const file of picker.files) parts.add(ofFile(file));
    picker.value = "";
  }

  function pickFolder() {
    function onchange({ target }) {
      show(status);
      const entries = [...target.files].map((file) => ({ path: file.webkitRelativePath, file }));
      if (entries.length > 0) addFolder(entries[0].path.split("/")[0], entries);
    }
    h("input", { type: "file", webkitdirectory: true, onchange }).click();
  }

  takers.set(zone, ({ items }) => {
    show(status);
    for (const item of [...items].filter(({ kind }) => kind === "file")) {
      const found = item.webkitGetAsEntry();
      if (found?.isDirectory) addFolder(found.name, entriesOf(found));
      else parts.add(ofFile(item.getAsFile()));
    }
  });
  return h("div", zone, folder, status, partList(parts, () => picker.focus()));
}

// The whole window takes a drop: on a near miss, the browser would open the file instead.
function onDrag(event) {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  const zone = document.querySelector(".drop:has(:enabled)");
  zone?.classList.toggle("over", event.type === "dragover");
  if (!zone || event.type !== "drop") return;
  takers.get(zone)(event.dataTransfer);
  zone.scrollIntoView({ block: "nearest" });
}
for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, onDrag);
