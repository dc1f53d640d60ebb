"""The history of a private root: its checkpoints, and the rewinds between them.

Each `Point` has a snapshot of the whole root under its id: for a checkpoint as it was then, and for a rewind or an undo
as it was just before. Going back is becoming a snapshot, so it costs the same however much has changed. Nothing is
kept call by call, so only a rewind can be undone.
"""

from __future__ import annotations

import os
import stat
import time
from base64 import b64decode
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from sandbox.cancel import Cancel
from sandbox.errors import ChangeError, SetupError
from sandbox.fs import diffs, stored
from sandbox.fs.paths import within
from sandbox.model import Change, ChangeKind, Note
from sandbox.places import workspace_state_dir
from sandbox.text import size, visible
from sandbox.workspace.changes.change_store import Undone
from sandbox.workspace.changes.describe import MAX_DIFFS
from sandbox.workspace.changes.history import (
    MAX_CHECKPOINTS,
    REWIND,
    RUN_START,
    UNDO,
    Checkpoint,
    named_point,
)
from sandbox.workspace.origin import ROOT_FOLDER

if TYPE_CHECKING:
    from sandbox.lanes.roots.private_root import PrivateRoot
    from sandbox.workspace.door import Workspace

VERSION = 1
CHECKPOINT = "checkpoint"
UNDOABLE_REWINDS = 10
MAX_IN_DIFF, MAX_IN_REWIND = 100_000, 200
"""Changes after which a folder that came or went is listed without what is in it."""

_JOBS_STOPPED = Note("The background jobs were stopped, since their files went back.")


@dataclass(frozen=True, slots=True)
class ShellSnapshot:
    """What the next command starts with beside the files: its folder as lanes know it, and each shell's variables."""

    cwd: str
    variables: dict[str, Mapping[str, str | None]]


@dataclass(frozen=True, slots=True)
class Point:
    id: str
    kind: str
    """`checkpoint`, `rewind` or `undo`."""
    time: float
    shells: ShellSnapshot
    name: str | None = None
    run: str = ""
    target: str = ""
    """The point that it went back to."""
    moment: float = 0.0
    """The time of that point."""
    changes: tuple[Change, ...] = ()

    @property
    def summary(self) -> str:
        if self.kind == CHECKPOINT:
            return self.name or ""
        return f"{'took back' if self.kind == UNDO else 'went back to'} {self.target}"


@dataclass(frozen=True, slots=True)
class _History:
    points: list[Point]


class Shells(Protocol):
    def shell_snapshot(self) -> ShellSnapshot: ...

    def take_up(self, state: ShellSnapshot) -> None: ...


class _ComparedFile(NamedTuple):
    """What stood at a path, as `layer_trees.compare` gives it."""

    mode: int
    uid: int
    gid: int
    size: int
    content: str | None


class RootHistory:
    """`rewind` and `undo` are for a caller that is `writing`. The others wait for the calls that are running."""

    def __init__(self, workspace: Workspace, root: PrivateRoot, shells: Shells) -> None:
        self._workspace, self.root, self._shells = workspace, root, shells
        self._file = workspace_state_dir(workspace.path) / ROOT_FOLDER / "history.json"
        self._points = (stored.load(self._file, _History, VERSION) or _History([])).points
        self._starting = Lock()

    def points(self) -> list[Point]:
        """Oldest first."""
        return self._points

    def take_snapshot(self, name: str) -> None:
        """For a caller that is `writing`."""
        lanes = self._workspace.lanes
        self.root.take_snapshot(name, None if lanes.jobs.any_running() else lanes.end_all)

    def checkpoint(self, name: str | None, run: str) -> Checkpoint:
        with self._workspace.writing(Cancel()):
            point = Point(os.urandom(6).hex(), CHECKPOINT, time.time(), self._shells.shell_snapshot(), name, run)
            self.take_snapshot(point.id)
            self._add(point)
        return Checkpoint(point.id, name, point.time, run)

    def start_run(self, run: str) -> None:
        """Only the first run is marked, since a snapshot would have each later one wait for the calls of all others."""
        with self._starting:
            if not self._points:
                self.checkpoint(RUN_START, run)

    def changes_since(self, point: str) -> tuple[Change, ...]:
        root, now = self.root, None
        with self._workspace.writing(Cancel()):
            since = self._find(point)
            if self._workspace.lanes.jobs.any_running():
                self.take_snapshot(now := "now")
            rows = root.compare(since.id, now, MAX_IN_DIFF, content=True)
            root.drop_snapshots([now] if now else [])
        return tuple(self._described(rows))

    def rewind(self, point: str, own_id: str) -> Undone:
        return self._go_back(self._find(point), REWIND, own_id)

    def undo(self, call_id: str | None, own_id: str) -> Undone:
        """Take back the last rewind, or by its id the last undo, unless the files have changed since."""
        last = next((point for point in reversed(self._points) if point.kind != CHECKPOINT), None)
        if last is None or (
            not (call_id and last.id.startswith(call_id)) if call_id is not None else last.kind == UNDO
        ):
            raise ChangeError(
                "On a private root, only the last rewind can be undone. To take calls back, rewind to a checkpoint."
            )
        self._find(last.id)
        is_known = last.target in self.root.snapshots and not self._workspace.lanes.jobs.any_running()
        if not is_known or self.root.compare(last.target, None, 0, content=False):
            raise ChangeError(
                f"Nothing was changed: there has been work since {last.id}, which undoing that would lose. "
                f"To go back all the same, rewind to {last.id}."
            )
        return self._go_back(last, UNDO, own_id)

    def _go_back(self, target: Point, kind: str, own_id: str) -> Undone:
        root, lanes, began = self.root, self._workspace.lanes, time.time()
        notes: tuple[Note, ...] = (_JOBS_STOPPED,) if lanes.jobs.any_running() else ()
        lanes.end_all()
        self.take_snapshot(own_id)
        root.restore(target.id)
        try:
            changes = tuple(self._described(root.compare(own_id, target.id, MAX_IN_REWIND, content=False)))
        except SetupError as error:  # A command can make a tree too deep to walk. That must not keep it in place.
            changes, notes = (), (*notes, Note(f"It went back, but what that changed is not known. {error}"))
        shells = self._shells.shell_snapshot()
        self._shells.take_up(target.shells)
        self._add(Point(own_id, kind, began, shells, None, "", target.id, target.time, changes[:MAX_IN_REWIND]))
        return Undone(target.id, changes, notes)

    def _find(self, point: str) -> Point:
        kept = {each.id: each for each in self._points if each.id in self.root.snapshots}
        return kept[named_point(point, kept, [each.id for each in kept.values() if each.name == point])]

    def _add(self, point: Point) -> None:
        """Also drop the oldest snapshots that are past a limit. A rewind stays in the list without its own."""
        root, points = self.root, [*self._points, point]
        checkpoints = [each.id for each in points if each.kind == CHECKPOINT][-MAX_CHECKPOINTS:]
        rewinds = [each.id for each in points if each.kind != CHECKPOINT][-MAX_CHECKPOINTS:]
        kept = [name for name in (*rewinds[-UNDOABLE_REWINDS:], *checkpoints) if name in root.snapshots]
        if point.kind != CHECKPOINT:
            kept = self._within_limit(kept, point)
        listed, whole = {*kept, *rewinds}, set(kept)
        self._points = [p if p.id in whole else replace(p, changes=()) for p in points if p.id in listed]
        stored.save(self._file, _History(self._points), VERSION, durable=root.durable)
        root.drop_snapshots(each.id for each in points if each.id in root.snapshots and each.id not in whole)

    def _within_limit(self, names: list[str], latest: Point) -> list[str]:
        """The layers that rewinds left behind may take as much disk as the root itself. The first names give way."""
        root = self.root
        needed = {*root.layers, *root.snapshots[latest.id]}
        extra = {name: set(root.snapshots[name]) - needed for name in names}
        for name in names:
            if root.size_of(set().union(*extra.values())) <= self._workspace.policy.limits.scratch:
                break
            if extra[name]:
                del extra[name]
        return list(extra)

    def _described(self, rows: list[Any]) -> Iterator[Change]:
        workspace, workdir, room = self._workspace, self.root.workdir, MAX_DIFFS
        context = workspace.policy_context(workdir)
        for path, *sides, cut in rows:
            old, new = (side and _ComparedFile(*side) for side in sides)
            name = os.path.relpath(path, workdir) if within(path, workdir) else path
            same_kind = not (old and new) or stat.S_IFMT(old.mode) == stat.S_IFMT(new.mode)
            for before, after in [(old, new)] if same_kind else [(old, None), (None, new)]:
                is_hidden = workspace.policy.hidden(path, context) is not None
                change = _change(name, before, after, is_hidden or room <= 0, workspace.secrets.excerpt)
                room -= len(change.diff)
                yield replace(change, detail="with all that is in it") if cut and change.folder else change


def _change(
    name: str, old: _ComparedFile | None, new: _ComparedFile | None, withhold: bool, excerpt: diffs.Excerpt
) -> Change:
    sides = [side for side in (old, new) if side]
    kind = ChangeKind.MODIFIED if old and new else ChangeKind.CREATED if new else ChangeKind.DELETED
    before, after = (None if side is None or side.content is None else b64decode(side.content) for side in (old, new))
    details = []
    if old and new and old.mode != new.mode:
        details.append(f"{stat.S_IMODE(old.mode):04o} -> {stat.S_IMODE(new.mode):04o}")
    if old and new and (old.uid, old.gid) != (new.uid, new.gid):
        details.append(f"owner {old.uid}:{old.gid} -> {new.uid}:{new.gid}")
    mode = sides[0].mode
    if stat.S_ISLNK(mode):
        text = visible(os.fsdecode(after or before or b""), one_line=True)
        change = (
            Change(name, ChangeKind.LINK, detail=f"-> {text}") if new else Change(name, kind, "", f"link to {text}")
        )
    elif not stat.S_ISREG(mode) or (old and new and before == after is not None):
        change = Change(name, ChangeKind.MODE if old and new else kind, folder=stat.S_ISDIR(mode))
    elif withhold or sides[0].content is None:
        change = Change(name, kind, detail=" -> ".join(size(side.size) for side in sides))
    else:
        change = diffs.describe(name, before, after, excerpt)
    return replace(change, detail="; ".join(filter(None, [change.detail, *details])))
