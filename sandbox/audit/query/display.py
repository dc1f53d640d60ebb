"""Calls as text for a terminal, as JSON lines and as CSV. In each, an agent's text stays text."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterable, Iterator
from typing import TextIO

from sandbox.approval.request import NO_CHANNEL
from sandbox.audit.database import Record
from sandbox.audit.query.audited_call import INVALID, AuditedCall
from sandbox.text import plural, size, visible

NOT_OBSERVED = "not observed"
CSV_COLUMNS = (
    *("id", "time", "user", "machine", "workspace", "repository", "branch", "run", "agent", "via", "tool", "subject"),
    *("args", "effect", "action", "reason", "rule", "rule_file", "rule_line", "policy", "approved_by"),
    *("approval_channel", "approval_seconds", "lane", "status", "exit_code", "duration", "changed_paths", "hosts"),
    *("output_bytes", "output_sha256"),
)
MAX_CELL = 32_000
"""Spreadsheets take no more in one cell."""
_COLOURS = {"ok": 32, "error": 33, "timeout": 33, "denied": 31, "interrupted": 31, "pending": 36, "running": 36}


def brief(text: str, width: int) -> str:
    """Escaped, on one line, and never wider than `width`, so that columns stay aligned."""
    shown = visible(text[: width + 1], one_line=True)
    return shown if len(shown) <= width else shown[: width - 1] + "…"


def line(entry: AuditedCall, colour: bool = False, place: bool = False) -> str:
    """One call on one line. What we know comes before what the agent wrote, which therefore cannot pose as it."""
    status = f"{entry.status} {entry.exit_code}" if entry.exit_code and entry.status == "error" else entry.status
    status = f"{brief(status, 11):<11}"
    if colour:
        status = f"\x1b[{_COLOURS.get(entry.status, 0)}m{status}\x1b[0m"
    where = f"{brief(origin(entry), 60)}  " if place else ""
    return (
        f"{entry.time.astimezone():%Y-%m-%d %H:%M:%S}  {brief(entry.id, 40)}  {where}"
        f"{brief(entry.action or INVALID, 7):<7}  {status}  {f'[{brief(summary(entry), 200)}]':<11}  "
        f"{brief(entry.tool, 40)}: {brief(entry.subject, 160)}"
    )


def summary(entry: AuditedCall) -> str:
    """What decided, who answered, and what changed."""
    return "; ".join(filter(None, (_decided(entry), _answered(entry), _effects(entry))))


def origin(entry: AuditedCall) -> str:
    return f"{entry.user}@{entry.machine}:{entry.workspace.rpartition('/')[2]}"


def _decided(entry: AuditedCall) -> str:
    if entry.rule:
        return f"{entry.rule} at {str(entry.rule_file).rpartition('/')[2]}:{entry.rule_line}"
    return entry.effect or "no verdict"


def _answered(entry: AuditedCall) -> str:
    return ", ".join(dict.fromkeys(map(_answer, entry.answers)))


def _answer(answer: Record) -> str:
    if answer["channel"] == NO_CHANNEL:
        return "not answered"
    verb = "approved" if answer["approved"] else "put off" if answer["choice"] == "later" else "declined"
    by = f" by {answer['by']}" if answer["by"] else ""
    via = f" via {answer['channel']}" if answer["channel"] else ""
    return verb + by + via


def _effects(entry: AuditedCall) -> str:
    if entry.changed_paths is None:
        return f"changes {NOT_OBSERVED}" if entry.lane or entry.changes else ""
    return f"{plural(len(entry.changed_paths) + entry.paths_cut, 'path')} changed" if entry.changed_paths else ""


def facts(entry: AuditedCall) -> list[tuple[str, str]]:
    """Labelled lines about a call, not yet escaped. A label may repeat."""
    outcome = [
        entry.status,
        "the sandbox's own fault" if entry.fault else "",
        "" if entry.exit_code is None else f"exit code {entry.exit_code}",
        f"{entry.lane} lane" if entry.lane else "",
        elapsed_text(entry.duration) if entry.duration else "",
    ]
    found = [
        ("id", entry.id),
        ("time", entry.time.astimezone().isoformat(" ", "milliseconds")),
        ("by", f"{entry.user}@{entry.machine}, via {entry.via}"),
        ("run as", entry.run_as),
        ("run", entry.run),
        ("agent", entry.agent),
        ("workspace", entry.workspace),
        ("repository", (entry.repository or "") + (f", branch {entry.branch}" if entry.branch else "")),
        ("directory", entry.cwd if entry.cwd != entry.workspace else ""),
        ("tool", entry.tool),
        *(("cut", f"{name} had {size(cut['bytes'])}, sha256 {cut['sha256']}") for name, cut in entry.args_cut.items()),
        *(_verdict("verdict", entry.verdict) if entry.verdict else [("verdict", "none: the call was invalid")]),
        *(_verdict("then", entry.later_verdict) if entry.later_verdict else []),
        ("policy", entry.policy[:12]),
        *(("answer", _answer_in_full(answer)) for answer in entry.approvals),
        ("hosts", ", ".join(entry.verdict.get("hosts", [])) if entry.verdict else ""),
        *(("connection", f"{c['host']}:{c['port']} {c['outcome']}{_by_rule(c)}") for c in entry.connections),
        ("outcome", ", ".join(filter(None, outcome))),
        *(("changed", path) for path in changed(entry)),
        *(("note", note) for note in entry.notes),
    ]
    if entry.output_bytes is not None:
        found.append(("output", f"{size(entry.output_bytes)}, sha256 {entry.output_sha256}"))
    return [(label, text) for label, text in found if text]


def changed(entry: AuditedCall) -> list[str]:
    if entry.changed_paths is None:
        return [NOT_OBSERVED]
    if not entry.changed_paths:
        return ["none"]
    return entry.changed_paths + ([f"and {entry.paths_cut:,} more"] if entry.paths_cut else [])


def change_title(change: Record, entry: AuditedCall) -> str:
    added = f"+{change['added']}" if change["added"] else ""
    removed = f"-{change['removed']}" if change["removed"] else ""
    fate = "" if entry.applied else " (proposed)" if entry.changed_paths is None else " (not applied)"
    return "  ".join([change["kind"] + fate, change["path"], *filter(None, (added, removed, change["detail"]))])


def elapsed_text(count: float) -> str:
    return f"{count * 1000:.3g} ms" if count < 0.999 else f"{count:,.1f} s"


def _verdict(label: str, verdict: Record) -> Iterator[tuple[str, str]]:
    yield label, f"{verdict['action']} ({verdict['effect']}): {verdict['reason']}"
    yield "rule", _rule(verdict["rule"]) if verdict["rule"] else "none: the policy's defaults"
    if len(verdict["parts"]) > 1:
        for part in verdict["parts"]:
            yield "part", f"{part['action']}{_by_rule(part)}: {part['text']}"
    if verdict.get("parts_cut"):
        yield "part", f"and {verdict['parts_cut']:,} more, none stricter"
    for name, given in verdict.get("access", {}).items():
        yield "access", name if given is True else f"{name}: {', '.join(map(str, given))}"


def _rule(rule: Record) -> str:
    return f"{rule['text']} ({rule['file']}:{rule['line']})"


def _by_rule(record: Record) -> str:
    return f" by {_rule(record['rule'])}" if record["rule"] else ""


def _answer_in_full(answer: Record) -> str:
    said = f": {answer['message']}" if answer["message"] else ""
    only = f", only {', '.join(answer['paths'])}" if answer.get("paths") else ""
    return f"{_answer(answer)} ({answer['choice']}{only}) after {elapsed_text(answer['waited'])}{said}"


def arguments(entry: AuditedCall) -> list[tuple[str, str]]:
    return [
        (name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for name, value in entry.args.items()
    ]


def details(entry: AuditedCall) -> str:
    """Everything on record. Text of several lines stands behind a margin, so that it cannot pose as a fact."""
    lines = [f"{label:<11} {visible(text, one_line=True)}" for label, text in facts(entry)]
    blocks = [(f"argument {name}", text) for name, text in arguments(entry)]
    blocks += [(change_title(change, entry), change["diff"]) for change in entry.changes]
    blocks += [("output", entry.output_excerpt)] if entry.output_excerpt else []
    for title, text in blocks:
        lines += ["", visible(title, one_line=True), *(f"  │ {row}" for row in visible(text).splitlines())]
    return "\n".join(lines)


def json_line(value: object) -> str:
    """ASCII only, so that nothing in it can act on a terminal."""
    return json.dumps(value).replace("\x7f", "\\u007f")


def write_csv(entries: Iterable[AuditedCall], file: TextIO) -> None:
    table = csv.writer(file, quoting=csv.QUOTE_ALL)
    table.writerow(CSV_COLUMNS)
    for entry in entries:
        values = entry.json() | {
            "subject": entry.subject,
            "args": json.dumps(entry.args, ensure_ascii=False),
            "changed_paths": "\n".join(changed(entry)),
            "hosts": "\n".join(entry.hosts),
        }
        table.writerow(_cell(values[column]) for column in CSV_COLUMNS)


def _cell(value: object) -> object:
    """An apostrophe keeps a spreadsheet from taking text for a formula."""
    if not isinstance(value, str):
        return value
    text = visible(value)
    text = text if len(text) <= MAX_CELL else text[:MAX_CELL] + "…"
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@＝＋－＠")) else text
