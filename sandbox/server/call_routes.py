"""The routes that stand for `Sandbox`'s methods. Each translates; the pipeline decides."""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter, Request, Response

from sandbox import approval
from sandbox.api import Checkpoint, HistoryEntry
from sandbox.approval import Pending
from sandbox.integrations.deferred import give_answer
from sandbox.model import Change, Result, Verdict
from sandbox.remote.wire import (
    STREAM,
    BatchBody,
    CallBody,
    CheckpointBody,
    Event,
    FinishBody,
    Prepared,
    QuestionAnswers,
    ResumeBody,
    RewindBody,
    UndoBody,
    shown,
)
from sandbox.server.authentication import Anyone, AsAgent
from sandbox.server.hosted import ServedSandbox
from sandbox.server.operations import Operation, OperationResponse, answer_of
from sandbox.server.responses import Problem, WireResponse
from sandbox.server.sandbox_routes import hosted
from sandbox.worker_threads import in_worker_thread

router = APIRouter(prefix="/v1", tags=["calls"])


def _giving(outcome: Any) -> dict[str, Any]:
    """Describes a route that answers with an outcome, or with a stream of events that ends in it."""
    events = {"model": Event[outcome], "description": f"One line of a 200 response of the type {STREAM}."}
    return {"response_model": outcome, "responses": {200: {"content": {STREAM: {}}}, "default": events}}


@router.post("/sandboxes/{id}/calls", **_giving(Result))
async def call(request: Request, principal: AsAgent, id: str, body: CallBody) -> Response:
    """Make one call. What the model got wrong is a result, not a refusal. A call that needs approval is `pending`."""
    return OperationResponse(
        hosted(request, id, principal), lambda box, operation: box.call(body.tool, body.args, **operation.options(body))
    )


@router.post("/sandboxes/{id}/batches", **_giving(list[Result]))
async def call_many(request: Request, principal: AsAgent, id: str, body: BatchBody) -> Response:
    """Make several calls, with the results in their order. Reads run side by side, and see earlier writes."""
    calls = [(each.tool, each.args) for each in body.calls]
    return OperationResponse(
        hosted(request, id, principal), lambda box, operation: box.call_many(calls, **operation.options(body))
    )


@router.post("/sandboxes/{id}/checks", **_giving(Verdict))
async def check(request: Request, principal: AsAgent, id: str, body: CallBody) -> Response:
    """The policy's answer to a call. Nothing runs, and nothing is recorded."""
    return OperationResponse(
        hosted(request, id, principal),
        lambda box, operation: box.check(body.tool, body.args, **operation.options(body)),
    )


@router.get("/sandboxes/{id}/pending/{call}", response_model=approval.Request)
async def get_pending_call(request: Request, principal: AsAgent, id: str, call: str) -> Response:
    """What a pending call asks, answered or not."""
    workspace = hosted(request, id, principal).info.workspace
    if found := await in_worker_thread(lambda: Pending(workspace).get(call)):
        return WireResponse(shown(found))
    raise Problem(404, f"No call {call[:40]!r} is pending.")


@router.post("/sandboxes/{id}/pending/{call}/resume", **_giving(Result))
async def resume(request: Request, principal: AsAgent, id: str, call: str, body: ResumeBody) -> Response:
    """Finish a pending call, if it has its answer. With none, it stays pending."""
    found, answer = hosted(request, id, principal), body.answer and answer_of(principal, body.answer)

    def work(box: ServedSandbox, operation: Operation) -> Result:
        if answer:
            give_answer(Pending(box.workspace), call, answer)
        return box.resume(call, body.wait, **operation.options(body))

    return OperationResponse(found, work)


@router.post("/sandboxes/{id}/prepared", **_giving(Prepared))
async def prepare(request: Request, principal: AsAgent, id: str, body: CallBody) -> Response:
    """The first half of a call: all that needs no answer. It lasts until the sandbox closes."""

    def work(box: ServedSandbox, operation: Operation) -> Prepared:
        prepared = box.prepare(body.tool, body.args, **operation.options(body))
        box.hold(prepared)
        asked = prepared.request
        return Prepared(id=prepared.call.id, request=asked and shown(asked), result=prepared.result)

    return OperationResponse(hosted(request, id, principal), work)


@router.post("/sandboxes/{id}/prepared/{call}/finish", **_giving(Result))
async def finish(request: Request, principal: AsAgent, id: str, call: str, body: FinishBody) -> Response:
    """The second half of a call. A request that has no answer is denied."""
    found, answer = hosted(request, id, principal), body.answer and answer_of(principal, body.answer)

    def work(box: ServedSandbox, operation: Operation) -> Result:
        if (prepared := box.prepared.pop(call, None)) is None:
            raise Problem(404, f"No call {call[:40]!r} is prepared. It was finished, or its sandbox was closed.")
        with operation.cancel.calling(prepared.cancel.cancel):
            return box.finish(prepared, answer)

    return OperationResponse(found, work)


@router.post("/sandboxes/{id}/undo", **_giving(Result))
async def undo(request: Request, principal: AsAgent, id: str, body: UndoBody) -> Response:
    """Take back the changes of a call. Rather than overwrite later work, it is an `error`."""
    return OperationResponse(
        hosted(request, id, principal), lambda box, operation: box.undo(body.id, **operation.options(body))
    )


@router.post("/sandboxes/{id}/checkpoints", **_giving(Checkpoint))
async def checkpoint(request: Request, principal: AsAgent, id: str, body: CheckpointBody) -> Response:
    """Mark this moment, for a diff or a rewind."""
    return OperationResponse(
        hosted(request, id, principal), lambda box, operation: box.checkpoint(body.name, **operation.options(body))
    )


@router.get("/sandboxes/{id}/history", response_model=list[HistoryEntry])
async def history(request: Request, principal: Anyone, id: str) -> Response:
    """The checkpoints and changes, oldest first."""
    return OperationResponse(hosted(request, id, principal), lambda box, _: box.history(), streams=False)


@router.get("/sandboxes/{id}/diff", response_model=list[Change])
async def diff(request: Request, principal: Anyone, id: str, since: str) -> Response:
    """The net changes of all calls since a checkpoint."""
    return OperationResponse(hosted(request, id, principal), lambda box, _: box.diff(since), streams=False)


@router.post("/sandboxes/{id}/rewind", **_giving(Result))
async def rewind(request: Request, principal: Anyone, id: str, body: RewindBody) -> Response:
    """Take back all calls since a checkpoint. An undo takes the rewind back."""
    return OperationResponse(
        hosted(request, id, principal), lambda box, operation: box.rewind(body.id, **operation.options(body))
    )


@router.post("/sandboxes/{id}/jobs/{job}/follow", **_giving(int | None))
async def follow_job(request: Request, principal: AsAgent, id: str, job: str) -> Response:
    """Stream a job's output until it ends, and give its exit code. Cancelling stops the job."""

    def work(box: ServedSandbox, operation: Operation) -> int | None:
        def write(data: bytes) -> None:
            if data:
                operation.output("stdout", data.decode(errors="surrogateescape"))

        return box.follow(job, write, operation.cancel)

    return OperationResponse(hosted(request, id, principal), work)


@router.post("/questions/{question}/answer", status_code=204)
async def answer_question(request: Request, principal: AsAgent, question: str, body: QuestionAnswers) -> None:
    """Answer a question in this token's own stream. An agent's token can say `no` or `later`."""
    request.app.state.questions.answer(principal, question, body.answers)


@router.delete("/operations/{key}", status_code=204)
async def cancel_request(request: Request, principal: AsAgent, key: str) -> None:
    """Cancel this token's request that has this `Idempotency-Key`. That request then ends with its result."""
    request.app.state.request_log.cancel((principal.name, key[:200]))
