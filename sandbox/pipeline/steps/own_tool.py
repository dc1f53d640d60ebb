"""The step that lets an agent's own tool run."""

from __future__ import annotations

import os
from contextlib import ExitStack
from dataclasses import replace

from sandbox.errors import SandboxError, ToolError
from sandbox.external import ExternalReport
from sandbox.model import (
    Action,
    Effect,
    Note,
    Result,
    Status,
    Verdict,
)
from sandbox.pipeline import messages
from sandbox.pipeline.special_tools import ExternalTool
from sandbox.pipeline.steps.step import Step
from sandbox.workspace.changes.write_log import Touch
from sandbox.workspace.mounts.quarantine import permit
from sandbox.workspace.tmp_sync import Stamps


class External(Step):
    """Let an agent's own tool run on the host. The files that it names are saved first, for undo.

    The tool runs between `hand_over` and `take`, so those copy its files in /tmp out to the host and back in.
    """

    report = ExternalReport(Status.ERROR, "The agent did not report on this call.")

    def propose(self, tool: ExternalTool) -> External:
        """Work out what the tool means to change, which can be done only before it runs."""
        self._tool, self._permits = tool, ExitStack()
        self._in_tmp: Stamps = {}
        self._saved: dict[str, Touch] = {}
        self.instructions = tool.access.instructions
        policy, context = self.decision.policy, self.decision.context
        if self.verdict.action is not Action.DENY:
            self.changes = tuple(
                replace(change, protected=policy.protects(os.path.join(context.workspace, change.path), context))
                for change in tool.access.changes()
            )
        return self

    def hand_over(self) -> None:
        if self.verdict.effect is not Effect.READ_ONLY:
            self._services.audit.sync()
        access, in_scratch = self._tool.access, self.decision.context.in_scratch
        self._in_tmp = self._workspace.tmp_sync.copy_out(access.tmp_contents, filter(in_scratch, access.edits))
        self._saved = self._workspace.store.before_own_tool(self.decision.call.id, access.edits)
        if protected := self.verdict.access.writable:  # Otherwise the quarantine might take what appears there.
            self._permits.enter_context(permit(self._workspace.path, protected))
        self.already_taken = True

    def take(self) -> Result:
        report = self.report
        result = self.stopped(report.status, report.output)
        # With no report, the user may have said no, and whatever the files hold by now may be their own work.
        ran = self._saved and report is not External.report and report.status is not Status.DENIED
        if ran and (changes := self._workspace.store.after_own_tool(self.decision.call.id, self._saved)):
            self.changes, self.touched = changes, ()
            result = replace(result, changes=changes, applied=True)
        try:
            self._workspace.tmp_sync.copy_in(self._in_tmp)
        except (ToolError, SandboxError, OSError) as error:  # The tool has run all the same, and the record says so.
            note = Note(f"Commands will not see what this tool changed in /tmp. {error}")
            return messages.noted(result, (note,), fault=True)
        return result

    def deny(self, verdict: Verdict) -> Result:
        """An obstacle is no rule of the policy, so its reason is given alone."""
        if verdict.rule is None and self._tool.obstacle in verdict.parts:
            return self.refuse(verdict.reason)
        return super().deny(verdict)

    def stopped(self, status: Status, why: str) -> Result:
        self.touched = () if status is Status.DENIED else None
        return super().stopped(status, why)

    def clean_up(self, result: Result) -> None:
        self._permits.close()
        if self._saved:
            self._workspace.store.drop(self.decision.call.id)
