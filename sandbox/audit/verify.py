"""Checking a chain, and that everything a query can show or filter on follows from it. Memory stays flat."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

from sandbox.audit import store
from sandbox.audit.reader import MALFORMED, Log
from sandbox.audit.store import Record
from sandbox.errors import AuditError

MOST_PROBLEMS = 100
_STRIDE = 1000


class Anchor(NamedTuple):
    """A record's number and hash. The hash covers every record before it."""

    seq: int
    hash: str

    def __str__(self) -> str:
        return f"{self.seq}:{self.hash}"

    @classmethod
    def parse(cls, text: str) -> Self:
        if match := re.fullmatch(r"(\d{1,18}):([0-9a-f]{64})", text.strip().lower()):
            return cls(int(match[1]), match[2])
        raise AuditError(f"{text[:100]!r} is no anchor. `sandbox audit head` prints one, as NUMBER:HASH.")


class Problem(NamedTuple):
    record: int | None
    text: str


@dataclass(frozen=True, slots=True)
class Finding:
    records: int
    pruned: int
    head: Anchor
    problems: tuple[Problem, ...]
    """The first `MOST_PROBLEMS`. Empty if the log is sound."""


def verify(
    log: Log, anchors: Sequence[Anchor] = (), progress: Callable[[int, int], object] = lambda done, total: None
) -> Finding:
    """Writers may go on meanwhile: we check one snapshot."""
    problems: list[Problem] = []
    with log.reading(), store.transaction(log.db, "DEFERRED"):
        head, first = Anchor(*log.head()), log.first()
        check = _Check(log, first, head, progress)
        log.db.text_factory = lambda data: data.decode(errors="replace")
        try:
            problems += islice(check.problems(anchors), MOST_PROBLEMS)
        except sqlite3.DatabaseError as error:
            problems.append(Problem(None, f"the file is damaged: {error}"))
        finally:
            log.db.text_factory = str
    return Finding(check.records, first - 1, head, tuple(problems))


class _Check:
    def __init__(self, log: Log, first: int, head: Anchor, progress: Callable[[int, int], object]) -> None:
        self.log, self.db, self.first, self.head = log, log.db, first, head
        self.records = 0
        self._span = head.seq - first + 1
        self._progress = progress
        self._base = store.GENESIS if first == 1 else None
        """The hash before the first record: the prune that dropped its predecessor has it on record."""
        self._policies: set[str] = set()
        self._faulted: set[int] = set()
        """Records that were reported, so that what follows from their fault is not reported again."""

    def problems(self, anchors: Sequence[Anchor]) -> Iterator[Problem]:
        for problem in self._chain():
            self._faulted.add(problem.record or 0)
            yield problem
        yield from self._anchors(anchors)
        yield from self._calls()
        self._progress(2 * self._span, 2 * self._span)

    def _chain(self) -> Iterator[Problem]:
        yield from self._read_policies()
        previous, expected, opener = None, self.first, None
        query = "SELECT seq, CAST(body AS BLOB), CAST(hash AS TEXT) FROM records ORDER BY seq"
        for seq, body, mark in self.db.execute(query):
            if self.records % _STRIDE == 0:
                self._progress(seq - self.first, 2 * self._span)
            self.records += 1
            if seq != expected:
                yield Problem(expected, _removed(expected, seq - 1))
                self._faulted.update(range(expected, min(seq, expected + 100_000)))
                previous = None
            if seq == self.first:
                opener = body, mark
            if fault := self._fault(seq, body, mark, previous):
                yield Problem(seq, f"record {seq} {fault}")
            previous, expected = None if fault else mark, seq + 1
        if self._base is None:
            yield Problem(self.first - 1, f"records before {self.first} were removed, and no prune accounts for them")
        elif opener and self.first not in self._faulted and store.link(self._base, opener[0]) != opener[1]:
            yield Problem(self.first, f"record {self.first} was edited")

    def _fault(self, seq: int, body: bytes, mark: str, previous: str | None) -> str | None:
        try:
            record = store.decode(body)
            if record["seq"] != seq:
                return f"is out of order: it was written as record {int(record['seq'])}"
            if previous and store.link(previous, body) != mark:
                return "was edited"
            if record["kind"] == "prune" and record["through"] == self.first - 1:
                self._base = str(record["hash"])
            if record["kind"] == "call" and record["policy"] not in self._policies:
                self._policies.add(record["policy"])
                return "names a policy whose text was edited or removed"
            return None if self._is_listed(record) else "is hidden from queries: the list of calls was edited"
        except MALFORMED:
            return "was edited, and is no longer a record"

    def _is_listed(self, record: Record) -> bool:
        call = record["seq"] if record["kind"] == "call" else record.get("of", 0)
        if call < self.first or call in self._faulted:
            return True
        row = self.db.execute("SELECT records FROM calls WHERE seq = ?", (call,)).fetchone()
        return bool(row) and f",{record['seq']}," in f",{row[0]},"

    def _read_policies(self) -> Iterator[Problem]:
        for name, digest, text in self.db.execute("SELECT hash, digest, CAST(text AS BLOB) FROM policies"):
            if store.link(str(digest), text) != name:
                yield Problem(None, f"the text of policy {str(name)[:12]} was edited")
            self._policies.add(name)

    def _anchors(self, anchors: Sequence[Anchor]) -> Iterator[Problem]:
        for seq, mark in anchors:
            if seq > self.head.seq:
                yield Problem(
                    seq, f"the log ends at record {self.head.seq}, before the anchor's {seq}: its tail was cut"
                )
            elif 0 < seq < self.first - 1:
                yield Problem(seq, f"the anchor's record {seq} was pruned, so it proves nothing; use a later anchor")
            elif mark != (store.GENESIS if seq == 0 else self._base if seq < self.first else self.log.hash_at(seq)):
                yield Problem(seq, f"record {seq} is not the anchor's: the chain was rebuilt, or this is another log")

    def _calls(self) -> Iterator[Problem]:
        rows = self.db.execute("SELECT * FROM calls ORDER BY seq")
        columns = [column[0] for column in rows.description]
        for count, row in enumerate(rows):
            if count % _STRIDE == 0:
                self._progress(self._span + max(0, row[0] - self.first), 2 * self._span)
            stored = dict(zip(columns, row, strict=True))
            try:
                listed = [int(seq) for seq in stored["records"].split(",")]
                if not self._faulted.isdisjoint(listed):
                    continue
                if beyond := [seq for seq in listed if seq > self.head.seq]:
                    yield Problem(beyond[0], f"record {beyond[0]} was removed from the end")
                    continue
                rebuilt = _rebuild(columns, self.log.records(stored["records"]))
                differing = [column for column in columns if stored[column] != rebuilt[column]]
            except MALFORMED:
                differing = ["records"]
            if differing:
                yield Problem(row[0], f"record {row[0]} was edited in the list of calls: {', '.join(differing)}")


def _rebuild(columns: list[str], records: list[Record]) -> Record:
    row = dict(zip(columns, store.opening(records[0]), strict=True))
    for record in records[1:]:
        if record["of"] == row["seq"]:
            status, asked, paths = store.amendment(record)
            row["last"], row["status"], row["asked"] = record["seq"], status or row["status"], max(row["asked"], asked)
            row["records"] += f",{record['seq']}"
            row["paths"] += paths
    return row


def _removed(first: int, last: int) -> str:
    return f"record {first} was removed" if first == last else f"records {first} to {last} were removed"
