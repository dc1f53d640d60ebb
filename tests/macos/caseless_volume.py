"""A FUSE file system that ignores case and Unicode form, and keeps both, as APFS does: caseless_volume.py STORE POINT.

Each spelling of a folder is an entry of its own to the kernel, which is the worst that a share could do to a mount.
"""

import os
import sys
import unicodedata

import mfusepy

STORE, POINT = sys.argv[1:]


def key(name):
    return unicodedata.normalize("NFD", name).casefold()


def stored(path):
    if os.path.lexists(STORE + path):
        return STORE + path
    place = STORE
    for name in filter(None, path.split("/")):
        if not os.path.lexists(f"{place}/{name}"):
            name = next((known for known in os.listdir(place) if key(known) == key(name)), name)
        place += "/" + name
    return place


def on_path(function):
    return lambda self, path, *rest: function(stored(path), *rest) or 0


class Volume(mfusepy.Operations):
    use_ns = True
    chmod, chown, mkdir, mknod = map(on_path, (os.chmod, os.lchown, os.mkdir, os.mknod))
    readlink, rmdir, unlink, open = map(on_path, (os.readlink, os.rmdir, os.unlink, os.open))

    def getattr(self, path, fh=None):
        found = os.fstat(fh) if fh else os.lstat(stored(path))
        facts = {f"st_{n}": getattr(found, f"st_{n}") for n in ("mode", "ino", "nlink", "uid", "gid", "size", "blocks")}
        return facts | {f"st_{n}time": getattr(found, f"st_{n}time_ns") for n in "amc"}

    def readdir(self, path, fh):
        return [(name, self.getattr(f"{path}/{name}"), 0) for name in os.listdir(stored(path))]

    def statfs(self, path):
        found = os.statvfs(STORE)
        return {name: getattr(found, name) for name in dir(found) if name.startswith("f_") and name != "f_fsid"}

    def create(self, path, mode, flags=0):
        return os.open(stored(path), os.O_RDWR | os.O_CREAT, mode)

    def read(self, path, size, offset, fh):
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        return os.pwrite(fh, data, offset)

    def release(self, path, fh):
        return os.close(fh) or 0

    def truncate(self, path, length, fh=None):
        return os.truncate(fh or stored(path), length) or 0

    def utimens(self, path, times=None):
        now = not times or max(time % 10**9 for time in times) >= 10**9 or min(times) < 2 * 10**9
        return os.utime(stored(path), follow_symlinks=False, **({} if now else {"ns": times})) or 0

    def rename(self, old, new):
        return os.rename(stored(old), stored(new)) or 0

    def symlink(self, target, source):
        return os.symlink(source, stored(target)) or 0

    def link(self, target, source):
        return os.link(stored(source), stored(target), follow_symlinks=False) or 0


os.umask(0)
options = {
    "default_permissions": True,
    "hard_remove": True,
    "entry_timeout": 0,
    "attr_timeout": 0,
    "negative_timeout": 0,
}
mfusepy.FUSE(Volume(), POINT, foreground=True, use_ino=True, allow_other=True, nothreads=True, **options)
