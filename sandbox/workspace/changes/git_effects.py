"""What a list of entries does to git's repositories, in git's terms, and what uncommitted work it throws away.

The files in which git keeps its state mean nothing to a person. They are replaced by statements about refs, commits,
the index and the stash. Any other file in a git folder stays an ordinary change, and so do all the files of a
repository that cannot be read: nothing is left out unless a statement accounts for it.
"""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from difflib import SequenceMatcher
from functools import cache, cached_property

from sandbox.fs import diffs
from sandbox.fs.nofollow import join
from sandbox.fs.paths import within
from sandbox.model import Change
from sandbox.workspace import git
from sandbox.workspace.changes.entries import PathChange, is_file, is_folder
from sandbox.workspace.changes.git_objects import MAX_OBJECT, UNREADABLE
from sandbox.workspace.changes.git_state import HEAD, GitState, is_state
from sandbox.workspace.changes.git_statements import RepositoryChange
from sandbox.workspace.changes.versions import ChangedTrees

_NESTED = re.compile(r"\.git/(?:modules|worktrees)/")
_MAX_COMPARED = 2000
"""Bytes of lines that are compared letter by letter, which takes quadratic time."""


class GitEffects:
    """Answers for one list of entries. `opened` closes what it opens."""

    def __init__(self, trees: ChangedTrees, opened: ExitStack) -> None:
        self._trees, self._old, self._new, self._opened = trees, trees.old, trees.new, opened
        self._new_ids = cache(self._find_new_ids)
        self._git_folder, self._checkout = cache(self._find_git_folder), cache(self._find_checkout)
        self._repository = cache(self._open_repository)
        self.changes: list[Change] = []
        self.explained: set[str] = set()
        """The paths of the entries that `changes` stand for."""
        inside: dict[str, dict[str, PathChange]] = defaultdict(dict)
        for entry in trees.entries.values():
            if ".git" in entry.path and (folder := self._git_folder(entry.path)):
                inside[folder][entry.path[len(folder) + 1 :]] = entry
        for folder, named in inside.items():
            try:
                changes, explained = self._repository(folder).describe(named)
            except UNREADABLE:  # A new object harms nothing, and means nothing without the files that are then listed.
                new = (entry for name, entry in named.items() if name.startswith("objects/") and not entry.before)
                changes, explained = [], [entry for entry in new if is_state(entry, folder)]
            self.changes += changes
            self.explained.update(entry.path for entry in explained)

    def discards(self, entry: PathChange) -> bool:
        """Whether a file held work that git does not have, and is deleted or put back to something that git has.

        An edit builds on what was there, and a file that moves is not lost. A file that is put back and then edited is
        told from one that is only edited by its lines.
        """
        path, before, after = entry
        if not before or not is_file(before) or not before.size or git.in_git_folder(path):
            return False
        with suppress(*UNREADABLE):
            if checkout := self._checkout(path.rpartition("/")[0]):
                repository, name = checkout[0], join(checkout[1], path.rpartition("/")[2])
                if is_file(after) and not self._is_put_back(repository, name, path):
                    return False
                if before.size > MAX_OBJECT:
                    return not repository.committed(name) and before.size not in self._new_files
                ids = repository.ids(self._old, path)
                return not repository.keeps(name, ids) and ids.isdisjoint(self._new_ids(repository, before.size))
        return False

    def _is_put_back(self, repository: RepositoryChange, name: str, path: str) -> bool:
        known = any(map(repository.old.objects.has, repository.ids(self._new, path)))
        try:
            old, new = (_lines(tree.read(path, diffs.MAX_FILE)) for tree in (self._old, self._new))
            committed = repository.committed(name)
            base = _lines(repository.old.objects.read(committed)[1] if committed else None)
        except UNREADABLE:
            return known
        work, removed = old - base, base - old
        if known:
            return not work or not work <= new or bool(removed & new)
        if not committed or not (work or removed) or not removed <= new or work - new != work:
            return False
        return not _resemble(work, new - base)

    def _find_new_ids(self, repository: RepositoryChange, size: int) -> set[str]:
        return {id for path in self._new_files.get(size, ()) for id in repository.ids(self._new, path)}

    @cached_property
    def _new_files(self) -> dict[int, list[str]]:
        by_size = defaultdict(list)
        for path, _, after in self._trees.entries.values():
            if after and is_file(after) and not git.in_git_folder(path):
                by_size[after.size].append(path)
        return by_size

    def _find_git_folder(self, path: str) -> str | None:
        """The innermost git folder that is at a path or above it: a `.git`, a submodule's, or a bare repository."""
        if path.endswith(".git") or _NESTED.search(path):
            for tree in (self._old, self._new):
                if tree.node(join(path, HEAD)) and any(tree.node(join(path, n)) for n in ("objects", "commondir")):
                    return path
        parent = path.rpartition("/")[0]
        return self._git_folder(parent) if ".git" in parent else None

    def _open_repository(self, folder: str) -> RepositoryChange:
        pointers = (tree.read(join(folder, "commondir")) for tree in (self._old, self._new))
        common = self._pointed_to(folder, next(filter(None, pointers), b"."))
        if not any(tree.node(join(common, "objects")) for tree in (self._old, self._new)):
            raise ValueError("its objects are out of reach")
        old, new = (GitState(tree, folder, common, self._opened) for tree in (self._old, self._new))
        return RepositoryChange(self._trees, old, new)

    def _find_checkout(self, folder: str) -> tuple[RepositoryChange, str] | None:
        """The repository whose work tree held a folder, and the folder's path in that work tree."""
        entry, (parent, _, name) = join(folder, ".git"), folder.rpartition("/")
        if node := self._old.node(entry):
            pointer = b".git" if is_folder(node) else (self._old.read(entry) or b"").removeprefix(b"gitdir: ")
            if (git_folder := self._pointed_to(folder, pointer)) and self._git_folder(git_folder) == git_folder:
                return self._repository(git_folder), ""
        if folder:
            above = self._checkout(parent)
            return (above[0], join(above[1], name)) if above else None
        checkout = self._trees.rules.checkout
        if checkout is None or within(checkout.git_dir, self._trees.rules.workspace):
            return None
        return self._repository(self._trees.path_of("", checkout.git_dir)), self._trees.rules.workspace[
            len(checkout.root) + 1 :
        ]

    def _pointed_to(self, folder: str, pointer: bytes) -> str:
        """The path that one of git's one-line files names, as seen from a folder."""
        return self._trees.path_of(folder, os.fsdecode(pointer).strip())


def _lines(data: bytes | None) -> Counter[bytes]:
    """Indentation, line endings and blank lines do not count."""
    return Counter(filter(None, map(bytes.strip, (data or b"").splitlines())))


def _resemble(old: Iterable[bytes], new: Iterable[bytes]) -> bool:
    """Whether at least half of some lines is found in others, as after a renaming or a reformatting."""
    one, other = (b"".join(lines)[:_MAX_COMPARED].lower() for lines in (old, new))
    blocks = SequenceMatcher(None, one, other).get_matching_blocks()
    return 0 < len(one) <= 2 * sum(block.size for block in blocks if block.size > 2)
