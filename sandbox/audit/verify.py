"""Checking a chain, and that everything a query can show or filter on follows from it. One pass, in flat memory."""

from __future__ import annotations

import math
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Self

from sandbox.audit import database
from sandbox.audit.database import Record
from sandbox.audit.query.logs import MALFORMED, Log
from sandbox.errors import AuditError

MOST_PROBLEMS = 100
_STRIDE = 1000
_Row = tuple[Any, ...]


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
    with log.reading(), database.transaction(log.db, "DEFERRED"):
        head, first = Anchor(*log.head()), log.first()
        check = _Check(log, first, head, progress)
        try:
            problems += islice(check.problems(anchors), MOST_PROBLEMS)
        except sqlite3.DatabaseError as error:
            problems.append(Problem(None, f"the file is damaged: {error}"))
    return Finding(check.records, first - 1, head, tuple(problems))


class _Check:
    def __init__(self, log: Log, first: int, head: Anchor, progress: Callable[[int, int], object]) -> None:
        self.log, self.db, self.first, self.head = log, log.db, first, head
        self.records = 0
        self._span = head.seq - first + 1
        self._progress = progress
        self._base = database.GENESIS if first == 1 else None
        """The hash before the first record: the prune that dropped its predecessor has it on record."""
        self._policies: set[str] = set()
        self._faulted: set[int] = set()
        """Records that were reported, so that what follows from their fault is not reported again."""

    def problems(self, anchors: Sequence[Anchor]) -> Iterator[Problem]:
        calls = _Calls(self.db, self._faulted, self.head.seq)
        for problem in self._chain(calls):
            self._faulted.add(problem.record or 0)
            yield problem
        yield from self._anchors(anchors)
        yield from calls.problems()
        self._progress(self._span, self._span)

    def _chain(self, calls: _Calls) -> Iterator[Problem]:
        yield from self._read_policies()
        previous, expected, opener = None, self.first, None
        query = "SELECT seq, CAST(body AS BLOB), CAST(hash AS TEXT) FROM records ORDER BY seq"
        for seq, body, mark in self.db.execute(query):
            if self.records % _STRIDE == 0:
                self._progress(seq - self.first, self._span)
            self.records += 1
            if seq != expected:
                yield Problem(expected, _removed(expected, seq - 1))
                self._faulted.update(range(expected, min(seq, expected + 100_000)))
                previous = None
            if seq == self.first:
                opener = body, mark
            if fault := self._fault(seq, body, mark, previous, calls):
                yield Problem(seq, f"record {seq} {fault}")
            previous, expected = None if fault else mark, seq + 1
        if self._base is None:
            yield Problem(self.first - 1, f"records before {self.first} were removed, and no prune accounts for them")
        elif opener and self.first not in self._faulted and database.link(self._base, opener[0]) != opener[1]:
            yield Problem(self.first, f"record {self.first} was edited")

    def _fault(self, seq: int, body: bytes, mark: str, previous: str | None, calls: _Calls) -> str | None:
        try:
            record = database.decode(body)
            if record["seq"] != seq:
                return f"is out of order: it was written as record {int(record['seq'])}"
            if previous and database.link(previous, body) != mark:
                return "was edited"
            if record["kind"] == "prune" and record["through"] == self.first - 1:
                self._base = str(record["hash"])
            if record["kind"] == "call" and record["policy"] not in self._policies:
                self._policies.add(record["policy"])
                return "names a policy whose text was edited or removed"
            call = seq if record["kind"] == "call" else record.get("of", 0)
            listed = call < self.first or call in self._faulted or calls.lists(record, call)
            return None if listed else "is hidden from queries: the list of calls was edited"
        except MALFORMED:
            return "was edited, and is no longer a record"

    def _read_policies(self) -> Iterator[Problem]:
        for name, digest, text in self.db.execute("SELECT hash, digest, CAST(text AS BLOB) FROM policies"):
            if database.link(str(digest), text) != name:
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
            elif mark != (database.GENESIS if seq == 0 else self._base if seq < self.first else self.log.hash_at(seq)):
                yield Problem(seq, f"record {seq} is not the anchor's: the chain was rebuilt, or this is another log")


class _Calls:
    """Reads the list of calls in step with the chain, and builds each row anew from the records as they come."""

    def __init__(self, db: sqlite3.Connection, faulted: set[int], last: int) -> None:
        self._faulted, self._last = faulted, last
        self._rows = db.execute("SELECT * FROM calls ORDER BY seq")
        self._next: _Row | None = self._rows.fetchone()
        self._open: dict[int, tuple[_Row, _Row]] = {}
        """The calls whose `last` record is still to come: each row as it is stored, and as it is built so far."""
        self._problems: list[Problem] = []

    def lists(self, record: Record, call: int) -> bool:
        """Whether a record belongs to a row. `call` is the first record of its call. Records come in order."""
        seq = record["seq"]
        if seq == call:
            built = database.opening(record)
            self._pass(seq)
            if (stored := self._next) is None or stored[0] != seq:
                return False
            self._next = self._rows.fetchone()
        elif call in self._open:
            amendment = database.amendment(record)
            stored, built = self._open.pop(call)
            built = _amended(built, seq, *amendment)
        else:
            return False
        if stored[1] != seq:
            self._open[call] = stored, built
        elif built != stored:
            self._note(stored, built)
        return True

    def problems(self) -> list[Problem]:
        """Once the chain has been read, and its first record, which is judged last, may have been faulted."""
        self._pass(math.inf)
        for stored, built in self._open.values():
            self._note(stored, built)
        return [problem for problem in self._problems if problem.record not in self._faulted]

    def _pass(self, seq: float) -> None:
        """The rows before `seq` that are left have no record that begins a call."""
        while self._next and self._next[0] < seq:
            self._note(self._next, None)
            self._next = self._rows.fetchone()

    def _note(self, stored: _Row, built: _Row | None) -> None:
        seq, columns = stored[0], [column[0] for column in self._rows.description]
        listed = [int(number) for number in re.findall(r"\d{1,18}", str(stored[columns.index("records")]))]
        if len(self._problems) >= MOST_PROBLEMS or not self._faulted.isdisjoint(listed):
            return
        if beyond := [number for number in listed if number > self._last]:
            self._problems.append(Problem(beyond[0], f"record {beyond[0]} was removed from the end"))
            return
        differing = [name for name, a, b in zip(columns, stored, built, strict=True) if a != b] if built else ["seq"]
        self._problems.append(Problem(seq, f"record {seq} was edited in the list of calls: {', '.join(differing)}"))


def _amended(row: _Row, seq: int, status: str | None, asked: int, paths: str) -> _Row:
    """What `store.append` makes of a call's row."""
    first, _, time, had, tool, action, was_asked, id, run, agent, listed, known, text = row
    status, asked, listed = status or had, max(asked, was_asked), f"{listed},{seq}"
    return first, seq, time, status, tool, action, asked, id, run, agent, listed, known + paths, text


def _removed(first: int, last: int) -> str:
    return f"record {first} was removed" if first == last else f"records {first} to {last} were removed"
