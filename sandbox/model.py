"""The words that every package shares, and the frozen values that travel between them.

It also has the interface through which a tool uses the lane that it runs in.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Protocol

from sandbox.cancel import Cancel


class Effect(StrEnum):
    """What a call's text shows."""

    READ_ONLY = "read_only"
    MUTATING = "mutating"
    UNKNOWN = "unknown"


SEVERITY = {effect: rank for rank, effect in enumerate(Effect)}


class Action(StrEnum):
    """What the policy says. Combine actions with `max(actions, key=STRICTNESS.__getitem__)`."""

    ALLOW = "allow"
    PREVIEW = "preview"
    ASK = "ask"
    DENY = "deny"


STRICTNESS = {action: rank for rank, action in enumerate(Action)}


class Status(StrEnum):
    OK = "ok"
    ERROR = "error"
    TIMEOUT = "timeout"
    DENIED = "denied"
    PENDING = "pending"


class Lane(StrEnum):
    """Where a call runs. `host` is only for the user's own Python tools."""

    READ = "read"
    PREVIEW = "preview"
    WRITE = "write"
    HOST = "host"


class Commands(StrEnum):
    """How a policy runs the commands that may change something, where no rule decides."""

    PREVIEWED = "previewed"
    DIRECT = "direct"
    READ_ONLY = "read_only"
    IN_ROOT = "in_root"


@dataclass(frozen=True, slots=True)
class Limits:
    timeout: float = 60.0
    max_timeout: float = 600.0
    memory: int = 2 << 30
    cpus: float = 2.0
    processes: int = 512
    scratch: int = 4 << 30
    """Bytes in the sandbox's own /tmp and the lanes' home folders, or that it adds to a private root."""
    view: int = 2 << 30
    """Bytes that one preview may write."""
    cache: int = 10 << 30
    """Bytes of downloads and build caches that one workspace keeps."""


@dataclass(frozen=True, slots=True)
class Access:
    """What one call gets beyond its lane. Paths are absolute and resolved."""

    network: bool = False
    env: tuple[str, ...] = ()
    """Names of host variables."""
    files: tuple[str, ...] = ()
    """Hidden files to reveal, read-only."""
    ports: tuple[int, ...] = ()
    """TCP ports on the host's loopback."""
    ssh_agent: bool = False
    writable: tuple[str, ...] = ()
    """Protected paths to make writable, or to let the call create."""
    readable: tuple[str, ...] = ()
    """Paths outside the workspace to mount read-only."""
    signing: bool = field(default=False, repr=False)
    """Whether the host signs commits and tags for it. The digests of stored requests take in the `repr` without it."""

    @property
    def private(self) -> bool:
        """Whether a job that has it is out of reach of unapproved calls. Only further folders to read do not count."""
        return replace(self, readable=()) != NO_ACCESS


NO_ACCESS = Access()


@dataclass(frozen=True, slots=True)
class Origin:
    """A rule as people know it: its text, such as `bash: git push`, and where it stands."""

    text: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.text} ({self.file}:{self.line})"


@dataclass(frozen=True, slots=True)
class Part:
    """One simple command, path or host of a call, as the policy judged it."""

    text: str
    effect: Effect
    action: Action
    reason: str
    rule: Origin | None = None
    """None where `defaults` decided."""
    span: tuple[int, int] | None = None
    """Where a simple command stands in the command's text."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """The policy's answer to a call. The strictest part gives `action`, `reason` and `rule`."""

    effect: Effect
    action: Action
    reason: str
    rule: Origin | None = None
    parts: tuple[Part, ...] = ()
    lane: Lane = Lane.WRITE
    """Where the call runs once it may."""
    access: Access = NO_ACCESS
    hosts: tuple[str, ...] = ()
    """Hosts that the call's text names. Approving the call approves them."""
    scratch: bool = False
    """Whether a read-only call writes to the sandbox's /tmp, so that later calls in a batch must wait for it."""


class Remedy(StrEnum):
    """What the model can do about a note or an error. Each way in says it in the terms of its own tools."""

    DIRECT = "direct"
    NETWORK = "network"
    BACKGROUND = "background"
    LONGER_TIMEOUT = "longer_timeout"
    FOLLOW_JOB = "follow_job"
    FILES = "files"
    PORTS = "ports"


PHRASES: Mapping[Remedy, str] = {
    Remedy.DIRECT: "run bash with direct=true, or make `# sandbox: direct` the first line",
    Remedy.NETWORK: "run bash with network=true, or make `# sandbox: network` the first line",
    Remedy.FILES: "run bash with files=[PATH], or make `# sandbox: files=PATH` the first line",
    Remedy.PORTS: "run bash with ports=[PORT], or make `# sandbox: ports=PORT` the first line",
    Remedy.BACKGROUND: "set background=true",
    Remedy.LONGER_TIMEOUT: "set a longer timeout, or background=true",
    Remedy.FOLLOW_JOB: "read it with job_output; end it with stop_job",
}
"""The remedies as orders to a model that has our own tools."""


@dataclass(frozen=True, slots=True)
class Note:
    """One way in which the sandbox may have shaped a result."""

    text: str
    """Whole sentences. With a remedy it may end in a clause for that to complete, such as `To keep them,`."""
    remedy: Remedy | None = None

    def worded(self, phrases: Mapping[Remedy, str] = PHRASES) -> str:
        if self.remedy is None:
            return self.text
        phrase = phrases[self.remedy]
        return f"{self.text} {phrase[0].upper() + phrase[1:] if self.text.endswith('.') else phrase}."


class ChangeKind(StrEnum):
    CREATED = "created"
    MODIFIED = "modified"
    DELETED = "deleted"
    MODE = "mode"
    LINK = "link"


class Role(StrEnum):
    """What a changed path is to its project. It decides how `summary.summarise` shows the change."""

    FILE = "file"
    GIT = "git"
    """A ref, the index, the stash or another part of git's state. `detail` says what happened, in git's terms."""
    OUTPUT = "output"
    """What a build wrote, and git ignores. It has no diff."""
    DEPENDENCY = "dependency"
    """Part of a folder of installed packages. It has no diff."""


@dataclass(frozen=True, slots=True)
class Change:
    """One path that a call changes."""

    path: str
    """Relative to the workspace."""
    kind: ChangeKind
    diff: str = ""
    """Bounded unified hunks. Empty where there is no text to show."""
    detail: str = ""
    """What a diff cannot say, such as `0644 -> 0755`, `-> target` or `binary, 12 kB`."""
    added: int = 0
    removed: int = 0
    folder: bool = False
    protected: bool = False
    points_outside: bool = False
    role: Role = Role.FILE
    group: str = ""
    """The git, output or dependency folder that it belongs to. Empty for a file, and for output among the sources."""
    discards: bool = False
    """Whether it throws away work that git then no longer has: uncommitted content, commits or a stash."""
    packages: str = ""
    """The packages that come or go with it, one a line: `+NAME VERSION` or `-NAME VERSION`."""


@dataclass(frozen=True, slots=True)
class Image:
    mime_type: str
    data: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call as it was asked for."""

    id: str
    tool: str
    args: Mapping[str, Any]
    """JSON values. Arguments that were no JSON object stand under the key `raw`."""
    cwd: str
    run: str = ""
    agent: str = ""
    via: str = "api"
    """The way in: api, cli, mcp, or the name of a hook or an adapter."""
    user: str = ""
    """Who made it, where that is not the user of this process: the name of a token."""
    run_as: str = ""
    """The user of a private root as whom it acts. Empty for the image's own."""


@dataclass(frozen=True, slots=True)
class Result:
    status: Status
    output: str
    """The text for the model, notes included."""
    exit_code: int | None = None
    changes: tuple[Change, ...] = ()
    applied: bool = False
    """Whether `changes` are now in the workspace."""
    id: str = ""
    """Names the call in the audit log, for `undo`, and for `resume` while it is pending."""
    stdout: str = ""
    stderr: str = ""
    notes: tuple[str, ...] = ()
    """How the sandbox may have shaped this result."""
    data: Mapping[str, Any] = field(default_factory=dict)
    """The tool's answer as JSON values, for programs."""
    images: tuple[Image, ...] = ()
    verdict: Verdict | None = None
    """None if the call was invalid."""
    lane: Lane | None = None
    """None if nothing ran."""
    duration: float = 0.0
    fault: bool = False
    """True if the sandbox itself failed, not the call."""
    ending: Ending | None = None
    """Why the command ended. None if no command ran in the foreground."""
    job: str | None = None
    """The job that the call started, or asked about."""
    cwd: str | None = None
    """The folder in which the command ended, if that carries over."""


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
    exact_output: bool = False
    """Whether `on_output` gets bytes that are not UTF-8 as surrogate escapes, which encode back to the same bytes."""
    cancel: Cancel | None = None
    prelude: str = ""
    """Bash text that runs before the command, in the same shell."""
    tty: bool = False
    """Whether a job's three streams are a terminal."""
    user: str = ""
    """As `Call.run_as`."""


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
    variables: Mapping[str, str | None] | None = None
    """How the exported variables of bash text ended up differing from the lane's, if known. See `shell.exports`."""


@dataclass(frozen=True, slots=True)
class Job:
    id: str
    command: str
    running: bool
    exit_code: int | None


MAX_FILE_BYTES = 100 << 20
"""The largest file that is read from a lane, or written to one, whole."""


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
