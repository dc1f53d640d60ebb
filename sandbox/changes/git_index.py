"""Tells a refresh of git's index, which only renews what it remembers of file times, from staging something."""

from __future__ import annotations

import re
import struct

MAX_INDEX = 256 << 20

_INDEX = re.compile(r"(?:^|/)\.git/(?:(?:modules|worktrees)/(?:(?!refs/)[^/]+/)+)?index\Z")
_EXTENDED = 0x4000
_MAX_NAME = 4096

Staged = frozenset[tuple[bytes, bytes]]
"""Each path with its mode, object and flags. An extension that git may not ignore stands under the empty path."""


def is_index(path: str) -> bool:
    return _INDEX.search(path) is not None


def difference(before: bytes | None, after: bytes) -> set[bytes] | None:
    """The paths that are staged differently, or None if either side is no index that we can read."""
    for hash_size in (20, 32):
        try:
            old = frozenset() if before is None else _staged(before, hash_size)
            return {path for path, _ in old ^ _staged(after, hash_size)}
        except (ValueError, IndexError, struct.error):
            continue
    return None


def _staged(data: bytes, hash_size: int) -> Staged:
    signature, version, count = struct.unpack_from(">4sII", data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError
    found, at, name = [], 12, b""
    for _ in range(count):
        start = at + 42 + hash_size
        if int.from_bytes(data[start - 2 : start]) & _EXTENDED:
            start += 2
        facts = data[at + 24 : at + 28] + data[at + 40 : start]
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
    while at < len(data) - hash_size:
        signature, size = struct.unpack_from(">4sI", data, at)
        if not signature[:1].isupper():
            found.append((b"", data[at : at + 8 + size]))
        at += 8 + size
    if at != len(data) - hash_size:
        raise ValueError
    return frozenset(found)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = data[at] & 0x7F
    while data[at] & 0x80:
        at += 1
        value = (value + 1) << 7 | data[at] & 0x7F
        if value > _MAX_NAME:
            raise ValueError
    return value, at + 1
