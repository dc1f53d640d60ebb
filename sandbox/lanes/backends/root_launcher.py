"""Starts the runner of a private root's lane, as the first process of a new PID namespace. Standard library only.

    python root_launcher.py --args FD -- PYTHON ARGUMENT...

FD gives the descriptors of the root's user and mount namespaces, once the host has put this process in its cgroup.

The runner is the host's Python, started anew from a read-only mount. A command can get that program run as itself, by
a script that starts with `#!/proc/self/exe`. It then holds the file, and could change it through a writable mount.
"""

import ctypes
import os
import sys

_NEW_MOUNTS, _NEW_USERS, _NEW_PIDS = 0x20000, 0x10000000, 0x20000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 0x20, 0x1000, 0x4000, 0x40000
_LOCKED_FLAGS = os.ST_NOSUID | 4 | 8  # with nodev and noexec
_SET_PARENT_DEATH_SIGNAL, _AMBIENT, _RAISE, _SIGKILL = 1, 47, 2, 9
_CAPABILITIES_VERSION = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: object) -> None:
    if getattr(_libc, name)(*arguments):
        sys.exit(f"{name}: {os.strerror(ctypes.get_errno())}")


def _keep_capabilities() -> None:
    """The host's user need not be the namespace's root, and would then lose them in `exec`."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)()
    _call("capget", header, sets)
    sets[2], sets[5] = sets[1], sets[4]
    _call("capset", header, sets)
    for number in range((sets[4] << 32 | sets[1]).bit_length()):
        _call("prctl", _AMBIENT, *map(ctypes.c_ulong, (_RAISE, number, 0, 0)))


def main(source: int, command: list[str]) -> int:
    with open(source, "rb") as file:
        namespaces = [int(word) for word in file.read().split(b"\0")[:-1]]
    for descriptor, kind in zip(namespaces, (_NEW_USERS, _NEW_MOUNTS), strict=True):
        _call("setns", descriptor, kind)
        os.close(descriptor)
    _call("prctl", _SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(_SIGKILL))
    _call("unshare", _NEW_MOUNTS | _NEW_PIDS)
    _call("mount", None, b"/", None, ctypes.c_ulong(_RECURSIVE | _PRIVATE), None)
    python = os.fsencode(os.path.realpath(command[0]))
    _call("mount", python, python, None, ctypes.c_ulong(_BIND), None)
    flags = os.statvfs(python).f_flag & _LOCKED_FLAGS | _REMOUNT | _BIND | _READ_ONLY
    _call("mount", None, python, None, ctypes.c_ulong(flags), None)
    if (runner := os.fork()) == 0:
        _keep_capabilities()
        os.execve(python, [os.fsdecode(python), *command[1:]], {})
    os.closerange(0, 2)
    return os.waitstatus_to_exitcode(os.waitpid(runner, 0)[1])


if __name__ == "__main__":
    os._exit(main(int(sys.argv[2]), sys.argv[4:]) & 0xFF)
