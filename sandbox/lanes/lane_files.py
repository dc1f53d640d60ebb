"""The host's side of the runner's file operations. None opens through a symlink.

Each raises the lane's `OSError`, but for `probe`, which reports a path that it cannot use as a `FileKind`.
"""

from __future__ import annotations

import codecs
import hashlib
import os
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from sandbox.fs.encoding import Encoding, encoding_of
from sandbox.model import MAX_FILE_BYTES, Runner


class FileKind(StrEnum):
    FILE = "f"
    FOLDER = "d"
    LINK = "l"
    SPECIAL = "s"
    BINARY = "b"
    UNREADABLE = "u"
    MISSING = "-"


class Window(NamedTuple):
    """A stretch of a file, and the facts about the whole."""

    data: bytes
    last: bool
    """Whether `data` reaches the end of the file."""
    skipped: int
    """Bytes of its first line that lie before `data`."""
    size: int
    lines: int | None
    """None for a file of more than 8 MiB, which is not read whole just to count them."""
    version: str
    head: bytes
    binary: bool


class FolderEntry(NamedTuple):
    name: str
    kind: FileKind


class Facts(NamedTuple):
    """What `probe` found at a path."""

    kind: FileKind
    size: int
    target: str
    """A link's text."""


class Walked(NamedTuple):
    """Part of a walk. Paths are from its root, which is `.`."""

    links: list[str]
    """The symlinks that lead to no folder."""
    gitignored: list[str]
    """The folders that have a `.gitignore`."""
    rest: list[str]
    """The folders that are still to walk."""
    size: int
    """Entries seen."""


_KINDS = {kind.value: kind for kind in FileKind}


class Files:
    """The files as one lane sees them."""

    def __init__(self, runner: Runner) -> None:
        self._request = runner.request

    def window(self, path: str, length: int, line: int = 1, skip: int = 0, codec: str | None = None) -> Window:
        """Up to `length` bytes from `skip` bytes into a line. With a `codec`, of the file turned into UTF-8."""
        reply, data = self._request(
            "read", {"path": path, "line": line, "skip": skip, "length": length, "codec": codec}
        )
        facts = (reply[key] for key in ("last", "skipped", "size", "lines", "version"))
        return Window._make((data, *facts, bytes.fromhex(reply["head"]), reply["binary"]))

    def text(self, path: str, length: int, line: int = 1, skip: int = 0) -> tuple[Window, Encoding]:
        """A window on the file as UTF-8 with no BOM, and the encoding that it really has."""
        window = self.window(path, length, line, skip)
        encoding = encoding_of(window.head)
        if not encoding.bom:
            return window, encoding
        mark = len(codecs.BOM_UTF8) if line == 1 else 0
        window = self.window(path, length, line, skip + mark, encoding.codec if encoding.wide else None)
        lines = 0 if window.size == len(encoding.bom) else window.lines
        binary = b"\0" in window.data if encoding.wide else window.binary
        return window._replace(skipped=window.skipped - mark, lines=lines, binary=binary), encoding

    def pieces(self, path: str, length: int, places: Sequence[tuple[int, int]]) -> list[bytes]:
        """As `text`, in one pass, for many pairs of `line` and `skip` on rising lines. Each stops with its line."""
        fields = {"path": path, "length": length, "places": places}
        reply, data = self._request("pieces", fields)
        if (encoding := encoding_of(bytes.fromhex(reply["head"]))).bom:
            fields["places"] = [(line, skip + len(codecs.BOM_UTF8) if line == 1 else skip) for line, skip in places]
            _, data = self._request("pieces", {**fields, "codec": encoding.codec if encoding.wide else None})
        return data.split(b"\n")[:-1]

    def load(self, path: str, limit: int = MAX_FILE_BYTES, *, to_replace: bool = False) -> tuple[bytes, str]:
        """A whole file and its version. With `to_replace`, only if `replace` would not refuse it."""
        reply, data = self._request("load", {"path": path, "limit": limit, "to_replace": to_replace})
        return data, reply["version"]

    def replace(self, path: str, before: bytes | None, after: bytes) -> tuple[str | None, str]:
        """Swap `before`, where None is no file, for `after`, or raise ESTALE. Returns the two versions."""
        expect = None if before is None else hashlib.sha256(before).hexdigest()
        reply, _ = self._request("write", {"path": path, "expect": expect}, after)
        return reply["was"], reply["version"]

    def entries(self, folder: str) -> list[FolderEntry]:
        """Sorted by name."""
        _, names = self._request("entries", {"path": folder})
        return sorted(FolderEntry(name[1:], _KINDS[name[0]]) for name in os.fsdecode(names).split("\0")[:-1])

    def names(self, folder: str) -> list[str]:
        return [entry.name for entry in self.entries(folder)]

    def links(self, root: str, folders: Sequence[str], skip: Sequence[str], depth: int | None, effort: int) -> Walked:
        """Walk about `effort` folders, from the last of `folders` on. It enters none whose name is in `skip`."""
        fields = {"path": root, "skip": skip, "depth": depth, "effort": effort}
        reply, _ = self._request("links", fields, os.fsencode("\0".join(folders) + "\0"))
        return Walked._make(reply[key] for key in Walked._fields)

    def probe(self, paths: Sequence[str], *, sniff: bool = False) -> list[Facts]:
        """Only with `sniff` are files opened, and so found to be binary or unreadable."""
        if not paths:
            return []
        reply, _ = self._request("probe", {"sniff": sniff}, os.fsencode("\0".join(paths) + "\0"))
        return [Facts(_KINDS[kind], size, target) for kind, size, target in reply["found"]]

    def resolve(self, path: str) -> str:
        """Where a path leads in the lane. It has yet to be judged."""
        return os.path.normpath(os.fsdecode(self._request("resolve", {"path": path})[1]))
