// Lists the user's jobs, and keeps the list up to date.

import { JOBS, get, poll } from "./api.js";
import { h, show } from "./dom.js";
import { counted, moment } from "./format.js";
import { account } from "./session.js";
import { statusBadge } from "./widgets.js";

const PAGE_SIZE = 20;
const REFRESH_MS = 2000;
let pages = 1;

/** Returns a function that refreshes the list ahead of its next poll. */
export function jobList(outlet, owner, selected, signal) {
  let drawn;

  async function refresh() {
    const { jobs, next } = await load(signal);
    show(owner, h("span.wide", "Signed in as "), account.owner);
    const state = JSON.stringify([next, jobs.map((job) => [job.id, job.status])]);
    if (state === drawn) return;
    drawn = state;
    const focused = outlet.querySelector("a:focus")?.href;
    show(
      outlet,
      h("div.row", h("h2", "Your jobs"), h("a.button", { href: "#" }, "New job")),
      !jobs.length && h("p.soft", "No jobs yet."),
      h("ul", grouped(jobs).map((group) => entries(group, selected))),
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
    Object.assign(account, { owner: page.owner, max_upload: page.max_upload });
    jobs.push(...page.jobs);
    next = page.next;
  }
  return { jobs, next };
}

/** Jobs with one failure stand together, at the place of the newest. */
function grouped(jobs) {
  const groups = new Map();
  for (const job of jobs) {
    const key = job.report?.fingerprint ?? job.id;
    groups.set(key, [...(groups.get(key) ?? []), job]);
  }
  return [...groups.values()];
}

function entries([newest, ...older], selected) {
  const open = older.some((job) => job.id === selected);
  const summary = h("summary.soft", `${counted(older.length, "earlier job")} with this failure`);
  const others = h("ul", older.map((job) => h("li", entry(job, selected))));
  return h("li", entry(newest, selected), older.length > 0 && h("details", { open }, summary, others));
}

function entry(job, selected) {
  const link = { href: `#job=${job.id}`, title: job.name, "aria-current": job.id === selected && "page" };
  const cause = job.report?.cause ?? job.error?.message;
  const detail = h("span.row", h("span.soft", moment(job.created_at)), statusBadge(job));
  return h("a", link, h("span.name", job.name), cause && h("span.gist", cause.replaceAll("`", "")), detail);
}
