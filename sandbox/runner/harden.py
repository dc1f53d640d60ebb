"""Puts the runner out of reach of the commands, which share its user.

As PID 1 it gets only the signals that it handles. Not being dumpable closes /proc/1 and ptrace. A seccomp filter, which
commands inherit, closes the rest: lowering the runner's resource limits, and the kernel keyring of the host's session.
In a read lane it also keeps commands from each other's limits.
"""

from __future__ import annotations

import ctypes
import os
import resource
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Steps = list[tuple[int, int, int, int]]
    """Classic BPF: an operation, the steps to skip if true and if false, and a constant."""

LIBC = ctypes.CDLL(None, use_errno=True)
LOAD, AND, JUMP_IF_EQUAL, RETURN = 0x20, 0x54, 0x15, 0x06
ALLOW, REFUSE = 0x7FFF0000, 0x00050001
NUMBER, ARCHITECTURE, ARGUMENTS = 0, 4, 16
WITHOUT_X32 = 0xBFFFFFFF
"""The x32 ABI makes the calls of x86-64 with one more bit set in their numbers."""

_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 4, 22, 38
_TAG = 10
"""The resource limit by which `processes` tells commands apart, and which the runner must be able to set."""

# By audit architecture: the number of prlimit64, then those of add_key, request_key and keyctl.
_SYSTEM_CALLS = {
    0xC000003E: (302, 248, 249, 250),  # x86-64
    0x40000003: (340, 286, 287, 288),  # x86
    0xC00000B7: (261, 217, 218, 219),  # arm64
    0x40000028: (369, 309, 310, 311),  # arm
    0xC00000F3: (261, 217, 218, 219),  # riscv64
}


def harden(separate: bool) -> None:
    if os.getpid() != 1:
        raise OSError("the runner must be the first process of its lane")
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    _prctl(_PR_SET_DUMPABLE, 0)
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    with_filter(_filter(separate), lambda program: _prctl(_PR_SET_SECCOMP, 2, program))


def with_filter(steps: Steps, install: Callable[[bytes], int]) -> int:
    """Call `install` with the steps as the kernel takes them."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    return install(struct.pack("HP", len(steps), ctypes.addressof(code)))


def kernel_version() -> tuple[int, ...]:
    return tuple(int(part) for part in os.uname().release.replace("-", ".").split(".")[:2])


def _prctl(option: int, value: int, pointer: bytes | None = None) -> int:
    if LIBC.prctl(option, ctypes.c_ulong(value), pointer, None, None):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")
    return 0


def _filter(separate: bool) -> Steps:
    prlimit_rule = [(LOAD, 0, 0, ARGUMENTS), (JUMP_IF_EQUAL, 0, 1, 1), (RETURN, 0, 0, REFUSE)]
    if separate:  # no limit of any other process, whose id is never 0
        prlimit_rule += [(JUMP_IF_EQUAL, 3, 0, 0), (LOAD, 0, 0, ARGUMENTS + 8), (JUMP_IF_EQUAL, 1, 0, _TAG)]
        prlimit_rule += [(RETURN, 0, 0, REFUSE)]
    steps = [(LOAD, 0, 0, ARCHITECTURE)]
    for architecture, (prlimit, *keyring) in _SYSTEM_CALLS.items():
        block = [(LOAD, 0, 0, NUMBER), (AND, 0, 0, WITHOUT_X32)]
        for number in keyring:
            block += [(JUMP_IF_EQUAL, 0, 1, number), (RETURN, 0, 0, REFUSE)]
        block += [(JUMP_IF_EQUAL, 0, len(prlimit_rule), prlimit), *prlimit_rule, (RETURN, 0, 0, ALLOW)]
        steps += [(JUMP_IF_EQUAL, 0, len(block), architecture), *block]
    return [*steps, (RETURN, 0, 0, ALLOW)]
