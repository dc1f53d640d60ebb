"""One call, from its first record to its last."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sandbox import approval
from sandbox.errors import AuditError, SandboxError, ToolError
from sandbox.model import Action, Call, Lane, Result, Status, Verdict
from sandbox.pipeline import wording
from sandbox.pipeline.caller import Caller
from sandbox.pipeline.judged import Judged, outcome_of
from sandbox.pipeline.parts import Parts
from sandbox.pipeline.steps import Apply, Edit, Run, Step, direct, first_step
from sandbox.tools.base import EditingTool
from sandbox.tools.registry import decode
from sandbox.waiting import Cancelled


def new_id() -> str:
    return os.urandom(6).hex()


class Flight:
    """Making one judges the call and does nothing else. Then come `start`, `ask` if there is a `question`, and `land`.

    None of them raises for what a call did: whatever goes wrong becomes the result.
    """

    def __init__(
        self, parts: Parts, caller: Caller, tool: object, arguments: object, call_id: str = "", cwd: str = ""
    ) -> None:
        self._parts, self._caller = parts, caller
        self._started = time.monotonic()
        self._recorded = False
        self._policy = parts.last_policy
        self._result: Result | None = None
        self._answer: approval.Answer | None = None
        self.judged: Judged | None = None
        self.step: Step | None = None
        cwd = cwd or caller.cwd or parts.working_directory()
        self._notes: tuple[str, ...] = ()
        args: Mapping[str, Any]
        try:
            args = decode(arguments)
        except ToolError as error:
            args, self._result = {"raw": str(arguments)}, _failed(error)
        self.call = Call(call_id or new_id(), str(tool), args, cwd, caller.run, caller.agent, caller.via)
        try:
            self._policy = parts.policy()
            if self._result is None:
                self.judged = Judged.of(parts, caller, self.call, self._policy)
        except Exception as error:
            self._result = _failed(error)

    @property
    def verdict(self) -> Verdict | None:
        return self.judged.verdict if self.judged else None

    @property
    def problem(self) -> Result:
        """Why there is no verdict."""
        assert self._result is not None
        return self._result

    @property
    def question(self) -> bool:
        """Whether the call now waits for a person's answer."""
        if self.step is None or self._result or self._answer or self._caller.cancel.cancelled:
            return False
        return self.step.verdict.action in (Action.ASK, Action.PREVIEW) and self.step.judged.policy.prompts

    def start(self) -> None:
        """Put the call on record, then do all that needs no approval."""
        if not self._recorded:
            self._attempt(self._start)

    def resume(self, request: approval.Request, answer: approval.Answer, waited: float) -> None:
        """Go on from a deferred request, if the call would still do exactly what was shown."""

        def rebuild() -> None:
            self._recorded = True
            self._parts.audit.approval(self.call.id, answer, waited, request.verdict)
            self._answer = answer
            judged = self.judged
            if judged is None:
                return
            if request.previewed:
                self.step = Apply.again(judged, request)
            elif not answer.approved:
                self._result = Result(Status.DENIED, wording.declined(request.verdict, answer))
                return
            elif isinstance(judged.tool, EditingTool) and judged.verdict.action is not Action.DENY:
                self.step = Edit(judged)
            else:
                self.step = direct(judged) if judged.verdict.lane is Lane.PREVIEW else Run(judged)
            if judged.verdict.action is Action.DENY:
                self._result = self.step.refuse(wording.denied(judged.verdict))
            elif self.step.binding() != request.binding:
                self._result = self.step.refuse(wording.NOT_WHAT_WAS_APPROVED)

        self._attempt(rebuild)

    @staticmethod
    def ask(flights: Sequence[Flight]) -> None:
        """Put the questions of one caller's flights together. No turn is held meanwhile."""
        parts, caller = flights[0]._parts, flights[0]._caller
        asked = time.monotonic()
        requests = [flight.step.request() for flight in flights if flight.step]
        answers = parts.approvals.ask(requests, caller.approver, caller.cancel, caller.loop)
        waited = time.monotonic() - asked
        for flight, request, answer in zip(flights, requests, answers, strict=True):
            flight._attempt(flight._answered, request, answer, waited)

    def land(self) -> Result:
        """Take the last step if it may be taken, and record the result."""
        if self._result is None:
            self._attempt(self._conclude)
        self._notes += self._parts.take_news()
        result = self.problem
        if isinstance(self.step, Apply) and not result.applied and result.status is not Status.PENDING:
            self.step.drop()
        result = replace(
            result,
            output=wording.with_notes(result.output, self._notes),
            notes=result.notes + self._notes,
            id=self.call.id,
            verdict=self.verdict,
            duration=time.monotonic() - self._started,
        )
        if self._recorded:
            self._recorded = False
            try:
                step = self.step
                self._parts.audit.finish(result, step.touched if step else (), step.verdict if step else None)
            except AuditError as error:
                note = f"The outcome of this call could not be recorded. {error}"
                result = replace(result, output=wording.with_notes(result.output, [note]), notes=(*result.notes, note))
        return result

    def abandon(self) -> None:
        """Close the record of a call that its caller has left, as on Ctrl-C."""
        if self._recorded:
            self._result = self._result or Result(Status.ERROR, "The call was interrupted.")
            self.land()

    def _start(self) -> None:
        self._parts.audit.begin(self.call, self.verdict, self._policy, False)
        self._recorded = True
        self._notes = self._parts.take_news()
        if self.judged:
            step = first_step(self.judged)
            if isinstance(step, Result):
                self._result = step
            else:
                self.step = step

    def _answered(self, request: approval.Request, answer: approval.Answer, waited: float) -> None:
        self._answer = answer
        if answer.choice is approval.Choice.LATER:
            facts = {"asked": time.time(), "moves_cwd": self._caller.cwd is None}
            self._parts.approvals.defer(replace(request, context={**request.context, **facts}))
        else:
            self._parts.audit.approval(self.call.id, answer, waited, request.verdict)

    def _conclude(self) -> None:
        step, answer = self.step, self._answer
        assert step is not None
        if step.verdict.action is Action.DENY:
            self._result = step.refuse(wording.denied(step.verdict))
        elif answer is None and step.verdict.action is not Action.ALLOW:
            cancelled = self._caller.cancel.cancelled
            self._result = step.refuse("The call was cancelled." if cancelled else wording.NEVER_ASKS)
        elif answer and answer.choice is approval.Choice.LATER:
            self._result = step.postpone(wording.waiting(self.call.id, step.verdict))
        elif answer and not answer.approved:
            self._result = step.refuse(wording.declined(step.verdict, answer))
        elif answer and answer.choice is approval.Choice.DIRECT and isinstance(step, Apply):
            step.drop()
            self._notes += ("The user dropped the preview, and had the command run again on the real workspace.",)
            self.step = direct(step.judged)
            self._conclude()
        else:
            self._result = step.take()

    def _attempt(self, action: Callable[..., None], *args: object) -> None:
        try:
            action(*args)
        except Exception as error:
            self._result = _failed(error)


def _failed(error: Exception) -> Result:
    if isinstance(error, ToolError):
        outcome = outcome_of(error)
        return Result(outcome.status, outcome.output, data=outcome.data)
    if isinstance(error, Cancelled):
        return Result(Status.ERROR, str(error))
    if isinstance(error, SandboxError):
        return Result(Status.ERROR, str(error), fault=True)
    import logging

    logging.getLogger("sandbox").debug("A call failed unexpectedly.", exc_info=error)
    return Result(Status.ERROR, f"The sandbox failed: {type(error).__name__}: {error}", fault=True)
