"""Judging past calls again.

Rules for what was approved again and again.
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
from sandbox.model import STRICTNESS, Action, Change, ChangeKind, Effect, Lane, Status, Verdict
from sandbox.policy import Intent, Policy, PolicyContext
from sandbox.tools.registry import Registry, validate
from sandbox.workspace.changes.rules import scene_at

_JUDGED = ("command", "cwd", "path")
"""The arguments of built-in tools whose text a policy reads."""
_HOOKS = ("claude-code", "codex", "gemini")
"""The ways in by which an agent's own tools come on record, with that agent's arguments."""
_ON_HOST = {"allowed": Action.ALLOW, "approved": Action.ASK, "declined": Action.ASK, "denied": Action.DENY}
"""What the policy had said of a host, by the outcome of a connection. Other outcomes do not come from that."""


class Judge:
    """Sets past calls, from whatever machine, in one workspace as it is today."""

    def __init__(self, workspace: str) -> None:
        scene = scene_at(workspace)
        self._scene = replace(scene, spared=cache(scene.spared), host_runs=cache(scene.host_runs))
        self._tools = Registry()
        self._judge = lru_cache(maxsize=10_000)(Policy.judge)

    def scene(self, entry: AuditedCall) -> PolicyContext:
        return replace(self._scene, cwd=self._moved(entry.cwd, entry))

    def args(self, entry: AuditedCall) -> dict[str, Any]:
        return {
            name: self._moved(value, entry) if name in _JUDGED and isinstance(value, str) else value
            for name, value in entry.args.items()
        }

    def call(self, entry: AuditedCall, policy: Policy) -> Verdict | None:
        """None for what no policy judges: an invalid call, an undo, or one that a hook could not hold to the rules."""
        if entry.verdict is None or entry.tool == "undo":
            return None
        scene = self.scene(entry)
        if entry.via in _HOOKS and entry.command is None:
            return self._agents_own(entry, entry.verdict, policy, scene)
        if entry.tool not in self._tools:
            on_host = entry.verdict["lane"] == Lane.HOST
            intent = Intent(entry.tool, Effect(entry.verdict["effect"]), on_host=on_host)
            variants = [(intent, scene), (replace(intent, needs_approval=True), scene)]
        else:
            tool = self._tools[entry.tool]
            try:
                intent = tool.intent(validate(tool, self.args(entry)), scene)
            except ToolError:
                return None
            variants = [(intent, scene), (intent, replace(scene, can_preview=False))]
        # Whether the tool needs approval, or the machine could preview, shows only in the reason on record.
        if entry.action == Action.ASK:
            verdict = self._judge(policy, *variants[1])
            if verdict.reason == entry.verdict["reason"]:
                return verdict
        return self._judge(policy, *variants[0])

    def changes(self, entry: AuditedCall, policy: Policy) -> Verdict:
        return policy.judge_changes(changes_of(entry), self.scene(entry))

    def lacks(self, entry: AuditedCall) -> bool:
        """Whether something that the policy would have read was redacted or cut."""
        judged = [entry.cwd, *(change["path"] for change in entry.changes)]
        if entry.tool in self._tools:
            if any(name in entry.args_cut for name in _JUDGED):
                return True
            judged += database.strings([entry.args.get(name) for name in _JUDGED])
        return bool(entry.paths_cut) or any(MARK in text for text in judged)

    def _agents_own(
        self, entry: AuditedCall, past: database.Record, policy: Policy, scene: PolicyContext
    ) -> Verdict | None:
        """The paths are those that the past verdict names, and the tool's first if it lies in the workspace."""
        named = []
        for part in past["parts"]:
            path = os.path.join(scene.workspace, part["text"])
            whole = part["text"] == entry.tool
            if not part["rule"] and (part["action"] == Action.DENY if whole else scene.in_scratch(path)):
                return None
            named += [path] * (not whole)
        effect = Effect(past["effect"])
        if effect is Effect.UNKNOWN:  # Only a rule binds it.
            verdict = self._judge(policy, Intent(entry.tool, effect, on_host=True), scene)
            ruled = [each for each in (verdict, *map(policy.judge_host, entry.hosts)) if each.rule]
            left = replace(verdict, action=Action.ALLOW, reason="it is left to the agent's own permissions")
            return max(ruled, key=lambda each: STRICTNESS[each.action], default=left)
        first = scene.resolve(os.path.join(scene.cwd, str(self.args(entry).get("path", "."))))
        paths = tuple(dict.fromkeys(named + [first] * scene.in_workspace(first)))
        reads, edits = ((), paths) if effect is Effect.MUTATING else (paths, ())
        return self._judge(policy, Intent(entry.tool, effect, reads=reads, edits=edits), scene)

    def _moved(self, text: str, entry: AuditedCall) -> str:
        return text.replace(entry.workspace, self._scene.workspace)


def changes_of(entry: AuditedCall) -> list[Change]:
    return [replace(Change(**change), kind=ChangeKind(change["kind"])) for change in entry.changes]


@dataclass(frozen=True, slots=True)
class Difference:
    entry: AuditedCall
    about: str
    """`call`, `changes`, or the host that the call reached for."""
    before: str
    after: Verdict


@dataclass(slots=True)
class Tally:
    unchanged: int = 0
    changed: int = 0
    uncertain: int = 0
    skipped: int = 0
    """Those that no policy judges."""
    shifts: dict[str, int] = field(default_factory=dict)


def replay(entries: Iterable[AuditedCall], policy: Policy, tally: Tally) -> Iterator[tuple[Difference, bool]]:
    """Each difference, and whether it is certain. Every call is counted in `tally`, under exactly one heading."""
    judge = Judge(policy.workspace)
    for entry in entries:
        verdict = judge.call(entry, policy)
        difference = _difference(judge, entry, policy, verdict) if verdict else None
        certain = not judge.lacks(entry)
        if entry.verdict and not certain:
            tally.uncertain += 1
        elif verdict is None:
            tally.skipped += 1
        elif difference is None:
            tally.unchanged += 1
        else:
            tally.changed += 1
            shift = f"{difference.before} -> {difference.after.action}"
            tally.shifts[shift] = tally.shifts.get(shift, 0) + 1
        if difference:
            yield difference, certain


def _difference(judge: Judge, entry: AuditedCall, policy: Policy, verdict: Verdict) -> Difference | None:
    if verdict.action != entry.action:
        return Difference(entry, "call", str(entry.action), verdict)
    if verdict.action == Action.PREVIEW and entry.command is not None and entry.changes:
        before = _on_changes(entry)
        if (after := judge.changes(entry, policy)).action != before:
            return Difference(entry, "changes", before, after)
    for reached in entry.connections:
        after = policy.judge_host(reached["host"], reached["port"])
        if after.action != _ON_HOST.get(reached["outcome"], after.action):
            return Difference(entry, reached["host"], reached["outcome"], after)
    return None


def _on_changes(entry: AuditedCall) -> str:
    """What the policy said to a preview's changes."""
    if entry.later_verdict:
        return str(entry.later_verdict["action"])
    return Action.ALLOW if entry.applied else Action.ASK if entry.status == Status.PENDING else Action.DENY


_CANDIDATES = 40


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
    """Each is tried out: it must spare `least` prompts that `policy` still raises, and none that a person declined."""
    judge = Judge(policy.workspace)
    prompts, proposed = [], Counter[tuple[Grant, ...]]()
    for prompt in _prompts(entries, judge):
        if verdict := _question(judge, prompt, policy):
            prompts.append(prompt)
            if prompt.approved and (grants := _proposal(judge, prompt, verdict)):
                proposed[grants] += prompt.approved
    found = []
    for grants, _ in proposed.most_common(_CANDIDATES):
        trial = policy.granting(as_rules(grants))
        spared = [prompt for prompt in prompts if not _question(judge, prompt, trial)]
        saved = sum(prompt.approved for prompt in spared)
        if saved >= least and not any(prompt.declined for prompt in spared):
            example = next(prompt for prompt in spared if prompt.approved)
            found.append(Suggestion(grants, saved, example.host or example.entry.subject))
    return sorted(found, key=lambda suggestion: -suggestion.saved)


def _prompts(entries: Iterable[AuditedCall], judge: Judge) -> Iterator[_Prompt]:
    alike: dict[bytes, _Prompt] = {}
    for entry in entries:
        whole = not judge.lacks(entry)  # A call that was redacted or cut can speak against a rule, but not for one.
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


def _question(judge: Judge, prompt: _Prompt, policy: Policy) -> Verdict | None:
    """The verdict on which a person would be asked, or None if nobody would be."""
    entry = prompt.entry
    verdict = policy.judge_host(prompt.host, prompt.port or None) if prompt.host else judge.call(entry, policy)
    if verdict and verdict.action == Action.PREVIEW and entry.command is not None and entry.changes:
        verdict = judge.changes(entry, policy)
    return verdict if verdict and verdict.action in (Action.PREVIEW, Action.ASK) else None


def _proposal(judge: Judge, prompt: _Prompt, verdict: Verdict) -> tuple[Grant, ...]:
    entry, scene = prompt.entry, judge.scene(prompt.entry)
    changes = () if prompt.host else tuple(changes_of(entry))
    request = Request(entry.id, scene.workspace, entry.tool, judge.args(entry), scene.cwd, verdict, changes)
    return propose(replace(request, host=prompt.host, port=prompt.port), scene.home)
