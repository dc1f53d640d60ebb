"""Many calls at a glance: what was asked most and denied most, and the HTML report."""

from __future__ import annotations

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.resources import files
from statistics import median
from string import Template

from sandbox.approval.request import NO_CHANNEL
from sandbox.audit.database import Record
from sandbox.audit.query import display
from sandbox.audit.query.audited_call import INVALID, AuditedCall
from sandbox.audit.query.filters import Filter
from sandbox.audit.query.logs import Logs
from sandbox.audit.verify import Verification
from sandbox.model import Status
from sandbox.text import visible


@dataclass(frozen=True, slots=True)
class CallStats:
    calls: int
    by_status: dict[str, int]
    by_action: dict[str, int]
    by_tool: dict[str, int]
    prompts: int
    approved: int
    median_wait: float | None
    most_asked: list[Record]
    most_denied: list[Record]


def call_stats(logs: Logs, wanted: Filter, top: int = 10) -> CallStats:
    counts = logs.counts(wanted)
    tools, actions, statuses = Counter[str](), Counter[str](), Counter[str]()
    for (tool, action, status), count in counts.items():
        tools[tool] += count
        actions[action] += count
        statuses[status] += count
    asked, approved, denied, waits = Counter[str](), Counter[str](), Counter[tuple[str, str]](), []
    for entry in logs.entries(replace(wanted, asked=True)):
        what = _topic(entry)
        for answer in entry.answers:
            asked[what] += 1
            approved[what] += answer["approved"]
            waits.append(answer["waited"])
    if statuses[Status.DENIED]:
        for entry in logs.entries(replace(wanted, statuses=(Status.DENIED,))):
            denied[_topic(entry), _denied_by(entry)] += 1
    return CallStats(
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


def _topic(entry: AuditedCall) -> str:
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


def _denied_by(entry: AuditedCall) -> str:
    if refusals := [answer for answer in entry.answers if not answer["approved"]]:
        return "not answered" if refusals[-1]["channel"] == NO_CHANNEL else "declined"
    return entry.rule or "defaults"


def html_report(entries: Sequence[AuditedCall], total: int, chains: Sequence[tuple[str, Verification]]) -> str:
    """One self-contained page. `entries` are the latest of `total` calls, read from the named `chains`.

    The calls are embedded as JSON, and the page's script only ever sets them as text.
    """
    data = {
        "made": datetime.now(UTC).timestamp(),
        "total": total,
        "chains": [
            {
                "name": _line(name),
                "records": verification.records,
                "head": _line(str(verification.head)),
                "problems": [_line(problem.text) for problem in verification.problems],
            }
            for name, verification in chains
        ],
        "calls": [page_data(entry) for entry in entries],
    }
    shell, style, script = _read("report.html"), _read("calls.css", "report.css"), _read("calls.js", "report.js")
    return Template(shell).substitute(
        style=style,
        script=script,
        style_hash=_csp_hash(style),
        script_hash=_csp_hash(script),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _read(*names: str) -> str:
    return "".join((files("sandbox.audit.query") / "page" / name).read_text("utf-8") for name in names)


def page_data(entry: AuditedCall) -> Record:
    """One call as `page/calls.js` shows it, in the report and on the web page."""
    return {
        "id": _line(entry.id),
        "time": entry.time.timestamp(),
        "source": _line(display.origin(entry)),
        "tool": _line(entry.tool),
        "action": _line(entry.action or INVALID),
        "status": _line(entry.status),
        "asked": bool(entry.answers),
        "changed": bool(entry.changed_paths),
        "subject": display.brief(entry.subject, 300),
        "remark": _line(display.summary(entry)),
        "facts": [(label, _line(text)) for label, text in display.facts(entry)],
        "args": [(_line(name), visible(text)) for name, text in display.arguments(entry)],
        "diffs": [(_line(display.change_title(each, entry)), visible(each["diff"])) for each in entry.changes],
        "output": visible(entry.output_excerpt or ""),
    }


def _line(text: str) -> str:
    return visible(text, one_line=True)


def _csp_hash(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
