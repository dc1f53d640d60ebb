"""The Python API: `Sandbox` and `AsyncSandbox`, two faces of one pipeline."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from threading import Thread, current_thread
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack

from sandbox.audit.database import FILE_NAME
from sandbox.cancel import Cancel
from sandbox.errors import SandboxError, SetupError, as_sandbox_errors
from sandbox.external import ExternalCall, ExternalReport
from sandbox.lanes import backends
from sandbox.lanes.scratch import CLOSED
from sandbox.model import Action, Effect, Remedy, Status, Verdict
from sandbox.pipeline import timeline
from sandbox.pipeline.batch import Batch, ToolCall
from sandbox.pipeline.call import CallExecution, resume
from sandbox.pipeline.job_notes import job_notes
from sandbox.pipeline.services import Caller, Services
from sandbox.pipeline.special_tools import ForkTool, RewindTool, UndoTool
from sandbox.pipeline.timeline import HistoryEntry as HistoryEntry
from sandbox.places import find_workspace
from sandbox.policy import PolicySource
from sandbox.text import visible
from sandbox.tools.registry import Registry
from sandbox.worker_threads import in_worker_thread
from sandbox.workspace.changes.history import Checkpoint as Checkpoint
from sandbox.workspace.external_access import HostFolder as HostFolder
from sandbox.workspace.forking import Handover
from sandbox.workspace.git import checkout_around
from sandbox.workspace.origin import WorkspaceOrigin, start_from_image
from sandbox.workspace.throwaway import Throwaway, remove_abandoned

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from sandbox.approval import Answer, AnyApprover
    from sandbox.model import Change, Job, OnOutput, Result
    from sandbox.policy import Policy
    from sandbox.policy.source import LayerSource
    from sandbox.tools.base import BaseTool
    from sandbox.workspace.door import Workspace

T = TypeVar("T")
ToolT = TypeVar("ToolT", bound="BaseTool[Any]")

BACKENDS = backends.CHOICES
"""What a sandbox takes as its `backend`."""

Arguments = Mapping[str, Any] | str | None
"""A call's arguments: a mapping, or the JSON text that a model wrote."""

LOG_FILES = os.path.splitext(FILE_NAME)[0]
"""How the names of a workspace's audit files start. They outlast it."""

_FOLLOW_EVERY, _FOLLOW_BYTES = 0.25, 1 << 20


class Options(TypedDict, total=False):
    """What one call may set for itself."""

    approver: AnyApprover | None
    cwd: str | os.PathLike[str] | None
    shell: str | None
    on_output: OnOutput | None
    exact_output: bool
    cancel: Cancel
    environ: Mapping[str, str]
    run_as: str
    run: str
    agent: str
    via: str
    user: str
    phrases: Mapping[Remedy, str]


def work_trees(folder: str) -> tuple[str, ...]:
    """The top of the git work tree around a folder, then that of its main work tree. Agents keep settings there."""
    checkout = checkout_around(folder)
    return (checkout.root, checkout.common_dir.removesuffix("/.git")) if checkout else ()


class SandboxOptions(TypedDict, total=False):
    """What `Sandbox` takes by name only."""

    tools: Iterable[BaseTool[Any]]
    run: str
    agent: str
    environ: Mapping[str, str]
    rules: LayerSource | None


def _close(services: Services, threads: list[Thread], afterwards: list[Callable[[], None]]) -> None:
    with ExitStack() as closing:
        for step in reversed(afterwards):
            closing.callback(step)
        for thread in threads:
            if thread is not current_thread():
                thread.join()
        services.close()


def _warm(services: Services) -> None:
    """Load the parser and start the read lane. A fault is left for the first call to report."""
    with suppress(SandboxError, OSError):
        services.workspace.recover()
        CallExecution(services, Caller(), "bash", {"command": "true"}).decide()
        with services.workspace.lock.read(Cancel()):  # A private root's layers must not be switched meanwhile.
            services.workspace.start_read_lane()


class _Box:
    """All that the two share. The private methods block, and `AsyncSandbox` runs them in worker threads."""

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
        rules: LayerSource | None = None,
    ) -> None:
        """Load the policy. No container starts before a call needs it. `rules` are an agent's own, and join it.

        Raises `SandboxError` for a missing workspace, a broken policy or an unknown backend.
        """
        path = find_workspace(workspace)
        origin = WorkspaceOrigin.of(path)
        with ExitStack() as on_failure:
            if root := origin.open_root(path):
                on_failure.callback(root.close)
            workdir, home = (root.workdir, root.image.home) if root else (None, None)
            source = PolicySource(path, policy, environ, workdir, home, origin.alias(path), origin.project)
            added = origin.layers()
            source.include(lambda stamps: [*(rules(stamps) if rules else ()), *added])
            self._services = Services(source, backend, tools, origin, root)
            on_failure.pop_all()
        self._backend_asked, self._rules = backend, rules
        self._services.workspace.repository.note_entered_by(os.fspath(workspace), environ)
        self._services.workspace.on_late_changes = self._services.audit.changed
        self._threads = list(filter(None, [remove_abandoned(LOG_FILES)]))
        self._after_close: list[Callable[[], None]] = []
        self._close = weakref.finalize(self, _close, self._services, self._threads, self._after_close)
        self._defaults: Options = {"run": run, "agent": agent, "environ": environ}
        self.approver = approver
        self._runs: set[str] = set()

    @classmethod
    def from_image(
        cls,
        image: str,
        workdir: str | None = None,
        policy: str | os.PathLike[str] = "task",
        approver: AnyApprover | None = None,
        backend: str = "auto",
        *,
        restrict: Mapping[str, Any] | None = None,
        **options: Unpack[SandboxOptions],
    ) -> Self:
        """A throwaway sandbox on an image that Docker has. `close` removes its files, and leaves its audit log.

        Under a policy with `root: writable` it has a private root. Under any other, its workspace is a copy of
        `workdir`, which by default is the image's own. `restrict` is a policy document that can only tighten.
        It blocks while an image is unpacked, which happens once.
        """

        def start(folder: Throwaway) -> Any:
            start_from_image(folder.workspace, policy, WorkspaceOrigin(image, workdir=workdir, restrict=restrict))
            return cls(folder.workspace, policy, approver, backend, **options)

        return cls._on_throwaway("/workspace", "", start)

    @classmethod
    def _on_throwaway(cls, top: str, subfolder: str, start: Callable[[Throwaway], Self]) -> Self:
        with as_sandbox_errors(), ExitStack() as removal:
            folder = Throwaway(top, subfolder, keep=LOG_FILES)
            removal.callback(folder.remove)
            box = start(folder)
            box._after_close.append(removal.pop_all().close)
            return box

    @property
    def workspace(self) -> str:
        """Its folder on the host, which also names its audit log. A private root's is empty."""
        return self._services.workspace.path

    @property
    def workdir(self) -> str:
        """The workspace as commands know it. That differs on an image, and in a fork."""
        return self._services.origin.workdir or self.workspace

    @property
    def cwd(self) -> str:
        """Where the next call starts."""
        return self._services.alias.in_lane(self._services.cwd)

    @property
    def has_variables(self) -> bool:
        """Whether any of its shells remembers an exported variable."""
        return bool(self._services.shells)

    @property
    def policy(self) -> Policy:
        return self._services.policy()

    @property
    def backend(self) -> str:
        return self._services.workspace.lanes.backend.name

    @property
    def startup(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The ENTRYPOINT and the CMD of the image that it was started from. The sandbox runs neither by itself."""
        return self._services.origin.startup()

    @property
    def tools(self) -> Registry:
        return self._services.registry

    @property
    def jobs(self) -> tuple[Job, ...]:
        return self._services.workspace.lanes.jobs.all()

    def resolve(self, path: str) -> str:
        """Where an absolute path leads for a call, once links are followed."""
        return self._services.alias.in_lane(self._services.workspace.resolve(path))

    def register(self, tool: ToolT) -> ToolT:
        """Add a tool that `@tool` made."""
        self._services.registry.add(tool)
        return tool

    def warm(self) -> None:
        """Get ready for the first call in the background, and return at once."""
        self._threads.append(Thread(target=_warm, args=[self._services], name="sandbox-warm", daemon=True))
        self._threads[-1].start()

    def _check(self, tool: str, args: Arguments, caller: Caller) -> Verdict:
        execution = CallExecution(self._services, caller, str(tool), args)
        if verdict := execution.decide():
            return verdict
        assert execution.result
        if execution.result.fault:
            raise SandboxError(execution.result.output)
        return Verdict(Effect.UNKNOWN, Action.DENY, execution.result.output)

    def _execution(self, tool: str | ExternalCall | UndoTool, args: Arguments, caller: Caller) -> CallExecution:
        self._services.workspace.recover()
        if not isinstance(tool, UndoTool):
            self._start_run(caller)
        named = tool if isinstance(tool, ExternalCall | UndoTool) else str(tool)
        return CallExecution(self._services, caller, named, args)

    def _prepare(self, tool: str | ExternalCall, args: Arguments, caller: Caller) -> CallExecution:
        execution = self._execution(tool, args, caller)
        try:
            execution.prepare()
        except BaseException:
            execution.abandon()
            raise
        return execution

    def _call_many(self, calls: Iterable[ToolCall], caller: Caller) -> list[Result]:
        self._services.workspace.recover()
        self._start_run(caller)
        caller = replace(caller, cwd=caller.cwd or self._services.working_directory())
        return Batch(self._services, caller, list(calls)).run()

    def _resume(self, id: str, wait: float, caller: Caller) -> Result:
        self._services.workspace.recover()
        return resume(self._services, caller, id, wait)

    def _take_back(self, tool: UndoTool, id: str | None, caller: Caller) -> Result:
        return self._execution(tool, {"id": id}, replace(caller, cwd=self._services.workspace.workdir)).execute()

    def _start_run(self, caller: Caller) -> None:
        """A run starts with a checkpoint. Calls that name no run belong to the sandbox's own."""
        if caller.run not in self._runs:
            self._runs.add(caller.run)
            (self._services.root_history or self._services.workspace.store).start_run(caller.run)

    def _checkpoint(self, name: str | None, caller: Caller) -> Checkpoint:
        self._services.workspace.recover()
        if not caller.run:
            self._runs.add(caller.run)
        self._start_run(caller)
        name = timeline.checkpoint_name(self._services.workspace, name)
        return (self._services.root_history or self._services.workspace.store).checkpoint(name, caller.run)

    def _diff(self, since: str) -> list[Change]:
        with self._open_history() as workspace:
            changes = (self._services.root_history or workspace.store).changes_since(str(since))
            return list(workspace.secrets.masked(changes))

    def _history(self) -> list[HistoryEntry]:
        with self._open_history() as workspace:
            if history := self._services.root_history:
                return workspace.secrets.masked(timeline.root_entries(history, workspace.path))
            workspace.store.take_logs()
            return workspace.secrets.masked(timeline.entries(workspace.store.history))

    def _fork(self, caller: Caller) -> Self:
        self._services.policy()
        source, forks = self._services.source, self._services.forks

        def start(folder: Throwaway) -> Any:
            copy = forks.spares.move_to(folder.top)
            fill = partial(forks.copy_to, folder.workspace, copy=copy)
            handover = self._hand_over(self.workspace, folder.workspace, lambda _, cancel: fill(cancel), caller)
            twin = type(self)(
                folder.workspace,
                source.chosen,
                self.approver,
                self._backend_asked,
                tools=self.tools.added(),
                run=self._defaults["run"],
                agent=self._defaults["agent"],
                environ=self._defaults["environ"],
                rules=self._rules,
            )
            try:
                twin._services.source.allow_for_session(source.session)
                twin._continue_from(handover, caller)
            except BaseException:
                twin._close()
                raise
            twin._after_close.append(partial(forks.spares.keep, folder.top, copy))
            return twin

        subfolder = forks.subfolder()
        top = "/workspace" if self._services.root_history else self.workdir.removesuffix(subfolder)
        return self._on_throwaway(top, subfolder, start)

    def _hand_over(self, parent: str, twin: str, copy: Callable[[Handover, Cancel], None], caller: Caller) -> Handover:
        """The parent's half of a fork. `parent` and `twin` are what the audit logs call the two."""
        handover = Handover(parent, twin, self._services.shell_snapshot())
        self._record_fork(handover, caller, self._unless_closed()(lambda: copy(handover, caller.cancel)))
        return handover

    def _continue_from(self, handover: Handover, caller: Caller) -> None:
        """The twin's half, once it has been opened on the copy."""
        self._services.take_up(handover.shells)
        self._record_fork(handover, caller, lambda: None)

    def _record_fork(self, handover: Handover, caller: Caller, work: Callable[[], object]) -> None:
        """Do some work as a call of its own. Raises `SandboxError` if that fails, or cannot be recorded."""
        caller = replace(caller, cwd=self._services.workspace.workdir)
        result = self._execution(ForkTool(work), {"parent": handover.parent, "twin": handover.twin}, caller).execute()
        if result.status is not Status.OK:
            raise SetupError(f"No fork was made. {result.output}")

    @contextmanager
    def _open_history(self) -> Iterator[Workspace]:
        """The workspace, under the policy in force, with the secrets in it known."""
        workspace = self._services.workspace
        with self._unless_closed():
            self._services.policy()
            workspace.recover()
            workspace.secrets.refresh()
            yield workspace

    @contextmanager
    def _unless_closed(self) -> Iterator[None]:
        """Fail what has read files on the host while the sandbox was closed: a throwaway one's were being removed."""
        try:
            yield
        finally:
            if not self._close.alive:
                raise SandboxError(CLOSED)

    def _caller(self, options: Options, loop: AbstractEventLoop | None = None) -> Caller:
        given: dict[str, Any] = {"approver": self.approver, **self._defaults, **options, "loop": loop}
        if given.get("cwd") is not None:
            given.setdefault("shell", None)
            given["cwd"] = self._services.workspace.resolve(os.path.join(self.workdir, given["cwd"]))
        return Caller(**given)


class Sandbox(_Box):
    """Checks, gates, runs and records an agent's tool calls on one workspace. Safe to share between threads."""

    @as_sandbox_errors()
    def check(self, tool: str, args: Arguments = None, **options: Unpack[Options]) -> Verdict:
        """The policy's answer to a call. Nothing runs, and nothing is recorded. An invalid call is `deny`."""
        return self._check(tool, args, self._caller(options))

    @as_sandbox_errors()
    def call(self, tool: str, args: Arguments = None, **options: Unpack[Options]) -> Result:
        """Make one call. It never raises for something that the model did."""
        return self._execution(tool, args, self._caller(options)).execute()

    @as_sandbox_errors()
    def prepare(self, tool: str | ExternalCall, args: Arguments = None, **options: Unpack[Options]) -> CallExecution:
        """The first half of `call`: do all that needs no answer. If the value has a `request`, ask a person."""
        return self._prepare(tool, args, self._caller(options))

    @as_sandbox_errors()
    def finish(
        self, prepared: CallExecution, answer: Answer | None = None, report: ExternalReport | None = None
    ) -> Result:
        """The second half of `call`. A request that has no answer is denied. `report` is for an `ExternalCall`."""
        try:
            return prepared.finish(answer, report)
        finally:
            prepared.abandon()

    @as_sandbox_errors()
    def call_many(self, calls: Iterable[ToolCall], **options: Unpack[Options]) -> list[Result]:
        """Make several calls, with the results in their order. Reads run side by side, and see earlier writes."""
        return self._call_many(calls, self._caller(options))

    @as_sandbox_errors()
    def resume(self, id: str, wait: float = 0, **options: Unpack[Options]) -> Result:
        """Finish a `pending` call, waiting up to `wait` seconds for its answer. With none, it stays pending."""
        return self._resume(id, wait, self._caller(options))

    @as_sandbox_errors()
    def undo(self, id: str | None = None, **options: Unpack[Options]) -> Result:
        """Take back the changes of a call, by default the last. Rather than overwrite later work, it is an `error`."""
        return self._take_back(UndoTool(), id, self._caller(options))

    @as_sandbox_errors()
    def checkpoint(self, name: str | None = None, **options: Unpack[Options]) -> Checkpoint:
        """Mark this moment, for `diff` and `rewind`. It copies nothing, and waits for no call."""
        return self._checkpoint(name, self._caller(options))

    @as_sandbox_errors()
    def diff(self, since: str) -> list[Change]:
        """The net changes of all calls since a checkpoint's id or name. Raises `SandboxError` for an unknown one."""
        return self._diff(since)

    @as_sandbox_errors()
    def rewind(self, id: str, **options: Unpack[Options]) -> Result:
        """Take back all calls since a checkpoint, at once. What others changed stays. `undo` takes the rewind back."""
        return self._take_back(RewindTool(), id, self._caller(options))

    @as_sandbox_errors()
    def history(self) -> list[HistoryEntry]:
        """The workspace's checkpoints and changes, oldest first, whichever sandbox made them."""
        return self._history()

    @as_sandbox_errors()
    def fork(self, **options: Unpack[Options]) -> Self:
        """An independent sandbox with the same files, which `close` removes. It waits for the calls that are running.

        No process is copied, and this sandbox's jobs go on. Either of the two can be closed first.
        """
        return self._fork(self._caller(options))

    def host_folder(self, path: str) -> HostFolder:
        """For hooks: the folder on the host that a path leads to from the top of the workspace."""
        return self._services.workspace.host_folder(path)

    def follow(self, job: str, write: Callable[[bytes], None], cancel: Cancel) -> int | None:
        """Pass on a job's output until it ends, and return its exit code. Cancelling stops the job."""
        workspace = self._services.workspace
        jobs = workspace.secrets.jobs
        while not cancel.cancelled:
            state, output = jobs.output(job, _FOLLOW_EVERY, _FOLLOW_BYTES)
            cut = b"\n[sandbox: output was cut here.]\n" if output.size > len(output.head) + len(output.tail) else b""
            write(data := output.head + cut + output.tail)
            notes = job_notes(workspace, job, data.decode(errors="replace"), self._defaults["environ"]) if data else ()
            for note in (*notes, *workspace.ports.announce()):
                write(f"[sandbox: {visible(workspace.secrets.text(note.worded()))}]\n".encode())
            if not state.running:
                return state.exit_code
        return jobs.stop(job).exit_code

    def close(self) -> None:
        """End the lanes and their jobs, and remove the sandbox's /tmp. A throwaway sandbox's files go too."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSandbox(_Box):
    """`Sandbox` for asyncio. Cancelling a call stops its command. Async approvers and tools run on your loop."""

    async def check(self, tool: str, args: Arguments = None, **options: Unpack[Options]) -> Verdict:
        return await self._in_thread(lambda caller: self._check(tool, args, caller), options)

    async def call(self, tool: str, args: Arguments = None, **options: Unpack[Options]) -> Result:
        return await self._in_thread(lambda caller: self._execution(tool, args, caller).execute(), options)

    async def prepare(self, tool: str, args: Arguments = None, **options: Unpack[Options]) -> CallExecution:
        return await self._in_thread(lambda caller: self._prepare(tool, args, caller), options)

    async def finish(self, prepared: CallExecution, answer: Answer | None = None) -> Result:
        return await self._in_thread(lambda _: prepared.finish(answer), {"cancel": prepared.cancel})

    async def call_many(self, calls: Iterable[ToolCall], **options: Unpack[Options]) -> list[Result]:
        return await self._in_thread(lambda caller: self._call_many(calls, caller), options)

    async def resume(self, id: str, wait: float = 0, **options: Unpack[Options]) -> Result:
        return await self._in_thread(lambda caller: self._resume(id, wait, caller), options)

    async def undo(self, id: str | None = None, **options: Unpack[Options]) -> Result:
        return await self._in_thread(lambda caller: self._take_back(UndoTool(), id, caller), options)

    async def checkpoint(self, name: str | None = None, **options: Unpack[Options]) -> Checkpoint:
        return await self._in_thread(lambda caller: self._checkpoint(name, caller), options)

    async def diff(self, since: str) -> list[Change]:
        return await self._in_thread(lambda _: self._diff(since), {})

    async def rewind(self, id: str, **options: Unpack[Options]) -> Result:
        return await self._in_thread(lambda caller: self._take_back(RewindTool(), id, caller), options)

    async def history(self) -> list[HistoryEntry]:
        return await self._in_thread(lambda _: self._history(), {})

    async def fork(self, **options: Unpack[Options]) -> Self:
        return await self._in_thread(self._fork, options)

    async def close(self) -> None:
        await self._in_thread(lambda _: self._close(), {})

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _in_thread(self, work: Callable[[Caller], T], options: Options) -> T:
        import asyncio

        loop, cancel = asyncio.get_running_loop(), options.get("cancel") or Cancel()
        # On a private root, finding the caller's folder takes a lane, so that too is done in the thread.
        in_thread = as_sandbox_errors()(lambda: work(self._caller({**options, "cancel": cancel}, loop)))
        return await in_worker_thread(in_thread, cancel)
