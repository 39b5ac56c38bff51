// Keeps the token for as long as the tab is open. It is sent only in an Authorization header.

const KEY = "badbatch-token";

export const token = () => sessionStorage.getItem(KEY);
export const signIn = (value) => sessionStorage.setItem(KEY, value.trim());
export const signOut = () => sessionStorage.removeItem(KEY);

/** Takes the token from a `#token=` link, and out of the address bar. */
export function signInFromLink() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given === null) return;
  signIn(given);
  history.replaceState(null, "", location.pathname);
}
