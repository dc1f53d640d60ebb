"""The step that runs a command of the write lane on a view, where that lane cannot be guarded or logged."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from sandbox.lanes.pool import Lease
from sandbox.model import Lane, Note, Result, Runner, Status
from sandbox.pipeline.decide import Decision
from sandbox.pipeline.git_previews import make_folders_renamable
from sandbox.pipeline.services import Caller, Services
from sandbox.pipeline.steps.run import Run
from sandbox.pipeline.undoable import CannotKeep, is_strict, needs_a_view, starts_a_job
from sandbox.tools.base import Outcome
from sandbox.workspace.changes.change_store import Written
from sandbox.workspace.secrets.masking import Masking
from sandbox.workspace.view_pool import NoView
from sandbox.workspace.write_views import WriteView


def run_step(services: Services, caller: Caller, decision: Decision, tmp_digest: str | None = None) -> Run:
    step = RunOnView if needs_a_view(services.workspace, decision) else Run
    return step(services, caller, decision, tmp_digest)


class RunOnView(Run):
    _view: WriteView
    _dropped = False

    def take(self) -> Result:
        try:
            result = super().take()
        except NoView as error:
            raise CannotKeep(Result(Status.ERROR, f"Not run. {error}"), Note(str(error))) from None
        return replace(result, status=Status.ERROR) if self._dropped and result.status is Status.OK else result

    def _lease_on_workspace(self, lane: Lane) -> Lease:
        decision, workspace = self.decision, self._workspace
        workspace.mounts.check_direct_commands(on_a_view=True)
        self._view = workspace.write_views.lease(
            decision.call.id,
            decision.intent.command or "",
            self.verdict.access,
            is_strict(decision),
            starts_a_job(decision),
        )
        return cast("Lease", self._view)

    def _run_tool(self, runner: Runner, lane: Lane, own: Masking | None = None) -> Outcome:
        make_folders_renamable(self._view.view, self.decision)
        return super()._run_tool(runner, lane, own)

    def _begin_log(self, lease: Lease) -> bool:
        return True

    def _end_log(self, outcome: Outcome | None, logged: bool | None) -> Written:
        self.touched = ()
        if outcome and outcome.job:
            self._view.follow(outcome.job)
        elif logged:
            return self._view.finish()
        return Written()

    def _on_written(self, written: Written) -> tuple[Note, ...]:
        self._dropped = written.dropped
        return (*super()._on_written(written), *written.notes)
