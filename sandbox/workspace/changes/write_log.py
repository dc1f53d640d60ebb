"""Makes records of what is written straight into the workspace: by a command in the write lane, or an agent's own tool.

A lane's runner saves each path before a command first changes it, and logs when the command has finished with it
(`runner/undo_log.py`). The host takes that log when the call or its job ends. It also takes it at each checkpoint, undo
or rewind, from whichever process, and after the process that made the call has died.

    logs/ID.call        what the host knows of a call. Its process holds a lock on this file.
    logs/LANE/          the runner has this open, and the lane's process holds a lock on it
    logs/LANE/ID/       the call's log and copies
"""

from __future__ import annotations

import json
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from sandbox.fs import nofollow, system
from sandbox.fs.diffs import Excerpt
from sandbox.fs.files import FileLock, is_held, locked, write_atomically
from sandbox.fs.nofollow import NoFollowDir
from sandbox.fs.paths import covered
from sandbox.runner import undo_log
from sandbox.runner.undo_log import AGAIN, CLOSED, CURRENT, LOG, UNSAVED, stamp_of, status_of
from sandbox.workspace import git
from sandbox.workspace.changes import content
from sandbox.workspace.changes.entries import ChangeRules, Node, NodeType, PathChange, Retime, is_file
from sandbox.workspace.changes.history import (
    APPLIED,
    BEFORE,
    INCIDENTAL,
    INDEXES,
    ChangeHistory,
    ChangeRecord,
    PastCall,
    ProjectIdentity,
)
from sandbox.workspace.changes.reversal import describe_lasting, in_walk_order, is_secret, stages_the_same
from sandbox.workspace.changes.versions import Versions

MAX_HASHED = 256 << 20
"""A larger file that a command wrote is known by its size and time."""
MARGIN = 1000
"""Nanoseconds that keep a record clear of a checkpoint, whose time is stored less exactly."""

_COPY_NAME = re.compile(r"[0-9a-f]{16}")
_CLOCK_TICK = 20_000_000
_HEARTBEAT_SLACK = 600_000_000
"""Nanoseconds for which a lane may have gone on after it last touched a log."""
_UNMAPPED = 65534
"""The user or group that a lane sees in place of one that its namespace lacks."""
_KINDS = {stat.S_IFREG: NodeType.FILE, stat.S_IFDIR: NodeType.FOLDER, stat.S_IFLNK: NodeType.LINK}
_UNKNOWN = [stat.S_IFREG, -1, 0, 0, 0, 1, -1, -1, 0, ""]
"""The status of a file of which we know only that somebody else has changed it since."""


@dataclass(slots=True)
class Touch:
    """One stretch in which nobody but the call wrote to a path."""

    first: int
    last: int
    before: Node | None
    copy: str | None
    """Where the old file is saved."""
    is_open: bool = True
    left: list[Any] | None = None
    """Once it is no longer open: the status of what the call left."""
    successor: Touch | None = None
    """While the call goes on writing to it: the stretch that follows, whose `before` is where this one ends."""


@dataclass(slots=True)
class _LoggedWrites:
    header: dict[str, Any]
    touches: dict[str, list[Touch]] = field(default_factory=dict)
    unsaved: dict[str, None] = field(default_factory=dict)


def begin(history: ChangeHistory, lane: Path, call_id: str, roots: Sequence[str], room: int, strict: bool) -> FileLock:
    """Have the next command in a lane logged. The caller keeps the lock for as long as it will take the log itself."""
    roots = list(map(history.alias.in_lane, roots))
    header = {"roots": roots, "room": room, "strict": strict, "since": 0}
    (lane / call_id).mkdir()
    (lane / call_id / LOG).write_text(json.dumps(header))
    (lane / CURRENT).unlink(missing_ok=True)
    (lane / CURRENT).symlink_to(call_id)
    # It gets its name only once it is locked, or another process could take the call for dead.
    lock = locked(draft := history.logs / f"{call_id}.new", create=True)
    known = {"lane": lane.name, "roots": roots, "project": ProjectIdentity.at(history.workspace)}
    os.write(lock.descriptor, json.dumps(known).encode())
    draft.rename(_call_file(history, call_id))
    return lock


def logged_calls(history: ChangeHistory) -> dict[str, bool]:
    """The calls that have a log, and whether each one's process is alive."""
    names = (name.removesuffix(".call") for name in os.listdir(history.logs) if name.endswith(".call"))
    return {name: is_held(_call_file(history, name)) for name in names}


def remove_ended_lanes(history: ChangeHistory) -> None:
    """Remove the folders that have neither a lane nor a log that is still to be taken."""
    for lane in history.logs.iterdir():
        with suppress(OSError):
            if not is_held(lane) and not any(_call_file(history, name).exists() for name in os.listdir(lane)):
                nofollow.remove(lane)


class WriteRecorder:
    """Use it with the store's lock held. `host` is the workspace, and `real_modes` those of the folders it opens up."""

    def __init__(
        self,
        history: ChangeHistory,
        host: NoFollowDir,
        real_modes: Mapping[str, int],
        rules: ChangeRules,
        excerpt: Excerpt,
    ) -> None:
        self._history, self._host, self._rules, self._excerpt = history, host, rules, excerpt
        self._real_modes = real_modes
        self.saved: list[tuple[PastCall, ChangeRecord]] = []
        self.unsaved: list[str] = []
        """The paths of which no copy could be kept. An empty one stands for a path that could not be read."""
        self.in_parts = False
        """Whether part of the log had been taken before."""

    def take_log(self, call_id: str, moment: int, *, goes_on: bool, died: bool = False) -> None:
        """Make records of all that a call has logged. They lie before `moment`, and whatever follows lies after it."""
        call_file = _call_file(self._history, call_id)
        with ExitStack() as opened:
            try:
                known = json.loads(call_file.read_bytes())
                folder = opened.enter_context(NoFollowDir(self._history.logs / known["lane"])).inside(call_id)
                opened.enter_context(locked(folder))
                log = self._read(folder, known["roots"])
            except (FileNotFoundError, ValueError):  # It has been taken already, or a power cut left nothing of it.
                call_file.unlink(missing_ok=True)
                return
            self.unsaved, self.in_parts = list(log.unsaved), bool(log.header["since"])
            if died:
                self._close_what_others_wrote(log, os.lstat(f"{folder}/{LOG}").st_mtime_ns + _HEARTBEAT_SLACK)
            if goes_on:
                self._save_open_paths(log, folder)
            for number in range(max(map(len, log.touches.values()), default=0)):
                touches = {path: every[number] for path, every in log.touches.items() if number < len(every)}
                last = max(log.header["since"], *(touch.last for touch in touches.values()))
                self.save(call_id, touches, min(last, moment - MARGIN), ProjectIdentity(*known["project"]))
            if not goes_on:
                os.unlink(f"{folder}/{LOG}")
                call_file.unlink()
                nofollow.remove(self._history.logs / known["lane"] / call_id)
            elif log.touches:
                self._start_anew(folder, log, moment + MARGIN)

    def touch(self, path: str, copies: str) -> Touch:
        """Save what is at a path now, into the folder `copies`."""
        status, copy, now = self._status(path), None, time.time_ns()
        node = _node(status)
        if node and is_file(node) and node.size <= self._rules.policy.undo.size and not is_secret(self._rules, path):
            with suppress(OSError):
                size, digest = content.copy(self._host.open(path), name := f"{copies}/{os.urandom(8).hex()}")
                system.copy_user_attributes(self._host.at(path), name)
                node, copy = node._replace(size=size, content=digest), name
        return Touch(now, now, node, copy)

    def save(self, call_id: str, touches: Mapping[str, Touch], at: int, project: ProjectIdentity) -> None:
        """Add a record of the paths that differ from what they were, if any do."""
        entries, retimes, overwritten = [], [], set()
        for path in in_walk_order(touches):
            touch, now = touches[path], self._status(path)
            if not touch.is_open and stamp_of(now) != stamp_of(touch.left):
                now = touch.left
                overwritten.add(path)
            after = touch.successor.before if touch.successor else _node(now)
            before, after = self._compared(path, touch, after, readable=path not in overwritten)
            if _essence(before) != _essence(after):
                entries.append(PathChange(path, before, after))
            elif before and after and is_file(before) and before.mtime != after.mtime:
                retimes.append(Retime(path, before.size, before.mtime, after.mtime))
        if entries:
            folder = self._history.held(os.urandom(6).hex())
            try:
                self._write_record(folder, call_id, entries, retimes, touches, overwritten, at, project)
            finally:
                nofollow.remove(folder)

    def _write_record(
        self,
        folder: Path,
        call_id: str,
        entries: list[PathChange],
        retimes: list[Retime],
        touches: Mapping[str, Touch],
        overwritten: set[str],
        at: int,
        project: ProjectIdentity,
    ) -> None:
        copies, indexes, used = str(folder / BEFORE), str(folder / INDEXES), 0
        os.makedirs(copies, 0o700)
        for path, before, after in entries:
            if before and (copy := touches[path].copy) and not is_secret(self._rules, path):
                os.link(copy, content.saved(copies, path), follow_symlinks=False)
                used += content.room_for(before.size, before.used)
            if git.is_index(path) and is_file(after) and path not in overwritten:
                os.makedirs(indexes, exist_ok=True)
                with suppress(*nofollow.ABSENT):  # A job's git may be replacing it.
                    used += content.copy(self._host.open(path), content.saved(indexes, path))[0]

        def open_new(entry: PathChange) -> int:
            if entry.path in overwritten:
                raise FileNotFoundError(entry.path)
            successor = touches[entry.path].successor
            return content.open_saved(successor.copy) if successor and successor.copy else self._host.open(entry.path)

        # Only a lone index is compared, since that is slow. Beside other changes, a refresh does not show.
        refreshed = len(entries) == 1 and stages_the_same(self._host, path, content.saved(copies, path), None)
        versions = Versions(self._host, lambda entry: content.open_saved(content.saved(copies, entry.path)), open_new)
        in_place = [PathChange(path, *(n and n._replace(links=1) for n in nodes)) for path, *nodes in entries]
        # What has been removed again, as by the quarantine, is no change to tell of.
        in_place = [e for e in in_place if e.before or e.path not in overwritten or self._host.stat(e.path)]
        changes = () if refreshed else describe_lasting(in_place, versions, self._rules, self._excerpt)
        times = {entry.path: touches[entry.path].first for entry in entries}
        state = APPLIED if changes else INCIDENTAL
        record = ChangeRecord(tuple(entries), tuple(retimes), changes, min(times.values()), project, times=times)
        record = record.save(folder)
        past = PastCall(at, record.size + used, state, call_id, changed=bool(changes))
        if not (done := self._history.folder(past)).exists():  # A process may have died just after it got this far.
            folder.rename(done)
            self.saved.append((past, record))

    def _compared(
        self, path: str, touch: Touch, after: Node | None, *, readable: bool
    ) -> tuple[Node | None, Node | None]:
        """The two nodes, with such digests as tell whether they differ, and later whether the new file has changed."""
        before = touch.before
        if not after or not is_file(after):
            return before, after
        if before and (_is_untouched(touch, after) or (not readable and before[:4] == after[:4])):
            return before, before
        same_size = before is not None and before.size == after.size
        with suppress(PermissionError, *nofollow.ABSENT):
            if readable and not after.content and (after.size <= MAX_HASHED or same_size):
                after = after._replace(content=content.digest(self._host.open(path)))
            if before and touch.copy and same_size:
                before = before._replace(content=content.digest(content.open_saved(touch.copy)))
        return before, after

    def _status(self, path: str) -> list[Any] | None:
        if (found := self._host.stat(path)) is None:
            return None
        status = status_of(found, os.readlink(self._host.at(path)) if stat.S_ISLNK(found.st_mode) else "")
        if path in self._real_modes:
            status[0] = stat.S_IFDIR | self._real_modes[path]
        return status

    def _read(self, folder: str, roots: Sequence[str]) -> _LoggedWrites:
        with open(content.open_saved(f"{folder}/{LOG}"), "rb") as file:
            header, *events = undo_log.read_events(file.read())
        log, name = _LoggedWrites(header), partial(_name_of, self._whole(""), roots)
        for kind, *fields in events:
            with suppress(ValueError, LookupError, TypeError):
                if kind == UNSAVED:
                    log.unsaved[fields[0] and name(fields[0])] = None
                elif kind == CLOSED:
                    touch = log.touches[name(fields[0])][-1]
                    touch.is_open, touch.left = False, fields[1]
                elif kind == AGAIN:
                    touch = log.touches[name(fields[1])][-1]
                    touch.is_open, touch.last = True, int(fields[0])
                else:
                    at, path, status, copy = fields
                    copy = f"{folder}/{copy}" if copy and _COPY_NAME.fullmatch(copy) else None
                    log.touches.setdefault(name(path), []).append(Touch(int(at), int(at), _node(status), copy))
        return log

    def _close_what_others_wrote(self, log: _LoggedWrites, died: int) -> None:
        """What happened to an open path after its lane's death was not the call's doing."""
        for path, (*_, touch) in log.touches.items():
            found = self._host.stat(path) if touch.is_open else None
            if found and not stat.S_ISDIR(found.st_mode) and found.st_ctime_ns > died:
                touch.is_open, touch.left = False, _UNKNOWN

    def _save_open_paths(self, log: _LoggedWrites, folder: str) -> None:
        """A file that is open can be written with no system call that we see, so it is saved again now."""
        for path, (*_, touch) in log.touches.items():
            if touch.is_open:
                untouched = _is_untouched(touch, _node(self._status(path)))
                touch.successor = replace(touch) if untouched else self.touch(path, folder)

    def _start_anew(self, folder: str, log: _LoggedWrites, since: int) -> None:
        events: list[Any] = [log.header | {"since": since}, *([UNSAVED, self._whole(path)] for path in log.unsaved)]
        needed = {LOG}
        for path, (*_, touch) in log.touches.items():
            if successor := touch.successor:
                needed.add(name := os.path.basename(successor.copy or ""))
                events.append([undo_log.BEFORE, since, self._whole(path), _status(successor.before), name])
        write_atomically(f"{folder}/{LOG}", "\n".join(map(json.dumps, events)).encode(), durable=False)
        for name in set(os.listdir(folder)) - needed:
            os.unlink(f"{folder}/{name}")

    def _whole(self, path: str) -> str:
        """A path as the lane has it."""
        return self._history.alias.in_lane(os.path.normpath(os.path.join(self._history.workspace, path)))


def with_missing_folders(host: NoFollowDir, paths: Iterable[str]) -> Iterator[str]:
    """The paths, and those folders above them that a tool would have to make."""
    for path in paths:
        yield path
        while (path := path.rpartition("/")[0]) and not host.stat(path):
            yield path


def _call_file(history: ChangeHistory, call_id: str) -> Path:
    return history.logs / f"{call_id}.call"


def _name_of(workspace: str, roots: Sequence[str], path: str) -> str:
    """A logged path as entries have it. Raises `ValueError` for one that the lane has no business with."""
    if os.path.normpath(path) != path or "\0" in path or not covered(path, roots):
        raise ValueError(path)
    if path.startswith(workspace + "/"):
        return path[len(workspace) + 1 :]
    return "" if path == workspace else os.path.relpath(path, workspace)


def _node(status: Sequence[Any] | None) -> Node | None:
    if status is None:
        return None
    mode, size, mtime, inode, ctime, links, *owner, blocks = map(int, status[:-1])
    kind = _KINDS.get(stat.S_IFMT(mode), NodeType.SPECIAL)
    uid, gid = (-1 if number == _UNMAPPED else number for number in owner)
    links = links if kind is NodeType.FILE else 1
    return Node(kind, stat.S_IMODE(mode), size, mtime, ctime, inode, links, uid, gid, blocks * 512, str(status[-1]))


def _status(node: Node | None) -> list[Any] | None:
    if node is None:
        return None
    mode = node.mode | next((bits for bits, kind in _KINDS.items() if kind is node.kind), stat.S_IFIFO)
    times, target = (node.mtime, node.inode, node.ctime), "" if is_file(node) else node.content
    return [mode, node.size, *times, node.links, node.uid, node.gid, node.used // 512, target]


def _is_untouched(touch: Touch, now: Node | None) -> bool:
    """Whether a path's times prove that it is as it was. Two writes within one tick of the clock may share theirs."""
    was = touch.before
    return bool(was and now and was.identity == now.identity and was.ctime == now.ctime < touch.first - _CLOCK_TICK)


def _essence(node: Node | None) -> object:
    """Equal for two nodes between which there is no change."""
    if node is None:
        return None
    return node.kind, node.mode, node.content or (node.identity if is_file(node) else None)
