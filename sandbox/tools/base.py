"""The interface between the pipeline and a tool.

The pipeline validates a call's arguments, and asks the tool for its `intent`. Once the policy allows that, a `Tool`
is `run`. An `EditingTool` works in two steps, `draft` and `commit`, so that its diff can be approved in between.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict

from sandbox.cancel import Cancel
from sandbox.lanes.lane_files import Files
from sandbox.model import Change, Effect, Ending, Image, Jobs, Lane, Note, OnOutput, Runner, Status
from sandbox.policy import Intent, Policy, PolicyContext
from sandbox.workspace.repository import Repository
from sandbox.workspace.secrets.masking import Masking

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class ToolArguments(BaseModel):
    """The base of every tool's argument model. Field descriptions are written for the model."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


A = TypeVar("A", bound=BaseModel)


@dataclass(frozen=True, slots=True)
class ToolContext:
    """What one call of a tool may use."""

    policy_context: PolicyContext
    policy: Policy
    intent: Intent
    """What was judged. Use its paths, so that a link swapped since the verdict leads nowhere new."""
    lane: Lane
    runner: Runner
    """The lane that the verdict chose. It starts when first used."""
    jobs: Jobs
    repository: Repository
    """Facts about git. A tool learns all else about the workspace's files through `runner`."""
    masking: Masking
    """The pipeline masks a whole result, but cannot recognise part of a secret. So mask a text before cutting it."""
    seen: dict[str, str]
    """By resolved path, the version of each file that the model last read or wrote."""
    on_output: OnOutput | None = None
    cancel: Cancel | None = None
    loop: AbstractEventLoop | None = None
    """The caller's event loop, where a user's async tool runs."""
    exact_output: bool = False
    """As in `Process`."""
    type_into: Callable[[str, str, str, str], None] | None = None
    """`JobTable.type`."""

    @property
    def workspace(self) -> str:
        return self.policy_context.workspace

    @property
    def cwd(self) -> str:
        return self.policy_context.cwd

    @property
    def files(self) -> Files:
        """The lane's file operations."""
        return Files(self.runner)

    def is_hidden(self, path: str, *, folder: bool = False) -> bool:
        return bool(self.policy.hidden(path, self.policy_context, folder=folder))


@dataclass(frozen=True, slots=True)
class Outcome:
    """What a tool returns. The pipeline makes a `Result` of it, whose fields of the same names these become."""

    output: str
    status: Status = Status.OK
    data: Mapping[str, Any] = field(default_factory=dict)
    images: tuple[Image, ...] = ()
    exit_code: int | None = None
    stdout: str = ""
    stderr: str = ""
    notes: tuple[Note, ...] = ()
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
    later_arguments: frozenset[str] = frozenset()
    """Those that format 1 of a pending request did not have. At their defaults, its binding leaves them out."""
    effect: Effect
    """The strongest effect that a call of it can have."""
    concurrent: bool = True
    """Whether its read-only calls may run side by side."""
    max_result: int = 100_000
    """Characters of output. The pipeline cuts the middle out of anything longer."""

    @abstractmethod
    def intent(self, args: A, policy_context: PolicyContext) -> Intent:
        """What this call would do, for the policy to judge. It uses no lane."""

    def separable(self, args: A) -> bool:
        """Whether the call can go on without some of its intent's `reads`, and then reports each of those itself."""
        return False


class Tool(BaseTool[A]):
    """A tool that does its work in one step."""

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
    known_to_model: bool = True
    """Whether the model knows the new content. It does not know what a program uploads."""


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
