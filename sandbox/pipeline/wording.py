"""What the model is told about a call: each message says what happened and what to do next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sandbox.model import Change, Result, Verdict
from sandbox.text import plural, visible

if TYPE_CHECKING:
    from sandbox.approval import Answer

_MOST_PATHS = 8
_DECLINED = "The user declined. Do not try the same thing another way."

NEVER_ASKS = "It needs approval, and this policy never asks."
RAN_AGAIN = "Another call changed the same files first, so the command was run again on top of that."
NOT_WHAT_WAS_APPROVED = "Not run: the call would no longer do exactly what was approved. Make it again."


def with_notes(text: str, notes: Sequence[str]) -> str:
    if not notes:
        return text
    lines = [text.removesuffix("\n")] if text else []
    return "\n".join([*lines, *(f"[sandbox: {note}]" for note in notes)])


def noted(result: Result, notes: tuple[str, ...], **fields: Any) -> Result:
    """The result with further notes, for the model and for programs alike."""
    return replace(result, output=with_notes(result.output, notes), notes=result.notes + notes, **fields)


def clipped(text: str, most: int) -> str:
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


def waiting(call_id: str, verdict: Verdict) -> str:
    return (
        f"Waiting for approval, and nothing has changed yet: {_sentence(verdict.reason)} "
        f"The user can answer with `sandbox approve {call_id}` or `sandbox reject {call_id}`."
    )


def in_use(held: str) -> str:
    return f"Nothing was written: {held}. Have that program stopped, or change the file in place with direct=true."


def applied(changes: Sequence[Change]) -> str:
    return f"Applied to the workspace: {listing(changes)}."


def dropped(changes: Sequence[Change], why: str) -> str:
    return f"The command's changes were dropped, and the workspace is as it was: {listing(changes)}. {why}"


def listing(changes: Sequence[Change]) -> str:
    """Too many to name are summed up by their top folder, so that a build's output hides no edit beside it."""
    groups: dict[object, list[Change]] = {}
    for number, change in enumerate(changes):
        groups.setdefault(change.path.partition("/")[0] if len(changes) > _MOST_PATHS else number, []).append(change)
    shown = list(groups.values())[:_MOST_PATHS]
    left = len(changes) - sum(map(len, shown))
    return ", ".join(map(_summed_up, shown)) + (f" and {left:,} more" if left else "")


def _summed_up(group: list[Change]) -> str:
    first = group[0]
    if len(group) == 1:
        return f"{first.kind} {visible(first.path, one_line=True)}{'/' * first.folder}"
    return f"{len(group):,} changes in {visible(first.path.partition('/')[0], one_line=True)}/"


def _sentence(text: str) -> str:
    text = text.strip()
    return text if not text or text[-1] in ".!?" else f"{text}."
