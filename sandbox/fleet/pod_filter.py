"""The seccomp filter that a worker puts on itself, and so on every command in its pod.

A container runtime's default profile refuses the namespaces that lanes are made of, and Kubernetes can use another only
if it is a file on every node. So the pod asks for none, and this filter closes the parts of the kernel that such
profiles close and that need no capability. The runner's filter then refuses further user namespaces to commands.
"""

from __future__ import annotations

import ctypes
import os

from sandbox.errors import SetupError
from sandbox.runner import hardening
from sandbox.runner.hardening import ALLOW, AND, ARCHITECTURE, ARGUMENTS, JUMP_IF_EQUAL, LOAD, NUMBER, REFUSE, RETURN

_COLUMNS = {0xC000003E: 0, 0x40000003: 1, 0xC00000B7: 2, 0xC00000F3: 2}
"""By audit architecture: x86-64, x86, arm64 and riscv64. A program of any other can make no call."""
_REFUSED = {
    "add_key": (248, 286, 217),
    "bpf": (321, 357, 280),
    "fanotify_init": (300, 338, 262),
    "io_uring_setup": (425, 425, 425),
    "kcmp": (312, 349, 272),
    "keyctl": (250, 288, 219),
    "migrate_pages": (256, 294, 238),
    "move_pages": (279, 317, 239),
    "open_by_handle_at": (304, 342, 265),
    "perf_event_open": (298, 336, 241),
    "quotactl": (179, 131, 60),
    "quotactl_fd": (443, 443, 443),
    "request_key": (249, 287, 218),
    "syslog": (103, 103, 116),
    "userfaultfd": (323, 374, 282),
}
_SOCKET = (41, 359, 198)
_AF_VSOCK = 40
"""It leads to the node's hypervisor, from any network namespace."""
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 22, 38, 2


def filter_system_calls() -> None:
    """Call it before any thread starts, since only later ones inherit it."""
    steps = [(LOAD, 0, 0, ARCHITECTURE)]
    for architecture, column in _COLUMNS.items():
        block = [(LOAD, 0, 0, NUMBER), (AND, 0, 0, hardening.WITHOUT_X32)]
        for numbers in _REFUSED.values():
            block += [(JUMP_IF_EQUAL, 0, 1, numbers[column]), (RETURN, 0, 0, REFUSE)]
        block += [(JUMP_IF_EQUAL, 0, 3, _SOCKET[column]), (LOAD, 0, 0, ARGUMENTS), (JUMP_IF_EQUAL, 0, 1, _AF_VSOCK)]
        block += [(RETURN, 0, 0, REFUSE), (RETURN, 0, 0, ALLOW)]
        steps += [(JUMP_IF_EQUAL, 0, len(block), architecture), *block]
    steps.append((RETURN, 0, 0, REFUSE))

    def prctl(option: int, value: int, pointer: bytes | None = None) -> int:
        if hardening.LIBC.prctl(option, ctypes.c_ulong(value), pointer, None, None):
            raise SetupError(f"This pod may not set a seccomp filter: {os.strerror(ctypes.get_errno())}.")
        return 0

    prctl(_PR_SET_NO_NEW_PRIVS, 1)
    hardening.with_filter(steps, lambda program: prctl(_PR_SET_SECCOMP, _MODE_FILTER, program))
