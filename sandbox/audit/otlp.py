"""The audit log as OpenTelemetry log records, in OTLP's JSON encoding: writing them, and finding the heads again.

Each record is an event whose body is the exact text that was hashed, so the chain can be checked from the collector's
copy alone. Each request ends with a small event for the chain's head, which is all that `verify` needs.
"""

from __future__ import annotations

import gzip
import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sandbox.audit import database
from sandbox.audit.database import MALFORMED, Record
from sandbox.audit.verify import Anchor
from sandbox.errors import AuditError

RECORD_EVENT, HEAD_EVENT = "sandbox.audit.record", "sandbox.audit.head"
MAX_BODY = 60_000
"""Characters in one event. A longer record goes in parts, or an agent could make one that no collector takes."""
MAX_STORED_LINE = 256 << 20
_INFO = 9
_SOURCE = ("user.name", "host.name", "sandbox.workspace")


class LogSource(NamedTuple):
    """Whose log it is. A log that replaces another has the same source, which is how it is found out."""

    user: str
    machine: str
    workspace: str

    def __str__(self) -> str:
        return f"{self.user}@{self.machine}:{self.workspace}"


def record_events(anchor: Anchor, body: str, written: float | None, kind: str | None) -> Iterator[Record]:
    parts = [body[start : start + MAX_BODY] for start in range(0, len(body), MAX_BODY)]
    for number, part in enumerate(parts, 1):
        place = {"sandbox.audit.part": number, "sandbox.audit.parts": len(parts)} if len(parts) > 1 else {}
        yield _event(RECORD_EVENT, anchor, part, written, {"sandbox.audit.kind": str(kind), **place})


def head_event(anchor: Anchor) -> Record:
    return _event(HEAD_EVENT, anchor, str(anchor), time.time(), {})


def _event(name: str, anchor: Anchor, body: str, moment: float | None, more: Mapping[str, str | int]) -> Record:
    # The name is an attribute too, as older collectors drop the field.
    facts = {"event.name": name, "sandbox.audit.record": anchor.seq, "sandbox.audit.hash": anchor.hash, **more}
    return {
        "timeUnixNano": str(int((moment or 0) * 1e9)),
        "observedTimeUnixNano": str(time.time_ns()),
        "severityNumber": _INFO,
        "eventName": name,
        "body": {"stringValue": body},
        "attributes": _attributes(facts),
    }


def _attributes(facts: Mapping[str, Any]) -> list[Record]:
    return [
        {"key": key, "value": {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}}
        for key, value in facts.items()
    ]


def export_request(source: LogSource, events: list[Record]) -> bytes:
    facts = {"service.name": "sandbox", **dict(zip(_SOURCE, map(database.storable, source), strict=True))}
    scope = {"scope": {"name": "sandbox.audit"}, "logRecords": events}
    return database.encode({"resourceLogs": [{"resource": {"attributes": _attributes(facts)}, "scopeLogs": [scope]}]})


def rejected_count(reply: bytes) -> int:
    """How many events a collector dropped from a request that it accepted."""
    try:
        return int(json.loads(reply)["partialSuccess"]["rejectedLogRecords"])
    except MALFORMED:
        return 0


def stored_heads(names: Iterable[str]) -> dict[LogSource, set[Anchor]]:
    """The heads in what a collector's `file` exporter wrote: one request a line, beside those of other programs.

    A folder stands for the files in it, as after rotation.
    """
    heads: dict[LogSource, set[Anchor]] = defaultdict(set)
    for name in map(Path, names):
        for path in sorted(each for each in name.rglob("*") if each.is_file()) if name.is_dir() else [name]:
            for number, line in enumerate(_lines(path), 1):
                try:
                    for source, anchor in _heads_in(json.loads(line) if line.strip() else {}):
                        heads[source].add(anchor)
                except (*MALFORMED, AuditError):
                    if line.endswith("\n") or number == 1:  # The collector may be in the midst of the last line.
                        raise AuditError(
                            f"{path}:{number} is not OTLP JSON. Give what a collector's `file` exporter wrote, "
                            "in its default format."
                        ) from None
    return heads


def _lines(path: Path) -> Iterator[str]:
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            while line := file.readline(MAX_STORED_LINE):
                if len(line) == MAX_STORED_LINE:
                    raise AuditError(f"{path} has a line of more than {MAX_STORED_LINE >> 20} MiB.")
                yield line
    except (OSError, EOFError) as error:
        raise AuditError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _heads_in(request: Record) -> Iterator[tuple[LogSource, Anchor]]:
    for logs in request.get("resourceLogs", ()):
        for scope in logs.get("scopeLogs", ()):
            for event in scope.get("logRecords", ()):
                if _values(event).get("event.name") == HEAD_EVENT:
                    resource = _values(logs["resource"])
                    yield LogSource(*(resource[key] for key in _SOURCE)), Anchor.parse(event["body"]["stringValue"])


def _values(holder: Record) -> Record:
    return {each["key"]: each.get("value", {}).get("stringValue") for each in holder.get("attributes", ())}
