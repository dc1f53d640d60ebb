"""Searching the audit logs of a server's workspaces, with the filters of `sandbox audit log`."""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import AwareDatetime, BaseModel, Field, StringConstraints

from sandbox.audit.database import storable
from sandbox.audit.query.audited_call import AuditedCall
from sandbox.audit.query.filters import Filter
from sandbox.audit.query.logs import latest_across, log_of
from sandbox.audit.query.summaries import page_data
from sandbox.remote.wire import Message
from sandbox.server.authentication import Anyone, AsApprover
from sandbox.server.responses import WireResponse
from sandbox.server.review.views import line
from sandbox.server.tokens import Principal
from sandbox.server.workspaces import Served, ServedWorkspace, Workspaces, no_such_sandbox

MAX_CALLS = 1000

router = APIRouter(prefix="/v1", tags=["audit"])

_Text = Annotated[str, StringConstraints(max_length=1000)]
_Texts = Annotated[list[_Text], Field(max_length=100)]


class AuditQuery(BaseModel):
    """A call must meet every filter that is given, and any one value of a filter that is repeated."""

    sandbox: str | None = Field(None, description="Only this one's. Its log can be read after it is removed.")
    since: AwareDatetime | None = None
    until: AwareDatetime | None = Field(None, description="For the next page, give the `time` of the oldest call.")
    tool: _Texts = []
    action: _Texts = []
    status: _Texts = []
    run: _Texts = []
    agent: _Texts = []
    path: _Text = Field("", description="A file, folder or glob that the call changed or named.")
    text: _Text = Field("", description="Looked for in the arguments and the rule, whatever the case.")
    id: _Text = Field("", description="The start of a call's id.")
    asked: bool = False
    limit: int = Field(100, ge=1, le=MAX_CALLS)

    def among(self, served: Workspaces, by: Principal) -> tuple[list[tuple[ServedWorkspace, AuditedCall]], list[str]]:
        """A call's workspace is known by the log that has it. In pods, all calls name the same path."""
        chosen = served.recorded(by, self.sandbox)
        if self.sandbox is not None and not chosen:
            raise no_such_sandbox(self.sandbox)
        tools, actions, statuses, runs, agents = map(tuple, (self.tool, self.action, self.status, self.run, self.agent))
        wanted = Filter(
            self.since, self.until, tools, actions, statuses, runs, agents, self.path, self.text, self.id, self.asked
        )
        logs = {path: each for each in chosen for path in log_of(each.path)}
        found, problems = latest_across(logs, wanted, self.limit)
        return [(logs[path], call) for path, call in found], problems


class FoundCalls(Message):
    calls: list[AuditedCall] = Field(description="Newest first, as in `sandbox audit log --json`, with `sandbox`.")
    problems: list[str] = Field(description="Why a log could not be read.")


class FoundCallViews(Message):
    calls: list[dict[str, Any]] = Field(description="Newest first, as the HTML report has them.")
    problems: list[str]


@router.get("/audit", response_model=FoundCalls)
def search_audit(principal: Anyone, served: Served, query: Annotated[AuditQuery, Query()]) -> Response:
    """The latest calls on record. An agent sees those of its own sandboxes."""
    calls, problems = query.among(served, principal)
    exact = [call.json() | {"time": call.time.isoformat(), "sandbox": workspace.id} for workspace, call in calls]
    return WireResponse({"calls": exact, "problems": problems})


@router.get("/audit/view", response_model=FoundCallViews, tags=["page"])
def show_audit(principal: AsApprover, served: Served, query: Annotated[AuditQuery, Query()]) -> Response:
    """The same calls, as text for the page."""
    calls, problems = query.among(served, principal)
    shown = [
        page_data(call) | {"source": line(workspace.name), "exact": call.time.isoformat(), "run": storable(call.run)}
        for workspace, call in calls
    ]
    return WireResponse({"calls": shown, "problems": [*map(line, problems)]})
