// Shows what an error log means.

import { request } from "./api.js";
import { h, show } from "./dom.js";
import { contentOf, requireUnchanged } from "./parts.js";
import { facts, problem, prose } from "./widgets.js";

/** `log` is a text or a part. Each answer has its own element, so a late one replaces no other. */
export function explanationOf(log) {
  const outlet = h("div", h("p.soft", "Reading the log…"));
  explain(log)
    .then(card, problem)
    .then((answer) => show(outlet, answer).scrollIntoView());
  return outlet;
}

async function explain(log) {
  const [body, isText] = [new FormData(), typeof log === "string"];
  if (!isText) await requireUnchanged([log]);
  body.append("log", isText ? log : await contentOf(log));
  return (await request("/v1/explain", { method: "POST", body })).json();
}

function card({ error, lines, command, purpose }) {
  const rows = lines.map(({ label, text }) => [label, label === "Assert" ? text : prose(text)]);
  return h(
    "section.card",
    { role: "status" },
    h("h2.cause", error),
    facts(rows),
    h("p", h("strong", "Next: "), `this command ${purpose}.`),
    h("pre.command", command),
  );
}
