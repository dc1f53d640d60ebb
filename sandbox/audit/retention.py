"""Pruning the audit log and exporting it, both so that the result can still be verified."""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sandbox.audit import database, push
from sandbox.audit.database import OPEN, RUNNING, LogFile
from sandbox.audit.log import whoami
from sandbox.audit.verify import Anchor
from sandbox.errors import AuditError
from sandbox.fs.files import replacing
from sandbox.model import Status

_KEEP_PENDING = timedelta(days=7)
"""How long a pending call is kept in case it is resumed."""
MAX_CALLS_AT_ONCE = 20_000
"""Calls dropped in one transaction, which is as long as writers have to wait."""


@dataclass(frozen=True, slots=True)
class Pruned:
    calls: int
    kept_back: int
    """Calls as old as those, kept because they overlap one that is running, is pending or that ended later.

    A gateway keeps all calls of a sandbox that still exists.
    """
    unpushed: tuple[tuple[str, Path], ...] = ()
    """The collectors that lack some of the old calls, which are kept for them, each with its cursor's file."""


def prune(log: LogFile, before: datetime, dry_run: bool = False) -> Pruned:
    """Drop the start of the chain, whole calls only. A `prune` record keeps the hash at which it was cut."""
    with log.reading():
        limit = _last_before(log, before.timestamp())
        behind = {file: cursor for file, cursor in push.cursors(log.path).items() if cursor.seq < limit}
        bounds = [limit, *(seq - 1 for seq in _unfinished(log)), *(cursor.seq for cursor in behind.values())]
        cut = 0 if database.following_file(log.path).exists() else _between_calls(log.db, min(bounds))
        calls, old = (_calls_through(log.db, seq) for seq in (cut, limit))
    if not dry_run and cut >= log.first():
        try:
            with closing(database.open_for_writing(log.path)) as db:
                calls = _drop(db, cut)
                _shrink(db)
        except (sqlite3.Error, OSError) as error:
            raise AuditError(f"Cannot prune {log.path}: {error}. What is left of it still verifies.") from error
    return Pruned(calls, old - calls, tuple((cursor.endpoint, file) for file, cursor in behind.items()))


def _unfinished(log: LogFile) -> Iterator[int]:
    """The calls that may get more records. Running ones are read first, since one may become pending meanwhile."""
    for row in log.db.execute("SELECT seq, status, records FROM calls WHERE status = ?", (OPEN,)).fetchall():
        if log.read_call(*row)[1] == RUNNING:
            yield row[0]
    since = (datetime.now(UTC) - _KEEP_PENDING).timestamp()
    for (seq,) in log.db.execute("SELECT seq FROM calls WHERE status = ? AND time >= ?", (str(Status.PENDING), since)):
        yield seq


def _last_before(log: LogFile, moment: float) -> int:
    """The last record up to which all calls are older than `moment`, even if the clock was once set back."""
    newer = log.db.execute("SELECT min(seq) FROM calls WHERE time >= ?", (moment,)).fetchone()[0]
    query = "SELECT seq FROM records WHERE seq < ? AND json_extract(body, '$.time') < ? ORDER BY seq DESC LIMIT 1"
    row = log.db.execute(query, (newer or log.head()[0] + 1, moment)).fetchone()
    return int(row[0]) if row else 0


def _between_calls(db: sqlite3.Connection, cut: int) -> int:
    """The last place up to `cut` that no call's records lie across."""
    for seq, last in db.execute("SELECT seq, last FROM calls WHERE seq <= ? ORDER BY seq DESC", (cut,)):
        if last > cut:
            cut = seq - 1
    return cut


def _calls_through(db: sqlite3.Connection, seq: int) -> int:
    return int(db.execute("SELECT count(*) FROM calls WHERE seq <= ?", (seq,)).fetchone()[0])


def _drop(db: sqlite3.Connection, cut: int) -> int:
    """Delete the records up to `cut`, in batches between which writers get their turn. Returns how many calls went."""
    db.execute("PRAGMA secure_delete = ON")
    dropped, batch = 0, MAX_CALLS_AT_ONCE
    while True:
        with database.transaction(db):
            row = db.execute("SELECT seq FROM calls ORDER BY seq LIMIT 1 OFFSET ?", (batch,)).fetchone()
            goal = min(cut, row[0] - 1) if row else cut
            through = _between_calls(db, goal)
            last_hash = db.execute("SELECT hash FROM records WHERE seq = ?", (through,)).fetchone()
            batch = MAX_CALLS_AT_ONCE if last_hash else batch * 2
            if last_hash:
                calls = db.execute("DELETE FROM calls WHERE seq <= ?", (through,)).rowcount
                database.append(
                    db, {"kind": "prune", "through": through, "hash": last_hash[0], "calls": calls, **whoami()}
                )
                db.execute("DELETE FROM records WHERE seq <= ?", (through,))
                dropped += calls
        if goal == cut:
            return dropped
        time.sleep(0.15)  # longer than a waiting writer sleeps between its tries


def _shrink(db: sqlite3.Connection) -> None:
    """Freed pages are zeroed and reused. Rewriting the file locks writers out, so it is done only if that is brief."""
    pages, free, size = (
        db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    if (pages - free) * size < 256 << 20:
        db.execute("VACUUM")
    db.execute("PRAGMA busy_timeout = 1000")
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def export(log: LogFile, target: Path) -> Anchor:
    """Write one snapshot as a single file. Only an earlier bundle of the same chain is ever replaced."""
    if target.exists() and not _continues(log, target):
        raise AuditError(f"{target} exists, and holds something that this export would lose. Choose another name.")
    try:
        with replacing(target, durable=True) as draft:
            alive = log.live_writers()
            log.db.execute("VACUUM INTO CAST(? AS TEXT)", (os.fsencode(os.path.abspath(draft)),))
            with closing(sqlite3.connect(os.path.abspath(draft))) as db, db:
                db.executemany("INSERT OR IGNORE INTO running VALUES (?)", zip(alive | log.live_writers()))
                head = Anchor(*database.head(db))
    except (sqlite3.Error, OSError) as error:
        raise AuditError(f"Cannot write {target}: {getattr(error, 'strerror', None) or error}.") from error
    return head


def _continues(log: LogFile, target: Path) -> bool:
    """Whether the log has every record that the bundle at `target` has."""
    try:
        with LogFile(target) as earlier:
            seq, last_hash = earlier.head()
            return not target.samefile(log.path) and log.hash_at(seq) == last_hash and log.first() <= earlier.first()
    except AuditError:
        return False
