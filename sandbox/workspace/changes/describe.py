"""Turns entries into the `Change`s that rules judge and people see, with bounded diffs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace

from sandbox.fs import diffs
from sandbox.fs.nofollow import NoFollowDir
from sandbox.fs.paths import link_text, route, within
from sandbox.model import Change, ChangeKind
from sandbox.text import size
from sandbox.workspace.changes import content
from sandbox.workspace.changes.entries import ChangeRules, Node, NodeType, PathChange, is_file, is_folder

MAX_DIFFS = 8_000_000
"""Characters of diff for one call. Protected files come first, then edited, new and deleted ones, small to large."""
_MAX_READ = 64 << 20
_USUAL_FILE = (0o644, 0o664)
_USUAL_FOLDER = (0o755, 0o775, 0o2755, 0o2775)


def describe_entries(
    entries: Sequence[PathChange],
    host: NoFollowDir,
    copies: str,
    rules: ChangeRules,
    details: Mapping[str, str],
    protected: Set[str],
    excerpt: diffs.Excerpt,
) -> tuple[Change, ...]:
    """The changes, in the order of the entries. Old content is read from `host`, and new from the folder `copies`."""
    describer = _Describer(entries, host, copies, rules, details, excerpt)

    def diff_priority(entry: PathChange) -> tuple[bool, bool, bool, int]:
        weight = sum(node.size for node in (entry.before, entry.after) if node)
        return entry.path not in protected, entry.after is None, entry.before is None, weight

    found = {
        entry.path: list(describer.changes(entry, entry.path in protected))
        for entry in sorted(entries, key=diff_priority)
    }
    return tuple(change for entry in entries for change in found[entry.path])


def is_protected(entry: PathChange, rules: ChangeRules) -> bool:
    return any(rules.protected(entry.path, folder) for folder in {is_folder(node) for node in entry[1:] if node})


class _Describer:
    def __init__(
        self,
        entries: Sequence[PathChange],
        host: NoFollowDir,
        copies: str,
        rules: ChangeRules,
        details: Mapping[str, str],
        excerpt: diffs.Excerpt,
    ):
        self._host, self._copies, self._rules, self._details = host, copies, rules, details
        self._excerpt = excerpt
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
        steps = [(before, None), (None, after)] if before and after and before.kind != after.kind else [(before, after)]
        for old, new in steps:
            implied = not before and new and is_folder(new) and new.mode in _USUAL_FOLDER and path in self._parents
            if protected or not (implied and path.rpartition("/")[0] in self._made):
                change = self._file(path, old, new) if is_file(old or new) else self._other(path, old, new)
                yield replace(change, protected=True) if protected else change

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
        remarks = [self._details.get(path, change.detail), _modes(old, new, _USUAL_FILE)]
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
                before = content.read_up_to(self._host.open(path), old.size) if old else None
                after = (
                    content.read_up_to(content.open_saved(content.saved(self._copies, path)), new.size) if new else None
                )
            except PermissionError:
                why = "unreadable"
            else:
                change = diffs.describe(path, before, after, self._excerpt)
                self._diff_left -= len(change.diff)
                return change
        kind = ChangeKind.MODIFIED if old and new else ChangeKind.CREATED if new else ChangeKind.DELETED
        return Change(path, kind, detail=f"{why}, {' -> '.join(map(size, sizes))}")

    def _leads_outside(self, path: str) -> bool:
        """Whether a link will lead out of the workspace once every entry is applied."""
        workspace = self._rules.workspace
        return not within(route(f"{workspace}/{path}", self._future_link_text)[1], workspace)

    def _future_link_text(self, absolute: str) -> str | None:
        if within(absolute, self._rules.workspace):
            path = absolute[len(self._rules.workspace) + 1 :]
            if path in self._after:
                node = self._after[path]
                return node.content if node and node.kind is NodeType.LINK else None
        return link_text(absolute)


def _modes(old: Node | None, new: Node | None, usual: tuple[int, ...]) -> str:
    if old and new:
        return f"{old.mode:04o} -> {new.mode:04o}" if old.mode != new.mode else ""
    return f"mode {new.mode:04o}" if new and new.mode not in usual else ""
