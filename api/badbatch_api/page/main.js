// Chooses the view from the session and the URL's fragment.

import { server } from "./api.js";
import { show } from "./dom.js";
import { jobView } from "./job.js";
import { jobList } from "./job-list.js";
import { joinTabs, signInFromLink, signOut, token } from "./session.js";
import { sharedView } from "./share.js";
import { signInView } from "./sign-in.js";
import { cancelUpload } from "./transfer.js";
import { uploadView } from "./upload.js";

const [main, jobs, offline, owner, leave] = ["main", "#jobs", "#offline", "#owner", "#sign-out"].map(
  (selector) => document.querySelector(selector),
);
let current = new AbortController(); // ends the polling of the view that is showing
let user; // all that the page keeps of whoever is signed in

function changeUser() {
  cancelUpload();
  show(jobs);
  show(owner);
  user = { token: token(), upload: uploadView(), list: jobList(jobs, owner) };
}

function route({ refused = false } = {}) {
  current.abort();
  current = new AbortController();
  signInFromLink();
  if (token() !== user?.token) changeUser();
  document.title = "badbatch";
  jobs.hidden = leave.hidden = !token();
  if (!token()) {
    show(main, signInView(refused, route)).querySelector("input").focus();
    return;
  }
  const id = location.hash.match(/^#job=(\w+)$/)?.[1];
  user.list.follow(id, current.signal);
  show(main, id ? jobView(id, current.signal, user.list.refresh) : user.upload);
}

function endSession(refused) {
  signOut();
  route({ refused });
}

server.addEventListener("reached", () => (offline.hidden = true));
server.addEventListener("unreachable", () => (offline.hidden = false));
server.addEventListener("unauthorized", () => endSession(true));
leave.addEventListener("click", () => endSession(false));
main.tabIndex = -1;
if (location.pathname.startsWith("/shared/")) {
  document.querySelector(".brand").href = "/";
  show(main, sharedView());
} else {
  addEventListener("hashchange", () => {
    main.focus();
    scrollTo(0, 0);
    route();
  });
  signInFromLink();
  await joinTabs(route);
  if (!main.hasChildNodes()) route();
}
