"""Turns entries into the `Change`s that rules judge and people see, with bounded diffs."""

from __future__ import annotations

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence, Set
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property

from sandbox.fs import diffs
from sandbox.fs.paths import link_text, route, within
from sandbox.model import Change, ChangeKind, Role
from sandbox.summary import MOVED_FROM, MOVED_TO
from sandbox.text import size
from sandbox.workspace.changes import content
from sandbox.workspace.changes.entries import ChangeRules, Node, NodeType, PathChange, is_file, is_folder
from sandbox.workspace.changes.generated import GeneratedFiles
from sandbox.workspace.changes.git_effects import GitEffects
from sandbox.workspace.changes.git_state import is_trace
from sandbox.workspace.changes.versions import ChangedTrees, Versions
from sandbox.workspace.git import is_index

MAX_DIFFS = 8_000_000
"""Characters of diff for one call. Protected files come first, then edited, new and deleted ones, small to large."""
_MAX_READ = 64 << 20
_SAMPLE_HOOK = re.compile(r"/hooks/[^/]+\.sample\Z")
_USUAL_FILE = (0o644, 0o664)
_USUAL_FOLDER = (0o755, 0o775, 0o2755, 0o2775)


def describe_changes(
    entries: Sequence[PathChange], versions: Versions, rules: ChangeRules, excerpt: diffs.Excerpt, protected: Set[str]
) -> tuple[Change, ...]:
    """The changes in the order of the entries, and then those to git's state. `protected` has the paths that are."""
    trees = versions.trees(entries, rules, excerpt)
    with ExitStack() as opened:
        git = GitEffects(trees, opened)
        describer = _Describer(trees, git)
        # A rule must see every protected path, so one that no statement names is listed by itself.
        stated = {change.path for change in git.changes if change.protected}
        unstated = {path for path in protected if path not in stated and not _SAMPLE_HOOK.search(path)}
        listed = [entry for entry in entries if entry.path not in git.explained or entry.path in unstated]
        if not (listed or git.changes):
            listed = [entry for entry in entries if not (is_trace(entry) or is_index(entry.path))]

        def diff_priority(entry: PathChange) -> tuple[bool, bool, bool, int]:
            weight = sum(node.size for node in (entry.before, entry.after) if node)
            return entry.path not in protected, entry.after is None, entry.before is None, weight

        found = {
            entry.path: list(describer.changes(entry, entry.path in protected))
            for entry in sorted(listed, key=diff_priority)
        }
    return (*(change for entry in listed for change in found[entry.path]), *git.changes)


def is_protected(entry: PathChange, rules: ChangeRules) -> bool:
    return any(rules.protected(entry.path, folder) for folder in {is_folder(node) for node in entry[1:] if node})


class _Describer:
    def __init__(self, trees: ChangedTrees, git: GitEffects) -> None:
        _, self._old, self._new, self._rules, self._excerpt = trees
        self._git, self._generated, entries = git, GeneratedFiles(trees), trees.entries.values()
        self._entries = entries
        self._after = {entry.path: entry.after for entry in entries}
        self._parents = {entry.path.rpartition("/")[0] for entry in entries}
        self._made = {path for path, before, after in entries if is_folder(after) and not is_folder(before)}
        self._names_per_file = Counter(node.identity for node in self._after.values() if node and node.links > 1)
        self._diff_left, self._read_left = MAX_DIFFS, _MAX_READ

    def changes(self, entry: PathChange, protected: bool) -> Iterator[Change]:
        """One change, or two where one kind of thing gave way to another.

        Of plain new folders that hold something, only the outermost is listed.
        """
        path, before, after = entry
        role, group = (Role.FILE, "") if protected else self._generated.groups.get(path, (Role.FILE, ""))
        steps = [(before, None), (None, after)] if before and after and before.kind != after.kind else [(before, after)]
        for old, new in steps:
            implied = not before and new and is_folder(new) and new.mode in _USUAL_FOLDER and path in self._parents
            if not protected and implied and path != group and path.rpartition("/")[0] in self._made:
                continue
            if not is_file(old or new):
                yield replace(self._other(path, old, new), protected=protected, role=role, group=group)
            elif role is not Role.FILE:
                yield Change(path, _kind(old, new), role=role, group=group, packages=self._generated.packages(path))
            elif moved := not protected and self._moves.get(path):
                details = (moved, _modes(None, new, _USUAL_FILE))
                yield Change(path, _kind(old, new), detail="; ".join(filter(None, details)))
            else:
                lost = old is not None and self._is_work(path) and self._git.discards(entry)
                packages = self._generated.packages(path)
                yield replace(self._file(path, old, new), protected=protected, discards=lost, packages=packages)

    @cached_property
    def _moves(self) -> dict[str, str]:
        """The `detail` of both ends of each file that only moves. Its content is no news, and so needs no diff."""
        gone: dict[int, list[str]] = defaultdict(list)
        made: dict[int, list[str]] = defaultdict(list)
        for path, before, after in self._entries:
            node = before or after
            plain = path not in self._generated.groups and node and is_file(node) and 0 < node.size <= diffs.MAX_FILE
            if node and plain and not (before and after) and not self._rules.hidden(path):
                (gone if before else made)[node.size].append(path)
        details: dict[str, str] = {}
        for length in gone.keys() & made.keys():
            with suppress(OSError):
                origins: dict[str, deque[str]] = defaultdict(deque)
                for path in gone[length]:
                    origins[content.digest(self._old.open(path))].append(path)
                for path in made[length]:
                    if same := origins[content.digest(self._new.open(path))]:
                        origin = same.popleft()
                        details |= {origin: MOVED_TO + path, path: MOVED_FROM + origin}
        return details

    def _is_work(self, path: str) -> bool:
        """Whether a file is one that its owner would commit."""
        disposable = self._generated.ignored(path) or self._rules.is_cache(path, False)
        return not disposable or self._rules.tracked(path)

    def _other(self, path: str, old: Node | None, new: Node | None) -> Change:
        if old and not new:
            detail = {NodeType.LINK: f"link to {old.content}", NodeType.SPECIAL: "socket, FIFO or device"}.get(
                old.kind, ""
            )
            return Change(path, ChangeKind.DELETED, detail=detail, folder=is_folder(old))
        assert new
        if new.kind is NodeType.LINK:
            detail = f"-> {new.content}" + (f" (was {old.content})" if old else "")
            return Change(path, ChangeKind.LINK, detail=detail, points_outside=self._leads_outside(path))
        kind = ChangeKind.MODE if old else ChangeKind.CREATED
        return Change(path or ".", kind, detail=_modes(old, new, _USUAL_FOLDER), folder=True)

    def _file(self, path: str, old: Node | None, new: Node | None) -> Change:
        if old and new and old.content == new.content != "":
            change = Change(path, ChangeKind.MODE)
        else:
            change = self._text(path, old, new)
        remarks = [change.detail, _modes(old, new, _USUAL_FILE)]
        if new and new.links > 1:
            shared = self._names_per_file[new.identity] > 1
            remarks.append("hard-linked with another change" if shared else "a copy in place of a hard link")
        if old and new and old.links > 1:
            remarks.append("its other hard links stay as they are")
        detail = "; ".join(filter(None, remarks))
        return change if detail == change.detail else replace(change, detail=detail)

    def _text(self, path: str, old: Node | None, new: Node | None) -> Change:
        sizes = [node.size for node in (old, new) if node]
        if self._rules.hidden(path):
            why = "hidden"
        elif max(sizes) > diffs.MAX_FILE:
            why = "too large to show"
        elif self._diff_left <= 0 or sum(sizes) > self._read_left:
            why = "diff left out"
        else:
            self._read_left -= sum(sizes)
            try:
                before = content.read_up_to(self._old.open(path), old.size) if old else None
                after = content.read_up_to(self._new.open(path), new.size) if new else None
            except OSError:
                why = "unreadable"
            else:
                change = diffs.describe(path, before, after, self._excerpt)
                self._diff_left -= len(change.diff)
                return change
        return Change(path, _kind(old, new), detail=f"{why}, {' -> '.join(map(size, sizes))}")

    def _leads_outside(self, path: str) -> bool:
        """Whether a link will lead out of the workspace once every entry is applied. A virtualenv's Python must."""
        workspace = self._rules.workspace
        target = route(f"{workspace}/{path}", self._future_link_text)[1]
        return not within(target, workspace) and not self._generated.is_interpreter_link(path, target)

    def _future_link_text(self, absolute: str) -> str | None:
        if within(absolute, self._rules.workspace):
            path = absolute[len(self._rules.workspace) + 1 :]
            if path in self._after:
                node = self._after[path]
                return node.content if node and node.kind is NodeType.LINK else None
        return link_text(absolute)


def _kind(old: Node | None, new: Node | None) -> ChangeKind:
    return ChangeKind.MODIFIED if old and new else ChangeKind.CREATED if new else ChangeKind.DELETED


def _modes(old: Node | None, new: Node | None, usual: tuple[int, ...]) -> str:
    if old and new:
        return f"{old.mode:04o} -> {new.mode:04o}" if old.mode != new.mode else ""
    return f"mode {new.mode:04o}" if new and new.mode not in usual else ""
