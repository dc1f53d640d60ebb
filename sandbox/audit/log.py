"""The writing side of the audit log."""

from __future__ import annotations

import os
import sqlite3
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sandbox.audit import database, records
from sandbox.audit.database import Presence, Record
from sandbox.audit.redact import Redactor
from sandbox.audit.whereabouts import Whereabouts
from sandbox.errors import AuditError, descriptor_shortage
from sandbox.model import Call, Origin, Result, Status, Verdict

if TYPE_CHECKING:
    from sandbox.approval import Answer
    from sandbox.audit.telemetry import Trace
    from sandbox.policy import Policy

_POLICY = 1 << 20
_RECENT = 256
"""Finished calls that stay at hand, for a resumed call or a background job's connections."""


@dataclass(slots=True)
class _Begun:
    seq: int
    clean: Redactor
    verdict: Verdict | None = None
    over: bool = False
    trace: Trace | None = None
    connections: set[tuple[str, int, str]] = field(default_factory=set)


class AuditLog:
    """One workspace's log. Any number of threads and processes may write at once. Every failure is an AuditError."""

    def __init__(self, workspace: str, mask: Callable[[str], str] = str) -> None:
        """`mask` takes the secrets that the sandbox knows of out of a text."""
        self.workspace, self._mask = workspace, mask
        self._writer = os.urandom(6).hex()
        self._where = Whereabouts(workspace)
        self._lock = threading.RLock()
        self._db: sqlite3.Connection | None = None
        self._path = ""
        self._inode = self._written = self._synced = 0
        self._running: dict[str, _Begun] = {}
        self._recent: dict[str, _Begun] = {}

    def begin(self, call: Call, verdict: Verdict | None, policy: Policy, durable: bool) -> None:
        """Put a call on record before it runs: on disk, if `durable`. An invalid call has no verdict."""
        clean = Redactor(self._mask)
        record = records.call(call, verdict, self.workspace, clean)
        record |= self._where.now()
        record["writer"] = self._writer
        self._running[call.id] = begun = _Begun(self._append(record, policy=policy), clean, verdict)
        if "opentelemetry.trace" in sys.modules:  # an application that traces has loaded it
            from sandbox.audit import telemetry

            begun.trace = telemetry.start(record)
        if durable:
            self.sync()

    def approval(self, call_id: str, answer: Answer, waited: float, verdict: Verdict | None) -> None:
        """Record an answer, and what it was an answer to. A pending call counts as running again."""
        begun = self._find(call_id)
        record = records.approval(answer, waited, verdict, begun.clean)
        self._append(record | {"late": begun.over, "writer": self._writer}, begun)
        if begun.trace:
            begun.trace.answered(record)

    def connection(self, call_id: str, host: str, port: int, outcome: str, rule: Origin | None) -> None:
        """Record where a call reached for, once for each host, port and outcome."""
        begun = self._find(call_id)
        if (host, port, outcome) not in begun.connections:
            self._append(records.connection(host, port, outcome, rule, begun.clean), begun)
            begun.connections.add((host, port, outcome))

    def finish(self, result: Result, touched: tuple[str, ...] | None, decided: Verdict | None = None) -> None:
        """Record the outcome. `touched` is what the watcher saw in the write lane, or None if nothing watched.

        `decided` is the verdict that had the last word, such as that on a preview's changes.
        """
        begun = self._find(result.id)
        record = records.outcome(result, touched, None if decided is begun.verdict else decided, begun.clean)
        if trace := begun.trace:
            begun.trace = None
            trace.end(record)
        with self._lock:
            self._append(record, begun)
            if result.status != Status.PENDING:
                begun.over, begun.verdict = True, None
            self._running.pop(result.id, None)
            self._keep(result.id, begun)

    def sync(self) -> None:
        """Put all that is written on disk, with one fsync, or none if it is there already."""
        with self._lock:
            if self._db is None or self._synced == self._written:
                return
            written, journal = self._written, self._journal
        try:
            os.fsync(journal)  # outside the lock, so that read-only calls do not wait for the disk
        except (OSError, ValueError) as error:
            raise self._failure(error) from error
        self._synced = written

    def close(self) -> None:
        with self._lock:
            if self._db is not None:
                self._db.close()
                self._db = None
                self._journal.close()
                self._presence.close()

    def _append(self, record: Record, of: _Begun | None = None, policy: Policy | None = None) -> int:
        with self._lock:
            try:
                db = self._connection()
                if of is not None:
                    record["of"] = of.seq
                db.execute("BEGIN IMMEDIATE")
                with db:
                    if policy is not None:
                        record["policy"] = _policy_hash(db, policy)
                    self._written = database.append(db, record)
            except (sqlite3.Error, OSError) as error:
                raise self._failure(error) from error
            return self._written

    def _connection(self) -> sqlite3.Connection:
        """A log that was moved or deleted is started anew: records must not go to a file that nobody can read."""
        if self._db is not None:
            try:
                if os.stat(self._path).st_ino == self._inode:
                    return self._db
            except FileNotFoundError:
                pass
            self.close()
            for begun in (*self._running.values(), *self._recent.values()):
                begun.seq = 0
        path = database.log_path(self.workspace)
        self._path = str(path)
        db = database.open_for_writing(path)
        self._inode = path.stat().st_ino
        self._journal = open(f"{path}-wal", "rb", buffering=0)  # noqa: SIM115
        self._presence = Presence(path, self._writer)
        self._written = self._synced = 0
        self._db = db
        return db

    def _find(self, call_id: str) -> _Begun:
        """Another process may have begun the call. If it was pruned since, its records stand alone in the chain."""
        if begun := self._running.get(call_id):
            return begun
        with self._lock:
            try:
                db = self._connection()
                if begun := self._recent.get(call_id):
                    return begun
                query = "SELECT seq, status FROM calls WHERE id = ? ORDER BY seq DESC LIMIT 1"
                seq, status = db.execute(query, (database.storable(call_id),)).fetchone() or (0, database.OPEN)
            except (sqlite3.Error, OSError) as error:
                raise self._failure(error) from error
            begun = _Begun(seq, Redactor(self._mask), over=status not in (database.OPEN, Status.PENDING))
            self._keep(call_id, begun)
            return begun

    def _keep(self, call_id: str, begun: _Begun) -> None:
        self._recent[call_id] = begun
        if len(self._recent) > _RECENT:
            del self._recent[next(iter(self._recent))]

    def _failure(self, error: Exception) -> AuditError:
        remedy = "Check the disk's space and the folder's permissions, or move a damaged log aside."
        return AuditError(
            f"Cannot write the audit log {self._path}: {error}. No call runs without a record. "
            + (descriptor_shortage() or remedy)
        )


def _policy_hash(db: sqlite3.Connection, policy: Policy) -> str:
    """Store the policy's text if it is new."""
    if row := db.execute("SELECT hash FROM policies WHERE digest = ?", (policy.digest,)).fetchone():
        return str(row[0])
    ours = all(layer.shipped for layer in policy.layers)  # then nobody can have written a secret into it
    text = database.storable(policy.text() if ours else Redactor().text(policy.text(), _POLICY))
    name = database.link(policy.digest, text.encode())
    db.execute("INSERT INTO policies VALUES (?, ?, ?)", (name, policy.digest, text))
    return name
