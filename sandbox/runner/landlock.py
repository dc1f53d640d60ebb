"""Keeps a lane from the host's sockets and FIFOs, which a read-only mount leaves open, and commands from each other.

Commands inherit the restriction, and cannot lift it. It does not apply to sockets that the lane made itself.
"""

from __future__ import annotations

import _thread
import ctypes
import errno
import os
import stat
import struct

from sandbox.runner.harden import LIBC

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture that we run on
_PATH_BENEATH, _SOCKETS_AND_SIGNALS = 1, 3
_WRITE_FILE, _REFER, _RESOLVE_UNIX = 1 << 1, 1 << 13, 1 << 16
_ON_FILES = _WRITE_FILE | _RESOLVE_UNIX
_ON_FOLDERS = _ON_FILES | _REFER  # Unless it is granted, every ruleset forbids moving a file to another folder.


def confine(writable: list[str]) -> None:
    """From now on, open files for writing and connect to sockets only at or beneath these paths."""
    ruleset = _call(_CREATE_RULESET, struct.pack("Q", _ON_FOLDERS), 8, 0)
    for path in ("/dev", "/proc", *writable):
        _allow(ruleset, path, _ON_FOLDERS)
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


class Domains:
    """Keeps commands from signalling or tracing each other, and from each other's memory and abstract sockets.

    That takes Linux 6.12 with Landlock. Without it, commands start as they would otherwise.
    """

    def __init__(self, wanted: bool) -> None:
        try:
            attributes = struct.pack("3Q", _REFER, 0, _SOCKETS_AND_SIGNALS)
            self._ruleset = _call(_CREATE_RULESET, attributes, len(attributes), 0) if wanted else -1
        except OSError:
            self._ruleset = -1
        if self._ruleset >= 0:
            _allow(self._ruleset, "/", _REFER)

    def spawn(self, start: Callable[[], int]) -> int:
        """Call `start` in a new domain. A domain binds a thread for life, so each gets a thread of its own."""
        if self._ruleset < 0:
            return start()
        outcomes: list[int | Exception] = []
        done = _thread.allocate_lock()

        def confined() -> None:
            try:
                _call(_RESTRICT_SELF, self._ruleset, 0)
                outcomes.append(start())
            except Exception as error:
                outcomes.append(error)
            done.release()

        done.acquire()
        try:
            _thread.start_new_thread(confined, ())
        except RuntimeError:
            raise OSError(errno.EAGAIN, "the lane is out of processes") from None
        done.acquire()
        if isinstance(outcomes[0], Exception):
            raise outcomes[0]
        return outcomes[0]


def _call(*arguments: int | bytes) -> int:
    result: int = LIBC.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        error = ctypes.get_errno()
        raise OSError(error, f"Landlock is refused here ({os.strerror(error)}). Use a newer engine, or bubblewrap")
    return result


def _allow(ruleset: int, path: str, on_folders: int) -> None:
    place = os.open(path, os.O_PATH)
    rights = on_folders if stat.S_ISDIR(os.fstat(place).st_mode) else _ON_FILES
    _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, place), 0)
    os.close(place)
