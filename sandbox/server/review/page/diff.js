// One file's unified hunks as coloured rows, side by side or one under the other.
import { make } from "./calls.js";
import { highlighter } from "./syntax.js";

export const ROW_HEIGHT = 20;
const ROWS_AT_ONCE = 100;
const KINDS = { "+": "added", "-": "removed", " ": "same" };
const SIGNS = { added: "+", removed: "−" };
const isWord = (character) => /[\w\ud800-\udfff]/.test(character ?? "");

const observer = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) target.draw();
}, { rootMargin: "1500px" });

/** Stands in for items until they come near the screen, so that any number of them shows at once. */
export function lazily(items, atOnce, heightOf, draw) {
  return Array.from({ length: Math.ceil(items.length / atOnce) }, (_, index) => {
    const some = items.slice(index * atOnce, (index + 1) * atOnce);
    const place = make("div", "undrawn");
    place.style.height = `${some.reduce((sum, item) => sum + heightOf(item), 0)}px`;
    place.draw = () => {
      observer.unobserve(place);
      if (!place.className) return;
      place.className = place.style.height = "";
      place.append(...some.map(draw));
    };
    observer.observe(place);
    return place;
  });
}

/** Lets go of all that was never drawn, which the observer would keep alive. */
export const forgetUndrawn = () => observer.disconnect();

/** Blocks of lines: a hunk's header, a line that stays, or the lines that go with those that replace them. */
function parse(diff) {
  const blocks = [];
  let [before, after] = [1, 1];
  let last;
  for (const text of diff.replace(/\n$/, "").split("\n")) {
    const kind = KINDS[text[0]];
    if (text[0] === "\\" && last) {
      last.remarks.push(text.slice(2));
    } else if (!kind) {
      [before, after] = text.match(/^@@ -(\d+)\S* \+(\d+)/)?.slice(1).map(Number) ?? [before, after];
      blocks.push({ header: text });
    } else {
      last = { kind, text: text.slice(1), remarks: [], before: kind !== "added" && before++, after: kind !== "removed" && after++ };
      if (kind === "same") blocks.push({ same: last });
      else (blocks.at(-1)?.added ? blocks.at(-1) : blocks[blocks.push({ removed: [], added: [] }) - 1])[kind].push(last);
    }
  }
  for (const { removed = [], added = [] } of blocks) {
    for (const [index, line] of removed.slice(0, added.length).entries()) [line.other, added[index].other] = [added[index], line];
  }
  return blocks;
}

/** The stretch in which a line differs from its counterpart, in whole words. None if they have little in common. */
function differing({ text, other }) {
  if (!other) return [0, 0];
  const most = Math.min(text.length, other.text.length);
  let [start, tail] = [0, 0];
  while (start < most && text[start] === other.text[start]) start++;
  while (tail < most - start && text.at(-tail - 1) === other.text.at(-tail - 1)) tail++;
  while (start && isWord(text[start - 1]) && (isWord(text[start]) || isWord(other.text[start]))) start--;
  while (tail && isWord(text.at(-tail)) && (isWord(text.at(-tail - 1)) || isWord(other.text.at(-tail - 1)))) tail--;
  const shared = (text.slice(0, start) + text.slice(text.length - tail)).trim().length;
  return shared > most / 4 ? [start, text.length - tail] : [0, 0];
}

function code(line, highlight) {
  const stretches = [...highlight(line.text), [...differing(line), "differs"]];
  const cuts = [...new Set([0, line.text.length, ...stretches.flatMap(([start, end]) => [start, end])])].sort((a, b) => a - b);
  const pieces = cuts.slice(1).map((end, index) => {
    const kinds = stretches.filter((each) => each[0] <= cuts[index] && end <= each[1]).map((each) => each[2]);
    const text = line.text.slice(cuts[index], end);
    return kinds.length ? make("span", kinds.join(" "), text) : text;
  });
  const node = make("code", line.kind, pieces, line.remarks.map((remark) => make("small", "", remark)));
  node.dataset.sign = SIGNS[line.kind] ?? "";
  return node;
}

export function diffRows(name, diff, sideBySide) {
  const highlight = highlighter(name);
  const number = (line, side) => make("i", line?.kind ?? "absent", String(line?.[side] || ""));
  const half = (line, side) => [number(line, side), line ? code(line, highlight) : make("code", "absent")];
  const rows = parse(diff).flatMap(({ header, same, removed, added }) => {
    if (header !== undefined) return [{ header }];
    if (same) return [{ left: same, right: same }];
    if (!sideBySide) return [...removed, ...added].map((line) => ({ left: line }));
    return Array.from({ length: Math.max(removed.length, added.length) }, (_, index) => ({ left: removed[index], right: added[index] }));
  });
  return lazily(rows, ROWS_AT_ONCE, () => ROW_HEIGHT, ({ header, left, right }) => {
    if (header !== undefined) return make("code", "hunk-header", header);
    if (sideBySide) return make("div", "row split", half(left, "before"), half(right, "after"));
    return make("div", "row", number(left, "before"), half(left, "after"));
  });
}
