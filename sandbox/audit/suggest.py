"""Rules for what was approved again and again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from sandbox.approval.grants import as_rules
from sandbox.approval.proposals import propose
from sandbox.approval.request import Grant, Request
from sandbox.audit import store
from sandbox.audit.entry import NOBODY, AuditedCall
from sandbox.audit.replay import Judge, changes_of
from sandbox.model import Action, Verdict
from sandbox.policy import Policy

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
            key = store.encode([host, port] if host else [entry.tool, judge.args(entry), entry.cwd, paths])
            prompt = alike.setdefault(key, _Prompt(entry, host, port))
            prompt.approved += whole and answer["approved"]
            prompt.declined += not answer["approved"] and answer["channel"] != NOBODY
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
