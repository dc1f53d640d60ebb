"""Writing the audit log, and what goes into each kind of record.

The pipeline calls `AuditLog.begin` before a call runs, `approval` and `connection` while it does, and `finish` at its
end. Each appends one record in one transaction. Every string that an agent could have shaped passes through the
call's `Redactor` first.
"""

from __future__ import annotations

import os
import sqlite3
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Protocol

from sandbox.audit import database, push
from sandbox.audit.database import Record
from sandbox.audit.redact import Redactor, fingerprint
from sandbox.errors import AuditError, descriptor_shortage
from sandbox.fs.system import sync_file
from sandbox.model import NO_ACCESS, STRICTNESS, Call, Change, Origin, Result, Status, Verdict
from sandbox.places import user_name

if TYPE_CHECKING:  # Queries load this module too, and should not wait for pydantic.
    from sandbox.approval import Answer
    from sandbox.audit.telemetry import Trace
    from sandbox.policy import Policy
    from sandbox.policy.merging import AuditTarget
    from sandbox.workspace.repository import Repository

MAX_EXCERPT = 2 << 10
MAX_DIFF = 16 << 10
MAX_ALL_DIFFS = 128 << 10
"""Characters kept of the output, of one file's diff, and of all diffs of a call."""
MAX_PATHS = 10_000
MAX_PARTS = 50
MAX_PATH_LENGTH = 4096
MAX_POLICY_TEXT = 1 << 20
MAX_RECENT_CALLS = 256
"""Finished calls whose state is kept in memory, for a resumed call or a background job's connections."""


@dataclass(slots=True)
class _CallState:
    """What is needed to write a call's later records."""

    seq: int
    """The number of its first record, or 0 if that is not in this log."""
    redactor: Redactor
    verdict: Verdict | None = None
    finished: bool = False
    trace: Trace | None = None
    connections: set[tuple[str, int, str]] = field(default_factory=set)


class Replication(Protocol):
    """Keeps a copy of a log on another machine. The copy, and not this log, is then pushed to the collectors."""

    def admit(self) -> None:
        """Raise `AuditError` if no call may begin."""

    def written(self, seq: int) -> None:
        """A record was committed. This never waits."""

    def wait_for(self, seq: int) -> None:
        """Return once the records up to this one are on disk at both ends, or raise `AuditError`."""


replications: dict[str, Replication] = {}
"""By workspace. It binds every sandbox that this process opens there from then on."""


class AuditLog:
    """One workspace's log. Any number of threads and processes may write at once. Every failure is an AuditError."""

    def __init__(self, repository: Repository, mask: Callable[[str], str] = str) -> None:
        """The log is that of the repository's workspace. `mask` takes the known secrets out of a text."""
        self.workspace, self._repository, self._mask = repository.workspace, repository, mask
        self._writer = os.urandom(6).hex()
        self._origin = {"workspace": self.workspace, **whoami()}
        self._lock = threading.RLock()
        self._db: sqlite3.Connection | None = None
        self._opened = ExitStack()
        self._path = ""
        self._inode = self._written = self._synced = 0
        self._running: dict[str, _CallState] = {}
        self._recent: dict[str, _CallState] = {}
        self._targets: tuple[AuditTarget, ...] = ()
        self._replication = replications.get(self.workspace)

    def push_to(self, targets: tuple[AuditTarget, ...]) -> None:
        """Have the log pushed to these collectors, from where each left off. Each call's policy names them anew."""
        self._targets = () if self._replication else targets
        push.catch_up(self.workspace, self._targets)

    def open(self, policy: Policy) -> None:
        """Make the log, and store the policy's text, ahead of the first call. That takes it about 10 ms otherwise."""
        with self._lock:
            try:
                with database.transaction(db := self._connection()):
                    _policy_hash(db, policy)
            except (sqlite3.Error, OSError) as error:
                raise self._failure(error) from error

    def begin(self, call: Call, verdict: Verdict | None, policy: Policy) -> None:
        """Put a call on record before it runs. `sync` puts that on disk. An invalid call has no verdict."""
        if self._replication:
            self._replication.admit()
        redactor, self._targets = Redactor(self._mask), () if self._replication else policy.audit
        record = _call_record(call, verdict, self.workspace, redactor)
        root, branch = self._repository.head() or (None, None)
        record |= {**self._origin, "repository": root, "branch": branch, "writer": self._writer}
        if call.user:
            record["user"] = redactor.text(call.user, 256)
        self._running[call.id] = state = _CallState(self._append(record, policy=policy), redactor, verdict)
        if "opentelemetry.trace" in sys.modules:  # an application that traces has loaded it
            from sandbox.audit import telemetry

            state.trace = telemetry.start_trace(record)

    def approval(self, call_id: str, answer: Answer, waited: float, verdict: Verdict | None) -> None:
        """Record an answer, and what it was an answer to. A pending call counts as running again."""
        state = self._state_of(call_id)
        record = _approval_record(answer, waited, verdict, state.redactor)
        with self._lock:
            self._append(record | {"late": state.finished, "writer": self._writer}, state)
        if state.trace:
            state.trace.answered(record)

    def connection(self, call_id: str, host: str, port: int, outcome: str, rule: Origin | None) -> None:
        """Record a connection that a call attempted, once for each host, port and outcome."""
        state = self._state_of(call_id)
        if (host, port, outcome) not in state.connections:
            self._append(_connection_record(host, port, outcome, rule, state.redactor), state)
            state.connections.add((host, port, outcome))

    def finish(self, result: Result, touched: tuple[str, ...] | None, decided: Verdict | None = None) -> None:
        """Record the outcome. `touched` is what the watcher saw in the write lane, or None if nothing watched.

        `decided` is the final verdict, such as that on a preview's changes.
        """
        state = self._state_of(result.id)
        record = _outcome_record(result, touched, None if decided is state.verdict else decided, state.redactor)
        if trace := state.trace:
            state.trace = None
            trace.end(record)
        with self._lock:
            # Another thread may have resumed the call, and ended it, before it was on record as pending.
            if not (state.finished and result.status == Status.PENDING):
                self._append(record, state)
            if result.status != Status.PENDING:
                state.finished, state.verdict = True, None
            self._running.pop(result.id, None)
            self._remember(result.id, state)

    def changed(self, call_id: str, changes: Sequence[Change]) -> None:
        """Record changes that no outcome has: those of a job, or of a call whose process was killed."""
        state = self._state_of(call_id)
        cut = max(0, len(changes) - MAX_PATHS)
        self._append({"kind": "changes", "changes": _changes(changes, state.redactor), "paths_cut": cut}, state)

    def sync(self) -> None:
        """Put all that is written on disk, with one fsync, or none if it is there already."""
        with self._lock:
            if self._db is None or self._synced == self._written:
                return
            written, journal = self._written, self._journal
        try:  # outside the lock, so that read-only calls do not wait for the disk
            if self._replication:
                self._replication.wait_for(written)
            else:
                sync_file(journal)
        except (OSError, ValueError) as error:
            raise self._failure(error) from error
        self._synced = written

    def close(self) -> None:
        for target in self._targets:
            push.pusher(target).flush(self.workspace)
        self._disconnect()

    def _disconnect(self) -> None:
        with self._lock:
            if self._db is not None:
                self._db = None
                self._opened.close()

    def _append(self, record: Record, of: _CallState | None = None, policy: Policy | None = None) -> int:
        with self._lock:
            try:
                db = self._connection()
                if of is not None:
                    record["of"] = of.seq
                with database.transaction(db):
                    if policy is not None:
                        record["policy"] = _policy_hash(db, policy)
                    self._written = database.append(db, record)
            except (sqlite3.Error, OSError) as error:
                raise self._failure(error) from error
            if self._replication:
                self._replication.written(self._written)
            push.catch_up(self.workspace, self._targets)
            return self._written

    def _connection(self) -> sqlite3.Connection:
        """A log that was moved or deleted is started anew: records must not go to a file that nobody can read."""
        if self._db is not None:
            try:
                if os.stat(self._path).st_ino == self._inode:
                    return self._db
            except FileNotFoundError:
                pass
            self._disconnect()
            for state in (*self._running.values(), *self._recent.values()):
                state.seq = 0
        path = database.log_path(self.workspace)
        self._path = str(path)
        with ExitStack() as opened:
            db = opened.enter_context(closing(database.open_for_writing(path)))
            self._inode = path.stat().st_ino
            self._journal = opened.enter_context(open(f"{path}-wal", "rb", buffering=0))
            opened.enter_context(database.marked_alive(path, self._writer))
            self._opened = opened.pop_all()
        self._written = self._synced = 0
        self._db = db
        return db

    def _state_of(self, call_id: str) -> _CallState:
        """Another process may have begun the call. If it was pruned since, its later records belong to no call."""
        if state := self._running.get(call_id):
            return state
        with self._lock:
            try:
                db = self._connection()
                if state := self._recent.get(call_id):
                    return state
                query = "SELECT seq, status FROM calls WHERE id = ? ORDER BY seq DESC LIMIT 1"
                seq, status = db.execute(query, (database.storable(call_id),)).fetchone() or (0, database.OPEN)
            except (sqlite3.Error, OSError) as error:
                raise self._failure(error) from error
            state = _CallState(seq, Redactor(self._mask), finished=status not in (database.OPEN, Status.PENDING))
            self._remember(call_id, state)
            return state

    def _remember(self, call_id: str, state: _CallState) -> None:
        self._recent[call_id] = state
        if len(self._recent) > MAX_RECENT_CALLS:
            del self._recent[next(iter(self._recent))]

    def _failure(self, error: Exception) -> AuditError:
        remedy = "Check the disk's space and the folder's permissions, or move a damaged log aside."
        return AuditError(
            f"Cannot write the audit log {self._path}: {error}. No call runs without a record. "
            + (descriptor_shortage() or remedy)
        )


def whoami() -> Record:
    return {"user": user_name(), "machine": os.uname().nodename}


def _policy_hash(db: sqlite3.Connection, policy: Policy) -> str:
    """The hash by which records name a policy. Its text is stored if it is new."""
    if row := db.execute("SELECT hash FROM policies WHERE digest = ?", (policy.digest,)).fetchone():
        return str(row[0])
    ours = all(layer.shipped for layer in policy.layers)  # then nobody can have written a secret into it
    text = database.storable(policy.text() if ours else Redactor().text(policy.text(), MAX_POLICY_TEXT))
    return database.add_policy(db, policy.digest, text)


def _call_record(call: Call, verdict: Verdict | None, workspace: str, redactor: Redactor) -> Record:
    args = redactor.arguments(call.args)
    cwd = workspace if call.cwd == workspace else redactor.text(call.cwd, MAX_PATH_LENGTH)
    path = args.get("path")
    return {
        "kind": "call",
        "id": call.id,
        "tool": redactor.text(call.tool, 256),
        "args": args,
        "args_cut": redactor.cut,
        "cwd": cwd,
        "path": workspace_relative(os.path.join(cwd, path), workspace) if isinstance(path, str) else "",
        "run": call.run and redactor.text(call.run, 256),
        "agent": call.agent and redactor.text(call.agent, 256),
        "via": call.via,
        **({"run_as": redactor.text(call.run_as, 256)} if call.run_as else {}),
        "verdict": _verdict(verdict, redactor),
    }


def _approval_record(answer: Answer, waited: float, verdict: Verdict | None, redactor: Redactor) -> Record:
    paths = [redactor.text(path, MAX_PATH_LENGTH) for path in (answer.paths or ())[:MAX_PATHS]]
    return {
        **({"paths": paths} if paths else {}),
        "kind": "approval",
        "choice": str(answer.choice),
        "approved": answer.approved,
        "by": redactor.text(answer.by, 256),
        "channel": redactor.text(answer.channel, 256),
        "message": redactor.text(answer.message),
        "waited": round(waited, 3),
        "verdict": _verdict(verdict, redactor),
    }


def _connection_record(host: str, port: int, outcome: str, rule: Origin | None, redactor: Redactor) -> Record:
    return {
        "kind": "connection",
        "host": redactor.text(host, 512),
        "port": port,
        "outcome": redactor.text(outcome),
        "rule": _rule(rule, redactor),
    }


def _outcome_record(
    result: Result, touched: tuple[str, ...] | None, later: Verdict | None, redactor: Redactor
) -> Record:
    changes = _changes(result.changes, redactor) if result.changes else []
    return {
        "kind": "outcome",
        "status": str(result.status),
        "exit_code": result.exit_code,
        "lane": result.lane and str(result.lane),
        "duration": round(result.duration, 6),
        "fault": result.fault,
        "applied": result.applied,
        "changes": changes,
        "touched": None if touched is None else [redactor.text(path, MAX_PATH_LENGTH) for path in touched[:MAX_PATHS]],
        "paths_cut": max(0, max(len(result.changes), len(touched or ())) - MAX_PATHS),
        "output": {**fingerprint(result.output), "excerpt": redactor.text(result.output, MAX_EXCERPT)},
        "notes": [redactor.text(note) for note in result.notes[:MAX_PARTS]],
        "verdict": _verdict(later, redactor),
    }


def workspace_relative(path: str, workspace: str) -> str:
    """A path as the log stores it: relative to the workspace if it lies inside."""
    path = os.path.normpath(path)
    return "." if path == workspace else path.removeprefix(workspace + "/")


def _verdict(verdict: Verdict | None, redactor: Redactor) -> Record | None:
    if verdict is None:
        return None
    parts = verdict.parts
    if len(parts) > MAX_PARTS:
        parts = tuple(sorted(parts, key=lambda part: -STRICTNESS[part.action])[:MAX_PARTS])
    kept: Record = {
        "effect": str(verdict.effect),
        "action": str(verdict.action),
        "reason": redactor.text(verdict.reason),
        "rule": _rule(verdict.rule, redactor),
        "lane": str(verdict.lane),
        "parts": [
            {
                "text": redactor.text(part.text, 512),
                "effect": str(part.effect),
                "action": str(part.action),
                "reason": redactor.text(part.reason, 512),
                "rule": _rule(part.rule, redactor),
            }
            for part in parts
        ],
    }
    if len(verdict.parts) > MAX_PARTS:
        kept["parts_cut"] = len(verdict.parts) - MAX_PARTS
    if verdict.hosts:
        kept["hosts"] = [redactor.text(host, 512) for host in verdict.hosts[:MAX_PARTS]]
    if verdict.access is not NO_ACCESS:
        kept["access"] = Redactor().arguments({name: given for name, given in asdict(verdict.access).items() if given})
    return kept


def _rule(rule: Origin | None, redactor: Redactor) -> Record | None:
    return None if rule is None else {"text": redactor.text(rule.text), "file": rule.file, "line": rule.line}


def _changes(changes: Sequence[Change], redactor: Redactor) -> list[Record]:
    room, kept = MAX_ALL_DIFFS, []
    for change in changes[:MAX_PATHS]:
        diff = redactor.text(change.diff, min(MAX_DIFF, room)) if room >= 256 else change.diff and "[diff cut]"
        room -= len(diff)
        kept.append(
            {
                "path": redactor.text(change.path, MAX_PATH_LENGTH),
                "kind": str(change.kind),
                "diff": diff,
                "detail": redactor.text(change.detail),
                "added": change.added,
                "removed": change.removed,
                "folder": change.folder,
                "protected": change.protected,
                "points_outside": change.points_outside,
                "role": str(change.role),
                "group": redactor.text(change.group, MAX_PATH_LENGTH),
                "discards": change.discards,
                "packages": redactor.text(change.packages),
            }
        )
    return kept
