"""A workspace's history for a reviewer: its timeline, the net diff since a point, and going back."""

from __future__ import annotations

from typing import Self

from fastapi import APIRouter, Response
from pydantic import Field

from sandbox.api import HistoryEntry
from sandbox.approval.rendering import change_totals
from sandbox.audit.database import storable
from sandbox.audit.query.logs import last_written, log_of
from sandbox.model import Result, Status
from sandbox.remote.wire import Body, Message
from sandbox.server.authentication import AsApprover
from sandbox.server.responses import Problem, WireResponse
from sandbox.server.review.views import ChangeView, StyledText, change_views, line, styled
from sandbox.server.workspaces import Served
from sandbox.summary import summarise
from sandbox.text import visible

router = APIRouter(prefix="/v1/workspaces", tags=["page"])


class WorkspaceView(Message):
    id: str
    name: str
    owner: str
    active: float = Field(description="When its audit log was last written, or 0.")


class TimelineEntry(Message):
    id: str
    kind: str
    time: float
    tool: str
    summary: str
    run: str = Field(description="As the audit log is searched by it.")
    run_name: str
    changed: list[str]
    undone: bool

    @classmethod
    def of(cls, entry: HistoryEntry) -> Self:
        return cls(
            id=entry.id,
            kind=entry.kind,
            time=entry.time,
            tool=line(entry.tool),
            summary=line(entry.summary),
            run=storable(entry.run),
            run_name=line(entry.run),
            changed=summarise(entry.changes).lines(),
            undone=entry.undone,
        )


class NetDiff(Message):
    changes: list[ChangeView]
    totals: StyledText
    latest: float = Field(description="The time of the last change that it takes in.")


class ReviewedRewind(Body):
    to: str = Field(description="A checkpoint's id, or a call's, for the moment before it.")
    latest: float | None = Field(None, description="From the diff that was shown. Any later change makes this fail.")


class ReviewedUndo(Body):
    id: str


class TakenBack(Message):
    id: str = Field(description="Undo this id to have the changes again.")
    text: str


@router.get("", response_model=list[WorkspaceView])
def list_workspaces(principal: AsApprover, served: Served) -> Response:
    """The most recently active come first."""
    found = [
        WorkspaceView(
            id=each.id,
            name=line(each.name),
            owner=line(each.owner),
            active=max(map(last_written, log_of(each.path)), default=0),
        )
        for each in served.visible_to(principal)
    ]
    return WireResponse(sorted(found, key=lambda each: -each.active))


@router.get("/{id}/timeline", response_model=list[TimelineEntry])
def show_timeline(id: str, principal: AsApprover, served: Served) -> Response:
    """Checkpoints and changes, oldest first."""
    with served.opened(served.find(id, principal)) as box:
        return WireResponse([TimelineEntry.of(entry) for entry in box.history()])


@router.get("/{id}/diff", response_model=NetDiff)
def show_net_diff(id: str, since: str, principal: AsApprover, served: Served) -> Response:
    """What all calls since a point have changed, which is what a rewind to it takes back."""
    with served.opened(served.find(id, principal)) as box:
        latest, changes = _latest_change(box.history()), box.diff(since)
    return WireResponse(NetDiff(changes=change_views(changes), totals=styled(change_totals(changes)), latest=latest))


@router.post("/{id}/rewind", response_model=TakenBack)
def rewind_workspace(id: str, body: ReviewedRewind, principal: AsApprover, served: Served) -> Response:
    """Take back all calls since a point. The record has the token's name."""
    with served.opened(served.find(id, principal)) as box:
        if body.latest is not None and _latest_change(box.history()) > body.latest:
            raise Problem(409, "More has changed since that diff was shown. Look at it again.")
        return _taken_back(box.rewind(body.to, user=principal.name, via="web"))


@router.post("/{id}/undo", response_model=TakenBack)
def undo_in_workspace(id: str, body: ReviewedUndo, principal: AsApprover, served: Served) -> Response:
    """Take back one call, such as a rewind."""
    with served.opened(served.find(id, principal)) as box:
        return _taken_back(box.undo(body.id, user=principal.name, via="web"))


def _latest_change(entries: list[HistoryEntry]) -> float:
    return max((entry.time for entry in entries if entry.kind != "checkpoint"), default=0)


def _taken_back(result: Result) -> Response:
    if result.status != Status.OK:
        raise Problem(409, visible(result.output))
    return WireResponse(TakenBack(id=result.id, text=visible(result.output)))
