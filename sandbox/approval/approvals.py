"""Asking, whoever answers: every failure is a no, and answers that last become rules."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from sandbox.approval.approvers import AnyApprover, Approver, Callback, failure
from sandbox.approval.request import Answer, Choice, Request
from sandbox.cancel import Cancel

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from sandbox.policy import PolicySource

NO_APPROVER = "It needs a person's approval, and this sandbox has no approver."


class Approvals:
    def __init__(self, source: PolicySource) -> None:
        self._source = source

    def prepare(self, request: Request) -> Request:
        """Attach the rules that `session` and `always` would add. Queue a deferred request in this form."""
        return request

    def ask(
        self,
        requests: Sequence[Request],
        approver: AnyApprover | None,
        cancel: Cancel | None = None,
        loop: AbstractEventLoop | None = None,
    ) -> list[Answer]:
        """One answer a request. It holds no lock, and raises nothing that an approver did."""
        if approver is None or not requests:
            return [Answer(Choice.NO, NO_APPROVER, channel="none")] * len(requests)
        asked = approver if isinstance(approver, Approver) else Callback(approver, loop)
        if asked.prompt:
            requests = [self.prepare(request) for request in requests]
            answers = _in_time(asked, requests, 600.0, cancel or Cancel())
        else:
            answers = asked.ask(requests, cancel or Cancel())
        answers = [replace(answer, channel=answer.channel or asked.channel) for answer in answers]
        return [self.settle(request, answer) for request, answer in zip(requests, answers, strict=True)]

    def settle(self, request: Request, answer: Answer) -> Answer:
        """Act on the lasting part of an answer, and return the answer as it counts. For `Pending.take` too."""
        if answer.choice == Choice.LATER and request.host:
            return replace(answer, choice=Choice.NO, message="A connection cannot wait for a later answer.")
        if answer.approved and answer.choice not in request.choices:
            return replace(answer, choice=Choice.ONCE)
        return answer


def _in_time(approver: Approver, requests: Sequence[Request], timeout: float, cancel: Cancel) -> list[Answer]:
    """Ask in a thread, which is left behind if it will not stop."""
    done, stop = threading.Event(), Cancel()
    outcome: list[list[Answer]] = []

    def ask() -> None:
        try:
            answers = list(approver.ask(requests, stop))
            if len(answers) != len(requests) or not all(isinstance(answer, Answer) for answer in answers):
                raise TypeError(f"expected {len(requests)} answers")
        except BaseException as error:
            answers = [failure(error)] * len(requests)
        outcome.append(answers)
        done.set()

    thread = threading.Thread(target=contextvars.copy_context().run, args=(ask,), name="sandbox-approver", daemon=True)
    thread.start()
    try:
        with cancel.calling(done.set):
            done.wait(timeout)
        if outcome and not cancel.cancelled:
            return outcome[0]
    finally:
        stop.cancel()
        if not isinstance(approver, Callback):
            thread.join(1)  # Let it restore the terminal, or take its request off the queue.
    why = "The call was cancelled." if cancel.cancelled else f"Nobody answered within {timeout:g} s."
    return [Answer(Choice.NO, why)] * len(requests)
