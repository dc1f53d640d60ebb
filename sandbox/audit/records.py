"""What goes into each kind of record. Every string that an agent could have shaped passes the call's redactor."""

from __future__ import annotations

import os
from dataclasses import asdict
from typing import TYPE_CHECKING

from sandbox.audit.database import Record
from sandbox.audit.redact import Redactor, fingerprint
from sandbox.model import NO_ACCESS, STRICTNESS, Call, Change, Origin, Result, Verdict

if TYPE_CHECKING:
    from sandbox.approval import Answer

EXCERPT = 2 << 10
DIFF = 16 << 10
DIFFS = 128 << 10
"""Characters kept of the output, of one file's diff, and of all diffs of a call."""
PATHS = 10_000
PARTS = 50
_PATH = 4096


def call(call: Call, verdict: Verdict | None, workspace: str, clean: Redactor) -> Record:
    args = clean.arguments(call.args)
    cwd = workspace if call.cwd == workspace else clean.text(call.cwd, _PATH)
    path = args.get("path")
    return {
        "kind": "call",
        "id": call.id,
        "tool": clean.text(call.tool, 256),
        "args": args,
        "args_cut": clean.cut,
        "cwd": cwd,
        "path": relative(os.path.join(cwd, path), workspace) if isinstance(path, str) else "",
        "run": call.run and clean.text(call.run, 256),
        "agent": call.agent and clean.text(call.agent, 256),
        "via": call.via,
        "verdict": _verdict(verdict, clean),
    }


def approval(answer: Answer, waited: float, verdict: Verdict | None, clean: Redactor) -> Record:
    return {
        "kind": "approval",
        "choice": str(answer.choice),
        "approved": answer.approved,
        "by": clean.text(answer.by, 256),
        "channel": clean.text(answer.channel, 256),
        "message": clean.text(answer.message),
        "waited": round(waited, 3),
        "verdict": _verdict(verdict, clean),
    }


def connection(host: str, port: int, outcome: str, rule: Origin | None, clean: Redactor) -> Record:
    return {
        "kind": "connection",
        "host": clean.text(host, 512),
        "port": port,
        "outcome": clean.text(outcome),
        "rule": _rule(rule, clean),
    }


def outcome(result: Result, touched: tuple[str, ...] | None, later: Verdict | None, clean: Redactor) -> Record:
    changes = _changes(result.changes, clean) if result.changes else []
    return {
        "kind": "outcome",
        "status": str(result.status),
        "exit_code": result.exit_code,
        "lane": result.lane and str(result.lane),
        "duration": round(result.duration, 6),
        "fault": result.fault,
        "applied": result.applied,
        "changes": changes,
        "touched": None if touched is None else [clean.text(path, _PATH) for path in touched[:PATHS]],
        "paths_cut": max(0, max(len(result.changes), len(touched or ())) - PATHS),
        "output": {**fingerprint(result.output), "excerpt": clean.text(result.output, EXCERPT)},
        "notes": [clean.text(note) for note in result.notes[:PARTS]],
        "verdict": _verdict(later, clean),
    }


def relative(path: str, workspace: str) -> str:
    """Relative to the workspace if it lies inside."""
    path = os.path.normpath(path)
    return "." if path == workspace else path.removeprefix(workspace + "/")


def _verdict(verdict: Verdict | None, clean: Redactor) -> Record | None:
    if verdict is None:
        return None
    parts = verdict.parts
    if len(parts) > PARTS:
        parts = tuple(sorted(parts, key=lambda part: -STRICTNESS[part.action])[:PARTS])
    kept: Record = {
        "effect": str(verdict.effect),
        "action": str(verdict.action),
        "reason": clean.text(verdict.reason),
        "rule": _rule(verdict.rule, clean),
        "lane": str(verdict.lane),
        "parts": [
            {
                "text": clean.text(part.text, 512),
                "effect": str(part.effect),
                "action": str(part.action),
                "reason": clean.text(part.reason, 512),
                "rule": _rule(part.rule, clean),
            }
            for part in parts
        ],
    }
    if len(verdict.parts) > PARTS:
        kept["parts_cut"] = len(verdict.parts) - PARTS
    if verdict.hosts:
        kept["hosts"] = [clean.text(host, 512) for host in verdict.hosts[:PARTS]]
    if verdict.access is not NO_ACCESS:
        kept["access"] = Redactor().arguments({name: given for name, given in asdict(verdict.access).items() if given})
    return kept


def _rule(rule: Origin | None, clean: Redactor) -> Record | None:
    return None if rule is None else {"text": clean.text(rule.text), "file": rule.file, "line": rule.line}


def _changes(changes: tuple[Change, ...], clean: Redactor) -> list[Record]:
    room, kept = DIFFS, []
    for change in changes[:PATHS]:
        diff = clean.text(change.diff, min(DIFF, room)) if room >= 256 else change.diff and "[diff cut]"
        room -= len(diff)
        kept.append(
            {
                "path": clean.text(change.path, _PATH),
                "kind": str(change.kind),
                "diff": diff,
                "detail": clean.text(change.detail),
                "added": change.added,
                "removed": change.removed,
                "folder": change.folder,
                "protected": change.protected,
                "points_outside": change.points_outside,
            }
        )
    return kept
