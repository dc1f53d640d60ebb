"""The step that applies the changes of a preview, and the preview that leads to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sandbox.approval import Request
from sandbox.errors import ChangeError, ToolError
from sandbox.model import (
    Action,
    Ending,
    Lane,
    Note,
    Result,
    Runner,
    Status,
)
from sandbox.pipeline import messages
from sandbox.pipeline.decide import decide_again, judge_preview
from sandbox.pipeline.git_previews import failed_for_the_view, left_only_objects, make_folders_renamable
from sandbox.pipeline.services import Caller
from sandbox.pipeline.steps.run import Run
from sandbox.pipeline.steps.run_on_view import run_step
from sandbox.pipeline.steps.step import Step
from sandbox.tools.base import Outcome
from sandbox.workspace.changes.change_store import HeldChanges
from sandbox.workspace.changes.partial import approved_part
from sandbox.workspace.door import OwnConflict
from sandbox.workspace.secrets.masking import Masking
from sandbox.workspace.tmp import named_in
from sandbox.workspace.view import ViewLease
from sandbox.workspace.view_pool import NoView


class Outdated(Exception):
    """A preview conflicts with another call of ours, so it is worth running again. `result` stands if it is not."""

    def __init__(self, result: Result) -> None:
        self.result = result


class Apply(Step):
    """Apply exactly the changes that a preview made, without running the command again."""

    _held: HeldChanges
    _tmp_digest: str | None = None
    """The digest of the files in /tmp which the command names, as the preview found them."""

    def run_preview(self) -> Step | Result:
        """Run the command on a view. Where none can be made, a person is asked about running it for real."""
        tmp_digest = self._workspace.tmp.digest(named_in(self.decision.intent, self.decision.context))
        try:
            preview = self._run_on_a_view()
        except NoView:
            return self.directly()
        outcome = preview.outcome
        if failed_for_the_view(self.decision, outcome.stdout + outcome.stderr):
            if preview.held:
                self._workspace.drop(preview.held)
            step = self.directly()
            if step.verdict.action is Action.ASK:
                step.verdict = replace(step.verdict, reason=messages.GIT_NEEDS_THE_WORKSPACE)
            return step
        if preview.held and left_only_objects(self.decision, preview.held.changes):
            preview.held.drop()
            self._workspace.keep_tmp(preview.held.id)
        elif preview.held:
            return self._holding(outcome, preview.held, preview.token, tmp_digest)
        if preview.error is None:
            return self._result(outcome, Lane.PREVIEW)
        status = Status.TIMEOUT if outcome.status is Status.TIMEOUT else Status.ERROR
        return self._failed(outcome, preview.error, status)

    def restore(self, request: Request) -> Apply:
        """Take up the preview that a deferred request showed."""
        held = self._workspace.store.held(request.id)
        if held is None:
            raise ToolError("The command's changes are no longer held. Make the call again.")
        stored = request.context
        return self._holding(_load(stored["outcome"]), held, bytes.fromhex(stored.get("token", "")), stored.get("tmp"))

    def directly(self) -> Run:
        """The same call, for real, in the write lane."""
        decision = decide_again(self._workspace, self.decision, replace(self.decision.intent, direct=True))
        return run_step(self._services, self._caller, decision, self._tmp_digest)

    def run_directly(self) -> Run:
        """Drop the preview in favour of `directly`."""
        self._workspace.drop(self._held)
        return self.directly()

    def binding(self) -> str:
        return self._held.digest

    def request(self) -> Request:
        outcome = self._workspace.secrets.masked(self._outcome)
        context = {"outcome": _save(outcome, self._caller), "token": self._token.hex(), "tmp": self._tmp_digest}
        return replace(
            super().request(),
            context=context,
            exit_code=outcome.exit_code,
            output=outcome.output,
            timed_out=outcome.cut_short,
        )

    def take(self) -> Result:
        return self._apply(messages.applied(self.changes))

    def take_part(self, paths: Sequence[str]) -> Result:
        """Apply the changes at these paths, as far as they make sense without the others, and drop the rest."""
        part = approved_part(self._held.record.entries, self.changes, frozenset(paths))
        if not part.entries:
            return self.refuse(messages.NO_PART)
        self._held, self.changes = self._held.only(part.entries, (), part.taken), part.taken
        try:
            return self._apply(messages.partly_applied(part.taken, part.left))
        except Outdated as outdated:  # Running it again would ask about what was just refused.
            return outdated.result

    def _apply(self, told: Note) -> Result:
        self._services.audit.sync()
        try:
            notes = self._workspace.apply(self._held, self._token, self._caller.cancel)
        except ChangeError as error:
            return self._failed(self._outcome, error, Status.ERROR)
        return self._result(self._outcome, Lane.PREVIEW, told, *notes, applied=True)

    def refuse(self, why: str) -> Result:
        return self.stopped(Status.TIMEOUT if self._outcome.status is Status.TIMEOUT else Status.DENIED, why)

    def stopped(self, status: Status, why: str) -> Result:
        if status is Status.PENDING:
            notes: tuple[Note, ...] = (Note(f"{why} It would apply: {messages.listing(self.changes)}."),)
        else:
            notes = (messages.dropped(self.changes, why), *self._workspace.drop(self._held))
        return self._result(self._outcome, Lane.PREVIEW, *notes, status=status)

    def clean_up(self, result: Result) -> None:
        if not result.applied and result.status is not Status.PENDING:
            self._workspace.drop(self._held)

    def _run_tool(self, runner: Runner, lane: Lane, own: Masking | None = None) -> Outcome:
        if isinstance(runner, ViewLease):
            make_folders_renamable(runner, self.decision)
        return super()._run_tool(runner, lane, own)

    def _holding(self, outcome: Outcome, held: HeldChanges, token: bytes, tmp_digest: str | None) -> Apply:
        self._outcome, self._held, self._token, self._tmp_digest = outcome, held, token, tmp_digest
        self.changes = held.changes
        self.verdict = judge_preview(self.decision, held.changes, outcome.cut_short)
        return self

    def _failed(self, outcome: Outcome, error: ChangeError, status: Status) -> Result:
        """Raises `Outdated` if running the preview again may help. The working directory then stays where it is."""
        note = Note(str(error), error.remedy)
        if isinstance(error, OwnConflict):
            self._workspace.tmp.drop(self.decision.call.id)
            raise Outdated(self._result(replace(outcome, cwd=None), Lane.PREVIEW, note, status=status))
        return self._result(outcome, Lane.PREVIEW, note, status=status)


def _save(outcome: Outcome, caller: Caller) -> dict[str, Any]:
    """A preview's outcome as a pending request stores it, in format 1."""
    plain = {name: getattr(outcome, name) for name in ("output", "status", "exit_code", "stdout", "stderr", "cwd")}
    return plain | {"data": dict(outcome.data), "notes": messages.worded(outcome.notes, caller.phrases)}


def _load(stored: Mapping[str, Any]) -> Outcome:
    plain = {name: stored[name] for name in ("output", "data", "exit_code", "stdout", "stderr", "cwd")}
    notes, ending = tuple(map(Note, stored["notes"])), Ending(stored["data"]["ending"])
    return Outcome(status=Status(stored["status"]), notes=notes, ending=ending, **plain)
