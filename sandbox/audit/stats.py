"""What was asked most, and denied most."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from statistics import median

from sandbox.audit.entry import NOBODY, AuditedCall
from sandbox.audit.filters import Filter
from sandbox.audit.reader import Logs
from sandbox.audit.store import Record
from sandbox.model import Status


@dataclass(frozen=True, slots=True)
class Stats:
    calls: int
    by_status: dict[str, int]
    by_action: dict[str, int]
    by_tool: dict[str, int]
    prompts: int
    approved: int
    median_wait: float | None
    most_asked: list[Record]
    most_denied: list[Record]


def stats(logs: Logs, wanted: Filter, top: int = 10) -> Stats:
    counts = logs.counts(wanted)
    tools, actions, statuses = Counter[str](), Counter[str](), Counter[str]()
    for (tool, action, status), count in counts.items():
        tools[tool] += count
        actions[action] += count
        statuses[status] += count
    asked, approved, denied, waits = Counter[str](), Counter[str](), Counter[tuple[str, str]](), []
    for entry in logs.entries(replace(wanted, asked=True)):
        what = topic(entry)
        for answer in entry.answers:
            asked[what] += 1
            approved[what] += answer["approved"]
            waits.append(answer["waited"])
    if statuses[Status.DENIED]:
        for entry in logs.entries(replace(wanted, statuses=(Status.DENIED,))):
            denied[topic(entry), _denier(entry)] += 1
    return Stats(
        calls=counts.total(),
        by_status=dict(statuses.most_common()),
        by_action=dict(actions.most_common()),
        by_tool=dict(tools.most_common()),
        prompts=asked.total(),
        approved=approved.total(),
        median_wait=median(waits) if waits else None,
        most_asked=[{"what": what, "count": n, "approved": approved[what]} for what, n in asked.most_common(top)],
        most_denied=[{"what": what, "count": n, "by": by} for (what, by), n in denied.most_common(top)],
    )


def topic(entry: AuditedCall) -> str:
    """What like calls have in common: the start of the command that was in question, or the tool and its path."""
    if entry.command is None:
        path = entry.args.get("path")
        return f"{entry.tool} {path}" if isinstance(path, str) else entry.tool
    first = entry.verdict or {}
    parts = [part["text"] for part in first.get("parts", ()) if part["action"] == first["action"]]
    words = (parts[0] if parts else entry.command).split(maxsplit=3)[:3]
    kept = words[:1]
    for word in words[1:]:
        if not word.replace("-", "").replace(":", "").isalpha() or word.startswith("-"):
            break
        kept.append(word)
    return " ".join(kept)


def _denier(entry: AuditedCall) -> str:
    if refusals := [answer for answer in entry.answers if not answer["approved"]]:
        return "not answered" if refusals[-1]["channel"] == NOBODY else "declined"
    return entry.rule or "defaults"
