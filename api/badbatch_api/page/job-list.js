// Lists the user's jobs, and keeps the list up to date.

import { inPageTerms } from "./advice.js";
import { JOBS, get, poll } from "./api.js";
import { h, show } from "./dom.js";
import { counted, moment } from "./format.js";
import { account } from "./session.js";
import { statusBadge } from "./widgets.js";

const [PAGE_SIZE, MAX_PAGE_SIZE] = [20, 200];
const REFRESH_MS = 2000;

/** Returns `follow(selected, signal)`, which polls, and `refresh()`, which does not wait for that. */
export function jobList(outlet, owner) {
  const opened = new Map(); // for the fingerprint of each open group, how many jobs it may show
  let [wanted, latest] = [PAGE_SIZE, 0];
  let selected, signal, drawn, listing;

  async function update() {
    const turn = ++latest;
    const { jobs, next, counts } = await load("", wanted, signal);
    const groups = await Promise.all(grouped(jobs).map((group) => completed(group, counts)));
    if (turn !== latest) return;
    listing = { groups, next };
    show(owner, h("span.wide", "Signed in as "), account.owner);
    const statuses = groups.map(({ jobs, count }) => [count, jobs.map((job) => [job.id, job.status])]);
    const state = JSON.stringify([selected, next, statuses]);
    if (state !== drawn) draw(listing);
    drawn = state;
  }

  /** Adds how many jobs have the group's failure, and if it is open, those beyond the loaded ones. */
  async function completed(jobs, counts) {
    const fingerprint = jobs[0].report?.fingerprint;
    const count = counts[fingerprint] ?? jobs.length;
    const shown = Math.min(count, opened.get(fingerprint) ?? 0);
    if (shown <= jobs.length) return { fingerprint, count, jobs };
    return { fingerprint, count, jobs: (await load(`&fingerprint=${fingerprint}`, shown, signal)).jobs };
  }

  function draw({ groups, next }) {
    const focused = outlet.querySelector(":focus")?.id;
    show(
      outlet,
      h("div.row", h("h2", "Your jobs"), h("a.button", { href: "#", id: "new-job" }, "New job")),
      !groups.length && h("p.soft", "No jobs yet."),
      h("ul", groups.filter(({ jobs }) => jobs.length > 0).map(entries)),
      next && h("button.quiet", { id: "older", onclick: () => showOlder().catch(console.debug) }, "Show older jobs"),
    );
    document.getElementById(focused)?.focus();
  }

  function entries({ fingerprint, count, jobs: [newest, ...older] }) {
    if (older.length === 0 && count < 2) return h("li", entry(newest, selected));
    function open(size) {
      opened.set(fingerprint, size);
      refresh();
    }
    const ontoggle = ({ target }) =>
      target.open ? opened.has(fingerprint) || open(PAGE_SIZE) : opened.delete(fingerprint);
    const more = { id: `more-${fingerprint}`, onclick: () => open(older.length + 1 + PAGE_SIZE) };
    const details = h(
      "details",
      { open: opened.has(fingerprint) || older.some((job) => job.id === selected), ontoggle },
      h("summary.soft", { id: `group-${fingerprint}` }, `${counted(count - 1, "earlier job")} with this failure`),
      h("ul", older.map((job) => h("li", entry(job, selected)))),
      older.length < count - 1 && h("button.quiet", more, "Show more of them"),
    );
    return h("li", entry(newest, selected), details);
  }

  // Older jobs may all belong to groups that are listed already, and then nothing would change.
  async function showOlder() {
    const before = listing.groups.length;
    do {
      wanted *= 2;
      await update();
    } while (listing.next && listing.groups.length === before);
  }

  // `server` announces a refused token and an outage, so the list has nothing to add.
  const refresh = () => update().catch(console.debug);

  function follow(...view) {
    [selected, signal] = view;
    poll(update, REFRESH_MS, signal).catch(console.debug);
  }

  return { follow, refresh };
}

async function load(filter, wanted, signal) {
  const [jobs, counts] = [[], {}];
  let next = `${JOBS}?limit=${Math.min(wanted, MAX_PAGE_SIZE)}${filter}`;
  while (next && jobs.length < wanted) {
    const page = await get(next, signal);
    Object.assign(account, { owner: page.owner, max_upload: page.max_upload });
    Object.assign(counts, page.fingerprints);
    jobs.push(...page.jobs);
    next = page.next;
  }
  return { jobs, next, counts };
}

/** Jobs with one failure stand together, at the place of the newest. */
const grouped = (jobs) => [...Map.groupBy(jobs, (job) => job.report?.fingerprint ?? job.id).values()];

function entry(job, selected) {
  const link = { href: `#job=${job.id}`, id: `job-${job.id}`, "aria-current": job.id === selected && "page" };
  const cause = job.report?.cause ?? inPageTerms(job.error?.message);
  const detail = h("span.row", h("span.soft", moment(job.created_at)), statusBadge(job));
  return h("a", link, h("span.name", job.name), cause && h("span.gist", cause.replaceAll("`", "")), detail);
}
