// Charts the size of the best batch against the number of trials, on a logarithmic scale.

import { h, svg } from "./dom.js";
import { counted, number } from "./format.js";
import { card } from "./widgets.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [360, 150, 76, 356, 10, 124];
const TAIL = 36; // past the last trial, so that a gain made there shows as a step

export function historyChart({ history, elements, trials, checks, seconds }) {
  const { before, after } = elements;
  const gains = [[0, before], ...(history.length ? history : [[trials, after]])];
  const x = (trial) => LEFT + ((RIGHT - TAIL - LEFT) * trial) / Math.max(trials, 1);
  const drop = (size) => Math.log1p(before) - Math.log1p(size);
  const y = (size) => TOP + ((BOTTOM - TOP) * drop(size)) / (drop(after) || 1);
  const steps = gains.map(([trial, size]) => `H${x(trial)}V${y(size)}`).join("");
  const line = `M${LEFT},${TOP}${steps}H${RIGHT}`;
  const text = (x, y, anchor, words) => svg("text", { x, y, "text-anchor": anchor }, words);
  const level = (size) => [
    svg("path", { class: "rule", d: `M${LEFT},${y(size)}H${RIGHT}` }),
    text(LEFT - 8, y(size) + 4, "end", number(size)),
  ];
  const label = `From ${number(before)} to ${counted(after, "element")}`;
  const cost = `, ${counted(trials + checks, "run")} of the model`;
  return card(
    "The search",
    h("p", h("strong", `${seconds.toFixed(1)} s`), h("span.soft", cost)),
    svg(
      "svg",
      { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label },
      [...new Set([before, after])].map(level),
      svg("path", { class: "area", d: `${line}V${BOTTOM}H${LEFT}Z` }),
      svg("path", { class: "line", d: line }),
      gains.map(([trial, size]) => svg("circle", { cx: x(trial), cy: y(size), r: 2.5 })),
      text(LEFT, HEIGHT - 6, "start", "0"),
      text((LEFT + RIGHT - TAIL) / 2, HEIGHT - 6, "middle", "batches tried"),
      text(LEFT - 8, (TOP + BOTTOM) / 2, "end", "elements"),
      text(LEFT - 8, (TOP + BOTTOM) / 2 + 13, "end", "(log)"),
      text(RIGHT - TAIL, HEIGHT - 6, "middle", number(trials)),
    ),
  );
}
