"""Reading logs and bundles. No transaction stays open between pages, so a slow reader never holds up a writer.

Following a log as it grows.
"""

from __future__ import annotations

import heapq
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Self

from sandbox.audit import database
from sandbox.audit.database import Record
from sandbox.audit.query.audited_call import INTERRUPTED, RUNNING, AuditedCall, fold, writer
from sandbox.audit.query.filters import EVERYTHING, INVALID, Filter, has_path, names_path
from sandbox.errors import AuditError
from sandbox.places import state_dir

MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, StopIteration, RecursionError)
"""What reading a record that we did not write can raise."""
BUNDLE = ".audit"
_END = 1 << 62
_PAGE = 500
_FIRST_PAGE = 64
"""Enough for a screenful, so that the scan for one stops early."""


class Log:
    """One chain, read-only: a workspace's log or an exported bundle."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.before = _END
        """Calls from this record on are left to a later copy of the same chain."""
        if not path.is_file():
            raise AuditError(f"There is no audit log or bundle at {path}.")
        with self.reading():
            address = f"{path.resolve().as_uri()}?mode=ro"
            self.db = sqlite3.connect(
                address, uri=True, timeout=database.PATIENCE, isolation_level=None, check_same_thread=False
            )
            try:
                self._prepare()
            except BaseException:
                self.close()
                raise

    def _prepare(self) -> None:
        self.db.execute("PRAGMA trusted_schema = OFF")
        database.check_format(self.db, self.path)
        # A view or an index could show a query something other than what `verify` reads.
        if {sql for (sql,) in self.db.execute("SELECT sql FROM sqlite_master WHERE sql NOT NULL")} != {
            *database.TABLES
        }:
            raise AuditError(f"The tables of {self.path} were altered, so it cannot be trusted.")
        self.db.create_function("has_path", 2, has_path, deterministic=True)
        self.db.create_function("names_path", 2, names_path, deterministic=True)

    def close(self) -> None:
        self.db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise AuditError(f"Cannot read {self.path} as an audit log: {error}.") from error
        except MALFORMED as error:
            raise AuditError(f"{self.path} has a damaged record. `sandbox audit verify` says which.") from error

    def head(self) -> tuple[int, str]:
        with self.reading():
            return database.head(self.db)

    def first(self) -> int:
        with self.reading():
            return int(self.db.execute("SELECT coalesce(min(seq), 1) FROM records").fetchone()[0])

    def hash_at(self, seq: int) -> str | None:
        with self.reading():
            row = self.db.execute("SELECT hash FROM records WHERE seq = ?", (seq,)).fetchone()
        return row[0] if row else None

    def policy(self, name: str) -> str | None:
        with self.reading():
            row = self.db.execute("SELECT text FROM policies WHERE hash = ?", (name,)).fetchone()
        return row[0] if row else None

    def alive(self) -> set[str]:
        """For a bundle, the writers that were alive when it was made."""
        return database.alive(self.path) | {name for (name,) in self.db.execute("SELECT writer FROM running")}

    def _records(self, listed: str) -> list[Record]:
        query = f"SELECT body FROM records WHERE seq IN ({','.join(str(int(seq)) for seq in listed.split(','))})"
        return [database.decode(body) for (body,) in self.db.execute(query + " ORDER BY seq")]

    def entries(
        self, wanted: Filter = EVERYTHING, newest_first: bool = False, among: Iterable[int] | None = None
    ) -> Iterator[AuditedCall]:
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
                    entry = self._entry(*row)
                    if entry and (not wanted.statuses or entry.status in wanted.statuses):
                        yield entry
                if len(rows) < page:
                    return
                page = _PAGE
                low, high = (low, rows[-1][0]) if newest_first else (rows[-1][0], high)

    def _entry(self, seq: int, status: str, listed: str) -> AuditedCall | None:
        """None if the call was pruned meanwhile."""
        records = self._records(listed)
        if records and status != database.OPEN:
            return fold(records, None)
        if records and writer(records) in self.alive():
            return fold(records, RUNNING)
        # A writer that is gone may have finished the call since we read its row.
        row = self.db.execute("SELECT status, records FROM calls WHERE seq = ?", (seq,)).fetchone()
        if row and row != (status, listed):
            return self._entry(seq, *row)
        return fold(records, INTERRUPTED) if row else None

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


def log_of(workspace: str) -> list[Path]:
    """Empty before the workspace's first call."""
    return [path] if (path := database.log_path(workspace)).exists() else []


def every_log() -> list[Path]:
    return sorted(state_dir().glob(f"workspaces/*/{database.FILE_NAME}"))


def bundles(names: Sequence[str]) -> list[Path]:
    """A folder stands for the bundles in it and below it."""
    found: list[Path] = []
    for path in map(Path, names):
        inside = sorted(path.rglob(f"*{BUNDLE}")) if path.is_dir() else [path]
        if not inside:
            raise AuditError(f"There are no *{BUNDLE} bundles in {path}.")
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
            stirred = {record.get("of", record["seq"]) for record in records if _sets_status(record)} | self._running
            entries = list(log.entries(among=stirred))
            wanted = {entry.record for entry in log.entries(self._wanted, among=stirred)}
            self._cursor = cursor = log.head()[0]
        news, running = [], set()
        for entry in entries:
            # A writer that left after our snapshot may have finished first. The next poll will tell.
            if entry.status == INTERRUPTED and _has_grown(log, entry, cursor):
                running.add(entry.record)
                continue
            if entry.status == RUNNING:
                running.add(entry.record)
            if entry.record in wanted and not (entry.status == RUNNING and entry.record in self._running):
                news.append(entry)
        self._running = running
        return news

    def close(self) -> None:
        if self._log:
            self._log.close()
            self._log = None

    def _current(self) -> Log | None:
        inode = self._path.stat().st_ino if self._path.exists() else 0
        if inode != self._inode:
            self.close()
            self._log = Log(self._path) if inode else None
            self._inode, self._cursor, self._running = inode, 0, set()
        return self._log


def _sets_status(record: Record) -> bool:
    return record["kind"] == "call" or database.amendment(record)[0] is not None


def _has_grown(log: Log, entry: AuditedCall, cursor: int) -> bool:
    with log.reading():
        return bool(log.db.execute("SELECT 1 FROM calls WHERE seq = ? AND last > ?", (entry.record, cursor)).fetchone())
