"""The kinds of call that no model can name, described as tools so that they take the same path as any other."""

from __future__ import annotations

from collections.abc import Callable

from pydantic import BaseModel, ConfigDict

from sandbox.model import Action, Effect, Part
from sandbox.policy import Intent, PolicyContext
from sandbox.tools.base import BaseTool, ToolArguments
from sandbox.workspace.external_access import ExternalAccess


class UndoArguments(ToolArguments):
    id: str | None = None


class UndoTool(BaseTool[UndoArguments]):
    """The user's own request to take a call back."""

    name = "undo"
    arguments = UndoArguments
    effect = Effect.MUTATING

    def intent(self, args: UndoArguments, context: PolicyContext) -> Intent:
        return Intent(self.name, self.effect, on_host=True)


class RewindTool(UndoTool):
    """The user's own request to go back to a checkpoint."""

    name = "rewind"


class ForkArguments(ToolArguments):
    parent: str
    twin: str
    """Each is a workspace, or in a service a sandbox's id."""


class ForkTool(UndoTool):
    """The user's own request for a fork, which is on record in the logs of both sandboxes."""

    name = "fork"
    arguments = ForkArguments  # type: ignore[assignment]

    def __init__(self, work: Callable[[], object] = lambda: None) -> None:
        self.work = work


class ExternalArguments(BaseModel):
    """Whatever the agent sent. It checks them itself."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)


class ExternalTool(BaseTool[ExternalArguments]):
    """One call of an agent's own tool. We judge and record it, and the agent carries it out."""

    arguments = ExternalArguments
    effect = Effect.UNKNOWN

    def __init__(self, name: str, access: ExternalAccess) -> None:
        self.name, self.access = name, access

    @property
    def obstacle(self) -> Part | None:
        """The part of a verdict that denies the call because the tool cannot be held to the rules."""
        return Part(self.name, self._effect, Action.DENY, self.access.obstacle) if self.access.obstacle else None

    @property
    def _effect(self) -> Effect:
        if not self.access.understood:
            return Effect.UNKNOWN
        return Effect.MUTATING if self.access.edits else Effect.READ_ONLY

    def intent(self, args: ExternalArguments, context: PolicyContext) -> Intent:
        return Intent(self.name, self._effect, reads=self.access.reads, edits=self.access.edits)
