"""A lane and its jobs as a tool sees them when a command has been given secrets."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace

from sandbox.isolation.secrets.masking import MaskedStream, Masking
from sandbox.tools.runner import Captured, Ending, Finished, Job, Jobs, OnOutput, Process


class _Live:
    """An `OnOutput` in front of the caller's, which still decides what becomes of bytes that are not UTF-8."""

    errors = "surrogateescape"

    def __init__(self, show: OnOutput, masking: Masking) -> None:
        self._show = show
        self._streams = {"stdout": MaskedStream(masking), "stderr": MaskedStream(masking)}

    def __call__(self, name: str, text: str) -> None:
        self._pass(name, self._streams[name].feed(text.encode(errors=self.errors)))

    def finish(self, cut: bool) -> None:
        for name, stream in self._streams.items():
            self._pass(name, stream.feed(b"", True, cut))

    def _pass(self, name: str, data: bytes) -> None:
        if data:
            self._show(name, data.decode(errors=getattr(self._show, "errors", "replace")))


def run_masked(run: Callable[[Process], Finished], process: Process, masking: Masking) -> tuple[Finished, bool]:
    """Also says whether anything was masked."""
    live = _Live(process.on_output, masking) if process.on_output else None
    finished = run(replace(process, on_output=live, spill=False))
    cut = finished.ending is not Ending.EXIT or finished.job is not None
    if live:
        live.finish(cut)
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
