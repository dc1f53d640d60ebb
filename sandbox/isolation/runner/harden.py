"""Puts the runner out of reach of the commands, which share its user.

As PID 1 it gets only the signals that it handles. Not being dumpable closes /proc/1 and ptrace. A seccomp filter, which
commands inherit, closes the rest: lowering the runner's resource limits, and the kernel keyring of the host's session.
"""

from __future__ import annotations

import ctypes
import os
import resource
import struct

_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 4, 22, 38
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050001
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16

# By audit architecture: the number of prlimit64, then those of add_key, request_key and keyctl.
_SYSTEM_CALLS = {
    0xC000003E: (302, 248, 249, 250),  # x86-64
    0x40000003: (340, 286, 287, 288),  # x86
    0xC00000B7: (261, 217, 218, 219),  # arm64
    0x40000028: (369, 309, 310, 311),  # arm
    0xC00000F3: (261, 217, 218, 219),  # riscv64
}


def harden() -> None:
    if os.getpid() != 1:
        raise OSError("the runner must be the first process of its lane")
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    libc = ctypes.CDLL(None, use_errno=True)
    steps = _filter()
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    zero = ctypes.c_ulong(0)
    for option, value, pointer in (
        (_PR_SET_DUMPABLE, 0, zero),
        (_PR_SET_NO_NEW_PRIVS, 1, zero),
        (_PR_SET_SECCOMP, 2, program),
    ):
        if libc.prctl(option, ctypes.c_ulong(value), pointer, zero, zero):
            raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def _filter() -> list[tuple[int, int, int, int]]:
    """Classic BPF: an operation, the steps to skip if true and if false, and a constant."""
    steps = []
    for architecture, (prlimit, *keyring) in _SYSTEM_CALLS.items():
        block = [
            (_LOAD, 0, 0, _NUMBER),
            *((_JUMP_IF_EQUAL, 5 - place, 0, number) for place, number in enumerate(keyring)),
            (_JUMP_IF_EQUAL, 0, 3, prlimit),
            (_LOAD, 0, 0, _FIRST_ARGUMENT),
            (_JUMP_IF_EQUAL, 0, 1, 1),
            (_RETURN, 0, 0, _REFUSE),
            (_RETURN, 0, 0, _ALLOW),
        ]
        steps += [(_JUMP_IF_EQUAL, 0, len(block), architecture), *block]
    return [(_LOAD, 0, 0, _ARCHITECTURE), *steps, (_RETURN, 0, 0, _ALLOW)]
