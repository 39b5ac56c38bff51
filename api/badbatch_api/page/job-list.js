// Lists the user's jobs, and keeps the list up to date.

import { JOBS, get, poll } from "./api.js";
import { h, show } from "./dom.js";
import { moment } from "./format.js";
import { statusBadge } from "./widgets.js";

const PAGE_SIZE = 20;
const REFRESH_MS = 2000;
let pages = 1;

/** Returns a function that refreshes the list ahead of its next poll. */
export function jobList(outlet, selected, signal) {
  let drawn;

  async function refresh() {
    const { jobs, next } = await load(signal);
    const state = JSON.stringify([next, jobs.map((job) => [job.id, job.status])]);
    if (state === drawn) return;
    drawn = state;
    const focused = outlet.querySelector("a:focus")?.href;
    show(
      outlet,
      h("div.row", h("h2", "Your jobs"), h("a.button", { href: "#" }, "New job")),
      !jobs.length && h("p.soft", "No jobs yet."),
      h("ul", jobs.map((job) => entry(job, job.id === selected))),
      next && h("button.quiet", { onclick: showOlder }, "Show older jobs"),
    );
    [...outlet.querySelectorAll("a")].find((link) => link.href === focused)?.focus();
  }

  function showOlder() {
    pages += 1;
    refreshNow();
  }

  // `server` announces a refused token and an outage, so the list has nothing to add.
  const refreshNow = () => refresh().catch(console.debug);
  poll(refresh, REFRESH_MS, signal).catch(console.debug);
  return refreshNow;
}

async function load(signal) {
  const jobs = [];
  let next = `${JOBS}?limit=${PAGE_SIZE}`;
  for (let count = 0; next && count < pages; count++) {
    const page = await get(next, signal);
    jobs.push(...page.jobs);
    next = page.next;
  }
  return { jobs, next };
}

function entry(job, selected) {
  const link = { href: `#job=${job.id}`, title: job.name, "aria-current": selected && "page" };
  const detail = h("span.row", h("span.soft", moment(job.created_at)), statusBadge(job));
  return h("li", h("a", link, h("span.name", job.name), detail));
}
