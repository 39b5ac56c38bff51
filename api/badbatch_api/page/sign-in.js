// Asks for a token.

import { h } from "./dom.js";
import { signIn } from "./session.js";
import { problem, prose } from "./widgets.js";

const REFUSED = {
  message: "The server did not accept that token.",
  remedy: "Unless `BADBATCH_TOKEN` is set, `badbatch serve` makes a new one at each start.",
};

export function signInView(refused, onSignedIn) {
  const field = h("input", { type: "password", required: true, autocomplete: "off" });
  function onsubmit(event) {
    event.preventDefault();
    signIn(field.value);
    onSignedIn();
  }
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", "Sign in"),
    h("p.soft", prose("Open the link that `badbatch serve` printed, or paste a token.")),
    refused && problem(REFUSED),
    h("label", "Token", field),
    h("button.primary", "Sign in"),
  );
}
