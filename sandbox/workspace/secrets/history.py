"""Finds the files with hidden names that git still holds, in stashes, old commits and other branches."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandbox.fs.paths import read_regular, status
from sandbox.workspace.git import Checkout, Git

MAX_COMMITS = 10_000
"""Of the commits that have not been searched before, only so many of the newest are."""
MAX_BLOBS = 2_000

_BATCH = 500
_STAMPED = ("", "/HEAD", "/FETCH_HEAD", "/logs/HEAD", "/logs/refs/stash", "/refs/heads", "/refs/tags", "/objects/pack")
_CHANGE = re.compile(rb":[^\0]* (\w+) [A-Z]+\0([^\0]*)\0")
_HEADER = re.compile(rb"(\w+) blob (\d+)\n")


class Blob(NamedTuple):
    path: str
    content: bytes
    tracked: bool
    """Whether the index holds the same content now, under any name."""


class History:
    """One repository's. `notes` is the file that says what has been searched, by ids and names alone."""

    def __init__(self, git: Git, checkout: Checkout, notes: Path) -> None:
        self._git, self._checkout, self._notes = git, checkout, notes
        self._stamped = [folder + name for folder in {checkout.git_dir, checkout.common_dir} for name in _STAMPED]
        self._stamps: object = None
        self._returned: set[str] = set()

    def new_blobs(self, rules: str, is_guarded: Callable[[str], bool], each: int, total: int) -> list[Blob]:
        """The blobs whose path `is_guarded`, up to `each` bytes a blob and `total` in all, if any of them is new.

        `rules` names what `is_guarded` depends on. When that changes, all commits are searched again.
        """
        stamps = (rules, [(found := status(path)) and found.st_ctime_ns for path in self._stamped])
        if stamps == self._stamps:
            return []
        self._stamps, paths = stamps, self._search(rules, is_guarded)
        if paths.keys() <= self._returned:
            return []
        self._returned.update(paths)
        wanted = []
        for blob, size in re.findall(r"(\w+) blob (\d+)", self._run("cat-file", "--batch-check", lines=paths).decode()):
            if int(size) <= min(each, total):
                wanted.append(blob)
                total -= int(size)
        tracked = set(re.findall(rb"(?:^|\0)\d+ (\w+) ", self._run("ls-files", "-sz")))
        blobs, printed, at = [], self._run("cat-file", "--batch", lines=wanted), 0
        while header := _HEADER.match(printed, at):
            at = header.end() + int(header[2]) + 1
            blobs.append(Blob(paths[header[1].decode()], printed[header.end() : at - 1], header[1] in tracked))
        return blobs

    def _search(self, rules: str, is_guarded: Callable[[str], bool]) -> dict[str, str]:
        """By id, the path of each guarded blob. Only the commits that the notes do not cover are searched."""
        tips, blobs = self._load(rules)
        listing = ("rev-list", "--all", "--reflog", "--parents", "--ignore-missing", f"-{MAX_COMMITS}", "--stdin")
        rows = [row.split() for row in self._run(*listing, lines=[f"^{tip}" for tip in tips]).decode().splitlines()]
        commits, whole = [row[0] for row in rows], True
        judged: dict[bytes, bool] = {}
        for start in range(0, len(commits), _BATCH):
            compare = ("diff-tree", "--stdin", "--always", "--root", "-r", "-c", "-z", "--raw", "--no-renames")
            changes = self._run(*compare, lines=commits[start : start + _BATCH])
            whole = whole and bool(changes)
            for blob, name in _CHANGE.findall(changes):
                if name not in judged:
                    judged[name] = is_guarded(self._path(name))
                if judged[name] and blob.strip(b"0") and len(blobs) < MAX_BLOBS:
                    blobs.setdefault(blob.decode(), self._path(name))
        if commits and whole:
            self._save(rules, sorted({*tips, *commits} - {parent for row in rows for parent in row[1:]}), blobs)
        return blobs

    def _path(self, name: bytes) -> str:
        return f"{self._checkout.root}/{os.fsdecode(name)}"

    def _run(self, *words: str, lines: Iterable[str] = ()) -> bytes:
        return self._git.run(self._checkout, *words, stdin="".join(f"{line}\n" for line in lines).encode())

    def _load(self, rules: str) -> tuple[list[str], dict[str, str]]:
        with suppress(ValueError, TypeError, KeyError):
            notes = json.loads(read_regular(str(self._notes), 64 << 20) or b"")
            if notes["rules"] == rules:
                return list(notes["tips"]), dict(notes["blobs"])
        return [], {}

    def _save(self, rules: str, tips: list[str], blobs: dict[str, str]) -> None:
        """The notes only save time, so a failure to write them is no error."""
        draft = self._notes.with_suffix(f".{os.getpid()}")
        with suppress(OSError):
            draft.write_text(json.dumps({"rules": rules, "tips": tips, "blobs": blobs}))
            draft.replace(self._notes)
