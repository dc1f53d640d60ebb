"""Copies a view's upper layers from the guest's disk to the folders in which a local engine would have kept them.

A share cannot hold an overlay's marks, and nor can every host. So the copy has just one mark, which needs no privilege:
a deletion is a FIFO of mode 0. A folder that was made anew has one for each name that it hides.

The runner's records are untrusted. Each names one new entry in the folder that is open, so none can lead elsewhere or
replace anything, and each counts against the limit on size, which so bounds their number too.
"""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sandbox.errors import LaneError, ToolError
from sandbox.fs import nofollow
from sandbox.fs.nofollow import NoFollowDir, join
from sandbox.fs.paths import fold_case
from sandbox.fs.system import IGNORES_CASE
from sandbox.lanes.backends.backend import guest_layer
from sandbox.lanes.lane import LiveLane
from sandbox.lanes.plan import Mode, Mount
from sandbox.model import Remedy
from sandbox.runner.guest_operations import LAYER_BLOCK
from sandbox.text import visible

MAX_DEPTH = 256
MAX_RECORDS = 2_000_000


class LayersTooLarge(Exception):
    pass


class GuestLayers:
    """The upper layers of one view. `limit` is in bytes, for all of them together."""

    def __init__(self, lane: LiveLane, workspace: str, limit: int) -> None:
        self._lane, self._workspace, self._limit = lane, workspace, limit
        self._mounts = [mount for mount in lane.plan.mounts if mount.mode is Mode.VIEW]
        self._uppers = [f"{guest_layer(number)}/upper" for number in range(len(self._mounts))]
        self._modes = {mount.upper: os.stat(mount.upper).st_mode for mount in self._mounts}

    def usage(self) -> dict[str, Any]:
        """The bytes that they have `used`, those that are `free` on the guest's disk, and their `fingerprint`."""
        answer = self._lane.request("usage", {"folders": self._uppers, "limit": self._limit})[0]
        valid = isinstance(answer.get("used"), int) and isinstance(answer.get("free"), int)
        return answer if valid else {"used": self._limit + 1, "free": 0}

    def fetch(self, unwanted: Mapping[str, object] | None = None) -> bool:
        """Replace the host's copies. False if they are too large. After an error they are empty.

        `unwanted` has versions by their paths from the workspace. A file that has that version comes without its data.
        """
        fields = {"layers": [[upper, mount.target] for upper, mount in zip(self._uppers, self._mounts, strict=True)]}
        whole = {os.path.normpath(f"{self._workspace}/{path}"): version for path, version in (unwanted or {}).items()}
        payload = json.dumps(whole).encode()
        try:
            with LayerUnpacker(self._mounts, self._limit) as unpacker:
                while (batch := self._lane.request("pack", fields, payload))[0].get("records"):
                    unpacker.add(batch[0]["records"], batch[1])
                    fields, payload = {}, b""
        except LayersTooLarge:
            return False
        except LaneError:
            self._empty_copies()
            raise
        except (OSError, ValueError) as error:
            self._empty_copies()
            cause = visible(str(getattr(error, "strerror", None) or error)[:200], one_line=True)
            raise ToolError(
                f"The changes cannot be read from the engine's virtual machine ({cause}), and were dropped.",
                remedy=Remedy.DIRECT,
            ) from error
        return True

    def _empty_copies(self) -> None:
        """A part of the changes must not pass for the whole."""
        for upper, mode in self._modes.items():
            nofollow.remove(upper)
            os.mkdir(upper)
            os.chmod(upper, mode)


@dataclass(frozen=True, slots=True)
class _OpenEntry:
    """A file or a folder whose `end` is still to come."""

    descriptor: int
    path: str
    size: int | None = None
    """None for a folder."""
    opaque: bool = False


class LayerUnpacker:
    """Writes the runner's records into the mounts' upper folders. Raises `ValueError` for any that make no sense."""

    def __init__(self, mounts: list[Mount], limit: int) -> None:
        self._waiting, self._bytes_left, self._records_left = list(mounts), limit, MAX_RECORDS
        self._open: list[_OpenEntry] = []
        self._stored: dict[tuple[str, str], dict[str, str]] = {}
        self._ended_folders: list[tuple[str, int]] = []
        """With their modes, which are set last: a hard link may still lead into one."""

    def __enter__(self) -> LayerUnpacker:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        for entry in self._open:
            os.close(entry.descriptor)
        if not failure and (self._open or self._waiting):
            raise ValueError("they end too soon")

    def add(self, records: Any, data: bytes) -> None:
        left = memoryview(data)
        try:
            for record in records:
                self._records_left -= 1
                match record:
                    case ["data", int(at), int(length)] if 0 < length <= len(left):
                        self._write(at, left[:length])
                        left = left[length:]
                    case ["end", int(mode), int(mtime), int(group)] if self._open:
                        self._end(mode & 0o7777, mtime, group)
                    case ["folder", "", _] if self._waiting and not self._open:
                        self._begin_layer()
                    case [str(kind), str(name), *facts] if self._open and self._open[-1].size is None:
                        self._make(kind, name, facts)
                    case _:
                        raise ValueError("a record is out of place")
        except (TypeError, OverflowError):
            raise ValueError("a record is malformed") from None

    def _begin_layer(self) -> None:
        self._mount = self._waiting.pop(0)
        nofollow.remove(self._mount.upper)
        os.mkdir(self._mount.upper, 0o700)
        self._open.append(_OpenEntry(os.open(self._mount.upper, os.O_RDONLY | os.O_DIRECTORY), ""))

    def _make(self, kind: str, name: str, facts: list[Any]) -> None:
        if name in ("", ".", "..") or "/" in name:
            raise ValueError("a name is not plain")
        if len(self._open) > MAX_DEPTH:
            raise ValueError(f"folders are nested more than {MAX_DEPTH} deep")
        above = self._open[-1]
        name = self._as_stored(above, name) if IGNORES_CASE else name
        folder, path = above.descriptor, join(above.path, name)
        match kind, facts:
            case "folder", [bool(opaque)]:
                os.mkdir(name, 0o700, dir_fd=folder)
                made = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                self._open.append(_OpenEntry(made, path, opaque=opaque or above.opaque))
            case "file", [int(size)]:
                made = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
                self._open.append(_OpenEntry(made, path, size))
                os.ftruncate(made, size)
            case "same", [str(first)]:
                with NoFollowDir(self._mount.upper) as layer:
                    os.link(layer.at(first), name, dst_dir_fd=folder, follow_symlinks=False)
            case "link", [str(text)]:
                os.symlink(text, name, dir_fd=folder)
            case "deleted" | "special", []:
                self._make_fifo(path, 0 if kind == "deleted" else 0o600)
            case _:
                raise ValueError("a record is of no known kind")
        self._charge(0 if kind == "file" and facts[0] else LAYER_BLOCK)

    def _as_stored(self, folder: _OpenEntry, name: str) -> str:
        """The host's own spelling of a name that it has. A guest takes two spellings for two files."""
        if os.access(name, os.F_OK, dir_fd=folder.descriptor, follow_symlinks=False):
            raise ValueError(f"{name} is there in two spellings: change the case of a name in two calls")
        key = self._mount.source, folder.path
        with suppress(*nofollow.ABSENT), NoFollowDir(self._mount.source) as lower:
            if lower.stat(join(folder.path, name)):
                if key not in self._stored:
                    names = lower.names(folder.path)
                    self._stored[key] = {fold_case(each): each for each in names} | {each: each for each in names}
                return self._stored[key].get(name) or self._stored[key].get(fold_case(name), name)
        return name

    def _make_fifo(self, path: str, mode: int) -> None:
        """Each folder on the way is one that we have made, and still have open. Not every host has `mkfifoat`."""
        os.mkfifo(f"{self._mount.upper}/{path}", mode)

    def _write(self, at: int, data: memoryview) -> None:
        file = self._open[-1] if self._open else None
        if file is None or file.size is None or not 0 <= at <= file.size - len(data):
            raise ValueError("data lies outside any file")
        self._charge(-(-len(data) // LAYER_BLOCK) * LAYER_BLOCK)
        if os.pwrite(file.descriptor, data, at) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _end(self, mode: int, mtime: int, group: int) -> None:
        entry = self._open[-1]
        if entry.opaque:
            self._hide_lower_names(entry)
        with suppress(OSError):
            os.fchown(entry.descriptor, -1, group)
        os.utime(entry.descriptor, ns=(mtime, mtime))
        if entry.size is None:
            self._ended_folders.append((entry.path, mode))
        else:
            os.fchmod(entry.descriptor, mode)
            self._charge(0 if not entry.size or os.fstat(entry.descriptor).st_blocks else LAYER_BLOCK)
        os.close(self._open.pop().descriptor)
        if not self._open:
            with NoFollowDir(self._mount.upper) as layer:
                for path, mode in self._ended_folders:
                    os.chmod(layer.inside(path), mode)
            self._ended_folders = []

    def _hide_lower_names(self, folder: _OpenEntry) -> None:
        hidden: set[str] = set()
        with suppress(*nofollow.ABSENT), NoFollowDir(self._mount.source) as lower:
            hidden = set(lower.names(folder.path))
        for name in hidden.difference(os.listdir(folder.descriptor)):
            self._make_fifo(join(folder.path, name), 0)

    def _charge(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0 or self._records_left < 0:
            raise LayersTooLarge
