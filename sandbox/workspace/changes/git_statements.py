"""What happened to one git repository, as statements about its refs, commits, index, stash and objects."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from itertools import count, islice

from sandbox.fs import diffs
from sandbox.fs.nofollow import join
from sandbox.model import Change, ChangeKind, Role
from sandbox.text import first_few, plural, visible
from sandbox.workspace import git
from sandbox.workspace.changes.entries import PathChange, is_file
from sandbox.workspace.changes.git_objects import MAX_OBJECT, MAX_WALK, UNREADABLE, Commit, ObjectGraph
from sandbox.workspace.changes.git_state import (
    HEAD,
    OPERATIONS,
    STASH,
    SYMBOLIC,
    GitState,
    is_state,
    is_template,
    is_trace,
)
from sandbox.workspace.changes.versions import ChangedTrees, TreeVersion
from sandbox.workspace.changes.workspace_tree import is_outside

MAX_COMMITS = 50
"""Commits that are listed for one ref."""
MAX_INDEX_SEARCHES = 30
"""Searches of an index for one blob that take as long as reading all of it once."""
MAX_REFS = 200
"""Refs whose commits are looked up. Further ones are only named."""
MAX_LOST_FILES = 50
"""Files whose diff is shown for one stash, or for the index."""
ONLY_OBJECTS = "objects are stored that no ref names"

_MAX_SUBJECT = 200
_OBJECT = re.compile(r"objects/(?:([0-9a-f]{2})/([0-9a-f]{38,62})|(pack/[^/]+)\.(?:pack|idx))")
_WORK_TREE = re.compile(rb"(?m)^\s*worktree\s*=\s*(.+?)\s*$")
_REF_KINDS = {"refs/heads/": "branch ", "refs/tags/": "tag ", "refs/remotes/": "remote branch "}


class RepositoryChange:
    """One git folder, before and after."""

    def __init__(self, trees: ChangedTrees, old: GitState, new: GitState) -> None:
        self._searches = count()
        self._trees, self.old, self.new = trees, old, new
        self._digits = (old if old.exists else new).digits
        self._graph = ObjectGraph((new.objects, old.objects), self._digits)
        self.ids, self._head_commit = cache(self._ids), cache(self._find_head_commit)

    def describe(self, entries: dict[str, PathChange]) -> tuple[list[Change], list[PathChange]]:
        """The statements, and the entries that they account for. `entries` are by their path in the git folder."""
        if not self.new.exists:
            return [self._deleted()], list(entries.values())
        state = {name: entry for name, entry in entries.items() if self._is_state(name, entry)}
        changes = [] if self.old.exists else [self._change("", ChangeKind.CREATED, f"a new {self._noun} is created")]
        if any(name.startswith((HEAD, "refs", "packed-refs", "reftable", "logs/" + STASH)) for name in state):
            changes += [*self._head(), *self._refs(), *self._stash()]
        changes += self._operations(state)
        committed = self.old.resolved(HEAD) != self.new.resolved(HEAD)  # A worktree's branch is in another folder.
        if "index" in state:
            changes += self._index(alone=not (changes or committed))
        changes += [*self._reflogs(state), *self._lost_objects(state)]
        rest = [name for name, entry in state.items() if is_file(entry.after or entry.before) and not is_trace(entry)]
        if set(rest) - {"index"} and not (changes or committed):
            changes.append(self._change("", ChangeKind.MODIFIED, self._housekeeping(rest, state)))
        return changes, list(state.values())

    def keeps(self, name: str, ids: set[str]) -> bool:
        """Whether git has this content for a path: in a commit that was checked out, or anywhere that is new."""
        if any(self._graph.blob_at(tree, name) in ids for tree in self._keeping_trees):
            return True
        if not ids.isdisjoint(self._newly_committed):
            return True
        if next(self._searches) < MAX_INDEX_SEARCHES and not git.may_stage(self._new_index, ids):
            return False
        return not ids.isdisjoint(self._staged_blobs)

    def committed(self, name: str, state: GitState | None = None) -> str | None:
        commit = self._head_commit(state or self.old)
        return self._graph.blob_at(commit.tree, name) if commit else None

    # Statements

    def _deleted(self) -> Change:
        if self.old.path != self.old.common:
            return self._change("", ChangeKind.DELETED, "a linked worktree is deleted")
        names = [_ref_name(name) for name in sorted(self.old.refs) if name != HEAD]
        text = "the repository is deleted" if not self.new.has("objects") else "the repository loses its HEAD"
        return self._change(
            "", ChangeKind.DELETED, text + (f", with {first_few(names)}" if names else ""), "", bool(names)
        )

    def _head(self) -> Iterator[Change]:
        old, new = self.old.ref(HEAD), self.new.ref(HEAD)
        if old == new or not self.old.exists:
            return
        left = "" if old.startswith(SYMBOLIC) else old
        reached = "" if new.startswith(SYMBOLIC) else new
        yield self._moved(HEAD, f"HEAD goes from {_place(old)} to {_place(new)}", left, reached)

    def _refs(self) -> Iterator[Change]:
        if self.new.path != self.new.common:
            return
        old, new = self.old.refs, self.new.refs
        names = sorted({name for name, _ in old.items() ^ new.items()} - {HEAD, STASH}, key=lambda n: (n in new, n))
        for number, name in enumerate(names):
            was, now = old.get(name, ""), new.get(name, "")
            if was and now:
                text = f"{_ref_name(name)} moves from {_short(was)} to {_short(now)}"
            else:
                text = f"{_ref_name(name)} is " + (
                    f"created at {_short(now)}" if now else f"deleted (was {_short(was)})"
                )
            if number < MAX_REFS:
                yield self._moved(name, text, self.old.resolved(name), self.new.resolved(name))
            else:
                yield self._change(name, self._kind(name), text)

    def _moved(self, name: str, text: str, was: str, now: str) -> Change:
        """A ref's statement, with the commits that it gains and those that no ref has any more."""
        graph, existed = self._graph, self.old.objects.has
        followed = bool(was and name != HEAD)
        gained = []
        if now and (followed or not existed(now)):
            gained = graph.only_from([now], [was] if followed else self.old.tips)
        left = graph.only_from([was], [now]) if was and now else None
        dropped = graph.only_from([was], self.new.tips) if was and left != [] else []
        # Leaving a rebase drops its copies of the commits that the branch still has.
        originals = graph.only_from([self.new.resolved(HEAD)], [was]) if dropped and name == HEAD else []
        rewritten = _count_rewritten(dropped, [*self._made, *originals]) if dropped else 0
        made = sum(not existed(commit.id) for commit in gained)
        counts = {
            "made": made - rewritten,
            "gained": len(gained) - made,
            "rewritten": rewritten,
            "dropped": len(dropped) - rewritten,
            "left to other refs": len(left or ()) - len(dropped) if followed else 0,
        }
        said = ", ".join(f"{plural(count, 'commit')} {verb}" for verb, count in counts.items() if count > 0)
        said += ", or more" if MAX_WALK in (len(gained), len(dropped), len(left or ())) else ""
        lost = len(dropped) > rewritten and not self._only_uncommits(name, was, now)
        if now and not self.new.objects.has(now):
            said, lost = "that commit does not exist", bool(was)
        listed = self._commit_lines("-", dropped) + self._commit_lines("+", gained)
        return self._change(name, self._kind(name), f"{text}: {said}" if said else text, listed, lost)

    def _only_uncommits(self, name: str, was: str, now: str) -> bool:
        """Whether what the dropped commits did is still there: squashed into others, or left in the work tree."""
        old, new = self._graph.commit(was), self._graph.commit(now)
        if old is None or new is None:
            return False
        if old.tree == new.tree:
            return True
        root = next((root for root, head in self._checked_out.items() if head == SYMBOLIC + name), None)
        if root is None:
            return False
        differing = self._graph.differences(old.tree, new.tree)
        return not any(self._trees.path_of(root, path) in self._trees.entries for path, _, _ in differing)

    def _stash(self) -> Iterator[Change]:
        if self.new.path != self.new.common:
            return
        old, new = self.old.stash, self.new.stash
        for id in (*(id for id in new if id not in old), *(id for id in old if id not in new)):
            if (commit := self._graph.commit(id)) is None:
                raise KeyError(id)
            files = [row for base, tree in self._stashed_trees(commit) for row in self._graph.differences(base, tree)]
            what = f"{self._subject(commit)} ({first_few(path for path, _, _ in files)})"
            if id in new:
                yield self._change(STASH, ChangeKind.CREATED, f"the stash gains an entry: {what}")
            elif any(all(self._is_applied(root, path, blob) for path, _, blob in files) for root in self._checked_out):
                yield self._change(
                    STASH, ChangeKind.DELETED, f"stash@{{{old.index(id)}}} is applied and removed: {what}"
                )
            else:
                text = f"stash@{{{old.index(id)}}} is dropped: {what}"
                yield self._change(STASH, ChangeKind.DELETED, text, self._lost_diff(files), True)

    def _stashed_trees(self, stash: Commit) -> Iterator[tuple[str | None, str]]:
        """Its changes, and its untracked files. Its parents are what was checked out, the index, and those files."""
        base, *others = (self._graph.commit(parent) for parent in stash.parents or (stash.id,))
        yield base.tree if base else None, stash.tree
        yield from ((None, untracked.tree) for untracked in others[1:] if untracked)

    def _is_applied(self, root: str, name: str, blob: str) -> bool:
        """Whether the work tree has a stashed file, as it was or merged with what is there."""
        path = self._trees.path_of(root, name)
        ids = self.ids(self._trees.new, path)
        merged = path in self._trees.entries and not any(map(self.old.objects.has, ids))
        return blob in ids or merged or not (blob or ids)

    def _operations(self, state: dict[str, PathChange]) -> Iterator[Change]:
        for name, operation in OPERATIONS.items():
            if any(path == name or path.startswith(name + "/") for path in state):
                was, now = self.old.has(name), self.new.has(name)
                text = f"the {operation} is over" if not now else f"a {operation} is {'still ' * was}in progress"
                # git on the host runs the `exec` lines of this list when the rebase goes on.
                todo = self.new.read(name + "/git-rebase-todo").splitlines()
                steps = (
                    f" to do: {self._text(line, diffs.MAX_LINE)}\n" for line in todo if line.strip()[:1] not in b"#"
                )
                kind = ChangeKind.MODIFIED if was and now else ChangeKind.CREATED if now else ChangeKind.DELETED
                yield self._change(name, kind, text, "".join(steps))

    def _index(self, alone: bool) -> Iterator[Change]:
        """What is staged or unstaged. An index that only follows HEAD goes without saying."""
        old, new = self.old.staged_apart_from(self.new)
        names = sorted({name for name, _ in old.items() ^ new.items()})
        said: dict[str, list[str]] = defaultdict(list)
        lost = []
        for name in names:
            was, now, base = old.get(name, ""), new.get(name, ""), self.committed(name) or ""
            if now is None:
                said["conflicts in"].append(name)
            elif now != (self.committed(name, self.new) or ""):
                said["staged" if now else "staged the removal of"].append(name)
            elif was and was != base and (not now or self.old.objects.has(now)) and not self.keeps(name, {was}):
                on_disk = self._root is not None and was in self.ids(
                    self._trees.old, self._trees.path_of(self._root, name)
                )
                if not on_disk:  # Otherwise the file keeps it, or is itself shown to lose it.
                    lost.append((name, base, was))
                said["unstaged" if on_disk else "lost what was staged for"].append(name)
            elif was != base and now == base and alone:
                said["unstaged"].append(name)
        text = "; ".join(f"{verb} {first_few(paths)}" for verb, paths in said.items())
        if text := text or (self._index_flags() if alone else ""):
            yield self._change("index", ChangeKind.MODIFIED, text, self._lost_diff(lost), bool(lost))

    def _index_flags(self) -> str:
        if not self.new.has("index"):
            return "the index is deleted"
        names = git.staged_difference(self.old.read if self.old.has("index") else None, self.new.read) or ()
        shown = first_few(sorted(map(os.fsdecode, filter(None, names)))) or "the index"
        return f"staged a new mode or flag for {shown}" if names else ""

    def _reflogs(self, state: dict[str, PathChange]) -> Iterator[Change]:
        forgotten = 0
        for name, entry in state.items():
            ref = name.removeprefix("logs/")
            if ref not in (name, STASH) and is_file(entry.before) and self.new.ref(ref):
                old, new = (set(side.read(name).splitlines()) for side in (self.old, self.new))
                forgotten += len(old - new)
        if forgotten:
            yield self._change(
                "logs", ChangeKind.MODIFIED, f"the reflog forgets {plural(forgotten, 'entry', 'entries')}"
            )

    def _lost_objects(self, state: dict[str, PathChange]) -> Iterator[Change]:
        """Repacking loses nothing. Pruning does, and so does a command that is not git's."""
        gone: set[bytes] = set()
        damaged = 0
        for name, entry in state.items():
            if not is_file(entry.before):
                continue
            found = _OBJECT.fullmatch(name)
            if (found and entry.after) or name.startswith("lfs/objects/"):
                damaged += 1
            elif found and found[1]:
                gone.add(bytes.fromhex(found[1] + found[2]))
            elif found and (pack := self.old.objects.packs.get(entry.path.rpartition(".")[0])):
                gone |= pack.ids()
        for pack in self.new.objects.packs.values() if gone else ():
            gone -= pack.ids()
        if count := damaged + sum(not self.new.objects.has(id.hex()) for id in gone):
            tips = ((name, self.new.resolved(name)) for name in sorted(self.new.refs))
            broken = [_ref_name(name) for name, id in tips if id and not self.new.objects.has(id)]
            text = f"{plural(count, 'stored object')} {'overwritten or ' * bool(damaged)}deleted"
            text += f", which breaks {first_few(broken)}" if broken else ""
            yield self._change("", ChangeKind.MODIFIED, text, "", True)

    def _housekeeping(self, names: Sequence[str], state: dict[str, PathChange]) -> str:
        """What to say of files that changed although no ref, no index and no stash did."""
        tops = sorted({name.partition("/")[0] for name in names})
        if set(tops) <= {"objects", "lfs"} and not any(state[name].before for name in names):
            return ONLY_OBJECTS
        if {"objects", "packed-refs"} & set(tops):
            return "the repository is repacked, and nothing is lost"
        return f"only git's own records change: {first_few(tops)}"

    # Facts

    def _is_state(self, name: str, entry: PathChange) -> bool:
        if name.startswith("refs/") and is_file(entry.after):
            try:
                self.new.ref(name)
            except ValueError:
                return False
        return is_state(entry, self.new.path) or (not self.old.exists and is_template(entry, self.new.path))

    @cached_property
    def _root(self) -> str | None:
        return self._work_tree(self.new)

    @cached_property
    def _checked_out(self) -> dict[str, str]:
        """The HEAD of each work tree, by its root. They share the branches and the stash."""
        states = (self.new, *self.new.linked_worktrees())
        return {root: state.ref(HEAD) for state in states if (root := self._work_tree(state)) is not None}

    def _work_tree(self, state: GitState) -> str | None:
        if named := _WORK_TREE.search(state.read("config")):
            return self._trees.path_of(state.path, os.fsdecode(named[1]))
        folder, _, name = self._trees.path_of(state.path, os.fsdecode(state.read("gitdir")).strip()).rpartition("/")
        return folder if name == ".git" else None

    @cached_property
    def _is_anothers(self) -> bool:
        """Whether it lies outside the workspace, and has the HEAD and the index of another work tree."""
        checkout = self._trees.rules.checkout
        return is_outside(self.new.path) and not (
            checkout and self._trees.path_of("", checkout.git_dir) == self.new.path
        )

    @property
    def _noun(self) -> str:
        return "repository" if self.new.path == self.new.common else "linked worktree"

    def _kind(self, ref: str) -> ChangeKind:
        was, now = self.old.ref(ref), self.new.ref(ref)
        return ChangeKind.MODIFIED if was and now else ChangeKind.CREATED if now else ChangeKind.DELETED

    def _find_head_commit(self, state: GitState) -> Commit | None:
        return self._graph.commit(state.resolved(HEAD))

    @cached_property
    def _made(self) -> list[Commit]:
        """The new commits, a stash's too."""
        if not any(path.startswith(join(self.new.common, "objects/")) for path in self._trees.entries):
            return []
        tips = [tip for tip in self.new.tips if not self.old.objects.has(tip)]
        return self._graph.only_from(tips, self.old.tips) if tips else []

    @cached_property
    def _keeping_trees(self) -> list[str]:
        """What is checked out before and after, what stays stashed, and what git itself wrote for an open merge."""
        commits = (
            *map(self._head_commit, (self.old, self.new)),
            *map(self._graph.commit, self.new.stash[:MAX_COMMITS]),
        )
        # Popping a stash leaves an AUTO_MERGE too, and that holds the user's own work.
        merged = self.old.ref("AUTO_MERGE") if any(map(self.old.has, OPERATIONS)) else ""
        return [commit.tree for commit in commits if commit] + ([merged] if merged else [])

    @cached_property
    def _newly_committed(self) -> set[str]:
        return {blob for commit in self._made[:MAX_COMMITS] for _, _, blob in self._differences(commit)}

    @cached_property
    def _new_index(self) -> bytes:
        return self.new.read_index()

    @cached_property
    def _staged_blobs(self) -> set[str | None]:
        return set(self.new.staged.values())

    def _differences(self, commit: Commit) -> Iterator[tuple[str, str, str]]:
        parent = self._graph.commit(commit.parents[0]) if commit.parents else None
        return self._graph.differences(parent.tree if parent else None, commit.tree)

    def _ids(self, tree: TreeVersion, path: str) -> set[str]:
        """The ids that a file may have in git. None for one that is missing, hidden or too large."""
        with suppress(ValueError, PermissionError):
            if not self._trees.rules.hidden(path) and (data := tree.read(path, MAX_OBJECT)) is not None:
                return git.blob_ids(data, self._digits)
        return set()

    # Text

    def _change(self, name: str, kind: ChangeKind, text: str, diff: str = "", discards: bool = False) -> Change:
        folder = self.new.path
        text = f"in {folder}: {text}" if self._is_anothers and not name.startswith("refs/") else text
        change = Change(join(folder, name) if name else folder, kind, diff, text, folder=not name)
        protected = self._trees.rules.protected(change.path, change.folder)
        return replace(change, protected=protected, role=Role.GIT, group=folder, discards=discards)

    def _commit_lines(self, sign: str, commits: Sequence[Commit]) -> str:
        lines = []
        for commit in commits[:MAX_COMMITS]:
            names = []
            with suppress(KeyError):  # A partial clone lacks some trees.
                names = [path for path, _, _ in islice(self._differences(commit), MAX_WALK)]
            lines.append(f"{sign}{_short(commit.id)} {self._subject(commit)}" + f" ({first_few(names)})" * bool(names))
        if len(commits) > MAX_COMMITS:
            lines.append(f"\\ {plural(len(commits) - MAX_COMMITS, 'more commit')}")
        return "".join(line + "\n" for line in lines)

    def _lost_diff(self, files: Iterable[tuple[str, str, str]]) -> str:
        """Work that only git held, as the diff that takes it away. Each file has its base, and then the work."""
        text = ""
        for name, base, work in islice(files, MAX_LOST_FILES):
            diff = ""
            with suppress(*UNREADABLE):
                if len(text) < diffs.MAX_DIFF and not self._trees.rules.hidden(
                    self._trees.path_of(self._root or "", name)
                ):
                    before, after = (self._graph.read(blob)[1] if blob else None for blob in (work, base))
                    diff = diffs.describe(name, before, after, self._trees.excerpt).diff
            text += f"@@ {visible(name, one_line=True)}{'' if diff else ' (not shown)'}\n{diff}"
        return text

    def _subject(self, commit: Commit) -> str:
        return self._text(commit.subject, _MAX_SUBJECT)

    def _text(self, line: bytes, most: int) -> str:
        return self._trees.excerpt(line, 0, most).decode(errors="backslashreplace") + "..." * (len(line) > most)


def _count_rewritten(commits: Iterable[Commit], others: Sequence[Commit]) -> int:
    """An amended or rebased commit keeps its author's name and time, and its subject or its content."""
    known = {(other.author, kept) for other in others for kept in (other.subject, other.tree)}
    return sum((each.author, each.subject) in known or (each.author, each.tree) in known for each in commits)


def _ref_name(name: str) -> str:
    return next((kind + name[len(start) :] for start, kind in _REF_KINDS.items() if name.startswith(start)), name)


def _short(value: str) -> str:
    return _ref_name(value.removeprefix(SYMBOLIC)) if value.startswith(SYMBOLIC) else value[:7]


def _place(head: str) -> str:
    return _short(head) if head.startswith(SYMBOLIC) else f"{_short(head)} (no branch)"
