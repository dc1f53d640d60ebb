"""Tells a refresh of git's index, which only renews what it remembers of file times, from staging something."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator

MAX_INDEX = 256 << 20

_GIT_FOLDER = r"(?:^|/)\.git/(?:(?:modules|worktrees)/(?:(?!refs/)[^/]+/)+)?"
_INDEX = re.compile(_GIT_FOLDER + r"index\Z")
_SHARED_INDEX = re.compile(_GIT_FOLDER + r"sharedindex\.[0-9a-f]+\Z")
_MONITOR = re.compile(_GIT_FOLDER + r"fsmonitor--daemon(?:\.ipc(?:\.lock)?|/cookies(?:/[^/]+)?)?\Z")
_EXTENDED = 0x4000
_NAME_LENGTH = 0xFFF
_MAX_NAME = 4096

Row = tuple[bytes, bytes]
"""A path with its mode, object and flags. An extension that git may not ignore stands under the empty path."""
Reader = Callable[[str], bytes]
"""Gives the content of a file in the git folder."""


def is_index(path: str) -> bool:
    return _INDEX.search(path) is not None


def is_shared_index(path: str) -> bool:
    """Whether a path is the base of a split index. A refresh may write a new one, and delete expired ones."""
    return _SHARED_INDEX.search(path) is not None


def is_monitor_state(path: str) -> bool:
    """Whether a path is the socket or a marker of git's file monitor, which mean nothing once it has ended."""
    return _MONITOR.search(path) is not None


def difference(before: Reader | None, after: Reader) -> set[bytes] | None:
    """The paths that are staged differently, or None if either side is no index that we can read."""
    for hash_size in (20, 32):
        try:
            old = _staged(before, hash_size) if before else set()
            return {path for path, _ in old ^ _staged(after, hash_size)}
        except (ValueError, IndexError, struct.error, FileNotFoundError):
            continue
    return None


def _staged(read: Reader, hash_size: int) -> set[Row]:
    """A split index lists only how it differs from its base: which rows are deleted, which replaced, and the new."""
    rows, extensions = _parse(read("index"), hash_size)
    link = extensions.pop(b"link", b"")
    if any(link[:hash_size]):
        base, inherited = _parse(read(f"sharedindex.{link[:hash_size].hex()}"), hash_size)
        extensions = inherited | extensions
        bitmaps = _bitmaps(link[hash_size:], len(base))
        deleted, replaced = set(next(bitmaps, ())), next(bitmaps, [])
        for position, (name, facts) in zip(replaced, rows[: len(replaced)], strict=True):
            base[position] = name or base[position][0], facts
        rows = [row for position, row in enumerate(base) if position not in deleted] + rows[len(replaced) :]
    return {*rows, *((b"", signature + data) for signature, data in extensions.items())}


def _bitmaps(data: bytes, limit: int) -> Iterator[list[int]]:
    """The set bits of each of some EWAH bitmaps, in which a marker word gives a run and a count of literal words."""
    while data:
        (count,) = struct.unpack_from(">4xI", data)
        words, data = struct.unpack_from(f">{count}Q", data, 8), data[12 + 8 * count :]
        bits: list[int] = []
        at = position = 0
        while at < count:
            run, literals = 64 * (words[at] >> 1 & 0xFFFF_FFFF), words[at + 1 : at + 1 + (words[at] >> 33)]
            if position + run + 64 * len(literals) > limit + 64:
                raise ValueError
            if words[at] & 1:
                bits += range(position, position + run)
            position += run
            for word in literals:
                bits += (position + bit for bit in range(64) if word >> bit & 1)
                position += 64
            at += 1 + len(literals)
        yield bits


def _parse(data: bytes, hash_size: int) -> tuple[list[Row], dict[bytes, bytes]]:
    """The rows of one file in order, and the extensions that git may not ignore."""
    signature, version, count = struct.unpack_from(">4sII", data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError
    found, at, name = [], 12, b""
    for _ in range(count):
        start = at + 42 + hash_size
        flags = int.from_bytes(data[start - 2 : start])
        facts = data[at + 24 : at + 28] + data[at + 40 : start - 2] + (flags & ~_NAME_LENGTH).to_bytes(2)
        if flags & _EXTENDED:
            facts, start = facts + data[start : start + 2], start + 2
        kept = b""
        if version == 4:
            dropped, start = _varint(data, start)
            kept = name[: len(name) - dropped]
        end = data.index(b"\0", start)
        name = kept + data[start:end]
        if len(name) > _MAX_NAME:
            raise ValueError
        at = end + 1 if version == 4 else at + (end - at + 8) // 8 * 8
        found.append((name, facts))
    extensions: dict[bytes, bytes] = {}
    while at < len(data) - hash_size:
        signature, size = struct.unpack_from(">4sI", data, at)
        if not signature[:1].isupper():
            if signature in extensions:
                raise ValueError
            extensions[signature] = data[at + 8 : at + 8 + size]
        at += 8 + size
    if at != len(data) - hash_size:
        raise ValueError
    return found, extensions


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = data[at] & 0x7F
    while data[at] & 0x80:
        at += 1
        value = (value + 1) << 7 | data[at] & 0x7F
        if value > _MAX_NAME:
            raise ValueError
    return value, at + 1
