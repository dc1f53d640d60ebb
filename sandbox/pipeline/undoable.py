"""Keeps the promise that whatever changed can be taken back, or else the person was told before it ran.

The write lane saves each file just before a command replaces it, for as long as the copies fit into `undo.size`. A call
is **strict** unless its prompt carried a warning: the lane refuses it any change of which no copy can be kept, so
nothing is lost. What it had done is then taken back if possible, and it is judged again as one that may lose work.
"""

from __future__ import annotations

from dataclasses import replace

from sandbox.approval import Request
from sandbox.model import NO_ACCESS, Action, Effect, Lane, Note, Part, Result
from sandbox.pipeline.decide import Decision
from sandbox.workspace.door import Workspace

_WARNED = Part("", Effect.MUTATING, Action.ALLOW, "the prompt says what cannot be undone")
"""Marks a verdict whose reason has the warning. The reason itself quotes the command, and so proves nothing."""


class CannotKeep(Exception):
    """A command needs more copies than can be kept, and the workspace is as it was. Its step must be found again."""

    def __init__(self, result: Result, note: Note) -> None:
        """`result` stands if nobody can be asked now. `note` goes with any other."""
        self.result, self.note = result, note


def with_undo_in_mind(workspace: Workspace, decision: Decision) -> Decision:
    """The decision for a command in the write lane whose changes might not be kept: preview it, or else warn.

    An allowed command stays allowed on its view, so a person is asked only if something would in fact be lost.
    """
    verdict, intent = decision.verdict, decision.intent
    if verdict.lane is not Lane.WRITE or intent.command is None or not is_strict(decision):
        return decision
    why = workspace.logged_calls.why_not_undoable(intent.command, measure=verdict.action is Action.ASK)
    if why is None or verdict.action is Action.DENY:
        return decision
    needs_the_real_thing = intent.direct or intent.background or verdict.access != NO_ACCESS
    if verdict.action is Action.ALLOW and decision.context.can_preview and not needs_the_real_thing:
        return replace(decision, verdict=replace(verdict, lane=Lane.PREVIEW))
    asked_anyway = f"{verdict.reason.removesuffix('.')}. " if verdict.action is Action.ASK else ""
    rule = verdict.rule if asked_anyway else None
    warned = replace(verdict, action=Action.ASK, reason=asked_anyway + why, rule=rule, parts=(*verdict.parts, _WARNED))
    return replace(decision, verdict=warned)


def as_asked(decision: Decision, request: Request) -> Decision:
    """The decision for a deferred call. What counts is whether its prompt carried the warning."""
    if decision.verdict.action is Action.DENY or _WARNED not in request.verdict.parts:
        return decision
    return replace(decision, verdict=replace(decision.verdict, action=Action.ASK, parts=request.verdict.parts))


def is_strict(decision: Decision) -> bool:
    """Not where there is nobody to tell, or the user has turned undo off."""
    return decision.policy.prompts and decision.policy.undo.size > 0 and _WARNED not in decision.verdict.parts
