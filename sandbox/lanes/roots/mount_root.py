"""A program that mounts a private root in a new mount namespace. It runs as root of the image's user namespace.

    mount_root.py TARGET WORKDIR MORE_OPTIONS UPPER WORK LOWER...

It makes WORKDIR if one is given, prints a line, and waits for the host to open the namespace and end it.
It imports little, because every fork and rewind waits for it.
"""

import ctypes
import os
import sys

assert sys.platform == "linux"

_CLONE_NEWNS, _MS_NODEV = 0x20000, 4
_OPTIONS = "lowerdir={},upperdir={},workdir={},userxattr,index=off,metacopy=off{}"


def main(target: str, workdir: str, more_options: str, upper: str, work: str, *lowers: str) -> None:
    libc = ctypes.CDLL(None, use_errno=True)

    def check(result: int, action: str) -> None:
        if result:
            sys.exit(f"{action}: {os.strerror(ctypes.get_errno())}")

    check(libc.unshare(_CLONE_NEWNS), "no mount namespace can be made")
    os.umask(0o022)
    os.mkdir(work)
    if not os.path.isdir(upper):  # The overlay's own folder has the owner and the mode of its upper layer.
        below = os.stat(lowers[0])
        os.mkdir(upper)
        os.chown(upper, below.st_uid, below.st_gid)
        os.chmod(upper, below.st_mode)
    # By descriptor, a name needs no escaping, and no length can overflow the one page that options may take.
    upper, work, *layers = (f"/proc/self/fd/{os.open(layer, os.O_PATH)}" for layer in (upper, work, *lowers))
    options = _OPTIONS.format(":".join(layers), upper, work, more_options).encode()
    mounted = libc.mount(b"overlay", os.fsencode(target), b"overlay", ctypes.c_ulong(_MS_NODEV), options)
    check(mounted, "an overlay needs Linux 5.11, and a state folder on a file system such as ext4, XFS or Btrfs")
    if workdir:
        os.chroot(target)  # The image's links then lead only to its own files.
        os.makedirs(workdir, exist_ok=True)
    os.write(1, b"\n")
    os.read(0, 1)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}")
