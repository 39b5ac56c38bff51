// Draws the image that holds an offending value, from the report's thumbnail.

import { h } from "./dom.js";
import { card } from "./widgets.js";

const RED = [235, 50, 40, 255];

export function imageCard({ label, size, width, pixels }) {
  const data = Uint8ClampedArray.from(atob(pixels), (char) => char.charCodeAt(0));
  const height = Math.floor(data.length / 4 / width);
  if (!(height > 0)) return null;
  const image = new ImageData(width, height);
  for (let at = 0; at < image.data.length; at += 4) {
    // Dimmed, so that nothing but an offending value is a full red.
    const own = [...data.slice(at, at + 3)].map((shade) => 30 + 0.7 * shade);
    image.data.set(data[at + 3] ? RED : [...own, 255], at);
  }
  const canvas = h("canvas", { width, height, role: "img", "aria-label": label });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return card(
    "The image at fault",
    h("figure", h("figcaption", h("code", label), `, ${size.join(" × ")}`), canvas),
    h("p.legend", h("span", h("i.offender"), "offending value")),
  );
}
