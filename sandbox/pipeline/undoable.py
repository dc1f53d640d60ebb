"""Keeps the promise that whatever changed can be taken back, or else the person was told before it ran.

The write lane saves each file just before a command replaces it, for as long as the copies fit into `undo.size`. A call
is **strict** unless its prompt carried a warning: the lane refuses it any change of which no copy can be kept, so
nothing is lost. What it had done is then taken back if possible, and it is judged again as one that may lose work.

Where lanes cannot save files, the command runs on a view instead (`workspace/write_views.py`).
"""

from __future__ import annotations

from dataclasses import replace

from sandbox.approval import Request
from sandbox.model import NO_ACCESS, Action, Effect, Lane, Note, Part, Result
from sandbox.pipeline.decide import Decision
from sandbox.workspace.door import Workspace

_WARNED = Part("", Effect.MUTATING, Action.ALLOW, "the prompt says what cannot be undone")
"""Marks a verdict whose reason has the warning. The reason itself quotes the command, and so proves nothing."""
_NO_COPIES = "What it changes cannot be undone, as the lanes here cannot save a file before a command writes it"
_MAY_BE_TOO_LARGE = "If it replaces more than `undo.size`, the rest cannot be undone"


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
    logged = workspace.logged_calls
    uncopied = not (logged.lanes_can_log or needs_a_view(workspace, decision))
    why = _NO_COPIES if uncopied else logged.why_too_large(intent.command, measure=verdict.action is Action.ASK)
    if intent.command in workspace.write_views.failed and not uncopied:
        why = why or _MAY_BE_TOO_LARGE
    if why is None or verdict.action is Action.DENY:
        return decision
    needs_the_real_thing = uncopied or intent.direct or intent.background or verdict.access != NO_ACCESS
    if verdict.action is Action.ALLOW and decision.context.can_preview and not needs_the_real_thing:
        return replace(decision, verdict=replace(verdict, lane=Lane.PREVIEW))
    asked_anyway = f"{verdict.reason.removesuffix('.')}. " if verdict.action is Action.ASK else ""
    rule = verdict.rule if asked_anyway else None
    warned = replace(verdict, action=Action.ASK, reason=asked_anyway + why, rule=rule, parts=(*verdict.parts, _WARNED))
    return replace(decision, verdict=warned)


def needs_a_view(workspace: Workspace, decision: Decision) -> bool:
    """Whether a command of the write lane gets a view: since its mounts would not hold, or for the sake of undo."""
    verdict, command, policy = decision.verdict, decision.intent.command, decision.policy
    if verdict.lane is not Lane.WRITE or verdict.action is Action.DENY or command is None or workspace.root:
        return False
    wants_undo = policy.prompts and policy.undo.size > 0 and command not in workspace.write_views.failed
    if (
        not workspace.lanes.backend.on_this_kernel
        and starts_a_job(decision)
        and workspace.views.bases.why_unavailable()
    ):
        wants_undo = False  # With no base, a view loses any file that the host replaces, and the job then has to stop.
    needed = (wants_undo and not workspace.logged_calls.lanes_can_log) or workspace.mounts.why_unguarded()
    return bool(needed) and decision.context.can_preview and workspace.views.why_unavailable() is None


def starts_a_job(decision: Decision) -> bool:
    """As far as the call shows. A program can still leave a process of its own behind."""
    return decision.intent.background or any(command.background for command in decision.commands_if_it_has("&"))


def as_asked(decision: Decision, request: Request) -> Decision:
    """The decision for a deferred call. What counts is whether its prompt carried the warning."""
    if decision.verdict.action is Action.DENY or _WARNED not in request.verdict.parts:
        return decision
    return replace(decision, verdict=replace(decision.verdict, action=Action.ASK, parts=request.verdict.parts))


def is_strict(decision: Decision) -> bool:
    """Not where there is nobody to tell, or the user has turned undo off."""
    return decision.policy.prompts and decision.policy.undo.size > 0 and _WARNED not in decision.verdict.parts
