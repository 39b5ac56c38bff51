// Downloads a job's result files. A link cannot carry the token, so they are fetched, then saved.

import { request } from "./api.js";
import { h, show } from "./dom.js";
import { action, card, facts, problem, prose } from "./widgets.js";

const TEST_FILE = "test_reproducer.py";
const ARCHIVE = "reproducer.zip";
const LINGER_MS = 2000;

const PURPOSES = {
  [TEST_FILE]: "The test above. In the folder of your code, it uses that code.",
  "minimal.pt": "Your model with the smallest failing batch. Some tests need it beside them.",
  "report.md": "This result as text, to paste into a bug report.",
  "report.json": "This result, for a program to read.",
  [ARCHIVE]: "All of these in one file. Its test runs in an empty folder.",
};

export function downloads({ files }) {
  const refusals = h("div");
  const rows = Object.entries(PURPOSES)
    .filter(([name]) => files[name])
    .map(([name, text]) => [action(name, refusals, () => save(name, files[name])), text]);
  return rows.length > 0 && card("Download", facts(rows), refusals);
}

function meaning({ test_verified, test_expects, test_builds, evidence }) {
  const isFixed = test_expects === "fixed";
  const passes = isFixed ? "once the failure is gone" : "while the failure is there";
  const needs = evidence === "predicted" ? "It needs a GPU, and skips without one." : "See the notes.";
  const result = test_verified ? "It was run, and did as it should." : needs;
  return `It is meant to pass ${passes}. ${result} ${isFixed ? blindSpot(test_builds) : ""}`;
}

function blindSpot(call) {
  if (!call) return "It runs the saved model, so it cannot see a fix in `__init__` or a config.";
  if (!call.includes("=")) return "";
  return `It cannot see a fix to the arguments of ${call.split("(")[0]}: change them in the test too.`;
}

export function testFile({ files, report }) {
  const url = files[TEST_FILE];
  if (!url) return null;
  const [source, refusals] = [h("pre.source", { tabindex: 0 }), h("div")];
  request(url)
    .then(async (answer) => show(source, await answer.text()))
    .catch((error) => show(refusals, problem(error)));
  const badge = report.test_verified
    ? h("span.badge.good", "Verified")
    : h("span.badge.warn", "Not verified");
  const whole = report.test_needs_minimal && files[ARCHIVE];
  const buttons = h(
    "div.row",
    whole && action("Download with minimal.pt", refusals, () => save(ARCHIVE, whole)),
    action("Copy", refusals, (button) => copy(source, button)),
    action("Download", refusals, () => save(TEST_FILE, url)),
  );
  const title = h("div.row", h("h2", TEST_FILE, " ", badge), buttons);
  const rest = whole ? `${ARCHIVE} has all that it needs` : "It needs minimal.pt, which is not shared";
  const needs = report.test_needs_minimal && h("p.caution", `Alone it skips the model. ${rest}.`);
  return h("section.card", title, h("p.soft", prose(meaning(report))), needs, refusals, source);
}

async function copy(source, button) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(source.textContent);
  } else {
    // Plain HTTP from another host has no clipboard API.
    getSelection().selectAllChildren(source);
    document.execCommand("copy");
  }
  show(button, "Copied");
  setTimeout(() => show(button, "Copy"), LINGER_MS);
}

async function save(name, url) {
  // Retyped, since a blob's URL has this page's origin and these bytes came from an upload.
  const blob = new Blob([await (await request(url)).blob()], { type: "application/octet-stream" });
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), LINGER_MS);
}
