"""One self-contained HTML page. The calls travel as JSON, and the script only ever sets them as text."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files
from string import Template

from sandbox.audit import display
from sandbox.audit.entry import AuditedCall
from sandbox.audit.filters import INVALID
from sandbox.audit.store import Record
from sandbox.audit.verify import Finding
from sandbox.text import visible


def report(entries: Sequence[AuditedCall], total: int, chains: Sequence[tuple[str, Finding]]) -> str:
    """`entries` are the latest of `total` calls, read from the named `chains`."""
    data = {
        "made": datetime.now(UTC).timestamp(),
        "total": total,
        "chains": [
            {
                "name": _line(name),
                "records": finding.records,
                "head": _line(str(finding.head)),
                "problems": [_line(problem.text) for problem in finding.problems],
            }
            for name, finding in chains
        ],
        "calls": [_call(entry) for entry in entries],
    }
    shell, style, script = (
        (files("sandbox.audit") / "page" / f"report.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    return Template(shell).substitute(
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _call(entry: AuditedCall) -> Record:
    return {
        "time": entry.time.timestamp(),
        "source": _line(display.origin(entry)),
        "tool": _line(entry.tool),
        "action": _line(entry.action or INVALID),
        "status": _line(entry.status),
        "asked": bool(entry.answers),
        "changed": bool(entry.changed_paths),
        "subject": display.brief(entry.subject, 300),
        "remark": _line(display.remark(entry)),
        "facts": [(label, _line(text)) for label, text in display.facts(entry)],
        "args": [(_line(name), visible(text)) for name, text in display.arguments(entry)],
        "diffs": [(_line(display.change_title(each, entry)), visible(each["diff"])) for each in entry.changes],
        "output": visible(entry.output_excerpt or ""),
    }


def _line(text: str) -> str:
    return visible(text, one_line=True)


def _hash(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
