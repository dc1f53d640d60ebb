"""Replaces secrets in output, also where a chunk or a cut divides one. This module does no I/O.

Each secret is turned into *needles*: the byte strings in which a program may print it (plain, escaped, in base64).
A `Finder` locates needles, and a `Masking` is all the finders in force. A `MaskedStream` applies one to output that
arrives in chunks, and holds back any end of a chunk with which a needle may begin. `MaskedRunner` and `MaskedJobs` put
such streams between a lane and the tool that uses it.
"""

from __future__ import annotations

import codecs
import json
import re
import threading
from base64 import b64encode
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol
from urllib.parse import quote, quote_plus

from sandbox.fs.encoding import readable
from sandbox.model import Captured, Ending, Finished, Job, Jobs, OnOutput, Process, Runner

MAX_NEEDLE = 128
"""A longer secret is sought in pieces of this many characters, which bounds what a stream holds back."""
ANCHOR_BYTES = 12
"""RE2 finds this many bytes at the start of a needle, and a look-up checks the rest."""

_MIN_PARTIAL = 4
"""Where output stops in the middle of a secret, the part that shows is masked if it has this many bytes."""
_MIN_BASE64 = 8
_NEEDS_NO_ESCAPE = re.compile(r"[\w.~-]*", re.ASCII)
_ASSIGNMENTS = ("=", '="', "='", " = ", ' = "', ": ", ': "', '": "', '":"')

Span = tuple[int, int, bytes]
"""Where a needle starts and ends, and what to show in its place."""


class Finder(Protocol):
    """A set of needles. None has a line break in it."""

    def spans(self, data: bytes) -> Iterator[Span]: ...

    def unfinished(self, data: bytes) -> Span:
        """The longest end of the data with which a needle may begin. It has no label if that is only a guess."""

    def unstarted(self, data: bytes) -> Span:
        """The longest start of the data with which a needle may end. It has no label if that is only a guess."""


class Anchors:
    """Finds any number of short byte strings in one pass, also where they overlap."""

    def __init__(self, anchors: Iterable[bytes]) -> None:
        self._sorted = sorted(anchors)
        self._widths = set(map(len, self._sorted))

    def candidates(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Each place where an anchor starts, with the bytes there at each width that anchors have."""
        at = 0
        while self._sorted and (match := self._pattern.search(data, at)):
            at = match.start()
            yield from ((at, data[at : at + width]) for width in self._widths)
            at += 1

    def continues(self, start: bytes) -> bool:
        return _continuing(self._sorted, start) is not None

    @cached_property
    def _pattern(self) -> Any:
        import re2  # It is slow to load, and most sandboxes know no secret.

        options = re2.Options()
        options.encoding = re2.Options.Encoding.LATIN1
        options.max_mem = 256 << 20
        return re2.compile(b"|".join(map(re2.escape, self._sorted)), options)


class Literals:
    """The `Finder` of needles that are in memory, each with what to show for it."""

    def __init__(self, labels: Mapping[bytes, bytes]) -> None:
        self._labels = labels
        self._lengths: dict[bytes, set[int]] = defaultdict(set)
        for needle in labels:
            self._lengths[needle[:ANCHOR_BYTES]].add(len(needle))
        self._anchors = Anchors(self._lengths)

    def spans(self, data: bytes) -> Iterator[Span]:
        for at, anchor in self._anchors.candidates(data):
            for length in self._lengths.get(anchor, ()):
                if at + length <= len(data) and (label := self._labels.get(data[at : at + length])):
                    yield at, at + length, label

    def unfinished(self, data: bytes) -> Span:
        for start in last_line(data):
            if needle := _continuing(self._forwards, data[start:]):
                return start, len(data), self._labels[needle]
        return len(data), len(data), b""

    def unstarted(self, data: bytes) -> Span:
        for end in range(min(len(data), MAX_NEEDLE), 0, -1):
            if needle := _continuing(self._backwards, data[:end][::-1]):
                return 0, end, self._labels[needle[::-1]]
        return 0, 0, b""

    @cached_property
    def _forwards(self) -> list[bytes]:
        return sorted(self._labels)

    @cached_property
    def _backwards(self) -> list[bytes]:
        return sorted(needle[::-1] for needle in self._labels)


class Masking:
    """All that is to be masked at one time. It is false if that is nothing."""

    def __init__(self, *finders: Finder) -> None:
        self._finders = finders

    def __bool__(self) -> bool:
        return bool(self._finders)

    def __or__(self, other: Masking) -> Masking:
        return Masking(*self._finders, *other._finders)

    def text(self, text: str) -> str:
        """Mask a whole text. Do so before shortening it: the part of a secret that a cut leaves is not recognised."""
        if not text or not self._finders:
            return text
        spans = self.spans(data := encoded(text))
        return _replaced(data, spans, 0, len(data))[0].decode(errors="surrogateescape") if spans else text

    def excerpt(self, data: bytes, start: int, end: int) -> bytes:
        """`data[start:end]`, masked. A secret that a cut divides is found in the `MAX_NEEDLE` bytes beyond the cut."""
        lead = min(start, MAX_NEEDLE)
        near = data[start - lead : end + MAX_NEEDLE]
        spans = [(max(first, lead), last, label) for first, last, label in self.spans(near) if last > lead]
        return _replaced(near, spans, lead, lead + end - start)[0]

    def spans(self, data: bytes) -> list[Span]:
        return [span for finder in self._finders for span in finder.spans(data)]

    def unfinished(self, data: bytes) -> Span:
        return min((finder.unfinished(data) for finder in self._finders), default=(len(data), len(data), b""))

    def unstarted(self, data: bytes) -> Span:
        return max((finder.unstarted(data) for finder in self._finders), default=(0, 0, b""))


class MaskedStream:
    """One stream of output. Whatever may be the start of a secret is held back until more is known."""

    def __init__(self, masking: Masking, after_cut: bool = False) -> None:
        self.masking, self._after_cut = masking, after_cut
        self._held = b""
        self._covered = 0
        """Bytes at the start of `_held` that are not to be shown."""

    def feed(self, data: bytes, last: bool = False, cut: bool = False) -> bytes:
        """`last` says that nothing follows, and `cut` that what follows is missing."""
        data = self._held + data
        spans = self.masking.spans(data)
        unfinished = (len(data), len(data), b"") if last and not cut else self.masking.unfinished(data)
        if self._after_cut and _is_worth_masking(unstarted := self.masking.unstarted(data)):
            spans.append(unstarted)
        if cut and _is_worth_masking(unfinished):
            spans.append(unfinished)
        stop = len(data) if cut else unfinished[0]
        shown, at = _replaced(data, spans, self._covered, stop)
        self._held, self._covered = data[stop:], max(at - stop, 0)
        self._after_cut = cut or (self._after_cut and not stop)
        return shown

    def captured(self, output: Captured, last: bool = False, cut: bool = False) -> Captured:
        """The next stretch of the stream. If its middle is missing, the gap takes in what may be part of a secret."""
        missing = output.size - len(output.head) - len(output.tail)
        if missing > 0:
            head = self.feed(output.head)
            held, self._held, self._covered = self._held, b"", self.masking.unstarted(output.tail)[1]
            missing += len(held) + self._covered
            tail = self.feed(output.tail, last, cut)
        else:
            head, tail = self.feed(output.head + output.tail, last, cut), b""
        return replace(output, head=head, tail=tail, size=len(head) + missing + len(tail))


def needles(secrets: Mapping[str, str], in_base64: int = 0) -> dict[bytes, bytes]:
    """What to seek for these secrets, each with its name. One under `in_base64` characters is not sought in base64."""
    found: dict[bytes, bytes] = {}
    for secret, name in secrets.items():
        forms = (*_escaped(secret), *(_base64(encoded(secret)) if len(secret) >= in_base64 else ()))
        for form in map(encoded, forms):
            for start in range(0, len(form), MAX_NEEDLE):
                piece = form[start : start + MAX_NEEDLE] if start + MAX_NEEDLE <= len(form) else form[-MAX_NEEDLE:]
                found.setdefault(piece, encoded(f"[masked: {name}]"))
    return found


def needles_in_context(secrets: Mapping[str, str]) -> dict[bytes, bytes]:
    """For secrets that are also ordinary words. They are sought only after their name, and as a URL's password."""
    found = {}
    for secret, name in secrets.items():
        for before, after in (*((name + sign, "") for sign in _ASSIGNMENTS), (":", "@")):
            found[encoded(before + secret + after)] = encoded(f"{before}[masked: {name}]{after}")
    return found


def last_line(data: bytes) -> range:
    """The places at which a needle could start that the data ends within."""
    start = max(len(data) - MAX_NEEDLE, 0)
    return range(data.rfind(b"\n", start) + 1 or start, len(data))


def encoded(text: str) -> bytes:
    with suppress(UnicodeEncodeError):
        return text.encode(errors="surrogateescape")
    return text.encode(errors="replace")


def _replaced(data: bytes, spans: list[Span], at: int, stop: int) -> tuple[bytes, int]:
    """`data[at:stop]` with one label for each run of overlapping spans, and where the last of them ends."""
    pieces: list[bytes] = []
    for start, end, label in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= stop:
            break
        if start >= at:
            pieces += (data[at:start], label)
        at = max(at, end)
    return b"".join((*pieces, data[at:stop])), at


def _is_worth_masking(edge: Span) -> bool:
    """Whether to mask a part of a needle. Not if the needle has context, which its label would repeat in full."""
    start, end, label = edge
    return end - start >= _MIN_PARTIAL and label.startswith(b"[")


def _continuing(needles: list[bytes], start: bytes) -> bytes | None:
    """One of the sorted needles that begins so, and is longer."""
    index = bisect_left(needles, start + b"\0")
    return needles[index] if index < len(needles) and needles[index].startswith(start) else None


def _escaped(secret: str) -> set[str]:
    """As programs commonly print it: plain, in a URL, in JSON, and in a Python or shell string.

    The file tools and diffs also spell out bytes that are not UTF-8.
    """
    if _NEEDS_NO_ESCAPE.fullmatch(secret):
        return {secret}
    raw = encoded(secret)
    escaped = (json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1], repr(secret)[1:-1])
    return {secret, readable(raw), *escaped, secret.replace("'", "'\\''"), quote(raw, safe=""), quote_plus(raw)}


def _base64(raw: bytes) -> Iterator[str]:
    """The characters that depend on it alone, at each of the three places where it can begin."""
    for shift in range(3):
        text = b64encode(bytes(shift) + raw).decode()[(0, 2, 3)[shift] : (shift + len(raw)) * 4 // 3]
        if len(text) >= _MIN_BASE64:
            yield text


class MaskedRunner:
    """A `Runner` whose output is masked. `current` says what to mask, and is asked again when a command ends."""

    def __init__(self, runner: Runner, current: Callable[[], Masking], jobs: MaskedJobs, own: Masking) -> None:
        """`own` is masked only in the output of this runner's commands and jobs."""
        self._runner, self._current, self._jobs, self._own = runner, current, jobs, own

    def run(self, process: Process) -> Finished:
        live = None
        if process.on_output and (masking := self._current() | self._own):
            live = _MaskedCallback(process.on_output, masking, process.exact_output)
            process = replace(process, on_output=live, exact_output=True)
        finished = self._runner.run(process)
        cut = finished.ending is not Ending.EXIT or finished.job is not None
        if live:
            live.finish(cut)
        if finished.job:
            self._jobs.add(finished.job, self._own, after_cut=True)
        if not (masking := self._current() | self._own):
            return finished
        stdout, stderr = (MaskedStream(masking).captured(out, True, cut) for out in (finished.stdout, finished.stderr))
        return replace(finished, stdout=stdout, stderr=stderr)

    def start(self, process: Process) -> Job:
        job = self._runner.start(process)
        self._jobs.add(job.id, self._own, after_cut=False)
        return job

    def request(self, op: str, fields: Mapping[str, Any], payload: bytes = b"") -> tuple[dict[str, Any], bytes]:
        return self._runner.request(op, fields, payload)


class MaskedJobs:
    """`Jobs`, whose output is masked by what is known at each reading."""

    def __init__(self, jobs: Jobs, current: Callable[[], Masking]) -> None:
        self._jobs, self._current = jobs, current
        self._streams: dict[str, tuple[MaskedStream, Masking, threading.Lock]] = {}

    def add(self, job: str, own: Masking, after_cut: bool) -> None:
        for gone in self._streams.copy().keys() - {job.id for job in self._jobs.all()}:
            self._streams.pop(gone, None)
        self._streams[job] = (MaskedStream(own, after_cut), own, threading.Lock())

    def all(self) -> tuple[Job, ...]:
        return self._jobs.all()

    def output(self, job: str, wait: float, keep: int) -> tuple[Job, Captured]:
        stream, own, in_order = self._streams.get(job) or (MaskedStream(Masking()), Masking(), threading.Lock())
        with in_order:
            state, output = self._jobs.output(job, wait, keep)
            over, stream.masking = not state.running, self._current() | own
            return state, stream.captured(output, last=over, cut=over and state.exit_code is None)

    def stop(self, job: str) -> Job:
        return self._jobs.stop(job)


class _MaskedCallback:
    """An `OnOutput` that masks the exact bytes before the caller's gets them. `exact` is the caller's own choice."""

    def __init__(self, show: OnOutput, masking: Masking, exact: bool) -> None:
        self._show = show
        self._streams = {"stdout": MaskedStream(masking), "stderr": MaskedStream(masking)}
        codec = codecs.getincrementaldecoder("utf-8")
        self._decoders = {name: codec("surrogateescape" if exact else "replace") for name in self._streams}

    def __call__(self, name: str, text: str) -> None:
        self._pass(name, self._streams[name].feed(text.encode(errors="surrogateescape")), last=False)

    def finish(self, cut: bool) -> None:
        for name, stream in self._streams.items():
            self._pass(name, stream.feed(b"", True, cut), last=True)

    def _pass(self, name: str, data: bytes, last: bool) -> None:
        if text := self._decoders[name].decode(data, last):
            self._show(name, text)
