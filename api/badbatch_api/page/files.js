// Downloads a job's result files. A link cannot carry the token, so they are fetched, then saved.

import { request } from "./api.js";
import { h, show } from "./dom.js";
import { action, card, problem } from "./widgets.js";

const TEST_FILE = "test_reproducer.py";
const LINGER_MS = 2000;

export function downloads({ files }) {
  const refusals = h("div");
  const buttons = Object.entries(files).map(([name, url]) =>
    action(name, refusals, () => save(name, url)),
  );
  return buttons.length > 0 && card("Download", h("div.buttons", buttons), refusals);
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
  const buttons = h(
    "div.row",
    action("Copy", refusals, (button) => copy(source, button)),
    action("Download", refusals, () => save(TEST_FILE, url)),
  );
  return h("section.card", h("div.row", h("h2", TEST_FILE, " ", badge), buttons), refusals, source);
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
