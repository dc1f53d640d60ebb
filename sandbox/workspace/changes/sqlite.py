"""A SQLite database is one unit with the side files that lie beside it.

Reading a database in WAL mode writes files. It makes a log and an index of the log, and the last connection to close
moves the log into the database and deletes both. In a view every connection takes itself for the last one. So whether
a command changed a database is judged by its pages, wherever they lie. SQLite itself is never run on the files.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress

from sandbox.fs.nofollow import ABSENT, NoFollowDir, join

WAL, SHM, JOURNAL = "-wal", "-shm", "-journal"
SIDE_FILES = (WAL, SHM, JOURNAL)

_DATABASE_MAGIC = b"SQLite format 3\0"
_LOG_MAGIC = (0x377F0682, 0x377F0683)
_LOG_HEADER = struct.Struct(">I4xI4x8s8x")
"""The magic number, the page size and the salt."""
_FRAME_HEADER = struct.Struct(">II8s8x")
"""The page's number, the number of pages if this frame ends a commit, and the salt."""


def database_of(path: str) -> str:
    """The database that a side file is named after. Any other path is returned as it is."""
    stem = path.rpartition("-")[0] if path.endswith(SIDE_FILES) else path
    return stem if stem.rpartition("/")[2] not in ("", ".", "..") else path


def companions(host: NoFollowDir, paths: Collection[str]) -> set[str]:
    """The other names of each unit that one of `paths` belongs to. It costs one listing for each folder."""
    databases = set(map(database_of, paths))
    named = {database_of(path) for path in paths if path.endswith(SIDE_FILES)}
    for folder in sorted({path.rpartition("/")[0] for path in paths}):
        with suppress(*ABSENT, PermissionError):
            named.update(database_of(join(folder, name)) for name in host.names(folder) if name.endswith(SIDE_FILES))
    return {database + suffix for database in named & databases for suffix in ("", *SIDE_FILES)}.difference(paths)


def same_pages(old: int, old_log: int | None, new: int, new_log: int | None, *, at_any_commit: bool) -> bool:
    """Whether two databases, each with its log, hold the same. The arguments are descriptors.

    With `at_any_commit`, the old one may have gone on: it is enough that it held the same earlier in its log.
    """
    header = os.pread(old, 18, 0)
    page_size = int.from_bytes(header[16:])
    page_size = 1 << 16 if page_size == 1 else page_size
    if not header.startswith(_DATABASE_MAGIC) or page_size < 512 or os.fstat(new).st_size % page_size:
        return False
    try:
        old_commits, new_commits = list(_commits(old_log, page_size)), list(_commits(new_log, page_size))
    except (ValueError, struct.error):
        return False
    logged = {number: place for _, frames in new_commits for number, place in frames.items()}
    length = new_commits[-1][0] if new_commits else os.fstat(new).st_size // page_size
    old_length = os.fstat(old).st_size // page_size
    if length > old_length + sum(len(frames) for _, frames in old_commits):
        return False

    def differs(number: int, fd: int, offset: int) -> bool:
        new_fd, new_offset = logged.get(number) or (new, (number - 1) * page_size)
        return number <= length and os.pread(fd, page_size, offset) != os.pread(new_fd, page_size, new_offset)

    different = {number for number in range(1, length + 1) if differs(number, old, (number - 1) * page_size)}
    same = [not different and old_length == length]
    for old_length, frames in old_commits:
        different.difference_update(frames)
        different.update(number for number, place in frames.items() if differs(number, *place))
        same.append(not different and old_length == length)
    return any(same) if at_any_commit else same[-1]


def _commits(log: int | None, page_size: int) -> Iterator[tuple[int, dict[int, tuple[int, int]]]]:
    """For each commit, the database's length in pages, and the descriptor and offset of each page that it wrote.

    Checksums are not verified. A torn frame then makes a database look changed, which errs on the safe side.
    """
    if log is None or not (end := os.fstat(log).st_size):
        return
    magic, logged_size, salt = _LOG_HEADER.unpack(os.pread(log, _LOG_HEADER.size, 0))
    if magic not in _LOG_MAGIC or logged_size != page_size:
        raise ValueError
    frames, step = {}, _FRAME_HEADER.size + page_size
    for offset in range(_LOG_HEADER.size, end - step + 1, step):
        number, length, frame_salt = _FRAME_HEADER.unpack(os.pread(log, _FRAME_HEADER.size, offset))
        if frame_salt != salt or not number:  # It is left over from before the log was last restarted.
            return
        frames[number] = log, offset + _FRAME_HEADER.size
        if length:
            yield length, frames
            frames = {}
