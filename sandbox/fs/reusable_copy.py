"""A copy of a tree that can be brought up to date later, by copying only what has changed on either side.

Any change to a file moves its ctime, which no program can set. So a file is still a true copy as long as both it and
its original have the inode and the ctime that they had. That fails for an original that was changed within a tick of
the clock before it was copied, or that a program has mapped for writing. Those are copied each time.
"""

from __future__ import annotations

import math
import os
import stat
import time
from collections.abc import Collection
from contextlib import suppress

from sandbox.fs import nofollow, system
from sandbox.fs.nofollow import ABSENT, NoFollowDir, join
from sandbox.fs.tree_copy import USERS_ATTRIBUTES, copy_tree

_COARSEST_CLOCK = 2 * 10**9
_WRITTEN_BACK_WITHIN = 60 * 10**9
"""Nanoseconds after which the next write through a mapping moves the ctime again."""


class ReusableCopy:
    """What is known of one copy. Its folder may be moved between uses."""

    def __init__(self) -> None:
        self._pairs: set[int] = set()

    def __len__(self) -> int:
        """The files that an update would not have to copy, if nothing has changed."""
        return len(self._pairs)

    def update(self, source: str, target: str, skip: Collection[str], room: float = math.inf) -> None:
        """Make `target`, in which nothing else is writing, what `copy_tree` would make of an empty folder."""
        began, known, self._pairs = time.time_ns(), self._pairs, set()

        def copied(reader: int, original: os.stat_result, copy: os.stat_result) -> None:
            age = began - original.st_ctime_ns
            if age > _WRITTEN_BACK_WITHIN or (age > _COARSEST_CLOCK and system.is_written_or_locked(reader) is False):
                self._pairs.add(_pair(original, copy))

        kept = self._remove_outdated(source, target, skip, known)
        copy_tree(source, target, {*skip, *kept}, copied=copied, room=room)

    def _remove_outdated(self, source: str, target: str, skip: Collection[str], known: set[int]) -> list[str]:
        """Leave only true copies, and the folders that the source has too. Returns the paths of those copies."""
        kept, pending = [], [""]
        with NoFollowDir(source) as originals, NoFollowDir(target, lambda *_: None) as copies:
            while pending:
                there, here = copies.folder(folder := pending.pop()), None
                with suppress(*ABSENT):
                    here = originals.folder(folder)
                _remove_attributes(copies.inside(folder))
                for name in copies.names(folder):
                    path, copy = join(folder, name), os.lstat(name, dir_fd=there)
                    try:
                        original = None if here is None or path in skip else os.lstat(name, dir_fd=here)
                    except ABSENT:
                        original = None
                    if original and stat.S_ISDIR(original.st_mode) and stat.S_ISDIR(copy.st_mode):
                        pending.append(path)
                    elif original and (pair := _pair(original, copy)) in known:
                        self._pairs.add(pair)
                        kept.append(path)
                    else:
                        nofollow.remove(copies.at(path))
        return kept


def _pair(original: os.stat_result, copy: os.stat_result) -> int:
    """The hash of bytes is keyed, so no command can aim at a collision."""
    theirs = original.st_dev, original.st_ino, original.st_ctime_ns
    return hash(b"%d %d %d %d %d %d %d" % (*theirs, copy.st_ino, copy.st_ctime_ns, copy.st_mtime_ns, copy.st_size))


def _remove_attributes(folder: str) -> None:
    for name in system.all_attributes(folder):
        if name.startswith(USERS_ATTRIBUTES):
            system.set_attribute(folder, name, None)
