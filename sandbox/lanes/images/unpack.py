"""A program that unpacks a tar of an image's files from stdin, as root of a user namespace.

    python unpack.py NEW_FOLDER NUMBER_OF_IDS MOST_BYTES

The tar is untrusted. Each entry is made anew, in a folder that this program made, so no link is ever followed. Devices
and extended attributes are left out: a lane has its own /dev, and an overlay would take some of both for its marks.
"""

import ctypes
import os
import shutil
import sys
import tarfile
from contextlib import suppress

MOST_ENTRIES = 5_000_000
_BLOCK = 4096
_END = bytes(tarfile.BLOCKSIZE)
_MOUNT_POINTS = ("./proc", "./dev", "./sys", "./sandbox")
_KEPT_BY_SUDO = "http_proxy https_proxy no_proxy HTTP_PROXY HTTPS_PROXY NO_PROXY APT_CONFIG"
_ADDED_FILES = {
    "etc/hosts": ("127.0.0.1 localhost sandbox\n::1 localhost\n", 0o644),
    "etc/hostname": ("sandbox\n", 0o644),
    "etc/sudoers.d/sandbox": (f'Defaults env_keep += "{_KEPT_BY_SUDO}"\n', 0o440),
}


class UnusableImage(Exception):
    pass


class _CheckedHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of the archive, and would lose the rest in silence."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> "_CheckedHeader":
        try:
            entry = super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError:
            if buf == _END:
                raise
            raise UnusableImage("its archive is damaged or cut short") from None
        if entry.size > 1 << 20 and not entry.isreg():  # tarfile reads long names and extended headers into memory.
            raise UnusableImage("its archive has a header of over a megabyte")
        return entry


class Unpacker:
    """Works in the current folder."""

    def __init__(self, ids: int, most_bytes: int) -> None:
        self._ids, self._bytes_left = ids, most_bytes
        self._folders: dict[str, tarfile.TarInfo | None] = {".": None}

    def unpack(self, archive: tarfile.TarFile) -> None:
        for number, entry in enumerate(iter(archive.next, None)):
            archive.members.clear()  # type: ignore[attr-defined]
            self._bytes_left -= _BLOCK + max(entry.size, 0)
            if number >= MOST_ENTRIES:
                raise UnusableImage(f"it has more than {MOST_ENTRIES:,} files")
            if self._bytes_left < 0:
                raise UnusableImage("it would fill the disk")
            try:
                self._add(archive, entry)
            except (OSError, ValueError, OverflowError) as error:
                raise UnusableImage(f"{entry.name[:200]!r}: {getattr(error, 'strerror', error)}") from None
        self._add_what_a_container_has()
        for path, folder in reversed(self._folders.items()):  # Only now, since filling a folder changes its time.
            if folder:
                self._describe(path, folder)

    def _add(self, archive: tarfile.TarFile, entry: tarfile.TarInfo) -> None:
        path = self._place(entry.name)
        if entry.isdir():
            if path not in self._folders:
                os.mkdir(path)
            self._folders[path] = entry
            return
        if entry.islnk():
            os.link(self._place(entry.linkname), path, follow_symlinks=False)
            return
        if entry.issym():
            os.symlink(entry.linkname, path)
        elif entry.isfifo():
            os.mkfifo(path)
        elif entry.isreg() and (content := archive.extractfile(entry)):
            with open(path, "xb") as file:
                shutil.copyfileobj(content, file)
        else:
            return
        self._describe(path, entry)

    def _add_what_a_container_has(self) -> None:
        """No mount point may be a link, which would lead the mount elsewhere."""
        for path in _MOUNT_POINTS:
            if path not in self._folders:
                with suppress(FileNotFoundError):
                    os.unlink(path)
                os.mkdir(path)
        if not os.path.lexists("./tmp"):
            os.mkdir("./tmp")
            os.chmod("./tmp", 0o1777)
        for name, (text, mode) in _ADDED_FILES.items():
            with suppress(FileExistsError, IsADirectoryError):  # The image has something else there, or on the way.
                path = self._place(name)
                with suppress(FileNotFoundError):
                    os.unlink(path)
                with open(path, "x") as file:
                    file.write(text)
                os.chmod(path, mode)

    def _place(self, name: str) -> str:
        """The path for a name in the archive. All above it are then folders of our own making."""
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if ".." in parts:
            raise ValueError("it leads out of the image")
        path = "."
        for part in parts:
            if path not in self._folders:
                os.mkdir(path)
                self._folders[path] = None
            path = f"{path}/{part}"
        return path

    def _describe(self, path: str, entry: tarfile.TarInfo) -> None:
        """An owner for whom the namespace has no id becomes root."""
        uid, gid = (number if 0 <= number < self._ids else 0 for number in (entry.uid, entry.gid))
        if uid or gid:
            os.lchown(path, uid, gid)
        if not entry.issym():
            os.chmod(path, entry.mode & 0o7777)
        os.utime(path, (entry.mtime, entry.mtime), follow_symlinks=False)


def main(folder: str, ids: int, most_bytes: int) -> None:
    os.umask(0o022)
    os.mkdir(folder)
    os.chdir(folder)
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|", tarinfo=_CheckedHeader, bufsize=1 << 15) as archive:
        Unpacker(ids, most_bytes).unpack(archive)
    while sys.stdin.buffer.read(1 << 16):  # The writer may still have padding to send.
        pass
    if ctypes.CDLL(None, use_errno=True).syncfs(os.open(".", os.O_RDONLY)):
        raise UnusableImage(os.strerror(ctypes.get_errno()))


if __name__ == "__main__":
    try:
        main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    except (UnusableImage, tarfile.TarError, OSError) as error:
        sys.exit(str(error))
