// Shows the progress of a job that is queued or running.

import { h } from "./dom.js";
import { number } from "./format.js";
import { prose } from "./widgets.js";

const PHASES = ["loading", "replaying", "finding axes", "shrinking", "diagnosing", "testing"];

export function progressView(job) {
  return h("section.card", job.status === "queued" ? queued(job) : running(job));
}

function queued({ waiting }) {
  if (!waiting) return [h("h1", "In the queue"), h("p.soft", "It starts when a worker is free.")];
  return [
    h("h1", "Waiting for a worker"),
    h("p.caution", waiting),
    h("p.soft", prose(`To add one, run \`badbatch worker --server ${location.origin}\`.`)),
  ];
}

function running({ progress, cancel_requested, attempts }) {
  const now = PHASES.indexOf(progress.phase);
  const step = (phase, index) =>
    h(index < now ? "li.past" : "li", { "aria-current": index === now && "step" }, phase);
  const figure = (value, label) =>
    h("p", h("strong", value === null ? "–" : number(value)), h("span.soft", label));
  return [
    h("h1", cancel_requested ? "Stopping, and keeping the best so far" : "Shrinking the batch"),
    h("ol.phases", PHASES.map(step)),
    h(
      "div.figures",
      figure(progress.elements, "elements in the smallest failing batch"),
      figure(progress.trials, "trials"),
    ),
    attempts > 1 && h("p.caution", `A worker was lost, so this is attempt ${attempts}.`),
  ];
}
