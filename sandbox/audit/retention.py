"""Pruning a log, and exporting it."""

from __future__ import annotations

import os
import sqlite3
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import chain
from pathlib import Path

from sandbox.audit import database
from sandbox.audit.query.audited_call import RUNNING
from sandbox.audit.query.filters import Filter
from sandbox.audit.query.logs import Log
from sandbox.audit.verify import Anchor
from sandbox.audit.whereabouts import whoami
from sandbox.errors import AuditError
from sandbox.model import Status

_PENDING = timedelta(days=7)
"""How long a pending call is kept in case it is resumed."""
_BATCH = 20_000
"""Calls dropped in one transaction, which is as long as writers have to wait."""


@dataclass(frozen=True, slots=True)
class Pruned:
    calls: int
    kept_back: int
    """Calls as old as those, kept because they overlap one that is running, is pending or that ended later."""


def prune(log: Log, before: datetime, dry_run: bool = False) -> Pruned:
    """Drop the start of the chain, whole calls only. A `prune` record keeps the hash at which it was cut."""
    with log.reading():
        limit = _last_before(log, before.timestamp())
        waiting = Filter(statuses=(Status.PENDING,), since=datetime.now(UTC) - _PENDING)
        unfinished = chain(log.entries(Filter(statuses=(RUNNING,))), log.entries(waiting))
        cut = _between_calls(log.db, min([limit, *(entry.record - 1 for entry in unfinished)]))
        calls, old = (_calls_through(log.db, seq) for seq in (cut, limit))
    if not dry_run and cut >= log.first():
        try:
            with closing(database.open_for_writing(log.path)) as db:
                calls = _drop(db, cut)
                _shrink(db)
        except (sqlite3.Error, OSError) as error:
            raise AuditError(f"Cannot prune {log.path}: {error}. What is left of it still verifies.") from error
    return Pruned(calls, old - calls)


def _last_before(log: Log, moment: float) -> int:
    """The end of the longest start of the chain that is older. The clock may have been set back in between."""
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
    db.execute("PRAGMA secure_delete = ON")
    dropped, reach = 0, _BATCH
    while True:
        with database.transaction(db):
            row = db.execute("SELECT seq FROM calls ORDER BY seq LIMIT 1 OFFSET ?", (reach,)).fetchone()
            goal = min(cut, row[0] - 1) if row else cut
            through = _between_calls(db, goal)
            mark = db.execute("SELECT hash FROM records WHERE seq = ?", (through,)).fetchone()
            reach = _BATCH if mark else reach * 2
            if mark:
                calls = db.execute("DELETE FROM calls WHERE seq <= ?", (through,)).rowcount
                database.append(db, {"kind": "prune", "through": through, "hash": mark[0], "calls": calls, **whoami()})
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


def export(log: Log, target: Path) -> Anchor:
    """Write one snapshot as a single file. Only an earlier bundle of the same chain is ever replaced."""
    if target.exists() and not _continues(log, target):
        raise AuditError(f"{target} exists, and holds something that this export would lose. Choose another name.")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export-") as folder:
            draft = Path(folder, "bundle")
            draft.touch(0o600)
            alive = log.alive()
            log.db.execute("VACUUM INTO CAST(? AS TEXT)", (os.fsencode(draft),))
            with closing(sqlite3.connect(draft)) as db, db:
                db.executemany("INSERT OR IGNORE INTO running VALUES (?)", zip(alive | log.alive()))
                head = Anchor(*database.head(db))
            with draft.open("rb") as file:
                os.fsync(file)
            draft.replace(target)
    except (sqlite3.Error, OSError) as error:
        raise AuditError(f"Cannot write {target}: {getattr(error, 'strerror', None) or error}.") from error
    return head


def _continues(log: Log, target: Path) -> bool:
    try:
        with Log(target) as earlier:
            seq, mark = earlier.head()
            return not target.samefile(log.path) and log.hash_at(seq) == mark and log.first() <= earlier.first()
    except AuditError:
        return False
