"""A lane and its jobs as a tool sees them when a command has been given secrets."""

from __future__ import annotations

import threading
from dataclasses import replace
from typing import TYPE_CHECKING

from sandbox.isolation.secrets.masking import MaskedStream, Masking
from sandbox.tools.runner import Captured, Ending, Finished, Job, Jobs, Process

if TYPE_CHECKING:
    from collections.abc import Callable


def run_masked(run: Callable[[Process], Finished], process: Process, masking: Masking) -> tuple[Finished, bool]:
    """Also says whether anything was masked."""
    show = process.on_output
    live = {"stdout": MaskedStream(masking), "stderr": MaskedStream(masking)}

    def relay(name: str, text: str, last: bool = False, cut: bool = False) -> None:
        if show and (data := live[name].feed(text.encode(), last, cut)):
            show(name, data.decode(errors="replace"))

    finished = run(replace(process, on_output=relay if show else None, spill=False))
    cut = finished.ending is not Ending.EXIT or finished.job is not None
    for name in live:
        relay(name, "", True, cut)
    out, err = MaskedStream(masking), MaskedStream(masking)
    stdout, stderr = out.captured(finished.stdout, True, cut), err.captured(finished.stderr, True, cut)
    return replace(finished, stdout=stdout, stderr=stderr), out.masked or err.masked


class MaskedJobs:
    """`Jobs`. A job's secrets are kept for as long as its output can be read."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._streams: dict[str, tuple[MaskedStream, threading.Lock]] = {}

    def mask(self, job: str, masking: Masking, after_cut: bool) -> None:
        """Call it within the turn of the call that started the job, so that nobody can have read it yet."""
        known = {job.id for job in self._jobs.all()}
        kept = {job: stream for job, stream in self._streams.items() if job in known}
        self._streams = kept | {job: (MaskedStream(masking, after_cut), threading.Lock())}

    def all(self) -> tuple[Job, ...]:
        return self._jobs.all()

    def output(self, job: str, wait: float, keep: int) -> tuple[Job, Captured]:
        if not (found := self._streams.get(job)):
            return self._jobs.output(job, wait, keep)
        stream, in_order = found
        with in_order:
            state, output = self._jobs.output(job, wait, keep)
            over = not state.running
            return state, stream.captured(output, last=over, cut=over and state.exit_code is None)

    def stop(self, job: str) -> Job:
        return self._jobs.stop(job)
