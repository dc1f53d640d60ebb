"""The file operations that only a lane in a virtual machine needs. Their host's side is in `lanes/virtual_machine/`.

The guest sees the host's files through a share, which answers from a cache. `look` and `unmounted` get past that.
A view's upper layers lie on the guest's disk, where the host cannot read them. `usage` and `pack` do that for it.

On any engine, `versions` and `put` let the host keep a job's view up to date (`workspace/write_views.py`).
"""

from __future__ import annotations

import errno
import json
import os
import shutil
import stat
from contextlib import contextmanager, suppress

TYPE_CHECKING = False

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from sandbox.runner.protocol import Fields

    Records = Iterator[tuple[list[object], bytes]]

LAYER_BLOCK = 4096
"""Bytes that each name in a layer counts for, at the least."""

_BATCH_BYTES, _BATCH_RECORDS = 4 << 20, 2000
_OPAQUE = "user.overlay.opaque"

_packing: list[Records] = []
"""The records that `pack` has yet to give."""


def look(fields: Fields, _: bytes) -> tuple[Fields, bytes]:
    """The type, size and time of each path: empty if nothing is there, and None if the lane may not know."""
    _ask_the_share_again(fields["paths"])
    seen: list[list[int] | None] = []
    for path in fields["paths"]:
        try:
            found = os.lstat(path)
            seen.append([stat.S_IFMT(found.st_mode), found.st_size, found.st_mtime_ns])
        except OSError as error:
            seen.append(None if error.errno == errno.EACCES else [])
    return {"seen": seen}, b""


def unmounted(fields: Fields, _: bytes) -> tuple[Fields, bytes]:
    """Those of the paths that are no mount points. A mount on a file that only the cache still had falls off here."""
    _ask_the_share_again(fields["paths"])
    return {"paths": [path for path in fields["paths"] if not _is_mount_point(path)]}, b""


def _ask_the_share_again(paths: list[str]) -> None:
    """FUSE does not trust its cache for a name that is about to be made. A link across file systems never is made."""
    every = {path[:end] for path in paths for end, letter in enumerate(path + "/") if end and letter == "/"}
    for path in sorted(every):
        with suppress(OSError):
            os.link("/proc/self", path, follow_symlinks=False)


def _is_mount_point(path: str) -> bool:
    try:
        return _mount_id(path) != _mount_id(os.path.dirname(path))
    except OSError as error:
        return error.errno == errno.EACCES  # No command can get there either.


def _mount_id(path: str) -> bytes:
    handle = os.open(path, os.O_PATH)
    try:
        with open(f"/proc/self/fdinfo/{handle}", "rb") as file:
            return file.read().partition(b"mnt_id:")[2].partition(b"\n")[0]
    finally:
        os.close(handle)


def usage(fields: Fields, _: bytes) -> tuple[Fields, bytes]:
    """The bytes in these folders, counted until they pass the limit, and those that are free on their disk.

    The fingerprint differs once anything in them has changed.
    """
    pending, used, seen, fingerprint = list(fields["folders"]), 0, set(), 0
    while pending and used <= fields["limit"]:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    found = entry.stat(follow_symlinks=False)
                    used += LAYER_BLOCK if found.st_ino in seen else max(found.st_blocks * 512, LAYER_BLOCK)
                    seen.add(found.st_ino)
                    fingerprint ^= hash((entry.path, found.st_ino, found.st_size, found.st_ctime_ns))
                    if stat.S_ISDIR(found.st_mode):
                        pending.append(entry.path)
    disk = os.statvfs(fields["folders"][0])
    return {"used": used, "free": disk.f_bavail * disk.f_frsize, "fingerprint": fingerprint}, b""


def versions(fields: Fields, _: bytes) -> tuple[Fields, bytes]:
    return {"versions": [_version(path) for path in fields["paths"]]}, b""


def _version(path: str) -> list[object] | None:
    try:
        found = os.lstat(path)
        if stat.S_ISLNK(found.st_mode):
            return ["link", os.readlink(path)]
    except OSError:
        return None
    if stat.S_ISREG(found.st_mode):
        return ["file", stat.S_IMODE(found.st_mode), found.st_size, found.st_mtime_ns]
    return ["folder", stat.S_IMODE(found.st_mode)] if stat.S_ISDIR(found.st_mode) else ["special"]


def put(fields: Fields, data: bytes) -> tuple[Fields, bytes]:
    """Give a path this version, and say which it then has. A file's data comes in pieces, each `at` its place."""
    path, now = fields["path"], _version(fields["path"])
    kind, *facts = fields["version"] or ["nothing"]
    if now and (now[0] != kind or kind == "link"):
        _remove(path)
    if kind in ("folder", "link", "file"):
        os.makedirs(path if kind == "folder" else os.path.dirname(path), exist_ok=True)
    if kind == "link":
        os.symlink(facts[0], path)
    elif kind == "file":
        _write(path, fields["at"], data)
        if fields["last"]:
            os.utime(path, ns=(facts[2], facts[2]))
    if kind == "folder" or (kind == "file" and fields["last"]):
        os.chmod(path, facts[0])
    if kind in ("folder", "link", "file") and not now:
        with os.scandir(os.path.dirname(path)) as entries:
            if next(entries, None) is None:  # An overlay cannot list a folder that was removed beneath it.
                raise OSError(errno.ESTALE, "its folder was removed and made again")
    return {"version": _version(path)}, b""


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(FileNotFoundError):
            os.unlink(path)


def _write(path: str, at: int, data: bytes) -> None:
    """In place if that can be, since a file watcher may be on the inode."""
    if not at and os.path.lexists(path) and (os.lstat(path).st_nlink > 1 or not os.access(path, os.W_OK)):
        os.unlink(path)
    try:
        file = os.open(path, os.O_WRONLY | os.O_CREAT | (0 if at else os.O_TRUNC), 0o600)
    except OSError as error:
        if at or error.errno != errno.ETXTBSY:
            raise
        os.unlink(path)
        file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    with open(file, "wb") as opened:
        opened.seek(at)
        opened.write(data)


def pack(fields: Fields, payload: bytes) -> tuple[Fields, bytes]:
    """The next records of some upper layers, with their data. `layers` starts anew, and an empty batch is the last.

    The first payload has, by absolute path, the versions of the files whose data is not wanted.
    """
    if "layers" in fields:
        _packing[:] = [_records(fields["layers"], json.loads(payload or "{}"))]
    records, data = [], bytearray()
    for record, piece in _packing[0]:
        records.append(record)
        data += piece
        if len(records) >= _BATCH_RECORDS or len(data) >= _BATCH_BYTES:
            break
    return {"records": records}, bytes(data)


def _records(layers: list[list[str]], unwanted: dict[str, Any]) -> Records:
    """Each layer is a pair: where its upper folder can be read, and where its overlay is mounted."""
    for upper, view in layers:
        yield from _entry(upper, view, "", {}, unwanted)


def _entry(upper: str, view: str, path: str, first_names: dict[int, str], unwanted: dict[str, Any]) -> Records:
    """A folder is followed by what it holds and an `end`, and a file by its `data`. See `LayerUnpacker`."""
    place, name = f"{upper}/{path}", os.path.basename(path)
    try:
        found = os.lstat(place)
    except FileNotFoundError:
        return  # A job has just removed it.
    facts = [stat.S_IMODE(found.st_mode), found.st_mtime_ns, found.st_gid]
    if stat.S_ISDIR(found.st_mode):
        with _readable(place, f"{view}/{path}", found, os.R_OK | os.X_OK):
            yield ["folder", name, _OPAQUE in os.listxattr(place) and os.getxattr(place, _OPAQUE) == b"y"], b""
            for inner in sorted(os.listdir(place)):
                yield from _entry(upper, view, os.path.join(path, inner), first_names, unwanted)
        yield ["end", *facts], b""
    elif stat.S_ISLNK(found.st_mode):
        yield ["link", name, os.readlink(place)], b""
    elif not stat.S_ISREG(found.st_mode):
        yield ["deleted" if stat.S_ISCHR(found.st_mode) and not found.st_rdev else "special", name], b""
    elif found.st_nlink > 1 and first_names.setdefault(found.st_ino, path) != path:
        yield ["same", name, first_names[found.st_ino]], b""
    else:
        yield ["file", name, found.st_size], b""
        if found.st_nlink > 1 or unwanted.get(f"{view}/{path}") != ["file", facts[0], found.st_size, facts[1]]:
            with _readable(place, f"{view}/{path}", found, os.R_OK), open(place, "rb", buffering=0) as file:
                yield from _data(file.fileno(), found.st_size)
        yield ["end", *facts], b""


@contextmanager
def _readable(place: str, in_view: str, found: os.stat_result, rights: int) -> Iterator[None]:
    """The lane has its upper folders read-only, so a mode is changed through the view."""
    if os.access(place, rights):
        yield
        return
    os.chmod(in_view, stat.S_IMODE(found.st_mode) | rights << 6)
    try:
        yield
    finally:
        os.chmod(in_view, stat.S_IMODE(found.st_mode))


def _data(file: int, size: int) -> Records:
    """All but the holes."""
    at = 0
    while at < size:
        try:
            at = os.lseek(file, at, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        # A job may be changing the file's length.
        piece = os.pread(file, max(min(os.lseek(file, at, os.SEEK_HOLE), size, at + _BATCH_BYTES) - at, 0), at)
        if not piece:
            return
        yield ["data", at, len(piece)], piece
        at += len(piece)


OPERATIONS: dict[str, Callable[[Fields, bytes], tuple[Fields, bytes]]] = {
    "look": look,
    "unmounted": unmounted,
    "usage": usage,
    "pack": pack,
    "versions": versions,
    "put": put,
}
