// Keeps the token for as long as a tab is open. It is sent only in an Authorization header.

const KEY = "badbatch-token";
const ANSWER_MS = 300;
const tabs = new BroadcastChannel(KEY); // reaches this site's other tabs, and no disk

export const account = { owner: null, max_upload: Infinity }; // as the list of jobs has them

export const token = () => sessionStorage.getItem(KEY);
export const signIn = (value) => sessionStorage.setItem(KEY, value.trim());

export function signOut() {
  tabs.postMessage({ ended: token() });
  sessionStorage.removeItem(KEY);
}

/** Takes the token from a `#token=` link, and out of the address bar. */
export function signInFromLink() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given === null) return;
  signIn(given);
  history.replaceState(null, "", location.pathname);
}

/** Shares the session with other tabs. Resolves once they have had time to offer theirs. */
export async function joinTabs(onChange) {
  let isAsking = !token();
  tabs.onmessage = ({ data }) => {
    if (data.asks && token()) tabs.postMessage({ offers: token() });
    if (data.offers && isAsking && !token()) signIn(data.offers);
    else if (data.ended && data.ended === token()) sessionStorage.removeItem(KEY);
    else return;
    isAsking = false;
    onChange();
  };
  if (!isAsking) return;
  tabs.postMessage({ asks: true });
  await new Promise((resolve) => setTimeout(resolve, ANSWER_MS));
}
