"""A sandbox provider for Inspect AI: its `SandboxEnvironment`, as calls of `bash`, `read_file` and `write_file`.

Inspect loads this module through an entry point, so `sandbox="sandbox"` in a task is enough. Each sample gets a
sandbox of its own, on a throwaway workspace.
"""

from __future__ import annotations

import errno
import os
import re
import shlex
import tempfile
from base64 import b64encode
from collections.abc import Mapping, Sequence
from logging import getLogger
from threading import Lock
from typing import Any, ClassVar, Literal, NamedTuple, overload

from pydantic import BaseModel

from sandbox.api import BACKENDS, AsyncSandbox
from sandbox.audit.database import log_path
from sandbox.errors import SandboxError, SetupError
from sandbox.fs import nofollow
from sandbox.integrations.extras import extra
from sandbox.integrations.results import OutputStream, file_bytes, followed_by_notes, is_look_alike, output_streams
from sandbox.model import MAX_FILE_BYTES, Action, Result, Status
from sandbox.places import user_name
from sandbox.policy.layers import SHIPPED
from sandbox.service.exits import KILLED
from sandbox.text import size

with extra("inspect"):
    import anyio
    from anyio.to_thread import run_sync
    from inspect_ai.log._samples import sample_active
    from inspect_ai.util import (
        ExecResult,
        OutputLimitExceededError,
        SandboxEnvironment,
        SandboxEnvironmentConfigType,
        SandboxEnvironmentLimits,
        SandboxTimeoutError,
        SandboxUnavailableError,
        SandboxUserUnsupportedError,
        sandboxenv,
    )

MAX_INLINE_STDIN = 64 << 10
"""Characters of input that are written into the command line. More goes through a file."""

_VIA = "inspect"
_SCRATCH = "/tmp/sample"
_CANNOT_EXECUTE = 126


class _WorkspacePool:
    """Throwaway workspaces. Their paths are used again, so that a million samples fill only a few audit logs."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._root = ""
        self._made = 0
        self._free: list[str] = []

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


class Config(BaseModel, frozen=True, extra="forbid"):
    """A task's settings. A string in its place is the policy."""

    policy: str = "evaluation"
    backend: Literal[BACKENDS] = "auto"  # type: ignore[valid-type]
    network: bool = False
    """Whether every command gets the proxy, and not only those whose text shows a need. The policy names the hosts."""
    scratch: bool | None = None
    """Whether samples work in the sandbox's own /tmp and not in the workspace. By default, under `evaluation` alone.

    Nothing on the host reads what is there, so no path is hidden or protected, and `limits.scratch` caps its size.
    """


@sandboxenv(name="sandbox")
class Environment(SandboxEnvironment):
    """One sample's sandbox, on a workspace of its own."""

    _workspaces = _WorkspacePool()
    _open: ClassVar[dict[Environment, str]] = {}
    """The environments that have not ended yet, each with its task's name."""

    def __init__(
        self, box: AsyncSandbox, *, scratch: bool = False, direct: bool = False, network: bool = False
    ) -> None:
        super().__init__()
        self.box = box
        self.folder = _SCRATCH if scratch else box.workspace
        """Where commands start, and relative paths with them."""
        self._folder_made = not scratch
        self._lane_arguments = {"direct": direct, "network": network}

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> Config:
        return Config(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * (os.cpu_count() or 1)

    def default_polling_interval(self) -> float:
        return 0.2

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        settings, sample = _settings(config), sample_active()
        run = f"{sample.eval_id}/{sample.sample.id}/{sample.epoch}" if sample else ""

        def open_box() -> AsyncSandbox:
            workspace = cls._workspaces.acquire()
            try:
                return AsyncSandbox(workspace, settings.policy, backend=settings.backend, run=run, agent=task_name)
            except SandboxError:
                cls._workspaces.release(workspace)
                raise

        with anyio.CancelScope(shield=True):
            box = await run_sync(open_box)
            # Where the policy lets any command have the write lane, all share it, as the processes of one machine do.
            verdict = await box.check("bash", {"command": "true", "direct": True})
            scratch = settings.policy == "evaluation" if settings.scratch is None else settings.scratch
            environment = cls(box, scratch=scratch, direct=verdict.action is Action.ALLOW, network=settings.network)
            cls._open[environment] = task_name
        return {"default": environment}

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
        cls._workspaces.remove_if_unused()

    async def _end(self, *, keep: bool) -> None:
        if (task := self._open.pop(self, None)) is None:
            return
        with anyio.CancelScope(shield=True):
            if keep and self.folder != self.box.workspace:
                await self.box.call("bash", {"command": f"cp -a {self.folder}/. ."}, via=_VIA)
            await self.box.close()
            if keep:
                getLogger(__name__).warning("A sample of %s is kept in %s", task, self.box.workspace)
            else:
                await run_sync(self._workspaces.release, self.box.workspace)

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
        _check_user(user)
        line = _bash_line(cmd, env or {}, input)
        if not self._folder_made:
            await self._call("bash", command=f"mkdir -p {self.folder}", **self._lane_arguments)
            self._folder_made = True
        if line.upload:
            await self.write_file(*line.upload)
        seconds = timeout or self.box.policy.limits.max_timeout
        folder = self._path(cwd or "")
        result = await self._call("bash", command=line.text, cwd=folder, timeout=seconds, **self._lane_arguments)
        if result.status is Status.TIMEOUT:
            raise SandboxTimeoutError(" ".join(result.notes), result.stdout + result.stderr, reason="command")
        if result.ending is None:
            return ExecResult(False, 1, "", result.output)
        if result.exit_code == _CANNOT_EXECUTE and _cannot_start(cmd[0], result.stderr):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        stdout, stderr = [await self._whole(stream) for stream in output_streams(result)]
        ok = result.status is Status.OK
        code = KILLED if result.exit_code is None else result.exit_code or int(not ok)
        return ExecResult(ok, code, stdout, followed_by_notes(stderr, result))

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        _check_user(user)
        data = contents.encode() if isinstance(contents, str) else contents
        await self._file_call("write_file", file, content=b64encode(data).decode())

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...
    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...
    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        _check_user(user)
        try:
            result = await self._file_call("read_file", file)
        except PermissionError:
            # Outside the workspace, read_file means the host's path. Inspect means the lane's, which has its own /etc.
            if (await self.exec(["test", "-d", self._path(file)])).success:
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), file) from None
            raise
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(size(MAX_FILE_BYTES), None) from None
            raise
        if is_look_alike(result):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), file)
        if result.data["size"] > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return file_bytes(result).decode() if text else file_bytes(result)

    def _path(self, path: str) -> str:
        return os.path.join(self.folder, path)

    async def _whole(self, stream: OutputStream) -> str:
        max_size = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        if stream.size > max_size:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, stream.text)
        if arguments := stream.read_arguments(max_size):
            stream = stream.completed(await self._call("read_file", **arguments))
        if not stream.whole:
            raise OutputLimitExceededError("what the sandbox could save", stream.text)
        return stream.text

    async def _file_call(self, tool: str, file: str, **args: str) -> Result:
        result = await self._call(tool, path=self._path(file), encoding="base64", **args)
        if result.status is not Status.OK:
            raise OSError(getattr(errno, result.data.get("errno") or "EIO"), result.output, file)
        return result

    async def _call(self, tool: str, **args: object) -> Result:
        try:
            result = await self.box.call(tool, args, cwd=self.box.workspace, via=_VIA)
        except SandboxError as error:
            raise SandboxUnavailableError(str(error)) from error
        if result.fault:
            raise SandboxUnavailableError(result.output)
        if result.status in (Status.DENIED, Status.PENDING):
            raise PermissionError(errno.EACCES, result.output)
        return result


def _settings(config: SandboxEnvironmentConfigType | None) -> Config:
    if isinstance(config, str):
        # Inspect takes a string for a path from the task's folder, so a shipped name arrives as the end of one.
        name = os.path.basename(config)
        return Config(policy=name if name in SHIPPED and not os.path.isfile(config) else config)
    if config is None or isinstance(config, Config):
        return config or Config()
    raise SetupError(f"The sandbox's config is a policy or a {Config.__module__}.Config, not {type(config).__name__}.")


def _check_user(user: str | None) -> None:
    if user is not None and (user in ("root", "0") or user not in (user_name(), str(os.getuid()))):
        raise SandboxUserUnsupportedError(f"Nothing in the sandbox can become {user!r}: it has no capabilities.")


def _cannot_start(program: str, stderr: str) -> bool:
    """Whether bash or env was refused this very program, and not one that the program went on to run."""
    name = re.escape(os.path.basename(program))
    return re.match(f"(bash|/usr/bin/env): .*{name}[’']?: Permission denied", stderr.replace("\\", "")) is not None


class _BashLine(NamedTuple):
    text: str
    upload: tuple[str, bytes] | None = None
    """A file that must first be written to the sandbox's /tmp. The line removes it."""


def _bash_line(argv: Sequence[str], env: Mapping[str, str], stdin: str | bytes | None) -> _BashLine:
    """A program's arguments, variables and input as one bash line, so that all of it is judged and recorded.

    With `exec`, bash runs the program of that name, and never a builtin or a keyword.
    """
    if not argv:
        raise ValueError("cmd is empty. Give the program and its arguments.")
    if isinstance(argv, str):
        raise ValueError(f'cmd is a list of words, such as ["bash", "-c", {argv[:60]!r}].')
    if any(not name or "=" in name for name in env) or (env and "=" in argv[0]):
        raise ValueError("With env, neither a variable's name nor the program's may be empty or hold `=`.")
    settings = ["/usr/bin/env", "--", *(f"{name}={value}" for name, value in env.items())] if env else []
    program = f"exec -- {shlex.join([*settings, *argv])}"
    if not stdin:
        return _BashLine(program)
    if isinstance(stdin, str) and len(stdin) <= MAX_INLINE_STDIN and "\0" not in stdin:
        return _BashLine(f"printf %s {shlex.quote(stdin)} | {program}")
    path = f"/tmp/.stdin-{os.urandom(8).hex()}"
    data = stdin.encode() if isinstance(stdin, str) else stdin
    return _BashLine(f"{{ /bin/rm {path}; {program}; }} < {path}", (path, data))
