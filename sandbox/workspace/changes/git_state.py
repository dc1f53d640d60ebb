"""One version of a git folder, read as plain data: its refs, its stash, its index and what it is in the middle of."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cached_property

from sandbox.fs.nofollow import join
from sandbox.workspace import git
from sandbox.workspace.changes.entries import NodeType, PathChange, is_file
from sandbox.workspace.changes.git_objects import OBJECT_ID, ObjectFolder, offset_varint
from sandbox.workspace.changes.versions import TreeVersion

HEAD, STASH = "HEAD", "refs/stash"
SYMBOLIC = "ref: "
OPERATIONS = {
    "rebase-merge": "rebase",
    "rebase-apply": "rebase or `git am`",
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "sequencer": "series of cherry-picks or reverts",
    "BISECT_LOG": "bisection",
}
"""The entries of a git folder that exist while something is in progress."""

_MAX_REFS_FILE = 64 << 20
_MAX_SYMBOLIC_STEPS = 5
_PACKED_REF = re.compile(rb"(?m)^([0-9a-f]+) (refs/.+)$")
_LOG_ENTRY = re.compile(rb"(?m)^[0-9a-f]+ ([0-9a-f]+) ")
_SHA_256 = re.compile(rb"(?im)^\s*objectformat\s*=\s*sha256")
_STATE_FILES = re.compile(
    r"objects(/(?!info/(http-)?alternates).*)?|(refs|logs|reftable|lfs|rr-cache|rebase-merge|rebase-apply|sequencer)(/.*)?"
    r"|packed-refs|index|sharedindex\.\w+|(\w+_)?HEAD|\w+_(EDIT)?MSG|MERGE_\w+|AUTO_MERGE|BISECT_\w+|info(/refs)?"
    r"|gc\.(log|pid)|modules|worktrees|branches|"
)
"""What git keeps for itself, from the git folder on. Of these, only a rebase's to-do list can name a program."""
_TEMPLATES = re.compile(r"description|info/exclude|hooks/[^/]+\.sample")
"""What `git init` copies into a new repository."""
_TRACES = re.compile(
    r"(?:^|/)\.git/(?:(?:modules|worktrees)/.+?/)?(?:ORIG_HEAD|AUTO_MERGE|\w+_EDITMSG|(logs/(?!refs/stash).+))\Z"
)


def is_trace(entry: PathChange) -> bool:
    """Whether an entry is only a trace that git leaves even where it does nothing, such as a longer reflog."""
    path, before, after = entry
    if not (found := _TRACES.search(path)) or not all(is_file(node) for node in (before, after) if node):
        return False
    if before and after and before.mode != after.mode:
        return False
    return not found[1] or bool(before and after and after.size > before.size)


def is_template(entry: PathChange, git_folder: str) -> bool:
    return bool(_TEMPLATES.fullmatch(entry.path[len(git_folder) + 1 :])) and _is_plain(entry)


def is_state(entry: PathChange, git_folder: str) -> bool:
    """Whether an entry in a git folder is part of what git keeps there for itself."""
    return bool(_STATE_FILES.fullmatch(entry.path[len(git_folder) + 1 :])) and _is_plain(entry)


def _is_plain(entry: PathChange) -> bool:
    """A link, or a new mode alone, is nothing that git would write."""
    _, before, after = entry
    only_mode = entry.in_place or (before and after and before.content == after.content != "")
    return not only_mode and all(node.kind in (NodeType.FILE, NodeType.FOLDER) for node in (before, after) if node)


class GitState:
    """`path` is the git folder in `tree`. `common` has the objects, and differs from it for a linked worktree."""

    def __init__(self, tree: TreeVersion, path: str, common: str, opened: ExitStack) -> None:
        self.tree, self.path, self.common, self._opened = tree, path, common, opened

    @cached_property
    def exists(self) -> bool:
        return self.has(HEAD)

    def linked_worktrees(self) -> Iterator[GitState]:
        folder = join(self.common, "worktrees")
        return (GitState(self.tree, join(folder, name), self.common, self._opened) for name in self.tree.names(folder))

    def has(self, name: str) -> bool:
        return self.tree.node(join(self.path, name)) is not None

    def read(self, name: str, limit: int = _MAX_REFS_FILE) -> bytes:
        """A file of the git folder, which is empty if there is none."""
        return self.tree.read(join(self.path, name), limit) or b""

    @cached_property
    def digits(self) -> int:
        """The length of an object's id."""
        return 64 if _SHA_256.search(self.tree.read(join(self.common, "config")) or b"") else 40

    @cached_property
    def objects(self) -> ObjectFolder:
        return ObjectFolder(self.tree, join(self.common, "objects"), self.digits, self._opened)

    @cached_property
    def refs(self) -> dict[str, str]:
        """HEAD and every ref, with an object's id, or `ref: ` and the name of another."""
        loose = (
            path[len(folder) + 1 :]
            for folder in dict.fromkeys((self.common, self.path))
            for path in self.tree.files(join(folder, "refs"))
        )
        names = {HEAD, *loose, *self._packed, *(name for name in self._tabled if name.startswith("refs/"))}
        refs = {}
        for name in names:
            with suppress(ValueError):  # git passes over a stray file too.
                refs[name] = self.ref(name)
        return {name: value for name, value in refs.items() if value}

    def ref(self, name: str) -> str:
        """One ref's value, or "" if it has none. Raises `ValueError` for one that git would call broken."""
        if self._tabled:
            return self._tabled.get(name, "")
        own = self.tree.read(join(self.path, name))
        text = self.tree.read(join(self.common, name)) if own is None and "/" in name else own
        value = self._packed.get(name, "") if text is None else os.fsdecode(text).strip()
        if (value or text is not None) and not (OBJECT_ID.fullmatch(value) or value.startswith(SYMBOLIC + "refs/")):
            raise ValueError(f"{name} is broken")
        return value

    def resolved(self, name: str) -> str:
        """The id that a ref comes to, or "" for a branch with no commit yet."""
        for _ in range(_MAX_SYMBOLIC_STEPS):
            value = self.ref(name)
            if not value.startswith(SYMBOLIC):
                return value
            name = value.removeprefix(SYMBOLIC)
        return ""

    @cached_property
    def stash(self) -> list[str]:
        """The commits of its entries, newest first. With reftables, only the newest is known."""
        log = self.tree.read(join(self.common, "logs/" + STASH), _MAX_REFS_FILE) or b""
        top = self.ref(STASH)
        return list(dict.fromkeys((top, *(id.decode() for id in reversed(_LOG_ENTRY.findall(log)))))) if top else []

    @cached_property
    def tips(self) -> set[str]:
        """The commits from which all that git keeps can be reached."""
        return {value for value in (*self.refs.values(), *self.stash) if not value.startswith(SYMBOLIC)}

    @cached_property
    def staged(self) -> dict[str, str | None]:
        """What the index holds for each path, which is None for a conflict."""
        return git.staged_blobs(self.read_index, self.digits) if self.has("index") else {}

    def read_index(self, name: str = "index") -> bytes:
        return self.read(name, git.MAX_INDEX)

    def staged_apart_from(self, other: GitState) -> tuple[dict[str, str | None], dict[str, str | None]]:
        """`staged` of both, less most of what they have in common."""
        if not (self.has("index") and other.has("index")):
            return self.staged, other.staged
        ours, theirs = git.without_shared_entries(self.read_index, other.read_index, self.digits // 2)
        return git.staged_blobs(ours, self.digits), git.staged_blobs(theirs, other.digits)

    @cached_property
    def _packed(self) -> dict[str, str]:
        text = self.tree.read(join(self.common, "packed-refs"), _MAX_REFS_FILE) or b""
        return {os.fsdecode(name): id.decode() for id, name in _PACKED_REF.findall(text)}

    @cached_property
    def _tabled(self) -> dict[str, str]:
        """The refs of a repository that keeps them in reftables. A later table overrides an earlier one."""
        refs: dict[str, str] = {}
        for folder in dict.fromkeys((self.common, self.path)):
            for name in (self.tree.read(join(folder, "reftable/tables.list")) or b"").split():
                table = self.tree.read(join(folder, f"reftable/{os.fsdecode(name)}"), _MAX_REFS_FILE)
                refs.update(_reftable_refs(table or b"", self.digits // 2))
        return refs


def _reftable_refs(table: bytes, id_size: int) -> Iterator[tuple[str, str]]:
    """The records of a table's ref blocks. A deleted ref has the value "". Each name shares a start with the last."""
    if not table.startswith(b"REFT"):
        raise ValueError("not a reftable")
    block, at = 0, 24 if table[4] == 1 else 28
    while table[at : at + 1] == b"r":
        end = block + int.from_bytes(table[at + 1 : at + 4])
        records_end = end - 2 - 3 * int.from_bytes(table[end - 2 : end])
        name, at = b"", at + 4
        while at < records_end:
            shared, at = offset_varint(table, at)
            packed, at = offset_varint(table, at)
            length, kind = divmod(packed, 8)
            name = name[:shared] + table[at : at + length]
            at = offset_varint(table, at + length)[1]
            if kind == 3:
                length, at = offset_varint(table, at)
                value, at = SYMBOLIC + os.fsdecode(table[at : at + length]), at + length
            else:  # It holds that many ids: none, its own, or also that of the commit which a tag names.
                value, at = table[at : at + id_size].hex() if kind else "", at + kind * id_size
            yield os.fsdecode(name), value
        block = at = max(end, at)
        while table[at : at + 1] == b"\0":  # Blocks are padded.
            block = at = at + 1
