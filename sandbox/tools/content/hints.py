"""What to tell the model when its quote matches nothing, or too much."""

from __future__ import annotations

import heapq
import json
import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from unicodedata import normalize

from sandbox.fs.encoding import spelled
from sandbox.tools.content.paging import numbered

PLACES = 20
"""Matches whose line numbers are given."""
_WIDTH = 300
_LINES = 30
_WORD = re.compile(r"[^\W_]{1,4}")


def places(text: str, starts: Sequence[int], count: int | None = None) -> str:
    """Such as `2 places (lines 14, 80)`."""
    lines = [str(text.count("\n", 0, start) + 1) for start in starts[:PLACES]]
    more = len(starts) > PLACES
    amount = f"over {PLACES}" if more and count is None else str(count or len(starts))
    return f"{amount} places (lines {', '.join(lines)}{', ...' * more})"


def nearest(text: str, old: str, new: str) -> str:
    """The stretch of the file that is most like `old`."""
    advice = "Read the file again, and quote it exactly."
    if len(new.strip()) >= 8 and new in text:
        line = text.count("\n", 0, text.index(new)) + 1
        advice = f"new_string is already at line {line}, so this edit may have been made. {advice}"
    for form, twin in (("NFC", normalize("NFC", old)), ("NFD", normalize("NFD", old))):
        if twin != old and twin in text:
            advice = f"The file encodes its accents another way ({form}): {json.dumps(twin[:_WIDTH])}. Quote that."
    if "\n" in old and old.replace("\n", "\r") in text:
        advice = "The lines there end in a lone \\r. Quote within one line, or write \\r for each line break."
    lines = [line[:_WIDTH] for line in text.removesuffix("\n").split("\n")]
    quoted = [line[:_WIDTH] for line in old.strip("\n").split("\n")[:_LINES]]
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
