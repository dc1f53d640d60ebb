"""A lane and its jobs as a tool sees them when there are secrets to mask."""

from __future__ import annotations

import codecs
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from sandbox.model import Captured, Ending, Finished, Job, Jobs, OnOutput, Process, Runner
from sandbox.workspace.secrets.masking import MaskedStream, Masking


class MaskedRunner:
    """A `Runner`. `current` says what to mask, and is asked again once the command has ended."""

    def __init__(self, runner: Runner, current: Callable[[], Masking], jobs: MaskedJobs, own: Masking) -> None:
        """`own` is masked only in the output of this runner's commands and jobs."""
        self._runner, self._current, self._jobs, self._own = runner, current, jobs, own

    def run(self, process: Process) -> Finished:
        live = None
        if process.on_output and (masking := self._current() | self._own):
            live = _Live(process.on_output, masking, process.exact_output)
            process = replace(process, on_output=live, exact_output=True)
        finished = self._runner.run(process)
        cut = finished.ending is not Ending.EXIT or finished.job is not None
        if live:
            live.finish(cut)
        if finished.job:
            self._jobs.add(finished.job, self._own, after_cut=True)
        if not (masking := self._current() | self._own):
            return finished
        stdout, stderr = (MaskedStream(masking).captured(out, True, cut) for out in (finished.stdout, finished.stderr))
        return replace(finished, stdout=stdout, stderr=stderr)

    def start(self, process: Process) -> Job:
        job = self._runner.start(process)
        self._jobs.add(job.id, self._own, after_cut=False)
        return job

    def request(self, op: str, fields: Mapping[str, Any], payload: bytes = b"") -> tuple[dict[str, Any], bytes]:
        return self._runner.request(op, fields, payload)


class MaskedJobs:
    """`Jobs`, whose output is masked by what is known at each reading."""

    def __init__(self, jobs: Jobs, current: Callable[[], Masking]) -> None:
        self._jobs, self._current = jobs, current
        self._streams: dict[str, tuple[MaskedStream, Masking, threading.Lock]] = {}

    def add(self, job: str, own: Masking, after_cut: bool) -> None:
        for gone in self._streams.copy().keys() - {job.id for job in self._jobs.all()}:
            self._streams.pop(gone, None)
        self._streams[job] = (MaskedStream(own, after_cut), own, threading.Lock())

    def all(self) -> tuple[Job, ...]:
        return self._jobs.all()

    def output(self, job: str, wait: float, keep: int) -> tuple[Job, Captured]:
        stream, own, in_order = self._streams.get(job) or (MaskedStream(Masking()), Masking(), threading.Lock())
        with in_order:
            state, output = self._jobs.output(job, wait, keep)
            over, stream.masking = not state.running, self._current() | own
            return state, stream.captured(output, last=over, cut=over and state.exit_code is None)

    def stop(self, job: str) -> Job:
        return self._jobs.stop(job)


class _Live:
    """An `OnOutput` that masks the exact bytes before the caller's gets them. `exact` is the caller's own choice."""

    def __init__(self, show: OnOutput, masking: Masking, exact: bool) -> None:
        self._show = show
        self._streams = {"stdout": MaskedStream(masking), "stderr": MaskedStream(masking)}
        codec = codecs.getincrementaldecoder("utf-8")
        self._decoders = {name: codec("surrogateescape" if exact else "replace") for name in self._streams}

    def __call__(self, name: str, text: str) -> None:
        self._pass(name, self._streams[name].feed(text.encode(errors="surrogateescape")), last=False)

    def finish(self, cut: bool) -> None:
        for name, stream in self._streams.items():
            self._pass(name, stream.feed(b"", True, cut), last=True)

    def _pass(self, name: str, data: bytes, last: bool) -> None:
        if text := self._decoders[name].decode(data, last):
            self._show(name, text)
