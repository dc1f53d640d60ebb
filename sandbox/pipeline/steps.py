"""The last step of a call, in its three forms: run it, write a drafted edit, or apply a preview's changes.

Making a step changes nothing in the workspace. Only `take` does, and only after the record is on disk.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from sandbox import approval
from sandbox.errors import ChangeError, ToolError
from sandbox.model import Action, Change, Effect, Lane, Result, Status, Verdict
from sandbox.pipeline import wiring, wording
from sandbox.pipeline.judged import Judged
from sandbox.tools.base import EditingTool, Outcome

if TYPE_CHECKING:
    from sandbox.changes import Held


class Step(ABC):
    judged: Judged
    verdict: Verdict
    """Whether the step is allowed, asked or denied."""
    changes: tuple[Change, ...] = ()
    touched: tuple[str, ...] | None = ()
    """After `take`: the paths that a write-lane command changed, or None if they could not be observed."""

    @abstractmethod
    def binding(self) -> str: ...

    @abstractmethod
    def take(self) -> Result: ...

    def request(self) -> approval.Request:
        call = self.judged.call
        workspace = self.judged.parts.workspace
        return approval.Request(
            call.id, workspace, call.tool, call.args, call.cwd, self.verdict, self.changes, binding=self.binding()
        )

    def refuse(self, why: str) -> Result:
        return Result(Status.DENIED, why, changes=self.changes)

    def postpone(self, why: str) -> Result:
        return Result(Status.PENDING, why, changes=self.changes)


class Run(Step):
    """Run the tool in the lane of its verdict."""

    def __init__(self, judged: Judged) -> None:
        self.judged, self.verdict = judged, judged.verdict

    def binding(self) -> str:
        return self.judged.binding()

    def take(self) -> Result:
        judged, parts, lane = self.judged, self.judged.parts, self.verdict.lane
        writes = lane is Lane.WRITE or (lane is Lane.HOST and self.verdict.effect is not Effect.READ_ONLY)
        with parts.turns.take(judged.caller.cancel, alone=writes or not judged.tool.concurrent):
            if writes:
                parts.audit.sync()
                self.touched = None
            try:
                with parts.lanes.visit(Lane.READ if lane is Lane.HOST else lane, self.verdict.access) as visit:
                    outcome = wiring.run(judged, visit, lane)
                if lane is Lane.WRITE:
                    self.touched = visit.touched
            finally:
                if lane is Lane.WRITE:
                    parts.store.remember_direct(judged.call.id, changed=self.touched != ())
        return judged.result(judged.explained(outcome, lane, tuple(visit.notes)), lane)

    def refuse(self, why: str) -> Result:
        """What needed no approval is still read."""
        rest = None if self.judged.caller.cancel.cancelled else self.judged.without(Action.ASK, Action.DENY)
        return wording.noted(Run(rest).take(), (why,)) if rest else super().refuse(why)


class Edit(Step):
    """Write what a file tool has drafted. Drafting raises `ToolError`."""

    def __init__(self, judged: Judged) -> None:
        assert isinstance(judged.tool, EditingTool)
        self.judged, self.verdict, self._tool = judged, judged.verdict, judged.tool
        parts = judged.parts
        with parts.turns.take(judged.caller.cancel, alone=False), parts.lanes.visit(Lane.READ) as visit:
            self._draft = self._tool.draft(judged.args, judged.context(visit, Lane.READ))
        self._notes = tuple(visit.notes)
        self._needless = self._draft.before == self._draft.after
        if self._needless:
            self.verdict = replace(self.verdict, action=Action.ALLOW)
        elif judged.scene.in_workspace(self._draft.path):
            protected = judged.policy.protects(self._draft.path, judged.scene)
            self.changes = (replace(self._draft.change, protected=protected),)

    def binding(self) -> str:
        return self.judged.binding(self._draft.before, self._draft.after)

    def take(self) -> Result:
        judged, parts, draft = self.judged, self.judged.parts, self._draft
        if self._needless:
            return judged.result(draft.outcome, Lane.READ, *self._notes)
        lane = self.verdict.lane
        with parts.turns.take(judged.caller.cancel, alone=True):
            if self.changes:
                parts.audit.sync()
                parts.store.remember(judged.call.id, draft)
            try:
                with parts.lanes.visit(lane, self.verdict.access) as visit:
                    self._tool.commit(draft, judged.context(visit, lane))
            except ToolError:
                parts.store.forget(judged.call.id)
                raise
        notes = (*self._notes, *visit.notes)
        return judged.result(draft.outcome, lane, *notes, changes=self.changes, applied=bool(self.changes))


class Apply(Step):
    """Apply exactly the changes that a preview made, without running the command again."""

    def __init__(self, judged: Judged, outcome: Outcome, held: Held) -> None:
        self.judged, self._outcome, self._held = judged, outcome, held
        self.changes = held.changes
        self.verdict = judged.policy.judge_changes(self.changes, judged.scene)
        if outcome.cut_short and self.verdict.action is Action.ALLOW:
            why = "The command was stopped before it ended, so its changes may be half made."
            action = Action.ASK if judged.policy.prompts else Action.DENY
            self.verdict = replace(self.verdict, action=action, reason=why, rule=None)

    @classmethod
    def again(cls, judged: Judged, request: approval.Request) -> Apply:
        """The step that a deferred request was made from."""
        held = judged.parts.store.held(request.id)
        if held is None:
            raise ToolError("The command's changes are no longer held. Make the call again.")
        stored: dict[str, Any] = dict(request.context["outcome"])
        stored.update(status=Status(stored["status"]), notes=tuple(stored["notes"]), images=())
        return cls(judged, Outcome(**stored), held)

    def binding(self) -> str:
        return self._held.digest

    def request(self) -> approval.Request:
        outcome = self._outcome
        return replace(
            super().request(),
            exit_code=outcome.exit_code,
            output=outcome.output,
            timed_out=outcome.cut_short,
            context={"outcome": asdict(outcome)},
        )

    def take(self) -> Result:
        parts = self.judged.parts
        try:
            with parts.turns.take(self.judged.caller.cancel, alone=True):
                parts.audit.sync()
                notes = self._held.apply()
        except ChangeError as error:
            return self._result(str(error), status=Status.ERROR)
        return self._result(wording.applied(self.changes), *notes, applied=True)

    def drop(self) -> None:
        self._held.drop()

    def refuse(self, why: str) -> Result:
        self.drop()
        status = Status.TIMEOUT if self._outcome.status is Status.TIMEOUT else Status.DENIED
        return self._result(wording.dropped(self.changes, why), status=status)

    def postpone(self, why: str) -> Result:
        return self._result(f"{why} It would apply: {wording.listing(self.changes)}.", status=Status.PENDING)

    def _result(self, *notes: str, **fields: Any) -> Result:
        return self.judged.result(self._outcome, Lane.PREVIEW, *notes, changes=self.changes, **fields)


def first_step(judged: Judged) -> Step | Result:
    """Do all that needs no approval. A preview that changed nothing is already the result."""
    if judged.verdict.action is Action.DENY:
        return Run(judged)
    if isinstance(judged.tool, EditingTool):
        return Edit(judged)
    return _preview(judged) if judged.verdict.lane is Lane.PREVIEW else Run(judged)


def direct(judged: Judged) -> Run:
    """The same call, for real, in the write lane."""
    intent = replace(judged.intent, direct=True)
    return Run(replace(judged, intent=intent, verdict=judged.policy.judge(intent, judged.scene)))


def _preview(judged: Judged) -> Step | Result:
    from sandbox.isolation.views import NoView

    parts, cancel = judged.parts, judged.caller.cancel
    # The view's lower layer must hold still, so a preview counts as a reader.
    with parts.preview_turns.take(cancel, alone=True), parts.turns.take(cancel, alone=False):
        try:
            with parts.views.visit() as visit:
                outcome = judged.run(visit, Lane.PREVIEW)
        except NoView:
            return direct(judged)
        try:
            held, failure = parts.store.hold(judged.call.id, visit), None
        except ChangeError as error:
            held, failure = None, str(error)
    outcome = judged.explained(outcome, Lane.PREVIEW, tuple(visit.notes))
    if failure:
        status = Status.TIMEOUT if outcome.status is Status.TIMEOUT else Status.ERROR
        return judged.result(outcome, Lane.PREVIEW, failure, status=status)
    return Apply(judged, outcome, held) if held else judged.result(outcome, Lane.PREVIEW)
