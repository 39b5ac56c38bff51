// Draws the batch: a map of the whole, and a close-up in which single cells can be read.

import { h } from "./dom.js";
import { listed, number } from "./format.js";
import { planeOf } from "./plane.js";
import { card } from "./widgets.js";

const RESOLUTION = 100; // kept ranges closer than this share of an axis are drawn as one
const CLOSE_UP = { rows: 7, columns: 9 };
const SINGLE = { name: "", size: 1, kept: [[0, 1]] };

export function batchPicture(report) {
  const plane = planeOf(report);
  if (!plane) return null;
  const grid = laidOut(plane);
  return card(
    "The batch",
    h("div.picture", overview(grid, plane), closeUp(grid)),
    legend(plane, report.offenders),
    h("p.soft.small", "Kept: ", listed(report.axes.map(keptText))),
  );
}

/** A single axis lies across the page. */
function laidOut({ rows, columns, cells, badRows }) {
  if (columns) return { down: rows, across: columns, cells, badRows };
  const offending = new Set([...cells.map(([row]) => row), ...badRows]);
  return { down: SINGLE, across: rows, cells: [...offending].map((row) => [0, row]), badRows: [] };
}

function keptText({ name, kept, size }) {
  const spans = kept.map(([start, stop]) => (stop === start + 1 ? start : `${start}:${stop}`));
  return `${name} [${listed(spans)}] of ${number(size)}`;
}

function overview({ down, across, cells, badRows }, { path }) {
  // Placed by their centres, so that the stylesheet's least size grows them evenly.
  const share = (value, axis) => `${(100 * value) / axis.size}%`;
  const mark = (kind, [top, bottom], [left, right]) => {
    const style = {
      top: share((top + bottom) / 2, down),
      left: share((left + right) / 2, across),
      height: share(bottom - top, down),
      width: share(right - left, across),
    };
    return h(`i.${kind}`, { style });
  };
  const span = (index) => [index, index + 1];
  const line = ([start, stop]) => Array(2).fill((start + stop) / 2);
  const [keptDown, keptAcross] = [merged(down), merged(across)];
  const flat = down === SINGLE;
  const label = `Kept: ${(flat ? [across] : [down, across]).map(keptText).join(", ")}`;
  return h(
    flat ? "figure.overview.flat" : "figure.overview",
    h("figcaption", path ? h("code", path) : "The rows", " as uploaded"),
    !flat && ruler("down", down),
    h(
      "div.map",
      { role: "img", "aria-label": label },
      !flat && keptDown.map((rows) => mark("guide", line(rows), [0, across.size])),
      !flat && keptAcross.map((columns) => mark("guide", [0, down.size], line(columns))),
      badRows.map((row) => mark("bad-row", span(row), [0, across.size])),
      keptDown.map((rows) => keptAcross.map((columns) => mark("kept", rows, columns))),
      cells.map(([row, column]) => mark("offender", span(row), span(column))),
    ),
    ruler("across", across),
  );
}

function ruler(direction, { name, size }) {
  return h(`div.ruler.${direction}`, h("span", 0), h("span", name), h("span", number(size - 1)));
}

function merged({ kept, size }) {
  const spans = [];
  for (const [start, stop] of kept) {
    const last = spans.at(-1);
    if (last && start - last[1] < size / RESOLUTION) last[1] = stop;
    else spans.push([start, stop]);
  }
  return spans;
}

const keeps = (axis, index) => axis.kept.some(([start, stop]) => start <= index && index < stop);

function closeUp({ down, across, cells }) {
  const isKept = (row, column) => keeps(down, row) && keeps(across, column);
  const offends = (row, column) => cells.some(([r, c]) => r === row && c === column);
  // The end of a kept range is where a size limit is crossed.
  const edge = (axis) => (axis.kept[0]?.[1] ?? 1) - 1;
  const [row, column] = cells.find((at) => isKept(...at)) ?? [edge(down), edge(across)];
  const rows = around(row, CLOSE_UP.rows, down);
  const columns = around(column, CLOSE_UP.columns, across);
  const cell = (...at) => h(isKept(...at) ? "td.kept" : "td", offends(...at) && h("i.offender"));
  const index = (axis, at, named) =>
    h(keeps(axis, at) ? "th.on" : "th", axis !== SINGLE && named && String(at));
  // Long numbers fit only over every fourth column.
  const step = across.size > 1000 ? 4 : 1;
  return h(
    "figure.close-up",
    { "aria-hidden": "true" },
    h("figcaption", "Close up"),
    h(
      "table",
      rows.map((r) => h("tr", index(down, r, true), columns.map((c) => cell(r, c)))),
      h("tr", h("th"), columns.map((c) => index(across, c, (c - column) % step === 0))),
    ),
  );
}

function around(centre, count, { size }) {
  const first = Math.max(0, Math.min(centre - Math.floor(count / 2), size - count));
  return Array.from({ length: Math.min(count, size) }, (_, offset) => first + offset);
}

function legend({ cells, badRows, columns }, offenders) {
  const key = (kind, text) => h("span", h(`i.${kind}`), text);
  const some = columns && cells.length < offenders?.count;
  const share = some && `: ${number(cells.length)} of ${number(offenders.count)} shown`;
  return h(
    "p.legend",
    key("kept", "kept"),
    columns && cells.length > 0 && key("offender", ["offending value", share]),
    columns && badRows.length > 0 && key("bad-row", "row with an offending value"),
    !columns && cells.length + badRows.length > 0 && key("offender", "holds an offending value"),
    key("cut", "cut away"),
  );
}
