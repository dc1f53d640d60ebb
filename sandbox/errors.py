"""Errors, split by whose fault they are. Each message says what happened and what to do next."""

from __future__ import annotations

import errno
import os
import resource
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import MappingProxyType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.model import Remedy

FAILED = 125
"""The exit code for a failure of the sandbox, or a wrong use of it."""

_DESCRIPTORS_FOR_A_CALL = 32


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
    """Changes cannot be applied or undone, and the workspace is as it was. `remedy` is as in a `Note`."""

    def __init__(self, message: str, remedy: Remedy | None = None) -> None:
        super().__init__(message)
        self.remedy = remedy


class ConflictError(ChangeError):
    """Someone else changed `paths`, which are relative to the workspace, after the changes were worked out."""

    def __init__(self, message: str, paths: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.paths = frozenset(paths)


class ToolError(Exception):
    """The model asked for something that cannot be done. It becomes an `error` result, never an exception."""

    data: Mapping[str, object] = MappingProxyType({})
    """The result's `data`."""
    remedy: Remedy | None = None
    """As in a `Note`, whose text is the message."""

    def __init__(self, *args: object, remedy: Remedy | None = None) -> None:
        super().__init__(*args)
        self.remedy = remedy


class ToolDenied(ToolError):
    """A tool found, while it ran, that the policy forbids what was asked. It becomes a `denied` result."""


def descriptor_shortage() -> str:
    """The cause and the remedy if this process is all but out of file descriptors. Otherwise empty.

    It tries to open some, because an error often hides that cause: SQLite says only that it cannot open its file.
    """
    try:
        with ExitStack() as opened:
            for _ in range(_DESCRIPTORS_FOR_A_CALL):
                opened.callback(os.close, os.open("/", os.O_RDONLY))
    except OSError as error:
        if error.errno == errno.ENFILE:
            return "This machine has run out of file descriptors. Close programs, or raise fs.file-max."
        if error.errno == errno.EMFILE:
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            return (
                f"This process has run out of file descriptors, of which it may have {limit:,}. "
                "Close the sandboxes that it no longer needs, or raise the limit with `ulimit -n`."
            )
    return ""


def explained(error: Exception) -> str:
    """The message for a failure of the sandbox itself."""
    text = str(error) if isinstance(error, SandboxError) else f"The sandbox failed: {type(error).__name__}: {error}"
    shortage = descriptor_shortage()
    return text if shortage in text else f"{text.removesuffix('.')}. {shortage}"


@contextmanager
def as_sandbox_errors() -> Iterator[None]:
    """Goes round the public API, so that no bare `OSError` leaves it."""
    try:
        yield
    except OSError as error:
        raise SetupError(explained(error)) from error
    except SandboxError as error:
        error.args = (explained(error),)
        raise
