"""Keeps the promise that whatever changed can be taken back, or else the person was told before it ran.

The write lane saves each file just before a command replaces it, for as long as the copies fit into `undo.size`. A call
is **strict** unless its prompt carried the `WARNING`: the lane refuses it any change of which no copy can be kept, so
nothing is lost. What it had done is then taken back if possible, and it is judged again as one that may lose work.
"""

from __future__ import annotations

from dataclasses import replace

from sandbox.approval import Request
from sandbox.model import NO_ACCESS, Action, Lane, Note, Result
from sandbox.pipeline.decide import Decision
from sandbox.workspace.door import Workspace

WARNING = "It may not be possible to undo this"


class CannotKeep(Exception):
    """A command needs more copies than can be kept, and the workspace is as it was. Its step must be found again."""

    def __init__(self, result: Result, note: Note) -> None:
        """`result` stands if nobody can be asked now. `note` goes with any other."""
        self.result, self.note = result, note


def with_undo_in_mind(workspace: Workspace, decision: Decision) -> Decision:
    """The decision for a command in the write lane whose changes might not be kept: preview it, or else warn."""
    verdict, intent = decision.verdict, decision.intent
    if verdict.lane is not Lane.WRITE or intent.command is None or not is_strict(decision):
        return decision
    why = workspace.logged_calls.why_not_undoable(intent.command, measure=verdict.action is Action.ASK)
    if why is None or verdict.action is Action.DENY:
        return decision
    needs_the_real_thing = intent.direct or intent.background or verdict.access != NO_ACCESS
    if verdict.action is Action.ALLOW and decision.context.can_preview and not needs_the_real_thing:
        return replace(decision, verdict=replace(verdict, action=Action.PREVIEW, lane=Lane.PREVIEW))
    asked_anyway = f"{verdict.reason.removesuffix('.')}. " if verdict.action is Action.ASK else ""
    rule = verdict.rule if asked_anyway else None
    warned = replace(verdict, action=Action.ASK, reason=f"{asked_anyway}{WARNING}: {why}", rule=rule)
    return replace(decision, verdict=warned)


def as_asked(decision: Decision, request: Request) -> Decision:
    """The decision for a deferred call. What counts is whether its prompt carried the warning."""
    if decision.verdict.action is Action.DENY or WARNING not in request.verdict.reason:
        return decision
    return replace(decision, verdict=replace(decision.verdict, action=Action.ASK, reason=request.verdict.reason))


def is_strict(decision: Decision) -> bool:
    """Not where there is nobody to tell, or the user has turned undo off."""
    policy, verdict = decision.policy, decision.verdict
    warned = verdict.action is Action.ASK and WARNING in verdict.reason
    return policy.prompts and policy.undo.size > 0 and not warned
