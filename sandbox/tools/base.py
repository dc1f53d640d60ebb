"""What a tool is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict

from sandbox.model import AnyNote, Change, Effect, Ending, Image, Lane, Status

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from sandbox.cancel import Cancel
    from sandbox.model import Jobs, OnOutput, Runner
    from sandbox.policy import Intent, Policy, PolicyContext


class Arguments(BaseModel):
    """The base of every tool's argument model. Field descriptions are written for the model."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


A = TypeVar("A", bound=BaseModel)


@dataclass(frozen=True, slots=True)
class ToolContext:
    """What one call of a tool may use."""

    scene: PolicyContext
    policy: Policy
    intent: Intent
    """What was judged. Use its paths, so that a link swapped since the verdict leads nowhere new."""
    lane: Lane
    runner: Runner
    """The lane that the verdict chose. It starts when first used."""
    jobs: Jobs
    seen: dict[str, str]
    """By resolved path, the version of each file that the model last read or wrote."""
    on_output: OnOutput | None = None
    cancel: Cancel | None = None
    loop: AbstractEventLoop | None = None
    """The caller's event loop, where a user's async tool runs."""
    exact_output: bool = False


@dataclass(frozen=True, slots=True)
class Outcome:
    """What a tool has to say. The pipeline adds the rest of the result."""

    output: str
    status: Status = Status.OK
    data: Mapping[str, Any] = field(default_factory=dict)
    images: tuple[Image, ...] = ()
    exit_code: int | None = None
    stdout: str = ""
    stderr: str = ""
    notes: tuple[AnyNote, ...] = ()
    cwd: str | None = None
    """The working directory for the next call."""
    ending: Ending | None = None
    job: str | None = None
    host_ports: tuple[int, ...] = ()
    """Ports on the host's loopback that a `host` rule let the command reach."""

    @property
    def cut_short(self) -> bool:
        """Whether the sandbox ended the command, so that its changes may be half made."""
        return self.ending not in (None, Ending.EXIT)


class BaseTool(ABC, Generic[A]):
    """A tool holds no state, so one instance serves every sandbox. Mistakes of the model raise `ToolError`."""

    name: str
    description: str
    arguments: type[A]
    effect: Effect
    """The most that any call of it may do."""
    concurrent: bool = True
    """Whether its read-only calls may run side by side."""
    max_result: int = 100_000
    """Characters of output. The pipeline cuts the middle out of anything longer."""

    @abstractmethod
    def intent(self, args: A, scene: PolicyContext) -> Intent:
        """What this call would do, for the policy to judge. It uses no lane."""

    def separable(self, args: A) -> bool:
        """Whether the call can go on without some of its intent's `reads`, and then reports each of those itself."""
        return False


class Tool(BaseTool[A]):
    @abstractmethod
    def run(self, args: A, context: ToolContext) -> Outcome: ...


@dataclass(frozen=True, slots=True)
class Draft:
    """A change to one file, worked out but not yet made."""

    path: str
    """Absolute and resolved."""
    before: bytes | None
    """None if the file does not exist."""
    after: bytes | None
    """None to delete it."""
    change: Change
    outcome: Outcome
    """What to tell the model once the change is made."""


class EditingTool(BaseTool[A]):
    """A tool that knows its change beforehand, so that the diff is what gets approved."""

    effect = Effect.MUTATING
    concurrent = False

    @abstractmethod
    def draft(self, args: A, context: ToolContext) -> Draft:
        """Work out the change in the read lane."""

    @abstractmethod
    def commit(self, draft: Draft, context: ToolContext) -> None:
        """Make exactly that change in the write lane, or raise `ToolError` if the file is no longer `before`."""
