"""A workspace's history as people and models read it: the stored changes and checkpoints, with the calls behind them.

The change store knows a call only by its id. What the call was comes from the audit log, where it is already redacted.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from sandbox.audit import database
from sandbox.audit.redact import Redactor
from sandbox.errors import AuditError, SandboxError
from sandbox.model import Change, Effect
from sandbox.summary import summarise
from sandbox.text import shortened, visible
from sandbox.workspace.changes.history import (
    APPLIED,
    DIRECT,
    MAX_NAME,
    MAX_RECORDS,
    REWIND,
    UNDO,
    ChangeHistory,
    still_standing,
)
from sandbox.workspace.door import Workspace
from sandbox.workspace.root_history import CHECKPOINT as CHECKPOINT
from sandbox.workspace.root_history import RootHistory

CHANGE = "change"
_LATEST_CALLS = (
    "SELECT time, body FROM calls JOIN records USING (seq) WHERE status NOT IN ('denied', 'pending')"
    " AND tool NOT IN ('undo', 'rewind', 'fork') ORDER BY seq DESC LIMIT ?"
)
_CALLS = "SELECT body FROM calls JOIN records USING (seq) WHERE id IN (SELECT value FROM json_each(?))"


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """A checkpoint, or changes that were made. A job has an entry for each stretch between checkpoints."""

    id: str
    """Of the checkpoint, or of the call in the audit log."""
    kind: str
    """`checkpoint`, `change`, `undo` or `rewind`."""
    time: float
    """Seconds since the epoch."""
    tool: str
    summary: str
    """The checkpoint's name, the call's command or path, or what was taken back."""
    run: str
    changes: tuple[Change, ...] = ()
    undone: bool = False

    def line(self) -> str:
        """One line of text, safe for a terminal."""
        changed = "; ".join(summarise(self.changes).lines()) + (" (undone)" if self.undone else "")
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.time))
        text = f"{self.id}  {when}  {self.tool or self.kind:<10}  {shortened(self.summary, 60)}"
        return visible(f"{text}  [{shortened(changed, 120)}]" if changed else text.rstrip(), one_line=True)


class RecordedCall(NamedTuple):
    tool: str = ""
    summary: str = ""
    run: str = ""


def entries(history: ChangeHistory) -> list[HistoryEntry]:
    """Oldest first. A call that ran with no copies kept is listed with no changes."""
    records = sorted(past for past in (*history.done(), *history.ran_directly()) if past.changed)
    standing, calls = set(still_standing(records)), calls_on_record(history.workspace, {past.id for past in records})
    found = [HistoryEntry(c.id, CHECKPOINT, c.time, "", c.name or "", c.run) for c in history.checkpoints()]
    for past in records:
        tool, summary, run = calls.get(past.id, RecordedCall())
        record = None
        if past.state != DIRECT and (record := history.load(past)) is None:
            continue  # It has just been pruned.
        if record and record.state != APPLIED:
            summary = f"{'took back' if record.state == UNDO else 'went back to'} {record.target}"
        kind, changes = past.state if past.state in (UNDO, REWIND) else CHANGE, record.changes if record else ()
        found.append(HistoryEntry(past.id, kind, past.time / 1e9, tool, summary, run, changes, past not in standing))
    return sorted(found, key=lambda entry: entry.time)


def root_entries(history: RootHistory, workspace: str) -> list[HistoryEntry]:
    """For a private root, oldest first. Its calls are those that may have written, and are listed with no changes."""
    points = {point.id: point for point in history.points()}
    found = [
        HistoryEntry(p.id, p.kind, p.time, "" if p.kind == CHECKPOINT else p.kind, p.summary, p.run, p.changes)
        for p in points.values()
    ]
    with suppress(AuditError), database.LogFile(database.log_path(workspace)) as log, log.reading():
        for began, body in log.db.execute(_LATEST_CALLS, [MAX_RECORDS]):
            call = database.decode(body)
            if call["verdict"] and call["verdict"]["effect"] != Effect.READ_ONLY:
                found.append(HistoryEntry(call["id"], CHANGE, began, *_recorded(call)))
    newest_first, back_to = sorted(found, key=lambda entry: -entry.time), math.inf
    for index, entry in enumerate(newest_first):
        if entry.time >= back_to:
            newest_first[index] = replace(entry, undone=entry.kind != CHECKPOINT)
        elif entry.kind in (UNDO, REWIND):
            back_to = points[entry.id].moment
    return newest_first[::-1]


def checkpoint_name(workspace: Workspace, name: str | None) -> str | None:
    """Raises `SandboxError` for a name that is no text. A long one is cut, since it may be a user's whole message."""
    if name is not None and not isinstance(name, str):
        raise SandboxError(f"A checkpoint's name must be text, not {type(name).__name__}.")
    if name:
        # Finding the secrets takes a scan. A name that is kept whole can as well be masked when it is shown.
        masking = workspace.secrets.refresh() if len(name) > MAX_NAME else workspace.secrets.masking
        name = shortened(Redactor(masking.text).text(name), MAX_NAME)
    return name or None


def calls_on_record(workspace: str, ids: Collection[str]) -> dict[str, RecordedCall]:
    """Those of some calls that the audit log still has."""
    found = {}
    with suppress(AuditError), database.LogFile(database.log_path(workspace)) as log, log.reading():
        for (body,) in log.db.execute(_CALLS, [json.dumps(list(ids))]):
            call = database.decode(body)
            found[call["id"]] = _recorded(call)
    return found


def _recorded(call: database.Record) -> RecordedCall:
    subject = call["args"].get("command") or call["path"] or next(database.strings(call["args"]), "")
    return RecordedCall(call["tool"], shortened(str(subject), MAX_NAME), call["run"])
