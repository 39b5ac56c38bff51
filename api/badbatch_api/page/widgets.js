// Builds the elements that several views share, such as cards and tables.

import { inPageTerms } from "./advice.js";
import { h, show } from "./dom.js";

/** Text in which `backticks` mark code, as in the server's messages. */
export function prose(text = "") {
  return text.split(/`([^`]+)`/).map((piece, index) => (index % 2 ? h("code", piece) : piece));
}

export const card = (title, ...body) => h("section.card", h("h2", title), body);

export const bullets = (items) => h("ul.bullets", items.map((item) => h("li", item)));

export function problem({ message, remedy }) {
  const [what, next] = [message, remedy].map((text) => prose(inPageTerms(text)));
  return h("div.problem", { role: "alert" }, h("p", what), h("p.soft", next));
}

/** `rows` holds `[label, content]` pairs. Those with no content are left out. */
export function facts(rows) {
  const known = rows.filter(([, content]) => content);
  return known.length > 0 && h("dl", known.map(([name, text]) => [h("dt", name), h("dd", text)]));
}

export function table(headings, rows) {
  const head = h("thead", h("tr", headings.map((text) => h("th", { scope: "col" }, text))));
  return h("table", head, h("tbody", rows.map((row) => h("tr", row.map((cell) => h("td", cell))))));
}

/** A button whose work may be refused. The refusal is shown in `outlet`. */
export function action(label, outlet, work) {
  const onclick = ({ currentTarget: button }) => {
    show(outlet);
    work(button).catch((error) => show(outlet, problem(error)));
  };
  return h("button", { type: "button", onclick }, label);
}

const STATES = {
  queued: ["Queued", "idle"],
  running: ["Running", "busy"],
  shrunk: ["Shrunk", "good"],
  not_reproduced: ["Not reproduced", "warn"],
  too_flaky: ["Too flaky", "warn"],
  cancelled: ["Cancelled", "idle"],
  failed: ["Failed", "bad"],
};

export function statusBadge(job) {
  const [label, tone] = STATES[job.status === "done" ? job.report.outcome : job.status];
  return h(`span.badge.${tone}`, label);
}
