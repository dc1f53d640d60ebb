"""The step that takes changes back at the user's own request: those of one call, or all since a checkpoint."""

from __future__ import annotations

from sandbox.errors import ChangeError
from sandbox.model import (
    Lane,
    Note,
    Result,
    Status,
)
from sandbox.pipeline import messages
from sandbox.pipeline.special_tools import RewindTool, UndoArguments
from sandbox.pipeline.steps.step import Step
from sandbox.tools.base import Outcome
from sandbox.workspace.changes.change_store import Undone


class Undo(Step):
    """Work out the reverse of what is on record, and apply it."""

    def take(self) -> Result:
        args, store, own_id = self.decision.args, self._workspace.store, self.decision.call.id
        assert isinstance(args, UndoArguments)
        rewinds = isinstance(self.decision.tool, RewindTool)
        self._services.audit.sync()
        with self._workspace.writing(self._caller.cancel):
            self.touched = None
            try:
                undone = store.rewind(args.id or "", own_id) if rewinds else store.undo(args.id, own_id)
            except ChangeError as error:
                self.touched = ()
                return Result(Status.ERROR, Note(str(error), error.remedy).worded(self._caller.phrases), lane=Lane.HOST)
        self.touched, self.changes = (), undone.changes
        return self._result(taken_back(undone, rewinds), Lane.HOST, *undone.notes, applied=True)


def taken_back(undone: Undone, rewound: bool) -> Outcome:
    listing = messages.listing(undone.changes) or "nothing"
    if rewound:
        return Outcome(f"Went back to {undone.id}. The rewind itself: {listing}.", data={"rewound": undone.id})
    return Outcome(f"Took back call {undone.id}. The undo itself: {listing}.", data={"undone": undone.id})
