"""Copies a folder tree that others may be writing, with its modes, times, links, holes and extended attributes.

The copy goes to another folder, or through a stream to another machine. On both sides, every name is opened from the
descriptor of its folder and no link is followed, so neither a command that swaps a link in nor a forged stream can
reach outside a tree. A file that is written meanwhile is copied as it is found. Sockets and devices are left out.

A stream has a line of JSON for each `TreeEntry`, and then an empty line. After a file's line come its stretches of
data, each a line with the offset and the length and then the bytes, up to one of no length.
"""

from __future__ import annotations

import errno
import json
import math
import os
import stat
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import IO, NamedTuple

from sandbox.fs import system
from sandbox.fs.nofollow import ABSENT, NoFollowDir, join

_CHUNK = 1 << 20
_MAX_LINE = 1 << 20
_BLOCK = 4096
_CHANGED_MEANWHILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO)
_OPAQUE = "user.overlay.opaque"
_ABOUT_THE_ORIGINAL = ("user.overlay.origin", "user.overlay.impure", "user.overlay.uuid")
USERS_ATTRIBUTES = ("user.", "system.posix_acl_")


class TreeEntry(NamedTuple):
    """One name in a tree. A character device is always the 0/0 with which an overlay marks a deletion."""

    path: str
    mode: int
    uid: int
    gid: int
    mtime: int
    size: int
    link: str
    """A symlink's text, or the earlier path of a file that is a hard link."""
    attributes: dict[str, str]
    """In hexadecimal."""


Copied = Callable[[int, os.stat_result, os.stat_result], None]
"""Is given a descriptor of a file that has been copied, its status before that, and the status of its copy."""


def copy_tree(
    source: str,
    target: str,
    skip: Container[str] = (),
    *,
    owners: bool = False,
    copied: Copied | None = None,
    room: float = math.inf,
) -> None:
    """`target` has at most some of the folders, and some of `skip`, which are relative paths.

    `owners` keeps users and groups, which takes root in their user namespace. It raises `OSError` rather than write
    more than `room` bytes, of which a file that shares its blocks takes none.
    """
    can_clone: bool | None = None

    def clone(folder: int, name: str) -> int | None:
        nonlocal can_clone
        made = None if can_clone is False else system.clone_file(reader, folder, name)
        can_clone = can_clone or made is not None  # The first file settles it for the tree.
        return made

    def fill(writer: int) -> None:
        nonlocal room
        for start, end in _stretches(reader, entry.size):
            room = _less(room, end - start)
            if start:
                os.lseek(writer, start, os.SEEK_SET)
            while start < end and (copied := system.copy_range(reader, writer, start, end - start)):
                start += copied

    with _TreeWriter(target, owners) as tree:
        for entry, reader, status in _entries(source, skip):
            if (copy := tree.add(entry, fill, clone)) and copied:
                copied(reader, status, copy)


def pack_tree(source: str, stream: IO[bytes]) -> None:
    for entry, reader, _ in _entries(source):
        stream.write(json.dumps(entry).encode() + b"\n")
        if reader >= 0 and entry.size:
            for start, end in _stretches(reader, entry.size):
                while data := os.pread(reader, min(end - start, _CHUNK), start):
                    stream.write(b"%d %d\n%b" % (start, len(data), data))
                    start += len(data)
            stream.write(b"0 0\n")
    stream.write(b"\n")


def unpack_tree(stream: IO[bytes], target: str, room: float, *, owners: bool = False) -> None:
    """Raises `OSError` for a stream that is damaged, ends early, or needs more than `room` bytes of the disk."""

    def fill(writer: int) -> None:
        nonlocal room
        while (stretch := [int(number) for number in stream.readline(_MAX_LINE).split()]) != [0, 0]:
            start, length = stretch
            if not 0 < length <= _CHUNK or len(data := stream.read(length)) < length:
                raise ValueError
            room = _less(room, length)
            if os.pwrite(writer, data, start) < length:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    try:
        with _TreeWriter(target, owners) as tree:
            while (line := stream.readline(_MAX_LINE)) != b"\n":
                room = _less(room, _BLOCK)
                tree.add(TreeEntry(*json.loads(line)), fill)
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        raise OSError(errno.EBADMSG, "The stream of files is damaged, or was cut short") from None


def _less(room: float, size: int) -> float:
    if size > room:
        raise OSError(errno.EDQUOT, "The files are over the limit")
    return room - size


def _entries(source: str, skip: Container[str] = ()) -> Iterator[tuple[TreeEntry, int, os.stat_result]]:
    """Each folder comes before what is in it. A file has a descriptor that lasts until the next, and others -1."""
    first_names: dict[tuple[int, int], str] = {}
    with NoFollowDir(source) as tree:
        pending = [""]
        while pending:
            folder = pending.pop()
            try:
                here, names = tree.folder(folder), tree.names(folder)
            except ABSENT:
                continue
            yield _entry(folder, status := os.fstat(here), "", tree.inside(folder)), -1, status
            for name in names:
                path, reader, link, by_child = join(folder, name), -1, "", False
                if path in skip:
                    continue
                try:
                    status = os.lstat(name, dir_fd=here)
                    if stat.S_ISDIR(status.st_mode):
                        pending.append(path)
                        continue
                    if stat.S_ISLNK(status.st_mode):
                        link = os.readlink(name, dir_fd=here)
                    elif stat.S_ISREG(status.st_mode):
                        if not (link := first_names.get((status.st_dev, status.st_ino), "")):
                            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                            by_child = tree.is_open_here(status)  # Closing it here would end this process's locks.
                            reader = tree.open(path) if by_child else os.open(name, flags, dir_fd=here)
                    elif not (stat.S_ISFIFO(status.st_mode) or (stat.S_ISCHR(status.st_mode) and status.st_rdev == 0)):
                        continue
                except OSError as error:
                    if error.errno in _CHANGED_MEANWHILE:
                        continue
                    raise OSError(error.errno, error.strerror, f"{source}/{path}") from None
                try:
                    if reader >= 0:  # An editor may have just put another file in its place.
                        found = os.fstat(reader)
                        if not stat.S_ISREG(found.st_mode):
                            continue
                        status = status if by_child else found
                        if status.st_nlink > 1:
                            first_names[status.st_dev, status.st_ino] = path
                    yield _entry(path, status, link, reader), reader, status
                finally:
                    if reader >= 0:
                        os.close(reader)


def _entry(path: str, status: os.stat_result, link: str, opened: str | int) -> TreeEntry:
    attributes = _attributes_of(opened) if opened != -1 else {}
    return TreeEntry(
        path, status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns, status.st_size, link, attributes
    )


def _stretches(fd: int, size: int) -> Iterator[tuple[int, int]]:
    """Where a file has data. A small one is not searched for holes."""
    end = 0
    while size > _CHUNK and end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, min(end, size)
    if size <= _CHUNK:
        yield 0, size


class _TreeWriter:
    """A context manager. Folders get their modes and times at the end, when nothing more is written in them."""

    def __init__(self, target: str, owners: bool) -> None:
        self._tree, self._earlier, self._owners = NoFollowDir(target), NoFollowDir(target), owners
        self._folders: list[TreeEntry] = []

    def __enter__(self) -> _TreeWriter:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._tree as tree, self._earlier:
            for entry in () if failure else reversed(self._folders):
                set_status(tree.inside(entry.path), entry, self._owners)

    def add(
        self, entry: TreeEntry, fill: Callable[[int], None], clone: Callable[[int, str], int | None] = lambda *_: None
    ) -> os.stat_result | None:
        """Returns the status of a file that it has written. One that `clone` does not make is given to `fill`."""
        folder, _, name = entry.path.rpartition("/")
        there, kind = self._tree.folder(folder), stat.S_IFMT(entry.mode)
        if kind == stat.S_IFDIR:
            if entry.path:
                with suppress(FileExistsError):  # Anything but a folder is refused when it is entered.
                    os.mkdir(name, 0o700, dir_fd=there)
            self._folders.append(entry)
        elif kind == stat.S_IFREG and entry.link:
            os.link(self._earlier.at(entry.link), name, dst_dir_fd=there, follow_symlinks=False)
        elif kind == stat.S_IFREG:
            cloned = clone(there, name) if entry.size else None
            writer = (
                os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=there) if cloned is None else cloned
            )
            try:
                if cloned is None and entry.size:
                    fill(writer)
                if cloned is None and entry.size > _CHUNK:  # It may end in a hole.
                    os.ftruncate(writer, entry.size)
                set_status(writer, entry, self._owners)
                return os.fstat(writer)
            finally:
                os.close(writer)
        elif kind == stat.S_IFLNK:
            os.symlink(entry.link, name, dir_fd=there)
            if self._owners:
                os.chown(name, entry.uid, entry.gid, dir_fd=there, follow_symlinks=False)
            os.utime(name, ns=(entry.mtime, entry.mtime), dir_fd=there, follow_symlinks=False)
        elif kind in (stat.S_IFIFO, stat.S_IFCHR):
            os.mknod(name, kind, dir_fd=there)
            set_status(self._tree.at(entry.path), entry, self._owners)
        return None


def folder_entry(path: str) -> TreeEntry:
    return _entry("", os.lstat(path), "", path)


def set_status(target: str | int, entry: TreeEntry, owners: bool) -> None:
    """The owner comes first, since a new one clears set-id bits and capabilities."""
    if owners:
        os.chown(target, entry.uid, entry.gid)
    for name, value in entry.attributes.items():
        try:
            if owners or name.startswith(USERS_ATTRIBUTES):
                system.set_attribute(target, name, bytes.fromhex(value))
        except OSError:
            if name == _OPAQUE:  # Without it, deleted files would come back.
                raise
    os.chmod(target, stat.S_IMODE(entry.mode) if owners else entry.mode & 0o3777)
    os.utime(target, ns=(entry.mtime, entry.mtime))


def _attributes_of(source: str | int) -> dict[str, str]:
    """But for an overlay's notes on where a file came from, which would not be true of a copy."""
    found = system.all_attributes(source)
    return {name: value.hex() for name, value in found.items() if name not in _ABOUT_THE_ORIGINAL}
