"""Gathers what a policy needs to know about the host, so that judging itself reads no file."""

from __future__ import annotations

from collections.abc import Callable

from sandbox.places import host_home
from sandbox.policy import PolicyContext, resolver
from sandbox.workspace.repository import Repository


def policy_context(
    repository: Repository,
    *,
    cwd: str | None = None,
    can_preview: bool = True,
    mounted: Callable[[str], bool] = lambda path: False,
) -> PolicyContext:
    """The context of a call in the repository's workspace. Every other context is a `replace` of one made here."""
    workspace, home = repository.workspace, host_home()
    return PolicyContext(
        workspace,
        cwd or workspace,
        home,
        can_preview,
        resolve=resolver(workspace, home),
        spared=repository.spared,
        host_runs=repository.host_runs,
        rewrites=repository.rewrites,
        mounted=mounted,
    )
