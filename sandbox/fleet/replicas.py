"""The gateway's copies of each sandbox's audit log and waiting requests, and the route by which workers fill them.

A copy is the ordinary state of a workspace, that of the empty folder `ROOT/replicas/ID`. So all that reads a log or a
queue reads these too. Nothing that a worker sends is trusted: its credential opens one copy, to which it can only
append, and the gateway computes the hashes and the index itself.
"""

from __future__ import annotations

import hmac
import logging
import os
import re
import sqlite3
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from sandbox.approval import Pending, PendingRequest
from sandbox.approval.pending import digest_of
from sandbox.audit import database, push
from sandbox.audit.database import MALFORMED, OPEN, Record
from sandbox.audit.query.audited_call import fold
from sandbox.audit.query.summaries import page_data
from sandbox.errors import AuditError, SandboxError
from sandbox.fleet.worker_protocol import (
    MAX_UPDATE,
    MAX_WAITING_BYTES,
    REPLICA_PATH,
    SANDBOX_ID,
    ReplicaState,
    ReplicaUpdate,
)
from sandbox.fs import nofollow
from sandbox.fs.files import FileLock, sync, write_atomically
from sandbox.model import Status
from sandbox.policy.merging import AuditTarget
from sandbox.remote.wire import WaitingRequest, dumps, parsed
from sandbox.server.app import as_problem
from sandbox.server.authentication import AuthenticationMiddleware, RequestLimits
from sandbox.server.responses import Problem
from sandbox.server.review.views import InboxItem
from sandbox.server.tokens import Principal, TokenRole
from sandbox.server.workspaces import ServedWorkspace
from sandbox.text import size
from sandbox.worker_threads import in_worker_thread

MAX_LOG = 1 << 30
"""Bytes of one sandbox's log, so that one pod cannot fill the disk on which all others' records must fit."""
_OPEN_LOGS = 256
"""How many of the logs stay open between updates. Each takes three descriptors."""
_YEAR_3000 = 32_503_680_000


class Replicas:
    """Thread-safe, and every method blocks. Make it before anything reads the queues: see `Pending.adopt`."""

    def __init__(
        self, root: Path, targets: Callable[[str], tuple[AuditTarget, ...]] = lambda id: (), max_log: int = MAX_LOG
    ) -> None:
        """`targets` gives the collectors to which a sandbox's log is pushed."""
        self._folders, self._targets, self._max_log = root.resolve() / "replicas", targets, max_log
        self._folders.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (key := root / "replicas.key").exists():
            write_atomically(key, os.urandom(32), durable=True)
        self._key, self._lock = key.read_bytes(), Lock()
        self._recent: OrderedDict[str, _Replica] = OrderedDict()
        logs = {id: database.log_path(self.path(id)) for id in os.listdir(self._folders)}
        self._live = {id: _Replica(self.path(id)) for id, log in logs.items() if database.following_file(log).exists()}
        self.app = _application(self)

    def path(self, id: str) -> str:
        """The workspace under which the gateway has a sandbox's log and requests."""
        return str(self._folders / id)

    def credential(self, id: str) -> str:
        """Open a copy, if that has not been done, and give what a worker needs to add to it."""
        if not re.fullmatch(SANDBOX_ID, id):
            raise SandboxError(f"{id!r} cannot be the id of a sandbox.")
        if id not in self._live:
            (self._folders / id).mkdir(mode=0o700, exist_ok=True)
            log = database.log_path(self.path(id))
            database.replica_file(log).write_bytes(os.fsencode(self.path(id)))
            database.following_file(log).touch()
            self._live.setdefault(id, _Replica(self.path(id)))
        return self._credential(id)

    def authenticate(self, credential: str) -> Principal | None:
        """The principal's name is the sandbox's id."""
        id = credential.partition(".")[0]
        valid = id in self._live and hmac.compare_digest(credential.encode(), self._credential(id).encode())
        return Principal(id, TokenRole.AGENT) if valid else None

    def update(self, id: str, update: ReplicaUpdate) -> ReplicaState:
        """The records are on disk when this returns."""
        with self._using(id) as replica:
            if replica is None:
                raise Problem(401, "This sandbox has been removed.")
            replica.show_waiting(update.waiting)
            head = replica.append(update, self._max_log)
            sent = (digest for digest, text in update.waiting.items() if text is not None)
            state = ReplicaState(head=head, waiting=frozenset([*replica.waiting, *sent]))
        if update.records:
            push.catch_up(self.path(id), self._targets(id))
        return state

    def interrupted(self, id: str) -> None:
        """The worker is gone, so its open calls will not end. If it was only silent, its next update undoes this."""
        with self._using(id) as replica:
            if replica:
                replica.interrupt()

    def remove(self, id: str) -> None:
        """Void the credential, and drop the requests. The log stays."""
        with self._using(id) as replica:
            if replica:
                del self._live[id]
                replica.end()

    def catch_up(self) -> None:
        """Send the collectors what an earlier gateway did not get out."""
        for folder in self._folders.iterdir():
            push.catch_up(str(folder), self._targets(folder.name))

    def close(self) -> None:
        for replica in list(self._live.values()):
            with replica.lock:
                replica.close()

    def _credential(self, id: str) -> str:
        return f"{id}.{hmac.digest(self._key, id.encode(), 'sha256').hex()}"

    @contextmanager
    def _using(self, id: str) -> Iterator[_Replica | None]:
        if (replica := self._live.get(id)) is None:
            yield None
            return
        with self._lock:
            self._recent[id] = replica
            self._recent.move_to_end(id)
            unused = self._recent.popitem(last=False)[1] if len(self._recent) > _OPEN_LOGS else None
        if unused:
            with unused.lock:
                unused.close_log()
        with replica.lock:
            try:
                yield replica if self._live.get(id) is replica else None
            except (sqlite3.Error, OSError) as error:
                replica.close_log()
                raise AuditError(f"The gateway cannot write its copy of the audit log: {error}.") from error


class _Replica:
    """One sandbox's copy. Hold `lock` to use it."""

    def __init__(self, workspace: str) -> None:
        self.lock = Lock()
        self._workspace, self._log, self._pending = workspace, database.log_path(workspace), Pending(workspace)
        self._db: sqlite3.Connection | None = None
        self._names_on_disk = False
        self.waiting: dict[str, _MirroredRequest] = {}
        """By digest."""
        for data in self._pending.files():
            self._show(data)

    def append(self, update: ReplicaUpdate, max_log: int) -> tuple[int, str]:
        """Gives the head. An update that follows any other adds no record, so a repeat is harmless."""
        db = self._connection()
        with database.transaction(db):
            _set_writers(db, update.writers)
            if update.after == database.head(db):
                for digest, text in update.policies.items():
                    database.add_policy(db, database.storable(digest), database.storable(text))
                for body in update.records:
                    _append_checked(db, body)
            pages, page_size = (db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "page_size"))
            if (update.records or update.policies) and pages * page_size > max_log:
                raise Problem(413, f"A sandbox's audit log can have {size(max_log)}. Go on in a new sandbox or a fork.")
            return database.head(db)

    def show_waiting(self, files: Mapping[str, str | None]) -> None:
        for digest in self.waiting.keys() - files.keys():
            self._withdraw(digest)
        for digest, text in files.items():
            data = (text or "").encode()
            if digest not in self.waiting and digest == digest_of(data):
                self._show(data)

    def interrupt(self) -> None:
        if self._log.exists():
            _set_writers(self._connection(), [])
        self.show_waiting({digest: None for digest, each in self.waiting.items() if each.lock is None})

    def end(self) -> None:
        self.interrupt()
        self.close()
        nofollow.remove(self._log.with_name("pending"))
        database.following_file(self._log).unlink()

    def close(self) -> None:
        self.close_log()
        for each in self.waiting.values():
            if each.lock:
                each.lock.release()

    def close_log(self) -> None:
        db, self._db = self._db, None
        if db:
            db.close()

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            self._db = database.open_for_writing(self._log)
            self._db.execute("PRAGMA synchronous = FULL")
        if not self._names_on_disk:
            for folder in (self._log.parent.parent, os.path.dirname(self._workspace)):
                sync(folder)
            self._names_on_disk = True
        return self._db

    def _show(self, data: bytes) -> None:
        """A request that cannot be shown is passed over, since it must not hold up the log."""
        try:
            if len(data) + sum(each.size for each in self.waiting.values()) > MAX_WAITING_BYTES:
                raise ValueError("there is no room for it")
            entry, lock = self._pending.adopt(data, _check_request)
        except (SandboxError, FileExistsError, *MALFORMED):
            logging.getLogger("sandbox").warning("A request from %s cannot be shown.", self._workspace)
            return
        self.waiting[entry.digest] = _MirroredRequest(entry.request.id, len(data), lock)

    def _withdraw(self, digest: str) -> None:
        gone = self.waiting.pop(digest)
        self._pending.withdraw(gone.id)
        if gone.lock:
            gone.lock.release()


class _MirroredRequest(NamedTuple):
    id: str
    size: int
    lock: FileLock | None
    """Held in the name of a caller that waits for the answer."""


def _check_request(entry: PendingRequest) -> None:
    """Show it as the shared lists will, so that one sandbox's request cannot break them for all."""
    InboxItem.of(ServedWorkspace("", "", "", ""), entry)
    parsed(WaitingRequest, database.decode(dumps(WaitingRequest.of(entry, ""))))
    if not 0 < entry.created <= entry.expires < _YEAR_3000:
        raise ValueError("its times are impossible")


def _set_writers(db: sqlite3.Connection, writers: list[str]) -> None:
    """Readers take an open call for interrupted unless its writer is listed here."""
    if {name for (name,) in db.execute("SELECT writer FROM running")} != set(writers):
        db.execute("DELETE FROM running")
        db.executemany("INSERT INTO running VALUES (?)", zip(set(writers)))


def _append_checked(db: sqlite3.Connection, text: str) -> None:
    """Take a record only if the log then still verifies and can be read, and no call that has ended is altered."""
    seq, previous = database.head(db)
    try:
        record = database.decode(body := text.encode())
        if record["seq"] != seq + 1 or not isinstance(record["seq"], int):
            raise ValueError("it is out of order")
        if first := _first_record(db, record):
            records = [record] if first is record else [first, record]
            page_data(fold(records, None if record["kind"] == "outcome" else database.RUNNING))
        database.insert(db, record, body, previous)
    except (*MALFORMED, sqlite3.ProgrammingError, sqlite3.IntegrityError) as error:
        why = error if type(error) is ValueError else "it is malformed"
        raise Problem(422, f"The gateway refused record {seq + 1} of the audit log: {why}.") from None


def _first_record(db: sqlite3.Connection, record: Record) -> Record | None:
    """That of the record's call, if it has one. Raises `ValueError` if the call can take no such record."""
    kind = record["kind"]
    if kind == "call":
        if not db.execute("SELECT 1 FROM policies WHERE hash = ?", (record["policy"],)).fetchone():
            raise ValueError("it names an unknown policy")
        return record
    if kind not in ("approval", "connection", "outcome", "changes") or type(record["of"]) is not int:
        raise ValueError("a worker writes none of that kind")
    if not record["of"]:
        return None
    query = "SELECT status, body FROM calls JOIN records USING (seq) WHERE seq = ?"
    if (row := db.execute(query, (record["of"],)).fetchone()) is None:
        raise ValueError("it belongs to no call")
    if row[0] not in (OPEN, Status.PENDING) and database.row_update(record)[0] is not None:
        raise ValueError("its call has already ended")
    first: Record = database.decode(row[1])
    return first


def _application(replicas: Replicas) -> Starlette:
    async def update(request: Request) -> Response:
        def store(body: bytes) -> ReplicaState:
            try:
                read = ReplicaUpdate.model_validate_json(body)
            except ValidationError:
                raise Problem(422, "The gateway cannot read this update.") from None
            return replicas.update(request.scope["principal"].name, read)

        try:
            state = await in_worker_thread(partial(store, await request.body()))
            return Response(state.model_dump_json(), media_type="application/json")
        except (Problem, SandboxError, ClientDisconnect) as error:
            return as_problem(error).response()

    limits = RequestLimits(body=MAX_UPDATE, open=4)
    middleware = [Middleware(AuthenticationMiddleware, authenticate=replicas.authenticate, limits=limits)]
    return Starlette(routes=[Route(REPLICA_PATH, update, methods=["POST"])], middleware=middleware)
