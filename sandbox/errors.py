"""Errors, split by whose fault they are. Each message says what happened and what to do next."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType

FAILED = 125
"""The exit code for a failure of the sandbox, or a wrong use of it."""


class SandboxError(Exception):
    """The sandbox cannot do its job. The command line prints the message and exits with 125."""


class SetupError(SandboxError):
    """The machine or the workspace lacks something that we need."""


class PolicyError(SandboxError):
    """A policy is broken. The message gives the file, the line and the cause."""


class LaneError(SandboxError):
    """A lane died, hung or broke the protocol. Never the failure of a command."""


class AuditError(SandboxError):
    """A record cannot be written or read."""


class ChangeError(SandboxError):
    """Changes cannot be applied or undone, and the workspace is as it was."""


class ConflictError(ChangeError):
    """Someone else changed `paths`, which are relative to the workspace, after the changes were worked out."""

    def __init__(self, message: str, paths: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.paths = frozenset(paths)


class ToolError(Exception):
    """The model asked for something that cannot be done. It becomes an `error` result, never an exception."""

    data: Mapping[str, object] = MappingProxyType({})
    """The result's `data`."""


class ToolDenied(ToolError):
    """A tool found, while it ran, that the policy forbids what was asked. It becomes a `denied` result."""
