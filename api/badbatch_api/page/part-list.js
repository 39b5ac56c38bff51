// Lists the files of a job, and lets the user remove one or change its role.

import { h, show } from "./dom.js";
import { bytes, counted, listed } from "./format.js";
import { sizeOf } from "./parts.js";
import { NONE, ROLES } from "./roles.js";

const MAX_UNNAMED = 50; // of a project's files that its code does not name, which may be a data set

/** `onRemoved` must move the focus, whose button is gone. */
export function partList(parts, onRemoved) {
  const list = h("ul.files");
  const rows = new WeakMap(); // a row is made once, so that it keeps the focus

  function draw() {
    const wanted = parts.all.map((part) => {
      if (!rows.has(part)) rows.set(part, row(part));
      rows.get(part).querySelector("select").value = part.role;
      rows.get(part).classList.toggle("left-out", part.role === NONE);
      return rows.get(part);
    });
    for (const each of [...list.children]) if (!wanted.includes(each)) each.remove();
    list.append(...wanted.filter((each) => each.parentNode !== list));
  }

  function row(part) {
    const onchange = ({ target }) => parts.assign(part, target.value);
    const onclick = () => {
      parts.remove(part);
      onRemoved();
    };
    const options = Object.entries(ROLES).map(([value, label]) => h("option", { value }, label));
    const size = h("span.soft.size");
    const measure = () => show(size, part.id === undefined ? bytes(sizeOf(part)) : "on the server");
    measure();
    return h(
      "li",
      h("span.name", part.name),
      size,
      h("select", { "aria-label": `What ${part.name} is`, onchange }, options),
      h("button.quiet", { type: "button", "aria-label": `Remove ${part.name}`, onclick }, "Remove"),
      h("p.hint", "It is not used unless you say in its menu what it is."),
      part.extras?.length > 0 && contents(part, measure),
    );
  }

  parts.addEventListener("change", draw);
  draw();
  return list;
}

/** Says which of a project's files go with its code, and lets the user choose others. */
function contents({ entries, extras }, onChange) {
  const summary = h("summary");
  const inFolder = ({ path }) => path.slice(path.indexOf("/") + 1);
  function summarise() {
    const sent = extras.filter(({ isSent }) => isSent).map(inFolder);
    show(summary, counted(entries.length, "Python file"), `, and ${listed(sent) || "no other"}`);
  }
  function tick(extra) {
    function onchange({ target }) {
      extra.isSent = target.checked;
      summarise();
      onChange();
    }
    const box = h("input", { type: "checkbox", checked: extra.isSent, onchange });
    return h("label.tick", box, h("span", inFolder(extra), extra.doubt && h("span.warn", ` ${extra.doubt}`)));
  }
  summarise();
  const named = extras.filter(({ isNamed }) => isNamed);
  const offered = extras.slice(0, named.length + MAX_UNNAMED);
  return h(
    "details",
    { open: named.some(({ isSent }) => !isSent) },
    summary,
    h("p.soft", "Tick the files that your model's code opens. They are sent as they are."),
    offered.map(tick),
    extras.length > offered.length && h("p.soft", "For any other, zip the folder yourself."),
  );
}
