"""The file operation that writes."""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import time
from contextlib import suppress

from sandbox.isolation.runner.opening import (
    CHUNK,
    HUGE,
    Descriptor,
    chunks_of,
    descend,
    open_folder,
    open_in,
    sha256,
    stamp,
    version,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.isolation.runner.wire import Fields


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
    flags, mode = os.O_RDWR | os.O_CLOEXEC, 0o666 if expect is None else 0o600
    try:
        # A file with no name leaves nothing behind if we are killed.
        descriptor, named = os.open(".", flags | os.O_TMPFILE, mode, dir_fd=parent), False
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
            raise
        descriptor, named = os.open(spare, flags | os.O_CREAT | os.O_EXCL, mode, dir_fd=parent), True
    try:
        with open(descriptor, "r+b") as new:
            new.write(data)
            new.flush()
            os.fsync(descriptor)
            new.seek(0)
            if any(new.read(CHUNK) != data[at : at + CHUNK] for at in range(0, len(data) + 1, CHUNK)):
                raise OSError(errno.EIO, "what was read back differs from what was written")
            _lock(parent)
            was = _compare(parent, name, expect, descriptor)
            if not named:
                # Unlike a rename, a link never replaces a file that has just appeared.
                os.link(f"/proc/self/fd/{descriptor}", name if expect is None else spare, dst_dir_fd=parent)
                named = expect is not None
            if named:
                os.rename(spare, name, src_dir_fd=parent, dst_dir_fd=parent)
                named = False
            return {"was": was, "version": version(os.fstat(descriptor), data)}
    finally:
        if named:
            os.unlink(spare, dir_fd=parent)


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


def _compare(parent: int, name: str, expect: str | None, new: int) -> str | None:
    """Check that the file is as expected, give `new` its group, mode and attributes, and return its version."""
    stale = OSError(errno.ESTALE, "it changed in the meantime")
    try:
        old = open_in(parent, name)
    except FileNotFoundError:
        if expect is None:
            return None
        raise stale from None
    with old:
        facts = os.fstat(old.fileno())
        if expect is None:
            raise stale
        check_replaceable(facts)
        with suppress(OSError):
            os.fchown(new, -1, facts.st_gid)
        with suppress(OSError):
            for attribute in os.listxattr(old.fileno()):
                with suppress(OSError):
                    os.setxattr(new, attribute, os.getxattr(old.fileno(), attribute))
        os.fchmod(new, stat.S_IMODE(facts.st_mode))
        digest = sha256(chunks_of(old))
        if digest != expect or stamp(os.stat(name, dir_fd=parent, follow_symlinks=False)) != stamp(facts):
            raise stale
    return digest if facts.st_size <= HUGE else stamp(facts)


def check_replaceable(facts: os.stat_result) -> None:
    if facts.st_nlink > 1:
        raise OSError(errno.EMLINK, "it is hard-linked")
    if facts.st_uid != os.geteuid():
        raise OSError(errno.EPERM, "it belongs to another user, and replacing it would change its owner")
    if not facts.st_mode & stat.S_IWUSR:
        raise OSError(errno.EACCES, "permission denied, since the file is read-only")
