// The controls for the parts of a job that are text.

import { h } from "./dom.js";
import { OPTIONS } from "./contract.js"; // not a file: the server generates it

// It may be a file or text, so it is not among the options.
const FACTORY = {
  name: "model",
  label: "Model factory",
  example: "package.module:factory",
  control: "input",
};

const optionsWith = (control) => OPTIONS.filter((option) => option.control === control);

export const field = ({ label, name, example: placeholder, control: tag }) =>
  h("label", label, h(tag, { name, placeholder, spellcheck: "false", autocapitalize: "off" }));

export function moreOptions() {
  const tick = ({ label, name, example: value }) =>
    h("label.tick", h("input", { type: "checkbox", name, value }), label);
  return h(
    "details",
    h("summary", "More options"),
    h(
      "div.options",
      [FACTORY, ...optionsWith("input"), ...optionsWith("textarea")].map(field),
      optionsWith("checkbox").map(tick),
    ),
  );
}

/** Lists an earlier job's options. Ticking one sends its name as `without`. */
export function keptOptions(options) {
  const labelOf = (name) => [FACTORY, ...OPTIONS].find((option) => option.name === name).label;
  const tick = ([name, texts]) =>
    h(
      "label.tick",
      h("input", { type: "checkbox", name: "without", value: name }),
      h("span", `Leave out “${labelOf(name)}”, now `, h("code", texts.join(" "))),
    );
  return Object.entries(options).map(tick);
}

/** Returns the `[name, text]` pairs that are filled in. */
export function textsOf(form) {
  return [...new FormData(form)].flatMap(([name, value]) => {
    const repeats = optionsWith("textarea").some((option) => option.name === name);
    const texts = repeats ? value.split("\n") : [value];
    return texts.filter((text) => text.trim()).map((text) => [name, text]);
  });
}
