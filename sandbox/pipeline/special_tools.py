"""The two kinds of call that no model can name, described as tools so that they take the same path as any other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from sandbox.model import Change, Effect, Status
from sandbox.policy import Intent, PolicyContext
from sandbox.tools.base import BaseTool, Outcome, ToolArguments


class UndoArguments(ToolArguments):
    id: str | None = None


class UndoTool(BaseTool[UndoArguments]):
    """The user's own request to take a call back."""

    name = "undo"
    arguments = UndoArguments
    effect = Effect.MUTATING

    def intent(self, args: UndoArguments, context: PolicyContext) -> Intent:
        return Intent(self.name, self.effect, on_host=True)


@dataclass(frozen=True, slots=True)
class ExternalAccess:
    """What an agent's own tool would do on the host. Paths are absolute, and resolved as the host does."""

    reads: tuple[str, ...] = ()
    edits: tuple[str, ...] = ()
    changes: Callable[[], tuple[Change, ...]] = tuple
    """What to record, and to show if a person is asked. It reads the files, so it is never called for a denied call."""
    hosts: tuple[str, ...] = ()
    understood: bool = True
    """If not, only a rule that denies the tool or asks about it applies."""
    host_tmp_paths: frozenset[str] = frozenset()
    """Those of its paths in /tmp that are the host's own, and no copy of the sandbox's."""
    obstacle: str = ""
    """Why the tool cannot be held to the rules, if it cannot."""


class ExternalArguments(BaseModel):
    """Whatever the agent sent. It checks them itself."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)


class ExternalTool(BaseTool[ExternalArguments]):
    """One call of an agent's own tool. We judge and record it, and the agent carries it out."""

    arguments = ExternalArguments
    effect = Effect.UNKNOWN

    def __init__(self, name: str, access: ExternalAccess) -> None:
        """`name` is ours for the tool where we have one, so that `tool` rules bind it."""
        self.name, self.access = name, access
        self.report = Outcome("The agent did not report on this call.", Status.ERROR)
        """What the agent says came of it. Set it before the call is finished."""

    def intent(self, args: ExternalArguments, context: PolicyContext) -> Intent:
        if not self.access.understood:
            return Intent(self.name, Effect.UNKNOWN)
        effect = Effect.MUTATING if self.access.edits else Effect.READ_ONLY
        return Intent(self.name, effect, reads=self.access.reads, edits=self.access.edits)
