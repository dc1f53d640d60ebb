"""The life of a call. Single calls, batches, resumed calls, undo and an agent's own tools all go through it.

    call -> validate -> classify -> decide -> (preview) -> (approve) -> run or apply -> result
            `------------------ prepare ----------------'     ask       `----- finish -----'
                                       \\________________ audit ________________/

`prepare` does all that needs no answer, and changes nothing in the workspace. It leaves either a result, or the call's
last `Step` (see steps/) and perhaps a `request` for a person. `finish` takes that step if it may be taken, and closes
the record. No lock on the workspace is held in between, so a question holds up no other call.

Neither raises for what a call did. Whatever goes wrong becomes the result, and nothing after it is attempted.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from sandbox.approval import Answer, Choice, Pending, Request
from sandbox.cancel import Cancelled
from sandbox.errors import AuditError, SandboxError, ToolError, explained
from sandbox.external import ExternalCall, ExternalInstructions, ExternalReport
from sandbox.model import Action, Call, Lane, Note, Result, Status, Verdict
from sandbox.pipeline import messages
from sandbox.pipeline.call_state import with_state
from sandbox.pipeline.decide import Decision, decide, decide_again, judge_preview
from sandbox.pipeline.services import Caller, Services
from sandbox.pipeline.special_tools import ExternalTool
from sandbox.pipeline.steps import Apply, External, Outdated, Step, prepare_step, resumed_step
from sandbox.pipeline.undoable import CannotKeep
from sandbox.tools.base import BaseTool
from sandbox.tools.registry import decode_arguments

MAX_RERUNS = 20
"""How often a preview is run again because other calls of ours kept changing the same files first."""

AnyTool = str | BaseTool[Any] | ExternalCall
"""A name from the registry, the undo tool, or a call of an agent's own tool."""


class CallExecution:
    """One call, from its first record to its last. One thread at a time may use it."""

    def __init__(
        self, services: Services, caller: Caller, tool: AnyTool, arguments: object, resumes: Request | None = None
    ) -> None:
        self._services, self._caller, self._tool = services, caller, tool
        self.cancel = caller.cancel
        self._started = self._asked = time.monotonic()
        self.decision: Decision | None = None
        """None before `decide`, and for a call that is not valid."""
        self.step: Step | None = None
        self.answer: Answer | None = None
        self.result: Result | None = None
        """Set once the outcome is settled. `finish` adds the notes and the id to it."""
        self._notes: tuple[Note, ...] = ()
        self._record_open = False
        self._final: Result | None = None
        self._can_ask = False
        self._reruns = 0
        args: Mapping[str, Any]
        try:
            args = decode_arguments(arguments)
        except ToolError as error:
            args, self.result = {"raw": str(arguments)}, self._failure(error)
        call_id = resumes.id if resumes else os.urandom(6).hex()
        cwd = resumes.cwd if resumes else caller.cwd or services.working_directory()
        name = tool if isinstance(tool, str) else tool.name
        if isinstance(tool, str) and not resumes:
            args = with_state(services, caller, name, args)
        run_as = str(resumes.context.get("run_as", "") if resumes else caller.run_as or "")
        self.call = Call(call_id, name, args, cwd, caller.run, caller.agent, caller.via, caller.user, run_as)

    # The path of the diagram

    def decide(self) -> Verdict | None:
        """Validate, classify and judge the call, once. Nothing is recorded. If this gives None, `result` says why."""
        if self.decision is None and self.result is None:
            self._attempt(self._decide)
        return self.decision.verdict if self.decision else None

    def prepare(self) -> None:
        """Put the call on record, then do all that needs no approval: run a preview, or draft an edit."""
        if not self._record_open and not self._final:
            self.decide()
            self._attempt(self._prepare)

    @property
    def needs_answer(self) -> bool:
        if self.step is None or self.result or self.answer or self.cancel.cancelled:
            return False
        return self.step.verdict.action in (Action.ASK, Action.PREVIEW) and self.step.decision.policy.prompts

    @property
    def request(self) -> Request | None:
        """What a person has yet to be asked."""
        return self.step.request() if self.step and self.needs_answer else None

    def ask(self, *others: CallExecution) -> None:
        """Put the question to the caller's approver, together with those of other calls of the same caller."""
        asking, caller, asked = (self, *others), self._caller, time.monotonic()
        try:
            requests = [each.step.request() for each in asking if each.step]
            answers = self._services.approvals.ask(requests, caller.approver, caller.cancel, caller.loop)
        except Exception as error:
            for each in asking:
                each.result = self._failure(error)
            return
        waited = time.monotonic() - asked
        for each, request, answer in zip(asking, requests, answers, strict=True):
            each._attempt(each._record_answer, request, answer, waited)

    def finish(self, answer: Answer | None = None, report: ExternalReport | None = None) -> Result:
        """Take the last step if it may be taken, and record the result. `answer` counts if the question is open.

        For an agent's own tool, `report` is the result.
        """
        if self._final:
            return self._final
        if report and isinstance(self.step, External):
            self.step.report = report
        if answer and self.needs_answer:
            self._attempt(self._take_answer, answer)
        if self.result is None:
            self._attempt(self._conclude)
        self._final = self._close()
        return self._final

    # Other ways through it

    def execute(self, other_questions: Callable[[], Sequence[CallExecution]] = tuple) -> Result:
        """Go the whole way, asking the caller's approver. `other_questions` gives calls to ask about with this one."""
        self._can_ask = True
        try:
            with self._file_lock():
                self.prepare()
                if self.needs_answer:
                    self.ask(*other_questions())
                return self.finish()
        finally:
            self.abandon()

    def hand_over(self) -> Result | None:
        """For a prepared call that an agent will go on with later. If it cannot go on, finish it and return why."""
        if self.result is None:
            self._attempt(self._hand_over)
        previewed = self.result and self.result.ending and self.step is None and not self.result.fault
        return None if self.result is None or previewed else self.finish()

    @property
    def instructions(self) -> ExternalInstructions:
        """What to tell the agent whose own tool has been handed over."""
        assert isinstance(self.step, External)
        return self.step.instructions

    def abandon(self, status: Status = Status.ERROR, why: str = "") -> None:
        """Close the record of a call that will not be finished. A finished call is left as it is.

        Give `why` only if the last step was never begun. Without it the call was interrupted, as by Ctrl-C.
        """
        if self._record_open:
            if self.result is None and self.step and why:
                self.result = self.step.stopped(status, why)
            self.result = self.result or Result(status, why or "The call was interrupted.")
            self.finish()

    def resume(self, request: Request, answer: Answer, waited: float) -> Result:
        """Finish a deferred call, if it would still do exactly what the request showed."""
        try:
            self.decide()
            self._attempt(self._prepare_again, request, answer, waited)
            return self.finish()
        finally:
            self.abandon()

    # The parts of `prepare`

    def _decide(self) -> None:
        services, call, tool = self._services, self.call, self._tool
        policy = services.policy()
        if isinstance(tool, str):
            tool = services.registry[tool]
        elif isinstance(tool, ExternalCall):
            tool = ExternalTool(tool.name, services.workspace.external_access(tool, call.args, call.cwd))
        self.decision = decide(services.workspace, policy, call, tool)

    def _prepare(self) -> None:
        services, decision = self._services, self.decision
        services.workspace.secrets.refresh()
        policy = decision.policy if decision else services.workspace.policy
        services.audit.begin(self.call, decision.verdict if decision else None, policy)
        self._record_open = True
        if decision:
            if self._caller.on_output and decision.verdict.action is not Action.DENY:
                services.workspace.lanes.prepare_image(self._caller.on_output)
            self._find_step(decision)

    def _find_step(self, decision: Decision) -> None:
        self.step = self.answer = None
        while True:
            try:
                found = prepare_step(self._services, self._caller, decision)
                break
            except Outdated as outdated:
                if not self._may_rerun():
                    found = outdated.result
                    break
        self._asked = time.monotonic()
        if isinstance(found, Result):
            self.result = found
        else:
            self.step = found

    def _prepare_again(self, request: Request, answer: Answer, waited: float) -> None:
        self._record_open = True
        self._services.workspace.secrets.refresh()
        self._record_answer(request, answer, waited)
        decision = self.decision
        if decision is None:
            return
        if not answer.approved and not request.previewed:
            self.result = Result(Status.DENIED, messages.declined(request.verdict, answer))
            return
        step = self.step = resumed_step(self._services, self._caller, decision, request)
        if decision.verdict.action is Action.DENY:
            self.result = step.deny(decision.verdict)
        elif step.binding() != request.binding:
            self.result = step.refuse(messages.NOT_WHAT_WAS_APPROVED)

    def _file_lock(self) -> AbstractContextManager[None]:
        self.decide()
        if self.decision and self.decision.intent.edits and not self._services.workspace.lock.held:
            return self._services.file_lock(self.decision.intent.edits[0]).write_unless_cancelled(self.cancel)
        return nullcontext()

    # The parts of `finish`

    def _take_answer(self, answer: Answer) -> None:
        """An answer that did not come through `ask`."""
        assert self.step
        request = self.step.request()
        answer = self._services.approvals.apply_answer(request, answer)
        self._record_answer(request, answer, time.monotonic() - self._asked)

    def _record_answer(self, request: Request, answer: Answer, waited: float) -> None:
        self.answer = answer
        if answer.choice is Choice.LATER:
            facts: dict[str, Any] = {"asked": time.time(), "moves_cwd": self._caller.cwd is None}
            facts |= {"run_as": self.call.run_as} if self.call.run_as else {}
            self._services.approvals.defer(replace(request, context={**request.context, **facts}))
        else:
            self._services.audit.approval(self.call.id, answer, waited, request.verdict)

    def _hand_over(self) -> None:
        assert self.step
        if not self.needs_answer:
            self.result = self._refusal(self.step)
        if self.result is None:
            self.step.hand_over()

    def _conclude(self) -> None:
        step = self.step
        assert step
        if not step.already_taken and (refusal := self._refusal(step)):
            self.result = refusal
        elif self.answer and self.answer.choice is Choice.DIRECT and isinstance(step, Apply):
            self._notes += (messages.RAN_DIRECTLY,)
            self.step = step.run_directly()
            self._conclude()
        else:
            try:
                self.result = self._take(step)
            except Outdated as outdated:
                self._rerun(step.decision, outdated.result)
            except CannotKeep as stopped:
                self._rerun(step.decision, stopped.result, stopped.note)

    def _take(self, step: Step) -> Result:
        if self.answer is None or self.answer.paths is None:
            return step.take()
        if isinstance(step, Apply):
            return step.take_part(self.answer.paths)
        return step.refuse("Only some of the changes were approved, and they cannot be applied apart.")

    def _refusal(self, step: Step) -> Result | None:
        """The result of a call whose step may not be taken, or None if it may.

        `finish` asks just before the step. For an agent's own tool, which is `already_taken` by then, `hand_over` did.
        """
        answer = self.answer
        if step.verdict.action is Action.DENY:
            return step.deny(step.verdict)
        if answer is None and step.verdict.action is not Action.ALLOW:
            if self.cancel.cancelled:
                return step.refuse(messages.CANCELLED)
            return step.refuse(messages.NOT_ANSWERED if step.decision.policy.prompts else messages.NEVER_ASKS)
        if answer and answer.choice is Choice.LATER:
            return step.stopped(Status.PENDING, messages.waiting(self.call.id, step.verdict, bool(self.call.user)))
        if answer and not answer.approved:
            return step.refuse(messages.declined(step.verdict, answer))
        # A call can wait for long. A rule that forbids it by now has the last word.
        if (policy := self._services.policy()) is not step.decision.policy:
            now = decide_again(self._services.workspace, step.decision, step.decision.intent, policy)
            for verdict in (now.verdict, judge_preview(now, step.changes)):
                if verdict.action is Action.DENY:
                    return step.deny(verdict)
        return None

    def _rerun(self, decision: Decision, conflict: Result, why: Note = messages.RAN_AGAIN) -> None:
        """Find the step again, as on top of the call that got there first. The new changes need a new answer."""
        with self._services.reruns.write_unless_cancelled(self.cancel):
            if not self._may_rerun(why):
                self.result = conflict
                return
            self._find_step(decision)
            if self.needs_answer and self._can_ask:
                self.ask()
            elif self.needs_answer:
                self.result = conflict
            if self.result is None:
                self._conclude()

    def _may_rerun(self, why: Note = messages.RAN_AGAIN) -> bool:
        self._reruns += 1
        if self._reruns == 1:
            self._notes += (why,)
        return self._reruns <= MAX_RERUNS

    def _close(self) -> Result:
        """Add the notes, mask the secrets, and close the record."""
        result, step, workspace = self.result, self.step, self._services.workspace
        assert result
        if step:
            step.clean_up(result)
        if self.cancel.fault and result.status not in (Status.OK, Status.PENDING) and result.exit_code is None:
            result = messages.noted(replace(result, status=Status.ERROR, fault=True), (Note(self.cancel.fault),))
        notes = self._notes if step and step.already_taken else self._notes + workspace.take_notes()
        verdict, duration = self.decision.verdict if self.decision else None, time.monotonic() - self._started
        result = messages.noted(
            result, notes, self._caller.phrases, id=self.call.id, verdict=verdict, duration=duration
        )
        if not self._record_open:
            return result
        self._record_open = False
        if result.lane is not Lane.READ:
            workspace.secrets.refresh()
        result = workspace.secrets.masked(result)
        if workspace.secrets.masks_in(result.output):
            result = messages.noted(result, (messages.MASKED,))
        try:
            self._services.audit.finish(result, step.touched if step else (), step.verdict if step else None)
        except AuditError as error:  # It is too late to refuse.
            return messages.noted(result, (messages.not_recorded(error),))
        return result

    def _attempt(self, action: Callable[..., None], *args: object) -> None:
        try:
            action(*args)
        except Exception as error:
            self.result = self._failure(error)

    def _failure(self, error: Exception) -> Result:
        if isinstance(error, ToolError):
            outcome = messages.outcome_of(error, self._caller.phrases)
            return Result(outcome.status, outcome.output, data=outcome.data)
        if isinstance(error, Cancelled):
            return Result(Status.ERROR, str(error))
        if not isinstance(error, SandboxError):
            logging.getLogger("sandbox").debug("A call failed unexpectedly.", exc_info=error)
        return Result(Status.ERROR, explained(error), fault=True)


def resume(services: Services, caller: Caller, call_id: str, wait: float) -> Result:
    """Finish a pending call, waiting up to `wait` seconds for its answer. With none, it stays pending."""
    pending = Pending(services.workspace.path)
    pending.wait(call_id, wait, caller.cancel)
    entry = pending.entry(call_id)
    if entry and (entry.answer is None or entry.awaited):
        request = entry.request
        text = messages.waiting(call_id, request.verdict, bool(caller.user))
        return Result(Status.PENDING, text, request.exit_code, request.changes, id=call_id, verdict=request.verdict)
    taken = pending.take(call_id)
    if taken is None:
        text = f"No call {call_id[:40]!r} is pending. An approval is used once: make the call again."
        return Result(Status.ERROR, text, id=call_id)
    request, answer = taken
    # It moves the working directory only if it would have at first, and no later call has done so.
    moves = request.context.get("moves_cwd") and caller.cwd is None and request.cwd == services.cwd
    caller = replace(caller, cwd=None if moves else request.cwd)
    execution = CallExecution(services, caller, request.tool, request.args, resumes=request)
    answer = services.approvals.apply_answer(request, answer)
    return execution.resume(request, answer, time.time() - request.context["asked"])
