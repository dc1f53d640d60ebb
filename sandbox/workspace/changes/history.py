"""What is stored of a workspace's changes, in format 1.

held/ID/                       waits for an answer
done/TIME-BYTES-STATE-ID/      is `applied` or `undone`; TIME is in nanoseconds
    record.json, after/, before/    the copies are named by `content.saved`
direct, direct.old             a line for each call in the write lane: TIME ID CHANGED
journal                        exists while the workspace is being changed
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from sandbox import places
from sandbox.errors import ChangeError
from sandbox.fs import nofollow
from sandbox.fs.files import write_atomically
from sandbox.fs.linux import identity
from sandbox.fs.paths import is_folder
from sandbox.model import Change, ChangeKind
from sandbox.text import visible
from sandbox.workspace.changes.entries import PathChange, Retime, load_entries

VERSION = 1
BEFORE, AFTER = "before", "after"
HELD, APPLIED, UNDONE, DIRECT = "held", "applied", "undone", "direct"
MAX_RECORDS = 2000

RECORD = "record.json"
_ID = re.compile(r"[\w-]{1,100}", re.ASCII)
_DONE = re.compile(r"(\d+)-(\d+)-(applied|undone)-(.+)")
_DIRECT_LINE = re.compile(r"^(\d+) (\S+) ([01])$", re.MULTILINE)
_MAX_DIRECT_BYTES = 1 << 19
_CHANGE_FIELDS = ("path", "kind", "diff", "detail", "added", "removed", "folder", "protected", "points_outside")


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
class ChangeRecord:
    """What one call changed: the content of a `record.json`."""

    entries: tuple[PathChange, ...]
    retimes: tuple[Retime, ...]
    changes: tuple[Change, ...]
    started: int
    """When the call began."""
    project: ProjectIdentity | None
    """None in a record of release 0.2, which stored neither this nor `started`."""
    digest: str
    """The hash of all the above, and so of the new content too."""
    size: int

    @classmethod
    def save(
        cls,
        folder: Path,
        entries: tuple[PathChange, ...],
        retimes: tuple[Retime, ...],
        changes: tuple[Change, ...],
        started: int,
        project: ProjectIdentity,
    ) -> ChangeRecord:
        rows = [[getattr(change, name) for name in _CHANGE_FIELDS] for change in changes]
        stored = {"entries": entries, "retimes": retimes, "changes": rows, "started": started, "project": project}
        data = json.dumps({"version": VERSION} | stored).encode()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(folder / RECORD, data, durable=False)
        return cls(entries, retimes, changes, started, project, hashlib.sha256(data).hexdigest(), len(data))

    @classmethod
    def load(cls, folder: Path) -> ChangeRecord | None:
        try:
            data = (folder / RECORD).read_bytes()
            stored = json.loads(data)
            check_version(stored, folder)
            entries, retimes = load_entries(stored["entries"]), tuple(Retime(*row) for row in stored["retimes"])
            changes = tuple(Change(path, ChangeKind(kind), *rest) for path, kind, *rest in stored["changes"])
            started = stored.get("started") or (folder / RECORD).stat().st_ctime_ns
            project = ProjectIdentity(*stored["project"]) if "project" in stored else None
            return cls(entries, retimes, changes, started, project, hashlib.sha256(data).hexdigest(), len(data))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ChangeError(f"The record in {folder} cannot be read: {error}") from error


def check_version(stored: Mapping[str, Any], place: Path) -> None:
    if stored["version"] > VERSION:
        raise ChangeError(f"{place} has format {stored['version']}, from a newer release. Upgrade sandbox to use it.")


class PastCall(NamedTuple):
    """A call that changed the workspace, or may have."""

    time: int
    size: int
    state: str
    id: str
    changed: bool = True


class ChangeHistory:
    """The records of one workspace. It takes no lock: whoever changes them holds the store's."""

    def __init__(self, workspace: str) -> None:
        self._workspace = workspace

    @cached_property
    def root(self) -> Path:
        root = journal_path(self._workspace).parent
        for name in (HELD, "done"):
            (root / name).mkdir(parents=True, exist_ok=True)
        return root

    @cached_property
    def _direct(self) -> str:
        return str(self.root / DIRECT)

    def held(self, call_id: str) -> Path:
        if not _ID.fullmatch(call_id):
            raise ChangeError(f"{visible(call_id, one_line=True)!r} is not the id of a call.")
        return self.root / HELD / call_id

    def folder(self, past: PastCall) -> Path:
        return self.root / "done" / f"{past.time}-{past.size}-{past.state}-{past.id}"

    def record(self, past: PastCall) -> ChangeRecord:
        if past.state == DIRECT:
            raise ChangeError(f"Call {past.id} ran in the write lane, where no copies are kept, so it has no diff.")
        record = ChangeRecord.load(self.held(past.id) if past.state == HELD else self.folder(past))
        if record is None:
            raise ChangeError(f"The record of call {past.id} is gone.")
        return record

    def is_of_this_project(self, record: ChangeRecord, made: int) -> bool:
        """False if the workspace's folder, or its `.git`, has been replaced since `made`, other than by a call."""
        if record.project is None:
            folder = identity(self._workspace)
            return not (folder and isinstance(folder.birth, tuple) and folder.birth > divmod(made, 10**9))
        now = ProjectIdentity.at(self._workspace)
        if record.project.folder != now.folder:
            return False
        later = (self.record(past) for past in self.done() if past.time >= made)
        return record.project.git in ("", now.git) or any(e.path == ".git" for other in later for e in other.entries)

    def diff(self, call_id: str | None = None) -> tuple[str, tuple[Change, ...]]:
        """The whole id and the changes of a call that is held or past. By default, the one that undo would take."""
        waiting = [PastCall(0, 0, HELD, name, changed=False) for name in os.listdir(self.root / HELD)]
        past = self.find(call_id, waiting)
        return past.id, self.record(past).changes

    def find(self, call_id: str | None, others: Iterable[PastCall] = ()) -> PastCall:
        """The call whose id starts with `call_id`. With none, the latest call whose changes stand."""
        calls = [*self.done(), *self._ran_directly(), *others]
        if call_id is None:
            if standing := [past for past in calls if past.changed and past.state != UNDONE]:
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
        """The calls that were applied or undone, oldest first."""
        matches = map(_DONE.fullmatch, os.listdir(self.root / "done"))
        return sorted(PastCall(int(match[1]), int(match[2]), match[3], match[4]) for match in matches if match)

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
        for rank, past in enumerate(reversed(self.done())):
            size -= past.size
            if (size < 0 and rank > 0) or rank >= MAX_RECORDS or now - past.time > age * 1e9:
                nofollow.remove(self.folder(past))
        return max(size, 0)

    def _ran_directly(self) -> list[PastCall]:
        text = ""
        for name in (self._direct + ".old", self._direct):
            with suppress(FileNotFoundError):
                text += Path(name).read_text(errors="replace")
        return [PastCall(int(at), 0, DIRECT, name, changed == "1") for at, name, changed in _DIRECT_LINE.findall(text)]
