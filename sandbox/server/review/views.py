"""Requests and changes as the page shows them.

The words, the answers and their keys are the terminal's. All text is escaped here as it is for a terminal, so that no
control or bidirectional character reaches the page, which in turn only ever sets it as text.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Self

from pydantic import Field

from sandbox.approval import Choice, PendingRequest, Request, rendering
from sandbox.approval.rendering import Span, Style
from sandbox.approval.terminal import KEYS
from sandbox.fs.paths import parents
from sandbox.model import Change, ChangeKind
from sandbox.remote.wire import Message
from sandbox.server.workspaces import ServedWorkspace
from sandbox.summary import FolderSummary, git_text, summarise
from sandbox.text import visible

MAX_FOLDER_LISTING = 2000
"""Paths that are named of a folder of build output or of dependencies."""

StyledText = list[tuple[str, str]]
"""Pieces of text, each with the name of its style."""


def line(text: str) -> str:
    return visible(text, one_line=True)


def styled(spans: Iterable[Span]) -> StyledText:
    return [(visible(text), style.name.lower()) for text, style in spans if text]


class ChangeView(Message):
    """One file, one summed-up folder, or one repository's state."""

    name: str
    kind: str
    flags: list[str] = Field(description="What a person must not miss, such as `protected`.")
    detail: str = ""
    added: int = 0
    removed: int = 0
    diff: str = Field("", description="Unified hunks.")
    listing: StyledText = Field([], description="Lines that stand in place of a diff.")
    paths: list[str] = Field([], description="What an answer names to approve it, unescaped. Empty if it has no tick.")
    within: int | None = Field(None, description="The number of the entry whose tick covers this one too.")


def change_views(changes: Sequence[Change], tickable: bool = False) -> list[ChangeView]:
    """What is flagged comes first, so that no number of ordinary changes can push it out of sight."""
    summary = summarise(changes)
    filled = {folder for change in changes for folder in parents(change.path)}
    repositories = defaultdict(list)
    for change in summary.git:
        repositories[change.group].append(change)
    entries = [
        *((_file(change), [change.path]) for change in summary.files if not _is_implied(change, filled)),
        *((_folder(folder), [folder.path] if folder.path else _paths(folder.changes)) for folder in summary.folders),
        *((_repository(folder, inside), [folder]) for folder, inside in repositories.items()),
    ]
    entries.sort(key=lambda entry: not entry[0]["flags"])
    choices = set(summary.choices) if tickable else set()
    # One path can have two entries, as when a file becomes a folder. The first has the tick for both.
    owners = {
        path: number for number, (_, paths) in reversed([*enumerate(entries)]) for path in paths if path in choices
    }
    views = []
    for number, (fields, paths) in enumerate(entries):
        covering = (owners.get(path, number) for path in (paths[0], *parents(paths[0])))
        within = next((other for other in covering if other != number), None)
        views.append(ChangeView(**fields, paths=[path for path in paths if owners.get(path) == number], within=within))
    return views


def _paths(changes: Iterable[Change]) -> list[str]:
    return [change.path for change in changes]


def _is_implied(change: Change, filled: set[str]) -> bool:
    """Whether it is a plain new folder, which the files in it already show."""
    plain = change.kind == ChangeKind.CREATED and not change.detail and not _flags([change])
    return change.folder and plain and change.path in filled


def _flags(changes: Iterable[Change]) -> list[str]:
    return list(dict.fromkeys(text.strip().lower() for change in changes for text, _ in rendering.change_flags(change)))


def _file(change: Change) -> dict[str, Any]:
    return {
        "name": line(change.path) + "/" * change.folder,
        "kind": change.kind,
        "flags": _flags([change]),
        "detail": line(change.detail),
        "added": change.added,
        "removed": change.removed,
        "diff": visible(change.diff),
    }


def _folder(folder: FolderSummary) -> dict[str, Any]:
    listing = [(f"{change.kind:<9}{line(change.path)}", "plain") for change in folder.changes[:MAX_FOLDER_LISTING]]
    if rest := len(folder.changes) - len(listing):
        listing.append((f"and {rest:,} more", "notice"))
    kind = ChangeKind.DELETED if folder.deleted else "folder" if folder.path else "files"
    detail = line(folder.description)
    return {"name": folder.name, "kind": kind, "flags": _flags(folder.changes), "detail": detail, "listing": listing}


def _repository(folder: str, changes: list[Change]) -> dict[str, Any]:
    listing: list[Span] = []
    for change in sorted(changes, key=lambda change: not change.discards):
        listing.append((line(git_text(change)), Style.ALERT if _flags([change]) else Style.BOLD))
        listing += [(f"  {text}", style) for text, style in rendering.diff_lines(change.diff) if text]
    return {"name": f"{line(folder)}/", "kind": "git", "flags": _flags(changes), "listing": styled(listing)}


class InboxItem(Message):
    id: str
    digest: str
    sandbox: str
    workspace: str
    owner: str
    question: str
    headline: str
    totals: StyledText
    created: float
    expires: float | None = Field(description="Null while its caller is waiting for it.")

    @classmethod
    def of(cls, workspace: ServedWorkspace, entry: PendingRequest, **more: Any) -> Self:
        request = entry.request
        return cls(
            id=request.id,
            digest=entry.digest,
            sandbox=workspace.id,
            workspace=line(workspace.name),
            owner=line(workspace.owner),
            question=line(rendering.question(request)),
            headline=rendering.headline(request, 200),
            totals=styled(rendering.change_totals(request.changes)),
            created=entry.created,
            expires=None if entry.awaited else entry.expires,
            **more,
        )


class InboxView(Message):
    version: str
    user: str
    requests: list[InboxItem] | None = Field(description="Null if they are those of the version given.")
    problems: list[str]


class AnswerOption(Message):
    choice: Choice
    label: str
    key: str


class RequestView(InboxItem):
    command: list[StyledText] = Field(description="Its lines, or the arguments of another tool.")
    facts: list[tuple[str, StyledText]]
    output: str
    failed: bool
    changes: list[ChangeView]
    tmp_files: list[ChangeView]
    answers: list[AnswerOption]
    grants: list[str]

    @classmethod
    def of(cls, workspace: ServedWorkspace, entry: PendingRequest, **more: Any) -> Self:
        request = entry.request
        return super().of(
            workspace,
            entry,
            command=[styled(spans) for spans in _call_lines(request)],
            facts=[(label, styled(spans)) for label, spans in rendering.facts(request)],
            output=visible(request.output),
            failed=bool(request.exit_code or request.timed_out),
            changes=change_views(request.changes, tickable=bool(request.selectable)),
            tmp_files=change_views(request.tmp_files),
            answers=[AnswerOption(choice=c, label=rendering.label(c), key=KEYS[c]) for c in request.choices],
            grants=[line(str(grant)) for grant in request.grants],
        )


def _call_lines(request: Request) -> Iterable[list[Span]]:
    if request.command is not None:
        return rendering.command_lines(request)
    arguments = {} if request.changes else request.args  # The diff says all that a file tool's arguments do.
    return (
        [(f"{line(name)}: ", Style.BOLD), (json.dumps(value, ensure_ascii=False), Style.PLAIN)]
        for name, value in arguments.items()
    )
