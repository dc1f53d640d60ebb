"""Replaces secrets in output, also where a chunk or a cut divides one. Pure."""

from __future__ import annotations

import json
from base64 import b64encode
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from urllib.parse import quote, quote_plus

from sandbox.tools.runner import Captured

_PIECE = 128
"""A long secret is sought in pieces of this many characters, which bounds what a stream holds back."""
_TELLING = 3
"""So much of a secret, beside a cut, is masked."""
_SHORTEST_BASE64 = 8

Span = tuple[int, int, bytes]


class Masking:
    def __init__(self, secrets: Mapping[str, str]) -> None:
        """`secrets` are texts, each with the name to show for it."""
        self._labels: dict[bytes, bytes] = {}
        for secret, name in secrets.items():
            for form in _forms(secret):
                for start in range(0, len(form), _PIECE):
                    piece = form[start : start + _PIECE] if start + _PIECE <= len(form) else form[-_PIECE:]
                    self._labels.setdefault(_bytes(piece), _bytes(f"[masked: {name}]"))
        self._forwards = sorted(self._labels)
        self._backwards = sorted(needle[::-1] for needle in self._labels)
        self._longest = max(map(len, self._labels), default=0)

    def __bool__(self) -> bool:
        return bool(self._labels)

    def text(self, text: str) -> str:
        return MaskedStream(self).feed(_bytes(text), last=True).decode(errors="replace")

    def spans(self, data: bytes) -> list[Span]:
        found = []
        for needle, label in self._labels.items():
            at = data.find(needle)
            while at >= 0:
                found.append((at, at + len(needle), label))
                at = data.find(needle, at + 1)
        return found

    def unfinished(self, data: bytes) -> Span:
        """The longest end of the data with which a secret begins. It may be empty."""
        for start in range(max(len(data) - self._longest, 0), len(data)):
            if needle := _continuing(self._forwards, data[start:]):
                return start, len(data), self._labels[needle]
        return len(data), len(data), b""

    def unstarted(self, data: bytes) -> Span:
        """The longest start of the data with which a secret ends. It may be empty."""
        for end in range(min(len(data), self._longest), 0, -1):
            if needle := _continuing(self._backwards, data[:end][::-1]):
                return 0, end, self._labels[needle[::-1]]
        return 0, 0, b""


class MaskedStream:
    """One stream of output. Whatever may be the start of a secret is held back until more is known."""

    def __init__(self, masking: Masking, after_cut: bool = False) -> None:
        self._masking, self._after_cut = masking, after_cut
        self._held = b""
        self._covered = 0
        """Bytes of `_held` for which a label has been shown."""
        self.masked = False

    def feed(self, data: bytes, last: bool = False, cut: bool = False) -> bytes:
        """`last` says that nothing follows, and `cut` that what follows is missing."""
        data = self._held + data
        spans = self._masking.spans(data)
        unfinished = self._masking.unfinished(data)
        edges = [self._masking.unstarted(data)] * self._after_cut + [unfinished] * cut
        spans += (edge for edge in edges if edge[1] - edge[0] >= _TELLING)
        stop = len(data) if last or cut else unfinished[0]
        pieces: list[bytes] = []
        at = self._covered
        for start, end, label in sorted(spans, key=lambda span: (span[0], -span[1])):
            if start >= stop:
                break
            if start >= at:
                pieces += (data[at:start], label)
                self.masked = True
            at = max(at, end)
        self._held, self._covered = data[stop:], max(at - stop, 0)
        self._after_cut = cut or (self._after_cut and not stop)
        return b"".join((*pieces, data[at:stop]))

    def captured(self, output: Captured, last: bool = False, cut: bool = False) -> Captured:
        """The next stretch of the stream, whose middle may be missing."""
        missing = output.size - len(output.head) - len(output.tail)
        if missing > 0:
            head, tail = self.feed(output.head, cut=True), self.feed(output.tail, last, cut)
        else:
            head, tail = self.feed(output.head + output.tail, last, cut), b""
        return replace(output, head=head, tail=tail, size=len(head) + missing + len(tail))


def _continuing(needles: list[bytes], start: bytes) -> bytes | None:
    """One of the sorted needles that begins so, and is longer."""
    index = bisect_left(needles, start + b"\0")
    return needles[index] if index < len(needles) and needles[index].startswith(start) else None


def _forms(secret: str) -> set[str]:
    """As programs commonly print it: plain, in a URL, in JSON, in a Python or shell string, and in base64."""
    raw = _bytes(secret)
    escaped = (json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1], repr(secret)[1:-1])
    quoted = (secret.replace("'", "'\\''"), quote(raw, safe=""), quote_plus(raw))
    return {secret, *escaped, *quoted, *_base64(raw)}


def _base64(raw: bytes) -> Iterator[str]:
    """The characters that depend on it alone, at each of the three places where it can begin."""
    for shift in range(3):
        text = b64encode(bytes(shift) + raw).decode()[(0, 2, 3)[shift] : (shift + len(raw)) * 4 // 3]
        if len(text) >= _SHORTEST_BASE64:
            yield text


def _bytes(text: str) -> bytes:
    with suppress(UnicodeEncodeError):
        return text.encode(errors="surrogateescape")
    return text.encode(errors="replace")
