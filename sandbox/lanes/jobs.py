"""The sandbox's background jobs, in whichever lane each runs. A job's record outlives its lane."""

from __future__ import annotations

import itertools
import os
import shlex
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from sandbox.errors import LaneError, ToolError
from sandbox.lanes.lane import GRACE, LiveLane
from sandbox.lanes.stream import Exchange, skip_unstarted, split_unfinished
from sandbox.model import Access, Captured, Ending, Job, Note, Process
from sandbox.text import visible

if TYPE_CHECKING:
    from sandbox.lanes.terminal_screen import TerminalScreen

MAX_FINISHED_JOBS = 50
MAX_EMULATED = 128 << 10
"""Bytes of a terminal's output that one reading puts on its screen. The middle of more is left out."""
_LIMITS = (Ending.MEMORY, Ending.PROCESSES, Ending.SCRATCH)


@dataclass(slots=True)
class _JobRecord:
    job: Job
    lane: LiveLane
    exchange: Exchange
    process: Process
    over: threading.Event = field(default_factory=threading.Event)
    last_output: Captured = field(default_factory=Captured)
    unfinished: bytes = b""
    """The start of a character whose end the job has not yet written."""
    told: set[Note] = field(default_factory=set)
    screen: TerminalScreen | None = None
    """Only a job with a terminal has one."""
    unsent: str = ""
    at_end: list[Callable[[], object]] | None = field(default_factory=list)
    """None once its last process has ended."""


class TerminalFacts(NamedTuple):
    """A running job's terminal."""

    command: str
    cwd: str
    """Where the job started."""
    access: Access
    unsent: str
    """What has been typed, and not yet acted on."""
    readers: list[tuple[str, list[str]]]
    """The directory and the first words of each process that reads it, as the lane tells them."""


class JobTable:
    """The `Jobs` of one sandbox. A thread follows each job until it ends.

    `on_end` is then called with the job's lane, and `note` with the reason if the sandbox ended the job.
    """

    def __init__(self, on_end: Callable[[LiveLane], object], note: Callable[[Note], object]) -> None:
        self._on_end, self._note = on_end, note
        self._records: dict[str, _JobRecord] = {}
        self._running: dict[str, _JobRecord] = {}
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    def all(self) -> tuple[Job, ...]:
        return tuple(record.job for record in list(self._records.values()))

    def get(self, job: str) -> Job:
        return self._record(job).job

    def any_running(self) -> bool:
        return bool(self._running)

    def running_in(self, lane: LiveLane) -> list[str]:
        return [record.job.id for record in list(self._running.values()) if record.lane is lane]

    def started_as(self, job: str) -> tuple[Process, Access]:
        record = self._record(job)
        return record.process, record.lane.access

    def not_yet_told(self, job: str, notes: tuple[Note, ...]) -> tuple[Note, ...]:
        """Those of the notes that no result about this job has had. They count as told from now on."""
        with self._lock:
            told = self._record(job).told
            new = tuple(note for note in notes if note not in told)
            told.update(new)
        return new

    def lanes(self) -> set[LiveLane]:
        """Those in which a job runs."""
        return {record.lane for record in list(self._running.values())}

    def output(self, job: str, wait: float, keep: int) -> tuple[Job, Captured]:
        record = self._record(job)
        if record.screen is None:
            return self._raw_output(record, wait, keep)
        state, raw = self._raw_output(record, wait, MAX_EMULATED)
        head, tail = (record.screen.read(part).encode() if part else b"" for part in (raw.head, raw.tail))
        missing = raw.size - len(raw.head) - len(raw.tail)
        return state, _shorten(replace(raw, head=head, tail=tail, size=len(head) + missing + len(tail)), keep)

    def terminal(self, job: str) -> TerminalFacts:
        record = self._with_terminal(job)
        readers = record.lane.terminal_readers(record.exchange)
        return TerminalFacts(record.job.command, record.process.cwd, record.lane.access, record.unsent, readers)

    def type(self, job: str, text: str, unsent: str, then_unsent: str) -> None:
        record = self._with_terminal(job)
        with self._lock:
            if record.unsent != unsent:
                raise ToolError("Nothing was typed, since another call has typed into the job meanwhile. Try again.")
            record.unsent = then_unsent
        record.exchange.send({"input": True}, os.fsencode(text))

    def _with_terminal(self, job: str) -> _JobRecord:
        record = self._record(job)
        if not record.job.running:
            raise ToolError(
                f"Job {job} is over, so nothing can be typed into it. Read its last output with job_output."
            )
        if record.screen is None:
            raise ToolError(
                f"Job {job} has no terminal to type into. Start it with bash, background=true and tty=true."
            )
        return record

    def _raw_output(self, record: _JobRecord, wait: float, keep: int) -> tuple[Job, Captured]:
        output = None
        if record.job.running:
            with suppress(LaneError):
                output = record.lane.read_job(record.exchange, wait, keep)
        if output is None:
            record.over.wait(GRACE)
        with self._lock:
            if output is None:
                output, record.last_output = _shorten(record.last_output, keep), Captured()
                return record.job, _join(record, output, last=True)
            return replace(record.job, running=True, exit_code=None), _join(record, output, last=False)

    def when_over(self, job: str, callback: Callable[[], object]) -> None:
        """Call back once the job's last process has ended, and before anyone is told so. That may be at once."""
        with self._lock:
            if (waiting := self._record(job).at_end) is not None:
                waiting.append(callback)
                return
        callback()

    def stop(self, job: str) -> Job:
        self.stop_all([job])
        return self.get(job)

    def stop_all(self, jobs: list[str]) -> None:
        """Returns once they are dead, even if that takes killing their lane."""
        records = [self._record(job) for job in jobs]
        for record in records:
            if record.job.running:
                record.exchange.send_if_alive({"end": "cancelled"})
        for record in records:
            if not record.over.wait(GRACE):
                record.lane.close()
                record.over.wait(GRACE)

    def adopt(self, lane: LiveLane, exchange: Exchange, process: Process) -> str:
        """Take over a command that lives on after its call, and give it an id."""
        process = replace(process, env={}, on_output=None, cancel=None)  # The record outlives the call and its secrets.
        text = process.command if isinstance(process.command, str) else shlex.join(process.command)
        record = _JobRecord(Job(str(next(self._numbers)), text, True, None), lane, exchange, process)
        if process.tty:
            from sandbox.lanes.terminal_screen import TerminalScreen  # pyte is slow to load.

            record.screen = TerminalScreen()
        with self._lock:
            for old in [job for job in self._records if job not in self._running][:-MAX_FINISHED_JOBS]:
                del self._records[old]
            self._records[record.job.id] = self._running[record.job.id] = record
        threading.Thread(target=self._follow, args=[record], name="sandbox-job", daemon=True).start()
        return record.job.id

    def _follow(self, record: _JobRecord) -> None:
        exit_code, job = None, record.job.id
        try:
            finished = record.lane.follow_job(record.exchange)
            exit_code, record.last_output = finished.exit_code, finished.stdout
            if finished.ending in _LIMITS:
                self._note(Note(f"Job {job} was ended because it went over the policy's `limits.{finished.ending}`."))
            elif finished.ending is Ending.EXPOSED:
                path = visible(record.lane.exposed or "a guarded path", one_line=True)
                self._note(
                    Note(
                        f"Background job {job} was stopped, because {path} was created or replaced outside the "
                        "sandbox, and the job could have used it. Start it again if you need it."
                    )
                )
        except LaneError:
            self._note(Note(f"Job {job} ended because its lane failed. Start it again if you need it."))
        finally:
            with self._lock:
                callbacks, record.at_end = record.at_end, None
            for callback in callbacks or ():
                callback()
            with self._lock:
                record.job = replace(record.job, running=False, exit_code=exit_code)
                del self._running[job]
            record.over.set()
            self._on_end(record.lane)

    def _record(self, job: str) -> _JobRecord:
        if record := self._records.get(job):
            return record
        known = ", ".join(list(self._records))
        raise ToolError(
            f"There is no job {job!r}. " + (f"The jobs are: {known}." if known else "This sandbox has started none.")
        )


def _shorten(output: Captured, keep: int) -> Captured:
    if len(output.head) + len(output.tail) <= keep:
        return output
    end = output.tail or output.head
    head, tail = split_unfinished(output.head[: keep - keep // 2])[0], end[max(len(end) - keep // 2, 0) :]
    return replace(output, head=head, tail=skip_unstarted(tail))


def _join(record: _JobRecord, output: Captured, last: bool) -> Captured:
    """Carry a split character over to the next reading."""
    head, tail, size = record.unfinished + output.head, output.tail, len(record.unfinished) + output.size
    record.unfinished = b""
    if not last and size > len(head):
        tail, record.unfinished = split_unfinished(tail)
    elif not last:
        head, record.unfinished = split_unfinished(head)
    return replace(output, head=head, tail=tail, size=size - len(record.unfinished))
