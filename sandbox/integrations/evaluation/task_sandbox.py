"""One sample's sandbox, as a framework wants a container: programs by their words, files by their bytes.

All of it is calls of `bash`, `read_file` and `write_file`, so the policy judges it and the log records it. What the
policy denies raises `PermissionError`.
"""

from __future__ import annotations

import asyncio
import errno
import os
import shlex
import time
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from sandbox.errors import SandboxError, SetupError
from sandbox.integrations.evaluation.compose import Healthcheck, TaskContainer
from sandbox.integrations.evaluation.sandbox_placement import Placement, SandboxOrder
from sandbox.integrations.results import OutputStream, file_bytes, is_look_alike, output_streams
from sandbox.model import MAX_FILE_BYTES, PHRASES, Action, Limits, Remedy, Result, Status
from sandbox.remote.boxes import AnyAsyncSandbox, AsyncRemoteSandbox
from sandbox.remote.wire import RemoteError
from sandbox.service.exits import KILLED
from sandbox.text import size
from sandbox.worker_threads import in_worker_thread

MAX_INLINE_STDIN = 64 << 10
"""Characters of input that are written into the command line. More goes through a file."""
REMOTE_PIECE = 16 << 20
"""Bytes of a file in one request, well within what a server takes by default."""
SCRATCH = "/tmp/sample"

_ATTEMPTS = 3
_MANUAL = "docs/evaluations.md"
_PHRASES = {
    **dict.fromkeys(PHRASES, "the evaluation's settings would have to allow it"),
    Remedy.BACKGROUND: "start it with `&`",
    Remedy.LONGER_TIMEOUT: "start longer work with `&`",
    Remedy.FOLLOW_JOB: "it ends with the sandbox at the latest",
}
"""The framework's model has none of our tools or their arguments."""
_HEAD_START = 1.0
"""Seconds that a main process with no health check has to itself. Tasks count on Docker's own start taking as long."""


class CallFailedError(SandboxError):
    """The sandbox failed in one call, and can take the next."""


class SandboxLostError(SandboxError):
    """The sandbox is gone with its files, so the sample cannot go on."""


class NoSuchUserError(SandboxError):
    """Nothing can run as the user that a call named."""


@dataclass(frozen=True, slots=True)
class BashScript:
    """Text for bash, which the sandbox brings if the image has none. It takes no input."""

    text: str


class Completed(NamedTuple):
    result: Result
    stdout: OutputStream
    stderr: OutputStream

    @property
    def exit_code(self) -> int:
        result = self.result
        if result.ending is None:
            return 1
        return KILLED if result.exit_code is None else result.exit_code or int(result.status is not Status.OK)


class TaskSandbox:
    def __init__(self, placement: Placement[Any], box: AnyAsyncSandbox, container: TaskContainer, via: str) -> None:
        self.placement, self.box, self.container, self._via = placement, box, container, via
        self.folder = box.workdir
        """Where commands start, and relative paths with them."""
        self._folder_made = True
        self._lane_arguments: dict[str, bool] = {}
        self._limits = Limits()
        self._lost = ""

    @classmethod
    async def start(
        cls, placement: Placement[Any], order: SandboxOrder, via: str, *, scratch: bool = False, network: bool = False
    ) -> Self:
        """With `scratch`, it works in the sandbox's /tmp. With `network`, every command gets the proxy."""
        image, attempts = await placement.image(order.container), _ATTEMPTS
        if order.policy == "task" and order.container.hosts != ():
            placement.warn_once(f"A task expects a network, and the policy `task` allows no host. See {_MANUAL}.")
        while True:
            self = cls(placement, await placement.open(order, image), order.container, via)
            try:
                await self._get_ready(scratch, network)
                return self
            except BaseException as error:
                await self.remove()
                # The sample has yet to begin, so another sandbox is as good as one that was lost.
                if not isinstance(error, RemoteError | SandboxLostError) or not (attempts := attempts - 1):
                    raise

    async def _get_ready(self, scratch: bool, network: bool) -> None:
        box = self.box
        # Where the policy lets any command have the write lane, all share it, as the processes of one machine do.
        verdict = await box.check("bash", {"command": "true", "direct": True})
        self._lane_arguments = {"direct": verdict.action is Action.ALLOW, "network": network}
        self._limits, startup = await in_worker_thread(lambda: (box.policy.limits, box.startup))
        self._warn_of_lower_limits()
        if scratch:
            self.folder, self._folder_made = SCRATCH, False
        if self.container.user:
            await self.shell(":")  # If nothing can run as that user, say so before the sample starts.
        await self._start_main_process(self.container.main_process(*startup))

    async def remove(self) -> None:
        await self.placement.remove(self.box)

    def path(self, path: str) -> str:
        return os.path.join(self.folder, path)

    async def run(
        self,
        command: Sequence[str] | BashScript,
        *,
        stdin: str | bytes | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: float | None = None,
        max_output: int = 0,
    ) -> Completed:
        """A stream of up to `max_output` bytes comes whole. Of a longer one there may be only the ends."""
        env = {**self.container.environment, **(env or {})}
        line = _script_line(command, env) if isinstance(command, BashScript) else _bash_line(command, env, stdin)
        if not self._folder_made:
            await self.call("bash", command=f"mkdir -p {self.folder}", **self._lane_arguments)
            self._folder_made = True
        if line.upload:
            await self.write(*line.upload, user=user)
        arguments = {"cwd": self.path(cwd or ""), "timeout": timeout or self._limits.max_timeout}
        result = await self.call("bash", user, command=line.text, **arguments, **self._lane_arguments)
        streams = output_streams(result)
        for index, stream in enumerate(streams):
            if read := stream.read_arguments(max_output):
                streams[index] = stream.completed(await self.call("read_file", user, **read))
        return Completed(result, *streams)

    async def shell(self, script: str, user: str | None = None) -> None:
        """Run a script of our own, and raise `OSError` if it fails."""
        done = await self.run(BashScript(script), cwd="/", user=user)
        if done.exit_code:
            raise OSError(errno.EIO, f"`{script}` failed in the sandbox: {done.result.output}")

    async def write(self, file: str, data: bytes, user: str | None = None) -> None:
        piece = REMOTE_PIECE if isinstance(self.box, AsyncRemoteSandbox) else MAX_FILE_BYTES
        await self._file_call("write_file", file, user, content=b64encode(data[:piece]).decode())
        for start in range(piece, len(data), piece):
            await self.write(part := temporary_path("part"), data[start : start + piece], user)
            await self.shell(f"cat {part} >> {shlex.quote(self.path(file))} && rm {part}", user)

    async def read(self, file: str, user: str | None = None) -> bytes:
        result = await self._file_call("read_file", file, user)
        if is_look_alike(result):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), file)
        return file_bytes(result)

    async def _file_call(self, tool: str, file: str, user: str | None, **args: str) -> Result:
        result = await self.call(tool, user, path=self.path(file), encoding="base64", **args)
        if result.status is not Status.OK:
            raise OSError(getattr(errno, result.data.get("errno") or "EIO"), result.output, file)
        return result

    async def call(self, tool: str, user: str | None = None, /, **args: object) -> Result:
        if self._lost:
            raise SandboxLostError(self._lost)
        options: dict[str, Any] = {"run_as": name} if (name := user or self.container.user) else {}
        try:
            result = await self.box.call(tool, args, cwd=self.box.workdir, via=self._via, phrases=_PHRASES, **options)
        except SandboxError as error:
            raise await self._failure(str(error)) from error
        if result.fault:
            raise await self._failure(result.output)
        if result.data.get("no_such_user"):
            raise NoSuchUserError(result.output)
        if result.status in (Status.DENIED, Status.PENDING):
            raise PermissionError(errno.EACCES, result.output)
        return result

    async def _failure(self, cause: str) -> SandboxError:
        """A model that is told of a lost sandbox carries on, and would be scored for what was not its fault."""
        if isinstance(self.box, AsyncRemoteSandbox):
            try:
                await self.box.check("bash", {"command": "true"})
            except SandboxError:
                self._lost = f"The sample's sandbox {self.box.id} was lost. {cause}"
                return SandboxLostError(self._lost)
        return CallFailedError(cause)

    def _warn_of_lower_limits(self) -> None:
        for name, asked in self.container.limits.items():
            if (given := getattr(self._limits, name)) < asked:
                shown = [size(int(each)) if name in ("memory", "scratch") else f"{each:g}" for each in (asked, given)]
                self.placement.warn_once(
                    f"A task sets limits.{name} to {shown[0]}, and gets the {shown[1]} that the policy allows here."
                )

    async def _start_main_process(self, argv: Sequence[str]) -> None:
        job, check = None, self.container.healthcheck
        if argv:
            command = _bash_line(argv, self.container.environment, None).text
            started = await self.call("bash", command=command, cwd=self.folder, background=True, **self._lane_arguments)
            if not (job := started.job):
                raise SetupError(f"The task's command did not start: {started.output}")
        if check:
            await self._wait_until_healthy(check, job)
        elif job:
            deadline = time.monotonic() + _HEAD_START
            while await self._is_running(job, max(left := deadline - time.monotonic(), 0)) and left > 0:
                pass

    async def _wait_until_healthy(self, check: Healthcheck, job: str | None) -> None:
        """It has as long as Docker would give it, but is asked more often."""
        deadline, pause = time.monotonic() + check.start_period + check.retries * check.interval, 0.05
        while (done := await self.run(check.command, timeout=check.timeout)).exit_code:
            if job:
                await self._is_running(job, 0)
            if time.monotonic() > deadline:
                raise SetupError(f"The task's health check still fails: {done.result.output}")
            await asyncio.sleep(pause := min(2 * pause, check.interval, 1.0))

    async def _is_running(self, job: str, wait: float) -> bool:
        """Raises `SetupError` if it has failed."""
        result = await self.call("job_output", job=job, wait=wait)
        if result.data["exit_code"]:
            raise SetupError(f"The task's command failed. {result.output}")
        return bool(result.data["running"])


def temporary_path(purpose: str) -> str:
    return f"/tmp/.{purpose}-{os.urandom(8).hex()}"


class _BashLine(NamedTuple):
    text: str
    upload: tuple[str, bytes] | None = None
    """A file that must first be written to the sandbox's /tmp. The line removes it."""


def _script_line(script: BashScript, env: Mapping[str, str]) -> _BashLine:
    exports = shlex.join(f"{name}={value}" for name, value in env.items())
    return _BashLine(f"export {exports}; {script.text}" if env else script.text or ":")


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
    path = temporary_path("stdin")
    data = stdin.encode() if isinstance(stdin, str) else stdin
    return _BashLine(f"{{ /bin/rm {path}; {program}; }} < {path}", (path, data))
