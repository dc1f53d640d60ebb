"""Protects the runner from the commands, which share its user, and the commands from each other.

- As PID 1 the runner gets only the signals that it handles, and not being dumpable closes /proc/1 and ptrace.
  Under gVisor neither quite holds, so a filter refuses those signals, and the runner heeds only sockets, which
  nobody can open by name.
- A seccomp filter refuses to lower the runner's resource limits, and closes the kernel keyring of the host's session.
  It refuses new user namespaces, which Podman and bubblewrap before 0.8 would allow.
  In a read lane it also keeps commands from changing each other's limits.
- Landlock keeps a lane from the host's sockets and FIFOs, which a read-only mount leaves usable. It does not apply to
  sockets that the lane made itself. In a read lane, each command also gets a Landlock domain of its own.

Commands inherit all of this, and cannot lift it.
"""

from __future__ import annotations

import _thread
import ctypes
import errno
import os
import resource
import stat
import struct

TYPE_CHECKING = False

if TYPE_CHECKING:
    from collections.abc import Callable

    Steps = list[tuple[int, int, int, int]]
    """Classic BPF: an operation, the steps to skip if true and if false, and a constant."""


LIBC = ctypes.CDLL(None, use_errno=True)
LOAD, AND, JUMP_IF_EQUAL, JUMP_IF_SET, RETURN = 0x20, 0x54, 0x15, 0x45, 0x06
ALLOW, PRETEND, REFUSE, NO_SUCH_CALL = 0x7FFF0000, 0x00050000, 0x00050001, 0x00050026
NUMBER, ARCHITECTURE, ARGUMENTS = 0, 4, 16
WITHOUT_X32 = 0xBFFFFFFF
"""The x32 ABI makes the calls of x86-64 with one more bit set in their numbers."""

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 4, 22, 38
_RLIMIT_LOCKS = 10


def _is_gvisor() -> bool:
    """It shows itself by having no limit on file locks."""
    try:
        resource.setrlimit(_RLIMIT_LOCKS, resource.getrlimit(_RLIMIT_LOCKS))
    except (OSError, ValueError):
        return True
    return False


GVISOR = _is_gvisor()
TAG_LIMIT = resource.RLIMIT_RSS if GVISOR else _RLIMIT_LOCKS
"""The resource limit that holds a command's tag (see `processes`). Neither is enforced, but scripts set the first."""

# By audit architecture: the numbers of prlimit64, clone and unshare, then those of add_key, request_key and keyctl.
_SYSTEM_CALLS = {
    0xC000003E: (302, 56, 272, 248, 249, 250),  # x86-64
    0x40000003: (340, 120, 310, 286, 287, 288),  # x86
    0xC00000B7: (261, 220, 97, 217, 218, 219),  # arm64
    0x40000028: (369, 120, 337, 309, 310, 311),  # arm
    0xC00000F3: (261, 220, 97, 217, 218, 219),  # riscv64
}
# The same for the calls that change a file's owner, and setgroups. With one id they can only fail.
_CHOWN_32 = (16, 95, 182, 198, 207, 212, 81, 206)
_NEEDING_MANY_IDS = {
    0xC000003E: (92, 93, 94, 260, 116),
    0x40000003: (*_CHOWN_32, 298),
    0xC00000B7: (54, 55, 159),
    0x40000028: (*_CHOWN_32, 325),
    0xC00000F3: (54, 55, 159),
}
# And for setresuid and setresgid, with which sudo takes another effective id for a moment.
_SET_IDS = {0xC000003E: (117, 119), 0xC00000B7: (147, 149), 0xC00000F3: (147, 149)}
_OWN_CALLS = {"pivot_root": (155, 41), "setgroups": (116, 159), "setresuid": (117, 147), "setresgid": (119, 149)}
"""Their numbers on x86-64, and on arm64 and riscv64. The C library would change the ids of every thread."""
# gVisor lets any process signal the first. These are the calls that could, on x86-64 and on arm64, with the arguments
# that make them do so: by its id, by joining its process group, or by making it the owner of a descriptor.
_SIGNALLING_THE_RUNNER = (
    *((numbers, {0: 1}) for numbers in ((62, 129), (200, 130), (234, 131), (129, 138), (297, 240), (434, 434))),
    ((109, 154), {1: 1}),  # setpgid
    *(((72, 25), command) for command in ({1: 8, 2: 1}, {1: 8, 2: 0xFFFFFFFF}, {1: 15})),  # F_SETOWN, F_SETOWN_EX
    *(((16, 29), {1: request}) for request in (0x8901, 0x8902)),  # FIOSETOWN, SIOCSPGRP
)
_GVISOR_COLUMNS = {0xC000003E: 0, 0xC00000B7: 1}
_CLONE3, _CLONE_NEWUSER = 435, 0x10000000

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture that we run on
_PATH_BENEATH, _SOCKETS_AND_SIGNALS = 1, 3
_WRITE_FILE, _REFER, _RESOLVE_UNIX = 1 << 1, 1 << 13, 1 << 16
_ON_FILES = _WRITE_FILE | _RESOLVE_UNIX
_ON_FOLDERS = _ON_FILES | _REFER  # Unless it is granted, every ruleset forbids moving a file to another folder.


def harden(separate: bool, setuid: bool = False, one_id: bool = False) -> None:
    """Call before any command starts. With `separate`, commands cannot change each other's resource limits.

    The others are for a private root. With `setuid`, programs such as sudo work. With `one_id`, chown succeeds and does
    nothing, which dpkg and tar need. A new real id is still refused, so no command passes for another user.
    """
    if os.getpid() != 1:
        raise OSError("the runner must be the first process of its lane")
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    prctl(_PR_SET_DUMPABLE, 0)
    if not setuid:
        prctl(_PR_SET_NO_NEW_PRIVS, 1)
    for steps in (_seccomp_filter(separate, one_id), *([_signal_filter()] if GVISOR else [])):
        with_filter(steps, lambda program: prctl(_PR_SET_SECCOMP, 2, program))


def die_with_parent() -> None:
    """The kernel forgets this whenever the thread's ids change."""
    prctl(_PR_SET_PDEATHSIG, 9)


def open_folder(path: str, flags: int, dir_fd: int | None = None) -> int:
    """Open a folder, and refuse a link to one. gVisor would follow it, since the flags ask for a folder."""
    fd = os.open(path, flags | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=dir_fd)
    if GVISOR and not os.path.samestat(os.fstat(fd), os.lstat(path, dir_fd=dir_fd)):
        os.close(fd)
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path)
    return fd


def with_filter(steps: Steps, install: Callable[[bytes], int]) -> int:
    """Call `install` with the steps as the kernel takes them."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    return install(struct.pack("HP", len(steps), ctypes.addressof(code)))


def kernel_version() -> tuple[int, ...]:
    return tuple(int(part) for part in os.uname().release.replace("-", ".").split(".")[:2])


def prctl(option: int, value: int, pointer: bytes | None = None) -> int:
    if LIBC.prctl(option, ctypes.c_ulong(value), pointer, None, None):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")
    return 0


def system_call(name: str, *arguments: int | bytes) -> None:
    """One of `_OWN_CALLS`, for the calling thread alone."""
    column = {"x86_64": 0, "aarch64": 1, "riscv64": 1}.get(os.uname().machine)
    if column is None or struct.calcsize("P") != 8:
        raise OSError(errno.ENOSYS, "a writable root needs a 64-bit Python on x86-64, arm64 or riscv64")
    if _syscall(_OWN_CALLS[name][column], *arguments) < 0:
        raise OSError(ctypes.get_errno(), f"{name} failed ({os.strerror(ctypes.get_errno())})")


def _syscall(*arguments: int | bytes) -> int:
    result: int = LIBC.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    return result


def _seccomp_filter(separate: bool, one_id: bool) -> Steps:
    prlimit_rule = [(LOAD, 0, 0, ARGUMENTS), (JUMP_IF_EQUAL, 0, 1, 1), (RETURN, 0, 0, REFUSE)]
    if separate:  # no limit of any other process, whose id is never 0
        prlimit_rule += [(JUMP_IF_EQUAL, 3, 0, 0), (LOAD, 0, 0, ARGUMENTS + 8), (JUMP_IF_EQUAL, 1, 0, TAG_LIMIT)]
        prlimit_rule += [(RETURN, 0, 0, REFUSE)]
    steps = [(LOAD, 0, 0, ARCHITECTURE)]
    for architecture, (prlimit, clone, unshare, *keyring) in _SYSTEM_CALLS.items():
        block = [(LOAD, 0, 0, NUMBER), (AND, 0, 0, WITHOUT_X32)]
        for number in keyring:
            block += [(JUMP_IF_EQUAL, 0, 1, number), (RETURN, 0, 0, REFUSE)]
        for number in _NEEDING_MANY_IDS[architecture] if one_id else ():
            block += [(JUMP_IF_EQUAL, 0, 1, number), (RETURN, 0, 0, PRETEND)]
        for number in _SET_IDS.get(architecture, ()) if one_id else ():  # if the real id stays as it is
            block += [(JUMP_IF_EQUAL, 0, 5, number), (LOAD, 0, 0, ARGUMENTS), (JUMP_IF_EQUAL, 1, 0, 0)]
            block += [(JUMP_IF_EQUAL, 0, 1, 0xFFFFFFFF), (RETURN, 0, 0, PRETEND), (RETURN, 0, 0, ALLOW)]
        # A filter cannot read the flags of clone3. Told that there is no such call, the C library uses clone.
        block += [(JUMP_IF_EQUAL, 0, 1, _CLONE3), (RETURN, 0, 0, NO_SUCH_CALL)]
        block += [(JUMP_IF_EQUAL, 1, 0, clone), (JUMP_IF_EQUAL, 0, 4, unshare), (LOAD, 0, 0, ARGUMENTS)]
        block += [(JUMP_IF_SET, 0, 1, _CLONE_NEWUSER), (RETURN, 0, 0, REFUSE), (RETURN, 0, 0, ALLOW)]
        block += [(JUMP_IF_EQUAL, 0, len(prlimit_rule), prlimit), *prlimit_rule, (RETURN, 0, 0, ALLOW)]
        steps += [(JUMP_IF_EQUAL, 0, len(block), architecture), *block]
    return [*steps, (RETURN, 0, 0, ALLOW)]


def _signal_filter() -> Steps:
    steps: Steps = []
    for architecture, column in _GVISOR_COLUMNS.items():
        for numbers, arguments in _SIGNALLING_THE_RUNNER:
            wanted = [(ARCHITECTURE, architecture), (NUMBER, numbers[column])]
            wanted += [(ARGUMENTS + 8 * index, value) for index, value in arguments.items()]
            for done, (place, value) in enumerate(wanted, 1):
                steps += [(LOAD, 0, 0, place), (JUMP_IF_EQUAL, 0, 2 * (len(wanted) - done) + 1, value)]
            steps.append((RETURN, 0, 0, REFUSE))
    return [*steps, (RETURN, 0, 0, ALLOW)]


def confine(writable: list[str]) -> None:
    """From now on, open files for writing and connect to sockets only at or beneath these paths."""
    ruleset = _landlock(_CREATE_RULESET, struct.pack("Q", _ON_FOLDERS), 8, 0)
    for path in ("/dev", "/proc", *writable):
        _allow(ruleset, path, _ON_FOLDERS)
    _landlock(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


class LandlockDomains:
    """Keeps commands from signalling or tracing each other, and from each other's memory and abstract sockets.

    That takes Linux 6.12 with Landlock. Without it, commands start as they would otherwise.
    """

    def __init__(self, wanted: bool) -> None:
        try:
            attributes = struct.pack("3Q", _REFER, 0, _SOCKETS_AND_SIGNALS)
            self._ruleset = _landlock(_CREATE_RULESET, attributes, len(attributes), 0) if wanted else -1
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
                _landlock(_RESTRICT_SELF, self._ruleset, 0)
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


def _landlock(*arguments: int | bytes) -> int:
    if (result := _syscall(*arguments)) < 0:
        error = ctypes.get_errno()
        raise OSError(error, f"Landlock is refused here ({os.strerror(error)}). Use a newer engine, or bubblewrap")
    return result


def _allow(ruleset: int, path: str, on_folders: int) -> None:
    place = os.open(path, os.O_PATH)
    rights = on_folders if stat.S_ISDIR(os.fstat(place).st_mode) else _ON_FILES
    _landlock(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, place), 0)
    os.close(place)
