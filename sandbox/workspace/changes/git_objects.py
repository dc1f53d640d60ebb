"""Reads git's objects, loose and packed, as plain data.

A lane may have written any of it, and nobody may have approved that yet. So git is not run, no configuration is read,
alternates are not followed, and sizes and depths are bounded. Whatever cannot be read raises one of `UNREADABLE`.
"""

from __future__ import annotations

import heapq
import os
import re
import struct
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, lru_cache
from typing import NamedTuple

from sandbox.workspace.changes.versions import MAX_DEPTH, TreeVersion

UNREADABLE = (OSError, ValueError, LookupError, struct.error, zlib.error)
MAX_OBJECT = 16 << 20
"""Bytes of the largest object that is read."""
MAX_WALK = 5000
"""Commits that one comparison of histories looks at."""

_MAX_DELTAS = 4095
_CHUNK = 1 << 14
_INDEX_MAGIC = b"\xfftOc\0\0\0\2"
_IDS_START = len(_INDEX_MAGIC) + 256 * 4
_KINDS = {1: b"commit", 2: b"tree", 3: b"blob", 4: b"tag"}
_OFFSET_DELTA, _ID_DELTA = 6, 7
_FOLDER_MODE = b"40000"
OBJECT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class Commit(NamedTuple):
    id: str
    tree: str
    parents: tuple[str, ...]
    author: bytes
    """The name and the time, which stay the same when a commit is amended or rebased."""
    time: int
    subject: bytes


class Pack:
    """One pack with its index. Both are read in place, so a look-up costs the same in a pack of any size."""

    def __init__(self, tree: TreeVersion, stem: str, id_size: int, opened: ExitStack) -> None:
        self._id_size = id_size
        self._index = tree.open(stem + ".idx")
        opened.callback(os.close, self._index)
        self.data = tree.open(stem + ".pack")
        opened.callback(os.close, self.data)
        header = os.pread(self._index, _IDS_START, 0)
        self._ends = struct.unpack_from(">256I", header, len(_INDEX_MAGIC))
        if not header.startswith(_INDEX_MAGIC) or self._ends[-1] * id_size > os.fstat(self._index).st_size:
            raise ValueError("not a pack's index")

    def ids(self) -> set[bytes]:
        table = os.pread(self._index, self._ends[-1] * self._id_size, _IDS_START)
        return {table[at : at + self._id_size] for at in range(0, len(table), self._id_size)}

    def offset(self, wanted: bytes) -> int | None:
        count, size = self._ends[-1], self._id_size

        def id_at(position: int) -> bytes:
            return os.pread(self._index, size, _IDS_START + position * size)

        low, high = self._ends[wanted[0] - 1] if wanted[0] else 0, self._ends[wanted[0]]
        position = bisect_left(range(count), wanted, low, high, key=id_at)
        if position >= high or id_at(position) != wanted:
            return None
        offsets = _IDS_START + count * (size + 4)
        offset = int.from_bytes(os.pread(self._index, 4, offsets + position * 4))
        if offset >> 31:  # It is the position in a table of large offsets.
            return int.from_bytes(os.pread(self._index, 8, offsets + count * 4 + (offset & 0x7FFF_FFFF) * 8))
        return offset


class ObjectFolder:
    """The `objects` folder of one version of a repository. Its packs stay open until `opened` closes."""

    def __init__(self, tree: TreeVersion, path: str, digits: int, opened: ExitStack) -> None:
        self._tree, self._path, self._id_size, self._opened = tree, path, digits // 2, opened
        self._unpacked = lru_cache(maxsize=16)(self._unpack)

    @cached_property
    def packs(self) -> dict[str, Pack]:
        """By path, less the suffix."""
        names = self._tree.names(f"{self._path}/pack")
        stems = (name[:-4] for name in names if name.endswith(".idx") and name[:-4] + ".pack" in names)
        paths = (f"{self._path}/pack/{stem}" for stem in stems)
        return {path: Pack(self._tree, path, self._id_size, self._opened) for path in paths}

    def has(self, id: str) -> bool:
        return self._tree.node(self._loose(id)) is not None or self._find(bytes.fromhex(id)) is not None

    def read(self, id: str) -> tuple[bytes, bytes]:
        """An object's kind and content."""
        if self._tree.node(self._loose(id)):
            fd = self._tree.open(self._loose(id))
            try:
                header, _, body = _inflate(fd, 0).partition(b"\0")
            finally:
                os.close(fd)
            return header.partition(b" ")[0], body
        if place := self._find(bytes.fromhex(id)):
            return self._unpacked(*place)
        raise KeyError(id)

    def _loose(self, id: str) -> str:
        if not OBJECT_ID.fullmatch(id):
            raise ValueError("not an object's id")
        return f"{self._path}/{id[:2]}/{id[2:]}"

    def _find(self, id: bytes) -> tuple[Pack, int] | None:
        return next(((pack, at) for pack in self.packs.values() if (at := pack.offset(id)) is not None), None)

    def _unpack(self, pack: Pack, offset: int) -> tuple[bytes, bytes]:
        deltas: list[bytes] = []
        while len(deltas) <= _MAX_DELTAS and sum(map(len, deltas)) <= MAX_OBJECT:
            header = os.pread(pack.data, 64, offset)
            kind, at = header[0] >> 4 & 7, _size(header, 0)[1]
            if kind == _OFFSET_DELTA:
                distance, at = offset_varint(header, at)
                base: int | None = offset - distance
            elif kind == _ID_DELTA:
                base, at = pack.offset(header[at : at + self._id_size]), at + self._id_size
            else:
                body = _inflate(pack.data, offset + at)
                for delta in reversed(deltas):
                    body = _patched(body, delta)
                return _KINDS[kind], body
            if base is None:
                break
            deltas.append(_inflate(pack.data, offset + at))
            offset = base
        raise ValueError("a delta has no base")


class ObjectGraph:
    """Commits and trees, from whichever of some folders has them."""

    def __init__(self, folders: Sequence[ObjectFolder], digits: int) -> None:
        self._folders = folders
        self._tree_entry = re.compile(rb"(\d+) ([^\0]+)\0(.{%d})" % (digits // 2), re.DOTALL)
        self.commit = lru_cache(maxsize=None)(self._commit)
        self._listing = lru_cache(maxsize=256)(self._list)

    def read(self, id: str) -> tuple[bytes, bytes]:
        for folder in self._folders:
            if folder.has(id):
                return folder.read(id)
        raise KeyError(id)

    def _commit(self, id: str) -> Commit | None:
        """The commit, or that which a tag names. None if it is missing, as beyond the edge of a shallow clone."""
        for _ in range(MAX_DEPTH if id else 0):
            try:
                kind, body = self.read(id)
            except KeyError:
                return None
            head, _, message = body.partition(b"\n\n")
            lines = [line.partition(b" ")[::2] for line in head.split(b"\n")]
            fields = dict(lines)
            if kind == b"commit":
                parents = tuple(value.decode() for name, value in lines if name == b"parent")
                time, subject = int(fields[b"committer"].split()[-2]), message.partition(b"\n")[0]
                return Commit(id, fields[b"tree"].decode(), parents, fields[b"author"], time, subject)
            if kind != b"tag":
                break
            id = fields[b"object"].decode()
        return None

    def blob_at(self, tree: str, path: str) -> str | None:
        found: tuple[bytes, str] | None = (_FOLDER_MODE, tree)
        for name in path.split("/"):
            found = self._listing(found[1]).get(name) if found and found[0] == _FOLDER_MODE else None
        return found[1] if found and found[0] != _FOLDER_MODE else None

    def differences(self, old: str | None, new: str | None, top: str = "") -> Iterator[tuple[str, str, str]]:
        """Each path that differs between two trees, with its blob in each, or "" where it has none."""
        sides = [self._listing(tree) if tree and top.count("/") < MAX_DEPTH else {} for tree in (old, new)]
        for name in sorted({name for name, _ in sides[0].items() ^ sides[1].items()}):
            found = [side.get(name, (b"", "")) for side in sides]
            trees = [id if mode == _FOLDER_MODE else "" for mode, id in found]
            blobs = ["" if mode == _FOLDER_MODE else id for mode, id in found]
            if any(blobs):
                yield top + name, blobs[0], blobs[1]
            if any(trees):
                yield from self.differences(trees[0], trees[1], f"{top}{name}/")

    def only_from(self, tips: Iterable[str], others: Iterable[str]) -> list[Commit]:
        """The commits that `tips` reach and `others` do not, newest first, as far as `MAX_WALK` commits tell.

        As in git, the walk goes by time, and ends once all that is left is both excluded and older than what was found.
        """
        excluded: set[str] = set()
        seen: dict[str, Commit] = {}
        found: dict[str, Commit] = {}
        queue: list[tuple[int, int, str]] = []
        waiting: set[str] = set()

        def reach(id: str, exclude: bool) -> None:
            pending = [id]
            while pending:
                if (commit := self.commit(pending.pop())) is None or commit.id in excluded:
                    continue
                if commit.id not in seen:
                    seen[commit.id] = commit
                    waiting.add(commit.id)
                    heapq.heappush(queue, (-commit.time, len(seen), commit.id))
                if exclude:
                    excluded.add(commit.id)
                    waiting.discard(commit.id)
                    pending += found.pop(commit.id).parents if commit.id in found else ()

        for ids, exclude in ((others, True), (tips, False)):
            for id in ids:
                reach(id, exclude)
        oldest = float("inf")
        for _ in range(MAX_WALK):
            if not queue or not (waiting or (found and -queue[0][0] >= oldest)):
                break
            commit = seen[heapq.heappop(queue)[2]]
            if commit.id in waiting:
                waiting.remove(commit.id)
                found[commit.id], oldest = commit, min(oldest, commit.time)
            for parent in commit.parents:
                reach(parent, commit.id in excluded)
        return list(found.values())

    def _list(self, tree: str) -> dict[str, tuple[bytes, str]]:
        rows = self._tree_entry.findall(self.read(tree)[1])
        return {os.fsdecode(name): (mode, id.hex()) for mode, name, id in rows}


def offset_varint(data: bytes, at: int) -> tuple[int, int]:
    """A number as packs and reftables write offsets, and where it ends."""
    value = data[at] & 0x7F
    while data[at] & 0x80:
        at += 1
        value = (value + 1) << 7 | data[at] & 0x7F
        if value >> 62:
            raise ValueError("a number is too large")
    return value, at + 1


def _size(data: bytes, at: int) -> tuple[int, int]:
    """A number whose low bits come first, and where it ends."""
    value = 0
    for shift in range(0, 64, 7):
        value, at = value | (data[at] & 0x7F) << shift, at + 1
        if not data[at - 1] & 0x80:
            return value, at
    raise ValueError("a number is too large")


def _inflate(fd: int, offset: int) -> bytes:
    inflater, body = zlib.decompressobj(), bytearray()
    while not inflater.eof:
        chunk = os.pread(fd, _CHUNK, offset)
        offset += len(chunk)
        body += inflater.decompress(chunk, MAX_OBJECT + 1 - len(body))
        if not chunk or len(body) > MAX_OBJECT:
            raise ValueError("an object is cut short, or too large")
    return bytes(body)


def _patched(base: bytes, delta: bytes) -> bytes:
    """Apply a delta: two sizes, then orders to copy from the base or to insert."""
    at = _size(delta, _size(delta, 0)[1])[1]
    body = bytearray()
    while at < len(delta):
        order, at = delta[at], at + 1
        if order & 0x80:
            numbers = bytearray(7)
            for bit in range(7):
                if order >> bit & 1:
                    numbers[bit], at = delta[at], at + 1
            start, length = int.from_bytes(numbers[:4], "little"), int.from_bytes(numbers[4:], "little")
            body += base[start : start + (length or 0x10000)]
        else:
            body += delta[at : at + order]
            at += order
        if len(body) > MAX_OBJECT:
            raise ValueError("an object is too large")
    return bytes(body)
