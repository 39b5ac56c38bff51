// Shows one job, and polls it until it ends.

import { JOBS, get, poll, request } from "./api.js";
import { h, show } from "./dom.js";
import { progressView } from "./progress.js";
import { resultView } from "./result.js";
import { retryForm } from "./retry.js";
import { shareCard } from "./share.js";
import { action, card, problem, statusBadge } from "./widgets.js";

const REFRESH_MS = 400;

const active = (job) => job.status === "queued" || job.status === "running";

export function jobView(id, signal, onStatus) {
  const url = `${JOBS}/${id}`;
  const [title, refusals] = [h("div.row.title", { role: "status" }), h("div")];
  const body = h("div", h("p.soft", "Loading the job…"));
  const cancel = action("Cancel", refusals, () => request(`${url}/cancel`, { method: "POST" }));
  const remove = action("Delete", refusals, async () => {
    if (!confirm("Delete this job and its files?")) return;
    await request(url, { method: "DELETE" });
    location.hash = "";
  });
  const controls = h("div.row", { hidden: true }, cancel, remove);
  let drawn, status;

  async function refresh() {
    const job = await get(url, signal);
    const state = JSON.stringify(job);
    if (state === drawn) return true;
    if (status && status !== job.status) onStatus();
    [drawn, status] = [state, job.status];
    document.title = `${job.name} · badbatch`;
    show(title, h("span.name", job.name), statusBadge(job));
    controls.hidden = false;
    cancel.hidden = !active(job) || job.cancel_requested;
    show(body, content(job));
    return active(job);
  }

  poll(refresh, REFRESH_MS, signal).catch((error) => {
    controls.hidden = true;
    if (error.status === 404) error.remedy = "It may have been deleted, or be someone else's.";
    show(body, h("h1", "This job cannot be shown"), problem(error));
  });
  return [h("div.row", title, controls), refusals, body];
}

function content(job) {
  if (active(job)) return progressView(job);
  const [verdict, ...evidence] = ending(job);
  const isComplete = job.status === "done" && job.report.outcome === "shrunk";
  const [retry, share] = [retryForm(job), job.report && shareCard(job)];
  return isComplete ? [verdict, evidence, share, retry] : [verdict, retry, evidence, share];
}

/** Returns how the job ended, and then any evidence for that. */
function ending(job) {
  if (job.report) return resultView(job);
  if (!job.error) return [card("Cancelled", h("p", "It was stopped before it had reproduced the failure."))];
  return [h("div", h("h1", "The job could not be run"), problem(job.error))];
}
