"""The step that takes changes back."""

from __future__ import annotations

from sandbox.errors import ChangeError
from sandbox.model import (
    Lane,
    Note,
    Result,
    Status,
)
from sandbox.pipeline import messages
from sandbox.pipeline.special_tools import UndoArguments
from sandbox.pipeline.steps.step import Step
from sandbox.tools.base import Outcome


class Undo(Step):
    """Take back an applied preview or a file tool's write."""

    def take(self) -> Result:
        args, workspace = self.decision.args, self._workspace
        assert isinstance(args, UndoArguments)
        self._services.audit.sync()
        with workspace.writing(self._caller.cancel):
            self.touched = None
            try:
                undone = workspace.store.undo(args.id)
            except ChangeError as error:
                self.touched = ()
                return Result(Status.ERROR, Note(str(error), error.remedy).worded(self._caller.phrases), lane=Lane.HOST)
        self.touched, self.changes = (), undone.changes
        text = f"Took back call {undone.id}. The undo itself: {messages.listing(undone.changes)}."
        return self._result(Outcome(text, data={"undone": undone.id}), Lane.HOST, *undone.notes, applied=True)
