"""Who can be asked. Any function of a request will do. An `Approver` also sees whole batches and cancellation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from sandbox.approval.pending import Pending
from sandbox.approval.request import Answer, Choice, Request
from sandbox.cancel import Cancel, await_value
from sandbox.places import user_name

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

Reply = bool | Choice | Answer
AnyApprover = Callable[[Request], Reply | Awaitable[Reply]]


class Approver(ABC):
    channel: str
    prompt = True
    """False if it answers at once by itself, and so needs neither a deadline nor rules to show."""

    @abstractmethod
    def ask(self, requests: Sequence[Request], cancel: Cancel) -> list[Answer]:
        """One answer a request, in order. Once `cancel` is set, the answers are ignored."""

    def __call__(self, request: Request) -> Answer:
        return self.ask([request], Cancel())[0]


class Callback(Approver):
    """A user's function, sync or async. Coroutines run on `loop`, or on a loop of their own."""

    channel = "callback"

    def __init__(self, function: AnyApprover, loop: AbstractEventLoop | None = None) -> None:
        self._function = function
        self._loop = loop

    def ask(self, requests: Sequence[Request], cancel: Cancel) -> list[Answer]:
        return [self._ask(request, cancel) for request in requests if not cancel.cancelled]

    def _ask(self, request: Request, cancel: Cancel) -> Answer:
        try:
            reply = await_value(self._function(request), self._loop, cancel)
        except Exception as error:
            return approver_failed(error)
        if isinstance(reply, bool):
            reply = Choice.ONCE if reply else Choice.NO
        if isinstance(reply, str) and reply in list(Choice):
            reply = Answer(Choice(reply))
        if not isinstance(reply, Answer):
            return Answer(Choice.NO, f"The approver returned {reply!r:.80}, not True, False or an Answer.")
        return replace(reply, by=reply.by or getattr(self._function, "__name__", type(self._function).__name__))


class Queued(Approver):
    """Waits until someone answers with `sandbox approve`, `sandbox reject` or `sandbox watch`."""

    channel = "queue"

    def ask(self, requests: Sequence[Request], cancel: Cancel) -> list[Answer]:
        return Pending(requests[0].workspace).ask(requests, cancel)


class _Fixed(Approver):
    prompt = False

    def __init__(self, choice: Choice, channel: str) -> None:
        self._choice = choice
        self.channel = channel

    def ask(self, requests: Sequence[Request], cancel: Cancel) -> list[Answer]:
        return [Answer(self._choice, by=user_name(), channel=self.channel)] * len(requests)


yes: Approver = _Fixed(Choice.ONCE, "flag")
"""Answers every request with "once"."""
defer: Approver = _Fixed(Choice.LATER, "queue")
"""Leaves every call pending, to be answered and resumed later."""


def approver_failed(error: BaseException) -> Answer:
    return Answer(Choice.NO, f"The approver failed ({type(error).__name__}: {error}), which counts as no.")
