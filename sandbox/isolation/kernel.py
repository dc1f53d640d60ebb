"""What Linux can tell about files that Python's own library does not ask for: inotify, and a file's birth."""

import ctypes
import fcntl
import os
import select
import stat
import struct
import termios
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from sandbox.pathnames import status

MODIFY, ATTRIB, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
UNMOUNT, OVERFLOW, IS_FOLDER = 0x2000, 0x4000, 0x4000_0000
STRUCTURE = MOVED_FROM | MOVED_TO | CREATE | DELETE

_ONLY_FOLDER, _NO_FOLLOW, _NOT_ONCE_UNLINKED = 0x100_0000, 0x200_0000, 0x400_0000
_WATCHED = STRUCTURE | MODIFY | ATTRIB | _ONLY_FOLDER | _NO_FOLLOW | _NOT_ONCE_UNLINKED
_EVENT = struct.Struct("iIII")
_STATX = struct.Struct("I12xI8xH2xQ40xqI4xqI4x24xII")
_AT_CWD, _AT_NO_FOLLOW, _STATX_BASIC, _STATX_BIRTH = -100, 0x100, 0x7FF, 0x800

_libc = ctypes.CDLL(None)
_statx = getattr(_libc, "statx", None)


class Inotify:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.close = weakref.finalize(self, os.close, descriptor)
        self.close.atexit = False
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)

    @classmethod
    def open(cls) -> "Inotify | None":
        """None where the system has no inotify, or the user has used up its instances."""
        start = getattr(_libc, "inotify_init1", None)
        descriptor = start(os.O_NONBLOCK | os.O_CLOEXEC) if start else -1
        return cls(descriptor) if descriptor >= 0 else None

    def watch(self, folder: str) -> int | None:
        watch: int = _libc.inotify_add_watch(self.descriptor, os.fsencode(folder), _WATCHED)
        return watch if watch >= 0 else None

    def forget(self, watch: int) -> None:
        _libc.inotify_rm_watch(self.descriptor, watch)

    def pending(self) -> bool:
        return bool(self._poll.poll(0))

    def events(self) -> Iterator[tuple[int, int, str]]:
        """Watch, mask and name of all that was queued before now. A busy writer cannot keep this going."""
        (size,) = struct.unpack("i", fcntl.ioctl(self.descriptor, termios.FIONREAD, bytes(4)))
        data, start = os.read(self.descriptor, size) if size else b"", 0
        while start < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, start)
            start += _EVENT.size + length
            yield watch, mask, os.fsdecode(data[start - length : start].rstrip(b"\0"))


class Identity(NamedTuple):
    """Tells a file from one that took its place, although file systems reuse inode numbers at once."""

    device: object
    inode: int
    birth: object
    links: int
    """Names of a regular file. 0 for anything else."""


def identity(path: str) -> Identity | None:
    buffer = ctypes.create_string_buffer(256)
    if _statx and _statx(_AT_CWD, os.fsencode(path), _AT_NO_FOLLOW, _STATX_BASIC | _STATX_BIRTH, buffer) == 0:
        given, links, mode, inode, born, born_ns, changed, changed_ns, major, minor = _STATX.unpack_from(buffer)
        birth = (born, born_ns) if given & _STATX_BIRTH else None if stat.S_ISDIR(mode) else (changed, changed_ns)
        return Identity((major, minor), inode, birth, links if stat.S_ISREG(mode) else 0)
    if (found := status(path)) is None:
        return None
    born = getattr(found, "st_birthtime", 0 if stat.S_ISDIR(found.st_mode) else found.st_ctime_ns)
    return Identity(found.st_dev, found.st_ino, born, found.st_nlink if stat.S_ISREG(found.st_mode) else 0)
