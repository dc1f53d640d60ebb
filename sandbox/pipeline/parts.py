"""The long-lived parts of one sandbox, each made when first needed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from threading import RLock
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from weakref import WeakValueDictionary

from sandbox.errors import SandboxError, SetupError
from sandbox.lanes.pool import LanePool
from sandbox.pipeline.turns import Turns
from sandbox.places import find_workspace, host_home
from sandbox.policy import Policy, PolicyContext, PolicySource, resolver
from sandbox.tools.registry import Registry
from sandbox.workspace.changes.location import journal
from sandbox.workspace.repository import Repository
from sandbox.workspace.secrets.known import Secrets

if TYPE_CHECKING:
    from sandbox.approval import Approvals
    from sandbox.audit import AuditLog
    from sandbox.lanes.network.forwarder import PortForwarder
    from sandbox.tools.base import BaseTool
    from sandbox.workspace.changes.store import Store
    from sandbox.workspace.view_pool import Views

T = TypeVar("T")


class _part(Generic[T]):
    """Made when first read, and only once however many threads read it. From then on it is a plain attribute."""

    def __init__(self, make: Callable[[Parts], T]) -> None:
        self._make = make

    def __get__(self, parts: Parts, _: object = None) -> T:
        made: dict[str, T] = parts.__dict__
        name = self._make.__name__
        with parts._lock:
            if name not in made:
                made[name] = self._make(parts)
            return made[name]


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
        try:
            self._journal = str(journal(self.workspace))
        except OSError as error:
            remedy = "Set XDG_STATE_HOME to a folder that you can write."
            raise SetupError(f"Cannot make the state folder {error.filename}: {error.strerror}. {remedy}") from error
        self.registry = Registry(tools)
        self.source = PolicySource(self.workspace, policy, environ)
        self.last_policy = self.source.current()
        self.lanes = LanePool(self.workspace, self.last_policy, backend)
        self.turns = Turns()
        self.preview_turns = Turns()
        self.seen: dict[str, str] = {}
        self._file_turns: WeakValueDictionary[str, Turns] = WeakValueDictionary()
        self._home = host_home()
        self.resolve = resolver(self.workspace, self._home)
        self.repository = Repository(self.workspace)
        self.secrets = Secrets(self.lanes, self.repository, lambda: self.scene(self.workspace))
        self.jobs = self.secrets.jobs
        """As tools see them, with the secrets masked."""
        self._lock = RLock()
        self._news: tuple[str, ...] = ()
        self._closed = False

    def ready(self) -> None:
        """Before any call: finish or roll back what a killed process was applying."""
        if self._closed:
            raise SandboxError("This sandbox is closed. Make a new one.")
        if (self._has("store") or os.access(self._journal, os.F_OK)) and (news := self.store.recover()):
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
                if self._has("store"):
                    self.store.use(policy)
                self.last_policy = policy
        return self.last_policy

    def scene(self, cwd: str) -> PolicyContext:
        can_preview = self.lanes.can_preview() and not (self._has("views") and self.views.failure)
        git = self.repository
        facts = (self.resolve, git.spared, git.host_runs, git.rewrites, self._is_mounted)
        return PolicyContext(self.workspace, cwd, self._home, can_preview, *facts)

    def _is_mounted(self, path: str) -> bool:
        return self.lanes.guard.shows(path)

    def turns_at(self, path: str) -> Turns:
        with self._lock:
            return self._file_turns.setdefault(path, Turns())

    @property
    def has_jobs(self) -> bool:
        """Whether any lane may be serving ports to others."""
        return self._has("switchboard") and self.switchboard.busy

    @_part
    def audit(self) -> AuditLog:
        from sandbox.audit import AuditLog

        return AuditLog(self.workspace, self.secrets.text)

    @_part
    def approvals(self) -> Approvals:
        from sandbox.approval import Approvals

        return Approvals(self.source)

    @_part
    def switchboard(self) -> PortForwarder:
        from sandbox.lanes.network.forwarder import PortForwarder

        return PortForwarder(self.lanes.jobs, lambda: self.last_policy.publish, self.tell)

    @_part
    def store(self) -> Store:
        from sandbox.workspace.changes.store import Store

        return Store(self.workspace, self.last_policy)

    @_part
    def views(self) -> Views:
        from sandbox.workspace.view_pool import Views

        return Views(self.lanes)

    def _has(self, part: str) -> bool:
        return part in self.__dict__

    def close(self) -> None:
        self._closed = True
        try:
            if self._has("views"):
                self.views.close()
            if self._has("switchboard"):
                self.switchboard.close()
            self.lanes.close()
        finally:
            if self._has("audit"):
                self.audit.close()
