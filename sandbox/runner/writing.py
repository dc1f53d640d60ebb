"""The file operation that writes. It replaces a file in one step, and loses nothing that others write meanwhile."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import stat
import time
from contextlib import ExitStack, suppress

from sandbox.runner.opening import CHUNK, HUGE, Descriptor, descend, open_folder, open_in, sha256, stamp, version

TYPE_CHECKING = False
if TYPE_CHECKING:
    from io import BufferedReader

    from sandbox.runner.wire import Fields

_RENAME_EXCHANGE, _SIGURG = 2, 23
_CLOSE_TIMEOUT = 0.25
"""Seconds in which a program that is just saving the file will have closed it."""
_OPEN_TIME = 0.0005
"""Seconds for an `open` that found the old file by its name to reach our lease."""


def write(fields: Fields, data: bytes) -> tuple[Fields, bytes]:
    """Put `data` in place of the file whose SHA-256 is `expect`, or of no file if that is None. All or nothing."""
    folder, name = os.path.split(fields["path"])
    made: list[str] = []
    try:
        with open_folder(folder, made if fields["expect"] is None else None) as parent:
            return _replace(parent, name, fields["expect"], data), b""
    except OSError:
        for path in reversed(made):
            with suppress(OSError), Descriptor(descend(os.path.dirname(path))) as above:
                os.rmdir(os.path.basename(path), dir_fd=above)
        raise


def _replace(parent: int, name: str, expect: str | None, data: bytes) -> Fields:
    spare = ".sandbox-write-" + os.urandom(6).hex()
    with ExitStack() as stack:
        stack.callback(_remove, parent, spare)
        new = stack.enter_context(_stage(parent, spare, data, 0o666 if expect is None else 0o600))
        _lock(parent)
        was = None
        if expect is None:
            _create(parent, spare, name, new)
        else:
            old = stack.enter_context(_open_old(parent, name)).fileno()
            leased = _lease(new) and _lease_when_closed(old)
            facts = _compare(old, expect, new)
            was = expect if facts.st_size <= HUGE else stamp(facts)
            if not os.fstat(new).st_nlink:
                os.link(f"/proc/self/fd/{new}", spare, dst_dir_fd=parent)
            _swap(parent, spare, name, _Version(old, facts, leased), _Version(new, os.fstat(new), leased))
        return {"was": was, "version": version(os.fstat(new), data)}


def _stage(parent: int, spare: str, data: bytes, mode: int) -> Descriptor:
    """Write the new file to disk, and open it for reading. It is called `spare` only if it cannot go without a name."""
    flags = os.O_RDWR | os.O_CLOEXEC
    try:
        # A file with no name leaves nothing behind if we are killed.
        descriptor = os.open(".", flags | os.O_TMPFILE, mode, dir_fd=parent)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
            raise
        descriptor = os.open(spare, flags | os.O_CREAT | os.O_EXCL, mode, dir_fd=parent)
    with open(descriptor, "r+b") as new:
        new.write(data)
        new.flush()
        os.fsync(descriptor)
        new.seek(0)
        if any(new.read(CHUNK) != data[at : at + CHUNK] for at in range(0, len(data) + 1, CHUNK)):
            raise OSError(errno.EIO, "what was read back differs from what was written")
        return Descriptor(os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_CLOEXEC))


def _create(parent: int, spare: str, name: str, new: int) -> None:
    """Unlike a rename, a link never replaces a file that has just appeared."""
    try:
        os.link(f"/proc/self/fd/{new}", name, dst_dir_fd=parent)
    except FileExistsError:
        raise _stale() from None
    except PermissionError:  # This file system has no hard links, so the new file is called `spare`.
        if os.access(name, os.F_OK, dir_fd=parent, follow_symlinks=False):
            raise _stale() from None
        os.rename(spare, name, src_dir_fd=parent, dst_dir_fd=parent)


def _open_old(parent: int, name: str) -> BufferedReader:
    try:
        return open_in(parent, name)
    except FileNotFoundError:
        raise _stale() from None


def _lock(folder: int) -> None:
    """Keep other sandboxes from between our comparison and our rename. A folder that cannot be locked is not."""
    for _ in range(2000):
        try:
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.001)
        except OSError:
            break
    return None


def _lease(descriptor: int) -> bool:
    """Take a read lease. The kernel grants it only while nobody has the file open for writing, and holds up whoever
    then opens it so, until we close it. Some file systems grant none."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, _SIGURG)  # which is ignored, where the default SIGIO would kill
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    return True


def _lease_when_closed(descriptor: int) -> bool:
    deadline = time.monotonic() + _CLOSE_TIMEOUT
    while not _lease(descriptor):
        if time.monotonic() > deadline:
            raise OSError(errno.ETXTBSY, os.strerror(errno.ETXTBSY))
        time.sleep(0.002)
    return True


def _compare(old: int, expect: str, new: int) -> os.stat_result:
    """Check that the old file is as expected, and give the new one its group, mode and attributes."""
    facts = os.fstat(old)
    check_replaceable(facts)
    with suppress(OSError):
        os.fchown(new, -1, facts.st_gid)
    with suppress(OSError):
        for attribute in os.listxattr(old):
            with suppress(OSError):
                os.setxattr(new, attribute, os.getxattr(old, attribute))
    os.fchmod(new, stat.S_IMODE(facts.st_mode))
    if sha256(iter(lambda: os.read(old, CHUNK), b"")) != expect:
        raise _stale()
    return facts


class _Version:
    """An open file as it was at one moment."""

    def __init__(self, descriptor: int, facts: os.stat_result, leased: bool) -> None:
        self._descriptor, self._stamp, self._leased = descriptor, stamp(facts), leased

    def is_at(self, parent: int, name: str) -> bool:
        """Whether it has this name, is unchanged, and has no writer waiting to open it."""
        if self._leased and fcntl.fcntl(self._descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
            return False
        try:
            return stamp(os.stat(name, dir_fd=parent, follow_symlinks=False)) == self._stamp
        except FileNotFoundError:
            return False


def _swap(parent: int, spare: str, name: str, old: _Version, new: _Version) -> None:
    """Exchange the two files, and check the old one afterwards. If anyone got to it first, it goes back."""
    if not old.is_at(parent, name):
        raise _stale()
    if not _exchange(parent, spare, name):
        os.rename(spare, name, src_dir_fd=parent, dst_dir_fd=parent)
        return
    if old.is_at(parent, spare):
        time.sleep(_OPEN_TIME)
        if old.is_at(parent, spare):
            return
    _exchange(parent, spare, name)
    if not new.is_at(parent, spare):
        kept = spare + ".kept"
        os.rename(spare, kept, src_dir_fd=parent, dst_dir_fd=parent)
        raise OSError(errno.EBUSY, f"other programs wrote to it meanwhile, and one's version is beside it as {kept}")
    raise _stale()


def _exchange(parent: int, one: str, other: str) -> bool:
    """Swap two names in one step. False where the C library or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:
        return False
    if renameat2(parent, os.fsencode(one), parent, os.fsencode(other), _RENAME_EXCHANGE) == 0:
        return True
    cause = ctypes.get_errno()
    if cause in (errno.EINVAL, errno.ENOSYS):
        return False
    raise _stale() if cause == errno.ENOENT else OSError(cause, os.strerror(cause))


def _remove(parent: int, name: str) -> None:
    with suppress(OSError):
        os.unlink(name, dir_fd=parent)


def _stale() -> OSError:
    return OSError(errno.ESTALE, "it changed in the meantime")


def check_replaceable(facts: os.stat_result) -> None:
    if facts.st_nlink > 1:
        raise OSError(errno.EMLINK, "it is hard-linked")
    if facts.st_uid != os.geteuid():
        raise OSError(errno.EPERM, "it belongs to another user, and replacing it would change its owner")
    if not facts.st_mode & stat.S_IWUSR:
        raise OSError(errno.EACCES, "permission denied, since the file is read-only")
