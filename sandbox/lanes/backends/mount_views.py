"""A program that mounts a lane's views, and then becomes bubblewrap, which can mount none itself before 0.11.

    python mount_views.py USER_NAMESPACE_FD [UPPER WORK LOWER... ,]... -- PROGRAM ARGUMENT...

It needs a process of its own, since one with threads cannot enter a user namespace. Each overlay is mounted over its
own upper folder, in a mount namespace that only this lane has, so bubblewrap binds the view by binding that folder.
"""

import ctypes
import os
import sys

assert sys.platform == "linux"

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_OPTIONS = "lowerdir={},upperdir={},workdir={},userxattr,index=off,metacopy=off"


def main(namespace: int, folders: list[str], command: list[str]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)

    def check(result: int, action: str) -> None:
        if result:
            sys.exit(f"Cannot {action}: {os.strerror(ctypes.get_errno())}")

    check(libc.setns(namespace, _CLONE_NEWUSER), "enter a user namespace")
    check(libc.unshare(_CLONE_NEWNS), "make a mount namespace")
    os.close(namespace)
    while folders:
        end = folders.index(",")
        layers, folders = folders[:end], folders[end + 1 :]
        # By descriptor, a name needs no escaping, and no length can overflow the one page that options may take.
        upper, work, *lowers = (f"/proc/self/fd/{os.open(layer, os.O_PATH)}" for layer in layers)
        options = _OPTIONS.format(":".join(lowers), upper, work).encode()
        mounted = libc.mount(b"overlay", os.fsencode(layers[0]), b"overlay", ctypes.c_ulong(0), options)
        check(mounted, f"mount an overlay of {layers[2]}")
    os.execve(command[0], command, {})


if __name__ == "__main__":
    split = sys.argv.index("--")
    try:
        main(int(sys.argv[1]), sys.argv[2:split], sys.argv[split + 1 :])
    except OSError as error:
        sys.exit(f"Cannot use {error.filename}: {error.strerror}")
