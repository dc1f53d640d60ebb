// Searching the audit log. The server filters, and the HTML report's own code shows the calls.
import { get, query } from "./api.js";
import { STATUSES, callRow, extent, histogram, make, plural } from "./calls.js";
import { button, fill, labelled, latestOnly, problemList, withProperties } from "./widgets.js";

const PAGE = 200;
const TYPING_MS = 200;
const PERIODS = [["3600", "Last hour"], ["86400", "Last day"], ["604800", "Last week"], ["2592000", "Last 30 days"]];
/** Filters that only a link or a bar sets. They show as buttons that remove them. */
const FROM_LINKS = { run: "run", agent: "agent", id: "call", since: "from", until: "to" };

const field = (name, label, properties = {}) => labelled(withProperties(make("input"), { name, placeholder: label, ...properties }), label);
const options = (any, pairs) => [new Option(any, ""), ...pairs.map(([value, text = value]) => new Option(text, value))];
const menu = (name, any, pairs) => labelled(withProperties(make("select", "", options(any, pairs)), { name }), any);
const iso = (seconds) => new Date(seconds * 1000).toISOString();

export class AuditView {
  #extras = make("span", "extras");
  #form = make("form", "filters",
    field("text", "Search commands, arguments and rules", { type: "search" }), field("path", "Path or glob"), field("tool", "Tool", { size: 9 }),
    menu("sandbox", "Any workspace", []), menu("status", "Any status", STATUSES.map((each) => [each])),
    menu("action", "Any action", [["allow"], ["preview"], ["ask"], ["deny"], ["invalid"]]), menu("last", "Any time", PERIODS),
    make("label", "", field("asked", "Asked", { type: "checkbox", value: "true" }), " Asked"), this.#extras);
  #chart = make("div");
  #shown = make("p", "dim");
  #rows = make("section", "calls card");
  #more = button("", () => this.#search(this.#calls), "Show more");
  node = make("div", "audit", this.#form, this.#chart, this.#shown, this.#rows, this.#more);
  #values = {};
  #calls = [];

  constructor() {
    let timer;
    this.#form.autocomplete = "off";
    this.#form.onsubmit = (event) => event.preventDefault();
    this.#form.oninput = () => {
      clearTimeout(timer);
      timer = setTimeout(() => this.#narrow({ asked: "", ...Object.fromEntries(new FormData(this.#form)) }), TYPING_MS);
    };
    this.#rows.hidden = this.#more.hidden = true;
  }

  async show(_, values) {
    this.#values = Object.fromEntries(values);
    for (const each of this.#form.querySelectorAll("input, select")) {
      if (each.type === "checkbox") each.checked = values.has(each.name);
      else each.value = values.get(each.name) ?? "";
    }
    this.#search([]);
    const workspaces = await get("workspaces").catch(() => []);
    const { sandbox } = this.#form.elements;
    fill(sandbox, options("Any workspace", workspaces.map((each) => [each.id, each.name])));
    sandbox.value = this.#values.sandbox ?? "";
  }

  focusSearch() {
    this.#form.elements.text.focus();
  }

  key() {
    return false;
  }

  /** The address keeps the filters, so that a search can be shared. */
  #narrow(values) {
    if (!this.node.isConnected) return;
    this.#values = Object.fromEntries(query({ ...this.#values, ...values }));
    history.replaceState(null, "", `#/audit?${query(this.#values)}`);
    this.#search([]);
  }

  #search = latestOnly(this.node, async (guard, earlier) => {
    const { last, ...values } = this.#values;
    fill(this.#extras, Object.entries(FROM_LINKS).filter(([name]) => values[name]).map(([name, label]) =>
      button("", () => this.#narrow({ [name]: "" }), `${label} ${values[name].replace(/[^ -~]/g, "?")} ×`)));
    try {
      const since = values.since ?? (Number(last) > 0 && iso(Date.now() / 1000 - last));
      const until = earlier.at(-1)?.exact ?? values.until;
      const { calls, problems } = await guard(get("audit/view", { ...values, since, until, limit: PAGE }));
      const all = this.#calls = [...earlier, ...calls];
      if (!earlier.length) fill(this.#rows);
      this.#rows.append(...calls.map((call) => callRow(call, !values.sandbox)));
      this.#rows.hidden = !all.length;
      this.#more.hidden = calls.length < PAGE;
      if (values.id && all.length === 1) this.#rows.firstChild.open = true;
      const zoom = (group) => this.#narrow({ since: iso(extent(group)[0] - 0.001), until: iso(extent(group)[1] + 0.002) });
      fill(this.#chart, problemList(problems), all.length > 1 && histogram(all, extent(all), zoom));
      const count = `${this.#more.hidden ? "" : "The latest "}${plural(all.length, "call")}, newest first`;
      this.#shown.textContent = all.length ? count : "No calls match.";
    } catch (error) {
      fill(this.#chart, problemList([error.message]));
      this.#shown.textContent = "";
      this.#rows.hidden = this.#more.hidden = true;
    }
  });
}
