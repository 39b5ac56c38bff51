// Previews, makes and ends a result's link, and shows the result that a link opens.

import { JOBS, get, request } from "./api.js";
import { h, show } from "./dom.js";
import { resultView } from "./result.js";
import { action, bullets, card, problem } from "./widgets.js";

const LOOPBACK = /^(localhost|127\.[\d.]+|\[::1\])$/;

export function shareCard({ id, share }) {
  const url = `${JOBS}/${id}/share`;
  const [controls, refusals, preview] = [h("div.buttons"), h("div"), h("div")];
  let path = share;

  async function look() {
    show(preview, await previewOf(await get(url)));
    draw();
  }

  async function change(method) {
    const answer = await request(url, { method });
    path = method === "POST" ? (await answer.json()).url : null;
    draw();
  }

  // A link can be made only once its preview is on the screen.
  function draw() {
    const isSeen = preview.hasChildNodes();
    const hadFocus = controls.contains(document.activeElement);
    show(
      controls,
      path && [linkField(path), action("End the link", refusals, () => change("DELETE"))],
      !isSeen && action("Preview the link", refusals, look),
      isSeen && !path && action("Make a link", refusals, () => change("POST")),
      path && LOOPBACK.test(location.hostname) && h("p.caution", "This address works only on this machine."),
    );
    if (hadFocus) controls.firstChild.focus();
  }

  draw();
  const what = "Anyone with the link can read this result without a token, until you end the link.";
  return card("Share", h("p.soft", what), controls, refusals, preview);
}

function linkField(path) {
  const onfocus = ({ target }) => target.select();
  return h("input.link", { "aria-label": "Link", readonly: true, value: location.origin + path, onfocus });
}

/** The link's page, and the whole text of its files, which say more than that page does. */
async function previewOf(shared) {
  async function file([name, url]) {
    const text = await (await request(url)).text();
    return h("details", h("summary", `All of ${name}`), h("pre.source", { tabindex: 0 }, text));
  }
  return [
    h("h3", "It leaves out"),
    bullets(shared.left_out),
    h("h3", "It reveals this page and its files, and nothing else"),
    h("div.preview", { role: "group", "aria-label": "Preview", tabindex: 0 }, sharedResult(shared)),
    await Promise.all(Object.entries(shared.files).map(file)),
  ];
}

function sharedResult(shared) {
  return [
    h("p", h("strong", shared.name), " · a shared result"),
    resultView(shared),
    card("Not shared", bullets(shared.left_out)),
  ];
}

export function sharedView() {
  const body = h("div", h("p.soft", "Loading the result…"));
  get(location.pathname)
    .then((shared) => show(body, sharedResult(shared)))
    .catch((error) => show(body, h("h1", "This result cannot be shown"), problem(error)));
  return body;
}
