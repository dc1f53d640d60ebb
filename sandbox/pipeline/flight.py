"""One call, from its first record to its last."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sandbox import approval
from sandbox.errors import ToolError
from sandbox.model import Action, Call, Lane, Result, Status, Verdict
from sandbox.pipeline import wording
from sandbox.pipeline.caller import Caller
from sandbox.pipeline.endings import INTERRUPTED, failed, recorded
from sandbox.pipeline.judged import Judged
from sandbox.pipeline.parts import Parts
from sandbox.pipeline.steps import Apply, Edit, Outdated, Run, Step, direct, first_step
from sandbox.tools.base import EditingTool
from sandbox.tools.registry import decode

if TYPE_CHECKING:
    from sandbox.policy import Policy


MAX_RERUNS = 20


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
        self._reruns = 0
        self.can_ask = False
        """Whether the caller's approver may be asked again, about a preview that had to be run again."""
        self.judged: Judged | None = None
        self.step: Step | None = None
        cwd = cwd or caller.cwd or parts.working_directory()
        self._notes: tuple[str, ...] = ()
        args: Mapping[str, Any]
        try:
            args = decode(arguments)
        except ToolError as error:
            args, self._result = {"raw": str(arguments)}, failed(error)
        self.call = Call(call_id or new_id(), str(tool), args, cwd, caller.run, caller.agent, caller.via)
        try:
            self._policy = parts.policy()
            if self._result is None:
                self.judged = Judged.of(parts, caller, self.call, self._policy)
        except Exception as error:
            self._result = failed(error)

    @property
    def verdict(self) -> Verdict | None:
        return self.judged.verdict if self.judged else None

    @property
    def result(self) -> Result:
        """What is settled so far. A call with no verdict has its result from the start."""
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
            self._parts.secrets.refresh()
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
        try:
            requests = [flight.step.request() for flight in flights if flight.step]
            answers = parts.approvals.ask(requests, caller.approver, caller.cancel, caller.loop)
        except Exception as error:
            for flight in flights:
                flight._result = failed(error)
            return
        waited = time.monotonic() - asked
        for flight, request, answer in zip(flights, requests, answers, strict=True):
            flight._attempt(flight._answered, request, answer, waited)

    def land(self) -> Result:
        """Take the last step if it may be taken, and record the result."""
        if self._result is None:
            self._attempt(self._conclude)
        result, step, notes = self.result, self.step, self._notes + self._parts.take_news()
        if isinstance(step, Apply) and not result.applied and result.status is not Status.PENDING:
            step.drop()
        duration = time.monotonic() - self._started
        result = wording.noted(result, notes, id=self.call.id, verdict=self.verdict, duration=duration)
        if not self._recorded:
            return result
        self._recorded = False
        return recorded(self._parts, result, step.touched if step else (), step.verdict if step else None)

    def abandon(self) -> None:
        """Close the record of a call that its caller has left, as on Ctrl-C."""
        if self._recorded:
            self._result = self._result or INTERRUPTED
            self.land()

    def _start(self) -> None:
        self._parts.secrets.refresh()
        self._parts.audit.begin(self.call, self.verdict, self._policy, False)
        self._recorded = True
        if self.judged:
            self._prepare(self.judged)

    def _prepare(self, judged: Judged) -> None:
        self.step = self._answer = None
        try:
            step = first_step(judged)
        except Outdated as outdated:
            step = self._rerun(judged, outdated)
        if isinstance(step, Result):
            self._result = step
        else:
            self.step = step

    def _rerun(self, judged: Judged, outdated: Outdated) -> Step | Result:
        while self._reruns < MAX_RERUNS:
            self._reruns += 1
            self._notes = tuple(dict.fromkeys((*self._notes, wording.RAN_AGAIN)))
            try:
                return first_step(judged)
            except Outdated as again:
                outdated = again
        return outdated.result

    def _take(self, step: Step) -> None:
        try:
            self._result = step.take()
        except Outdated as outdated:
            # Calls that are run again go one after another, or each would outdate the next once more.
            with self._parts.turns_at(self._parts.workspace).queue(self._caller.cancel):
                again = self._rerun(step.judged, outdated)
                if isinstance(again, Result):
                    self._result = again
                    return
                self.step, self._answer = again, None
                if self.question and not self.can_ask:
                    self._result = outdated.result
                    return
                if self.question:
                    Flight.ask([self])
                if self._result is None:
                    self._conclude()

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
        elif answer and (verdict := self._denial_since(step)):
            self._result = step.refuse(wording.denied(verdict))
        elif answer and answer.choice is approval.Choice.DIRECT and isinstance(step, Apply):
            step.drop()
            self._notes += ("The user dropped the preview, and had the command run again on the real workspace.",)
            self.step = direct(step.judged, step.tmp_digest)
            self._conclude()
        else:
            self._take(step)

    def _denial_since(self, step: Step) -> Verdict | None:
        """A prompt can stay open for long. A rule that forbids the call by now has the last word."""
        policy, judged = self._policy_now(), step.judged
        if policy is self._policy:
            return None
        verdicts = policy.judge(judged.intent, judged.scene), policy.judge_changes(step.changes, judged.scene)
        return next((verdict for verdict in verdicts if verdict.action is Action.DENY), None)

    def _policy_now(self) -> Policy:
        return self._parts.policy()

    def _attempt(self, action: Callable[..., None], *args: object) -> None:
        try:
            action(*args)
        except Exception as error:
            self._result = failed(error)
