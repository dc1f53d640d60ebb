"""Pushing the audit log to OpenTelemetry collectors, at least once.

The log itself is the queue. Beside it, a cursor for each collector names the last record that was accepted there, and
moves only after that. So whichever process pushes next goes on from the same place, after an outage or a kill. A call
only marks its log as due. One thread for each collector does the rest, for all the logs of the process.
"""

from __future__ import annotations

import gzip
import hashlib
import json
import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from sandbox.audit import database, otlp
from sandbox.audit.database import MALFORMED, LogFile, Record
from sandbox.audit.otlp import LogSource
from sandbox.audit.verify import Anchor
from sandbox.errors import AuditError
from sandbox.fs.files import locked, sync, write_atomically
from sandbox.http_post import DeliveryError, post_json
from sandbox.places import user_name

if TYPE_CHECKING:
    from sandbox.policy.merging import AuditTarget

GATEWAY = "sandbox gateway"
"""The machine from which a gateway's copies are pushed. Its pod has another name after each restart."""
DELAY = 1.0
"""Seconds for which records gather before a push. It doubles after each failure."""
MAX_DELAY = 60.0
FLUSH_TIMEOUT = 2.0
"""Seconds that closing a sandbox waits for a collector."""
MAX_REQUEST = 500_000
"""Characters of records in one request."""
_RECORDS_AT_ONCE = 100
_LOGS_PATH = "/v1/logs"
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):\s*([ -~]*)", re.ASCII)
_NEXT_RECORDS = (
    "SELECT seq, hash, CAST(body AS BLOB), iif(json_valid(body), json_extract(body, '$.time'), 0),"
    " iif(json_valid(body), json_extract(body, '$.kind'), 'damaged') FROM records WHERE seq > ? ORDER BY seq LIMIT ?"
)


@dataclass(frozen=True, slots=True)
class PushCursor:
    """How far a collector has a log."""

    endpoint: str
    seq: int = 0
    hash: str = database.GENESIS
    rejected: int = 0
    """Events that the collector took and then dropped. OTLP forbids sending those again."""


def push(workspace: str, target: AuditTarget) -> PushCursor:
    """Send all that a collector lacks of a workspace's log. Raises `DeliveryError`, `AuditError` or `OSError`."""
    path = database.log_path(workspace)
    if not path.exists():
        return PushCursor(target.endpoint)
    file = _cursor_folder(path) / hashlib.sha256(ascii(astuple(target)).encode()).hexdigest()[:16]
    file.parent.mkdir(mode=0o700, exist_ok=True)
    with locked(f"{file}.lock", create=True), LogFile(path) as log, log.reading():
        cursor = _read_cursor(file)
        if cursor is None or (cursor.seq and log.hash_at(cursor.seq) != cursor.hash):
            cursor = PushCursor(target.endpoint)  # A log that was cut or replaced is sent from its start.
            _write_cursor(file, cursor)
        machine = GATEWAY if database.replica_file(path).exists() else os.uname().nodename
        source = LogSource(user_name(), machine, workspace)
        for events, head in _batches(log, cursor.seq):
            with suppress(FileNotFoundError):
                sync(f"{path}-wal")  # Or a power cut could lose a record that was pushed, which would look like a cut.
            rejected = cursor.rejected + _send(target, otlp.export_request(source, events))
            cursor = PushCursor(target.endpoint, *(head or (cursor.seq, cursor.hash)), rejected)
            _write_cursor(file, cursor)
        return cursor


def cursors(log: Path) -> dict[Path, PushCursor]:
    """Every collector that this log was ever pushed to, by the cursor's file."""
    files = _cursor_folder(log).glob("[0-9a-f]" * 16)
    return {file: cursor for file in files if (cursor := _read_cursor(file))}


def _cursor_folder(log: Path) -> Path:
    return log.with_name(f"{log.name}-pushed")


def _read_cursor(file: Path) -> PushCursor | None:
    """Losing a cursor costs only duplicates, so one that cannot be read counts as missing."""
    with suppress(FileNotFoundError, *MALFORMED):
        return PushCursor(**json.loads(file.read_bytes()))
    return None


def _write_cursor(file: Path, cursor: PushCursor) -> None:
    write_atomically(file, json.dumps(asdict(cursor)).encode(), durable=False)


def _batches(log: LogFile, after: int) -> Iterator[tuple[list[Record], Anchor | None]]:
    """The events of each request, and the last record that is whole with it. It ends at the log's present head."""
    events: list[Record] = []
    size, head = 0, None
    for anchor, parts in _records(log, after):
        for event in parts:
            if size >= MAX_REQUEST:
                yield [*events, otlp.head_event(head)] if head else events, head
                events, size, head = [], 0, None
            events.append(event)
            size += len(event["body"]["stringValue"])
        head = anchor
    if head:
        yield [*events, otlp.head_event(head)], head


def _records(log: LogFile, after: int) -> Iterator[tuple[Anchor, Iterator[Record]]]:
    """No transaction stays open between pages, so a slow collector never holds up a writer."""
    last = log.head()[0]
    while after < last and (rows := log.db.execute(_NEXT_RECORDS, (after, _RECORDS_AT_ONCE)).fetchall()):
        for after, stored_hash, body, written, kind in rows:
            anchor = Anchor(after, stored_hash)
            yield anchor, otlp.record_events(anchor, body.decode(errors="replace"), written, kind)


def _send(target: AuditTarget, request: bytes) -> int:
    """Returns how many events the collector dropped. No `OTEL_*` variable has a say in where they go."""
    base = target.endpoint.rstrip("/")
    headers = {**_headers(target.headers_file), "Content-Encoding": "gzip"}
    reply = post_json(base.removesuffix(_LOGS_PATH) + _LOGS_PATH, gzip.compress(request, 1), headers, target.ca_file)
    if rejected := otlp.rejected_count(reply):
        _warn(f"{base} dropped {rejected:,} events of the audit log. Its own log says why.")
    return rejected


def _headers(path: str | None) -> dict[str, str]:
    """Read for each request, so that a key can be changed while we run. No message quotes the file."""
    try:
        lines = Path(path).read_text("utf-8-sig", errors="replace").splitlines() if path else []
    except OSError as error:
        raise DeliveryError(f"Cannot read the headers_file {path}: {error.strerror}.") from error
    headers = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            if not (header := _HEADER.fullmatch(line)):
                raise DeliveryError(f"{path}:{number} is not a header. Write `Name: value`, in ASCII.")
            headers[header[1]] = header[2]
    return headers


def _warn(text: str) -> None:
    logging.getLogger("sandbox").warning("sandbox: %s", text)


class Pusher:
    """Pushes the logs that are due to one collector, in the background."""

    def __init__(self, target: AuditTarget) -> None:
        self._target = target
        self._changed = threading.Condition()
        self._due: dict[str, None] = {}
        """Workspaces, in the order of their turns."""
        self._failed: set[str] = set()
        self._current: str | None = None
        self._hurry = self._running = self._down = False

    def mark_due(self, workspace: str) -> None:
        """Call it after the record is committed. It never waits for the collector."""
        if workspace in self._due:
            return
        with self._changed:
            self._due[workspace] = None
            if not self._running:
                with suppress(RuntimeError):  # Python is shutting down. The next process will catch up.
                    threading.Thread(target=self._run, name="sandbox-audit-push", daemon=True).start()
                    self._running = True

    def flush(self, workspace: str) -> None:
        """Push now, and wait a moment for that, unless the collector is known to be down."""

        def settled() -> bool:
            done = workspace not in self._due and workspace != self._current
            return done or self._down or workspace in self._failed

        with self._changed:
            if self._running and not settled():
                self._hurry = True
                self._changed.notify_all()
                self._changed.wait_for(settled, FLUSH_TIMEOUT)

    def _run(self) -> None:
        delay = DELAY
        while True:
            with self._changed:
                if not self._due:
                    self._running = False
                    return
                self._changed.wait_for(lambda: self._hurry, delay)
                self._hurry, turns = False, list(self._due)
            reached = all(map(self._push, turns))
            delay = DELAY if reached else min(2 * delay, MAX_DELAY)

    def _push(self, workspace: str) -> bool:
        """False if the collector is down. That log then goes to the back, so that it cannot hold up the others."""
        with self._changed:
            del self._due[workspace]
            self._current = workspace
        failure = None
        try:
            push(workspace, self._target)
        except (DeliveryError, AuditError, OSError) as error:
            failure = error
            if not self._failed:
                _warn(f"The audit log was not pushed. {error} Nothing is lost, and it will be tried again.")
        with self._changed:
            self._current, self._down = None, isinstance(failure, DeliveryError)
            if failure:
                self._failed.add(workspace)
                self._due[workspace] = None
            else:
                self._failed.discard(workspace)
            self._changed.notify_all()
        return not self._down


_pushers: dict[AuditTarget, Pusher] = {}
os.register_at_fork(after_in_child=_pushers.clear)  # A child has none of their threads.


def pusher(target: AuditTarget) -> Pusher:
    return _pushers.get(target) or _pushers.setdefault(target, Pusher(target))


def catch_up(workspace: str, targets: tuple[AuditTarget, ...]) -> None:
    """Have whatever these collectors lack of a workspace's log pushed soon."""
    for target in targets:
        pusher(target).mark_due(workspace)
