"""Reads a stack of layers as an overlay would show it, and compares two stacks.

A **stack** is a list of folders, topmost first. A name in a higher one hides the same name below, except that folders
join. A 0/0 device marks a deletion, and an opaque folder joins nothing below it. No command may be writing in a stack
that is read here, so a path that was seen to be a folder stays one.

Each rewind waits for a comparison, so this imports little.
"""

from __future__ import annotations

import filecmp
import json
import os
import stat
import sys
from base64 import b64encode
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

OPAQUE = "user.overlay.opaque"
_MAX_FILE, _MAX_READ = 4 << 20, 64 << 20
"""Bytes of content that a comparison gives: of one file, and in all."""


class Shown(NamedTuple):
    """What a stack shows under one name."""

    path: str
    status: os.stat_result
    stack: tuple[str, ...] = ()
    """For a folder, those that join in it."""
    opaque: bool = False
    """Whether a folder would hide one in a further layer."""

    @property
    def is_deletion(self) -> bool:
        return stat.S_ISCHR(self.status.st_mode) and self.status.st_rdev == 0


class Listing:
    """The names in one folder of a stack."""

    def __init__(self, stack: Sequence[str]) -> None:
        self.names = {folder: set(os.listdir(folder)) for folder in stack}

    def find(self, name: str) -> Shown | None:
        """It gives the mark of a deletion too."""
        found = None
        for path in (f"{folder}/{name}" for folder, names in self.names.items() if name in names):
            status = os.lstat(path)
            if not stat.S_ISDIR(status.st_mode):
                return found._replace(opaque=True) if found else Shown(path, status)
            found = found._replace(stack=(*found.stack, path)) if found else Shown(path, status, (path,))
            if sys.platform == "linux" and OPAQUE in os.listxattr(path) and os.getxattr(path, OPAQUE) == b"y":
                return found._replace(opaque=True)
        return found

    def find_existing(self, name: str) -> Shown | None:
        found = self.find(name)
        return None if found and found.is_deletion else found


def compare(most: str, with_content: str, old: str, new: str) -> None:
    """Print a line of JSON for each path that differs between two stacks, which are JSON lists: path, old, new, cut.

    Only the layers that they do not share are walked. Once `most` lines are printed, a folder that only one stack has
    is printed without what is in it, and is marked as `cut`.
    """
    room, to_read = int(most), _MAX_READ if with_content else 0
    pending: deque[tuple[str, Shown | None, Shown | None]] = deque(
        [("", top_of(json.loads(old)), top_of(json.loads(new)))]
    )
    while pending:
        path, before, after = pending.popleft()
        cut = False
        if (before.stack if before else ()) != (after.stack if after else ()):
            was, now = (Listing(side.stack if side else ()) for side in (before, after))
            names = _names_that_may_differ(was, now)
            if not (cut := not (was.names and now.names) and len(names) > max(room, 0)):
                room -= len(names)
                pending += ((f"{path}/{name}", was.find_existing(name), now.find_existing(name)) for name in names)
        if _differ(before, after):
            size = sum(side.status.st_size for side in (before, after) if side and stat.S_ISREG(side.status.st_mode))
            to_read -= size if (read := size <= to_read and size <= 2 * _MAX_FILE) else 0
            print(json.dumps([path or "/", _describe(before, read), _describe(after, read), cut]))


def top_of(stack: Sequence[str]) -> Shown:
    return Shown(stack[0], os.lstat(stack[0]), tuple(stack))


def _names_that_may_differ(old: Listing, new: Listing) -> set[str]:
    both = old.names | new.names
    return set().union(*(both[folder] for folder in old.names.keys() ^ new.names.keys()))


def _differ(old: Shown | None, new: Shown | None) -> bool:
    """Times do not count."""
    if old is None or new is None:
        return old is not new
    was, now = old.status, new.status
    if (was.st_mode, was.st_uid, was.st_gid) != (now.st_mode, now.st_uid, now.st_gid):
        return True
    if stat.S_ISLNK(now.st_mode):
        return os.readlink(old.path) != os.readlink(new.path)
    is_another_file = stat.S_ISREG(now.st_mode) and not os.path.samestat(was, now)
    return is_another_file and not filecmp.cmp(old.path, new.path, shallow=False)


def _describe(shown: Shown | None, read: bool) -> tuple[int, int, int, int, str | None] | None:
    """The mode, user, group and size, and in base64 a file's content or a link's text."""
    if shown is None:
        return None
    status, content = shown.status, None
    if stat.S_ISLNK(status.st_mode):
        content = os.fsencode(os.readlink(shown.path))
    elif read and stat.S_ISREG(status.st_mode):
        with open(shown.path, "rb") as file:
            content = file.read()
    encoded = None if content is None else b64encode(content).decode()
    return status.st_mode, status.st_uid, status.st_gid, status.st_size, encoded
