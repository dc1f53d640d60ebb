"""The step that writes what a file tool has drafted."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sandbox.errors import ToolError
from sandbox.model import (
    Action,
    Lane,
    Result,
)
from sandbox.pipeline.steps.step import Step
from sandbox.tools.base import Draft, EditingTool


class Write(Step):
    """Write what a file tool has drafted, so that the diff is what gets approved."""

    def draft(self, tool: EditingTool[Any]) -> Write:
        """Work the change out in the read lane. Raises `ToolError`."""
        decision, workspace = self.decision, self._workspace
        with workspace.lock.read(self._caller.cancel), self._lease(Lane.READ) as lease:
            draft = tool.draft(decision.args, self._tool_context(lease, Lane.READ))
        self._tool, self._notes = tool, tuple(lease.notes)
        self._draft: Draft = draft
        if draft.before == draft.after:
            self.verdict = replace(self.verdict, action=Action.ALLOW)
        elif decision.context.in_workspace(draft.path):
            self.changes = (replace(draft.change, protected=decision.policy.protects(draft.path, decision.context)),)
        return self

    def binding(self) -> str:
        return self.decision.binding(self._draft.before, self._draft.after)

    def take(self) -> Result:
        workspace, draft, call_id, lane = self._workspace, self._draft, self.decision.call.id, self.verdict.lane
        if draft.before == draft.after:
            return self._result(draft.outcome, Lane.READ, *self._notes)
        cancel = self._caller.cancel
        # A draft with no `changes` is of a file in the sandbox's own /tmp, which no other sandbox writes. On a private
        # root a command may be waiting for this very file.
        lock = workspace.lock.read if workspace.root else workspace.writing if self.changes else workspace.lock.write
        with lock(cancel):
            if workspace.root:
                workspace.refuse_overfilling(len(draft.after or b"") - len(draft.before or b""))
                self._services.audit.sync()
            elif self.changes:
                workspace.refuse_open_files([change.path for change in self.changes])
                self._services.audit.sync()
                workspace.store.remember(call_id, draft.path, draft.before, draft.after, draft.change)
            try:
                with self._lease(lane, self.verdict.access) as lease:
                    self._tool.commit(draft, self._tool_context(lease, lane))
            except ToolError:
                if not workspace.root:
                    workspace.store.forget(call_id)
                raise
        return self._result(draft.outcome, lane, *self._notes, *lease.notes, applied=bool(self.changes))
