"""The last step of a call, in its eight forms.

    Run         run a tool in its lane
    RunOnView   run a command of the write lane on a view, and apply what it wrote
    Write       write the change that a file tool has drafted
    Apply       apply the changes that a preview has made
    Undo        take an earlier call back, or all since a checkpoint
    Fork        copy the files for another sandbox
    OwnChanges  show a model its own changes, or take them back
    External    let an agent's own tool run

`prepare_step` does all that needs no approval to arrive at one, and changes nothing in the workspace. Only `take` does,
and only after the record is on disk. Whether a step may be taken is for call.py to say.
"""

from __future__ import annotations

from dataclasses import replace

from sandbox.approval import Request
from sandbox.model import (
    Action,
    Effect,
    Lane,
    Result,
)
from sandbox.pipeline.decide import Decision, decide_again
from sandbox.pipeline.services import Caller, Services
from sandbox.pipeline.special_tools import ExternalTool, ForkTool, UndoTool
from sandbox.pipeline.steps.apply import Apply, Outdated
from sandbox.pipeline.steps.own_changes import OwnChanges
from sandbox.pipeline.steps.own_tool import External
from sandbox.pipeline.steps.run import Run
from sandbox.pipeline.steps.run_on_view import run_step
from sandbox.pipeline.steps.step import Step
from sandbox.pipeline.steps.undo import Fork, Undo
from sandbox.pipeline.steps.write import Write
from sandbox.pipeline.undoable import as_asked, with_undo_in_mind
from sandbox.tools.base import EditingTool
from sandbox.tools.changes import ChangesTool

__all__ = ["Apply", "External", "Outdated", "Step", "prepare_step", "resumed_step"]


def prepare_step(services: Services, caller: Caller, decision: Decision) -> Step | Result:
    """Do all that needs no approval. A preview that changed nothing is already the result."""
    tool, verdict, secrets = decision.tool, decision.verdict, services.workspace.secrets
    if isinstance(tool, ForkTool):
        return Fork(services, caller, decision)
    if isinstance(tool, UndoTool):
        return Undo(services, caller, decision)
    if isinstance(tool, ExternalTool):
        return External(services, caller, decision).propose(tool)
    if isinstance(tool, ChangesTool):
        return OwnChanges(services, caller, decision).plan()
    if verdict.action is Action.DENY:
        return Run(services, caller, decision)
    if verdict.effect is not Effect.READ_ONLY or verdict.scratch:
        secrets.refuse_masks(decision.call.args)
    if isinstance(tool, EditingTool):
        secrets.refuse_edits(decision.intent.edits)
        return Write(services, caller, decision).draft(tool)
    decision = with_undo_in_mind(services.workspace, decision)
    if decision.verdict.lane is Lane.PREVIEW:
        return Apply(services, caller, decision).run_preview()
    return run_step(services, caller, decision)


def resumed_step(services: Services, caller: Caller, decision: Decision, request: Request) -> Step:
    """The step that a deferred request was made from, as it would be now. No preview is run again."""
    if isinstance(decision.tool, ChangesTool):
        return OwnChanges(services, caller, decision).plan(request)
    if request.previewed:
        return Apply(services, caller, decision).restore(request)
    if isinstance(decision.tool, EditingTool) and decision.verdict.action is not Action.DENY:
        return Write(services, caller, decision).draft(decision.tool)
    if decision.verdict.lane is Lane.PREVIEW:
        # It was asked about because no view could be made, or before such a command was previewed at all.
        step = Apply(services, caller, decision).directly()
        if step.binding() == request.binding:
            return step
        unpreviewed = replace(decision, context=replace(decision.context, can_preview=False))
        decision = decide_again(services.workspace, unpreviewed, decision.intent)
    return run_step(services, caller, as_asked(decision, request))
