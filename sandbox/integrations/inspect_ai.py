"""A sandbox provider for Inspect AI: its `SandboxEnvironment`, on a `TaskSandbox` for each sample.

Inspect loads this module through an entry point, so `sandbox="sandbox"` in a task is enough.
"""

from __future__ import annotations

import errno
import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from logging import getLogger
from pathlib import Path
from typing import Any, ClassVar, Literal, overload

from pydantic import BaseModel, Field

from sandbox.api import BACKENDS
from sandbox.errors import SandboxError, SetupError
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
from sandbox.integrations.evaluation.task_sandbox import CallFailedError, NoSuchUserError, TaskSandbox, temporary_path
from sandbox.integrations.extras import extra
from sandbox.integrations.results import followed_by_notes
from sandbox.model import MAX_FILE_BYTES, Status
from sandbox.places import user_name
from sandbox.policy.layers import SHIPPED
from sandbox.remote.boxes import AsyncRemoteSandbox
from sandbox.text import size
from sandbox.worker_threads import in_worker_thread

with extra("inspect"):
    import anyio
    from inspect_ai.log._samples import sample_active
    from inspect_ai.util import (
        ComposeConfig,
        ExecResult,
        OutputLimitExceededError,
        SandboxEnvironment,
        SandboxEnvironmentConfigType,
        SandboxEnvironmentLimits,
        SandboxTimeoutError,
        SandboxUnavailableError,
        SandboxUserUnsupportedError,
        is_compose_yaml,
        is_dockerfile,
        sandboxenv,
    )
    from inspect_ai.util._sandbox.environment import sandbox_prebuilt

_CANNOT_EXECUTE = 126
_SAMPLES_ON_A_SERVER = 32
_METADATA = "SAMPLE_METADATA_"


class Config(BaseModel, frozen=True, extra="forbid"):
    """A task's settings. A string in its place is the Dockerfile, the compose file or the policy."""

    policy: str | None = None
    """By default $SANDBOX_TASK_POLICY, or else `task` with a container and `evaluation` without."""
    container: str | None = None
    """A Dockerfile, or a compose file with one service."""
    server: str | None = None
    """By default $SANDBOX_SERVER, or else this machine."""
    expires_after_idle: float = Field(default=EXPIRES_AFTER_IDLE, gt=0)
    """Seconds for which a server keeps a sample's sandbox after this process has died."""
    backend: Literal[BACKENDS] = "auto"  # type: ignore[valid-type]
    network: bool = False
    """Whether every command gets the proxy, and not only those whose text shows a need. The policy names the hosts."""
    scratch: bool | None = None
    """Whether samples work in the sandbox's own /tmp and not in the workspace. By default, under `evaluation` alone.

    Nothing on the host reads what is there, so no path is hidden or protected, and `limits.scratch` caps its size.
    """


@sandboxenv(name="sandbox")
class Environment(SandboxEnvironment):
    """One sample's sandbox."""

    _placements: ClassVar[dict[object, Placement[Any]]] = {}
    _open: ClassVar[dict[Environment, str]] = {}
    """The environments that have not ended yet, each with its task's name."""

    def __init__(self, sample: TaskSandbox) -> None:
        super().__init__()
        self._sample, self.box, self.folder = sample, sample.box, sample.folder

    @classmethod
    def config_files(cls) -> list[str]:
        return [*compose.COMPOSE_FILES, "Dockerfile"]

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return True

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> Config:
        return Config(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return _SAMPLES_ON_A_SERVER if os.environ.get(SERVER) else 2 * (os.cpu_count() or 1)

    def default_polling_interval(self) -> float:
        return 0.2

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        """Find or build the image before any sample starts, unless it may depend on the sample."""
        settings = _settings(config)
        if not (settings.container and _METADATA in _text_of(settings.container)):
            await cls._placement(settings).image(_container(config, settings, {}))

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        settings, active = _settings(config), sample_active()
        container = _container(config, settings, metadata)
        policy = settings.policy or os.environ.get(POLICY) or ("task" if container.source else "evaluation")
        scratch = policy == "evaluation" and not container.source if settings.scratch is None else settings.scratch
        run = f"{active.eval_id}/{active.sample.id}/{active.epoch}" if active else ""
        placement, order = cls._placement(settings), SandboxOrder(container, policy, task_name, run)
        await placement.image(container)  # A build can be interrupted, and what follows cannot.
        with anyio.CancelScope(shield=True):
            sample = await TaskSandbox.start(placement, order, "inspect", scratch=scratch, network=settings.network)
            cls._open[environment := cls(sample)] = task_name
        return {"default": environment} | ({container.service: environment} if container.service else {})

    @classmethod
    def _placement(cls, settings: Config) -> Placement[Any]:
        url = settings.server or os.environ.get(SERVER)
        key = (url, settings.expires_after_idle) if url else settings.backend
        if key not in cls._placements:
            cls._placements[key] = (
                RemoteServer(url, settings.expires_after_idle)
                if url
                else ThisMachine(settings.backend, build=not sandbox_prebuilt())
            )
        return cls._placements[key]

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(Environment)._end(keep=False)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        """Inspect calls this once, when all of a run's tasks have ended."""
        for environment in list(cls._open):
            await environment._end(keep=not cleanup)
        while cls._placements:
            await cls._placements.popitem()[1].close()

    async def _end(self, *, keep: bool) -> None:
        if (task := self._open.pop(self, None)) is None:
            return
        with anyio.CancelScope(shield=True):
            if keep:
                getLogger(__name__).warning("A sample of %s is %s", task, await self._keep())
            else:
                await self._sample.remove()

    async def _keep(self) -> str:
        """End it, and say where its files are."""
        sample, box = self._sample, self.box
        if not (sample.container.source or isinstance(box, AsyncRemoteSandbox)):
            if self.folder != box.workspace:
                await box.call("bash", {"command": f"cp -a {self.folder}/. ."}, via="inspect")
            await box.close()
            return f"kept in {box.workspace}"
        try:
            archive = temporary_path("kept")
            await sample.shell(f"tar -czf {archive} -C {shlex.quote(self.folder)} .")
            data = await sample.read(archive)
        except (OSError, SandboxError) as error:
            return f"not kept: {error}"
        finally:
            await sample.remove()
        with tempfile.NamedTemporaryFile(prefix="sandbox-sample-", suffix=".tar.gz", delete=False) as file:
            await in_worker_thread(lambda: file.write(data))
        return f"kept in {file.name}"

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        max_size = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with _inspects_errors():
            done = await self._sample.run(
                cmd, stdin=input, cwd=cwd, env=env, user=self._user(user), timeout=timeout, max_output=max_size
            )
        result = done.result
        if result.status is Status.TIMEOUT:
            raise SandboxTimeoutError(" ".join(result.notes), result.stdout + result.stderr, reason="command")
        if result.ending is None:
            return ExecResult(False, done.exit_code, "", result.output)
        if result.exit_code == _CANNOT_EXECUTE and _cannot_start(cmd[0], result.stderr):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        for stream, name in ((done.stdout, "stdout_bytes"), (done.stderr, "stderr_bytes")):
            if result.data.get(name, 0) > max_size:
                raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, stream.text)
            if not stream.whole:
                raise OutputLimitExceededError("what the sandbox could save", stream.text)
        stderr = followed_by_notes(done.stderr.text, result)
        return ExecResult(done.exit_code == 0, done.exit_code, done.stdout.text, stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _inspects_errors():
            await self._sample.write(
                file, contents.encode() if isinstance(contents, str) else contents, self._user(user)
            )

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...
    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...
    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        try:
            with _inspects_errors():
                data = await self._sample.read(file, self._user(user))
        except PermissionError:
            # Outside the workspace, read_file means the host's path. Inspect means the lane's, which has its own /etc.
            if (await self.exec(["test", "-d", self._sample.path(file)])).success:
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), file) from None
            raise
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(size(MAX_FILE_BYTES), None) from None
            raise
        if len(data) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data

    def _user(self, user: str | None) -> str | None:
        """Only a container has users to choose from."""
        if user is None or self._sample.container.source:
            return user
        if user in ("root", "0") or user not in (user_name(), str(os.getuid())):
            raise SandboxUserUnsupportedError(f"Nothing can become {user!r} here. That needs a task with an image.")
        return None


@contextmanager
def _inspects_errors() -> Iterator[None]:
    """After these, Inspect lets a sample go on. The error of a lost sandbox is left as it is, and so ends it."""
    try:
        yield
    except CallFailedError as error:
        raise SandboxUnavailableError(str(error)) from error
    except NoSuchUserError as error:
        raise SandboxUserUnsupportedError(str(error)) from error


def _settings(config: SandboxEnvironmentConfigType | None) -> Config:
    if isinstance(config, str):
        if is_dockerfile(config) or is_compose_yaml(config) or re.search(r"(?m)^services:", _text_of(config)):
            return Config(container=config)
        # Inspect takes a string for a path from the task's folder, so a shipped name arrives as the end of one.
        name = os.path.basename(config)
        return Config(policy=name if name in SHIPPED and not os.path.isfile(config) else config)
    if config is None or isinstance(config, Config | ComposeConfig):
        return config if isinstance(config, Config) else Config()
    raise SetupError(f"The sandbox's config is a file or a {Config.__module__}.Config, not {type(config).__name__}.")


def _container(config: object, settings: Config, metadata: Mapping[str, object]) -> TaskContainer:
    if isinstance(config, ComposeConfig):
        data = config.model_dump(by_alias=True, exclude_none=True)
        return compose.from_compose(data, Path.cwd(), os.environ, "The ComposeConfig")
    if not settings.container:
        return TaskContainer()
    if is_dockerfile(settings.container):
        # As in Inspect's Docker provider, a Dockerfile alone has no network.
        return replace(compose.from_dockerfile(Path(settings.container)), hosts=None if settings.network else ())
    variables = {_METADATA + key.replace(" ", "_").upper(): str(value) for key, value in metadata.items()}
    return compose.from_compose_file(Path(settings.container), variables)


def _text_of(path: str) -> str:
    return Path(path).read_text(errors="replace") if os.path.isfile(path) else ""


def _cannot_start(program: str, stderr: str) -> bool:
    """Whether bash or env was refused this very program, and not one that the program went on to run."""
    name = re.escape(os.path.basename(program))
    return re.match(f"(bash|/usr/bin/env): .*{name}[’']?: Permission denied", stderr.replace("\\", "")) is not None
