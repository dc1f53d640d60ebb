"""Runs a route's work on a sandbox in a worker thread, and answers with its outcome, or with a stream that ends in it.

A request with an `Idempotency-Key` goes on when its client is gone, since the client can come back for the outcome.
Any other is cancelled then.
"""

from __future__ import annotations

import asyncio
import logging
import os
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sandbox.api import Options
from sandbox.approval import Answer, Approver, Choice, Pending, Request
from sandbox.cancel import Cancel
from sandbox.errors import SandboxError, ToolError
from sandbox.fs.paths import covered
from sandbox.model import PHRASES
from sandbox.remote.wire import STREAM, CallOptions, StreamedQuestion, dumps, shown
from sandbox.server.app import as_problem
from sandbox.server.hosted import Hosted, ServedSandbox
from sandbox.server.responses import Problem, WireResponse
from sandbox.server.tokens import Principal
from sandbox.worker_threads import in_worker_thread

CHANNEL = "http"
_CLIENT_READS_WITHIN = 60.0


def answer_of(principal: Principal, answer: Answer) -> Answer:
    """An answer as it counts: in the token's name, whatever it says itself. Anyone may say no to their own call."""
    if answer.approved and not principal.may_approve:
        why = f"The token {principal.name} is an agent's, and can never approve. An approver must answer."
        raise Problem(403, why)
    return replace(answer, by=principal.name, channel=CHANNEL)


class LeavePending(Approver):
    """Leaves a call pending. A connection cannot be left so: it waits in the same queue, while its command runs."""

    channel = "queue"

    def ask(self, requests: Sequence[Request], cancel: Cancel) -> list[Answer]:
        if requests[0].host:
            return Pending(requests[0].workspace).ask(requests, cancel)
        return [Answer(Choice.LATER)] * len(requests)


class OpenQuestions:
    """The questions that have been put to clients in their streams."""

    def __init__(self, prefix: Callable[[], str] = str) -> None:
        """`prefix` starts each question's id, by which a gateway finds the worker that asked."""
        self._prefix = prefix
        self._open: dict[tuple[str, str], Future[list[Answer]]] = {}

    def ask(self, name: str, put: Callable[[str], None], cancel: Cancel, client_gone: Cancel) -> list[Answer] | None:
        """`put` sends the question under the id that it is given. None if no answer can come any more."""
        id = self._prefix() + secrets.token_hex(8)
        answer = self._open[name, id] = Future()
        try:
            with cancel.calling(answer.cancel), client_gone.calling(answer.cancel):
                put(id)
                return answer.result()
        except CancelledError:
            return None
        finally:
            del self._open[name, id]

    def answer(self, principal: Principal, id: str, answers: list[Answer]) -> None:
        waiting = self._open.get((principal.name, id))
        if waiting is None:
            raise Problem(404, "That question is no longer open.")
        with suppress(InvalidStateError):
            waiting.set_result([answer_of(principal, answer) for answer in answers])


class Operation(Approver):
    """One request's use of a sandbox. As an approver, it puts the questions to the client."""

    channel = CHANNEL

    def __init__(self, scope: Scope, hosted: Hosted, send: Send | None) -> None:
        """`send` is given if the response is a stream."""
        self.principal: Principal = scope["principal"]
        self.cancel: Cancel = scope.get("cancel") or Cancel()
        self.client_gone = Cancel()
        self._questions: OpenQuestions = scope["app"].state.questions
        self._hosted = hosted
        self._send, self._loop = send, asyncio.get_running_loop()

    def options(self, asked: CallOptions) -> Options:
        name, info = self.principal.name, self._hosted.info
        start = os.path.normpath(os.path.join(workdir := info.workdir or info.workspace, asked.cwd or ""))
        if not (self._hosted.has_private_root or covered(start, (workdir, info.workspace, "/tmp"))):
            raise Problem(422, "`cwd` must be a folder in the workspace, or in the sandbox's /tmp.")
        options: Options = {
            "approver": self if asked.questions and self._send else LeavePending(),
            "cwd": asked.cwd,
            "cancel": self.cancel,
            "exact_output": asked.exact_output,
            "run_as": asked.run_as,
            "run": asked.run,
            "agent": asked.agent or name,
            "user": name,
            "via": f"{CHANNEL}:{asked.via}" if asked.via else CHANNEL,
            "phrases": {**PHRASES, **asked.phrases},
        }
        if "shell" in asked.model_fields_set:
            options["shell"] = asked.shell
        if asked.output and self._send:
            options["on_output"] = self.output
        return options

    def output(self, stream: str, text: str) -> None:
        self._emit({"output": {"stream": stream, "text": text}})

    def ask(self, requests: Sequence[Request], cancel: Cancel) -> list[Answer]:
        def put(id: str) -> None:
            self._emit({"question": StreamedQuestion(id=id, requests=tuple(map(shown, requests)))})

        answers = self._questions.ask(self.principal.name, put, cancel, self.client_gone)
        return LeavePending().ask(requests, cancel) if answers is None else answers

    def _emit(self, event: object) -> None:
        """It waits for the client to take the line, so that output never piles up here."""
        if self._send is None or self.client_gone.cancelled:
            return
        sending = self._send({"type": "http.response.body", "body": dumps(event) + b"\n", "more_body": True})
        try:
            asyncio.run_coroutine_threadsafe(asyncio.wait_for(sending, _CLIENT_READS_WITHIN), self._loop).result()
        except Exception:  # The client does not read, or its token has been revoked.
            self.client_gone.cancel()


class OperationResponse(Response):
    """What a route returns to have `work` done. The outcome is sent as JSON, unless it is a response itself."""

    def __init__(
        self, hosted: Hosted, work: Callable[[ServedSandbox, Operation], object], streams: bool = True
    ) -> None:
        self._hosted, self._work, self._streams = hosted, work, streams
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        accepted = next((value for name, value in scope["headers"] if name == b"accept"), b"")
        streamed = self._streams and STREAM.encode() in accepted
        operation = Operation(scope, self._hosted, send if streamed else None)
        if streamed:
            headers = [(b"content-type", STREAM.encode()), (b"x-accel-buffering", b"no")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        if "cancel" not in scope:
            with operation.client_gone.calling(operation.cancel.cancel):
                outcome = await self._watched(operation, receive)
        else:
            outcome = await (self._watched(operation, receive) if streamed else self._outcome(operation))
        if streamed:
            last = {"problem": outcome.details} if isinstance(outcome, Problem) else {"outcome": outcome}
            await send({"type": "http.response.body", "body": dumps(last) + b"\n"})
        else:
            response = outcome.response() if isinstance(outcome, Problem) else outcome
            await (response if isinstance(response, Response) else WireResponse(response))(scope, receive, send)
        if metrics := scope["app"].state.metrics:
            metrics.count_results(outcome)

    async def _watched(self, operation: Operation, receive: Receive) -> object:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            await in_worker_thread(operation.client_gone.cancel)

        watching = asyncio.create_task(watch())
        try:
            return await self._outcome(operation)
        finally:
            watching.cancel()

    async def _outcome(self, operation: Operation) -> object:
        def run() -> object:
            with self._hosted.using(operation.cancel) as box:
                return self._work(box, operation)

        try:
            return await in_worker_thread(run)
        except Exception as error:
            if not isinstance(error, Problem | SandboxError | ToolError):
                logging.getLogger("sandbox").exception("A request failed unexpectedly.")
            return as_problem(error)
