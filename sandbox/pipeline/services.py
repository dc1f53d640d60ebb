"""What every call draws on: the long-lived `Services` of its sandbox, and the options of its `Caller`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from sandbox.approval import AnyApprover
from sandbox.approval.approvals import Approvals
from sandbox.audit import AuditLog
from sandbox.cancel import Cancel
from sandbox.model import PHRASES, Note, OnOutput, Remedy
from sandbox.pipeline.decide import would_allow
from sandbox.pipeline.shell_memory import ShellMemory
from sandbox.policy import Policy, PolicySource
from sandbox.tools.base import BaseTool
from sandbox.tools.registry import Registry
from sandbox.workspace.door import Workspace
from sandbox.workspace.forking import Forks
from sandbox.workspace.imports import never_import_from
from sandbox.workspace.locks import ReadWriteLock
from sandbox.workspace.origin import NO_ORIGIN, WorkspaceOrigin
from sandbox.workspace.root_history import RootHistory, ShellSnapshot

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from sandbox.lanes.roots.private_root import PrivateRoot


@dataclass(frozen=True, slots=True)
class Caller:
    """What belongs to whoever makes a call, and not to the sandbox."""

    approver: AnyApprover | None = None
    cwd: str | None = None
    """Where the call starts. None uses, and moves, the sandbox's own working directory."""
    shell: str | None = ""
    """Names the shell whose exported variables the call starts with, and changes. None has and keeps none."""
    on_output: OnOutput | None = None
    exact_output: bool = False
    cancel: Cancel = field(default_factory=Cancel)
    environ: Mapping[str, str] = field(default_factory=lambda: os.environ)
    """Where a rule's `with` finds its variables and the SSH agent."""
    run_as: str = ""
    """On a private root, the image's user who runs the call."""
    run: str = ""
    agent: str = ""
    via: str = "api"
    user: str = ""
    phrases: Mapping[Remedy, str] = field(default_factory=lambda: PHRASES)
    """How this caller's model can follow each remedy."""
    loop: AbstractEventLoop | None = None
    """Where async approvers and tools run."""


class Services:
    """The parts of one sandbox that outlive a call. Thread-safe."""

    def __init__(
        self,
        source: PolicySource,
        backend: str,
        tools: Iterable[BaseTool[Any]],
        origin: WorkspaceOrigin = NO_ORIGIN,
        root: PrivateRoot | None = None,
    ) -> None:
        """It closes `root`."""
        self.source, self.origin, self.alias = source, origin, origin.alias(source.workspace)
        self.registry = Registry(tools)
        self.workspace = Workspace(source.workspace, source.current(), backend, root)
        self.root_history = RootHistory(self.workspace, root, self) if root else None
        self.forks = Forks(self.workspace, origin, self.root_history)
        never_import_from(source.workspace, self.workspace.repository.own_code)
        self.audit = AuditLog(self.workspace.repository, self.workspace.secrets.text)
        self.audit.push_to(source.current().audit)
        self.approvals = Approvals(source, partial(would_allow, self.workspace, self.registry))
        self.cwd = self.workspace.workdir
        """Where the next call starts."""
        self.shells = ShellMemory()
        self.seen: dict[str, str] = {}
        """By resolved path, the version of each file that the model last read or wrote."""
        self.reruns = ReadWriteLock()
        """Previews that are run again go one after another, or each would outdate the next once more."""
        self._file_locks: WeakValueDictionary[str, ReadWriteLock] = WeakValueDictionary()
        self._mutex = Lock()

    def policy(self) -> Policy:
        """The policy in force now, which the workspace then follows too."""
        if self.source.current() is not self.workspace.policy:
            with self._mutex:
                self.workspace.use(self.source.current())
        return self.workspace.policy

    def working_directory(self) -> str:
        """`cwd`, which goes back to the top of the workspace if its folder has been deleted."""
        cwd, top = self.cwd, self.workspace.workdir
        if cwd != top and (self.root_history or cwd.startswith(top + "/")) and not self.workspace.is_folder(cwd):
            self.workspace.add_note(Note(f"The working directory {cwd} is gone. It is now {top}."))
            self.cwd = cwd = top
        return cwd

    def shell_snapshot(self) -> ShellSnapshot:
        return ShellSnapshot(self.alias.in_lane(self.cwd), self.shells.all())

    def take_up(self, state: ShellSnapshot) -> None:
        """Go on from where a parent was, or from where this sandbox was at a checkpoint."""
        self.cwd = self.alias.on_host(state.cwd)
        self.shells, self.seen = ShellMemory(state.variables), {}

    def file_lock(self, path: str) -> ReadWriteLock:
        """Edits of one file hold it from draft to write, so that each builds on the last."""
        with self._mutex:
            return self._file_locks.setdefault(path, ReadWriteLock())

    def close(self) -> None:
        with ExitStack() as closing:
            closing.callback(self.audit.close)
            closing.callback(self.forks.spares.close)
            if self.root_history:
                closing.callback(self.root_history.root.close)
            self.workspace.close()
