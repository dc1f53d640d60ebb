"""Trying a policy on the calls in an audit log: which verdicts it would change, and which rules would save prompts.

A past call of a built-in tool goes through the same `decide` as a live one, in this workspace as it is today. Custom
tools and an agent's own are not at hand, so what they would do is taken from the verdict on record. Nothing runs.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any

from sandbox.approval.grants import as_rules, propose
from sandbox.approval.request import NO_CHANNEL, Grant, Request
from sandbox.audit import database
from sandbox.audit.query.audited_call import AuditedCall
from sandbox.audit.redact import MARK
from sandbox.errors import ToolError
from sandbox.model import STRICTNESS, Action, Call, Change, ChangeKind, Effect, Lane, Role, Status, Verdict
from sandbox.pipeline.decide import decide
from sandbox.policy import Intent, Policy, PolicyContext
from sandbox.policy.judge_bash import judge_previewed
from sandbox.tools.registry import Registry
from sandbox.workspace.door import Workspace
from sandbox.workspace.mounts.toolchain import mounted_under
from sandbox.workspace.policy_context import policy_context

_JUDGED = ("command", "cwd", "path", "paths")
"""The arguments of built-in tools whose text a policy reads."""
_HOOKS = ("claude-code", "codex", "gemini")
"""The ways in by which an agent's own tools come on record, with that agent's arguments."""
_ON_HOST = {"allowed": Action.ALLOW, "approved": Action.ASK, "declined": Action.ASK, "denied": Action.DENY}
"""What the policy had said of a host, by the outcome of a connection. Other outcomes do not come from that."""
MAX_CANDIDATES = 40


class _Rejudge:
    """Judges past calls, from whatever machine, as if they were made in one workspace as it is today."""

    def __init__(self, policy: Policy) -> None:
        self._workspace = Workspace(policy.workspace, policy, "auto")
        context = policy_context(self._workspace.repository, mounted=cache(mounted_under(policy)))
        self._context = replace(
            context, spared=cache(context.spared), host_runs=cache(context.host_runs), rewrites=cache(context.rewrites)
        )
        self._tools = Registry()
        self._decide = lru_cache(maxsize=10_000)(self._decide_uncached)  # Agents repeat most of their calls.

    def context(self, entry: AuditedCall) -> PolicyContext:
        return replace(self._context, cwd=self._moved_here(entry.cwd, entry))

    def args(self, entry: AuditedCall) -> dict[str, Any]:
        return entry.args | {name: self._moved_here(entry.args[name], entry) for name in _JUDGED if name in entry.args}

    def call(self, entry: AuditedCall, policy: Policy) -> Verdict | None:
        """None for what no policy judges: an invalid call, an undo, or one that a hook could not hold to the rules."""
        if entry.verdict is None or entry.tool in ("undo", "rewind", "fork"):
            return None
        if entry.via in _HOOKS and entry.command is None:
            return self._agents_own(entry, entry.verdict, policy, self.context(entry))
        # That a custom tool needs approval, or that the machine could not preview, shows only in the reason on record.
        if entry.action == Action.ASK:
            verdict = self._verdict(entry, entry.verdict, policy, must_ask=True)
            if verdict and verdict.reason == entry.verdict["reason"]:
                return verdict
        return self._verdict(entry, entry.verdict, policy, must_ask=False)

    def _verdict(self, entry: AuditedCall, past: database.Record, policy: Policy, must_ask: bool) -> Verdict | None:
        context = self.context(entry)
        if entry.tool in self._tools:
            args = database.encode(self.args(entry))
            return self._decide(policy, entry.tool, args, replace(context, can_preview=not must_ask))
        intent = Intent(entry.tool, Effect(past["effect"]), on_host=past["lane"] == Lane.HOST, needs_approval=must_ask)
        return policy.judge(intent, context)

    def _decide_uncached(self, policy: Policy, tool: str, args: bytes, context: PolicyContext) -> Verdict | None:
        call = Call("", tool, database.decode(args), context.cwd)
        try:
            return decide(self._workspace, policy, call, self._tools[tool], context).verdict
        except ToolError:
            return None

    def changes(self, entry: AuditedCall, policy: Policy) -> Verdict:
        context, args = self.context(entry), self.args(entry)
        command = args.get("command") if entry.command is not None else None
        intent = Intent(
            entry.tool, Effect.UNKNOWN, command, context.resolve(os.path.join(context.cwd, args.get("cwd") or "."))
        )
        return judge_previewed(policy.book, intent, _changes_of(entry), context)

    def is_incomplete(self, entry: AuditedCall) -> bool:
        """Whether something that the policy would have read was redacted or cut."""
        judged = [entry.cwd, *(change["path"] for change in entry.changes)]
        if entry.tool in self._tools:
            if any(name.partition(".")[0] in _JUDGED for name in entry.args_cut):
                return True
            judged += database.strings([entry.args.get(name) for name in _JUDGED])
        return bool(entry.paths_cut) or any(MARK in text for text in judged)

    def _agents_own(
        self, entry: AuditedCall, past: database.Record, policy: Policy, context: PolicyContext
    ) -> Verdict | None:
        """Judge an agent's own tool by the paths in its past verdict, and by `path` if that is in the workspace."""
        named = []
        for part in past["parts"]:
            path = os.path.join(context.workspace, part["text"])
            whole = part["text"] == entry.tool
            if not part["rule"] and (part["action"] == Action.DENY if whole else context.in_scratch(path)):
                return None
            if not whole:
                named.append(path)
        effect = Effect(past["effect"])
        if effect is Effect.UNKNOWN:  # Such a tool is stopped only by a rule that names it or its host.
            verdict = policy.judge(Intent(entry.tool, effect, on_host=True), context)
            ruled = [each for each in (verdict, *map(policy.judge_host, entry.hosts)) if each.rule]
            left = replace(verdict, action=Action.ALLOW, reason="it is left to the agent's own permissions")
            return max(ruled, key=lambda each: STRICTNESS[each.action], default=left)
        first = context.resolve(os.path.join(context.cwd, str(self.args(entry).get("path", "."))))
        if context.in_workspace(first):
            named.append(first)
        paths = tuple(dict.fromkeys(named))
        reads, edits = ((), paths) if effect is Effect.MUTATING else (paths, ())
        return policy.judge(Intent(entry.tool, effect, reads=reads, edits=edits), context)

    def _moved_here(self, value: Any, entry: AuditedCall) -> Any:
        """An argument with this workspace's path in place of the one that the call was made in."""
        if isinstance(value, list):
            return [self._moved_here(item, entry) for item in value]
        return value.replace(entry.workspace, self._context.workspace) if isinstance(value, str) else value


def _changes_of(entry: AuditedCall) -> list[Change]:
    changes = (Change(**change) for change in entry.changes)
    return [replace(change, kind=ChangeKind(change.kind), role=Role(change.role)) for change in changes]


@dataclass(frozen=True, slots=True)
class Difference:
    entry: AuditedCall
    about: str
    """`call`, `changes`, or the host that the call connected to."""
    before: str
    after: Verdict


@dataclass(slots=True)
class ReplayCounts:
    unchanged: int = 0
    changed: int = 0
    uncertain: int = 0
    skipped: int = 0
    """Those that no policy judges."""
    shifts: dict[str, int] = field(default_factory=dict)


def replay(entries: Iterable[AuditedCall], policy: Policy, counts: ReplayCounts) -> Iterator[tuple[Difference, bool]]:
    """Each difference, and whether it is certain. Every call is counted in `counts`, under exactly one heading."""
    judge = _Rejudge(policy)
    for entry in entries:
        verdict = judge.call(entry, policy)
        difference = _difference(judge, entry, policy, verdict) if verdict else None
        certain = not judge.is_incomplete(entry)
        if entry.verdict and not certain:
            counts.uncertain += 1
        elif verdict is None:
            counts.skipped += 1
        elif difference is None:
            counts.unchanged += 1
        else:
            counts.changed += 1
            shift = f"{difference.before} -> {difference.after.action}"
            counts.shifts[shift] = counts.shifts.get(shift, 0) + 1
        if difference:
            yield difference, certain


def _difference(judge: _Rejudge, entry: AuditedCall, policy: Policy, verdict: Verdict) -> Difference | None:
    if verdict.action != entry.action:
        return Difference(entry, "call", str(entry.action), verdict)
    if verdict.action == Action.PREVIEW and entry.command is not None and entry.changes:
        before = _on_changes(entry)
        if (after := judge.changes(entry, policy)).action != before:
            return Difference(entry, "changes", before, after)
    for connection in entry.connections:
        after = policy.judge_host(connection["host"], connection["port"])
        if after.action != _ON_HOST.get(connection["outcome"], after.action):
            return Difference(entry, connection["host"], connection["outcome"], after)
    return None


def _on_changes(entry: AuditedCall) -> str:
    """What the policy said to a preview's changes."""
    if entry.later_verdict:
        return str(entry.later_verdict["action"])
    return Action.ALLOW if entry.applied else Action.ASK if entry.status == Status.PENDING else Action.DENY


@dataclass(frozen=True, slots=True)
class Suggestion:
    grants: tuple[Grant, ...]
    saved: int
    """Prompts that these rules alone would have spared."""
    example: str


@dataclass(slots=True)
class _Prompt:
    """One question, however often it was put."""

    entry: AuditedCall
    host: str = ""
    port: int = 0
    approved: int = 0
    declined: int = 0


def suggest(entries: Iterable[AuditedCall], policy: Policy, least: int = 2) -> list[Suggestion]:
    """Rules for what was approved again and again.

    Each is tried out: it must spare `least` prompts that `policy` still raises, and none that a person declined.
    """
    judge = _Rejudge(policy)
    prompts, proposed = [], Counter[tuple[Grant, ...]]()
    for prompt in _prompts(entries, judge):
        if verdict := _question(judge, prompt, policy):
            prompts.append(prompt)
            if prompt.approved and (grants := _proposal(judge, prompt, verdict)):
                proposed[grants] += prompt.approved
    found = []
    for grants, _ in proposed.most_common(MAX_CANDIDATES):
        trial = policy.granting(as_rules(grants))
        spared = [prompt for prompt in prompts if not _question(judge, prompt, trial)]
        saved = sum(prompt.approved for prompt in spared)
        if saved >= least and not any(prompt.declined for prompt in spared):
            example = next(prompt for prompt in spared if prompt.approved)
            found.append(Suggestion(grants, saved, example.host or example.entry.subject))
    return sorted(found, key=lambda suggestion: -suggestion.saved)


def _prompts(entries: Iterable[AuditedCall], judge: _Rejudge) -> Iterator[_Prompt]:
    alike: dict[bytes, _Prompt] = {}
    for entry in entries:
        whole = not judge.is_incomplete(
            entry
        )  # A call that was redacted or cut can speak against a rule, but not for one.
        entry = replace(entry, output_excerpt=None, changes=[change | {"diff": ""} for change in entry.changes])
        for answer in entry.answers:
            verdict = answer["verdict"]
            host = verdict["hosts"][0] if verdict and verdict != entry.verdict and verdict.get("hosts") else ""
            port = next((each["port"] for each in entry.connections if each["host"] == host), 0)
            paths = [(change["path"], change["kind"]) for change in entry.changes]
            key = database.encode([host, port] if host else [entry.tool, judge.args(entry), entry.cwd, paths])
            prompt = alike.setdefault(key, _Prompt(entry, host, port))
            prompt.approved += whole and answer["approved"]
            prompt.declined += not answer["approved"] and answer["channel"] != NO_CHANNEL
    return iter(alike.values())


def _question(judge: _Rejudge, prompt: _Prompt, policy: Policy) -> Verdict | None:
    """The verdict on which a person would be asked, or None if nobody would be."""
    entry = prompt.entry
    verdict = policy.judge_host(prompt.host, prompt.port or None) if prompt.host else judge.call(entry, policy)
    if verdict and verdict.action == Action.PREVIEW and entry.command is not None and entry.changes:
        verdict = judge.changes(entry, policy)
    return verdict if verdict and verdict.action in (Action.PREVIEW, Action.ASK) else None


def _proposal(judge: _Rejudge, prompt: _Prompt, verdict: Verdict) -> tuple[Grant, ...]:
    entry, context = prompt.entry, judge.context(prompt.entry)
    changes = () if prompt.host else tuple(_changes_of(entry))
    request = Request(entry.id, context.workspace, entry.tool, judge.args(entry), context.cwd, verdict, changes)
    return propose(replace(request, host=prompt.host, port=prompt.port), context.home)
