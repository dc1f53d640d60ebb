"""The file operations that read."""

from __future__ import annotations

import errno
import io
import os
import time

from sandbox.runner.opening import HUGE, SNIFF, chunks_of, open_file, version
from sandbox.runner.writing import check_replaceable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from sandbox.runner.wire import Fields

_PATIENCE = 30.0


def read(fields: Fields, _: bytes) -> tuple[Fields, bytes]:
    """Up to `length` bytes, from `skip` bytes into line `line`. With a `codec`, of the file turned into UTF-8."""
    with open_file(fields["path"]) as file:
        facts = os.fstat(file.fileno())
        whole = file.read(HUGE + 1) if facts.st_size <= HUGE else None
        source = file if whole is None else io.BytesIO(whole)
        head = source.read(SNIFF)
        source.seek(0)
        chunks = chunks_of(source, fields.get("codec"))
        lines = None
        if whole is not None:
            text = b"".join(chunks) if fields.get("codec") else whole
            lines = text.count(b"\n") + (text[-1:] not in (b"", b"\n"))
            chunks = iter((text,))
        [(window, skipped)] = _windows(chunks, [(fields["line"], fields["skip"])], fields["length"] + 1)
    reply = {"size": facts.st_size, "version": version(facts, whole), "lines": lines, "skipped": skipped}
    reply.update(head=head[:32].hex(), binary=b"\0" in head, last=len(window) <= fields["length"])
    return reply, window[: fields["length"]]


def pieces(fields: Fields, _: bytes) -> tuple[Fields, bytes]:
    """As `read`, in one pass, for `places` on rising lines. Each piece stops with its line, and is ended by a `\\n`."""
    with open_file(fields["path"]) as file:
        head = file.read(32)
        file.seek(0)
        found = _windows(chunks_of(file, fields.get("codec")), fields.get("places", ()), fields["length"])
        return {"head": head.hex()}, b"".join(window.partition(b"\n")[0] + b"\n" for window, _ in found)


def _windows(chunks: Iterator[bytes], places: Iterable[tuple[int, int]], length: int) -> Iterator[tuple[bytes, int]]:
    """For each line and number of bytes to skip in it: what follows, and how many the line had to skip."""
    deadline = time.monotonic() + _PATIENCE

    def more() -> bytes:
        if time.monotonic() > deadline:
            raise OSError(errno.ETIMEDOUT, "reaching that line takes too long")
        return next(chunks, b"")

    held, reached = b"", 1
    for line, skip in places:
        while reached < line and (held := held or more()):
            ends = held.count(b"\n")
            held = held.split(b"\n", line - reached)[-1] if reached + ends >= line else b""
            reached = min(line, reached + ends)
        skipped = 0
        while skipped < skip and (held := held or more()) and not held.startswith(b"\n"):
            step = len(held[: skip - skipped].partition(b"\n")[0])
            held, skipped = held[step:], skipped + step
        while len(held) < length and (chunk := more()):
            held += chunk
        yield held[:length], skipped


def load(fields: Fields, _: bytes) -> tuple[Fields, bytes]:
    """A whole file of at most `limit` bytes. With `to_replace`, only if `write` would replace it."""
    with open_file(fields["path"]) as file:
        facts = os.fstat(file.fileno())
        if fields.get("to_replace"):
            check_replaceable(facts)
        if facts.st_size > fields["limit"]:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        data = file.read(facts.st_size + 1)
        if len(data) > facts.st_size:
            raise OSError(errno.ESTALE, "it is being written to")
    return {"version": version(facts, data)}, data
