"""Opens files and folders without following a link, and names a file's version."""

from __future__ import annotations

import codecs
import errno
import io
import os
import stat
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator


HUGE = 8 << 20
"""A larger file is never read whole just to count its lines or to name its version."""
CHUNK = 1 << 18
SNIFF = 1 << 16
FOLDER = os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC
_SPECIAL = {stat.S_IFIFO: "a FIFO", stat.S_IFSOCK: "a socket", stat.S_IFCHR: "a device", stat.S_IFBLK: "a device"}


class Descriptor:
    def __init__(self, number: int) -> None:
        self._number = number

    def __enter__(self) -> int:
        return self._number

    def __exit__(self, *_: object) -> None:
        os.close(self._number)


def descend(folder: str, made: list[str] | None = None) -> int:
    """An O_PATH descriptor of a folder. Given a list, it makes the folders that are missing and notes them there."""
    at, path = os.open("/", os.O_PATH | FOLDER), ""
    for name in filter(None, folder.split("/")):
        path += "/" + name
        with Descriptor(at) as parent:
            try:
                at = os.open(name, os.O_PATH | FOLDER, dir_fd=parent)
            except NotADirectoryError:
                _refuse_link(os.stat(name, dir_fd=parent, follow_symlinks=False))
                raise
            except FileNotFoundError:
                if made is None:
                    raise
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=parent)
                    made.append(path)
                at = os.open(name, os.O_PATH | FOLDER, dir_fd=parent)
    return at


def open_folder(path: str, made: list[str] | None = None) -> Descriptor:
    with Descriptor(descend(path, made)) as handle:
        return Descriptor(os.open(".", os.O_RDONLY | FOLDER, dir_fd=handle))


def open_file(path: str) -> io.BufferedReader:
    folder, name = os.path.split(path)
    with Descriptor(descend(folder)) as parent:
        return open_in(parent, name or ".")


def open_in(parent: int, name: str) -> io.BufferedReader:
    """A regular file. Nothing else is opened, since merely opening a FIFO wakes whoever waits at its other end."""
    _refuse_irregular(os.stat(name, dir_fd=parent, follow_symlinks=False))
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=parent)
    try:
        _refuse_irregular(os.fstat(descriptor))
    except OSError:
        os.close(descriptor)
        raise
    return io.BufferedReader(io.FileIO(descriptor))


def _refuse_link(facts: os.stat_result) -> None:
    if stat.S_ISLNK(facts.st_mode):
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))


def _refuse_irregular(facts: os.stat_result) -> None:
    _refuse_link(facts)
    if stat.S_ISDIR(facts.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(facts.st_mode):
        raise OSError(errno.EINVAL, f"it is {_SPECIAL[stat.S_IFMT(facts.st_mode)]}, not a regular file")


def chunks_of(file: io.BufferedIOBase, codec: str | None = None) -> Iterator[bytes]:
    """None of them is empty."""
    chunks = iter(lambda: file.read(CHUNK), b"")
    return (text.encode() for text in codecs.iterdecode(chunks, codec, "replace")) if codec else chunks


def version(facts: os.stat_result, whole: bytes | None) -> str:
    return stamp(facts) if whole is None or facts.st_size > HUGE else sha256((whole,))


def stamp(facts: os.stat_result) -> str:
    return f"{facts.st_ino}:{facts.st_size}:{facts.st_mtime_ns}"


def sha256(chunks: Iterable[bytes]) -> str:
    import hashlib

    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()
