"""What a policy is told: the call's intent, and the facts about the machine that keep judging pure."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

from sandbox.model import Effect

SCRATCH = "/tmp"


@dataclass(frozen=True, slots=True)
class Scene:
    workspace: str
    cwd: str
    home: str
    """The user's home folder on the host."""
    can_preview: bool
    resolve: Callable[[str], str]
    """From an absolute path to the one that it leads to. See `resolver`."""
    tracked: Callable[[str], bool]
    """Whether git tracks the file at an absolute path."""

    def in_workspace(self, path: str) -> bool:
        return within(path, self.workspace)

    def in_scratch(self, path: str) -> bool:
        """Whether a path lies in the sandbox's own /tmp."""
        return _in_scratch(path, self.workspace, self.home)


@dataclass(frozen=True, slots=True)
class Intent:
    """What one call would do. Paths are absolute and resolved."""

    tool: str
    effect: Effect
    """Ignored where there is a `command`, whose text shows it."""
    command: str | None = None
    cwd: str | None = None
    reads: tuple[str, ...] = ()
    edits: tuple[str, ...] = ()
    direct: bool = False
    network: bool = False
    background: bool = False
    on_host: bool = False
    needs_approval: bool = False


def within(path: str, folder: str) -> bool:
    """Whether a path is the folder, or lies below it."""
    return path.startswith(folder) and (path[len(folder) : len(folder) + 1] in ("", "/") or folder == "/")


def host_home() -> str:
    return os.path.realpath(os.path.expanduser("~"))


def resolver(workspace: str, home: str | None = None) -> Callable[[str], str]:
    """A `Scene.resolve` that follows links on the host, except in /tmp, of which the sandbox has its own."""
    users_home = home or host_home()

    def resolve(path: str) -> str:
        if "\0" in path:
            return os.path.normpath(path)
        if not path.startswith(workspace + "/") or "/." in path or "//" in path or path.endswith("/"):
            plain = "/" + os.path.normpath(path).lstrip("/")
            return plain if _in_scratch(plain, workspace, users_home) else os.path.realpath(path)
        return _resolve_below(workspace, path)

    return resolve


def _resolve_below(folder: str, path: str) -> str:
    """`realpath`, without looking again at the components of a folder that is already resolved."""
    end = len(folder)
    while end != -1:
        end = path.find("/", end + 1)
        if os.path.islink(path if end == -1 else path[:end]):
            return os.path.realpath(path)
    return path


def _in_scratch(path: str, workspace: str, home: str) -> bool:
    return (
        within(path, SCRATCH)
        and not within(path, workspace)
        and not (home.startswith(SCRATCH + "/") and within(path, home))
    )
