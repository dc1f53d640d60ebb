"""A sandbox on a server, with the methods of `Sandbox` and of `AsyncSandbox`. The whole pipeline runs over there."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypedDict, TypeVar, Unpack
from urllib.parse import quote

from sandbox.api import Arguments, AsyncSandbox, Checkpoint, HistoryEntry, Options, Sandbox
from sandbox.approval import Answer, AnyApprover, Approver, Callback, Request, defer
from sandbox.cancel import Cancel
from sandbox.errors import SandboxError, SetupError
from sandbox.lanes.scratch import CLOSED
from sandbox.model import Change, Job, Result, Status, Verdict
from sandbox.pipeline.batch import ToolCall
from sandbox.remote.wire import (
    CUT_OFF,
    PolicyInfo,
    Prepared,
    RemoteError,
    SandboxInfo,
    SandboxState,
    StreamedQuestion,
    base64_text,
    parsed,
)
from sandbox.tools.registry import Registry
from sandbox.worker_threads import in_worker_thread

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from sandbox.remote.transport import Transport

T = TypeVar("T")

_SENT = ("run", "agent", "via", "phrases", "exact_output", "shell", "run_as")
_FOR_THE_CLIENT = ("approver", "cwd", "on_output", "cancel")


class ForkOptions(TypedDict, total=False):
    name: str
    expires_after: float | None
    """Seconds until it is removed."""
    expires_after_idle: float | None
    """Seconds without use until it is removed."""


@dataclass(frozen=True, slots=True)
class _Asking:
    """One request's options."""

    options: Options
    loop: AbstractEventLoop | None = None
    cancel: Cancel = field(default_factory=Cancel)


class _Remote:
    """All that the two share. The private methods block, and `AsyncRemoteSandbox` runs them in worker threads."""

    def __init__(
        self, transport: Transport, info: SandboxInfo, approver: AnyApprover | None, run: str, agent: str
    ) -> None:
        self.info, self.id, self.workspace, self.approver = info, info.id, info.workspace, approver
        self.workdir = info.workdir or info.workspace
        """The workspace as commands know it."""
        self.tools = Registry()
        self._transport, self._path, self._closed = transport, f"/sandboxes/{info.id}", False
        self._defaults: Options = {"run": run, "agent": agent}

    @property
    def cwd(self) -> str:
        """Where the next call starts."""
        return self._state().cwd

    @property
    def policy(self) -> PolicyInfo:
        """Its name and limits. The rules stay on the server: `check` asks them."""
        return self._state().policy

    @property
    def backend(self) -> str:
        return self._state().backend

    @property
    def startup(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The ENTRYPOINT and the CMD of its image."""
        return self._state().startup

    @property
    def jobs(self) -> tuple[Job, ...]:
        return self._state().jobs

    def resolve(self, path: str) -> str:
        """Where an absolute path leads for a call, once links are followed."""
        return str(self._send("GET", "/resolved", query={"path": path}))

    def register(self, tool: object) -> NoReturn:
        raise SetupError("A remote sandbox has only the built-in tools. Give your own to the model beside them.")

    def warm(self) -> None:
        """Get ready for the first call in the background."""
        self._send("POST", "/warm")

    def request(self, id: str) -> Request | None:
        """What a pending call asks."""
        try:
            return parsed(Request, self._send("GET", f"/pending/{segment(id)}"))
        except RemoteError as error:
            if error.status != 404:
                raise
            return None

    def _state(self) -> SandboxState:
        return parsed(SandboxState, self._send("GET", "/state"))

    def _check(self, tool: str, args: Arguments, asking: _Asking) -> Verdict:
        return parsed(Verdict, self._operate("/checks", _tool_call(tool, args), asking))

    def _call(self, tool: str, args: Arguments, asking: _Asking) -> Result:
        return self._result("/calls", _tool_call(tool, args), asking)

    def _prepare(self, tool: str, args: Arguments, asking: _Asking) -> Prepared:
        return parsed(Prepared, self._operate("/prepared", _tool_call(tool, args), asking))

    def _finish(self, prepared: Prepared, answer: Answer | None, asking: _Asking) -> Result:
        path = f"/prepared/{prepared.id}/finish"
        return parsed(Result, self._send("POST", path, {"answer": answer}, cancel=asking.cancel))

    def _call_many(self, calls: Iterable[ToolCall], asking: _Asking) -> list[Result]:
        sent = [_tool_call(*call) for call in calls]
        try:
            return parsed(list[Result], self._operate("/batches", {"calls": sent}, asking))
        except RemoteError as error:
            return [_cut_off(error)] * len(sent)

    def _resume(self, id: str, wait: float, answer: Answer | None, asking: _Asking) -> Result:
        return self._result(f"/pending/{segment(id)}/resume", {"wait": wait, "answer": answer}, asking)

    def _undo(self, id: str | None, asking: _Asking) -> Result:
        return self._result("/undo", {"id": id}, asking)

    def _checkpoint(self, name: str | None, asking: _Asking) -> Checkpoint:
        return parsed(Checkpoint, self._operate("/checkpoints", {"name": name}, asking))

    def _diff(self, since: str) -> list[Change]:
        return parsed(list[Change], self._send("GET", "/diff", query={"since": since}))

    def _rewind(self, id: str, asking: _Asking) -> Result:
        return self._result("/rewind", {"id": id}, asking)

    def _history(self) -> list[HistoryEntry]:
        return parsed(list[HistoryEntry], self._send("GET", "/history"))

    def _fork(self, options: ForkOptions) -> Self:
        info = parsed(SandboxInfo, self._send("POST", "/fork", dict(options)))
        return type(self)(self._transport, info, self.approver, self._defaults["run"], self._defaults["agent"])

    def _upload(self, path: str, content: bytes, asking: _Asking) -> Result:
        return self._call("write_file", {"path": path, "content": base64_text(content), "encoding": "base64"}, asking)

    def _download(self, path: str) -> bytes:
        content: bytes = self._send("GET", "/file", query={"path": path})
        return content

    def _close(self) -> None:
        if not self._closed:
            try:
                self._send("POST", "/close")
            except RemoteError as error:
                if error.status != 404:  # It has been removed, or has expired.
                    raise
            self._closed = True

    def _remove(self) -> None:
        self._transport.request("DELETE", self._path)
        self._closed = True

    def _asking(self, options: Options, loop: AbstractEventLoop | None = None) -> _Asking:
        if unknown := options.keys() - {*_SENT, *_FOR_THE_CLIENT}:
            raise SetupError(f"A remote call cannot set {', '.join(sorted(unknown))}.")
        return _Asking(
            {"approver": self.approver, **self._defaults, **options}, loop, options.get("cancel") or Cancel()
        )

    def _result(self, path: str, body: dict[str, Any], asking: _Asking) -> Result:
        try:
            return parsed(Result, self._operate(path, body, asking))
        except RemoteError as error:
            return _cut_off(error)

    def _operate(self, path: str, body: dict[str, Any], asking: _Asking) -> Any:
        options = asking.options
        body |= {name: value for name, value in options.items() if name in _SENT}
        if (cwd := options.get("cwd")) is not None:
            body["cwd"] = os.fspath(cwd)
        # The server leaves a call pending by itself, which is all that `defer` would answer.
        output, questions = bool(options.get("on_output")), options.get("approver") not in (None, defer)
        if not (output or questions):
            return self._send("POST", path, body, cancel=asking.cancel)
        body |= {"output": output, "questions": questions}
        return self._send("POST", path, body, cancel=asking.cancel, on_event=partial(self._on_event, asking))

    def _on_event(self, asking: _Asking, event: Mapping[str, Any]) -> None:
        on_output, approver = asking.options.get("on_output"), asking.options.get("approver")
        if on_output and (output := event.get("output")):
            on_output(output["stream"], output["text"])
        elif approver and event.get("question"):
            question = parsed(StreamedQuestion, event["question"])
            asked = approver if isinstance(approver, Approver) else Callback(approver, asking.loop)
            answers = asked.ask(question.requests, asking.cancel)
            if asking.cancel.cancelled:
                return
            try:
                self._transport.request("POST", f"/questions/{question.id}/answer", {"answers": answers})
            except RemoteError as error:
                if error.status != 404:  # Otherwise they came too late, and the result says so.
                    asking.cancel.cancel()
                    raise

    def _send(self, method: str, path: str, body: object = None, **how: Any) -> Any:
        if self._closed:
            raise SandboxError(CLOSED)
        return self._transport.request(method, self._path + path, body, **how)


class RemoteSandbox(_Remote):
    """`Sandbox`'s methods, on a server. With no approver, a call that needs approval is `pending`. Thread-safe."""

    def check(self, tool: str, args: Arguments = None, **options: Unpack[Options]) -> Verdict:
        return self._check(tool, args, self._asking(options))

    def call(self, tool: str, args: Arguments = None, **options: Unpack[Options]) -> Result:
        return self._call(tool, args, self._asking(options))

    def prepare(self, tool: str, args: Arguments = None, **options: Unpack[Options]) -> Prepared:
        return self._prepare(tool, args, self._asking(options))

    def finish(self, prepared: Prepared, answer: Answer | None = None) -> Result:
        return self._finish(prepared, answer, self._asking({}))

    def call_many(self, calls: Iterable[ToolCall], **options: Unpack[Options]) -> list[Result]:
        return self._call_many(calls, self._asking(options))

    def resume(self, id: str, wait: float = 0, **options: Unpack[Options]) -> Result:
        return self._resume(id, wait, None, self._asking(options))

    def undo(self, id: str | None = None, **options: Unpack[Options]) -> Result:
        return self._undo(id, self._asking(options))

    def checkpoint(self, name: str | None = None, **options: Unpack[Options]) -> Checkpoint:
        return self._checkpoint(name, self._asking(options))

    def diff(self, since: str) -> list[Change]:
        return self._diff(since)

    def rewind(self, id: str, **options: Unpack[Options]) -> Result:
        return self._rewind(id, self._asking(options))

    def history(self) -> list[HistoryEntry]:
        return self._history()

    def fork(self, **options: Unpack[ForkOptions]) -> Self:
        """Another sandbox on the server, with the same files. Like any, it stays until it is removed or expires."""
        return self._fork(options)

    def follow(self, job: str, write: Callable[[bytes], None], cancel: Cancel) -> int | None:
        def on_event(event: Mapping[str, Any]) -> None:
            write(event["output"]["text"].encode(errors="surrogateescape"))

        code: int | None = self._send("POST", f"/jobs/{segment(str(job))}/follow", cancel=cancel, on_event=on_event)
        return code

    def upload(self, path: str, content: bytes, **options: Unpack[Options]) -> Result:
        """Write a file, as `write_file` does. The path is from the top of the workspace."""
        return self._upload(path, content, self._asking({"cwd": self.workdir, **options}))

    def download(self, path: str) -> bytes:
        """A file's bytes, as `read_file` gives them. Raises `RemoteError` if it is missing or hidden."""
        return self._download(path)

    def close(self) -> None:
        """End its lanes and jobs, and remove its /tmp. Its files stay on the server, for `open`, until `remove`."""
        self._close()

    def remove(self) -> None:
        """Delete it, with its files and history. Its audit log stays."""
        self._remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncRemoteSandbox(_Remote):
    """`RemoteSandbox` for asyncio. Cancelling a call stops its command. Async approvers run on your loop."""

    async def check(self, tool: str, args: Arguments = None, **options: Unpack[Options]) -> Verdict:
        return await self._in_thread(partial(self._check, tool, args), options)

    async def call(self, tool: str, args: Arguments = None, **options: Unpack[Options]) -> Result:
        return await self._in_thread(partial(self._call, tool, args), options)

    async def prepare(self, tool: str, args: Arguments = None, **options: Unpack[Options]) -> Prepared:
        return await self._in_thread(partial(self._prepare, tool, args), options)

    async def finish(self, prepared: Prepared, answer: Answer | None = None) -> Result:
        return await self._in_thread(partial(self._finish, prepared, answer), {})

    async def call_many(self, calls: Iterable[ToolCall], **options: Unpack[Options]) -> list[Result]:
        return await self._in_thread(partial(self._call_many, calls), options)

    async def resume(self, id: str, wait: float = 0, **options: Unpack[Options]) -> Result:
        return await self._in_thread(partial(self._resume, id, wait, None), options)

    async def answer_and_resume(self, id: str, answer: Answer, **options: Unpack[Options]) -> Result:
        """For a framework's own approval flow. If this token may not say yes, only an approver's answer counts."""
        try:
            return await self._in_thread(partial(self._resume, id, 0, answer), options)
        except RemoteError as error:
            if error.status != 403:
                raise
            return await self.resume(id, **options)

    async def undo(self, id: str | None = None, **options: Unpack[Options]) -> Result:
        return await self._in_thread(partial(self._undo, id), options)

    async def checkpoint(self, name: str | None = None, **options: Unpack[Options]) -> Checkpoint:
        return await self._in_thread(partial(self._checkpoint, name), options)

    async def diff(self, since: str) -> list[Change]:
        return await self._in_thread(lambda _: self._diff(since), {})

    async def rewind(self, id: str, **options: Unpack[Options]) -> Result:
        return await self._in_thread(partial(self._rewind, id), options)

    async def history(self) -> list[HistoryEntry]:
        return await self._in_thread(lambda _: self._history(), {})

    async def fork(self, **options: Unpack[ForkOptions]) -> Self:
        return await self._in_thread(lambda _: self._fork(options), {})

    async def upload(self, path: str, content: bytes, **options: Unpack[Options]) -> Result:
        return await self._in_thread(partial(self._upload, path, content), {"cwd": self.workdir, **options})

    async def download(self, path: str) -> bytes:
        return await self._in_thread(lambda _: self._download(path), {})

    async def close(self) -> None:
        await self._in_thread(lambda _: self._close(), {})

    async def remove(self) -> None:
        await self._in_thread(lambda _: self._remove(), {})

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _in_thread(self, work: Callable[[_Asking], T], options: Options) -> T:
        import asyncio

        asking = self._asking(options, asyncio.get_running_loop())
        return await in_worker_thread(partial(work, asking), asking.cancel)


AnySandbox = Sandbox | RemoteSandbox
AnyAsyncSandbox = AsyncSandbox | AsyncRemoteSandbox


def segment(text: str) -> str:
    """Any text as one part of a URL's path. No id has a slash or a dot, which would lead to another route."""
    return quote(text.replace("/", "?").replace(".", "?"), errors="replace") or "-"


def _tool_call(tool: str, args: object) -> dict[str, Any]:
    return {"tool": str(tool), "args": json.loads(json.dumps(args, default=_as_json))}


def _as_json(value: object) -> object:
    """Bytes travel as text, which is what a tool makes of them. What is no JSON value fails the tool's own check."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else {"not_json": type(value).__name__}


def _cut_off(error: RemoteError) -> Result:
    """The result of a call in the middle of which the server stopped. Any other error is raised again."""
    if error.kind != CUT_OFF:
        raise error
    return Result(Status.ERROR, str(error), fault=True)
