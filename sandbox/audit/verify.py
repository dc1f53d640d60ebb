"""Checking the hash chain, and that all that a query can show or filter on follows from it.

It takes one pass and constant memory. Each record's hash is computed again from its body and the hash before it.
Meanwhile the index `calls` is rebuilt from the records and compared, since an edited row could hide a call.
The chain alone cannot show that its end was cut off, or that all of it was rewritten. An `Anchor` that was kept
elsewhere does.
"""

from __future__ import annotations

import math
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Self

from sandbox.audit import database
from sandbox.audit.database import MALFORMED, LogFile, Record
from sandbox.errors import AuditError

MAX_PROBLEMS = 100
_PROGRESS_EVERY = 1000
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


class ChainProblem(NamedTuple):
    record: int | None
    text: str


@dataclass(frozen=True, slots=True)
class Verification:
    records: int
    pruned: int
    head: Anchor
    problems: tuple[ChainProblem, ...]
    """The first `MAX_PROBLEMS`. Empty if the log is sound."""
    anchored: int = 0
    """The last record that an anchor names."""


def verify(
    log: LogFile, anchors: Sequence[Anchor] = (), progress: Callable[[int, int], object] = lambda done, total: None
) -> Verification:
    """Writers may go on meanwhile: we check one snapshot."""
    problems: list[ChainProblem] = []
    with log.reading(), database.transaction(log.db, "DEFERRED"):
        head, first = Anchor(*log.head()), log.first()
        check = _ChainCheck(log, first, head, progress)
        try:
            problems += islice(check.problems(anchors), MAX_PROBLEMS)
        except sqlite3.DatabaseError as error:
            problems.append(ChainProblem(None, f"the file is damaged: {error}"))
    anchored = max((anchor.seq for anchor in anchors), default=0)
    return Verification(check.records, first - 1, head, tuple(problems), anchored)


def telling_anchors(log: LogFile, heads: Iterable[Anchor]) -> list[Anchor]:
    """Of the many heads that were pushed, the latest, and the first that the log contradicts."""
    ordered, first = sorted(heads), log.first()
    differing = (head for head in ordered if head.seq >= first and log.hash_at(head.seq) not in (None, head.hash))
    return list(dict.fromkeys([*islice(differing, 1), *ordered[-1:]]))


class _ChainCheck:
    def __init__(self, log: LogFile, first: int, head: Anchor, progress: Callable[[int, int], object]) -> None:
        self.log, self.db, self.first, self.head = log, log.db, first, head
        self.records = 0
        self._span = head.seq - first + 1
        self._progress = progress
        self._base = database.GENESIS if first == 1 else None
        """The hash before the first record: the prune that dropped its predecessor has it on record."""
        self._policies: set[str] = set()
        self._reported: set[int] = set()
        """Records that were reported, so that what follows from their fault is not reported again."""

    def problems(self, anchors: Sequence[Anchor]) -> Iterator[ChainProblem]:
        calls = _IndexCheck(self.db, self._reported, self.head.seq)
        for problem in self._chain(calls):
            self._reported.add(problem.record or 0)
            yield problem
        yield from self._anchors(anchors)
        yield from calls.problems()
        self._progress(self._span, self._span)

    def _chain(self, calls: _IndexCheck) -> Iterator[ChainProblem]:
        yield from self._read_policies()
        previous, expected, first_record = None, self.first, None
        query = "SELECT seq, CAST(body AS BLOB), CAST(hash AS TEXT) FROM records ORDER BY seq"
        for seq, body, stored_hash in self.db.execute(query):
            if self.records % _PROGRESS_EVERY == 0:
                self._progress(seq - self.first, self._span)
            self.records += 1
            if seq != expected:
                yield ChainProblem(expected, _removed(expected, seq - 1))
                self._reported.update(range(expected, min(seq, expected + 100_000)))
                previous = None
            if seq == self.first:
                first_record = body, stored_hash
            if fault := self._fault(seq, body, stored_hash, previous, calls):
                yield ChainProblem(seq, f"record {seq} {fault}")
            previous, expected = None if fault else stored_hash, seq + 1
        if self._base is None:
            yield ChainProblem(
                self.first - 1, f"records before {self.first} were removed, and no prune accounts for them"
            )
        elif (
            first_record
            and self.first not in self._reported
            and database.chain_hash(self._base, first_record[0]) != first_record[1]
        ):
            yield ChainProblem(self.first, f"record {self.first} was edited")

    def _fault(self, seq: int, body: bytes, stored_hash: str, previous: str | None, calls: _IndexCheck) -> str | None:
        """What is wrong with one record, if anything, as the end of a sentence about it."""
        try:
            record = database.decode(body)
            if record["seq"] != seq:
                return f"is out of order: it was written as record {int(record['seq'])}"
            if previous and database.chain_hash(previous, body) != stored_hash:
                return "was edited"
            if record["kind"] == "prune" and record["through"] == self.first - 1:
                self._base = str(record["hash"])
            if record["kind"] == "call" and record["policy"] not in self._policies:
                self._policies.add(record["policy"])
                return "names a policy whose text was edited or removed"
            call = seq if record["kind"] == "call" else record.get("of", 0)
            listed = call < self.first or call in self._reported or calls.includes(record, call)
            return None if listed else "is hidden from queries: the list of calls was edited"
        except MALFORMED:
            return "was edited, and is no longer a record"

    def _read_policies(self) -> Iterator[ChainProblem]:
        for name, digest, text in self.db.execute("SELECT hash, digest, CAST(text AS BLOB) FROM policies"):
            if database.chain_hash(str(digest), text) != name:
                yield ChainProblem(None, f"the text of policy {str(name)[:12]} was edited")
            self._policies.add(name)

    def _anchors(self, anchors: Sequence[Anchor]) -> Iterator[ChainProblem]:
        for seq, stored_hash in anchors:
            if seq > self.head.seq:
                yield ChainProblem(
                    seq, f"the log ends at record {self.head.seq}, before the anchor's {seq}: its tail was cut"
                )
            elif 0 < seq < self.first - 1:
                yield ChainProblem(
                    seq, f"the anchor's record {seq} was pruned, so it proves nothing; use a later anchor"
                )
            elif stored_hash != (
                database.GENESIS if seq == 0 else self._base if seq < self.first else self.log.hash_at(seq)
            ):
                yield ChainProblem(
                    seq, f"record {seq} is not the anchor's: the chain was rebuilt, or this is another log"
                )


class _IndexCheck:
    """Reads the table `calls` in step with the chain, and builds each row anew from the records as they come."""

    def __init__(self, db: sqlite3.Connection, reported: set[int], last: int) -> None:
        self._reported, self._last = reported, last
        self._rows = db.execute("SELECT * FROM calls ORDER BY seq")
        self._next: _Row | None = self._rows.fetchone()
        self._open: dict[int, tuple[_Row, _Row]] = {}
        """The calls whose `last` record is still to come: each row as it is stored, and as it is built so far."""
        self._problems: list[ChainProblem] = []

    def includes(self, record: Record, call: int) -> bool:
        """Whether a record belongs to a row. `call` is the first record of its call. Records come in order."""
        seq = record["seq"]
        if seq == call:
            built = database.call_row(record)
            self._skip_to(seq)
            if (stored := self._next) is None or stored[0] != seq:
                return False
            self._next = self._rows.fetchone()
        elif call in self._open:
            row_update = database.row_update(record)
            stored, built = self._open.pop(call)
            built = _updated_row(built, seq, *row_update)
        else:
            return False
        if stored[1] != seq:
            self._open[call] = stored, built
        elif built != stored:
            self._report(stored, built)
        return True

    def problems(self) -> list[ChainProblem]:
        """Call this after the chain was checked, so that a record that was reported there is not reported again."""
        self._skip_to(math.inf)
        for stored, built in self._open.values():
            self._report(stored, built)
        return [problem for problem in self._problems if problem.record not in self._reported]

    def _skip_to(self, seq: float) -> None:
        """Report the unread rows before `seq`, for which no record began a call."""
        while self._next and self._next[0] < seq:
            self._report(self._next, None)
            self._next = self._rows.fetchone()

    def _report(self, stored: _Row, built: _Row | None) -> None:
        seq, columns = stored[0], [column[0] for column in self._rows.description]
        listed = [int(number) for number in re.findall(r"\d{1,18}", str(stored[columns.index("records")]))]
        if len(self._problems) >= MAX_PROBLEMS or not self._reported.isdisjoint(listed):
            return
        if beyond := [number for number in listed if number > self._last]:
            self._problems.append(ChainProblem(beyond[0], f"record {beyond[0]} was removed from the end"))
            return
        differing = [name for name, a, b in zip(columns, stored, built, strict=True) if a != b] if built else ["seq"]
        self._problems.append(
            ChainProblem(seq, f"record {seq} was edited in the list of calls: {', '.join(differing)}")
        )


def _updated_row(row: _Row, seq: int, status: str | None, asked: int, paths: str) -> _Row:
    """What `store.append` makes of a call's row."""
    first, _, time, had, tool, action, was_asked, id, run, agent, listed, known, text = row
    status, asked, listed = status or had, max(asked, was_asked), f"{listed},{seq}"
    return first, seq, time, status, tool, action, asked, id, run, agent, listed, known + paths, text


def _removed(first: int, last: int) -> str:
    return f"record {first} was removed" if first == last else f"records {first} to {last} were removed"
