"""Carries new lines from the model's way of indenting over to the file's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from sandbox.errors import ToolError

_SAMPLE = 2000


def indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _width(indent: str) -> int:
    return len(indent.expandtabs(4))


def same_shape(pairs: Sequence[tuple[str, str]]) -> bool:
    """Whether lines nest alike in both spellings, given each line's indent as quoted and as it is in the file."""
    widths = sorted({(_width(quoted), _width(actual)) for quoted, actual in pairs})
    return all(a[0] < b[0] and a[1] < b[1] for a, b in pairwise(widths))


def _unit(lines: Sequence[str]) -> str | None:
    """What these lines most often add when they go one level in."""
    indents = [indent_of(line) for line in lines[:_SAMPLE] if line.strip()]
    steps = Counter(b[len(a) :] for a, b in pairwise(indents) if len(b) > len(a) and b.startswith(a))
    usual = ("\t" if "\t" in step else step for step, _ in steps.most_common())
    return next((step for step in usual if step in ("\t", "  ", "   ", "    ", " " * 8)), None)


class Reindenter:
    def __init__(self, pairs: Sequence[tuple[str, str]], quoted: Sequence[str], file: Sequence[str]) -> None:
        """`pairs` are the matched lines' indents, `quoted` all lines that the model wrote, and `file` the file's."""
        self._known = {_width(theirs): ours for theirs, ours in pairs}
        self._same = all(theirs == ours for theirs, ours in pairs) and any(ours for _, ours in pairs)
        their_unit = _unit([theirs + "x" for theirs, _ in pairs]) or _unit(quoted) or "    "
        self._their_width = _width(their_unit)
        tabs = "\t" if any("\t" in ours for _, ours in pairs) else None
        self._unit = tabs or _unit([ours + "x" for _, ours in pairs]) or _unit(file) or their_unit

    def __call__(self, line: str) -> str:
        indent, body = indent_of(line), line.lstrip()
        if not body:
            return ""
        if self._same or not self._known:
            return line
        width = _width(indent)
        if shallower := [known for known in self._known if known <= width]:
            levels, spaces = divmod(width - max(shallower), self._their_width)
            return self._known[max(shallower)] + self._unit * levels + " " * spaces + body
        levels, spaces = divmod(min(self._known) - width, self._their_width)
        base, step = self._known[min(self._known)], self._unit * levels + " " * spaces
        if not base.endswith(step):
            raise ToolError(
                "old_string matches only if indentation is ignored, and new_string cannot be indented to fit. "
                "Quote the lines with the file's own indentation."
            )
        return base.removesuffix(step) + body
