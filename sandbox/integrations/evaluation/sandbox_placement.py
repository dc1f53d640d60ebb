"""Where a task's sandboxes run: on this machine, or on a server. Each place finds the image, and opens and removes."""

from __future__ import annotations

import asyncio
import os
import ssl
import tempfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from logging import getLogger
from threading import Lock
from typing import Any, Generic, TypeVar

from sandbox.api import AsyncSandbox
from sandbox.audit.database import log_path
from sandbox.errors import SandboxError, SetupError
from sandbox.fs import nofollow
from sandbox.integrations.evaluation.compose import TaskContainer, this_architecture
from sandbox.integrations.evaluation.dockerfile import Build, docker_has
from sandbox.remote.boxes import AsyncRemoteSandbox
from sandbox.remote.connecting import RemoteError, connect_async
from sandbox.worker_threads import in_worker_thread

T = TypeVar("T")
Box = TypeVar("Box", AsyncSandbox, AsyncRemoteSandbox)

SERVER, TOKEN, CA_FILE, POLICY = "SANDBOX_SERVER", "SANDBOX_TOKEN", "SANDBOX_CA_FILE", "SANDBOX_TASK_POLICY"
"""The variables that move an unchanged task. The token is never a setting, since frameworks log their settings."""
EXPIRES_AFTER_IDLE = 600.0

_log = getLogger(__name__)


@dataclass(frozen=True, slots=True)
class SandboxOrder:
    """One sandbox to open. `agent` and `run` are for the audit log."""

    container: TaskContainer
    policy: str
    agent: str
    run: str

    @property
    def restrictions(self) -> dict[str, Any] | None:
        """The task's own limits and hosts. A task comes from anywhere, so these can only tighten the policy."""
        limits, hosts = self.container.limits, self.container.hosts
        restrictions: dict[str, Any] = {"limits": dict(limits)} if limits else {}
        if hosts is not None:
            reason = "The task may reach only the hosts that it lists." if hosts else "The task has no network."
            restrictions["deny"] = [{"host": "*", "except": list(hosts), "reason": reason}]
        return restrictions or None


class Placement(ABC, Generic[Box]):
    """It lasts for one run of a framework, and so does what it learns about images."""

    def __init__(self) -> None:
        self._locks: defaultdict[Hashable, Lock] = defaultdict(Lock)
        self._known: dict[Hashable, Any] = {}

    @abstractmethod
    async def image(self, container: TaskContainer) -> str | None:
        """The name that its image has here. Raises `SetupError`, with the remedy, if it cannot be had."""

    @abstractmethod
    async def open(self, order: SandboxOrder, image: str | None) -> Box: ...

    @abstractmethod
    async def remove(self, box: Box) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    def warn_once(self, message: str) -> None:
        self._once(message, partial(_log.warning, "%s", message))

    def _digested(self, build: Build) -> Build:
        """The first equal one, so that its files are read once."""
        return self._once(build, lambda: (build, build.tag))[0]

    def _once(self, key: Hashable, work: Callable[[], T]) -> T:
        """A failure is kept too: a thousand samples must not repeat one broken build."""
        with self._locks[key]:
            if key not in self._known:
                try:
                    self._known[key] = work()
                except SetupError as error:
                    self._known[key] = error
        known: T = self._known[key]
        if isinstance(known, SetupError):
            raise SetupError(*known.args)
        return known


class ThisMachine(Placement[AsyncSandbox]):
    def __init__(self, backend: str = "auto", *, build: bool = True, fresh: bool = False) -> None:
        super().__init__()
        self._backend, self._may_build, self._fresh = backend, build, fresh
        self._workspaces = _WorkspacePool()

    async def image(self, container: TaskContainer) -> str | None:
        if container.architecture not in (None, this_architecture()):
            raise SetupError(f"The task's platform is {container.architecture}, and this is {this_architecture()}.")
        return await in_worker_thread(partial(self._image, container))

    def _image(self, container: TaskContainer) -> str | None:
        name, build = container.image, container.build and self._digested(container.build)
        if name and (container.prebuilt or not build or not self._may_build) and self._has(name):
            return name
        if build:
            if self._may_build:
                self._once(("build", build.image), partial(build.run, fresh=self._fresh))
            elif not self._has(build.image):
                raise SetupError(f"There is no image {build.image}. Run `sandbox image task {container.source}`.")
            return build.image
        if name:
            raise SetupError(f"Docker has no image {name}, and the sandbox pulls none. Run `docker pull {name}`.")
        return None

    def _has(self, name: str) -> bool:
        return self._once(("has", name), partial(docker_has, name))

    async def open(self, order: SandboxOrder, image: str | None) -> AsyncSandbox:
        options: dict[str, Any] = {"backend": self._backend, "run": order.run, "agent": order.agent}
        if image:
            on_the_image = partial(AsyncSandbox.from_image, image, order.container.workdir, order.policy)
            return await in_worker_thread(partial(on_the_image, restrict=order.restrictions, **options))

        def on_a_workspace() -> AsyncSandbox:
            workspace = self._workspaces.acquire()
            try:
                return AsyncSandbox(workspace, order.policy, **options)
            except SandboxError:
                self._workspaces.release(workspace)
                raise

        return await in_worker_thread(on_a_workspace)

    async def remove(self, box: AsyncSandbox) -> None:
        await box.close()
        if self._workspaces.made(box.workspace):
            await in_worker_thread(partial(self._workspaces.release, box.workspace))

    async def close(self) -> None:
        self._workspaces.remove_if_unused()


class RemoteServer(Placement[AsyncRemoteSandbox]):
    """`sandbox serve` or a cluster. A sandbox there expires unless this process keeps using it."""

    def __init__(self, url: str, expires_after_idle: float = EXPIRES_AFTER_IDLE) -> None:
        super().__init__()
        if not os.environ.get(TOKEN):
            raise SetupError(f"To run on {url}, set {TOKEN} to an agent's token.")
        try:
            tls = ssl.create_default_context(cafile=os.environ[CA_FILE]) if os.environ.get(CA_FILE) else None
        except OSError as error:
            raise SetupError(f"Cannot read the certificates in {CA_FILE}: {error}") from None
        self.url, self.expires_after_idle = url, expires_after_idle
        self._client = connect_async(url, os.environ[TOKEN], tls=tls)
        self._offered: tuple[str, ...] = ()
        self._keep_alive: dict[str, asyncio.Task[None]] = {}

    async def image(self, container: TaskContainer) -> str | None:
        build = container.build and await in_worker_thread(partial(self._digested, container.build))
        if not (build or container.image):
            return None
        if not self._among_offered(container, build):
            self._offered = (await self._client.offer()).images
        if name := self._among_offered(container, build):
            return name
        if not build:
            raise SetupError(f"{self.url} does not offer the image {container.image}. Ask its operator to.")
        raise SetupError(
            f"{self.url} offers no image with the tag {build.tag}, which stands for {build.dockerfile} as it is now. "
            f"Build it with `sandbox image task {container.source}`, and have the operator offer it under that tag."
        )

    def _among_offered(self, container: TaskContainer, build: Build | None) -> str | None:
        """An offer is a name or a glob. Of a glob such as `example.com/sandbox-task:*`, the tag is filled in."""
        names = []
        if build:
            names += [offer for offer in self._offered if offer.endswith(f":{build.tag}") and "*" not in offer]
            filled = (offer.removesuffix("*") + build.tag for offer in self._offered if offer.endswith(":*"))
            names += [name for name in filled if name.rpartition("/")[2] == build.image and "*" not in name]
        if image := container.image:
            names += [image, image.removesuffix(":latest"), f"{image}:latest"]
        return next((name for name in names if any(fnmatchcase(name, offer) for offer in self._offered)), None)

    async def open(self, order: SandboxOrder, image: str | None) -> AsyncRemoteSandbox:
        box = await self._client.create(
            image=image,
            workdir=order.container.workdir,
            restrict=order.restrictions,
            policy=order.policy,
            name=f"{order.agent} {order.run}"[:256],
            agent=order.agent[:256],
            run=order.run[:256],
            expires_after_idle=self.expires_after_idle,
            jobs_count_as_use=False,
        )
        self._keep_alive[box.id] = asyncio.create_task(self._keep_using(box))
        return box

    async def _keep_using(self, box: AsyncRemoteSandbox) -> None:
        """A model can think for longer than the expiry."""
        while True:
            await asyncio.sleep(self.expires_after_idle / 4)
            with suppress(SandboxError):
                await box.check("bash", {"command": "true"})

    async def remove(self, box: AsyncRemoteSandbox) -> None:
        self._keep_alive.pop(box.id).cancel()
        try:
            await box.remove()
        except RemoteError as error:
            # The sample's result stands, whatever became of its sandbox afterwards.
            if error.status != 404:
                _log.warning("The sandbox %s was not removed, and is left to expire: %s", box.id, error)

    async def close(self) -> None:
        await self._client.close()


class _WorkspacePool:
    """Throwaway workspaces. Their paths are used again, so that a million samples fill only a few audit logs."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._root = ""
        self._made = 0
        self._free: list[str] = []

    def made(self, workspace: str) -> bool:
        return os.path.dirname(workspace) == self._root

    def acquire(self) -> str:
        """An empty folder, of which the sandbox remembers nothing but the log."""
        with self._lock:
            self._root = self._root or os.path.realpath(tempfile.mkdtemp(prefix="sandbox-samples-"))
            if not self._free:
                self._made += 1
                self._free.append(os.path.join(self._root, str(self._made)))
            workspace = self._free.pop()
        os.mkdir(workspace)
        return workspace

    def release(self, workspace: str) -> None:
        """Remove a workspace whose sandbox is closed, and all of its state but the audit log."""
        nofollow.remove(workspace)
        log = log_path(workspace)
        for kept in log.parent.iterdir():
            if not kept.name.startswith(log.stem):
                nofollow.remove(kept)
        with self._lock:
            self._free.append(workspace)

    def remove_if_unused(self) -> None:
        """Remove the folder that holds the workspaces, unless one is in use or was kept."""
        with self._lock:
            if self._root and len(self._free) == self._made:
                nofollow.remove(self._root)
                self._root, self._made, self._free = "", 0, []
