// A run's timeline, beside the net diff since a point in it, and going back to that point.
import { get, post, query } from "./api.js";
import { make, plural, tone, when } from "./calls.js";
import { ChangeList } from "./changes.js";
import { forgetUndrawn } from "./diff.js";
import { button, fill, isId, labelled, latestOnly, link, markCurrent, neighbour, notice, toast } from "./widgets.js";

const MAX_CALLS = 200;
const MAX_ENTRIES = 500;
/** Stands for the calls that name no run, since an empty value is left out of an address. */
const NO_RUN = " ";

function menu(name, options, chosen, change) {
  const select = labelled(make("select", "", options.map(([value, text]) => new Option(text, value, false, value === chosen))), name);
  select.onchange = () => change(select.value);
  return make("label", "menu", make("small", "", name), select);
}

const runOf = (entry) => entry.run || NO_RUN;
const isChange = (entry) => entry.kind !== "checkpoint";
const title = (entry) => entry.summary || (isChange(entry) ? entry.tool : "Start");

export class TimelineView {
  #list = make("aside");
  #main = make("div", "pane");
  node = make("div", "columns stacked", this.#list, this.#main);
  #place = {};
  #points = [];
  #changes;
  /** The last rewind made here, which can be taken back with one click. */
  #rewound;

  show = latestOnly(this.node, async (guard, [id], values) => {
    try {
      const workspaces = await guard(get("workspaces"));
      this.node.classList.toggle("is-empty", !workspaces.length);
      if (!workspaces.length) return fill(this.#main, notice("No workspaces yet", "One appears here with its first call."));
      if (!id || !isId(id)) return location.replace(`#/timeline/${workspaces[0].id}`);
      const choice = menu("Workspace", workspaces.map((each) => [each.id, each.name]), id, (other) => { location.hash = `#/timeline/${other}`; });
      if (id !== this.#place.id) fill(this.#list, choice);
      const entries = await guard(get(`workspaces/${id}/timeline`));
      const run = values.get("run") ?? runOf(entries.findLast((entry) => entry.kind === "change") ?? entries.at(-1) ?? {});
      // Going back belongs to no run, and shows in each run that it came after.
      const start = entries.findIndex((entry) => runOf(entry) === run);
      const own = entries.filter((entry, index) => runOf(entry) === run || (index > start && ["undo", "rewind"].includes(entry.kind)));
      const point = own.find((entry) => entry.id === values.get("since")) ?? own[0];
      this.#place = { id, run, since: point?.id };
      this.#points = [...new Set(own.map((entry) => entry.id))];
      const runs = new Map(entries.toReversed().map((entry) => [runOf(entry), entry.run_name || "Calls with no run"]));
      const search = { sandbox: id, run: run === NO_RUN ? "" : run };
      const { calls } = await guard(get("audit/view", { ...search, limit: MAX_CALLS }));
      fill(this.#list, make("div", "menus", choice, runs.size > 0 && menu("Run", [...runs], run, (other) => this.#go({ run: other }))),
        this.#events(own, calls.filter((call) => runOf(call) === run)),
        link("more", `#/audit?${query(search)}`, "All calls, in the audit log ›"));
      forgetUndrawn();
      if (!point) return fill(this.#main, notice("No history", "Nothing has changed here within the policy's undo limits."));
      fill(this.#main);
      const others = entries.filter((entry) => entry.kind === "change" && entry.time >= point.time && runOf(entry) !== run);
      this.#showDiff(point, others.length, await guard(get(`workspaces/${id}/diff`, { since: point.id })));
    } catch (error) {
      fill(this.#main, notice("Cannot show that", error.message));
    }
  });

  key(key) {
    const step = { j: 1, k: -1 }[key];
    if (step) this.#go({ run: this.#place.run, since: neighbour(this.#points, this.#place.since, step) });
    else if (key === "v") this.#changes?.toggleAll();
    return Boolean(step) || key === "v";
  }

  #address = (values) => `#/timeline/${this.#place.id}?${query(values)}`;

  #go(values) {
    location.hash = this.#address(values);
  }

  /** The points that can be gone back to, and between them the calls that changed nothing. */
  #events(entries, calls) {
    const { run, since } = this.#place;
    const known = new Set(entries.map((entry) => entry.id));
    const time = (seconds) => Object.assign(make("time", "", when(seconds).slice(11, 19)), { title: when(seconds) });
    const point = (entry) => markCurrent(link(`event ${entry.kind}${entry.undone ? " undone" : ""}`, this.#address({ run, since: entry.id }),
      make("span", "where", make(isChange(entry) ? "code" : "b", "", title(entry)), time(entry.time)),
      entry.changed.map((text) => make("small", "", text))), entry.id === since);
    const call = (each) => link(`event call ${tone(each.status)}`, `#/audit?${query({ id: each.id })}`,
      make("span", "where", make("code", "", each.tool === "bash" ? "" : `${each.tool} `, each.subject),
        each.status !== "ok" && make("span", "status", each.status), time(each.time)));
    const events = [...entries.map((entry) => [entry, point]), ...calls.filter((each) => !known.has(each.id)).map((each) => [each, call])]
      .sort(([one], [other]) => one.time - other.time);
    const skipped = events.length > MAX_ENTRIES ? events.splice(1, events.length - MAX_ENTRIES).length : 0;
    const nodes = events.map(([each, draw]) => draw(each));
    return make("div", "events", nodes[0], skipped > 0 && make("small", "more", `${plural(skipped, "earlier step")} not shown`), nodes.slice(1));
  }

  #showDiff(point, ofOtherRuns, { changes, totals, latest }) {
    const { id } = this.#place;
    this.#changes = new ChangeList(changes, "Net changes", totals);
    const actions = make("div", "choices");
    const offer = () => fill(actions,
      changes.length > 0 && button("danger", confirm, "Rewind to here…"),
      this.#rewound?.workspace === id && button("", () => this.#takeBack("undo", { id: this.#rewound.id }), "Undo the rewind"));
    const confirm = () => {
      const cancel = button("", offer, "Cancel");
      fill(actions, cancel, button("primary danger", () => this.#takeBack("rewind", { to: point.id, latest }), `Take back ${plural(changes.length, "change")}`));
      cancel.focus();
    };
    offer();
    fill(this.#main, make("div", "request",
      make("div", "content",
        make("p", "meta", make("span", "", when(point.time)), ofOtherRuns > 0 && make("span", "notice", `with ${plural(ofOtherRuns, "later change")} of other runs`)),
        make("h1", "", isChange(point) ? ["Since before ", make("code", "", title(point))] : point.summary ? `Since “${point.summary}”` : "Since the start"),
        changes.length ? this.#changes.node : make("p", "dim", "The workspace is as it was then, but for what people changed themselves.")),
      actions.children.length > 0 && make("footer", "answers",
        make("p", "remark", "A rewind keeps what people changed themselves, and can be undone."), actions)));
  }

  async #takeBack(how, body) {
    const { id, run, since } = this.#place;
    for (const each of this.#main.querySelectorAll("footer button")) each.disabled = true;
    try {
      const done = await post(`workspaces/${id}/${how}`, body);
      this.#rewound = how === "rewind" ? { workspace: id, id: done.id } : null;
      toast(done.text);
    } catch (error) {
      toast(error.message, true);
    }
    if (this.node.isConnected) this.show([this.#place.id], query({ run, since }));
  }
}
