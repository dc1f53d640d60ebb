"""What the model is told about a call: each message says what happened and what to do next."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sandbox.approval import Answer
from sandbox.errors import ToolDenied, ToolError
from sandbox.model import PHRASES, Change, Note, Remedy, Result, Role, Status, Verdict
from sandbox.summary import summarise
from sandbox.text import plural
from sandbox.tools.base import Outcome
from sandbox.workspace.changes.change_store import IRREVERSIBLE

CANCELLED = "The call was cancelled."
NEVER_ASKS = "It needs approval, and this policy never asks."
NOT_ANSWERED = "It needs approval, and got no answer."
NOT_WHAT_WAS_APPROVED = "Not run: the call would no longer do exactly what was approved. Make it again."
NO_PART = "The user approved only some of them, and those cannot be applied without the others."
GIT_NEEDS_THE_WORKSPACE = "git could not do this in a preview, so it would run on the real workspace"
MASKED = Note("[masked: NAME] stands for a secret. Files and commands have the real value, so never write the mask.")
RAN_AGAIN = Note("Another call changed the same files first, so the command was run again on top of that.")
RAN_DIRECTLY = Note("The user dropped the preview, and had the command run again on the real workspace.")
READ_AGAIN = Note(
    "The first try needed a temporary write. The command ran again on a copy, with the last output above."
)
_CACHE = re.compile(r"/(__pycache__|\.cache|\.vite[\w-]*)/")
_DECLINED = "The user declined. Do not try the same thing another way."


def worded(notes: Iterable[Note], phrases: Mapping[Remedy, str]) -> tuple[str, ...]:
    return tuple(note.worded(phrases) for note in notes)


def outcome_of(error: ToolError, phrases: Mapping[Remedy, str]) -> Outcome:
    status = Status.DENIED if isinstance(error, ToolDenied) else Status.ERROR
    return Outcome(Note(str(error), error.remedy).worded(phrases), status, dict(error.data))


def with_notes(text: str, notes: Sequence[str]) -> str:
    if not notes:
        return text
    lines = [text.removesuffix("\n")] if text else []
    return "\n".join([*lines, *(f"[sandbox: {note}]" for note in notes)])


def noted(result: Result, notes: Iterable[Note], phrases: Mapping[Remedy, str] = PHRASES, **fields: Any) -> Result:
    """The result with further notes, for the model and for programs alike."""
    more = worded(notes, phrases)
    return replace(result, output=with_notes(result.output, more), notes=result.notes + more, **fields)


def without_middle(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    head, tail = most - most // 2, most // 2
    cut = f"[sandbox: {plural(len(text) - most, 'character')} cut here. Ask for less at a time.]"
    return f"{text[:head]}\n{cut}\n{text[len(text) - tail :]}"


def denied(verdict: Verdict) -> str:
    rule = f" Rule: {verdict.rule}." if verdict.rule else ""
    return f"Denied by the policy. {_sentence(verdict.reason)}{rule}"


def declined(verdict: Verdict, answer: Answer) -> str:
    said = _sentence(answer.message) or _DECLINED
    return f"Not approved. {said} (Why it was asked: {verdict.reason.removesuffix('.')}.)"


def host_declined(host: str, answer: Answer) -> str:
    if not answer.message:
        return _DECLINED
    return f"Not approved. {_sentence(answer.message)} The user can allow `host: {host}` in the policy."


def waiting(call_id: str, verdict: Verdict, served: bool = False) -> str:
    """The user of a `served` sandbox has no terminal on its machine."""
    who = f"The user can answer with `sandbox approve {call_id}` or `sandbox reject {call_id}`."
    if served:
        who = f"An approver can answer request {call_id} on the server's web page."
    return f"Waiting for approval, and nothing has changed yet: {_sentence(verdict.reason)} {who}"


def not_recorded(error: Exception) -> Note:
    return Note(f"The outcome of this call could not be recorded. {error}")


def applied(changes: Sequence[Change]) -> Note:
    lost = [change for change in changes if change.discards]
    kept = bool(lost) and not any(IRREVERSIBLE in change.detail for change in lost)
    return Note(f"Applied to the workspace: {listing(changes)}." + " An undo brings back what it discarded." * kept)


def dropped(changes: Sequence[Change], why: str) -> Note:
    return Note(f"The command's changes were dropped, and the workspace is as it was: {_unapplied(changes)}. {why}")


def changed(changes: Sequence[Change]) -> tuple[Note, ...]:
    """For a command that ran on the real workspace: what it installed, and what else that touched.

    The model knows of its ordinary edits, builds and commits, and programs keep caches among their dependencies.
    """
    installed = (c for c in changes if c.role == Role.DEPENDENCY and not c.folder and not _CACHE.search(c.path))
    if not (any(change.packages for change in changes) or any(installed)):
        return ()
    return (Note(f"Changed in the workspace: {listing(changes)}."),)


def partly_applied(taken: Sequence[Change], left: Sequence[Change]) -> Note:
    return Note(
        f"The user approved only part of the changes. Applied to the workspace: {listing(taken)}. "
        f"Not applied, whatever the output above says: {_unapplied(left)}. Do not make those another way."
    )


def listing(changes: Sequence[Change]) -> str:
    return "; ".join(summarise(changes).lines())


def _unapplied(changes: Sequence[Change]) -> str:
    """They have discarded nothing."""
    return listing([replace(change, discards=False) for change in changes])


def _sentence(text: str) -> str:
    text = text.strip()
    return text if not text or text[-1] in ".!?" else f"{text}."
