"""Which workspaces a server has. Approvals, history and audit are read by workspace, from what is stored on disk.

So the same routes serve the sandboxes of `sandbox serve`, and one person's folders, whose calls other processes make.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from sandbox.api import Sandbox
from sandbox.server.responses import Problem
from sandbox.server.tokens import Principal


@dataclass(frozen=True, slots=True)
class ServedWorkspace:
    id: str
    path: str
    """Resolved."""
    name: str
    """What to call it on a page."""
    owner: str
    """The name of the token that created it."""


class Workspaces(ABC):
    @abstractmethod
    def all(self) -> list[ServedWorkspace]: ...

    @abstractmethod
    def opened(self, workspace: ServedWorkspace) -> AbstractContextManager[Sandbox]:
        """A sandbox on the workspace, for the length of the block. It blocks, so use it in a thread."""

    def get(self, id: str) -> ServedWorkspace | None:
        return next((workspace for workspace in self.all() if workspace.id == id), None)

    def visible_to(self, principal: Principal) -> list[ServedWorkspace]:
        return [workspace for workspace in self.all() if principal.sees(workspace.owner)]

    def recorded(self, principal: Principal, only: str | None = None) -> list[ServedWorkspace]:
        """Those whose audit logs the principal may read, or `only` that with this id. A log outlives its sandbox."""
        return [workspace for workspace in self.visible_to(principal) if only in (None, workspace.id)]

    def find(self, id: str, principal: Principal) -> ServedWorkspace:
        """Another agent's workspace looks exactly like one that does not exist."""
        workspace = self.get(id)
        if workspace is None or not principal.sees(workspace.owner):
            raise no_such_sandbox(id)
        return workspace


def no_such_sandbox(id: str) -> Problem:
    return Problem(404, f"There is no sandbox {id[:40]!r} for this token. It may have been removed, or have expired.")


async def _workspaces(request: Request) -> Workspaces:
    workspaces: Workspaces = request.app.state.workspaces
    return workspaces


Served = Annotated[Workspaces, Depends(_workspaces)]
