"""Following a log as it grows."""

from __future__ import annotations

from pathlib import Path
from typing import Self

from sandbox.audit import store
from sandbox.audit.entry import INTERRUPTED, RUNNING, AuditedCall
from sandbox.audit.filters import EVERYTHING, Filter
from sandbox.audit.reader import Log
from sandbox.audit.store import Record


class Follower:
    """Reports calls whose status changes from now on. The log need not exist yet, and may be started anew."""

    def __init__(self, path: Path, wanted: Filter = EVERYTHING, from_start: bool = False) -> None:
        self._path, self._wanted = path, wanted
        self._log: Log | None = None
        self._inode = self._cursor = 0
        self._running: set[int] = set()
        if not from_start and (log := self._current()):
            with log.reading(), store.transaction(log.db, "DEFERRED"):
                self._cursor = log.head()[0]
                self._running = {entry.record for entry in log.entries(Filter(statuses=(RUNNING,)))}

    @classmethod
    def of(cls, workspace: str, wanted: Filter = EVERYTHING) -> Self:
        return cls(store.log_path(workspace), wanted)

    def poll(self) -> list[AuditedCall]:
        """Never waits. A call comes once if it is seen running, and again when it is pending, over or interrupted."""
        log = self._current()
        if log is None:
            return []
        with log.reading(), store.transaction(log.db, "DEFERRED"):
            bodies = log.db.execute("SELECT body FROM records WHERE seq > ?", (self._cursor,))
            records = (store.decode(body) for (body,) in bodies)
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
    return record["kind"] == "call" or store.amendment(record)[0] is not None


def _has_grown(log: Log, entry: AuditedCall, cursor: int) -> bool:
    with log.reading():
        return bool(log.db.execute("SELECT 1 FROM calls WHERE seq = ? AND last > ?", (entry.record, cursor)).fetchone())
