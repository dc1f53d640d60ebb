"""The SQLite file and its format.

`records` is the truth: append-only JSON bodies, each hashed together with the hash before it. `calls` is one narrow
row a call, for filtering, and follows from the records by `opening` and `amendment` alone, so that it can be checked.
`policies` holds each policy's text once, under the hash by which records name it.

Which writers are alive. Each holds a lock on a file of its own, which the kernel releases however it dies.
"""

import fcntl
import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from sandbox.errors import AuditError
from sandbox.places import workspace_state_dir

FORMAT = 1
FILE_NAME = "audit.db"
GENESIS = "0" * 64
OPEN = "open"
"""The stored status of a call with no outcome yet. Readers tell running from interrupted by its writer."""
PATIENCE = 30.0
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
_OPEN_CALL = "INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_AMEND_CALL = (
    "UPDATE calls SET last = ?1, records = records || ',' || ?1, status = coalesce(?2, status),"
    " asked = max(asked, ?3), paths = paths || ?4 WHERE seq = ?5"
)
_SCRIPT = f"""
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


def link(previous: str, body: bytes) -> str:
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


def opening(record: Record) -> tuple[Any, ...]:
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
        _lines([record["path"]]) if record["path"] else "",
        storable("\n".join(words).casefold()),
    )


def amendment(record: Record) -> tuple[str | None, int, str]:
    """What a later record does to its call's row: a new status if any, whether someone was asked, more paths."""
    match record["kind"]:
        case "outcome":
            paths = [change["path"] for change in record["changes"]] + (record["touched"] or [])
            return record["status"], int(record["status"] == "pending"), _lines(paths) if paths else ""
        case "approval":
            return None if record["late"] else OPEN, 1, ""
    return None, 0, ""


def _lines(paths: list[str]) -> str:
    return storable("".join(f"\n{path}/" for path in dict.fromkeys(paths)))


def append(db: sqlite3.Connection, record: Record) -> int:
    """Add a record to the chain, inside the caller's write transaction. `of` names the record that began its call."""
    seq, previous = head(db)
    record["seq"] = seq = seq + 1
    record["time"] = time.time()
    body = encode(record)
    db.execute("INSERT INTO records VALUES (?, CAST(? AS TEXT), ?)", (seq, body, link(previous, body)))
    if record["kind"] == "call":
        db.execute(_OPEN_CALL, opening(record))
    elif record.get("of"):
        db.execute(_AMEND_CALL, (seq, *amendment(record), record["of"]))
    return seq


def head(db: sqlite3.Connection) -> tuple[int, str]:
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
    db = sqlite3.connect(path, timeout=PATIENCE, isolation_level=None, check_same_thread=False)
    try:
        check_format(db, path)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA secure_delete = FAST")
        db.execute("PRAGMA wal_autocheckpoint = 4000")
        head(db)
    except BaseException:
        db.close()
        raise
    return db


def check_format(db: sqlite3.Connection, path: Path) -> None:
    if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
        raise AuditError(f"{path} is not an audit log or bundle.")
    version = db.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT:
        raise AuditError(f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade sandbox.")


def private(path: str, flags: int) -> int:
    """An opener for files that only the user may read."""
    return os.open(path, flags, 0o600)


def _create(path: Path) -> None:
    """The file appears whole or not at all, and only one process makes it."""
    with open(f"{path}-lock", "wb", opener=private) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path.exists():
            return
        # What a deleted log left behind would be taken for a part of the new one.
        with suppress(FileNotFoundError):
            os.rename(f"{path}-wal", f"{path}-wal.{time.time_ns()}")
        Path(f"{path}-shm").unlink(missing_ok=True)
        with open(f"{path}-new", "wb", opener=private) as draft:
            with closing(sqlite3.connect(draft.name, isolation_level=None)) as db:
                db.executescript(_SCRIPT)
            os.fsync(draft)
        os.rename(draft.name, path)


class Presence:
    def __init__(self, log: Path, writer: str) -> None:
        folder = _folder(log)
        folder.mkdir(mode=0o700, exist_ok=True)
        self._path = folder / writer
        # The file gets its name only once it is locked, or a sweep could take it for a dead writer's.
        draft = folder / f".{writer}"
        self._file = open(draft, "wb", buffering=0, opener=private)  # noqa: SIM115
        fcntl.flock(self._file, fcntl.LOCK_EX)
        draft.rename(self._path)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()


def alive(log: Path) -> set[str]:
    """The writers that have this log open. What dead ones left is swept away."""
    found = set()
    for path in _folder(log).glob("[!.]*"):
        with suppress(OSError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found.add(path.name)
            else:
                path.unlink()
    return found


def _folder(log: Path) -> Path:
    return log.with_name(log.name + "-writers")
