"""The calls of one sandbox whose writes a lane is logging, from their start to the end of their last process."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from threading import RLock

from sandbox.errors import SandboxError
from sandbox.fs import nofollow
from sandbox.fs.files import FileLock
from sandbox.lanes.lane import LiveLane
from sandbox.lanes.pool import LanePool
from sandbox.model import Note
from sandbox.text import first_few, size
from sandbox.workspace.changes.change_store import ChangeStore, Written
from sandbox.workspace.changes.write_log import remove_ended_lanes
from sandbox.workspace.mounts.activity import ActivityRecord

_MEASURE_EVERY = 600.0
"""Seconds for which the workspace's size counts as known. If it has grown since, a strict call still loses nothing."""


class LoggedCalls:
    """Thread-safe. `note` is told of what a job could not save."""

    def __init__(self, lanes: LanePool, store: Callable[[], ChangeStore], note: Callable[[Note], object]) -> None:
        self._lanes, self._store, self._note = lanes, store, note
        self._lock = RLock()
        self._open: dict[str, tuple[FileLock, str, bool]] = {}
        """By call: the lock that shows that we live, the command, and whether it is strict."""
        self._too_large: dict[str, str] = {}
        """The commands that a lane has refused something, and what."""
        self._lanes_can_log, self._used = True, False
        self._measured: tuple[float, int, bool] | None = None

    @property
    def lanes_can_log(self) -> bool:
        """A kernel that cannot hold system calls shows only once a write lane has started."""
        return self._lanes_can_log and not self._lanes.policy.runtime and self._lanes.backend.on_this_kernel

    def why_too_large(self, command: str, *, measure: bool) -> str | None:
        """A warning, if a command's changes might not be kept. To `measure` takes a walk, so it is for prompts."""
        if command in self._too_large or measure:
            store = self._store()
            limit = f"the {size(store.room)} of `undo.size`"
            if command in self._too_large:
                return f"Its change to {self._too_large[command]} cannot be undone, as no copy fits into {limit}"
            if not self._measured or self._measured[0] < time.monotonic() or self._measured[1] != store.room:
                over = nofollow.usage(store.history.workspace, store.room) > store.room
                self._measured = time.monotonic() + _MEASURE_EVERY, store.room, over
            if self._measured[2]:
                return f"If it replaces more than {limit}, the rest cannot be undone"
        return None

    def begin(self, lane: LiveLane, call_id: str, command: str, strict: bool) -> bool:
        """Have the lane's next command logged. False if it cannot be."""
        record = lane.write_log
        folder = record.undo_logs if isinstance(record, ActivityRecord) else None
        self._lanes_can_log, self._used = folder is not None, True
        if folder is not None:
            self._open[call_id] = self._store().begin_log(folder, call_id, strict), command, strict
        return folder is not None

    def end(self, call_id: str, *, as_job: bool = False) -> Written:
        """Put all that a call wrote into the history. Only the first time counts."""
        with self._lock:
            if call_id not in self._open:
                return Written()
            lock, command, strict = self._open.pop(call_id)
            with lock:
                written = self._store().end_log(call_id, as_job=as_job)
        if written.unsaved and strict:
            self._too_large[command], self._measured = _listed(written.unsaved), None
        return written

    def end_job(self, call_id: str) -> None:
        """Nobody waits for this. If it fails, the log stays for the next look at the history."""
        strict = call_id in self._open and self._open[call_id][2]
        with suppress(SandboxError, OSError):
            if unsaved := self.end(call_id, as_job=True).unsaved:
                self._note(Note(f"From a background job: {unsaved_note(unsaved, strict).text}"))

    def close(self) -> None:
        """Call it once the lanes have ended."""
        with self._lock:
            for call_id in list(self._open):
                self.end_job(call_id)
        if self._used:
            with suppress(OSError):
                remove_ended_lanes(self._store().history)


def unsaved_note(paths: tuple[str, ...], strict: bool) -> Note:
    if not strict:
        return Note(f"No copy of {_listed(paths)} could be kept within `undo.size`, so that part cannot be undone.")
    return Note(
        f"The sandbox kept the command from changing {_listed(paths)} (Disk quota exceeded), as no copy for undo could "
        "be kept within `undo.size`. Make the same call again, and the user is asked."
    )


def _listed(paths: tuple[str, ...]) -> str:
    return first_few(path or "a file whose name could not be read" for path in paths)
