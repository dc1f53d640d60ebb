"""Reading calls from logs and bundles, and following a log as it grows.

Calls are read a page at a time. No transaction stays open between pages, so a slow reader never holds up a writer.
"""

from __future__ import annotations

import heapq
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Self

from sandbox.audit import database
from sandbox.audit.database import INTERRUPTED, RUNNING, LogFile, Record
from sandbox.audit.query.audited_call import INVALID, AuditedCall, fold
from sandbox.audit.query.filters import EVERYTHING, Filter, has_path, names_path
from sandbox.errors import AuditError
from sandbox.fs.files import stamp
from sandbox.places import state_dir, workspace_key

BUNDLE_SUFFIX = ".audit"
_NO_LIMIT = 1 << 62
_PAGE = 500
_FIRST_PAGE = 64
"""Enough for a screenful, so that the scan for one stops early."""


class Log(LogFile):
    """The calls in one log or bundle."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.before = _NO_LIMIT
        """Calls from this record on are left out, because a later copy of the same chain has them."""
        self.db.create_function("has_path", 2, has_path, deterministic=True)
        self.db.create_function("names_path", 2, names_path, deterministic=True)

    def entries(
        self, wanted: Filter = EVERYTHING, newest_first: bool = False, among: Iterable[int] | None = None
    ) -> Iterator[AuditedCall]:
        """`among` limits it to the calls that begin with those records."""
        test, values = wanted.sql()
        if among is not None:
            test += f" AND seq IN ({','.join(map(str, among))})"
        query = (
            f"SELECT seq, status, records FROM calls WHERE seq > ? AND seq < ? AND {test}"
            f" ORDER BY seq {'DESC' if newest_first else ''} LIMIT ?"
        )
        low, high, page = 0, self.before, min(_FIRST_PAGE, _PAGE)
        with self.reading():
            while True:
                rows = self.db.execute(query, (low, high, *values, page)).fetchall()
                for row in rows:
                    records, unfinished = self.read_call(*row)
                    entry = fold(records, unfinished) if records else None
                    if entry and (not wanted.statuses or entry.status in wanted.statuses):
                        yield entry
                if len(rows) < page:
                    return
                page = _PAGE
                low, high = (low, rows[-1][0]) if newest_first else (rows[-1][0], high)

    def latest_call(self) -> AuditedCall | None:
        return next(self.entries(newest_first=True), None)

    def counts(self, wanted: Filter) -> Counter[tuple[str, str, str]]:
        """Calls by tool, action and status. Only unfinished calls have to be read for this."""
        test, values = wanted.sql()
        query = (
            f"SELECT tool, action, status, count(*) FROM calls WHERE seq < ? AND status != ? AND {test}"
            " GROUP BY tool, action, status"
        )
        with self.reading():
            rows = self.db.execute(query, (self.before, database.OPEN, *values)).fetchall()
        found = Counter({(tool, action or INVALID, status): count for tool, action, status, count in rows})
        unfinished = tuple(each for each in (RUNNING, INTERRUPTED) if not wanted.statuses or each in wanted.statuses)
        if unfinished:
            entries = self.entries(replace(wanted, statuses=unfinished))
            found.update((entry.tool, entry.action or INVALID, entry.status) for entry in entries)
        return found


class Logs:
    """Several chains read as one, in order of time. Copies of one chain that overlap show each call once."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.logs: list[Log] = []
        try:
            for path in paths:
                self.logs.append(Log(path))
            longest_first = sorted(self.logs, key=lambda log: -log.head()[0])
            for index, shorter in enumerate(longest_first):
                seq, mark = shorter.head()
                for longer in longest_first[:index]:
                    if longer.hash_at(seq) == mark:
                        shorter.before = min(shorter.before, longer.first())
        except BaseException:
            self.close()
            raise

    @classmethod
    def of(cls, workspace: str) -> Self:
        return cls(log_of(workspace))

    def close(self) -> None:
        for log in self.logs:
            log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def entries(self, wanted: Filter = EVERYTHING, newest_first: bool = False) -> Iterator[AuditedCall]:
        streams = [log.entries(wanted, newest_first) for log in self.logs]
        return heapq.merge(*streams, key=attrgetter("time"), reverse=newest_first)

    def latest(self, wanted: Filter, count: int) -> list[AuditedCall]:
        """The last `count` calls, oldest first."""
        return list(islice(self.entries(wanted, newest_first=True), count))[::-1]

    def counts(self, wanted: Filter = EVERYTHING) -> Counter[tuple[str, str, str]]:
        return sum((log.counts(wanted) for log in self.logs), Counter())

    def policy(self, name: str) -> str | None:
        return next(filter(None, (log.policy(name) for log in self.logs)), None)


def latest_across(
    paths: Iterable[Path], wanted: Filter, count: int
) -> tuple[list[tuple[Path, AuditedCall]], list[str]]:
    """The last `count` calls of any number of live logs, newest first, each with its log, and why any was unreadable.

    Only one is open at a time. The busiest come first, so that the others have little left that is late enough.
    """
    found: list[tuple[Path, AuditedCall]] = []
    problems = []
    for path in sorted(paths, key=last_written, reverse=True):
        try:
            with Log(path) as log:
                found += ((path, call) for call in islice(log.entries(wanted, newest_first=True), count))
        except AuditError as error:
            problems.append(str(error))
        found = heapq.nlargest(count, found, key=lambda each: each[1].time)
        if len(found) == count:
            wanted = replace(wanted, since=found[-1][1].time)
    return found, problems


def last_written(log: Path) -> float:
    """Seconds since the epoch, or 0 if there is no log. A reader leaves an empty write-ahead file, which is no sign."""
    return max((file.mtime_ns / 1e9 for file in (stamp(log), stamp(f"{log}-wal")) if file and file.size), default=0)


def log_of(workspace: str) -> list[Path]:
    """Empty before the workspace's first call."""
    return [path] if (path := database.log_path(workspace)).exists() else []


def every_log() -> list[Path]:
    return sorted(state_dir().glob(f"workspaces/*/{database.FILE_NAME}"))


def workspace_of(path: Path) -> str | None:
    """The workspace whose live log this is. None if the log has no call to tell by, or cannot be read."""
    with suppress(FileNotFoundError):
        return os.fsdecode(database.replica_file(path).read_bytes())
    with suppress(AuditError), Log(path) as log:
        latest = log.latest_call()
        if latest and workspace_key(latest.workspace) == path.parent.name:
            return latest.workspace
    return None


def bundles(names: Sequence[str]) -> list[Path]:
    """A folder stands for the bundles in it and below it."""
    found: list[Path] = []
    for path in map(Path, names):
        inside = sorted(path.rglob(f"*{BUNDLE_SUFFIX}")) if path.is_dir() else [path]
        if not inside:
            raise AuditError(f"There are no *{BUNDLE_SUFFIX} bundles in {path}.")
        found += inside
    return found


class Follower:
    """Reports calls whose status changes from now on. The log need not exist yet, and may be started anew."""

    def __init__(self, path: Path, wanted: Filter = EVERYTHING, from_start: bool = False) -> None:
        self._path, self._wanted = path, wanted
        self._log: Log | None = None
        self._inode = self._cursor = 0
        self._running: set[int] = set()
        if not from_start and (log := self._current()):
            with log.reading(), database.transaction(log.db, "DEFERRED"):
                self._cursor = log.head()[0]
                self._running = {entry.record for entry in log.entries(Filter(statuses=(RUNNING,)))}

    @classmethod
    def of(cls, workspace: str, wanted: Filter = EVERYTHING) -> Self:
        return cls(database.log_path(workspace), wanted)

    def poll(self) -> list[AuditedCall]:
        """Never waits. A call comes once if it is seen running, and again when it is pending, over or interrupted."""
        log = self._current()
        if log is None:
            return []
        with log.reading(), database.transaction(log.db, "DEFERRED"):
            bodies = log.db.execute("SELECT body FROM records WHERE seq > ?", (self._cursor,))
            records = (database.decode(body) for (body,) in bodies)
            candidates = {record.get("of", record["seq"]) for record in records if _sets_status(record)} | self._running
            entries = list(log.entries(among=candidates))
            wanted = {entry.record for entry in log.entries(self._wanted, among=candidates)}
            self._cursor = cursor = log.head()[0]
        changed, running = [], set()
        for entry in entries:
            # A writer that left after our snapshot may have finished first. The next poll will tell.
            if entry.status == INTERRUPTED and _has_grown(log, entry, cursor):
                running.add(entry.record)
                continue
            if entry.status == RUNNING:
                running.add(entry.record)
            if entry.record in wanted and not (entry.status == RUNNING and entry.record in self._running):
                changed.append(entry)
        self._running = running
        return changed

    def close(self) -> None:
        if self._log:
            self._log.close()
            self._log = None

    def _current(self) -> Log | None:
        """The log that is at the path now. A new file is read from its start."""
        inode = self._path.stat().st_ino if self._path.exists() else 0
        if inode != self._inode:
            self.close()
            self._log = Log(self._path) if inode else None
            self._inode, self._cursor, self._running = inode, 0, set()
        return self._log


def _sets_status(record: Record) -> bool:
    return record["kind"] == "call" or database.row_update(record)[0] is not None


def _has_grown(log: Log, entry: AuditedCall, cursor: int) -> bool:
    with log.reading():
        return bool(log.db.execute("SELECT 1 FROM calls WHERE seq = ? AND last > ?", (entry.record, cursor)).fetchone())
