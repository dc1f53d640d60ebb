"""A program that enters a user namespace as its root, with every capability there, and then becomes another.

    python enter_namespace.py USER_NAMESPACE_FD PROGRAM ARGUMENT...

It needs a process of its own, since one with threads cannot enter a user namespace. A PROGRAM whose name ends in `.py`
runs in this interpreter, which saves starting a second one.
"""

import ctypes
import os
import sys

_CLONE_NEWUSER, _PR_SET_DUMPABLE = 0x10000000, 4


def enter(namespace: int) -> None:
    if sys.platform != "linux":
        sys.exit("Only Linux has user namespaces.")
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.setns(namespace, _CLONE_NEWUSER):
        sys.exit(f"Cannot enter a user namespace: {os.strerror(ctypes.get_errno())}")
    os.close(namespace)
    with open("/proc/self/setgroups") as setting:
        if setting.read().strip() == "allow":
            os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    libc.prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)  # A change of user takes its own files in /proc away from a process.


if __name__ == "__main__":
    enter(int(sys.argv[1]))
    del sys.argv[:2]
    try:
        if not sys.argv[0].endswith(".py"):
            os.execv(sys.argv[0], sys.argv)
        with open(sys.argv[0], "rb") as script:
            code = compile(script.read(), sys.argv[0], "exec")
    except OSError as error:
        sys.exit(f"Cannot run {sys.argv[0]}: {error.strerror}")
    exec(code, {"__name__": "__main__", "__file__": sys.argv[0]})
