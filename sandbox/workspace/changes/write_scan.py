"""The scan of a view that stands in for the write lane. It finds what that lane would have let the command do.

So caches count like any other file, a hidden or protected path that the call was granted may change, and a change to
any other protected path is left out, where the write lane would have refused it or moved it away.

A job's view is scanned again and again while the workspace changes too. `SyncState` tells which side changed a path.
"""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from sandbox.fs.nofollow import NoFollowDir
from sandbox.fs.paths import covered, parents
from sandbox.model import Note
from sandbox.workspace import git
from sandbox.workspace.changes import content
from sandbox.workspace.changes.describe import is_protected
from sandbox.workspace.changes.entries import ChangeRules, Node, NodeType, PathChange, is_file, is_folder, named
from sandbox.workspace.changes.scan import OverlayScan
from sandbox.workspace.mounts.quarantine import is_harmless_config
from sandbox.workspace.view import ViewLease

Version = list[Any] | None
"""What stands at a path, in the terms of `runner.guest_operations.versions`."""

_MAX_CONFIG = 1 << 20


def version_of(node: Node | None) -> Version:
    if node is None:
        return None
    facts: dict[NodeType, list[Any]] = {
        NodeType.FILE: [node.mode, node.size, node.mtime],
        NodeType.FOLDER: [node.mode],
        NodeType.LINK: [node.content],
    }
    return [node.kind.value, *facts.get(node.kind, [])]


@dataclass(slots=True)
class SyncState:
    """What is known of a job's view from one scan to the next. Paths are relative to the workspace."""

    began: int
    """When the view was first used."""
    agreed: dict[str, tuple[Version, Version]] = field(default_factory=dict)
    """A path's versions in the view and on the host, when neither side had anything new for the other."""
    in_upper: dict[str, set[str]] = field(default_factory=dict)
    """By folder, the names that the upper layer had. Deleting one leaves no mark, if the view never saw the host's."""
    is_last: bool = False
    """Whether the job is over. Files are then compared by content, since not every write gives a new time."""


class WriteScan(OverlayScan):
    """`granted` are absolute paths. `state` is only read: the caller takes in `seen` once the entries are applied."""

    def __init__(
        self,
        view: ViewLease,
        upper: NoFollowDir,
        host: NoFollowDir,
        rules: ChangeRules,
        copies: str,
        state: SyncState | None,
    ) -> None:
        super().__init__(view, upper, host, rules, copies)
        self._granted, self._state = view.lane.access.writable, state
        self._refused: set[str] = set()
        self.seen: dict[str, tuple[Version, Version]] = {}
        self.in_upper: dict[str, set[str]] = defaultdict(set)
        self.overtaken: set[str] = set()
        """The paths that the host has changed, and that the view must be given before the entries count."""

    @property
    def is_empty(self) -> bool:
        return bool(self.overtaken) or not (self.entries or self.retimes)

    def notes(self) -> tuple[Note, ...]:
        if not self._refused:
            return super().notes()
        text = (
            f"The command's change to {named(self._refused)} was not kept, as that is protected. "
            "If it is needed, write it with a file tool, so that the user is asked."
        )
        return (*super().notes(), Note(text))

    def _drop_incidental(self) -> None:
        self._refused = {entry.path for entry in self.entries if self._is_refused(entry)}
        if not self._refused:
            return
        # A folder stays for as long as something in it does, and nothing is put where a folder is not.
        staying = {above for e in self.entries if e.path in self._refused and e.before for above in parents(e.path)}
        dropped = self._refused | {e.path for e in self.entries if e.path in staying and not is_folder(e.after)}
        missing = {e.path for e in self.entries if e.path in dropped and not is_folder(e.before)}
        self.entries = [e for e in self.entries if e.path not in dropped and missing.isdisjoint(parents(e.path))]

    def _is_refused(self, entry: PathChange) -> bool:
        if not is_protected(entry, self._rules) or self._is_part_of_a_new_repository(entry):
            return False
        path = self._rules.absolute(entry.path)
        on_the_way = not entry.before and is_folder(entry.after) and any(path in parents(p) for p in self._granted)
        granted = on_the_way or covered(path, self._granted)
        return not granted or self._rules.forbidden(entry.path, is_folder(entry.after or entry.before))

    def _is_part_of_a_new_repository(self, entry: PathChange) -> bool:
        """Whether it is what `git init` and `git clone` make, and makes git run nothing."""
        above, name = os.path.split(self._rules.absolute(entry.path))
        if entry.before or not git.in_git_folder(f"{entry.path}/"):
            return False
        if is_folder(entry.after):
            return name in (".git", "hooks")
        if is_file(entry.after) and name == "config":
            text = content.read_up_to(content.open_saved(content.saved(self._copies, entry.path)), _MAX_CONFIG)
            return len(text) < _MAX_CONFIG and is_harmless_config(text, above, self._rules.workspace)
        return is_file(entry.after) and above.endswith("/hooks") and name.endswith(".sample")

    def _names_in_upper(self, path: str) -> set[str]:
        names = self.in_upper[path] = super()._names_in_upper(path)
        return names | self._state.in_upper.get(path, set()) if self._state else names

    def _is_cache(self, path: str, before: Node | None, after: Node | None) -> bool:
        return False

    def _refuse_hidden(self, path: str, node: Node, verb: str) -> None:
        whole = self._rules.absolute(path)
        if whole in self._view.masked or not covered(whole, self._granted):
            super()._refuse_hidden(path, node, verb)

    def _compare(self, path: str, before: Node | None, after: Node | None, source: tuple[NoFollowDir, str]) -> None:
        if self._state is None or self._is_written_by_the_job(self._state, path, before, after):
            super()._compare(path, before, after, source)

    def _is_written_by_the_job(self, state: SyncState, path: str, before: Node | None, after: Node | None) -> bool:
        in_view, on_host = self.seen[path] = version_of(after), version_of(before)
        agreed = state.agreed.get(path)
        if agreed == (in_view, on_host) or in_view == on_host:
            return state.is_last and is_file(after) and agreed == (in_view, in_view) == (on_host, on_host)
        if on_host != agreed[1] if agreed else before and not is_folder(before) and before.ctime > state.began:
            self.overtaken.add(path)
            return False
        return True
