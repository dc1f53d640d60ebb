"""One call as readers see it: all its records folded into one value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Any

from sandbox.audit.database import INTERRUPTED, RUNNING, Record, encode
from sandbox.model import Effect, Lane, Status

STATUSES = (*map(str, Status), RUNNING, INTERRUPTED)
INVALID = "invalid"
"""Stands for the action of a call that got no verdict."""


@dataclass(frozen=True, slots=True)
class AuditedCall:
    """The field names are the keys of `audit log --json`."""

    id: str
    time: datetime
    tool: str
    args: dict[str, Any]
    effect: str | None
    action: str | None
    """The verdict on the call itself. None if the call was invalid."""
    reason: str | None
    rule: str | None
    """The rule behind the final verdict, on the call or on its changes. None where `defaults` decided."""
    rule_file: str | None
    rule_line: int | None
    status: str
    exit_code: int | None
    duration: float | None
    lane: str | None
    approved_by: str | None
    approval_channel: str | None
    approval_seconds: float | None
    changed_paths: list[str] | None
    """What changed in the workspace. None if that was not observed."""
    changes: list[Record]
    """With diffs. They were only proposed unless `applied`."""
    applied: bool
    paths_cut: int
    hosts: list[str]
    output_bytes: int | None
    output_sha256: str | None
    output_excerpt: str | None
    notes: list[str]
    fault: bool
    user: str
    machine: str
    workspace: str
    repository: str | None
    branch: str | None
    cwd: str
    run: str
    agent: str
    via: str
    run_as: str
    """The user of a private root that the call named, if any."""
    policy: str
    args_cut: dict[str, Record]
    verdict: Record | None
    later_verdict: Record | None
    approvals: list[Record]
    connections: list[Record]
    record: int

    def json(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _FIELDS}
        return values | {"time": self.time.isoformat(timespec="milliseconds")}

    @property
    def command(self) -> str | None:
        command = self.args.get("command") if self.tool == "bash" else None
        return command if isinstance(command, str) else None

    @property
    def subject(self) -> str:
        """The arguments in brief."""
        if self.command is not None:
            return self.command
        if self.tool in ("undo", "rewind") and self.status == Status.OK:  # Its argument may be a prefix, or nothing.
            return (self.output_excerpt or "").partition(". ")[0]
        named = [value for key in ("pattern", "path") if isinstance(value := self.args.get(key), str)]
        return " in ".join(named) or (encode(self.args).decode() if self.args else "")

    @property
    def answers(self) -> list[Record]:
        """One for each prompt. Putting a question off is no answer."""
        return [approval for approval in self.approvals if approval["choice"] != "later"]


_FIELDS = tuple(field.name for field in fields(AuditedCall))


def fold(records: Sequence[Record], unfinished: str | None) -> AuditedCall:
    """One call from its records. `unfinished` is the status to show if it has no outcome yet."""
    call, verdict = records[0], records[0]["verdict"]
    approvals, connections, outcomes, afterwards = (
        [_for_readers(record) for record in records if record["kind"] == kind]
        for kind in ("approval", "connection", "outcome", "changes")
    )
    outcome = outcomes[-1] if outcomes and not unfinished else {}
    output = outcome.get("output", {})
    later = _later_verdict(approvals, outcomes, verdict)
    rule = (later and later["rule"]) or (verdict and verdict["rule"]) or {}
    answers = [approval for approval in approvals if approval["choice"] != "later"]
    approval = next((answer for answer in answers if answer["approved"]), {})
    changes: list[Record] = next((each["changes"] for each in reversed(outcomes) if each["changes"]), [])
    changed_paths = _changed_paths(outcome, changes, verdict)
    if late := [change for each in afterwards for change in each["changes"]]:
        changes = [*changes, *late] if outcome.get("applied") else late
        changed_paths = list(dict.fromkeys([*(changed_paths or ()), *(change["path"] for change in late)]))
    named = verdict.get("hosts", []) if verdict else []
    return AuditedCall(
        id=call["id"],
        time=_time_of(call),
        tool=call["tool"],
        args=dict(call["args"]),
        effect=verdict and verdict["effect"],
        action=verdict and verdict["action"],
        reason=verdict and (later or verdict)["reason"],
        rule=rule.get("text"),
        rule_file=rule.get("file"),
        rule_line=rule.get("line"),
        status=unfinished or outcome["status"],
        exit_code=outcome.get("exit_code"),
        duration=outcome.get("duration"),
        lane=outcome.get("lane"),
        approved_by=approval.get("by"),
        approval_channel=approval.get("channel"),
        approval_seconds=sum(each["waited"] for each in approvals) if approvals else None,
        changed_paths=changed_paths,
        changes=changes,
        applied=bool(late) or outcome.get("applied", False),
        paths_cut=sum(each.get("paths_cut", 0) for each in (outcome, *afterwards)),
        hosts=list(dict.fromkeys([*named, *(each["host"] for each in connections)])),
        output_bytes=output.get("bytes"),
        output_sha256=output.get("sha256"),
        output_excerpt=output.get("excerpt"),
        notes=outcome.get("notes", []),
        fault=outcome.get("fault", False),
        user=call["user"],
        machine=call["machine"],
        workspace=call["workspace"],
        repository=call["repository"],
        branch=call["branch"],
        cwd=call["cwd"],
        run=call["run"],
        agent=call["agent"],
        via=call["via"],
        run_as=call.get("run_as", ""),
        policy=call["policy"],
        args_cut=call["args_cut"],
        verdict=verdict,
        later_verdict=later,
        approvals=approvals,
        connections=connections,
        record=call["seq"],
    )


def _time_of(record: Record) -> datetime:
    return datetime.fromtimestamp(record["time"], UTC)


def _for_readers(record: Record) -> Record:
    kept = {key: value for key, value in record.items() if key not in ("kind", "of", "seq", "writer", "late")}
    return kept | {"time": _time_of(record).isoformat(timespec="milliseconds")}


def _later_verdict(approvals: list[Record], outcomes: list[Record], first: Record | None) -> Record | None:
    """The verdict on a preview's changes, or on a host that came up while the call ran."""
    verdicts = (record["verdict"] for record in (*reversed(outcomes), *reversed(approvals)))
    return next((verdict for verdict in verdicts if verdict and verdict != first), None)


def _changed_paths(outcome: Record, changes: list[Record], verdict: Record | None) -> list[str] | None:
    """None if it is not known. The list is empty only where the call could not write, or was seen not to."""
    if not outcome:
        return [] if verdict is None or verdict["lane"] == Lane.READ else None
    if outcome["lane"] is None:  # it never ran, failed on the way, or was left to the agent's own tool
        harmless = verdict is None or verdict["effect"] == Effect.READ_ONLY
        refused = outcome["status"] in (Status.DENIED, Status.PENDING)
        return [] if harmless or refused or (outcome["status"] != Status.OK and outcome["touched"] == []) else None
    applied = [change["path"] for change in changes] if outcome["applied"] else []
    if applied or outcome["touched"] is not None:
        return list(dict.fromkeys(applied + (outcome["touched"] or [])))
    return [] if outcome["lane"] in (Lane.READ, Lane.PREVIEW) else None
