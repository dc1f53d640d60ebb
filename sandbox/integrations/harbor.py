"""An environment for Harbor, which runs Terminal-Bench: its `BaseEnvironment`, on a `TaskSandbox` for each trial.

Harbor loads it for `--env sandbox.integrations.harbor:HarborEnvironment`.
So the project is installed beside Harbor, and has no extra for it.
"""

from __future__ import annotations

import os
import shlex
import stat
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from harbor.environments import tar_transfer
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.options import EnvironmentOptions
from pydantic import Field

from sandbox.errors import SetupError
from sandbox.integrations.evaluation import compose
from sandbox.integrations.evaluation.compose import TaskContainer
from sandbox.integrations.evaluation.sandbox_placement import (
    EXPIRES_AFTER_IDLE,
    POLICY,
    SERVER,
    Placement,
    RemoteServer,
    SandboxOrder,
    ThisMachine,
)
from sandbox.integrations.evaluation.task_sandbox import BashScript, TaskSandbox, temporary_path
from sandbox.integrations.results import followed_by_notes
from sandbox.model import MAX_FILE_BYTES, Status
from sandbox.worker_threads import in_worker_thread

_CANNOT_EXECUTE = 126


class HarborOptions(EnvironmentOptions):  # type: ignore[misc]
    """What `--ek NAME=VALUE` sets."""

    policy: str | None = Field(default=None, description=f"By default ${POLICY}, or else `task`.")
    server: str | None = Field(default=None, description=f"By default ${SERVER}, or else this machine.")
    expires_after_idle: float = Field(
        default=EXPIRES_AFTER_IDLE, gt=0, description="Seconds for which a server keeps an abandoned trial's sandbox."
    )


@cache
def _placement(url: str | None, expires_after_idle: float, force_build: bool) -> Placement[Any]:
    """The trials of a job share one, and so build each image once."""
    if url and force_build:
        raise SetupError(f"--force-build is not supported on {url}: its operator builds the images.")
    return RemoteServer(url, expires_after_idle) if url else ThisMachine(fresh=force_build)


class HarborEnvironment(BaseEnvironment):  # type: ignore[misc]
    """One trial's sandbox. Harbor itself refuses a task that needs more than `capabilities` lists."""

    options_model = HarborOptions
    _started: TaskSandbox | None = None

    @staticmethod
    def type() -> str:
        return "sandbox"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        if self._host_mounts:
            raise SetupError("--mounts is not supported: a task's sandbox shares no folder with the host.")
        self._container()

    def _container(self) -> TaskContainer:
        task, variables = self.task_env_config, self._startup_env()
        container = compose.from_harbor_folder(self.environment_dir, {**os.environ, **variables}, task.docker_image)
        megabytes = {"memory": self._effective_memory_mb, "scratch": self._effective_storage_mb}
        limits = {name: count << 20 for name, count in megabytes.items() if count}
        limits |= {"cpus": self._effective_cpus} if self._effective_cpus else {}
        offline_or_any = self._network_is_public or container.hosts is not None
        return replace(
            container,
            workdir=task.workdir or container.workdir,
            environment={**container.environment, **variables},
            limits={**limits, **container.limits},
            hosts=container.hosts if offline_or_any else tuple(self.network_policy.allowed_hosts),
        )

    async def start(self, force_build: bool) -> None:
        options, container = self.options, self._container()
        placement = _placement(options.server or os.environ.get(SERVER), options.expires_after_idle, force_build)
        container = replace(container, prebuilt=container.prebuilt and not force_build)
        policy = options.policy or os.environ.get(POLICY) or "task"
        order = SandboxOrder(container, policy, self.environment_name, self.session_id)
        self._started = await TaskSandbox.start(placement, order, "harbor")
        await self._upload_environment_dir_after_start()
        await self.ensure_dirs(self._mount_targets(writable_only=True))

    async def stop(self, delete: bool) -> None:
        started, self._started = self._started, None
        if started:
            if not delete:
                started.placement.warn_once("--no-delete keeps no sandbox. Harbor's artifacts save a trial's files.")
            await started.remove()

    @property
    def _sandbox(self) -> TaskSandbox:
        if self._started is None:
            raise SetupError("The trial's sandbox is not running.")
        return self._started

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user = self._resolve_user(user)
        try:
            done = await self._sandbox.run(
                BashScript(command),
                cwd=cwd,
                env=self._merge_env(env),
                user=None if user is None else str(user),
                timeout=timeout_sec,
                max_output=MAX_FILE_BYTES,
            )
        except PermissionError as error:
            return ExecResult(stdout="", stderr=error.strerror, return_code=_CANNOT_EXECUTE)
        result = done.result
        for note in result.notes:  # Harbor drops the stderr of a solution and of its tests.
            self.logger.debug("sandbox: %s", note)
        if result.status is Status.TIMEOUT:  # Harbor's agents know these words, from its Docker environment.
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds" if timeout_sec else result.output)
        stderr = result.output if result.ending is None else followed_by_notes(done.stderr.text, result)
        streams = {"stdout": done.stdout.text, "stderr": stderr}
        if callback := self._output_callback():
            for name, text in streams.items():
                if text:
                    await callback(text, name)
        return ExecResult(**streams, return_code=done.exit_code)

    # As with `docker cp`, files are copied by root, and keep their modes.

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        source, target = Path(source_path), self._sandbox.path(target_path)
        await self._sandbox.write(target, await in_worker_thread(source.read_bytes), "root")
        await self._sandbox.shell(f"chmod {stat.S_IMODE(source.stat().st_mode):o} {shlex.quote(target)}", "root")

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        packed = await in_worker_thread(
            lambda: tar_transfer.pack_dir_to_bytes(source_dir, compress=True, include_root=False)
        )
        await self._sandbox.write(archive := temporary_path("upload"), packed.getvalue(), "root")
        unpack = tar_transfer.remote_unpack_command(archive, self._sandbox.path(target_dir), no_same_owner=True)
        await self._sandbox.shell(f"{unpack} && rm {archive}", "root")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        data, target = await self._sandbox.read(source_path, "root"), Path(target_path)
        target.parent.mkdir(parents=True, exist_ok=True)
        await in_worker_thread(lambda: target.write_bytes(data))

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        sandbox, archive = self._sandbox, temporary_path("download")
        pack = tar_transfer.remote_pack_command(sandbox.path(source_dir), archive)
        done = await sandbox.run(BashScript(pack), cwd="/", user="root")
        try:
            if not tar_transfer.tar_pack_succeeded(done.exit_code, stderr=done.stderr.text, logger=self.logger):
                raise OSError(f"Cannot download {source_dir}: {done.result.output}")
            data = await sandbox.read(archive, "root")
        finally:
            await sandbox.shell(f"rm -f {archive}", "root")
        await in_worker_thread(lambda: tar_transfer.extract_dir_from_bytes(data, target_dir))
