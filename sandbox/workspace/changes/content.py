"""Hashes, copies and flushes the content of files, and names the copies that a record keeps.

Holes in sparse files cost neither time nor room. A function that is given a descriptor closes it.
"""

from __future__ import annotations

import errno
import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress

from sandbox.fs import system

MAX_SINGLE_FLUSHES = 64
"""For more files than this, flushing their whole file system is quicker."""

_BLOCK = 1 << 16
_SMALLEST = 4096
_ZEROS = bytes(_BLOCK)


def digest(source: int) -> str:
    try:
        size = os.fstat(source).st_size
        return _digest(size, _blocks(source, size))
    finally:
        os.close(source)


def digest_bytes(data: bytes) -> str:
    blocks = ((offset, data[offset : offset + _BLOCK]) for offset in range(0, len(data), _BLOCK))
    return _digest(len(data), (block for block in blocks if not _ZEROS.startswith(block[1])))


def copy(source: int, target: str) -> tuple[int, str]:
    """Copy to a new, private file. Returns the size and the digest of what was written."""
    try:
        size = os.fstat(source).st_size
        fd = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            written = _digest(size, _writing(fd, _blocks(source, size)))
            if os.lseek(fd, 0, os.SEEK_END) < size:  # It ends in a hole.
                os.ftruncate(fd, size)
        finally:
            os.close(fd)
        return size, written
    finally:
        os.close(source)


def link_copy(copy: str, target: str, owner: tuple[int, int]) -> bool:
    """Give a copy a second name, which costs no room, if that is as good as a new file there.

    A new file would inherit its folder's access lists and security label.
    """
    with suppress(OSError):
        status = os.lstat(copy)
        plain = not (system.attribute_names(copy) or system.attribute_names(target.rpartition("/")[0]))
        if plain and status.st_nlink == 1 and (status.st_uid, status.st_gid) == owner:
            os.link(copy, target, follow_symlinks=False)
            return True
    return False


def flush(paths: Collection[str], opener: Callable[[str], int] | None = None) -> None:
    """Return once some files and folders of one file system are on disk. Those that we may not read are passed over."""
    whole = len(paths) > MAX_SINGLE_FLUSHES
    for step in (system.sync_file_system,) if whole else (system.start_writeback, _flush_file):
        for path in paths:
            with suppress(PermissionError):
                fd = (opener or open_saved)(path)
                try:
                    step(fd)
                finally:
                    os.close(fd)
                if whole:
                    return


def _flush_file(fd: int) -> None:
    try:
        system.sync_file(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems cannot flush a folder.
            raise


def read_up_to(source: int, limit: int) -> bytes:
    with open(source, "rb") as file:
        return file.read(min(limit, os.fstat(source).st_size))


def room_for(size: int, used: int) -> int:
    """What the copy of a file counts for, from its length and its bytes on disk."""
    return max(min(size, used), _SMALLEST)


def saved(folder: str, path: str) -> str:
    """Where the copy of a workspace path lies. All lie in one folder, named by a hash of the path."""
    return f"{folder}/{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}"


def open_saved(copy: str) -> int:
    """Open a copy. It may have been moved from the workspace, where a job could swap in a link or a FIFO."""
    return os.open(copy, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def _blocks(fd: int, size: int) -> Iterator[tuple[int, bytes]]:
    """The aligned blocks that hold anything but zeros."""
    offset = 0
    while offset < size:
        block = os.pread(fd, min(_BLOCK, size - offset), offset)
        if not _ZEROS.startswith(block):
            yield offset, block
            offset += _BLOCK
            continue
        try:
            offset = os.lseek(fd, offset + _BLOCK, os.SEEK_DATA) // _BLOCK * _BLOCK
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return


def _writing(fd: int, blocks: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
    for offset, block in blocks:
        done = 0
        while done < len(block):
            done += os.pwrite(fd, block[done:], offset + done)
        yield offset, block


def _digest(size: int, blocks: Iterable[tuple[int, bytes]]) -> str:
    state = hashlib.sha256(size.to_bytes(8))
    for offset, block in blocks:
        state.update(offset.to_bytes(8))
        state.update(block)
    return state.hexdigest()
