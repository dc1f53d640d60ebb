"""A program that makes a user namespace inside its own, with only the first ids, and in which no other can be made.

    python nest_namespace.py NUMBER_OF_IDS

It prints the id of a process in that namespace, which lives until stdin closes.
"""

import ctypes
import os
import sys

assert sys.platform == "linux"

_CLONE_NEWUSER = 0x10000000


def write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


def main(size: int) -> None:
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        if os.read(reader, 1):
            for name in ("uid_map", "gid_map"):
                write(f"/proc/{child}/{name}", f"0 0 {size}")
            print(child)
        sys.stdout.close()
        os.close(1)
        os.wait()
        return
    os.close(1)
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWUSER):
        sys.exit(os.strerror(ctypes.get_errno()))
    write("/proc/sys/user/max_user_namespaces", "0")
    os.write(writer, b".")
    os.read(0, 1)


if __name__ == "__main__":
    main(int(sys.argv[1]))
