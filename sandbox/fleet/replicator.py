"""A worker's end of replication: it sends the audit log and the waiting requests to the gateway.

The log itself is the queue, and the gateway's answer says how far it has come. So nothing is lost or doubled when
either end restarts. One thread does all the sending. A call that can change anything waits for it in `wait_for`.
"""

from __future__ import annotations

import json
import logging
import os
import ssl
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from http.client import HTTPException, HTTPSConnection
from math import inf
from pathlib import Path
from threading import Condition, Thread

from sandbox.approval import Pending
from sandbox.audit import database
from sandbox.audit.database import LogFile
from sandbox.errors import AuditError, SandboxError
from sandbox.fleet.quiet_output import OWN_LOGGER
from sandbox.fleet.worker_protocol import MAX_WAITING, MAX_WAITING_BYTES, REPLICA_PATH, ReplicaState, ReplicaUpdate
from sandbox.fs.files import stamp, sync
from sandbox.lanes.network.addresses import Target

_GATHER = 0.01
"""Seconds for which records gather while nobody waits for them, so that a short call's go in one update."""
_LOOK_EVERY = 0.2
"""Seconds between looks at the queue, for a question that comes in mid-command."""
_REMIND_EVERY = 5.0
"""Seconds between updates while such a question is open. The gateway drops it if it takes the pod for lost."""
_TIMEOUT = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_BATCH = 4 << 20
"""Bytes of records in one update, unless a single record has more."""


class _PermanentFailure(SandboxError):
    """Trying again will not help, so no call waits for that."""


class Replicator:
    """Thread-safe. It is the workspace's `audit.log.Replication`."""

    def __init__(
        self, workspace: str, gateway: Target, tls: ssl.SSLContext, patience: float, journals: Sequence[Path] = ()
    ) -> None:
        """A call waits `patience` seconds for the gateway. `journals` are put on disk together with the log."""
        self._path, self._pending = database.log_path(workspace), Pending(workspace)
        self._queue = self._path.with_name("pending")
        self._journals = [f"{self._path}-wal", *map(str, journals)]
        self._gateway, self._patience = gateway, patience
        self._connection = HTTPSConnection(*gateway, timeout=_TIMEOUT, context=tls)
        self._thread = Thread(target=self._keep_sending, name="sandbox-replicator", daemon=True)
        self._changed = Condition()
        self._written = self._stored = 0
        """The last record that was committed here, and the last that the gateway has on disk."""
        self._rounds_asked, self._rounds_done = 1, 0
        """A round sends all that there is. One that is asked for begins after that moment."""
        self._hurry = self._stopped = False
        self._failure: SandboxError | None = None
        self._failing_since = inf
        self._queue_sent: object = ()
        self._inode = 0
        # Only the thread uses the rest.
        self._log: LogFile | None = None
        self._state: ReplicaState | None = None
        self._policies_sent = 0
        self._remind_at = inf

    def start(self, credential: str, is_new: bool) -> None:
        """The gateway is known to have nothing of a sandbox that `is_new`, which saves asking."""
        self._state = ReplicaState() if is_new else None
        self._headers = {"Authorization": f"Bearer {credential}", "Content-Type": "application/json"}
        self._thread.start()

    def admit(self) -> None:
        """Raise `AuditError` if records have stopped getting out, so that not even reads go on unrecorded."""
        stuck = isinstance(self._failure, _PermanentFailure) or time.monotonic() - self._failing_since > self._patience
        if stuck and not self.flush(_TIMEOUT):
            raise self._fault()

    def written(self, seq: int) -> None:
        with self._changed:
            if self._written <= self._stored:  # Otherwise the thread is awake.
                self._changed.notify_all()
            self._written = max(self._written, seq)

    def wait_for(self, seq: int) -> None:
        def settled() -> bool:
            return self._stored >= seq or not self._patience or isinstance(self._failure, _PermanentFailure)

        with self._changed:
            if self._stored < seq:
                self._hurry = True
                self._changed.notify_all()
                self._changed.wait_for(settled, self._patience)
            if self._stored < seq:
                raise self._fault()
        if self._path.stat().st_ino != self._inode:
            raise AuditError("The audit log was replaced in its pod, so the call did not run.")

    def is_queue_sent(self) -> bool:
        return self._queue_sent == self._queue_now()

    def flush(self, timeout: float) -> bool:
        """Whether the gateway has all that there is now. It gives up at the first failure."""
        with self._changed:
            self._rounds_asked = asked = self._rounds_asked + 1
            self._hurry = True
            self._changed.notify_all()
            ended = self._changed.wait_for(lambda: self._rounds_done >= asked or self._stopped, timeout)
            return ended and self._rounds_done >= asked and self._failure is None

    def drain(self, timeout: float) -> bool:
        """As `flush`, but it waits out a gateway that is restarting."""
        deadline = time.monotonic() + timeout
        while not self.flush(deadline - time.monotonic()):
            if time.monotonic() >= deadline or self._stopped or isinstance(self._failure, _PermanentFailure):
                return False
            time.sleep(4 * _FIRST_PAUSE)
        return True

    def stop_waiting(self) -> None:
        """The worker is ending, so the calls that wait for a gateway fail now."""
        with self._changed:
            self._patience = 0
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _fault(self) -> AuditError:
        why = self._failure or f"The gateway at {self._gateway} did not answer in time."
        remedy = "" if isinstance(why, _PermanentFailure) else " Make it again once the gateway is back."
        return AuditError(f"The call was stopped, since it cannot be put on record outside its pod. {why}{remedy}")

    def _keep_sending(self) -> None:
        pause = _FIRST_PAUSE  # The first result of a new sandbox should not compete with a handshake.
        while asked := self._next_round(pause):
            failure = None
            try:
                self._send_all()
            except SandboxError as error:
                failure = error
            except Exception as error:  # This thread must live on, whatever the disk or the log did.
                failure = AuditError(f"The pod cannot read its own log: {getattr(error, 'strerror', type(error))}.")
            pause = min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE) if failure else 0.0
            if type(failure) is not type(self._failure):
                logging.getLogger(OWN_LOGGER).warning("%s", failure or "The gateway has the audit log again.")
            with self._changed:
                self._failure, self._rounds_done = failure, asked
                self._failing_since = min(self._failing_since, time.monotonic()) if failure else inf
                self._changed.notify_all()

    def _next_round(self, pause: float) -> int:
        """Wait until there is something to send. Gives the number of the round, or 0 at the end."""

        def due() -> bool:
            asked = self._written > self._stored or self._rounds_asked > self._rounds_done
            return asked or self._stopped or time.monotonic() > self._remind_at or not self.is_queue_sent()

        with self._changed:
            while not (pause or self._changed.wait_for(due, _LOOK_EVERY)):
                pass
            self._changed.wait_for(lambda: self._hurry or self._stopped, pause or _GATHER)
            self._hurry = False
            return 0 if self._stopped else self._rounds_asked

    def _send_all(self) -> None:
        queue, waiting = self._queue_now(), self._waiting()
        if self._log is None and self._path.exists():
            self._inode, self._log = self._path.stat().st_ino, LogFile(self._path)
        last = self._log.head()[0] if self._log else 0
        while True:
            known, self._state = self._state, None  # After a failure, the gateway is first asked what it has.
            update, policies = self._update(known, waiting)
            state = self._post(update)
            seq, stored_hash = state.head
            if seq and (self._log is None or self._log.hash_at(seq) != stored_hash):
                raise _PermanentFailure(f"The gateway has a record {seq} that the pod lacks. Was its volume restored?")
            self._policies_sent = policies if known and known.head[0] + len(update.records) == seq else 0
            self._state = state
            with self._changed:
                self._stored = seq
                self._changed.notify_all()
            if known and seq >= last and state.waiting >= waiting.keys():
                break
        self._queue_sent = queue

    def _update(self, known: ReplicaState | None, waiting: dict[str, bytes]) -> tuple[ReplicaUpdate, int]:
        """What follows on what the gateway has, and the row of the last policy in it."""
        lacking = waiting.keys() - known.waiting if known else ()
        records, policies = [], []
        if known and self._log:
            records = self._records_after(self._log, known.head[0])
            query = "SELECT rowid, digest, text FROM policies WHERE rowid > ?"
            policies = self._log.db.execute(query, (self._policies_sent,)).fetchall()
        update = ReplicaUpdate(
            after=(known or ReplicaState()).head,
            records=records,
            policies={digest: text for _, digest, text in policies},
            writers=list(self._log.live_writers()) if self._log else [],
            waiting={digest: data.decode() if digest in lacking else None for digest, data in waiting.items()},
        )
        return update, max((row for row, *_ in policies), default=self._policies_sent)

    def _records_after(self, log: LogFile, seq: int) -> list[str]:
        """They are put on disk first. Were a power cut to take one that the gateway has, the logs would part."""
        records, room = [], _BATCH
        with closing(log.db.execute("SELECT body FROM records WHERE seq > ? ORDER BY seq", (seq,))) as rows:
            while room > 0 and (row := rows.fetchone()):
                records.append(row[0])
                room -= len(row[0])
        for journal in self._journals if records else ():
            with suppress(FileNotFoundError):
                sync(journal)
        return records

    def _queue_now(self) -> object:
        try:
            return stamp(self._queue), frozenset(os.listdir(self._queue))
        except FileNotFoundError:
            return ()

    def _waiting(self) -> dict[str, bytes]:
        """By digest, the files of the oldest unanswered requests that the gateway has room for."""
        entries = self._pending.unanswered()
        self._remind_at = time.monotonic() + _REMIND_EVERY if any(entry.awaited for entry in entries) else inf
        files, room = {}, MAX_WAITING_BYTES
        for entry in entries[:MAX_WAITING]:
            if (data := self._pending.file_of(entry)) and len(data) <= room:
                files[entry.digest], room = data, room - len(data)
        return files

    def _post(self, update: ReplicaUpdate) -> ReplicaState:
        connection, was_open = self._connection, self._connection.sock is not None
        try:
            # A gateway that refuses may hang up before it has the whole body. Its answer still counts.
            with suppress(BrokenPipeError):
                connection.request("POST", REPLICA_PATH, update.model_dump_json().encode(), self._headers)
            response = connection.getresponse()
            body = response.read()
        except (OSError, HTTPException) as error:
            connection.close()
            if was_open and not isinstance(error, TimeoutError):  # The gateway closes a connection that is unused.
                return self._post(update)
            why = getattr(error, "strerror", None) or error
            raise SandboxError(f"The gateway at {self._gateway} cannot be reached: {why}.") from None
        if response.status == 200:
            return ReplicaState.model_validate_json(body)
        detail = f"The gateway answered {response.status}."
        with suppress(ValueError, KeyError):
            detail = "The gateway does not know this sandbox." if response.status == 401 else json.loads(body)["detail"]
        raise (_PermanentFailure if response.status in (401, 413, 422) else SandboxError)(detail)
