// Small parts that the views share.
import { make, when } from "./calls.js";

const TOAST_MS = 6000;
const UNITS = [[86400, "d"], [3600, "h"], [60, "min"]];
const never = () => new Promise(() => {});
let toastTimer;

export const narrow = matchMedia("(max-width: 56rem)");
export const withProperties = (node, properties) => Object.assign(node, properties);
export const button = (className, onclick, ...children) =>
  withProperties(make("button", className, children), { type: "button", onclick });
export const link = (className, href, ...children) => withProperties(make("a", className, children), { href });
export const styled = (pieces) => pieces.map(([text, style]) => make("span", style, text));
export const notice = (title, ...text) => make("div", "empty", make("h1", "", title), make("p", "", text));
export const problemList = (texts) => texts.map((text) => make("p", "problem", text));
export const fill = (node, ...children) => node.replaceChildren(...make("div", "", children).childNodes);
export const sentence = (text) => text[0].toUpperCase() + text.slice(1);
/** The server's ids need no escaping, but one from a link could otherwise name another route. */
export const isId = (text) => /^[\w-]+$/.test(text);

export function labelled(node, ariaLabel) {
  node.setAttribute("aria-label", ariaLabel);
  return node;
}

export function markCurrent(node, current) {
  node.setAttribute("aria-current", current);
  return node;
}

export function duration(seconds) {
  const [size, unit] = UNITS.find(([size]) => seconds >= size) ?? [1, "s"];
  return `${Math.max(0, Math.floor(seconds / size))} ${unit}`;
}

function tell(node) {
  const past = Date.now() / 1000 - node.dataset.time;
  node.textContent = node.dataset.ahead ? `${duration(-past)} left` : past < 10 ? "now" : `${duration(past)} ago`;
  return node;
}

/** A time as its distance from now, which stays up to date. */
export function relativeTime(seconds, ahead = false) {
  const node = withProperties(make("time"), { title: when(seconds) });
  Object.assign(node.dataset, { time: seconds, ahead: ahead ? "yes" : "" });
  return tell(node);
}
setInterval(() => document.querySelectorAll("time[data-time]").forEach(tell), 5000);

export function toast(text, failed = false) {
  const place = document.getElementById("toast");
  fill(place, make("p", failed ? "failed" : "", text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => fill(place), failed ? 3 * TOAST_MS : TOAST_MS);
}

/** Wraps a view's function that fetches. After a reply, only its latest call goes on, and only if the view is still shown. */
export function latestOnly(viewNode, load) {
  let turn = 0;
  return (...values) => {
    const mine = ++turn;
    const guard = (promise) => promise.finally(() => (mine === turn && viewNode.isConnected) || never());
    return load(guard, ...values);
  };
}

/** The item before or after `current`, or the first if there is none. */
export function neighbour(items, current, step) {
  return items[Math.min(items.length - 1, Math.max(0, items.indexOf(current) + step))];
}
