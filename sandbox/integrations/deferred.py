"""Lets a framework's own approval flow answer our questions: a call waits as `pending`, under the framework's id."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandbox.api import AsyncSandbox
from sandbox.approval import Answer, Choice, Pending, PendingError, Request, defer
from sandbox.errors import SetupError
from sandbox.model import Result, Status
from sandbox.places import workspace_state_dir

VERSION = 1


class DeferredCalls:
    """What waits is on disk, so a run that was saved can be answered and go on in another process."""

    def __init__(self, box: AsyncSandbox, via: str) -> None:
        if not isinstance(box, AsyncSandbox):
            raise SetupError(f"The tools for {via} take an AsyncSandbox, not {type(box).__name__}.")
        self._box, self._via = box, via
        self._pending = Pending(box.workspace)
        self._folder = workspace_state_dir(box.workspace) / "deferred" / via

    async def start(self, call_id: str, tool: str, args: Mapping[str, Any]) -> Result | Request:
        """Do all that needs no approval. What is left is the request, with its diff, to put to a person."""
        await self._decline(call_id, "The call was replaced by another.")
        result = await self._box.call(tool, args, approver=defer, via=self._via)
        request = self._pending.get(result.id) if result.status is Status.PENDING else None
        if request is None:
            return result
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        link = self._link(call_id)
        draft = link.with_suffix(f".{request.id}")
        draft.write_text(json.dumps({"version": VERSION, "call": call_id, "request": request.id}))
        draft.replace(link)
        return request

    def request(self, call_id: str) -> Request | None:
        link = _read(self._link(call_id))
        return self._pending.get(link["request"]) if link else None

    async def approve(self, call_id: str, tool: str, args: Mapping[str, Any]) -> Result | None:
        """Carry out exactly what was shown. None if nothing was shown for this very call."""
        request = self.request(call_id)
        if request is None or (request.tool, request.args) != (tool, args):
            return None
        return await self._finish(call_id, request, Answer(Choice.ONCE, channel=self._via))

    async def settle(self, refusal: Callable[[str], str | None]) -> None:
        """A framework never tells a tool of a no. `refusal` gives its message for an id, or None if there is no no."""
        for path in self._folder.glob("*.json"):
            link = _read(path)
            if link is None:
                continue
            if (message := refusal(link["call"])) is not None:
                await self._decline(link["call"], message)
            elif self._pending.entry(link["request"]) is None:
                path.unlink(missing_ok=True)

    async def _decline(self, call_id: str, message: str) -> None:
        if request := self.request(call_id):
            await self._finish(call_id, request, Answer(Choice.NO, message, channel=self._via))

    async def _finish(self, call_id: str, request: Request, answer: Answer) -> Result:
        with suppress(PendingError):  # It has expired, or `sandbox approve` or `reject` came first.
            self._pending.answer(request.id, answer)
        entry = self._pending.entry(request.id)
        if entry and entry.answer and entry.answer.approved and not answer.approved:
            # The model has been told no, so an earlier yes from elsewhere must not be carried out.
            self._pending.withdraw(request.id)
            self._pending.add(request)
            self._pending.answer(request.id, answer)
        self._link(call_id).unlink(missing_ok=True)
        return await self._box.resume(request.id, via=self._via)

    def _link(self, call_id: str) -> Path:
        return self._folder / f"{hashlib.sha256(ascii(call_id).encode()).hexdigest()[:32]}.json"


def _read(path: Path) -> dict[str, Any] | None:
    try:
        link: dict[str, Any] = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):  # A crash can leave it empty. Its call then counts as never shown.
        return None
    if link["version"] > VERSION:
        raise PendingError(f"{path} is from a newer release of sandbox. Upgrade to go on with that run.")
    return link
