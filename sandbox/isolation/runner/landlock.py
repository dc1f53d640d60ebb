"""Keeps a lane from the host's sockets and FIFOs, which a read-only mount leaves open.

Commands inherit the restriction, and cannot lift it. It does not apply to sockets that the lane made itself.
"""

from __future__ import annotations

import ctypes
import os
import stat
import struct

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture that we run on
_PATH_BENEATH = 1
_WRITE_FILE, _REFER, _RESOLVE_UNIX = 1 << 1, 1 << 13, 1 << 16
_ON_FILES = _WRITE_FILE | _RESOLVE_UNIX
_ON_FOLDERS = _ON_FILES | _REFER  # Unless it is granted, every ruleset forbids moving a file to another folder.


def confine(writable: list[str]) -> None:
    """From now on, open files for writing and connect to sockets only at or beneath these paths."""
    libc = ctypes.CDLL(None, use_errno=True)

    def call(*arguments: int | bytes) -> int:
        result: int = libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
        if result < 0:
            error = ctypes.get_errno()
            raise OSError(error, f"Landlock is refused here ({os.strerror(error)}). Use a newer engine, or bubblewrap")
        return result

    ruleset = call(_CREATE_RULESET, struct.pack("Q", _ON_FOLDERS), 8, 0)
    for path in ("/dev", "/proc", *writable):
        place = os.open(path, os.O_PATH)
        rights = _ON_FOLDERS if stat.S_ISDIR(os.fstat(place).st_mode) else _ON_FILES
        call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, place), 0)
        os.close(place)
    call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
