// Signing in, following the inbox, and passing the address and the keys to the view that is shown.
import { get, isSignedIn, signIn, signOut } from "./api.js";
import { AuditView } from "./audit.js";
import { InboxView } from "./inbox.js";
import { TimelineView } from "./timeline.js";
import { fill, markCurrent } from "./widgets.js";

const RETRY_MS = 2000;
const $ = (selector) => document.querySelector(selector);
const views = new Map([["inbox", new InboxView()], ["timeline", new TimelineView()], ["audit", new AuditView()]]);
let view;

function route() {
  const [place, search] = location.hash.slice(2).split("?");
  const [given, ...path] = place.split("/");
  const name = views.has(given) ? given : "inbox";
  if (view !== views.get(name)) fill($("main"), (view = views.get(name)).node);
  for (const tab of $("nav").children) markCurrent(tab, tab.hash === `#/${name}`);
  view.show(path, new URLSearchParams(search));
}

/** Each request is held by the server until the inbox changes, or for a moment. */
async function follow() {
  for (let after = ""; ;) {
    const inbox = await get("inbox", { after }).catch(() => null);
    Object.assign($("#live"), inbox ? { className: "ok", textContent: "Live" } : { className: "denied", textContent: "Offline" });
    if (!inbox) await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    if (!inbox?.requests) continue;
    after = inbox.version;
    const count = inbox.requests.length;
    Object.assign($("#count"), { textContent: count, hidden: !count });
    document.title = count ? `(${count}) sandbox` : "sandbox";
    $("#user").textContent = inbox.user;
    views.get("inbox").update(inbox.requests, inbox.problems);
  }
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || $("#keys").open) return;
  if (event.key === "Enter" && event.repeat) return event.preventDefault(); // A key that is held down answers nothing.
  if (event.key === "Escape") return document.activeElement.blur();
  if (event.target.matches("input:not([type=checkbox]), select")) return;
  const tab = $("nav").children[Number(event.key) - 1];
  if (tab) tab.click();
  else if (event.key === "?") $("#keys").showModal();
  else if (event.key === "/") {
    if (view !== views.get("audit")) {
      history.pushState(null, "", "#/audit");
      route();
    }
    view.focusSearch();
  } else if (!view.key(event.key)) return;
  event.preventDefault();
}

function start() {
  $("nav").hidden = $("#account").hidden = false;
  $("#sign-out").onclick = signOut;
  $("#show-keys").onclick = () => $("#keys").showModal();
  $("#keys").onclick = () => $("#keys").close();
  addEventListener("hashchange", () => linkedToken() || route());
  addEventListener("keydown", onKey);
  document.addEventListener("visibilitychange", () => views.get("inbox").rearm());
  route();
  follow();
}

async function tryToken(token, remember) {
  try {
    await signIn(token, remember);
    return true;
  } catch (error) {
    $("#sign-in .alert").textContent = error.status === 401 ? "That token is not valid, or no longer is." : error.message;
    return false;
  }
}

function askForToken() {
  const form = $("#sign-in");
  form.hidden = false;
  form.elements.token.focus();
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (await tryToken(form.elements.token.value.trim(), form.elements.remember.checked)) location.reload();
  };
}

const linkedToken = () => location.hash.match(/^#token=(.+)/)?.[1];
addEventListener("hashchange", () => linkedToken() && location.reload());
if (linkedToken()) {
  const token = linkedToken();
  history.replaceState(null, "", "#/inbox"); // This keeps it out of the address bar, and off a shared screen.
  await tryToken(token, true);
}
if (isSignedIn()) start();
else askForToken();
