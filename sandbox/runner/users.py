"""The users of a private root: finding one as `docker exec --user` does, and acting as one in a single thread."""

from __future__ import annotations

import errno
import os
import stat
import struct

from sandbox.runner.hardening import die_with_parent, system_call

MAX_TABLE = 4 << 20
_UNCHANGED = -1


class NoSuchUser(Exception):
    """Its text is for the model."""


class User:
    """In a `with` block the calling thread is this user, with no capabilities, and so is any program that it starts.

    The thread's saved id stays root's. That lets it come back, keeps the user from tracing it, and is lost in `exec`.
    """

    def __init__(self, uid: int, gid: int, groups: list[int], home: str) -> None:
        self.uid, self.gid, self.home = uid, gid, home
        self._groups = groups

    def __enter__(self) -> None:
        try:
            system_call("setgroups", len(self._groups), struct.pack(f"{len(self._groups)}I", *self._groups))
            system_call("setresgid", self.gid, self.gid, _UNCHANGED)
            system_call("setresuid", self.uid, self.uid, _UNCHANGED)
        except OSError:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        system_call("setresuid", 0, 0, _UNCHANGED)
        system_call("setresgid", 0, 0, _UNCHANGED)
        system_call("setgroups", 0, 0)
        die_with_parent()


class Users:
    """Reads the root's tables anew for each name, since commands add to them."""

    def __init__(self, default: str) -> None:
        """`default` is the image's user. With one id that is root, whatever the image says."""
        with open("/proc/self/uid_map", "rb") as file:
            self.ids = sum(int(line.split()[2]) for line in file)
        self._default_name = default if self.ids > 1 else ""
        self._default: User | None = None

    def find(self, text: str) -> User:
        """`text` is a name or an id, with or without `:GROUP`. Empty is the image's user. Raises `NoSuchUser`."""
        if text:
            return self._find(text)
        self._default = self._default or self._find(self._default_name or "0")
        return self._default

    def _find(self, text: str) -> User:
        name, _, group = text.partition(":")
        row = _row(_table("/etc/passwd", 6), name)
        if row is None and not (_is_id(name) or name == "root"):
            raise NoSuchUser(f"The root has no user {name!r} in its /etc/passwd. Add the user, or name another.")
        uid = int(row[2]) if row else 0 if name == "root" else int(name)
        gid = int(row[3]) if row and _is_id(row[3]) else 0
        groups = _table("/etc/group", 4)
        if group:
            found = _row(groups, group)
            if found is None and not _is_id(group):
                raise NoSuchUser(f"The root has no group {group!r} in its /etc/group. Add the group, or name another.")
            gid = int(found[2] if found else group)
        further = [int(each[2]) for each in groups if row and not group and row[0] in each[3].split(",")]
        if max(uid, gid) >= self.ids:
            have = "only one id, which is root's" if self.ids == 1 else f"only the ids below {self.ids}"
            raise NoSuchUser(f"Nothing can run as {text}: on this machine a root has {have}.")
        home = row[5] if row else "/" if uid else "/root"
        return User(uid, gid, [each for each in dict.fromkeys((gid, *further)) if each < self.ids], home)


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 11


def _row(table: list[list[str]], name: str) -> list[str] | None:
    return next((row for row in table if (int(row[2]) == int(name) if _is_id(name) else row[0] == name)), None)


def _table(path: str, columns: int) -> list[list[str]]:
    """The rows that have an id. A command may have made the file anything at all."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise OSError(errno.EINVAL, path)
            lines = os.fsdecode(file.read(MAX_TABLE) or b"").replace("\0", "").split("\n")
    except OSError:
        return []
    rows = (line.split(":") for line in lines)
    return [row for row in rows if len(row) >= columns and _is_id(row[2])]
