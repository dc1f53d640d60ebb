"use strict";
// Nothing here parses markup: every string from the log becomes a text node.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const calls = data.calls.reverse();
const form = $("filters").elements;
const STATUSES = ["ok", "error", "timeout", "denied", "pending", "running", "interrupted"];
const MENUS = ["tool", "action", "status", "source"];
const FLAGS = { asked: "asked", changed: "made changes" };
const DIFF_TONES = { "+": "ok", "-": "denied", "@": "pending" };
const BARS = 60;
const PAGE = 200;
let period = null;
let matching = [];

function make(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  for (const child of children) node.append(child);
  return node;
}

const number = (count) => count.toLocaleString("en");
const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const when = (seconds) => new Date(seconds * 1000).toLocaleString("sv");
const tone = (status) => (STATUSES.includes(status) ? status : "");

function drawHeader() {
  const scope = calls.length < data.total ? `The latest ${number(calls.length)} of ` : "";
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  $("scope").textContent = `${scope}${plural(data.total, "call")}. Made ${when(data.made)}; times are in ${zone}.`;
  for (const chain of data.chains) {
    const broken = chain.problems.length > 0;
    $("chains").append(make("li", broken ? "denied" : "ok",
      make("b", "", broken ? "Broken chain" : "Chain verified"), ` ${chain.name}, ${plural(chain.records, "record")}`,
      ...(broken ? chain.problems : [`head ${chain.head}`]).map((text) => make("small", "", text))));
  }
  for (const menu of MENUS) {
    for (const value of [...new Set(calls.map((call) => call[menu]))].sort()) form[menu].add(new Option(value, value));
  }
  form.source.hidden = form.source.length <= 2;
}

function matches(call, text) {
  if (MENUS.some((menu) => form[menu].value && form[menu].value !== call[menu])) return false;
  if (Object.keys(FLAGS).some((flag) => form[flag].checked && !call[flag])) return false;
  if (period && (call.time < period[0] || call.time > period[1])) return false;
  if (!text) return true;
  call.words ??= [call.facts.map((fact) => fact[1]), call.args, call.diffs, call.output].flat(2).join("\n").toLowerCase();
  return call.words.includes(text);
}

function tile(label, className, count, pressed, press) {
  const button = make("button", className, make("b", "", number(count)), label);
  button.setAttribute("aria-pressed", pressed);
  button.onclick = () => { press(); update(); };
  return button;
}

function drawCounts() {
  const count = (test) => matching.filter(test).length;
  const tiles = [tile("calls", "", matching.length, false, clear)];
  for (const status of STATUSES.filter((each) => calls.some((call) => call.status === each))) {
    const chosen = form.status.value === status;
    tiles.push(tile(status, status, count((call) => call.status === status), chosen,
      () => { form.status.value = chosen ? "" : status; }));
  }
  for (const [flag, label] of Object.entries(FLAGS)) {
    tiles.push(tile(label, "", count((call) => call[flag]), form[flag].checked,
      () => { form[flag].checked = !form[flag].checked; }));
  }
  $("counts").replaceChildren(...tiles);
}

function extent(group) {
  return group.reduce(([low, high], call) => [Math.min(low, call.time), Math.max(high, call.time)], [Infinity, 0]);
}

function drawTimeline() {
  $("timeline").parentNode.hidden = !calls.length;
  if (!calls.length) return;
  const [start, end] = period ?? extent(calls);
  const width = (end - start) / BARS || 1;
  const groups = Array.from({ length: BARS }, () => []);
  for (const call of matching) groups[Math.min(BARS - 1, Math.floor((call.time - start) / width))].push(call);
  const tallest = Math.max(1, ...groups.map((group) => group.length));
  $("timeline").replaceChildren(...groups.map((group, index) => {
    const bar = make("button");
    bar.title = `${when(start + index * width)}: ${plural(group.length, "call")}`;
    bar.disabled = !group.length;
    bar.onclick = () => { period = extent(group); update(); };
    for (const status of STATUSES) {
      const count = group.filter((call) => call.status === status).length;
      if (count) bar.appendChild(make("i", status)).style.height = `${(100 * count) / tallest}%`;
    }
    return bar;
  }));
  const labels = [when(start), `Tallest bar: ${plural(tallest, "call")}. Click a bar to zoom in.`, when(end)];
  labels.forEach((label, index) => { $("axis").children[index].textContent = label; });
}

function detail(call) {
  const facts = make("dl");
  for (const [label, text] of call.facts) facts.append(make("dt", "", label), make("dd", "", text));
  const body = make("div");
  for (const [name, text] of call.args) body.append(make("h2", "", name), make("pre", "", text));
  for (const [title, diff] of call.diffs) {
    body.append(make("h2", "", title));
    const lines = diff.replace(/\n$/, "").split("\n").map((line) => make("span", DIFF_TONES[line[0]], line));
    if (diff) body.append(make("pre", "diff", ...lines));
  }
  if (call.output) body.append(make("h2", "", "output"), make("pre", "", call.output));
  body.append(make("h2", "", "record"), facts);
  return body;
}

function row(call) {
  const remark = form.source.hidden ? call.remark : `${call.source} · ${call.remark}`;
  const node = make("details", "", make("summary", tone(call.status),
    make("time", "", when(call.time)), make("span", "status", call.status), make("span", "action", call.action),
    make("div", "", make("code", "", make("b", "", call.tool), " ", call.subject), make("small", "", remark))));
  node.addEventListener("toggle", () => node.append(detail(call)), { once: true });
  return node;
}

function drawMore() {
  const drawn = $("calls").children.length;
  $("calls").append(...matching.slice(drawn, drawn + PAGE).map(row));
  $("calls").hidden = !matching.length;
  $("more").hidden = drawn + PAGE >= matching.length;
}

function clear() {
  $("filters").reset();
  period = null;
}

function update() {
  const text = form.text.value.trim().toLowerCase();
  matching = calls.filter((call) => matches(call, text));
  const within = period ? `, from ${when(period[0])} to ${when(period[1])}` : "";
  $("shown").textContent = matching.length ? `${plural(matching.length, "call")}${within}, newest first` : "No calls match.";
  $("calls").replaceChildren();
  drawCounts();
  drawTimeline();
  drawMore();
}

$("filters").oninput = update;
$("filters").onsubmit = (event) => event.preventDefault();
$("clear").onclick = () => { clear(); update(); };
$("more").onclick = drawMore;
drawHeader();
update();
