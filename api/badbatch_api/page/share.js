// Makes and ends a result's link, and shows the result that a link opens.

import { JOBS, get, request } from "./api.js";
import { h, show } from "./dom.js";
import { resultView } from "./result.js";
import { action, card, problem } from "./widgets.js";

const WHAT =
  "Anyone with the link can read this report, without a token. It opens neither your uploads " +
  "nor minimal.pt, but the report quotes the offending values and names their samples.";

export function shareCard({ id, share }) {
  const [controls, refusals] = [h("div.buttons"), h("div")];
  const change = (method) => request(`${JOBS}/${id}/share`, { method });
  const make = async () => draw((await (await change("POST")).json()).url);
  const end = () => change("DELETE").then(() => draw(null));
  function draw(path) {
    const onfocus = ({ target }) => target.select();
    const link = { "aria-label": "Link", readonly: true, value: location.origin + path, onfocus };
    const shown = path && [h("input.link", link), action("End the link", refusals, end)];
    show(controls, shown || action("Make a link", refusals, make));
  }
  draw(share);
  return card("Share", h("p.soft", WHAT), controls, refusals);
}

export function sharedView() {
  const body = h("div", h("p.soft", "Loading the result…"));
  get(location.pathname)
    .then((job) => show(body, h("p", h("strong", job.name), " · a shared result"), resultView(job)))
    .catch((error) => show(body, h("h1", "This result cannot be shown"), problem(error)));
  return body;
}
