"""The words that every package shares, and the frozen values that travel between them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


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


@dataclass(frozen=True, slots=True)
class Limits:
    timeout: float = 60.0
    max_timeout: float = 600.0
    memory: int = 2 << 30
    cpus: float = 2.0
    processes: int = 512
    scratch: int = 4 << 30
    """Bytes in the sandbox's own /tmp and the lanes' home folders."""
    view: int = 2 << 30
    """Bytes that one preview may write."""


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


class ChangeKind(StrEnum):
    CREATED = "created"
    MODIFIED = "modified"
    DELETED = "deleted"
    MODE = "mode"
    LINK = "link"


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
