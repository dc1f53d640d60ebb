"""A request in Claude Code's prompt, which shows ten lines of a hook's reason and 2,000 characters of a description."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

from sandbox.approval import Request, render, rendering
from sandbox.approval.rendering import paint, recap
from sandbox.text import visible

WIDTH = 76
ROOM = 1950
_RECAP_ROWS = 14


def description(request: Request, publish: Callable[[str], str]) -> str:
    """The whole request if it fits. Otherwise what matters most, and the file in which `publish` has put the whole."""
    if _length(whole := render(request, width=WIDTH)) <= ROOM:
        return whole
    path = visible(publish(render(request, everything=True)))
    head = paint(recap(request, WIDTH, _RECAP_ROWS), False).rstrip("\n")
    diffs = paint(list(rendering.diff_rows(WIDTH, request.changes, False)), False)
    lines = f"Too long to show whole. Read all of it with: less {path}\n{head}\n{diffs}".splitlines(keepends=True)
    kept = sum(used <= ROOM for used in accumulate(map(_length, lines)))
    return "".join(lines[:kept]) + "… cut here" * (kept < len(lines))


def _length(text: str) -> int:
    """As JavaScript counts."""
    return len(text.encode("utf-16-le")) // 2
