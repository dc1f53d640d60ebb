"""Tells what a sandbox's write lanes cannot have made, from the times at which they wrote.

The user and their programs work in the workspace at the same time as the lanes, and inotify does not say who made a
file. Without this module, the quarantine would move away the user's own new files.

Theory of operation. Each write lane's runner records the intervals in which its commands made a name or opened a file
for writing (`runner/monitor.py`). A file's birth and its last change are stamped by the kernel, and no command can set
them. If no lane wrote between the two, somebody else made the file. Whenever that cannot be shown, the answer is that
a lane may have made it.

The records are kept in a folder that the sandbox holds a lock on. If it is killed, the next sandbox finds the folder
unlocked, and inspects what its lanes left.
"""

import json
import os
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from sandbox import places
from sandbox.fs import nofollow, system
from sandbox.fs.files import locked, try_lock, write_atomically
from sandbox.fs.paths import covered, is_folder, names_in, parents, status, within
from sandbox.fs.system import identity
from sandbox.lanes.plan import Mode, Mount
from sandbox.runner.protocol import INTERVAL, MAX_INTERVALS, RECORD, UNFINISHED
from sandbox.runner.undo_log import READY, UNDO_LOGS

MAX_FOLDER_ENTRIES = 1000
"""How much of a new folder is examined. A larger one counts as changed just now."""

_SECOND = 1_000_000_000
_HEARTBEAT_SLACK = 600_000_000
"""Nanoseconds for which a lane may have gone on after it last touched its record."""


class ActivityRecord:
    """The file in which one write lane's runner records when its commands wrote.

    The lane gets it through a second name in a mounted folder. That name is removed before any command runs, so only
    the runner can write to it. The folder in which it saves files for undo is moved out of there in the same way.
    """

    def __init__(self, mounted_folder: Path, boot_id: bytes, undo_logs: Path) -> None:
        self._mounted_folder = mounted_folder
        self.path = mounted_folder.with_suffix(".record")
        self.mount = Mount(str(mounted_folder), os.path.dirname(RECORD), Mode.WRITE)
        self.boot_id = boot_id
        """Tells the runner whether it has our kernel, and so our clock."""
        self.ended: int | None = None
        self._offered_logs, self._logs = mounted_folder / os.path.basename(UNDO_LOGS), undo_logs
        self.undo_logs: Path | None = None
        """Where the runner saves files for undo, once it has started. None if it cannot."""

    def create(self) -> None:
        """A new record says that the lane is writing all the time, until the runner knows better."""
        offered = self._mounted_folder / os.path.basename(RECORD)
        offered.write_bytes(INTERVAL.pack(time.time_ns(), UNFINISHED).ljust(MAX_INTERVALS * INTERVAL.size, b"\0"))
        os.link(offered, self.path)
        self._offered_logs.mkdir()
        self._unlock = weakref.finalize(self, locked(self._offered_logs).release)

    def withdraw(self) -> None:
        """Remove the lane's name for the file. Call once the runner has opened it, and before any command runs."""
        if (self._offered_logs / READY).exists():
            self._logs.parent.mkdir(parents=True, exist_ok=True)
            self.undo_logs = self._offered_logs.rename(self._logs)
        nofollow.remove(str(self._mounted_folder))

    def end(self) -> None:
        """Call once the lane is dead."""
        self.ended = time.time_ns()
        with suppress(OSError):
            os.utime(self.path)
            self.withdraw()
        self._unlock()


class Activity:
    """The records of one sandbox. Nothing is on disk before a write lane is first used."""

    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        self._folder: Path | None = None
        self._records: dict[Path, ActivityRecord] = {}
        self.known_since = time.time_ns()
        """What the lanes did before this time is not on record."""

    def new_record(self) -> ActivityRecord:
        undo_logs = places.workspace_state_dir(self._workspace) / "changes" / "logs" / os.urandom(8).hex()
        record = ActivityRecord(
            Path(tempfile.mkdtemp(dir=self._made_folder())), system.boot_id() or b"unknown", undo_logs
        )
        record.create()
        self._records = {**self._records, record.path: record}
        return record

    def forget_ended(self) -> None:
        """Drop the records of dead lanes. Call it only when all that they made has been inspected."""
        for record in [record for record in self._records.values() if record.ended]:
            self.known_since = max(self.known_since, record.ended or 0)
            self._records = {path: other for path, other in self._records.items() if other is not record}
            record.path.unlink(missing_ok=True)

    def save(self, state: dict[str, Any]) -> None:
        """Keep `state` for the sandbox that finds this one dead."""
        saved = json.dumps({"format": 1, "known_since": self.known_since, "state": state})
        write_atomically(self._made_folder() / "state", saved.encode(), durable=False)

    def close(self) -> None:
        if self._folder:
            with suppress(OSError):
                nofollow.remove(str(self._folder))
            self._unlock()

    def rules_out(self, path: str, absent_at: int = 0) -> bool:
        """Whether no lane can have made, written or moved this path. `absent_at` is when it was not yet there."""
        born, changes = _birth(path), self._change_times(path)
        if not changes or covered(path, system.remote_mounts()):  # a server's clock is not ours
            return False
        last = max(changes)
        if last % (_SECOND // 100) == 0:  # this file system rounds its times down
            last += 2 * _SECOND
        return not self._wrote_between(max(born, absent_at), last)

    def _wrote_between(self, first: int, last: int) -> bool:
        """Whether a lane may have written between these times. It is true of any time that is not on record."""
        if first < self.known_since or not self._ends():
            return True
        for path, ended in self._ends().items():
            intervals = list(INTERVAL.iter_unpack(path.read_bytes()))
            oldest = min(intervals)[0]  # 0 until the ring is full
            if first < oldest or any(start <= last and first <= min(end, ended) for start, end in intervals):
                return True
        return False

    def _ends(self) -> dict[Path, int]:
        """For each record's file, when its lane ended."""
        return {path: record.ended or UNFINISHED for path, record in self._records.items()}

    def _change_times(self, path: str) -> list[int]:
        """When the path, what it holds, and the folders that it can have moved with last changed."""
        above = (folder for folder in parents(path) if not within(self._workspace, folder))
        inside = list(islice(_entries(path), MAX_FOLDER_ENTRIES + 1))
        found = [status(entry) for entry in (path, *above, *inside)]
        if None in found or len(inside) > MAX_FOLDER_ENTRIES:
            return [time.time_ns()] if found[0] else []
        return [entry.st_ctime_ns for entry in found if entry]

    def _made_folder(self) -> Path:
        if self._folder is None:
            root = _root(self._workspace)
            root.mkdir(exist_ok=True)
            folder = Path(os.path.realpath(tempfile.mkdtemp(dir=root)))
            self._unlock = weakref.finalize(self, locked(folder).release)
            self._folder = folder
        return self._folder


class AbandonedActivity(Activity):
    """The records of a sandbox that died."""

    def __init__(self, workspace: str, saved: dict[str, Any], lane_ends: dict[Path, int]) -> None:
        super().__init__(workspace)
        self.state: dict[str, Any] = saved["state"]
        self.known_since = saved["known_since"]
        self._lane_ends = lane_ends

    def rules_out(self, path: str, absent_at: int = 0) -> bool:
        """Also true of an older file that somebody has moved here since the death."""
        born, died = _birth(path), max(self._lane_ends.values(), default=0)
        touched = any(self.known_since <= change <= died for change in self._change_times(path))
        made = self.known_since <= born <= died and self._wrote_between(born, born)
        return super().rules_out(path) or not (touched or made)

    def _ends(self) -> dict[Path, int]:
        return self._lane_ends


def abandoned(workspace: str) -> Iterator[AbandonedActivity]:
    """The records of each sandbox that died in this workspace. They are removed once the caller has dealt with them."""
    for folder in (_root(workspace) / name for name in names_in(str(_root(workspace)))):
        with suppress(FileNotFoundError):
            # Until the state is there, the folder's owner may not have taken the lock.
            if (folder / "state").exists() and (lock := try_lock(folder)):
                with lock:
                    with suppress(ValueError):  # the machine lost power before the state was on disk
                        saved = json.loads((folder / "state").read_bytes())
                        ends = {path: path.stat().st_mtime_ns + _HEARTBEAT_SLACK for path in folder.glob("*.record")}
                        yield AbandonedActivity(workspace, saved, ends)
                    nofollow.remove(str(folder))


def _root(workspace: str) -> Path:
    return places.workspace_state_dir(workspace) / "activity"


def _birth(path: str) -> int:
    """When the path was created, or 0 where the file system keeps no such time. A folder's identity tells which."""
    folder, found = identity(os.path.dirname(path)), identity(path)
    if folder and found and isinstance(folder.birth, tuple) and isinstance(found.birth, tuple):
        return int(found.birth[0] * _SECOND + found.birth[1])
    return 0


def _entries(folder: str) -> Iterator[str]:
    for above, folders, files in os.walk(folder) if is_folder(folder) else ():
        yield from (f"{above}/{name}" for name in (*folders, *files))
