"""The audit log's SQLite file: its format, and opening it for writing or for reading.

`records` is the source of truth: append-only JSON bodies, each hashed together with the hash before it. A call's first
record has the kind `call`. Its later ones (`approval`, `connection`, `outcome`, `changes`) name the first in `of`.

`calls` is an index with one narrow row a call, for filtering. It follows from the records by `call_row` and
`row_update` alone, so that `verify` can rebuild it. `policies` holds each policy's text once, under the hash by which
records name it.

A call with no outcome is either running or was interrupted. To tell which, each writer holds a lock on a file of its
own beside the log. A bundle or a gateway's copy has no such files, so its table `running` lists the live writers.
"""

import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from sandbox.errors import AuditError
from sandbox.fs.files import is_held, locked, replacing
from sandbox.places import workspace_state_dir

FORMAT = 1
FILE_NAME = "audit.db"
GENESIS = "0" * 64
OPEN = "open"
"""The stored status of a call with no outcome yet. Readers show it as `RUNNING` or `INTERRUPTED`."""
RUNNING = "running"
INTERRUPTED = "interrupted"
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, StopIteration, RecursionError)
"""What reading a record that we did not write can raise."""
_BUSY_TIMEOUT = 30.0
"""Seconds to wait for another process's write."""

Record = dict[str, Any]

_APPLICATION = int.from_bytes(b"SBXA")
TABLES = (
    "CREATE TABLE records (seq INTEGER PRIMARY KEY, body TEXT NOT NULL, hash TEXT NOT NULL)",
    "CREATE TABLE calls (seq INTEGER PRIMARY KEY, last INTEGER NOT NULL, time REAL NOT NULL, status TEXT NOT NULL,"
    " tool TEXT NOT NULL, action TEXT NOT NULL, asked INTEGER NOT NULL, id TEXT NOT NULL, run TEXT NOT NULL,"
    " agent TEXT NOT NULL, records TEXT NOT NULL, paths TEXT NOT NULL, text TEXT NOT NULL)",
    "CREATE TABLE policies (hash TEXT NOT NULL, digest TEXT PRIMARY KEY, text TEXT NOT NULL)",
    "CREATE TABLE running (writer TEXT PRIMARY KEY)",
)
_INSERT_CALL = "INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_UPDATE_CALL = (
    "UPDATE calls SET last = ?1, records = records || ',' || ?1, status = coalesce(?2, status),"
    " asked = max(asked, ?3), paths = paths || ?4 WHERE seq = ?5"
)
_CREATE_SCRIPT = f"""
    PRAGMA page_size = 2048; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
    PRAGMA application_id = {_APPLICATION}; PRAGMA user_version = {FORMAT};
    {";".join(TABLES)};
    PRAGMA journal_mode = WAL;
"""
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def log_path(workspace: str) -> Path:
    return workspace_state_dir(workspace) / FILE_NAME


def encode(value: object) -> bytes:
    """JSON in UTF-8. A lone surrogate, which stands for an undecodable byte, is written as its escape."""
    return _ENCODER.encode(value).encode(errors="backslashreplace")


def decode(body: str | bytes) -> Any:
    return json.loads(body)


def chain_hash(previous: str, body: bytes) -> str:
    return hashlib.sha256(previous.encode() + body).hexdigest()


def storable(text: str) -> str:
    """Text that SQLite can hold and compare to its end."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def strings(value: object) -> Iterator[str]:
    """Every string in a JSON value, but for the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)


def call_row(record: Record) -> tuple[Any, ...]:
    """The row of `calls` that a `call` record starts."""
    seq, verdict = record["seq"], record["verdict"]
    words = [*strings(record["args"])]
    if verdict and verdict["rule"]:
        words.append(verdict["rule"]["text"])
    return (
        seq,
        seq,
        record["time"],
        OPEN,
        storable(record["tool"]),
        verdict["action"] if verdict else "",
        0,
        storable(record["id"]),
        storable(record["run"]),
        storable(record["agent"]),
        str(seq),
        _path_lines([record["path"]]) if record["path"] else "",
        storable("\n".join(words).casefold()),
    )


def row_update(record: Record) -> tuple[str | None, int, str]:
    """What a later record does to its call's row: a new status if any, whether someone was asked, more paths."""
    match record["kind"]:
        case "outcome":
            paths = [change["path"] for change in record["changes"]] + (record["touched"] or [])
            return record["status"], int(record["status"] == "pending"), _path_lines(paths) if paths else ""
        case "changes":
            return None, 0, _path_lines([change["path"] for change in record["changes"]])
        case "approval":
            return None if record["late"] else OPEN, 1, ""
    return None, 0, ""


def _path_lines(paths: list[str]) -> str:
    """The form of the column `paths`. The slash after each lets one pattern match a path and all that is below it."""
    return storable("".join(f"\n{path}/" for path in dict.fromkeys(paths)))


def append(db: sqlite3.Connection, record: Record) -> int:
    """Add a record to the chain, inside the caller's write transaction. `of` names the record that began its call."""
    seq, previous = head(db)
    record["seq"] = seq = seq + 1
    record["time"] = time.time()
    insert(db, record, encode(record), previous)
    return seq


def insert(db: sqlite3.Connection, record: Record, body: bytes, previous: str) -> None:
    """Store a record that has its number, after the one whose hash is `previous`."""
    seq = record["seq"]
    db.execute("INSERT INTO records VALUES (?, CAST(? AS TEXT), ?)", (seq, body, chain_hash(previous, body)))
    if record["kind"] == "call":
        db.execute(_INSERT_CALL, call_row(record))
    elif record.get("of"):
        db.execute(_UPDATE_CALL, (seq, *row_update(record), record["of"]))


def add_policy(db: sqlite3.Connection, digest: str, text: str) -> str:
    """Gives the hash by which records name it. A text that is stored is never replaced."""
    name = chain_hash(digest, text.encode())
    db.execute("INSERT OR IGNORE INTO policies VALUES (?, ?, ?)", (name, digest, text))
    return name


def head(db: sqlite3.Connection) -> tuple[int, str]:
    """The number and hash of the last record."""
    return db.execute("SELECT seq, hash FROM records ORDER BY seq DESC LIMIT 1").fetchone() or (0, GENESIS)


@contextmanager
def transaction(db: sqlite3.Connection, mode: str = "IMMEDIATE") -> Iterator[None]:
    db.execute(f"BEGIN {mode}")
    with db:
        yield


def open_for_writing(path: Path) -> sqlite3.Connection:
    """Commits survive the death of the process at once, and of the machine once the write-ahead file is synced."""
    if not path.exists():
        _create(path)
    db = sqlite3.connect(path, timeout=_BUSY_TIMEOUT, isolation_level=None, check_same_thread=False)
    try:
        _check_format(db, path)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA secure_delete = FAST")
        db.execute("PRAGMA wal_autocheckpoint = 4000")
        head(db)
    except BaseException:
        db.close()
        raise
    return db


def _check_format(db: sqlite3.Connection, path: Path) -> None:
    if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
        raise AuditError(f"{path} is not an audit log or bundle.")
    version = db.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT:
        raise AuditError(f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade sandbox.")


def private_opener(path: str, flags: int) -> int:
    """An opener for files that only the user may read."""
    return os.open(path, flags, 0o600)


def _create(path: Path) -> None:
    """The file appears whole or not at all, and only one process makes it."""
    with locked(f"{path}-lock", create=True):
        if path.exists():
            return
        # What a deleted log left behind would be taken for a part of the new one.
        with suppress(FileNotFoundError):
            os.rename(f"{path}-wal", f"{path}-wal.{time.time_ns()}")
        Path(f"{path}-shm").unlink(missing_ok=True)
        with replacing(path, durable=True) as draft, closing(sqlite3.connect(draft, isolation_level=None)) as db:
            db.executescript(_CREATE_SCRIPT)


@contextmanager
def marked_alive(log: Path, writer: str) -> Iterator[None]:
    """Show readers that a writer has the log open. The kernel releases the lock however the writer dies."""
    folder = _writers_folder(log)
    folder.mkdir(mode=0o700, exist_ok=True)
    # The file gets its name only once it is locked, or a reader could delete it as a dead writer's.
    with locked(folder / f".{writer}", create=True):
        os.rename(folder / f".{writer}", folder / writer)
        yield
        (folder / writer).unlink(missing_ok=True)  # Not in a `finally`, which a forked child would run as it exits.


def has_writers(log: Path) -> bool:
    """Whether some sandbox has the log open, or died with it open."""
    return any(_writers_folder(log).glob("[!.]*"))


def replica_file(log: Path) -> Path:
    """Beside a gateway's copy, this file holds the workspace that it is kept under. The records name the pod's."""
    return log.with_name(log.name + "-replica")


def following_file(log: Path) -> Path:
    """This file exists while a copy's original still grows. Any record of the copy's own would part the two."""
    return log.with_name(log.name + "-following")


def _writers_folder(log: Path) -> Path:
    return log.with_name(log.name + "-writers")


class LogFile:
    """A workspace's log or an exported bundle, opened read-only. A bundle may come from anyone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise AuditError(f"There is no audit log or bundle at {path}.")
        with self.reading():
            address = f"{path.resolve().as_uri()}?mode=ro"
            self.db = sqlite3.connect(
                address, uri=True, timeout=_BUSY_TIMEOUT, isolation_level=None, check_same_thread=False
            )
            try:
                self._check_tables()
            except BaseException:
                self.close()
                raise

    def _check_tables(self) -> None:
        self.db.execute("PRAGMA trusted_schema = OFF")
        _check_format(self.db, self.path)
        # A view or an index could show a query something other than what `verify` reads.
        if {sql for (sql,) in self.db.execute("SELECT sql FROM sqlite_master WHERE sql NOT NULL")} != {*TABLES}:
            raise AuditError(f"The tables of {self.path} were altered, so it cannot be trusted.")

    def close(self) -> None:
        self.db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn whatever a damaged file makes the block raise into an `AuditError`."""
        try:
            yield
        except sqlite3.Error as error:
            raise AuditError(f"Cannot read {self.path} as an audit log: {error}.") from error
        except MALFORMED as error:
            raise AuditError(f"{self.path} has a damaged record. `sandbox audit verify` says which.") from error

    def head(self) -> tuple[int, str]:
        with self.reading():
            return head(self.db)

    def first(self) -> int:
        """The number of the first record, which is above 1 after a prune."""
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

    def live_writers(self) -> set[str]:
        """The writers that have the log open, or had when the bundle was made. Dead writers' files are deleted."""
        found = {name for (name,) in self.db.execute("SELECT writer FROM running")}
        for path in _writers_folder(self.path).glob("[!.]*"):
            with suppress(OSError):
                if is_held(path):
                    found.add(path.name)
                else:
                    path.unlink()
        return found

    def read_call(self, seq: int, status: str, listed: str) -> tuple[list[Record], str | None]:
        """The records of a row of `calls`, and `RUNNING` or `INTERRUPTED` if the call has no outcome.

        The arguments are the row's columns `seq`, `status` and `records`. A call that was pruned meanwhile has none.
        """
        numbers = ",".join(str(int(number)) for number in listed.split(","))
        bodies = self.db.execute(f"SELECT body FROM records WHERE seq IN ({numbers}) ORDER BY seq")
        records = [decode(body) for (body,) in bodies]
        if records and status != OPEN:
            return records, None
        # The outcome is due from the last writer that is named, since another process may have resumed the call.
        if records and next(each["writer"] for each in reversed(records) if "writer" in each) in self.live_writers():
            return records, RUNNING
        # A writer that is gone may have finished the call since its row was read.
        row = self.db.execute("SELECT status, records FROM calls WHERE seq = ?", (seq,)).fetchone()
        if row is None:
            return [], None
        if row != (status, listed):
            return self.read_call(seq, *row)
        if not records:
            raise LookupError(f"the records of call {seq} are missing")
        return records, INTERRUPTED
