"""The requests that wait in all of a server's workspaces, and the routes that show and answer them."""

from __future__ import annotations

import asyncio
import hashlib
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Depends, Request, Response
from starlette.concurrency import run_in_threadpool

from sandbox.approval import Pending, PendingError, PendingRequest
from sandbox.places import workspace_state_dir
from sandbox.remote.wire import AnswerBody, WaitingRequest
from sandbox.server.authentication import Anyone, AsApprover
from sandbox.server.responses import Problem, WireResponse
from sandbox.server.review.views import InboxItem, InboxView, RequestView, line
from sandbox.server.workspaces import Served, ServedWorkspace

LONG_POLL = 1.5
"""Seconds for which `/v1/inbox` waits for a change. It is short, as a browser has six connections for all its tabs."""
POLL = 0.25
MAX_MESSAGE = 10_000

router = APIRouter(prefix="/v1", tags=["approvals"])


class Waiting(NamedTuple):
    workspace: ServedWorkspace
    entry: PendingRequest


@dataclass(slots=True)
class _Queue:
    folder: str
    pending: Pending | None = None
    """Kept only while the folder has requests, since it caches their diffs."""


class Inbox:
    """Reads many workspaces' queues. One with no request costs a single look at its folder. Thread-safe."""

    def __init__(self) -> None:
        self._queues: dict[str, _Queue] = {}

    def waiting(self, workspaces: Iterable[ServedWorkspace]) -> tuple[list[Waiting], list[str]]:
        """The unanswered requests, oldest first, and what is wrong with any queue that cannot be read."""
        found, problems = [], []
        for workspace in workspaces:
            try:
                pending = self._pending(workspace)
                found += [Waiting(workspace, entry) for entry in pending.unanswered()] if pending else []
            except (PendingError, OSError) as error:
                problems.append(str(error))
        return sorted(found, key=lambda each: each.entry.created), problems

    def find(self, workspaces: Iterable[ServedWorkspace], id: str) -> Waiting:
        """The request with exactly this id, answered or not."""
        for workspace in workspaces:
            if (pending := self._pending(workspace, id)) and (entry := pending.entry(id)):
                return Waiting(workspace, entry)
        raise Problem(404, f"No request {id[:40]!r} waits. It was answered or withdrawn, or it has expired.")

    def _pending(self, workspace: ServedWorkspace, id: str = "") -> Pending | None:
        """The workspace's queue, if it has any request, or the one with this id."""
        if (queue := self._queues.get(workspace.path)) is None:
            queue = self._queues[workspace.path] = _Queue(str(workspace_state_dir(workspace.path) / "pending"))
        names = []
        with suppress(FileNotFoundError):
            names = os.listdir(queue.folder)
        pending = queue.pending = (queue.pending or Pending(workspace.path)) if names else None
        return pending if not id or f"{id}.request" in names else None


async def inbox_of(request: Request) -> Inbox:
    state = request.app.state
    inbox: Inbox = getattr(state, "inbox", None) or Inbox()
    state.inbox = inbox
    return inbox


Queues = Annotated[Inbox, Depends(inbox_of)]


@router.get("/requests", response_model=list[WaitingRequest])
def list_requests(principal: Anyone, served: Served, inbox: Queues, sandbox: str | None = None) -> Response:
    """The requests that wait for an answer, oldest first. An agent sees those of its own sandboxes."""
    workspaces = served.visible_to(principal) if sandbox is None else [served.find(sandbox, principal)]
    waiting, _ = inbox.waiting(workspaces)
    return WireResponse([WaitingRequest.of(entry, workspace.id) for workspace, entry in waiting])


@router.post("/requests/{id}/answer", status_code=204)
def answer_request(id: str, body: AnswerBody, principal: AsApprover, served: Served, inbox: Queues) -> None:
    """Only the first answer counts. The record has the token's name, whatever the body says."""
    if len(body.answer.message) > MAX_MESSAGE:
        raise Problem(422, f"A message for the model can have at most {MAX_MESSAGE:,} characters.")
    workspace, entry = inbox.find(served.visible_to(principal), id)
    answer = replace(body.answer, by=principal.name, channel="web" if body.answer.channel == "web" else "http")
    Pending(workspace.path).answer(entry if body.digest is None else replace(entry, digest=body.digest), answer)


@router.get("/inbox", response_model=InboxView, tags=["page"])
async def show_inbox(
    request: Request, principal: AsApprover, served: Served, inbox: Queues, after: str = ""
) -> Response:
    """What waits, in brief. Given the last `version` as `after`, it waits a moment for that to change."""

    def look() -> tuple[str, list[Waiting], list[str]]:
        waiting, problems = inbox.waiting(served.visible_to(principal))
        state = ascii([[entry.digest for _, entry in waiting], problems])
        return hashlib.sha256(state.encode()).hexdigest()[:16], waiting, problems

    def view() -> InboxView:
        items = None if version == after else [InboxItem.of(*each) for each in waiting]
        return InboxView(version=version, user=principal.name, requests=items, problems=[*map(line, problems)])

    deadline = time.monotonic() + LONG_POLL
    while True:
        version, waiting, problems = await run_in_threadpool(look)
        if version != after or time.monotonic() >= deadline or await request.is_disconnected():
            return WireResponse(await run_in_threadpool(view))
        await asyncio.sleep(POLL)


@router.get("/inbox/{id}", response_model=RequestView, tags=["page"])
def show_request(id: str, principal: AsApprover, served: Served, inbox: Queues) -> Response:
    """One request, in the words of the terminal's prompt."""
    workspace, entry = inbox.find(served.visible_to(principal), id)
    if entry.answer:
        raise Problem(409, f"Request {id} has been answered, or has expired.")
    return WireResponse(RequestView.of(workspace, entry))
