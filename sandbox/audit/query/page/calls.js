// Calls on record, as the HTML report and the web page both show them.
// Nothing here parses markup: every string from the log becomes a text node.
export const STATUSES = ["ok", "error", "timeout", "denied", "pending", "running", "interrupted"];
const DIFF_TONES = { "+": "ok", "-": "denied", "@": "pending" };
const BARS = 60;

/** An element. A child is a node, a text or a list of those, and is left out if it is false, null or empty. */
export function make(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

export const number = (count) => count.toLocaleString("en");
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const when = (seconds) => new Date(seconds * 1000).toLocaleString("sv");
export const tone = (status) => (STATUSES.includes(status) ? status : "");

export function extent(calls) {
  return calls.reduce(([low, high], call) => [Math.min(low, call.time), Math.max(high, call.time)], [Infinity, 0]);
}

/** Bars of calls over time, coloured by status. `zoom` gets the calls of the bar that is clicked. */
export function histogram(calls, [start, end], zoom) {
  const width = (end - start) / BARS || 1;
  const groups = Array.from({ length: BARS }, () => []);
  for (const call of calls) groups[Math.min(BARS - 1, Math.floor((call.time - start) / width))].push(call);
  const tallest = Math.max(1, ...groups.map((group) => group.length));
  const bars = groups.map((group, index) => {
    const bar = make("button");
    bar.title = `${when(start + index * width)}: ${plural(group.length, "call")}`;
    bar.disabled = !group.length;
    bar.onclick = () => zoom(group);
    for (const status of STATUSES) {
      const count = group.filter((call) => call.status === status).length;
      if (count) bar.appendChild(make("i", status)).style.height = `${(100 * count) / tallest}%`;
    }
    return bar;
  });
  const labels = [when(start), `Tallest bar: ${plural(tallest, "call")}. Click a bar to zoom in.`, when(end)];
  return make("div", "card", make("div", "bars", bars), make("div", "axis", labels.map((text) => make("span", "", text))));
}

function callDetail(call) {
  const block = (title, body) => [make("h2", "", title), body];
  const diffLines = (diff) => diff.replace(/\n$/, "").split("\n").map((line) => make("span", DIFF_TONES[line[0]], line));
  return make("div", "",
    call.args.map(([name, text]) => block(name, make("pre", "", text))),
    call.diffs.map(([title, diff]) => block(title, diff && make("pre", "diff", diffLines(diff)))),
    call.output && block("output", make("pre", "", call.output)),
    block("record", make("dl", "", call.facts.map(([label, text]) => [make("dt", "", label), make("dd", "", text)]))));
}

/** One line, which opens to all that is on record. It goes in an element of the class `calls`. */
export function callRow(call, withSource) {
  const remark = withSource ? `${call.source} · ${call.remark}` : call.remark;
  const node = make("details", "", make("summary", tone(call.status),
    make("time", "", when(call.time)), make("span", "status", call.status), make("span", "action", call.action),
    make("div", "", make("code", "", make("b", "", call.tool), " ", call.subject), make("small", "", remark))));
  node.addEventListener("toggle", () => node.append(callDetail(call)), { once: true });
  return node;
}

