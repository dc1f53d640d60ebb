"""The step in which a model sees its own changes, or takes them back. That is judged by its diff, as a preview is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from sandbox.approval import Request
from sandbox.errors import ChangeError, ToolError
from sandbox.model import STRICTNESS, Action, Change, Lane, Note, Result, Status
from sandbox.pipeline import timeline
from sandbox.pipeline.decide import judge_preview
from sandbox.pipeline.steps.step import Step
from sandbox.pipeline.steps.undo import taken_back
from sandbox.pipeline.timeline import CHECKPOINT, HistoryEntry
from sandbox.summary import summarise
from sandbox.text import visible
from sandbox.tools.base import Outcome
from sandbox.tools.changes import ChangesArguments
from sandbox.workspace.changes.change_store import HeldChanges, Undone
from sandbox.workspace.changes.history import REWIND, UNDO

MAX_LISTED = 100
_NOTHING = "None of your calls has changed the workspace."


class OwnChanges(Step):
    """A model's own calls are those of its run or, if it has none, those made since its sandbox was opened."""

    _held: HeldChanges | None = None

    def plan(self, resumes: Request | None = None) -> OwnChanges:
        """Work out what would be taken back, or take up what a deferred request showed. Raises `ToolError`."""
        args, store, call_id = self._args, self._workspace.store, self.decision.call.id
        if self._services.root_history:
            raise ToolError("This sandbox keeps no changes call by call. Use git to see them or to go back.")
        if not args.takes_back or self.verdict.action is Action.DENY:
            return self
        try:
            with self._workspace.lock.read(self._caller.cancel):
                if resumes:
                    self._held = store.held(call_id)
                elif args.action == "rewind":
                    self._held = store.hold_rewind(call_id, args.id, self._own_calls())
                else:
                    self._held = store.hold_undo(call_id, self._call_to_undo())
        except ChangeError as error:
            raise ToolError(str(error)) from None
        if self._held is None:
            raise ToolError("The changes to take back are no longer held. Make the call again.")
        self.changes = self._held.changes
        judged = judge_preview(self.decision, self.changes)
        # A rule about the tool itself can only add to what its changes need.
        if self.verdict.rule is None or STRICTNESS[judged.action] >= STRICTNESS[self.verdict.action]:
            self.verdict = judged
        return self

    def binding(self) -> str:
        return self._held.digest if self._held else super().binding()

    def take(self) -> Result:
        try:
            return self._apply(self._held) if self._held else self._result(self._show(), Lane.HOST)
        except ChangeError as error:
            return Result(Status.ERROR, str(error), lane=Lane.HOST)

    def clean_up(self, result: Result) -> None:
        if self._held and not result.applied and result.status is not Status.PENDING:
            self._held.drop()

    @property
    def _args(self) -> ChangesArguments:
        assert isinstance(self.decision.args, ChangesArguments)
        return self.decision.args

    def _apply(self, held: HeldChanges) -> Result:
        self._services.audit.sync()
        with self._workspace.writing(self._caller.cancel):
            notes: tuple[Note, ...] = held.apply()
        outcome = taken_back(Undone(held.record.target, held.changes), held.record.state == REWIND)
        return self._result(outcome, Lane.HOST, *notes, applied=True)

    def _show(self) -> Outcome:
        if self._args.action == "diff":
            changes = self._workspace.store.changes_since(self._args.id, self._own_calls())
            text = "\n".join(_diff_lines(changes)) or "Your calls have made no net change."
            return Outcome(text, data={"changes": list(map(asdict, changes))})
        entries = self._own_entries()
        lines = [entry.line() for entry in entries[-MAX_LISTED:]]
        if len(entries) > MAX_LISTED:
            lines.insert(0, f"({len(entries) - MAX_LISTED:,} earlier entries are left out.)")
        changed = any(entry.kind != CHECKPOINT for entry in entries)
        listed = [asdict(replace(entry, changes=())) for entry in entries[-MAX_LISTED:]]
        return Outcome("\n".join(lines) if changed else _NOTHING, data={"entries": listed})

    def _own_entries(self) -> list[HistoryEntry]:
        """An undo or a rewind that the user asked for is not the model's to take back."""
        self._workspace.store.take_logs()
        entries = timeline.entries(self._workspace.store.history)
        return [e for e in entries if self._is_own(e.run, e.time) and e.tool not in (UNDO, REWIND)]

    def _own_calls(self) -> set[str]:
        """Also those that wrote only caches, which the history does not list."""
        self._workspace.store.take_logs()
        history = self._workspace.store.history
        done = history.done()
        calls = timeline.calls_on_record(history.workspace, {past.id for past in done})
        known = ((past, calls[past.id]) for past in done if past.id in calls)
        return {p.id for p, call in known if self._is_own(call.run, p.time / 1e9) and call.tool not in (UNDO, REWIND)}

    def _is_own(self, run: str, time: float) -> bool:
        return run == self._caller.run and (bool(run) or time >= self._workspace.opened)

    def _call_to_undo(self) -> str:
        wanted, calls = self._args.id, [entry for entry in self._own_entries() if entry.kind != CHECKPOINT]
        if wanted is None:
            if standing := [entry.id for entry in calls if not entry.undone and entry.kind != UNDO]:
                return standing[-1]
            raise ToolError("None of your changes stands, so there is nothing to undo.")
        if len(found := {entry.id for entry in calls if wanted and entry.id.startswith(wanted)}) != 1:
            shown = visible(wanted[:40], one_line=True)
            raise ToolError(f"{shown!r} is not the id of one of your calls. Use action=list to see them.")
        return found.pop()


def _diff_lines(changes: Sequence[Change]) -> Iterator[str]:
    summary = summarise(changes)
    for change in summary.files:
        detail = f" ({change.detail})" if change.detail else ""
        yield visible(f"{change.kind} {change.path}{'/' * change.folder}{detail}", one_line=True)
        if change.diff:
            yield change.diff.removesuffix("\n")
    yield from replace(summary, files=()).lines()
