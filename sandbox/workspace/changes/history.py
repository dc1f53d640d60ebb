"""What is stored of a workspace's changes, in format 1.

held/ID/                       waits for an answer
done/TIME-BYTES-STATE-ID/      TIME is in nanoseconds
    record.json
    after/, before/, indexes/  copies, named by `content.saved`. The last are of git's index as the call left it.
checkpoints/ID                 a point in time, as JSON
logs/                          what is being saved for calls that still run: see `write_log`
direct, direct.old             a line for each call that may have written with no copies kept: TIME ID CHANGED
journal                        exists while the workspace is being changed

Records are only ever added. STATE is `applied` for a call's own changes, `rewind`, or `undo`, whose ID is followed by a
dot and the call that it took back. An `incidental` record has only caches and the like, and matters only to a rewind. A
job has several records. Releases up to 0.3 kept no record of an undo, but renamed the call's to `undone`.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import time
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from sandbox import places
from sandbox.errors import ChangeError
from sandbox.fs import nofollow
from sandbox.fs.alias import Alias
from sandbox.fs.files import replacing, write_atomically
from sandbox.fs.paths import is_folder
from sandbox.fs.system import identity
from sandbox.model import Change, ChangeKind, Note, Remedy, Role
from sandbox.text import visible
from sandbox.workspace.changes import content
from sandbox.workspace.changes.entries import PathChange, Retime, load_entries
from sandbox.workspace.origin import WorkspaceOrigin

VERSION = 1
BEFORE, AFTER, INDEXES = "before", "after", "indexes"
HELD, APPLIED, UNDONE, DIRECT = "held", "applied", "undone", "direct"
UNDO, REWIND, INCIDENTAL = "undo", "rewind", "incidental"
MAX_RECORDS = 2000
MAX_CHECKPOINTS = 2000
MAX_NAME = 200

RECORD = "record.json"
_CHECKPOINTS = "checkpoints"
_ID = re.compile(r"[\w-]{1,100}", re.ASCII)
_DONE = re.compile(r"(\d+)-(\d+)-(applied|undone|undo|rewind|incidental)-([^.]+)(?:\.(.+))?")
_DIRECT_LINE = re.compile(r"^(\d+) (\S+) ([01])$", re.MULTILINE)
RUN_START = "start of the run"
_LARGE = 64 << 10
_MAX_DIRECT_BYTES = 1 << 19
_RECORD_FIELDS = ("entries", "retimes", "started", "project", "state", "target", "times")
_CHANGE_FIELDS = ("path", "kind", "diff", "detail", "added", "removed", "folder", "protected", "points_outside",
                  "role", "group", "discards", "packages")  # fmt: skip


def journal_path(workspace: str) -> Path:
    """The file exists while the workspace is being changed, and after a process died in the midst of that."""
    return places.workspace_state_dir(workspace) / "changes" / "journal"


class ProjectIdentity(NamedTuple):
    """Tells a project from another that takes its path later. Device numbers change between boots, and are left out."""

    folder: str
    git: str
    """Each is an inode with its time of birth, or empty if there is no such folder."""

    @classmethod
    def at(cls, workspace: str) -> ProjectIdentity:
        found = (identity(path) if is_folder(path) else None for path in (workspace, f"{workspace}/.git"))
        return cls(*(f"{folder.inode} {folder.birth}" if folder else "" for folder in found))


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A point in a workspace's history, to compare with or to go back to."""

    id: str
    name: str | None
    time: float
    """Seconds since the epoch."""
    run: str = ""


@dataclass(frozen=True, slots=True)
class ChangeRecord:
    """What one call changed: the content of a `record.json`."""

    entries: tuple[PathChange, ...]
    retimes: tuple[Retime, ...]
    changes: tuple[Change, ...]
    started: int
    """When the call began."""
    project: ProjectIdentity | None
    """None in a record of release 0.2, which stored neither this nor `started`."""
    state: str = APPLIED
    """What the record becomes once its changes are made."""
    target: str = ""
    """The call or the checkpoint that an undo or a rewind is about."""
    notes: tuple[Note, ...] = ()
    """What to tell whoever applies it."""
    times: Mapping[str, int] = field(default_factory=dict)
    """When each path was first written, for a call that ran beside others. Otherwise the record's own time counts."""
    digest: str = ""
    """The hash of all the above, and so of the new content too. It and `size` are known once the record is saved."""
    size: int = 0

    def save(self, folder: Path) -> ChangeRecord:
        stored = {name: getattr(self, name) for name in _RECORD_FIELDS}
        stored["changes"] = [[getattr(change, name) for name in _CHANGE_FIELDS] for change in self.changes]
        stored["notes"] = [(note.text, note.remedy) for note in self.notes]
        data = json.dumps({"version": VERSION} | stored).encode()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(folder / RECORD, data, durable=False)
        return replace(self, digest=hashlib.sha256(data).hexdigest(), size=len(data))

    @classmethod
    def load(cls, folder: Path) -> ChangeRecord | None:
        try:
            data = (folder / RECORD).read_bytes()
            stored = json.loads(data)
            check_version(stored, folder)
            return cls(
                load_entries(stored["entries"]),
                tuple(Retime(*row) for row in stored["retimes"]),
                tuple(map(_load_change, stored["changes"])),
                stored.get("started") or (folder / RECORD).stat().st_ctime_ns,
                ProjectIdentity(*stored["project"]) if stored.get("project") else None,
                stored.get("state", APPLIED),
                stored.get("target", ""),
                tuple(Note(text, remedy and Remedy(remedy)) for text, remedy in stored.get("notes", ())),
                stored.get("times", {}),
                hashlib.sha256(data).hexdigest(),
                len(data),
            )
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ChangeError(f"The record in {folder} cannot be read: {error}") from error


def _load_change(row: Sequence[Any]) -> Change:
    """A row from an earlier release is shorter."""
    stored = dict(zip(_CHANGE_FIELDS, row, strict=False))
    stored |= {"kind": ChangeKind(stored["kind"]), "role": Role(stored.get("role", Role.FILE))}
    return Change(**stored)


def check_version(stored: Mapping[str, Any], place: Path) -> None:
    if stored["version"] > VERSION:
        raise ChangeError(f"{place} has format {stored['version']}, from a newer release. Upgrade sandbox to use it.")


class PastCall(NamedTuple):
    """A call that changed the workspace, or may have."""

    time: int
    size: int
    state: str
    id: str
    target: str = ""
    """The call that an undo took back."""
    changed: bool = True


class ChangeHistory:
    """The records of one workspace. It takes no lock: whoever changes them holds the store's."""

    def __init__(self, workspace: str) -> None:
        self.workspace = workspace

    @cached_property
    def root(self) -> Path:
        root = journal_path(self.workspace).parent
        for name in (HELD, "done", "logs", _CHECKPOINTS):
            (root / name).mkdir(parents=True, exist_ok=True)
        return root

    @cached_property
    def alias(self) -> Alias:
        """A lane's log has the paths as that lane knows them."""
        return WorkspaceOrigin.of(self.workspace).alias(self.workspace)

    @cached_property
    def logs(self) -> Path:
        return self.root / "logs"

    @cached_property
    def _direct(self) -> str:
        return str(self.root / DIRECT)

    def held(self, call_id: str) -> Path:
        if not _ID.fullmatch(call_id):
            raise ChangeError(f"{visible(call_id, one_line=True)!r} is not the id of a call.")
        return self.root / HELD / call_id

    def folder(self, past: PastCall) -> Path:
        name = f"{past.time}-{past.size}-{past.state}-{past.id}"
        return self.root / "done" / (f"{name}.{past.target}" if past.target else name)

    def load(self, past: PastCall) -> ChangeRecord | None:
        return ChangeRecord.load(self.held(past.id) if past.state == HELD else self.folder(past))

    def record(self, past: PastCall) -> ChangeRecord:
        if past.state == DIRECT:
            raise ChangeError(f"Call {past.id} ran with no copies kept, so it has no diff.")
        if (record := self.load(past)) is None:
            raise ChangeError(f"The record of call {past.id} is gone.")
        return record

    def is_of_this_project(self, record: ChangeRecord, made: int) -> bool:
        """False if the workspace's folder, or its `.git`, has been replaced since `made`, other than by a call."""
        if record.project is None:
            folder = identity(self.workspace)
            return not (folder and isinstance(folder.birth, tuple) and folder.birth > divmod(made, 10**9))
        now = ProjectIdentity.at(self.workspace)
        if record.project.folder != now.folder:
            return False
        later = (self.record(past) for past in self.done() if past.time >= made)
        return record.project.git in ("", now.git) or any(e.path == ".git" for other in later for e in other.entries)

    def diff(self, call_id: str | None = None) -> tuple[str, tuple[Change, ...]]:
        """The whole id and the changes of a call that is held or past. By default, the one that undo would take."""
        waiting = [PastCall(0, 0, HELD, name, changed=False) for name in os.listdir(self.root / HELD)]
        past = self.find(call_id, waiting)
        parts = [part for part in self.done() if part.id == past.id] or [past]
        return past.id, tuple(change for part in parts for change in self.record(part).changes)

    def find(self, call_id: str | None, others: Iterable[PastCall] = (), running: Container[str] = ()) -> PastCall:
        """The last record of the call whose id starts with `call_id`.

        With none, it is the last one that stands, other than of the jobs that are `running`.
        """
        calls = [*self.done(), *self.ran_directly(), *others]
        if call_id is None:
            ended = still_standing(past for past in calls if past.id not in running)
            if standing := [past for past in ended if past.changed and past.state != UNDO]:
                return max(standing)
            raise ChangeError("No call's changes stand in this workspace, so there is nothing to undo or show.")
        found = [past for past in calls if past.id == call_id] or [p for p in calls if p.id.startswith(call_id)]
        shown = visible(call_id, one_line=True)
        if not found or not call_id:
            raise ChangeError(
                f"No changes are on record for call {shown}. It changed nothing, belongs to another workspace, "
                "or is past the policy's `undo` limits."
            )
        if len({past.id for past in found}) > 1:
            raise ChangeError(f"More than one call's id starts with {shown}. Give more of it.")
        return max(found, key=lambda past: (past.state != DIRECT, past.time))

    def done(self) -> list[PastCall]:
        """The records of changes that were made, oldest first."""
        rows = (match.groups("") for match in map(_DONE.fullmatch, os.listdir(self.root / "done")) if match)
        return sorted(
            PastCall(int(at), int(size), state, name, target, state != INCIDENTAL)
            for at, size, state, name, target in rows
        )

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        data = json.dumps({"version": VERSION} | asdict(checkpoint)).encode()
        with replacing(self.root / _CHECKPOINTS / checkpoint.id, durable=False) as draft:
            Path(draft).write_bytes(data)
            os.utime(draft, (checkpoint.time, checkpoint.time))  # Pruning then need not read it.

    def has_checkpoint(self, checkpoint_id: str) -> bool:
        return os.access(self.root / _CHECKPOINTS / checkpoint_id, os.F_OK)

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first. All that has changed since each is still on record."""
        found = []
        for path in (self.root / _CHECKPOINTS).glob("[!.]*"):
            with suppress(FileNotFoundError, ValueError):  # After a power cut it may be empty.
                stored = json.loads(path.read_bytes())
                check_version(stored, path)
                found.append(Checkpoint(stored["id"], stored["name"], stored["time"], stored["run"]))
        return sorted(found, key=lambda checkpoint: checkpoint.time)

    def moment(self, point: str | None) -> tuple[str, int]:
        """The whole id and the time of a checkpoint, by its id or name, or of the moment before a call's changes."""
        if point is None:
            return "start", 0
        checkpoints = self.checkpoints()
        marks = {mark.id: int(mark.time * 1e9) for mark in checkpoints}
        times = {past.id: past.time - 1 for past in reversed(self.done())} | marks
        found = named_point(point, times, [mark.id for mark in checkpoints if mark.name == point])
        return found, times[found]

    def add_direct(self, call_id: str, changed: bool) -> None:
        fd = os.open(self._direct, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(fd, f"{time.time_ns()} {call_id} {changed:d}\n".encode())
            if os.lseek(fd, 0, os.SEEK_CUR) > _MAX_DIRECT_BYTES:
                os.rename(self._direct, self._direct + ".old")
        finally:
            os.close(fd)

    def prune(self, size: int, age: float, expiry: float) -> int:
        """Drop what is past its limit, oldest first, and return the bytes that are left to use."""
        now = time.time_ns()
        for folder in (self.root / HELD).iterdir():
            with suppress(FileNotFoundError):
                if now - max(place.stat().st_mtime_ns for place in (folder, *folder.iterdir())) > expiry * 1e9:
                    nofollow.remove(folder)
        if (excess := sum(past.size for past in self.done()) - size) > 0:
            points = self.checkpoints()
            self._drop_large_copies(self.done(), excess, [point.time * 1e9 for point in points])
            # Earlier runs may go whole. In the latest, a few large files must not cost the way back for all the others.
            starts = [point for point in points if point.name == RUN_START] or points
            start = max((point.time * 1e9 for point in starts), default=now)
            latest = [past for past in self.done() if past.time > start]
            if (excess := sum(past.size for past in latest) - size) > 0:
                self._drop_large_copies(latest, excess, None)
        expired = []
        for rank, past in enumerate(reversed(self.done())):
            size -= past.size
            if (size < 0 and rank > 0) or rank >= MAX_RECORDS or now - past.time > age * 1e9:
                expired.append(past)
        # A checkpoint goes first, so that none is left to which only part of the way back is known.
        earliest = max([now - age * 1e9, *(past.time for past in expired)])
        marks = sorted((path.stat().st_mtime_ns, path) for path in (self.root / _CHECKPOINTS).glob("[!.]*"))
        for rank, (made, path) in enumerate(reversed(marks)):
            if made < earliest or rank >= MAX_CHECKPOINTS:
                path.unlink()
        for past in reversed(expired):
            nofollow.remove(self.folder(past))
        return max(size, 0)

    def _drop_large_copies(self, records: list[PastCall], excess: int, marks: list[float] | None) -> None:
        """Free some bytes by dropping large copies, oldest first: those that no checkpoint in `marks` needs, or any.

        A rewind needs only the first copy of a path after its checkpoint. Without this, a few builds would push a run's
        own start out of the history.
        """
        seen = set[str]()
        for past in records[:-1]:
            while marks and marks[0] < past.time:
                del marks[0]
                seen.clear()
            folder, freed = self.folder(past), 0
            with suppress(ChangeError):  # A damaged record is dropped whole when its turn comes.
                for path, before, _ in self.record(past).entries:
                    if (marks is None or path in seen) and before and before.size >= _LARGE:
                        with suppress(FileNotFoundError):
                            os.unlink(content.saved(str(folder / BEFORE), path))
                            freed += content.room_for(before.size, before.used)
                    seen.add(path)
            folder.rename(self.folder(past._replace(size=max(past.size - freed, 0))))
            if (excess := excess - freed) <= 0:
                return

    def ran_directly(self) -> list[PastCall]:
        """The calls that may have written with no copies kept."""
        text = ""
        for name in (self._direct + ".old", self._direct):
            with suppress(FileNotFoundError):
                text += Path(name).read_text(errors="replace")
        lines = _DIRECT_LINE.findall(text)
        return [PastCall(int(at), 0, DIRECT, name, changed=changed == "1") for at, name, changed in lines]


def still_standing(records: Iterable[PastCall]) -> list[PastCall]:
    """Those that no undo has taken back, oldest first. An undo that was itself undone does not count."""
    standing, taken_back = [], set()
    for past in sorted(records, reverse=True):
        if past.state != UNDONE and past.id not in taken_back:
            standing.append(past)
            taken_back.add(past.target)
    return standing[::-1]


def named_point(point: str, ids: Collection[str], of_that_name: Sequence[str]) -> str:
    """The id that a caller means: that very one, the latest checkpoint of that name, or the one that starts so."""
    found = [point] if point in ids else of_that_name[-1:] or [id for id in ids if point and id.startswith(point)]
    shown = visible(point[:MAX_NAME], one_line=True)
    if len(found) > 1:
        raise ChangeError(f"More than one id starts with {shown}. Give more of it.")
    if not found:
        raise ChangeError(
            f"There is no checkpoint or call {shown!r} in this workspace's history, "
            "or it is past the policy's `undo` limits. `sandbox history` lists them."
        )
    return found[0]
