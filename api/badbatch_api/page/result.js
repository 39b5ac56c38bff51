// Shows a report: the cause first, then the evidence for it.

import { inPageTerms } from "./advice.js";
import { h } from "./dom.js";
import { downloads, testFile } from "./files.js";
import { counted, listed, number } from "./format.js";
import { historyChart } from "./history.js";
import { imageCard } from "./image.js";
import { batchPicture } from "./picture.js";
import { bullets, card, facts, prose, table } from "./widgets.js";

const HEADLINES = {
  not_reproduced: "The failure did not reproduce",
  too_flaky: "Too flaky to shrink",
};

export function resultView(job) {
  const { report } = job;
  const shrunk = report.outcome === "shrunk";
  return [
    h("section.card.verdict", shrunk ? cause(job) : noResult(report), findings(report)),
    report.picture && imageCard(report.picture),
    shrunk && batchPicture(report),
    testFile(job) ?? operators(report),
    shrunk && h("div.pair", shapes(report), historyChart(report)),
    report.notes.length > 0 && card("Notes", bullets(report.notes.map(inPageTerms).map(prose))),
    report.other_failures.length > 0 &&
      card("Other failures met", bullets(report.other_failures.map(otherFailure))),
    downloads(job),
  ];
}

const otherFailure = (failure) => [place(failure), h("div.soft", failure.message)];

function operators({ operators: lines }) {
  return lines?.length > 0 && card("In plain PyTorch", h("pre", { tabindex: 0 }, lines.join("\n")));
}

function evidenceOf({ evidence, device }) {
  if (evidence === "observed") {
    return [h("span.badge.good", `Observed on ${device}`), "The smallest batch was seen to fail."];
  }
  if (evidence === "predicted") {
    const onCpu = "It fails only on CUDA. That was worked out on a CPU, and has not been run on a GPU.";
    const onGpu = `It breaks a limit of the kernel, yet ${device} did not refuse it.`;
    return [h("span.badge.warn", "Predicted"), device === "cpu" ? onCpu : onGpu];
  }
  return [h("span.badge.warn", "Unconfirmed"), "The smallest batch was not seen to fail by itself."];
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

function noResult({ outcome, cause }) {
  return [h("h1", HEADLINES[outcome]), h("p", prose(cause))];
}

function place({ op, kind, module, line }) {
  const at = (word, name) => name && [` ${word} `, h("code", name)];
  if (kind === "FloatingPointError" && !op && !line) return "the step's loss and gradients";
  const what = !op && kind === "out_of_memory" ? "an allocation" : h("code", op ?? kind);
  return [what, at(/^\d/.test(module) ? "in layer" : "in", module), at("at", line)];
}

function wholeBatch({ count, rows, complete, guessed_rows }) {
  const named = `row${rows.length > 1 ? "s" : ""} ${listed(rows)}`;
  const guess = guessed_rows ? ` (if rows are ${guessed_rows})` : "";
  if (count === 0) return `the fault is in ${named}${guess}`;
  const values = `${complete === false ? "at least " : ""}${counted(count, "value")} at fault`;
  return rows.length > 0 ? `${values}, in ${named}${guess}` : values;
}

function trial({ fix_tested, fix_falls_short, fix_kind }) {
  const tried = fix_kind?.includes(" or ") ? "Tried each" : "Tried";
  if (fix_tested) return h("span.badge.good", `${tried}: the step then passes`);
  if (fix_falls_short) return h("p.caution", `${tried}: ${fix_falls_short}.`);
  return h("span.badge.idle", "Not tried");
}

/** Such as "tokens.bin at offset 1234", or an expression: "documents[83]['tokens'][16]". */
function sourceName({ file, table, row, column, offset }) {
  if (file !== undefined) return [h("code", file), ` at offset ${offset}`];
  const steps = [row, column, offset].filter((step) => step !== undefined);
  return h("code", table, steps.map((step) => (typeof step === "string" ? `['${step}']` : `[${step}]`)));
}

function sample({ index, row, keys, text, source }) {
  return [
    index !== null && [h("strong", `index ${index}`), ", "],
    `in row ${row} of the batch`,
    Object.entries(keys).map(([name, value]) => `, ${name}: ${value}`),
    source && [", from ", sourceName(source)],
    text && h("p.soft", text),
  ];
}

function findings(report) {
  const { failure, chain, likely_fix, offenders, control, rate, matches_log, samples } = report;
  const makers = [...new Set(samples.map(({ made_by }) => made_by).filter(Boolean))];
  const lines = {
    "Samples to open": samples.length > 0 && h("div.scroll", bullets(samples.map(sample))),
    "Made by": makers.length > 0 && makers.map((maker) => h("div", maker)),
    Where: failure && place(failure),
    "Failing call": report.call && ["in the smallest batch, ", h("code", report.call)],
    "compute-sanitizer": report.sanitizer,
    "From input to failure": chain?.length > 0 && h("ol.bullets", chain.map((step) => h("li", step))),
    "Likely fix": likely_fix && [prose(likely_fix), " ", trial(report)],
    "Whole batch": offenders && wholeBatch(offenders),
    "Nearest that passes": control,
    Rate: rate !== null && `fails on about ${Math.round(rate * 100)}% of runs, whatever the seed`,
    "Your log": matches_log && "shows this failure",
  };
  return facts(Object.entries(lines));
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
    h("p", h("strong", total), h("span.soft", minimal ? ", and no more can go" : ", not shown to be minimal")),
    h("div.scroll", { tabindex: 0 }, table(["Part", "Before", "After"], rows)),
  );
}
