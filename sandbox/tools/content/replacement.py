"""Replacing quoted text in a file. Whatever the model did not mean to change keeps the file's own spelling.

Matching works on the *view*: the text as read_file shows it, with `\\r\\n` as `\\n`. An exact match is tried first.
If there is none, it tries again while it ignores, in turn, read_file's line numbers, curly against straight quotes,
and whitespace. Such a match must be unique, and the new text is then refitted to the file's quotes and indentation.
Last, each place is mapped back from the view to the text, with the file's line endings.

Text that is merely similar never matches. It only serves as a hint in the error.
"""

from __future__ import annotations

import heapq
import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import islice, pairwise
from typing import NamedTuple
from unicodedata import normalize

from sandbox.errors import ToolError
from sandbox.fs.encoding import STRAIGHT_QUOTES, is_legacy, refuse_mixing, spelled, unspelled
from sandbox.text import plural
from sandbox.tools.content.paging import numbered
from sandbox.workspace.secrets.masking import Masking

MAX_INEXACT = 8 << 20
"""Characters of a file in which inexact matches are tried."""
MAX_PLACES = 1_000_000
"""Matches that one edit replaces."""
MAX_GROWTH = 100 << 20
"""Characters that one edit adds."""
MAX_LISTED_PLACES = 20
"""Matches whose line numbers an error gives."""
MAX_COMPARED_PAIRS = 250_000
"""Pairs of old and new lines or words that difflib, which is quadratic, may look at."""
MAX_SAMPLED_LINES = 2000
"""Lines from which the unit of indentation is guessed."""
MAX_HINT_LINES = 30
MAX_HINT_WIDTH = 300

_PREFIX = re.compile(r" *(\d{1,12})(?:\t|$)")
_GAP = re.compile(r"(?<=\S)\s++(?=\S)")
_WORD = re.compile(r"[^\W_]{1,4}")


class AmbiguousMatch(ToolError):
    """`old_string` matches exactly in several places. The result's data says in how many."""

    def __init__(self, message: str, matches: int) -> None:
        super().__init__(message)
        self.data = {"matches": matches}


class Replaced(NamedTuple):
    text: str
    places: int
    inexact: str = ""
    """What had to be ignored to find the match. Empty if it was exact."""


class _Place(NamedTuple):
    """The characters from `start` to `end`, and the text to put there."""

    start: int
    end: int
    new: str


def replace(
    text: str, old: str, new: str, masking: Masking, *, replace_all: bool = False, fuzzy: bool = True
) -> Replaced:
    """Replace `old` with `new`, or raise `ToolError`. Without `fuzzy`, whitespace must match exactly."""
    if old == new:
        raise ToolError("old_string and new_string are the same, so there is nothing to change.")
    if not old:
        if text:
            raise ToolError("old_string is empty. Quote the text to replace, or use write_file for the whole file.")
        return Replaced(new, 1)
    if is_legacy(text) and (raw := unspelled(old, text)) != old:
        old, new = raw, unspelled(new, text)
    refuse_mixing(new, text)
    literal = "\r" in old and old in text
    view = text if literal else text.replace("\r\n", "\n")
    if not literal and ("\r\n" in old or len(view) < len(text)):
        old, new = old.replace("\r\n", "\n"), new.replace("\r\n", "\n")

    inexact = ""
    if old in view:
        places = _exact(view, old, new, replace_all)
    else:
        inexact, place = _inexact(view, old, new, fuzzy, masking)
        places = [place]
    pieces: list[str] = []
    at = 0
    for start, end, replacement in places if len(view) == len(text) else _with_endings(text, places):
        pieces += (text[at:start], replacement)
        at = end
    return Replaced("".join([*pieces, text[at:]]), len(places), inexact)


def insert(text: str, after_line: int, new: str) -> Replaced:
    """Insert `new` as whole lines, ended like the line before them. A file with no final newline gets none."""
    refuse_mixing(new, text)
    lines = text.split("\n", after_line)
    ended = len(lines) > after_line
    if not ended and len(lines) - (not lines[-1]) < after_line:
        raise ToolError(f"insert_line is past the end: the file has {plural(len(lines) - (not lines[-1]), 'line')}.")
    at = len(text) - len(lines[-1]) if ended else len(text)
    neighbour = text.rfind("\n", 0, at) if at else text.find("\n")
    ending = "\r\n" if neighbour > 0 and text[neighbour - 1] == "\r" else "\n"
    block = new.replace("\r\n", "\n").removesuffix("\n").replace("\n", ending)
    return Replaced(text[:at] + (block + ending if ended else ending + block) + text[at:], 1)


def _exact(view: str, old: str, new: str, replace_all: bool) -> list[_Place]:
    if not replace_all:
        starts = list(islice(_starts(view, old, 1), MAX_LISTED_PLACES + 1))
        if len(starts) > 1:
            count = max(len(starts), view.count(old))
            where = _describe_places(view, starts, count)
            raise AmbiguousMatch(f"old_string matches {where}. Include more context, or set replace_all.", count)
        return [_Place(starts[0], starts[0] + len(old), new)]
    count = view.count(old)
    if count > MAX_PLACES or count * (len(new) - len(old)) > MAX_GROWTH:
        raise ToolError(f"old_string matches {count:,} places, which is too much for one edit. Use sed in bash.")
    return [_Place(start, start + len(old), new) for start in _starts(view, old, len(old))]


def _starts(text: str, part: str, step: int = 1) -> Iterator[int]:
    at = text.find(part)
    while at >= 0:
        yield at
        at = text.find(part, at + step)


def _candidates(text: str, part: str) -> Iterator[int]:
    """Where an inexact match may start. Each takes a closer look, so their number is bounded."""
    max_count = max(MAX_LISTED_PLACES + 1, 2_000_000_000 // (len(text) + 2000 * len(part) + 100_000))
    for count, start in enumerate(_starts(text, part)):
        if count > max_count:
            raise ToolError("old_string has no exact match, and resembles too many places. Quote the text exactly.")
        yield start


def _inexact(view: str, old: str, new: str, fuzzy: bool, masking: Masking) -> tuple[str, _Place]:
    """The one place that matches once something is ignored, and what that was."""
    if len(view) > MAX_INEXACT:
        raise ToolError("old_string was not found. In a file this large it must match exactly.")
    ways = [("", _as_quoted), ("straight against curly quotes", _across_quotes)]
    if fuzzy:
        ways.append(("whitespace and indentation", _across_whitespace))
    readings = [("", old, new)]
    if (bare := _without_numbers(old, new)) and bare[0].strip():
        readings.append(("line-number prefixes", *bare))
    for overlooked, find in ways:
        for stripped, quoted, replacement in readings:
            places = find(view, quoted, replacement)
            if stripped:
                places = (p for p in places if not view[view.rfind("\n", 0, p.start) + 1 : p.start].strip())
            found = list(islice(places, MAX_LISTED_PLACES + 1))
            inexact = " and ".join(filter(None, (stripped, overlooked)))
            if len(found) == 1:
                return inexact, found[0]
            if found:
                where = _describe_places(view, [place.start for place in found])
                raise ToolError(
                    f"old_string has no exact match. Ignoring {inexact}, it matches {where}, and an inexact match "
                    "must be unique. Quote the text exactly, with more context."
                )
    raise ToolError(f"old_string was not found. {_not_found_hint(masking.text(view), readings[-1][1], new)}")


def _without_numbers(old: str, new: str) -> tuple[str, str] | None:
    """Both strings without read_file's prefixes, if each line of `old` has one and they count up."""
    prefixes = [_PREFIX.match(line) for line in old.removesuffix("\n").split("\n")]
    numbers = [int(prefix[1]) for prefix in prefixes if prefix]
    if len(numbers) < len(prefixes) or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        return None
    # In `new`, a number is a prefix only if it is near those quoted. Any other is data.
    near = range(numbers[0], numbers[-1] + new.count("\n") + 2)

    def bare(text: str) -> str:
        lines = ((line, _PREFIX.match(line)) for line in text.split("\n"))
        return "\n".join(line[found.end() :] if found and int(found[1]) in near else line for line, found in lines)

    return bare(old), bare(new)


def _as_quoted(view: str, old: str, new: str) -> Iterator[_Place]:
    return (_Place(start, start + len(old), new) for start in _candidates(view, old))


def _across_quotes(view: str, old: str, new: str) -> Iterator[_Place]:
    for start in _candidates(_straight(view), _straight(old)):
        actual = view[start : start + len(old)]
        yield _Place(start, start + len(old), _requoted(old, actual, new))


def _straight(text: str) -> str:
    return text if text.isascii() else text.translate(STRAIGHT_QUOTES)


def _requoted(old: str, actual: str, new: str) -> str:
    """`new`, with the file's quotes wherever it keeps those of `old`."""
    theirs, ours = (re.findall("[\"'‘’“”]", text) for text in (old, actual))
    if theirs == ours:
        return new
    if _straight(actual) == actual:
        return _straight(new)
    if re.findall("[\"'‘’“”]", new) == theirs:
        return re.sub("[\"'‘’“”]", lambda _: ours.pop(0), new)
    words = [re.findall(r"\w+|\S", text) for text in (old, actual)]
    spans = list(re.finditer(r"\w+|\S", new))
    letters = list(new)
    for index, source in _carried_over(words[0], [span[0] for span in spans]).items():
        letters[spans[index].start()] = words[1][source][0]
    return "".join(letters)


def _across_whitespace(view: str, old: str, new: str) -> Iterator[_Place]:
    """The places that match once each line is stripped, and its inner whitespace is squeezed to single spaces."""
    if not old.strip():
        return
    to_line_end = old.endswith("\n") and new.endswith("\n")
    if to_line_end:
        old, new = old[:-1], new[:-1]
    lines, quoted = view.split("\n"), old.split("\n")
    squeezed, needle = ("\n".join(" ".join(line.split()) for line in _straight(t).split("\n")) for t in (view, old))
    row = offset = seen = 0
    for at in _candidates(squeezed, needle):
        stop = at + len(needle)
        if _splits_word(squeezed, at) or _splits_word(squeezed, stop):
            continue
        ends_line = squeezed[stop : stop + 1] in ("", "\n")
        if to_line_end and not ends_line:
            continue
        passed = squeezed.count("\n", seen, at)
        offset += sum(map(len, lines[row : row + passed])) + passed
        row, seen = row + passed, at
        actual = lines[row : row + len(quoted)]
        before = squeezed[squeezed.rfind("\n", 0, at) + 1 : at]
        through = squeezed[squeezed.rfind("\n", 0, stop) + 1 : stop]
        if not ends_line or not (to_line_end or quoted[-1] != quoted[-1].rstrip()):
            actual[-1] = actual[-1][: _column_after(actual[-1], through)]
        start = 0
        if before:
            start = _column_after(lines[row], before)
            start += len(_indent_of(lines[row][start:])) if quoted[0].strip() else 0
        actual[0] = actual[0][start:]
        matched = "\n".join(actual)
        replacement = _refitted(quoted, actual, _requoted(old, matched, new), lines, row, bool(before))
        if replacement is not None:
            yield _Place(offset + start, offset + start + len(matched), replacement)


def _splits_word(text: str, at: int) -> bool:
    return at > 0 and re.fullmatch(r"\w\w", text[at - 1 : at + 1]) is not None


def _column_after(line: str, squeezed: str) -> int:
    """The column in `line` at which `squeezed`, a start of that line with its whitespace squeezed, ends."""
    visible = len(squeezed.replace(" ", ""))
    return next(islice(re.finditer(r"\S", line), visible - 1, None)).end() if visible else 0


def _refitted(quoted: list[str], actual: list[str], new: str, file: list[str], row: int, midline: bool) -> str | None:
    """`new` in the file's indentation, or None if that would be a guess.

    Where the quoted lines nest differently from the file's, only an edit that leaves the nesting alone is no guess.
    """
    lines = new.split("\n")
    pairs = [(_indent_of(a), _indent_of(b)) for a, b in zip(quoted, actual, strict=True) if a.strip()]
    # A quote may start at the first word of its line, and so say nothing about that line's indent.
    unindented = bool(pairs[0][1]) and not pairs[0][0] and all(bool(a) == bool(b) for a, b in pairs[1:])
    loose_start = bool(quoted[0].strip()) and (midline or (unindented and not _nest_alike(pairs)))
    if loose_start:
        pairs = pairs[1:]
    if not _nest_alike(pairs):
        if list(map(_indent_of, lines)) != list(map(_indent_of, quoted)):
            return None
        rows = zip(quoted, actual, lines, strict=True)
        return "\n".join(ours if line == theirs else _indent_of(ours) + line.lstrip() for theirs, ours, line in rows)
    reindent = _Reindenter(pairs, lines + quoted, file[max(0, row - 200) : row + 200])
    kept = _carried_over([_straight(line) for line in quoted], [_straight(line) for line in lines])

    def fit(index: int) -> str:
        if index in kept:
            return actual[kept[index]]
        line = reindent(lines[index])
        return _respaced(quoted[index], actual[index], line) if len(lines) == len(quoted) else line

    if loose_start:
        changed = _indent_of(actual[0]) + lines[0].lstrip()
        first = actual[0] if kept.get(0) == 0 else _respaced(quoted[0], actual[0], changed)
        kept = {index: source for index, source in kept.items() if source}
    else:
        first = fit(0)
    fitted = [first, *map(fit, range(1, len(lines)))]
    if quoted[-1].strip() and quoted[-1] != quoted[-1].rstrip() and actual[-1] == actual[-1].rstrip():
        fitted[-1] = fitted[-1].rstrip()
    return "\n".join(fitted)


def _respaced(quoted: str, actual: str, new: str) -> str:
    """A changed line, with the file's tabs and no-break spaces between its words wherever it keeps those quoted."""
    theirs, ours = _GAP.findall(quoted), _GAP.findall(actual)
    if _GAP.findall(new) != theirs or len(ours) != len(theirs):
        return new
    gaps = iter(ours)
    return _GAP.sub(lambda gap: own if (own := next(gaps)).strip(" ") else gap[0], new)


def _carried_over(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """For each item of `new` that carries over from `old`, its index there."""
    shorter = min(len(old), len(new))
    head = next((i for i in range(shorter) if old[i] != new[i]), shorter)
    tail = next((i for i in range(shorter - head) if old[-1 - i] != new[-1 - i]), shorter - head)
    kept = {i: i for i in range(head)} | {len(new) - 1 - i: len(old) - 1 - i for i in range(tail)}
    a, b = old[head : len(old) - tail], new[head : len(new) - tail]
    if 0 < len(a) * len(b) <= MAX_COMPARED_PAIRS:
        for i, j, length in SequenceMatcher(None, a, b).get_matching_blocks():
            kept.update((head + j + k, head + i + k) for k in range(length))
    return kept


def _with_endings(text: str, places: Sequence[_Place]) -> Iterator[_Place]:
    """Map places in the view to places in the text. A kept line keeps its ending; a new one takes its neighbour's."""
    pairs = [found.start() - index for index, found in enumerate(re.finditer("\r\n", text))]
    last_end = text.rfind("\n")
    end_of_line = -1
    for place in places:
        start, end = (at + bisect_left(pairs, at) for at in (place.start, place.end))
        if "\n" not in place.new:
            yield _Place(start, end, place.new)
            continue
        if end_of_line < end:
            end_of_line = text.find("\n", end) if end <= last_end else last_end
        lines_and_endings = re.split("(\r?\n)", text[start:end])
        endings = [*lines_and_endings[1::2], "\r\n" if text[end_of_line - 1 : end_of_line] == "\r" else "\n"]
        if not lines_and_endings[-1] and len(endings) > 1:
            endings[-1] = endings[-2]
        lines = place.new.split("\n")
        kept = _carried_over(lines_and_endings[::2], lines) if len(set(endings)) > 1 else {}
        pieces: list[str] = []
        source = -1
        for index, line in enumerate(lines[:-1]):
            source = kept.get(index, min(source + 1, len(endings) - 1))
            pieces += (line, endings[source])
        yield _Place(start, end, "".join([*pieces, lines[-1]]))


def _indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _width(indent: str) -> int:
    return len(indent.expandtabs(4))


def _nest_alike(pairs: Sequence[tuple[str, str]]) -> bool:
    """Whether lines nest alike in both spellings, given each line's indent as quoted and as it is in the file."""
    widths = sorted({(_width(quoted), _width(actual)) for quoted, actual in pairs})
    return all(a[0] < b[0] and a[1] < b[1] for a, b in pairwise(widths))


def _indent_unit(lines: Sequence[str]) -> str | None:
    """The whitespace that these lines most often add when they go one level deeper."""
    indents = [_indent_of(line) for line in lines[:MAX_SAMPLED_LINES] if line.strip()]
    steps = Counter(b[len(a) :] for a, b in pairwise(indents) if len(b) > len(a) and b.startswith(a))
    usual = ("\t" if "\t" in step else step for step, _ in steps.most_common())
    return next((step for step in usual if step in ("\t", "  ", "   ", "    ", " " * 8)), None)


class _Reindenter:
    """Carries new lines from the model's way of indenting over to the file's."""

    def __init__(self, pairs: Sequence[tuple[str, str]], quoted: Sequence[str], file: Sequence[str]) -> None:
        """`pairs` are the matched lines' indents, `quoted` all lines that the model wrote, and `file` the file's."""
        self._known = {_width(theirs): ours for theirs, ours in pairs}
        self._same = all(theirs == ours for theirs, ours in pairs) and any(ours for _, ours in pairs)
        their_unit = _indent_unit([theirs + "x" for theirs, _ in pairs]) or _indent_unit(quoted) or "    "
        self._their_width = _width(their_unit)
        tabs = "\t" if any("\t" in ours for _, ours in pairs) else None
        self._indent_unit = tabs or _indent_unit([ours + "x" for _, ours in pairs]) or _indent_unit(file) or their_unit

    def __call__(self, line: str) -> str:
        indent, body = _indent_of(line), line.lstrip()
        if not body:
            return ""
        if self._same or not self._known:
            return line
        width = _width(indent)
        if shallower := [known for known in self._known if known <= width]:
            levels, spaces = divmod(width - max(shallower), self._their_width)
            return self._known[max(shallower)] + self._indent_unit * levels + " " * spaces + body
        levels, spaces = divmod(min(self._known) - width, self._their_width)
        base, step = self._known[min(self._known)], self._indent_unit * levels + " " * spaces
        if not base.endswith(step):
            raise ToolError(
                "old_string matches only if indentation is ignored, and new_string cannot be indented to fit. "
                "Quote the lines with the file's own indentation."
            )
        return base.removesuffix(step) + body


def _describe_places(text: str, starts: Sequence[int], count: int | None = None) -> str:
    """Where the matches are, such as `2 places (lines 14, 80)`."""
    lines = [str(text.count("\n", 0, start) + 1) for start in starts[:MAX_LISTED_PLACES]]
    more = len(starts) > MAX_LISTED_PLACES
    amount = f"over {MAX_LISTED_PLACES}" if more and count is None else str(count or len(starts))
    return f"{amount} places (lines {', '.join(lines)}{', ...' if more else ''})"


def _not_found_hint(text: str, old: str, new: str) -> str:
    """What to tell the model when `old` matches nothing: the likely cause, and the lines that are most like it."""
    advice = "Read the file again, and quote it exactly."
    if len(new.strip()) >= 8 and new in text:
        line = text.count("\n", 0, text.index(new)) + 1
        advice = f"new_string is already at line {line}, so this edit may have been made. {advice}"
    for form, twin in (("NFC", normalize("NFC", old)), ("NFD", normalize("NFD", old))):
        if twin != old and twin in text:
            advice = (
                f"The file encodes its accents another way ({form}): {json.dumps(twin[:MAX_HINT_WIDTH])}. Quote that."
            )
    if "\n" in old and old.replace("\n", "\r") in text:
        advice = "The lines there end in a lone \\r. Quote within one line, or write \\r for each line break."
    lines = [line[:MAX_HINT_WIDTH] for line in text.removesuffix("\n").split("\n")]
    quoted = [line[:MAX_HINT_WIDTH] for line in old.strip("\n").split("\n")[:MAX_HINT_LINES]]
    words = set(_WORD.findall("\n".join(quoted).lower()))
    shared = [len(words.intersection(_WORD.findall(line.lower()))) for line in lines]
    rows = heapq.nlargest(12, range(len(lines)), key=lambda row: sum(shared[row : row + len(quoted)]))
    wanted = " ".join(" ".join(quoted).split())[:600]

    def likeness(row: int) -> float:
        there = " ".join(" ".join(lines[row : row + len(quoted)]).split())[:600]
        return SequenceMatcher(None, wanted, there, autojunk=False).ratio()

    score, row = max((likeness(row), -row) for row in rows)
    if score < 0.35:
        return f"Nothing in the file is close to it. {advice}"
    first = max(0, -row - 1)
    excerpt = spelled("\n".join(numbered(lines[first : -row + len(quoted) + 1], first + 1)))
    return f"The nearest text is at line {1 - row}:\n{excerpt}\n{advice}"
