// Shows the progress of a job that is queued or running.

import { JOBS, request } from "./api.js";
import { h } from "./dom.js";
import { number } from "./format.js";
import { Parts } from "./parts.js";
import { send } from "./transfer.js";

const PHASES = ["loading", "replaying", "finding axes", "shrinking", "diagnosing", "testing"];

export function progressView(job) {
  return h("section.card", job.status === "queued" ? queued(job) : running(job));
}

function queued({ id, waiting, command, parts }) {
  if (!waiting) return [h("h1", "In the queue"), h("p.soft", "It starts when a worker is free.")];
  const needsGpu = waiting.includes("GPU");
  async function onclick() {
    if (!(await send([["from_job", id], ["device", "cpu"]], new Parts(parts)))) return;
    request(`${JOBS}/${id}/cancel`, { method: "POST" }).catch(console.debug);
  }
  return [
    h("h1", "Waiting for a worker"),
    h("p.caution", needsGpu ? "No GPU worker is alive. The job will start when one is." : waiting),
    needsGpu && h("button", { onclick }, "Run it on a CPU instead"),
    h("p.soft", "Only this server's operator can add a worker. To run it yourself, beside your files:"),
    h("pre.command", command),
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
      figure(progress.trials, "batches tried"),
    ),
    attempts > 1 && h("p.caution", `A worker was lost, so this is attempt ${attempts}.`),
  ];
}
