"""The steps that only the user can ask for: taking back one call or all since a checkpoint, and a fork."""

from __future__ import annotations

from sandbox.errors import ChangeError
from sandbox.model import (
    Lane,
    Note,
    Result,
    Status,
)
from sandbox.pipeline import messages
from sandbox.pipeline.special_tools import ForkTool, RewindTool, UndoArguments
from sandbox.pipeline.steps.step import Step
from sandbox.tools.base import Outcome
from sandbox.workspace.changes.change_store import Undone


class Undo(Step):
    """Work out the reverse of what is on record, and apply it."""

    def take(self) -> Result:
        args, own_id = self.decision.args, self.decision.call.id
        store = self._services.root_history or self._workspace.store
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


class Fork(Step):
    """Have the files copied. That changes nothing in the workspace, so it does not wait for the disk."""

    already_taken = True  # No model reads its result, so the notes that wait for one are left waiting.

    def take(self) -> Result:
        tool, args = self.decision.tool, self.decision.call.args
        assert isinstance(tool, ForkTool)
        tool.work()
        return Result(Status.OK, f"{args['twin']} is a fork of {args['parent']}.", lane=Lane.HOST)


def taken_back(undone: Undone, rewound: bool) -> Outcome:
    listing = messages.listing(undone.changes) or "nothing"
    if rewound:
        return Outcome(f"Went back to {undone.id}. The rewind itself: {listing}.", data={"rewound": undone.id})
    return Outcome(f"Took back call {undone.id}. The undo itself: {listing}.", data={"undone": undone.id})
