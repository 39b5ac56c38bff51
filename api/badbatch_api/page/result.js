// Shows a report: the cause first, then the evidence for it.

import { h } from "./dom.js";
import { downloads, testFile } from "./files.js";
import { counted, listed, number } from "./format.js";
import { historyChart } from "./history.js";
import { batchPicture } from "./picture.js";
import { card, prose, table } from "./widgets.js";

const MAX_CELLS = 1000; // that a report lists

const HEADLINES = {
  not_reproduced: "The failure did not reproduce",
  too_flaky: "Too flaky to shrink",
};

export function resultView(job) {
  const { report } = job;
  const shrunk = report.outcome === "shrunk";
  return [
    h("section.card.verdict", shrunk ? cause(job) : noResult(report), findings(report)),
    shrunk && [batchPicture(report), h("div.pair", shapes(report), historyChart(report))],
    report.notes.length > 0 && card("Notes", bullets(report.notes.map(prose))),
    report.other_failures.length > 0 &&
      card("Other failures met", bullets(report.other_failures.map(otherFailure))),
    testFile(job),
    downloads(job),
  ];
}

const bullets = (items) => h("ul.bullets", items.map((item) => h("li", item)));

const otherFailure = (failure) => [place(failure), h("div.soft", failure.message)];

function evidenceOf({ evidence, device }) {
  if (evidence === "observed") {
    return [h("span.badge.good", `Observed on ${device}`), "The result fails with the guard off."];
  }
  if (evidence === "predicted") {
    return [h("span.badge.warn", "Predicted"), `By a rule. It was not seen to fail on ${device}.`];
  }
  return [h("span.badge.warn", "Unconfirmed"), "It was not seen to fail with the guard off."];
}

function cause({ report, status }) {
  const [badge, meaning] = evidenceOf(report);
  return [
    h("h1.cause", report.cause),
    h("p.evidence", badge, " ", h("span.soft", meaning)),
    status === "cancelled" && h("p.caution", "The job was cancelled. This is its best so far."),
    report.matches_log === false && h("p.caution", "This is not the failure that your log shows."),
  ];
}

function noResult({ outcome, cause, device, trials }) {
  const tried = `${counted(trials, "trial")} on ${device}`;
  return [h("h1", HEADLINES[outcome]), h("p", prose(cause)), h("p.soft", tried)];
}

function place({ op, kind, module, line }) {
  const at = (word, name) => name && [` ${word} `, h("code", name)];
  return [h("code", op ?? kind), at("in", module), at("at", line)];
}

function wholeBatch({ count, rows, cells }) {
  const text = `${counted(count, "value")} out of range`;
  if (rows.length === 0) return text;
  const named = `row${rows.length > 1 ? "s" : ""} ${listed(rows)}`;
  if (cells.length >= Math.min(count, MAX_CELLS)) return `${text}, in ${named}`;
  // Rows without cells are all the overlong ones. Otherwise only one source has been looked for.
  return `${text}, from ${named}${cells.length > 0 ? " and perhaps others" : ""}`;
}

function sample({ index, row, keys, text }) {
  const own = Object.entries(keys).map(([name, value]) => `, ${name}: ${value}`);
  return h("li", `index ${index}, in row ${row} of the batch${own.join("")}`, text && h("p.soft", text));
}

function findings(report) {
  const { failure, chain, likely_fix, fix_tested, offenders, control, rate, matches_log } = report;
  const tried = fix_tested ? " Tried: the step then passes." : " Not tried.";
  const lines = {
    Where: failure && place(failure),
    Samples: report.samples?.length > 0 && h("ul.bullets", report.samples.map(sample)),
    Through: chain?.length > 0 && h("ol.bullets", chain.map((step) => h("li", step))),
    "Likely fix": likely_fix && [prose(likely_fix), h("span.soft", tried)],
    "Whole batch": offenders && wholeBatch(offenders),
    Control: control,
    Rate: rate !== null && `fails on about ${Math.round(rate * 100)}% of runs, whatever the seed`,
    "Your log": matches_log && "shows this failure",
  };
  const known = Object.entries(lines).filter(([, text]) => text);
  return known.length > 0 && h("dl", known.map(([name, text]) => [h("dt", name), h("dd", text)]));
}

function shapes({ shapes, elements, minimal }) {
  const sizes = (shape) => shape.join(" × ") || "scalar";
  const rows = shapes.map(({ path, before, after }) => [
    h("code", path),
    h("span.soft", sizes(before)),
    h("strong", sizes(after)),
  ]);
  const total = `${number(elements.before)} → ${counted(elements.after, "element")}`;
  return card(
    "Shapes",
    h("p", h("strong", total), h("span.soft", minimal ? ", minimal" : ", not shown to be minimal")),
    h("div.scroll", { tabindex: 0 }, table(["Part", "Before", "After"], rows)),
  );
}
