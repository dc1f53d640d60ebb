// The report's own part. It follows calls.js in one module, and so uses its names without importing them.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const calls = data.calls.reverse();
const form = $("filters").elements;
const MENUS = ["tool", "action", "status", "source"];
const FLAGS = { asked: "asked", changed: "made changes" };
const PAGE = 200;
let period = null;
let matching = [];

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

function drawTimeline() {
  const zoom = (group) => { period = extent(group); update(); };
  $("timeline").replaceChildren(calls.length ? histogram(matching, period ?? extent(calls), zoom) : "");
}

function drawMore() {
  const drawn = $("calls").children.length;
  $("calls").append(...matching.slice(drawn, drawn + PAGE).map((call) => callRow(call, !form.source.hidden)));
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
