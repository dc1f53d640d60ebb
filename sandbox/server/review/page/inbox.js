// The inbox: what waits in every workspace, beside the request that is open.
import { get } from "./api.js";
import { make } from "./calls.js";
import { forgetUndrawn } from "./diff.js";
import { RequestPane } from "./request.js";
import { fill, isId, latestOnly, link, markCurrent, narrow, neighbour, notice, problemList, relativeTime, styled } from "./widgets.js";

/** Of a long path, the end says most. */
const shortName = (name) => (name.length > 24 ? name.replace(/^.+\/(?=.)/, "…/") : name);
const nothingWaits = () => notice("Nothing waits", "A request appears here as soon as an agent needs an answer.");
const gone = () => notice("That request no longer waits", "It was answered elsewhere or withdrawn, or it has expired. ",
  link("", "#/inbox", "Back to the inbox"));

export class InboxView {
  #list = make("aside");
  #main = make("div", "pane");
  node = make("div", "columns", this.#list, this.#main);
  #requests = null;
  #problems = [];
  #answered = new Set();
  /** The id in the address, and the request that is shown for it once that has loaded. */
  #id;
  #pane;
  #isGone = false;
  /** Whether it went while it was shown. The next request then takes its place, which it never does for a stale link. */
  #wasOpen = false;

  show(path) {
    this.#id = path[0];
    this.#open();
    this.#draw();
  }

  /** The inbox has changed. What is open stays open, unless it is gone. */
  update(requests, problems) {
    const known = new Set(this.#requests?.map((each) => each.digest));
    this.#requests = requests.filter((each) => !this.#answered.has(each.digest));
    this.#problems = problems;
    if (!this.node.isConnected) return;
    const now = this.#requests.find((each) => each.id === this.#id);
    const arrived = this.#requests.find((each) => !known.has(each.digest));
    if (this.#pane && now?.digest !== this.#pane.request.digest && !this.#pane.sending) this.#open();
    else if (this.#isGone && now) this.#open();
    else if (this.#isGone && this.#wasOpen && arrived) location.replace(`#/inbox/${arrived.id}`);
    this.#draw();
  }

  key(key) {
    const step = { j: 1, k: -1 }[key];
    if (!step) return this.#pane?.key(key);
    const next = neighbour(this.#requests?.map((each) => each.id) ?? [], this.#id, step);
    if (next) location.hash = `#/inbox/${next}`;
    return true;
  }

  rearm() {
    this.#pane?.arm();
  }

  #open = latestOnly(this.node, async (guard) => {
    this.#wasOpen = Boolean(this.#id) && this.#pane?.request.id === this.#id;
    [this.#pane, this.#isGone] = [null, false];
    forgetUndrawn();
    fill(this.#main);
    if (!this.#id) return;
    try {
      if (!isId(this.#id)) return fill(this.#main, gone());
      this.#pane = new RequestPane(await guard(get(`inbox/${this.#id}`)), (pane) => this.#moveOn(pane));
      fill(this.#main, this.#pane.node);
      scrollTo(0, 0);
    } catch (error) {
      this.#isGone = true;
      fill(this.#main, [404, 409].includes(error.status) ? gone() : notice("Cannot show that request", error.message));
    }
  });

  #moveOn(pane) {
    this.#answered.add(pane.request.digest);
    this.#requests = this.#requests?.filter((each) => each.digest !== pane.request.digest) ?? null;
    if (pane === this.#pane && this.node.isConnected) location.replace("#/inbox");
  }

  #draw() {
    this.node.classList.toggle("has-choice", Boolean(this.#id));
    if (!this.#requests) return;
    const item = (each) => markCurrent(link("item", `#/inbox/${each.id}`,
      make("span", "where", make("b", "", shortName(each.workspace)), each.owner && make("small", "", each.owner), relativeTime(each.created)),
      make("code", "", each.headline),
      make("small", "", each.totals.length ? styled(each.totals) : each.question)), each.id === this.#id);
    const empty = this.#requests.length === 0;
    fill(this.#list, problemList(this.#problems), this.#requests.map(item));
    this.node.classList.toggle("is-empty", empty && !this.#problems.length);
    if (this.#id) return;
    if (empty) fill(this.#main, nothingWaits());
    else if (!narrow.matches) location.replace(`#/inbox/${this.#requests[0].id}`);
  }
}
