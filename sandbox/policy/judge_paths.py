"""Verdicts for the file tools, for the user's own tools, and for what a preview changed."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

from sandbox.fs.paths import parents, within
from sandbox.model import NO_ACCESS, Access, Action, Change, ChangeKind, Effect, Lane, Origin, Part, Role, Verdict
from sandbox.policy.context import KERNEL_FOLDERS, Intent, PolicyContext
from sandbox.policy.merging import BUILT_IN_SOURCE, ActiveRule
from sandbox.policy.rulebook import Rulebook, strictest

_NOT_A_FILE = "is the kernel's, and no file of the root. Use bash"
_NEEDS_APPROVAL = Origin("needs_approval", BUILT_IN_SOURCE, 0)


def judge_tool(book: Rulebook, intent: Intent, context: PolicyContext) -> Verdict:
    scratch = bool(intent.edits) and all(context.in_scratch(path) for path in intent.edits)
    effect = Effect.READ_ONLY if scratch else intent.effect
    default = book.defaults[effect]
    if intent.on_host and effect is not Effect.READ_ONLY:
        default = strictest(default, book.least_if_irreversible)
    rule = book.tool_rule(intent.tool, default)
    parts = [rule.part(intent.tool, effect)] if rule else []
    if intent.needs_approval:
        action = strictest(Action.ASK, Action.ASK if rule else default)
        parts.append(Part(intent.tool, effect, action, "this tool always needs approval", _NEEDS_APPROVAL))

    files, readable, writable = [], [], []
    for path in intent.reads:
        hidden, visible = book.hiding_either(path, context), book.is_visible(path, context) or context.mounted(path)
        if hidden:
            files.append(path)
        if not visible:
            readable.append(path)
        if hidden or not visible:
            parts.append(read_part(book, path, context))
    for path in intent.edits:
        parts.append(_edit_part(book, path, context, rule))
        if context.in_workspace(path) and book.guarding(path, context):
            writable.append(path)

    if not rule and (scratch or not intent.edits):
        action = default
        if default is Action.PREVIEW:
            action = Action.ALLOW if effect is Effect.READ_ONLY and not intent.on_host else Action.ASK
        parts.append(Part(intent.tool, effect, action, explain_default(_describe(intent, effect), effect, action)))
    lane = Lane.HOST if intent.on_host else Lane.READ if effect is Effect.READ_ONLY else Lane.WRITE
    access = NO_ACCESS
    if files or readable or writable:
        access = Access(files=tuple(files), readable=tuple(readable), writable=tuple(writable))
    return book.verdict(parts, lane, access, effect=effect, scratch=scratch)


def judge_changes(
    book: Rulebook, changes: Iterable[Change], context: PolicyContext, git: Sequence[Part] = ()
) -> Verdict:
    """`git` has a part for each command of the line that changes git's state. No `edit` rule answers for those."""
    default = book.defaults[Effect.MUTATING]
    unanswered = [part for part in git if part.action is not Action.ALLOW]
    parts = []
    undecided = []
    for change in changes:
        path = os.path.join(context.workspace, change.path)
        hidden = book.hiding(path, context, change.folder)
        if hidden and change.kind is ChangeKind.CREATED and hidden.origin.file != BUILT_IN_SOURCE:
            hidden = None
        active = book.guarding(path, context, change.folder, default)
        if hidden and hidden.action is Action.DENY:
            active = hidden
        if active := active or hidden:
            parts.append(path_part(active, change.path, Effect.MUTATING))
        elif change.points_outside and default is not Action.DENY:
            reason = f"{change.path} is a link that leads out of the workspace"
            parts.append(Part(change.path, Effect.MUTATING, Action.ASK, reason))
        elif change.role is Role.GIT and git:
            continue
        elif active := book.allowed_edits.find(path, change.folder, default=default):
            parts.append(active.part(change.path, Effect.MUTATING))
        else:
            undecided.append(change)

    # A new folder needs no rule of its own if it is made to hold something that has one.
    holders = {folder for part in parts for folder in parents(part.text)} if undecided else set()
    undecided = [c for c in undecided if not (c.folder and c.kind is ChangeKind.CREATED and c.path in holders)]
    parts += unanswered or git
    if not undecided and parts:
        return book.verdict(parts)
    action = Action.ALLOW if not undecided else Action.ASK if default is Action.PREVIEW else default
    places = list(dict.fromkeys(f"changes in {c.group}/" if c.group else f"the change to {c.path}" for c in undecided))
    reason = f"no rule allows {places[0]}" if places else "nothing changed"
    if len(places) > 1:
        reason += f", or {len(places) - 1:,} more"
    if undecided and action is Action.ALLOW:
        reason = "`defaults.mutating` allows changes"
    verdict = book.verdict([*parts, Part("", Effect.MUTATING, action, reason)])
    return replace(verdict, parts=verdict.parts[:-1])


def read_part(book: Rulebook, path: str, context: PolicyContext) -> Part:
    """Judge the reading of a path that is hidden, or that lanes do not have."""
    text = name_in_workspace(path, context)
    default = book.defaults[Effect.READ_ONLY if book.is_visible(path, context) else "outside"]
    active = book.hiding_either(path, context)
    if active and active.decides(default):
        return path_part(active, text, Effect.READ_ONLY)
    if any(within(path, folder) for folder in KERNEL_FOLDERS):
        why = _NOT_A_FILE if context.private_root else "shows the host's processes or devices"
        return Part(text, Effect.READ_ONLY, Action.DENY, f"{text} {why}")
    if not active and (allowed := book.allowed_reads.find(path, True, default=default)):
        return allowed.part(text, Effect.READ_ONLY)
    return Part(
        text, Effect.READ_ONLY, default, explain_default(f"{text} is outside the workspace", "outside", default)
    )


def _edit_part(book: Rulebook, path: str, context: PolicyContext, tool_rule: ActiveRule | None) -> Part:
    text = name_in_workspace(path, context)
    if hidden := book.hiding(path, context):
        return replace(path_part(hidden, text, Effect.MUTATING), action=Action.DENY)
    if context.in_scratch(path):
        return Part(text, Effect.READ_ONLY, Action.ALLOW, f"{text} is in the sandbox's own /tmp")
    if not context.in_workspace(path):
        reason = f"{text} is outside the workspace, where nothing can be written. Use the workspace or /tmp"
        return Part(text, Effect.MUTATING, Action.DENY, f"{text} {_NOT_A_FILE}" if context.private_root else reason)
    default = book.defaults[Effect.MUTATING]
    if active := book.guarding(path, context, default=default):
        return path_part(active, text, Effect.MUTATING)
    if active := book.allowed_edits.find(path, default=default) or tool_rule:
        return active.part(text, Effect.MUTATING)
    action = Action.ASK if default is Action.PREVIEW and not book.settings.prompts else default
    return Part(text, Effect.MUTATING, action, explain_default(f"it changes {text}", Effect.MUTATING, action))


def path_part(active: ActiveRule, text: str, effect: Effect) -> Part:
    """The part for a hidden or protected path. Its reason names the path, which a rule's own reason cannot."""
    return Part(text, effect, active.action, f"{text} {guarded_by(active)}", active.origin)


def guarded_by(active: ActiveRule) -> str:
    """The end of a sentence about a path that this rule hides or protects."""
    state = "hidden" if active.rule.read else "protected"
    why = f". {active.rule.reason}" if active.rule.reason else f" by the rule `{active.origin.text}`"
    return f"is {state}{why}"


def explain_default(fact: str, key: str, action: Action) -> str:
    """The reason where a default decides. For a denial, it names the setting and says what to do."""
    if action is not Action.DENY:
        return fact
    return f"{fact}, and this policy denies that (`defaults.{key}`). Use another way, or ask the user to allow it"


def name_in_workspace(path: str, context: PolicyContext) -> str:
    """A path as people name it: from the top of the workspace where it lies there."""
    inside = within(path, context.workspace) and context.workspace != "/"
    return path[len(context.workspace) :].lstrip("/") or "." if inside else path


def _describe(intent: Intent, effect: Effect) -> str:
    if effect is Effect.READ_ONLY:
        return f"{intent.tool} changes nothing" + (" in the workspace" if intent.edits else "")
    return f"{intent.tool} runs on the host, outside the sandbox" if intent.on_host else f"{intent.tool} changes state"
