"""Lets a framework's own approval flow answer the sandbox's questions.

A framework can save a run that waits for approval, and go on with it in another process. A call that was `prepare`d
lives only in memory, so these calls wait in the `Pending` queue instead, and are finished with `resume`. All that is
kept here is one small file for each, which links the framework's id for the call to the id of our request.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandbox.approval import Answer, Choice, Pending, PendingError, Request, defer
from sandbox.errors import SetupError
from sandbox.fs.files import write_atomically
from sandbox.model import Result, Status
from sandbox.places import workspace_state_dir
from sandbox.remote.boxes import AnyAsyncSandbox, AsyncRemoteSandbox

VERSION = 1


class DeferredCalls:
    """The calls of one framework that wait for approval, by the framework's ids."""

    def __init__(self, box: AnyAsyncSandbox, via: str) -> None:
        if not isinstance(box, AnyAsyncSandbox):
            raise SetupError(f"The tools for {via} take an AsyncSandbox, not {type(box).__name__}.")
        self._box, self._via = box, via
        self._request = box.request if isinstance(box, AsyncRemoteSandbox) else Pending(box.workspace).get
        self._folder = workspace_state_dir(box.workspace) / "deferred" / via

    async def start(self, call_id: str, tool: str, args: Mapping[str, Any]) -> Result | Request:
        """Do all that needs no approval. Returns the result, or else the request to put to a person."""
        await self._decline(call_id, "The call was replaced by another.")
        result = await self._box.call(tool, args, approver=defer, via=self._via)
        request = self._request(result.id) if result.status is Status.PENDING else None
        if request is None:
            return result
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        link = {"version": VERSION, "call": call_id, "request": request.id}
        write_atomically(self._link_path(call_id), json.dumps(link).encode(), durable=False)
        return request

    def request(self, call_id: str) -> Request | None:
        """What a waiting call asks. None if no call waits under that id."""
        link = _read_link(self._link_path(call_id))
        return self._request(link["request"]) if link else None

    async def approve(self, call_id: str, tool: str, args: Mapping[str, Any]) -> Result | None:
        """Carry out exactly what the request showed. None if no request was made for this tool and these arguments."""
        request = self.request(call_id)
        if request is None or not request.is_about(tool, args):
            return None
        return await self._answer_and_resume(call_id, request, Answer(Choice.ONCE, channel=self._via))

    async def record_refusals(self, refusal: Callable[[str], str | None]) -> None:
        """Finish the calls that a person refused, of which a framework never tells a tool.

        `refusal` gives the message with which an id was refused, or None if it was not.
        """
        for path in self._folder.glob("*.json"):
            link = _read_link(path)
            if link is None:
                continue
            if (message := refusal(link["call"])) is not None:
                await self._decline(link["call"], message)
            elif self._request(link["request"]) is None:
                path.unlink(missing_ok=True)

    async def _decline(self, call_id: str, message: str) -> None:
        if request := self.request(call_id):
            await self._answer_and_resume(call_id, request, Answer(Choice.NO, message, channel=self._via))

    async def _answer_and_resume(self, call_id: str, request: Request, answer: Answer) -> Result:
        self._link_path(call_id).unlink(missing_ok=True)
        if isinstance(self._box, AsyncRemoteSandbox):
            return await self._box.answer_and_resume(request.id, answer, via=self._via)
        give_answer(Pending(self._box.workspace), request.id, answer)
        return await self._box.resume(request.id, via=self._via)

    def _link_path(self, call_id: str) -> Path:
        return self._folder / f"{hashlib.sha256(ascii(call_id).encode()).hexdigest()[:32]}.json"


def give_answer(pending: Pending, id: str, answer: Answer) -> None:
    """The caller's own answer to its pending call. A no stands even if someone else has said yes."""
    with suppress(PendingError):  # It has expired, or `sandbox approve` or `reject` came first.
        pending.answer(id, answer)
    entry = pending.entry(id)
    if entry and entry.answer and entry.answer.approved and not answer.approved:
        # The model has been told no, so an earlier yes from elsewhere must not be carried out.
        pending.withdraw(id)
        pending.add(entry.request)
        pending.answer(id, answer)


def _read_link(path: Path) -> dict[str, Any] | None:
    try:
        link: dict[str, Any] = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):  # A crash can leave it empty. Its call then counts as never shown.
        return None
    if link["version"] > VERSION:
        raise PendingError(f"{path} is from a newer release of sandbox. Upgrade to go on with that run.")
    return link
