"""The context for judging with no sandbox at hand."""

from sandbox.policy import PolicyContext
from sandbox.workspace.policy_context import policy_context
from sandbox.workspace.repository import Repository


def scene_at(workspace: str) -> PolicyContext:
    return policy_context(Repository(workspace))
