"""The last step of a call, in its three forms: run it, write a drafted edit, or apply a preview's changes.

Making a step changes nothing in the workspace. Only `take` does, and only after the record is on disk.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from sandbox import approval
from sandbox.errors import ChangeError, ConflictError, ToolError
from sandbox.fs import open_files
from sandbox.model import NO_ACCESS, Action, Change, Effect, Ending, Lane, Result, Status, Verdict
from sandbox.pipeline import wiring, wording
from sandbox.pipeline.judged import Judged
from sandbox.pipeline.writers import WritersLock
from sandbox.tools.base import EditingTool, Outcome
from sandbox.workspace.tmp import is_trusted, named_in

if TYPE_CHECKING:
    from sandbox.workspace.changes.store import Held


_NEEDED_A_WRITE = re.compile(r"(?i)read-only file system|unable to open database file|write a readonly database")


class Outdated(Exception):
    """A preview conflicts with another call of ours, so it is worth running again. `result` stands if it is not."""

    def __init__(self, result: Result) -> None:
        self.result = result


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
        workspace, changes = self.judged.parts.workspace, self.judged.parts.secrets.masked(self.changes)
        return approval.Request(
            call.id, workspace, call.tool, call.args, call.cwd, self.verdict, changes, binding=self.binding()
        )

    def refuse(self, why: str) -> Result:
        return Result(Status.DENIED, why, changes=self.changes)

    def postpone(self, why: str) -> Result:
        return Result(Status.PENDING, why, changes=self.changes)


class Run(Step):
    """Run the tool in the lane of its verdict."""

    def __init__(self, judged: Judged, tmp_digest: str | None = None) -> None:
        """`tmp_digest` is that of the files in /tmp which a person's answer is for. None until one is asked."""
        self.judged, self.verdict, self._tmp_digest = judged, judged.verdict, tmp_digest
        self._trusted = is_trusted(self.verdict.lane, self.verdict.access)
        self._named = named_in(judged.intent, judged.scene)

    def binding(self) -> str:
        if self._tmp_digest is None and self._trusted and self._named.paths:
            self._tmp_digest = self.judged.parts.lanes.guard.tmp.digest(self._named)
        return self.judged.binding(self._tmp_digest.encode()) if self._tmp_digest else self.judged.binding()

    def request(self) -> approval.Request:
        request = super().request()
        if not self._tmp_digest:
            return request
        parts = self.judged.parts
        return replace(request, tmp_files=parts.secrets.masked(parts.lanes.guard.tmp.describe(self._named)))

    def take(self) -> Result:
        judged, parts, lane = self.judged, self.judged.parts, self.verdict.lane
        writes = lane is Lane.WRITE or (lane is Lane.HOST and self.verdict.effect is not Effect.READ_ONLY)
        cancel = judged.caller.cancel
        writers = WritersLock(parts.workspace).hold(cancel) if lane is Lane.WRITE else nullcontext()
        with parts.turns.take(cancel, alone=writes or not judged.tool.concurrent), writers:
            if self._trusted:
                parts.lanes.guard.tmp.admit(self._named, self._tmp_digest)
            if writes:
                parts.audit.sync()
                self.touched = None
            visit = parts.lanes.visit(Lane.READ if lane is Lane.HOST else lane, self.verdict.access)
            visit.names_tmp = bool(self._named.paths)
            try:
                with visit:
                    outcome = wiring.run(judged, visit, lane)
            finally:
                if lane is Lane.WRITE:
                    self.touched = visit.touched  # also of a call that was refused, which must not stand in undo's way
                    parts.store.remember_direct(judged.call.id, changed=self.touched != ())
        if self._trusted and outcome.exit_code is not None:
            visit.notes += parts.lanes.guard.tmp.explain(self._named, outcome.output, outcome.exit_code != 0)
        if lane is Lane.READ and _needed_a_write(judged, outcome) and (again := _read_on_a_view(judged, visit.notes)):
            return again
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
        cancel = judged.caller.cancel
        writers = WritersLock(parts.workspace).hold(cancel) if self.changes else nullcontext()
        with parts.turns.take(cancel, alone=True), writers:
            if self.changes:
                if held := open_files.holders(parts.workspace, [change.path for change in self.changes]):
                    raise ToolError(wording.in_use(open_files.describe(held)))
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

    def __init__(self, judged: Judged, outcome: Outcome, held: Held, token: bytes, tmp_digest: str | None) -> None:
        """`token` is that of the writers' lock when the preview began, and `tmp_digest` that of its files in /tmp."""
        self.tmp_digest = tmp_digest
        self.judged, self._outcome, self._held, self._token = judged, outcome, held, token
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
        stored.pop("cut_short", None)
        stored.update(ending=Ending(stored["data"]["ending"]))
        stored.update(status=Status(stored["status"]), notes=tuple(stored["notes"]), images=())
        token = bytes.fromhex(request.context.get("token", ""))
        return cls(judged, Outcome(**stored), held, token, request.context.get("tmp"))

    def binding(self) -> str:
        return self._held.digest

    def request(self) -> approval.Request:
        outcome = self.judged.parts.secrets.masked(self._outcome)
        return replace(
            super().request(),
            exit_code=outcome.exit_code,
            output=outcome.output,
            timed_out=outcome.cut_short,
            context={
                "outcome": asdict(
                    replace(outcome, notes=tuple(n if isinstance(n, str) else n.worded() for n in outcome.notes))
                ),
                "token": self._token.hex(),
                "tmp": self.tmp_digest,
            },
        )

    def take(self) -> Result:
        parts, cancel = self.judged.parts, self.judged.caller.cancel
        with parts.turns.take(cancel, alone=True), WritersLock(parts.workspace).hold(cancel) as token:
            parts.audit.sync()
            try:
                notes = self._held.apply()
            except ChangeError as error:
                refusal = self._result(str(error), status=Status.ERROR)
                if isinstance(error, ConflictError) and token != self._token:
                    raise Outdated(refusal) from None
                return refusal
            _keep_tmp(self.judged)
        return self._result(wording.applied(self.changes), *notes, applied=True)

    def drop(self) -> bool:
        """Returns whether the command had written in /tmp too."""
        self._held.drop()
        return self.judged.parts.lanes.guard.tmp.drop(self.judged.call.id)

    def refuse(self, why: str) -> Result:
        notes = ("What it wrote in /tmp was dropped too.",) if self.drop() else ()
        status = Status.TIMEOUT if self._outcome.status is Status.TIMEOUT else Status.DENIED
        return self._result(wording.dropped(self.changes, why), *notes, status=status)

    def postpone(self, why: str) -> Result:
        return self._result(f"{why} It would apply: {wording.listing(self.changes)}.", status=Status.PENDING)

    def _result(self, *notes: str, **fields: Any) -> Result:
        return self.judged.result(self._outcome, Lane.PREVIEW, *notes, changes=self.changes, **fields)


def first_step(judged: Judged) -> Step | Result:
    """Do all that needs no approval. A preview that changed nothing is already the result."""
    if judged.verdict.action is Action.DENY:
        return Run(judged)
    if judged.verdict.effect is not Effect.READ_ONLY or judged.verdict.scratch:
        judged.parts.secrets.refuse_masks(judged.call.args)
    if isinstance(judged.tool, EditingTool):
        judged.parts.secrets.refuse_edits(judged.intent.edits)
        return Edit(judged)
    return _preview(judged) if judged.verdict.lane is Lane.PREVIEW else Run(judged)


def direct(judged: Judged, tmp_digest: str | None = None) -> Run:
    """The same call, for real, in the write lane."""
    intent = replace(judged.intent, direct=True)
    return Run(replace(judged, intent=intent, verdict=judged.policy.judge(intent, judged.scene)), tmp_digest)


def _preview(judged: Judged) -> Step | Result:
    writers = WritersLock(judged.parts.workspace)
    token, tmp = writers.token(), judged.parts.lanes.guard.tmp
    tmp_digest = tmp.digest(named_in(judged.intent, judged.scene))
    viewed = _on_a_view(judged)
    if viewed is None:
        return direct(judged)
    outcome, held = viewed
    if not isinstance(held, ChangeError):
        return Apply(judged, outcome, held, token, tmp_digest) if held else judged.result(outcome, Lane.PREVIEW)
    status = Status.TIMEOUT if outcome.status is Status.TIMEOUT else Status.ERROR
    refusal = judged.result(outcome, Lane.PREVIEW, str(held), status=status)
    if isinstance(held, ConflictError):
        with writers.hold(judged.caller.cancel) as latest:
            if latest != token:
                raise Outdated(refusal)
    return refusal


def _on_a_view(judged: Judged) -> tuple[Outcome, Held | ChangeError | None] | None:
    """Run the command, and hold its changes or say why that failed. None if no view can be made."""
    from sandbox.workspace.view_pool import NoView

    parts, cancel = judged.parts, judged.caller.cancel
    held: Held | ChangeError | None
    # The view's lower layer must hold still, so a preview counts as a reader.
    with parts.preview_turns.take(cancel, alone=True), parts.turns.take(cancel, alone=False):
        try:
            with parts.views.visit() as visit:
                outcome = judged.run(visit, Lane.PREVIEW)
                visit.hold_tmp(judged.call.id)
        except NoView:
            return None
        try:
            held = parts.store.hold(judged.call.id, visit)
        except ChangeError as error:
            held = error
        if isinstance(held, ChangeError) or visit.overflowed:
            parts.lanes.guard.tmp.drop(judged.call.id)
        elif held is None:
            _keep_tmp(judged)
    return judged.explained(outcome, Lane.PREVIEW, tuple(visit.notes)), held


def _keep_tmp(judged: Judged) -> None:
    lanes = judged.parts.lanes
    lanes.guard.tmp.keep(judged.call.id, lanes.view_marks)


def _needed_a_write(judged: Judged, outcome: Outcome) -> bool:
    """Whether a reader may have failed only because the workspace is read-only, and can be run a second time."""
    command, verdict = judged.intent.command, judged.verdict
    if command is None or verdict.access != NO_ACCESS or (verdict.scratch and ">>" in command):
        return False
    if "2>" in command and "sqlite3" in command and (outcome.exit_code or not outcome.stdout):
        return judged.scene.can_preview
    complaints = outcome.stderr + outcome.stdout if "2>&1" in command or "|&" in command else outcome.stderr
    return bool(_NEEDED_A_WRITE.search(complaints)) and judged.scene.can_preview


def _read_on_a_view(judged: Judged, notes: tuple[str, ...]) -> Result | None:
    """Run a reader again where it can write, and drop what it writes. None unless all of that was incidental.

    SQLite's side files and caches are no changes in the first place. What git keeps for itself is incidental too.
    """
    viewed = _on_a_view(replace(judged, caller=replace(judged.caller, on_output=None)))
    if viewed is None or isinstance(viewed[1], ChangeError):
        return None
    outcome, held = viewed[0], viewed[1]
    if held:
        held.drop()
        if not all("/.git/" in f"/{change.path}" for change in held.changes):
            judged.parts.lanes.guard.tmp.drop(judged.call.id)
            return None
        _keep_tmp(judged)
    if show := judged.caller.on_output:
        notes += (
            "The first try needed a temporary write. The command ran again on a copy, with the last output above.",
        )
        show("stdout", outcome.stdout)
        show("stderr", outcome.stderr)
    return judged.result(outcome, Lane.READ, *notes)
