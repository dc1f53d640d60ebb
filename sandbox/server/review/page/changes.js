// A list of changes, each with its diff and, where part of a request can be approved, its tick.
import { make, number } from "./calls.js";
import { ROW_HEIGHT, diffRows, lazily } from "./diff.js";
import { button, fill, labelled, narrow, styled, withProperties } from "./widgets.js";

const FILES_AT_ONCE = 40;
const HEADER_HEIGHT = 50;
/** A longer diff starts closed, unless its file is flagged, so that it does not bury the files after it. */
const MAX_OPEN_LINES = 400;
const LAYOUT = "sandbox-diff-layout";
const KIND_TONES = { created: "ok", deleted: "denied", modified: "error", git: "timeout" };

const lineCount = (change) => (change.diff ? change.diff.split("\n").length - 1 : change.listing.length);
const startsOpen = (change) =>
  change.kind === "git" || change.flags.length > 0 || (change.diff !== "" && lineCount(change) <= MAX_OPEN_LINES);
const sideBySide = () => !narrow.matches && localStorage.getItem(LAYOUT) !== "unified";

export class ChangeList {
  #entries;
  #files = make("div", "files");
  #allTick;
  #onTick;
  #lastTick = -1;

  constructor(changes, title, totals = [], onTick = () => {}) {
    this.#entries = changes.map((change) => ({ change, open: startsOpen(change), ticked: true, inner: [] }));
    for (const entry of this.#entries) {
      entry.outer = this.#entries[entry.change.within];
      entry.outer?.inner.push(entry);
    }
    this.tickable = this.#entries.filter((entry) => entry.change.paths.length);
    this.#onTick = onTick;
    this.#allTick = this.#checkbox("All changes", (ticked) => this.#tick(this.tickable, ticked));
    const layout = button("quiet wide-only", () => {
      localStorage.setItem(LAYOUT, sideBySide() ? "unified" : "split");
      layout.textContent = sideBySide() ? "Unified" : "Side by side";
      this.#draw();
    }, sideBySide() ? "Unified" : "Side by side");
    this.node = make("section", "changes",
      make("header", "", this.tickable.length > 0 && this.#allTick, make("h2", "", title), make("span", "totals", styled(totals)),
        button("quiet", () => this.toggleAll(), "Fold all"), layout),
      this.#files);
    this.#draw();
  }

  /** What to name in an answer, or null for all of it. */
  get paths() {
    return this.ticked.length === this.tickable.length ? null : this.ticked.flatMap((entry) => entry.change.paths);
  }

  get ticked() {
    return this.tickable.filter((entry) => entry.ticked);
  }

  toggleAll() {
    const open = !this.#entries.filter((entry) => lineCount(entry.change)).every((entry) => entry.open);
    for (const entry of this.#entries) entry.open = open;
    this.#draw();
  }

  focusNextTick() {
    this.#lastTick = (this.#lastTick + 1) % this.tickable.length;
    const entry = this.tickable[this.#lastTick];
    if (!entry) return;
    this.#files.children[Math.floor(this.#entries.indexOf(entry) / FILES_AT_ONCE)].draw();
    entry.box.focus({ preventScroll: true });
    entry.box.closest(".file").scrollIntoView({ block: "start" });
  }

  #checkbox(name, change) {
    const box = withProperties(make("input"), { type: "checkbox", checked: true, onchange: () => change(box.checked) });
    return labelled(box, name);
  }

  /** Naming a folder approves all that is in it. So it is never ticked while something in it is not. */
  #tick(entries, ticked) {
    const spread = (entry) => { entry.ticked = ticked; entry.inner.forEach(spread); };
    for (const entry of entries) {
      spread(entry);
      for (let outer = entry.outer; outer && !ticked; outer = outer.outer) outer.ticked = false;
    }
    for (const entry of this.#entries) if (entry.box) entry.box.checked = entry.ticked;
    this.#allTick.checked = this.paths === null;
    this.#allTick.indeterminate = this.paths?.length > 0;
    this.#onTick();
  }

  #draw() {
    const height = (entry) => HEADER_HEIGHT + (entry.open ? ROW_HEIGHT * lineCount(entry.change) : 0);
    fill(this.#files, lazily(this.#entries, FILES_AT_ONCE, height, (entry) => this.#file(entry)));
    this.#files.firstChild?.draw();
    const closed = this.#entries.some((entry) => !entry.open && lineCount(entry.change));
    this.node.querySelector("header button").textContent = closed ? "Open all" : "Close all";
  }

  #file(entry) {
    const { change } = entry;
    const body = make("div", "lines");
    const show = (open) => {
      entry.open = open;
      toggle.setAttribute("aria-expanded", open);
      fill(body, open && contents(change));
    };
    const toggle = button("toggle", () => show(!entry.open),
      make("span", `kind ${KIND_TONES[change.kind] ?? "interrupted"}`, change.kind),
      change.flags.map((flag) => make("span", "flag", flag)),
      make("code", "name", change.name), make("small", "detail", change.detail),
      make("span", "counts", change.added > 0 && make("span", "added", `+${number(change.added)}`),
        change.removed > 0 && make("span", "removed", `−${number(change.removed)}`)));
    toggle.disabled = !lineCount(change);
    if (change.paths.length || entry.outer) {
      entry.box = this.#checkbox(change.name, (ticked) => this.#tick([entry], ticked));
      Object.assign(entry.box, { checked: entry.ticked, disabled: !change.paths.length });
    }
    show(entry.open);
    return make("article", "file card", make("header", "", entry.box && make("label", "", entry.box), toggle), body);
  }
}

function contents({ name, kind, diff, listing }) {
  if (diff) return diffRows(name, diff, sideBySide() && kind !== "created" && kind !== "deleted");
  return listing.length > 0 && make("pre", "listing", styled(listing));
}
