"""The system calls that can change a path: the filter that holds them, and reading what a held one is about.

A path that we read from the caller's memory can differ from the one that the kernel then uses, if another of its
threads changes it in between. No call can run before we have let it, though.
"""

from __future__ import annotations

import fcntl
import os
import stat

from sandbox.runner import hardening
from sandbox.runner.hardening import ALLOW, AND, ARCHITECTURE, ARGUMENTS, JUMP_IF_EQUAL, LOAD, NUMBER, RETURN
from sandbox.runner.undo_log import real_path

TYPE_CHECKING = False

if TYPE_CHECKING:
    from collections.abc import Sequence

    Place = tuple[int | None, int | None]
    """Which arguments hold a folder's descriptor and a path. With no path, the descriptor is the file itself."""


CREATE, LINK, OPEN, RENAME, REMOVE, ALTER, RETIME = "create", "link", "open", "rename", "remove", "alter", "retime"
"""What a call does. `CREATE` and `LINK` fail if the name exists. `ALTER` changes a file's mode or length."""

_X86_64, _X86, _ARM64, _ARM, _RISCV64 = 0xC000003E, 0x40000003, 0xC00000B7, 0x40000028, 0xC00000F3
_COLUMNS = {_X86_64: 0, _X86: 1, _ARM: 2, _ARM64: 3, _RISCV64: 3}
_OPENAT2 = 437
# A call's number in each of those columns, what it does, the argument with its open flags, and its places.
_CALLS: Sequence[tuple[Sequence[int | None], str, int | None, Sequence[Place]]] = (
    ((83, 39, 39, None), CREATE, None, [(None, 0)]),  # mkdir
    ((258, 296, 323, 34), CREATE, None, [(0, 1)]),  # mkdirat
    ((133, 14, 14, None), CREATE, None, [(None, 0)]),  # mknod
    ((259, 297, 324, 33), CREATE, None, [(0, 1)]),  # mknodat
    ((88, 83, 83, None), CREATE, None, [(None, 1)]),  # symlink
    ((266, 304, 331, 36), CREATE, None, [(1, 2)]),  # symlinkat
    ((86, 9, 9, None), LINK, None, [(None, 0), (None, 1)]),  # link
    ((265, 303, 330, 37), LINK, None, [(0, 1), (2, 3)]),  # linkat
    ((2, 5, 5, None), OPEN, 1, [(None, 0)]),  # open
    ((257, 295, 322, 56), OPEN, 2, [(0, 1)]),  # openat
    ((_OPENAT2,) * 4, OPEN, None, [(0, 1)]),  # whose flags a filter cannot read
    ((85, 8, 8, None), OPEN, None, [(None, 0)]),  # creat
    ((82, 38, 38, None), RENAME, None, [(None, 0), (None, 1)]),  # rename
    ((264, 302, 329, 38), RENAME, None, [(0, 1), (2, 3)]),  # renameat
    ((316, 353, 382, 276), RENAME, None, [(0, 1), (2, 3)]),  # renameat2
    ((87, 10, 10, None), REMOVE, None, [(None, 0)]),  # unlink
    ((263, 301, 328, 35), REMOVE, None, [(0, 1)]),  # unlinkat
    ((84, 40, 40, None), REMOVE, None, [(None, 0)]),  # rmdir
    ((90, 15, 15, None), ALTER, None, [(None, 0)]),  # chmod
    ((91, 94, 94, 52), ALTER, None, [(0, None)]),  # fchmod
    ((268, 306, 333, 53), ALTER, None, [(0, 1)]),  # fchmodat
    ((452, 452, 452, 452), ALTER, None, [(0, 1)]),  # fchmodat2
    ((76, 92, 92, 45), ALTER, None, [(None, 0)]),  # truncate
    ((None, 193, 193, None), ALTER, None, [(None, 0)]),  # truncate64
    ((132, 30, None, None), RETIME, None, [(None, 0)]),  # utime
    ((235, 271, 269, None), RETIME, None, [(None, 0)]),  # utimes
    ((261, 299, 326, None), RETIME, None, [(0, 1)]),  # futimesat
    ((280, 320, 348, 88), RETIME, None, [(0, 1)]),  # utimensat
    ((None, 412, 412, None), RETIME, None, [(0, 1)]),  # utimensat_time64
)
_SIGNATURES = {(arch, call[0][column]): call[1:] for arch, column in _COLUMNS.items() for call in _CALLS}
_PRCTL, _SET_DUMPABLE, _PRETEND = (157, 172, 172, 167), 4, 0x00050000
_IO_URING_SETUP = 425
_SECCOMP = {"x86_64": 317, "aarch64": 277, "riscv64": 277}
_CHANGING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_JUMP_IF_ANY_BIT, _NOTIFY = 0x45, 0x7FC00000
_NEW_LISTENER, _UNINTERRUPTED = 8, 32
_SET_FLAGS, _SAME_CORE = 0x40082104, 1
_AT_CWD = -100
_OWN_FILES = (("/proc/self/", ""), ("/proc/thread-self/", ""), ("/dev/fd/", "fd/"))
_STREAMS = {"/dev/stdin": "/dev/fd/0", "/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}


class HeldCall:
    """One system call that waits for our answer. Reading it raises `OSError` if its caller's memory cannot be read."""

    def __init__(self, thread: int, architecture: int, number: int, arguments: Sequence[int]) -> None:
        self.thread, self._number, self._arguments = thread, number & hardening.WITHOUT_X32, arguments
        self.kind, self._flags, self.places = _SIGNATURES.get((architecture, self._number), (OPEN, None, ()))
        self._texts: dict[int, str] = {}

    @property
    def open_flags(self) -> int:
        if self._number == _OPENAT2:
            return int.from_bytes(self._read(self._arguments[2], 8), "little")
        return os.O_WRONLY | os.O_CREAT | os.O_TRUNC if self._flags is None else self._arguments[self._flags]

    @property
    def only_creates(self) -> bool:
        """Whether it leaves alone whatever has the name already."""
        if self.kind != OPEN:
            return self.kind in (CREATE, LINK)
        flags = self.open_flags
        return not flags & _CHANGING or flags & (os.O_CREAT | os.O_EXCL) == os.O_CREAT | os.O_EXCL

    def text(self, index: int) -> str:
        """A path as the caller spelled it."""
        if index not in self._texts:
            argument = self.places[index][1]
            address = 0 if argument is None else self._arguments[argument]
            self._texts[index] = os.fsdecode(self._read(address, 4096).partition(b"\0")[0]) if address else ""
        return self._texts[index]

    def entry(self, index: int) -> str | None:
        """Where a path leads, without following a link at its end. None if the call will fail to find its folder."""
        text, argument = self.text(index), self.places[index][0]
        folder = _AT_CWD if argument is None else (self._arguments[argument] + (1 << 31)) % (1 << 32) - (1 << 31)
        text = _STREAMS.get(text, text)
        for alias, meaning in _OWN_FILES:
            if text.startswith(alias):
                text = f"/proc/{self.thread}/{meaning}{text.removeprefix(alias)}"
        start = "root" if text.startswith("/") else "cwd" if folder == _AT_CWD else f"fd/{folder}"
        above, _, name = text.rstrip("/").rpartition("/")
        try:
            if name in ("", ".", ".."):
                return real_path(f"/proc/{self.thread}/{start}/{text}".rstrip("/"))
            return real_path(f"/proc/{self.thread}/{start}/{above}", os.O_DIRECTORY).rstrip("/") + f"/{name}"
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _read(self, address: int, length: int) -> bytes:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, length, address if address < 1 << 63 else 0)
        finally:
            os.close(memory)


def followed(entry: str) -> str:
    """Where an entry leads if it is a link, even one to nothing."""
    try:
        return os.path.realpath(entry) if stat.S_ISLNK(os.lstat(entry).st_mode) else entry
    except (OSError, RecursionError):
        return entry


def hold_calls() -> int:
    """Put the filter on this thread and all that it starts, and give its listener.

    That is -1 before Linux 5.5, and inside a container that has a listener.
    """
    call = _SECCOMP.get(os.uname().machine)
    if call is None or hardening.kernel_version() < (5, 5):
        return -1
    flags = _NEW_LISTENER | (_UNINTERRUPTED if hardening.kernel_version() >= (5, 19) else 0)
    listener = hardening.with_filter(_filter(), lambda program: hardening.LIBC.syscall(call, 1, flags, program))
    if listener >= 0 and hardening.kernel_version() >= (6, 6):
        fcntl.ioctl(listener, _SET_FLAGS, _SAME_CORE)
    return listener


def _filter() -> hardening.Steps:
    """io_uring is refused, because its operations make no system calls.

    A program that closes its memory to tracers, as gpg does, is told that it has. We could not read its paths.
    """
    steps = [(LOAD, 0, 0, ARCHITECTURE)]
    for architecture, column in _COLUMNS.items():
        block = [(LOAD, 0, 0, NUMBER), (AND, 0, 0, hardening.WITHOUT_X32)]
        block += [(JUMP_IF_EQUAL, 0, 1, _IO_URING_SETUP), (RETURN, 0, 0, hardening.REFUSE)]
        block += [(JUMP_IF_EQUAL, 0, 4, _PRCTL[column]), (LOAD, 0, 0, ARGUMENTS)]
        block += [(JUMP_IF_EQUAL, 0, 1, _SET_DUMPABLE), (RETURN, 0, 0, _PRETEND), (RETURN, 0, 0, ALLOW)]
        for numbers, _, flags, _ in _CALLS:
            then = [(RETURN, 0, 0, _NOTIFY)]
            if flags is not None:
                test = [(LOAD, 0, 0, ARGUMENTS + 8 * flags), (_JUMP_IF_ANY_BIT, 0, 1, _CHANGING | os.O_CREAT)]
                then = [*test, *then, (RETURN, 0, 0, ALLOW)]
            if (number := numbers[column]) is not None:
                block += [(JUMP_IF_EQUAL, 0, len(then), number), *then]
        steps += [(JUMP_IF_EQUAL, 0, len(block) + 1, architecture), *block, (RETURN, 0, 0, ALLOW)]
    return [*steps, (RETURN, 0, 0, _NOTIFY)]
