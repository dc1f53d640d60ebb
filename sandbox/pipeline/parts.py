"""The long-lived parts of one sandbox, each made when first needed."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from threading import RLock
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from sandbox.approval import Approvals
from sandbox.audit import AuditLog
from sandbox.errors import SandboxError
from sandbox.isolation.lanes import Lanes
from sandbox.pipeline.turns import Turns
from sandbox.places import find_workspace
from sandbox.policy import Policy, PolicySource, Scene, resolver
from sandbox.repository import Repository
from sandbox.tools.registry import Registry

if TYPE_CHECKING:
    from sandbox.changes import Store
    from sandbox.isolation.network.switchboard import Switchboard
    from sandbox.isolation.secrets.masking import Masking
    from sandbox.isolation.views import Views
    from sandbox.tools.base import BaseTool
    from sandbox.tools.runner import Jobs


class Parts:
    def __init__(
        self,
        workspace: str | os.PathLike[str],
        policy: str | os.PathLike[str],
        backend: str,
        tools: Iterable[BaseTool[Any]],
        environ: Mapping[str, str],
    ) -> None:
        self.workspace = self.cwd = find_workspace(workspace)
        self.registry = Registry(tools)
        self.source = PolicySource(self.workspace, policy, environ)
        self.last_policy = self.source.current()
        self.lanes = Lanes(self.workspace, self.last_policy, backend)
        self.jobs: Jobs = self.lanes.jobs
        """As tools see them, with each one's secrets masked."""
        self.approvals = Approvals(self.source)
        self.audit = AuditLog(self.workspace)
        self.turns = Turns()
        self.preview_turns = Turns()
        self.seen: dict[str, str] = {}
        self._file_turns: WeakValueDictionary[str, Turns] = WeakValueDictionary()
        self._home = os.path.realpath(os.path.expanduser("~"))
        self.resolve = resolver(self.workspace, self._home)
        self.repository = Repository(self.workspace)
        self._lock = RLock()
        self._store: Store | None = None
        self._views: Views | None = None
        self._switchboard: Switchboard | None = None
        self._news: tuple[str, ...] = ()
        self._closed = False

    def ready(self) -> None:
        """Before any call: finish or roll back what a killed process was applying."""
        if self._closed:
            raise SandboxError("This sandbox is closed. Make a new one.")
        if news := self.store.recover():
            self.tell(*news)

    def tell(self, *news: str) -> None:
        with self._lock:
            self._news += news

    def take_news(self) -> tuple[str, ...]:
        """What happened between calls, for the next result to tell."""
        if not self._news:
            return ()
        with self._lock:
            news, self._news = self._news, ()
        return news

    def working_directory(self) -> str:
        cwd = self.cwd
        if cwd.startswith(self.workspace + "/") and not os.path.isdir(cwd):
            with self._lock:
                self._news += (f"The working directory {cwd} is gone. It is now {self.workspace}.",)
                self.cwd = cwd = self.workspace
        return cwd

    def policy(self) -> Policy:
        """The policy in force now, which every part then follows."""
        if self.source.current() is not self.last_policy:
            with self._lock:
                policy = self.source.current()
                self.lanes.use(policy)
                if self._store:
                    self._store.use(policy)
                self.last_policy = policy
        return self.last_policy

    def scene(self, cwd: str) -> Scene:
        can_preview = self.lanes.can_preview() and not (self._views and self._views.failure)
        git = self.repository
        facts = (self.resolve, git.tracked, git.host_runs, git.rewrites, self._is_mounted)
        return Scene(self.workspace, cwd, self._home, can_preview, *facts)

    def _is_mounted(self, path: str) -> bool:
        return self.lanes.guard.shows(path)

    def turns_at(self, path: str) -> Turns:
        with self._lock:
            return self._file_turns.setdefault(path, Turns())

    def mask_job(self, job: str, masking: Masking, after_cut: bool) -> None:
        from sandbox.isolation.secrets.runners import MaskedJobs

        if not isinstance(self.jobs, MaskedJobs):
            self.jobs = MaskedJobs(self.jobs)
        self.jobs.mask(job, masking, after_cut)

    @property
    def has_jobs(self) -> bool:
        """Whether any lane may be serving ports to others."""
        return self._switchboard is not None and self._switchboard.busy

    @property
    def switchboard(self) -> Switchboard:
        with self._lock:
            if self._switchboard is None:
                from sandbox.isolation.network.switchboard import Switchboard

                self._switchboard = Switchboard(self.lanes.jobs, lambda: self.last_policy.publish, self.tell)
            return self._switchboard

    @property
    def store(self) -> Store:
        with self._lock:
            if self._store is None:
                from sandbox.changes import Store

                self._store = Store(self.workspace, self.last_policy)
            return self._store

    @property
    def views(self) -> Views:
        with self._lock:
            if self._views is None:
                from sandbox.isolation.views import Views

                self._views = Views(self.lanes)
            return self._views

    def close(self) -> None:
        self._closed = True
        try:
            if self._views:
                self._views.close()
            if self._switchboard:
                self._switchboard.close()
            self.lanes.close()
        finally:
            self.audit.close()
