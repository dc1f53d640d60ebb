// One request: what is asked and why, its changes, and the answers.
import { post } from "./api.js";
import { make, plural } from "./calls.js";
import { ChangeList } from "./changes.js";
import { button, fill, labelled, link, relativeTime, sentence, styled, toast, withProperties } from "./widgets.js";

/** The answers are dead for this long after they appear, so that a click meant for something else gives none. */
const ARMING_MS = 500;
const LONG_COMMAND = 12;

export class RequestPane {
  #changes;
  #buttons = new Map();
  #message = labelled(withProperties(make("input"), { placeholder: "Tell the model why not", maxLength: 10000 }), "Message for the model");
  #remark = make("p", "remark");
  #onAnswered;
  #armed = false;
  #armingTimer;
  sending = false;

  constructor(request, onAnswered) {
    this.request = request;
    this.#onAnswered = onAnswered;
    this.#changes = new ChangeList(request.changes, "Changes", request.totals, () => this.#update());
    const command = request.command.length > 0 &&
      make("pre", "command", request.command.map((line) => make("div", "", styled(line))));
    const facts = make("dl", "facts", request.facts.map(([label, text]) => [make("dt", "", label), make("dd", "", styled(text))]));
    // No amount of padding in a command can push what it gets off the screen.
    const isLong = request.command.length > LONG_COMMAND || command.textContent?.length > 80 * LONG_COMMAND;
    const size = isLong && make("p", "notice size", `The command has ${plural(request.command.length, "line")}, and ${plural(command.textContent.length, "character")}.`);
    this.node = make("div", "request",
      make("div", "content",
        link("back narrow-only", "#/inbox", "‹ Inbox"),
        make("p", "meta", make("b", "", request.workspace), request.owner && make("span", "", request.owner), relativeTime(request.created),
          request.expires ? relativeTime(request.expires, true) : make("span", "", "the agent is waiting")),
        make("h1", "", request.question),
        make("section", "card call", isLong ? [facts, size, command] : [command, facts], request.output && this.#output()),
        request.changes.length > 0 && this.#changes.node,
        request.tmp_files.length > 0 && new ChangeList(request.tmp_files, "In /tmp, from earlier calls").node),
      this.#answers());
    this.arm();
  }

  arm() {
    this.#armed = false;
    this.#update();
    clearTimeout(this.#armingTimer);
    this.#armingTimer = setTimeout(() => { this.#armed = true; this.#update(); }, ARMING_MS);
  }

  /** As in the terminal, a key only picks an answer, and Enter gives it. */
  key(key) {
    const target = key === "m" ? this.#message : this.#buttons.get(this.request.answers.find((each) => each.key === key));
    if (target?.disabled) document.activeElement.blur();
    else if (target) target.focus();
    else if (key === "p") this.#changes.focusNextTick();
    else if (key === "v") this.#changes.toggleAll();
    else return false;
    return true;
  }

  #output() {
    const { output, failed } = this.request;
    const summary = make("summary", "", "Output", make("code", "", output.trimEnd().split("\n").at(-1)));
    return withProperties(make("details", "output", summary, make("pre", "", output)), { open: failed });
  }

  #answers() {
    for (const answer of this.request.answers) {
      const className = { once: "primary", no: "danger" }[answer.choice] ?? "";
      const key = withProperties(make("kbd", "", answer.key), { ariaHidden: "true" });
      this.#buttons.set(answer, button(className, () => this.#send(answer), make("span"), key));
    }
    const no = this.request.answers.find((answer) => answer.choice === "no");
    this.#message.onkeydown = (event) => {
      if (event.key === "Enter" && !event.isComposing) this.#buttons.get(no).click();
    };
    const others = [...this.#buttons].filter(([answer]) => answer !== no).map(([, node]) => node);
    // A phone has room for yes and no. The other answers come with the rules that they would add.
    const more = button("more-answers narrow-only", () => more.setAttribute("aria-expanded", footer.classList.toggle("unfolded")), "More…");
    // Yes can be reached without scrolling, so what must not be missed stands beside it.
    const alerts = [...this.request.facts.flatMap(([, text]) => text), ...this.request.totals].filter(([, style]) => style === "alert");
    const footer = make("footer", "answers foldable", alerts.length > 0 && make("p", "alerts", styled(alerts)), this.#remark,
      make("div", "choices", others, make("div", "refuse", this.#message, this.#buttons.get(no)), more));
    return footer;
  }

  #update() {
    const { paths, ticked, tickable } = this.#changes;
    for (const [answer, node] of this.#buttons) {
      const partial = answer.choice === "once" && paths !== null;
      const fits = paths === null || answer.choice === "no" || (partial && paths.length > 0);
      node.disabled = !this.#armed || this.sending || !fits;
      node.firstChild.textContent = partial ? `Yes, only ${ticked.length} of ${tickable.length}` : sentence(answer.label);
    }
    const { grants } = this.request;
    if (paths !== null) fill(this.#remark, "What is not ticked is dropped, and the model is told so.");
    else fill(this.#remark, grants.length > 0 && ["“For this session” and “always” allow ", grants.map((rule) => make("code", "", rule))]);
  }

  async #send({ choice, label }) {
    const { id, digest, expires } = this.request;
    const paths = choice === "once" ? this.#changes.paths : null;
    const message = choice === "no" ? this.#message.value.trim() : "";
    this.sending = true;
    this.#update();
    try {
      await post(`requests/${id}/answer`, { digest, answer: { choice, message, paths, channel: "web" } });
    } catch (error) {
      this.sending = false;
      this.#update();
      return toast(error.message, true);
    }
    const later = expires && choice !== "no" ? " It takes effect when its caller resumes it." : "";
    toast(`Answered: ${paths ? "yes, in part" : label}.${later}`);
    this.#onAnswered(this);
  }
}
