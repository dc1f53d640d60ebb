"""The Python API: `Sandbox` and `AsyncSandbox`, two faces of one pipeline."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextvars import copy_context
from functools import cache
from threading import Thread, current_thread
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack

from sandbox.cancel import Cancel
from sandbox.errors import as_sandbox_errors
from sandbox.pipeline import Asked, Caller, Pipeline
from sandbox.pipeline.warming import warm

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from concurrent.futures import Executor

    from sandbox.approval import AnyApprover
    from sandbox.model import Job, OnOutput, Result, Verdict
    from sandbox.policy import Policy
    from sandbox.tools.base import BaseTool
    from sandbox.tools.registry import Registry

T = TypeVar("T")
ToolT = TypeVar("ToolT", bound="BaseTool[Any]")

Arguments = Mapping[str, Any] | str | None
"""A call's arguments: a mapping, or the JSON text that a model wrote."""


class Options(TypedDict, total=False):
    """What one call may set for itself."""

    approver: AnyApprover | None
    cwd: str | os.PathLike[str] | None
    on_output: OnOutput | None
    exact_output: bool
    cancel: Cancel
    environ: Mapping[str, str]
    run: str
    agent: str
    via: str


def _close(pipeline: Pipeline, warming: list[Thread]) -> None:
    for thread in warming:
        if thread is not current_thread():
            thread.join()
    pipeline.close()


class _Box:
    @as_sandbox_errors()
    def __init__(
        self,
        workspace: str | os.PathLike[str] = ".",
        policy: str | os.PathLike[str] = "default",
        approver: AnyApprover | None = None,
        backend: str = "auto",
        *,
        tools: Iterable[BaseTool[Any]] = (),
        run: str = "",
        agent: str = "",
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        """Load the policy. No container starts before a call needs it.

        Raises `SandboxError` for a missing workspace, a broken policy or an unknown backend.
        """
        self._pipeline = Pipeline(workspace, policy, backend, tools, environ)
        self._warming: list[Thread] = []
        self._close = weakref.finalize(self, _close, self._pipeline, self._warming)
        self._defaults: Options = {"run": run, "agent": agent, "environ": environ}
        self.approver = approver

    @property
    def workspace(self) -> str:
        return self._pipeline.workspace

    @property
    def cwd(self) -> str:
        """Where the next call starts."""
        return self._pipeline.cwd

    @property
    def policy(self) -> Policy:
        return self._pipeline.policy()

    @property
    def backend(self) -> str:
        return self._pipeline.lanes.backend

    @property
    def tools(self) -> Registry:
        return self._pipeline.registry

    @property
    def jobs(self) -> tuple[Job, ...]:
        return self._pipeline.lanes.jobs.all()

    def register(self, tool: ToolT) -> ToolT:
        """Add a tool that `@tool` made."""
        self._pipeline.registry.add(tool)
        return tool

    def warm(self) -> None:
        """Get ready for the first call in the background, and return at once."""
        self._warming.append(warm(self._pipeline))

    def _caller(self, options: Options, loop: AbstractEventLoop | None = None) -> Caller:
        given: dict[str, Any] = {"approver": self.approver, **self._defaults, **options, "loop": loop}
        if given.get("cwd") is not None:
            given["cwd"] = self._pipeline.resolve(os.path.join(self.workspace, given["cwd"]))
        return Caller(**given)


class Sandbox(_Box):
    """Checks, gates, runs and records an agent's tool calls on one workspace. Safe to share between threads."""

    @as_sandbox_errors()
    def check(self, tool: str, args: Arguments = None, **options: Unpack[Options]) -> Verdict:
        """The policy's answer to a call. Nothing runs, and nothing is recorded. An invalid call is `deny`."""
        return self._pipeline.check(tool, args, self._caller(options))

    @as_sandbox_errors()
    def call(self, tool: str, args: Arguments = None, **options: Unpack[Options]) -> Result:
        """Make one call. It never raises for something that the model did."""
        return self._pipeline.call(tool, args, self._caller(options))

    @as_sandbox_errors()
    def call_many(self, calls: Iterable[Asked], **options: Unpack[Options]) -> list[Result]:
        """Make several calls, with the results in their order. Reads run side by side, and see earlier writes."""
        return self._pipeline.call_many(calls, self._caller(options))

    @as_sandbox_errors()
    def resume(self, id: str, wait: float = 0, **options: Unpack[Options]) -> Result:
        """Finish a `pending` call, waiting up to `wait` seconds for its answer. With none, it stays pending."""
        return self._pipeline.resume(id, self._caller(options), wait)

    @as_sandbox_errors()
    def undo(self, id: str | None = None, **options: Unpack[Options]) -> Result:
        """Take back the changes of a call, by default the last. Rather than overwrite later work, it is an `error`."""
        return self._pipeline.undo(id, self._caller(options))

    def close(self) -> None:
        """End the lanes and their jobs, and remove the sandbox's /tmp."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSandbox(_Box):
    """`Sandbox` for asyncio. Cancelling a call stops its command. Async approvers and tools run on your loop."""

    async def check(self, tool: str, args: Arguments = None, **options: Unpack[Options]) -> Verdict:
        return await self._in_thread(lambda caller: self._pipeline.check(tool, args, caller), options)

    async def call(self, tool: str, args: Arguments = None, **options: Unpack[Options]) -> Result:
        return await self._in_thread(lambda caller: self._pipeline.call(tool, args, caller), options)

    async def call_many(self, calls: Iterable[Asked], **options: Unpack[Options]) -> list[Result]:
        return await self._in_thread(lambda caller: self._pipeline.call_many(calls, caller), options)

    async def resume(self, id: str, wait: float = 0, **options: Unpack[Options]) -> Result:
        return await self._in_thread(lambda caller: self._pipeline.resume(id, caller, wait), options)

    async def undo(self, id: str | None = None, **options: Unpack[Options]) -> Result:
        return await self._in_thread(lambda caller: self._pipeline.undo(id, caller), options)

    async def close(self) -> None:
        await self._in_thread(lambda _: self._close(), {})

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _in_thread(self, work: Callable[[Caller], T], options: Options) -> T:
        import asyncio

        loop = asyncio.get_running_loop()
        caller = self._caller(options, loop)
        future = loop.run_in_executor(_threads(), copy_context().run, as_sandbox_errors()(work), caller)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            # Leave only when the command has stopped and its record is closed.
            caller.cancel.cancel()
            await asyncio.wait([future], timeout=_CANCEL_GRACE)
            raise


_CANCEL_GRACE = 5.0


@cache
def _threads() -> Executor:
    """Not the loop's own few threads, which a handful of open prompts would use up."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(1024, "sandbox-call")


os.register_at_fork(after_in_child=_threads.cache_clear)  # the child has none of them, and would wait for one for ever
