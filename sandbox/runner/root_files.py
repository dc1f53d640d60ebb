"""The file operations of a private root, where they differ from `file_operations`. The caller acts as the call's user.

A file is written in place, as a program in a container would write it, so it keeps its owner, mode and other names.
Root may open any file. But unless the call names its user, a file whose mode lets nobody read or write it is refused,
as it is in every other lane.
"""

from __future__ import annotations

import errno
import os
import stat

from sandbox.runner import file_operations
from sandbox.runner.file_operations import MAX_READ_WHOLE, open_parent, refuse_irregular, sha256, stale, stamp, version

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from sandbox.runner.protocol import Fields

_READ_BITS, _WRITE_BITS = 0o444, 0o222


def _require(fields: Fields, bits: int) -> None:
    folder, name = os.path.split(fields["path"])
    with open_parent(folder) as parent:
        mode = os.stat(name or ".", dir_fd=parent, follow_symlinks=False).st_mode
    if stat.S_ISREG(mode) and not mode & bits and not fields.get("user"):
        state = "read-only" if bits == _WRITE_BITS else "unreadable"
        raise OSError(errno.EACCES, f"permission denied, since the file is {state}")


def read(fields: Fields, payload: bytes) -> tuple[Fields, bytes]:
    _require(fields, _READ_BITS)
    return file_operations.read(fields, payload)


def load(fields: Fields, payload: bytes) -> tuple[Fields, bytes]:
    _require(fields, _WRITE_BITS if fields.get("to_replace") else _READ_BITS)
    return file_operations.load({**fields, "to_replace": False}, payload)


def write(fields: Fields, data: bytes) -> tuple[Fields, bytes]:
    """As in `file_operations`, but a reader may see the file half written."""
    folder, name = os.path.split(fields["path"])
    is_new = fields["expect"] is None
    flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY | (os.O_CREAT | os.O_EXCL if is_new else 0)
    try:
        if not is_new:
            _require(fields, _WRITE_BITS)
        with open_parent(folder, make=is_new) as parent:
            descriptor = os.open(name, flags, 0o666, dir_fd=parent)
    except (FileExistsError, FileNotFoundError):
        raise stale() from None
    try:
        before = os.fstat(descriptor)
        refuse_irregular(before)
        if not is_new and sha256(iter(lambda: os.read(descriptor, 1 << 18), b"")) != fields["expect"]:
            raise stale()
        with open(descriptor, "r+b", closefd=False) as file:
            file.seek(0)
            file.write(data)
            file.truncate()
        was = fields["expect"] if before.st_size <= MAX_READ_WHOLE else stamp(before)
        return {"was": was, "version": version(os.fstat(descriptor), data)}, b""
    finally:
        os.close(descriptor)


OPERATIONS: dict[str, Callable[[Fields, bytes], tuple[Fields, bytes]]] = {
    **file_operations.OPERATIONS,
    "read": read,
    "load": load,
    "write": write,
}
