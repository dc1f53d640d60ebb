"""What a tool may ask of the lane that it runs in."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Protocol

from sandbox.cancel import Cancel

OnOutput = Callable[[str, str], object]
"""Called with the stream's name (`stdout` or `stderr`) and text that never splits a character."""


@dataclass(frozen=True, slots=True)
class Process:
    """Something to run: bash text, or a program with its arguments and no shell."""

    command: str | tuple[str, ...]
    cwd: str
    timeout: float
    keep: int = 30_000
    """Bytes of each stream to bring back. A longer stream keeps its head and tail."""
    spill: bool = True
    """Whether a longer stream is also saved whole in the sandbox's /tmp."""
    stdin: bytes | None = None
    """None is /dev/null."""
    env: Mapping[str, str] = field(default_factory=dict)
    keep_children: bool = False
    """Whether processes that outlive the command become a job. Otherwise they end with it."""
    on_output: OnOutput | None = None
    cancel: Cancel | None = None


@dataclass(frozen=True, slots=True)
class Captured:
    """One output stream. It is whole if `size == len(head)`."""

    head: bytes = b""
    tail: bytes = b""
    size: int = 0
    file: str | None = None
    """Where the lanes find it saved."""
    saved: int = 0
    """Bytes in `file`. Fewer than `size` if it holds only the start."""


class Ending(StrEnum):
    """Why a process ended. `memory`, `processes`, `scratch` and `view` are keys of the policy's `limits`."""

    EXIT = "exit"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    MEMORY = "memory"
    PROCESSES = "processes"
    SCRATCH = "scratch"
    VIEW = "view"
    EXPOSED = "exposed"
    """The host created or replaced a guarded path, which the lane's mounts then no longer covered."""


@dataclass(frozen=True, slots=True)
class Finished:
    ending: Ending
    exit_code: int | None
    """128 + N after signal N. None if the sandbox ended the process."""
    stdout: Captured
    stderr: Captured
    cwd: str | None = None
    """Where bash text ended up, if known."""
    job: str | None = None
    """The job that its surviving children became."""
    killed_children: int = 0
    """Processes that outlived the command and were ended."""


@dataclass(frozen=True, slots=True)
class Job:
    id: str
    command: str
    running: bool
    exit_code: int | None


class Runner(Protocol):
    """A lane's resident runner. Every method is thread-safe, and raises `LaneError` if the lane fails."""

    def run(self, process: Process) -> Finished: ...

    def start(self, process: Process) -> Job:
        """Start a job, and return at once. The timeout does not apply."""

    def request(self, op: str, fields: Mapping[str, Any], payload: bytes = b"") -> tuple[dict[str, Any], bytes]:
        """One file operation, of which `tools.files.Files` is the typed face. The lane's `OSError` is raised here."""


class Jobs(Protocol):
    """The sandbox's background jobs. None of these starts a lane. An unknown id raises `ToolError`."""

    def all(self) -> tuple[Job, ...]: ...

    def output(self, job: str, wait: float, keep: int) -> tuple[Job, Captured]:
        """What the job wrote since the last time, waiting up to `wait` seconds for something."""

    def stop(self, job: str) -> Job: ...
