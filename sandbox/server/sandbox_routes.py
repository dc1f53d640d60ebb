"""The routes that create, list and remove sandboxes, and take files in and out."""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from sandbox.integrations.results import file_bytes, is_look_alike
from sandbox.model import Result, Status
from sandbox.remote.wire import (
    CallOptions,
    NewFork,
    NewSandbox,
    Offer,
    PolicyInfo,
    SandboxInfo,
    SandboxState,
    base64_text,
)
from sandbox.server.authentication import Anyone, AsAgent
from sandbox.server.hosted import Hosted, ServedSandbox
from sandbox.server.operations import Operation, OperationResponse
from sandbox.server.responses import Problem, WireResponse
from sandbox.server.sandboxes import HostedSandboxes
from sandbox.server.tokens import Principal
from sandbox.worker_threads import in_worker_thread

router = APIRouter(prefix="/v1", tags=["sandboxes"])

FilePath = Annotated[
    str, Query(min_length=1, max_length=4096, pattern=r"^[^\x00]*$", description="From the top of the workspace.")
]
_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


def sandboxes_of(request: Request) -> HostedSandboxes:
    sandboxes: HostedSandboxes = request.app.state.workspaces
    return sandboxes


def hosted(request: Request, id: str, principal: Principal) -> Hosted:
    return sandboxes_of(request).hosted_for(id, principal)


@router.get("/offer")
async def offer(request: Request, principal: Anyone) -> Offer:
    """The policies and images that a new sandbox can have."""
    settings = sandboxes_of(request).settings
    return Offer(policies=tuple(settings.policies), images=settings.images)


@router.post("/sandboxes", status_code=201, response_model=SandboxInfo)
async def create_sandbox(request: Request, principal: AsAgent, body: NewSandbox) -> Response:
    """Make a sandbox on a new workspace. It belongs to the token's name."""
    created = await in_worker_thread(lambda: sandboxes_of(request).create(principal.name, body))
    return WireResponse(created.info, 201)


@router.post("/sandboxes/{id}/fork", status_code=201, response_model=SandboxInfo)
async def fork_sandbox(request: Request, principal: AsAgent, id: str, body: NewFork) -> Response:
    """Make an independent sandbox with the same files, policy and image. It counts as one of the token's own."""
    parent = hosted(request, id, principal)
    created = await in_worker_thread(lambda: sandboxes_of(request).fork(parent, principal.name, body))
    return WireResponse(created.info, 201)


@router.get("/sandboxes", response_model=list[SandboxInfo])
async def list_sandboxes(request: Request, principal: Anyone) -> Response:
    """Oldest first. An agent sees only its own."""
    return WireResponse([each.info for each in sandboxes_of(request).hosted() if principal.sees(each.info.owner)])


@router.get("/sandboxes/{id}", response_model=SandboxInfo)
async def get_sandbox(request: Request, principal: Anyone, id: str) -> Response:
    return WireResponse(hosted(request, id, principal).info)


@router.delete("/sandboxes/{id}", status_code=204)
async def remove_sandbox(request: Request, principal: AsAgent, id: str) -> None:
    """End its calls, and delete its files, its history and its waiting requests. Its audit log stays."""
    found = hosted(request, id, principal)
    await in_worker_thread(lambda: sandboxes_of(request).remove(found))


@router.post("/sandboxes/{id}/close", status_code=204)
async def close_sandbox(request: Request, principal: AsAgent, id: str) -> None:
    """End its calls, lanes and jobs, and remove its /tmp. Its files stay, and the next call opens it again."""
    await in_worker_thread(hosted(request, id, principal).close)


@router.post("/sandboxes/{id}/warm", status_code=204)
async def warm_sandbox(request: Request, principal: AsAgent, id: str) -> Response:
    """Get ready for a call in the background."""

    def warm(box: ServedSandbox, _: Operation) -> Response:
        box.warm()
        return Response(status_code=204)

    return OperationResponse(hosted(request, id, principal), warm, streams=False)


@router.get("/sandboxes/{id}/state", response_model=SandboxState)
async def sandbox_state(request: Request, principal: AsAgent, id: str) -> Response:
    """Its working directory, jobs and limits."""
    found = hosted(request, id, principal)

    def state(box: ServedSandbox, _: Operation) -> SandboxState:
        now = box.policy
        policy = PolicyInfo(name=found.info.policy, limits=now.limits, prompts=now.prompts, commands=now.commands)
        return SandboxState(cwd=box.cwd, backend=box.backend, policy=policy, jobs=box.jobs, startup=box.startup)

    return OperationResponse(found, state, streams=False)


@router.get("/sandboxes/{id}/resolved", response_model=str)
async def resolve_path(request: Request, principal: AsAgent, id: str, path: FilePath) -> Response:
    """Where a path leads for a call, once links are followed."""
    return OperationResponse(hosted(request, id, principal), lambda box, _: box.resolve_inside(path), streams=False)


@router.put("/sandboxes/{id}/file", response_model=Result, openapi_extra={"requestBody": {"content": _BYTES}})
async def upload_file(request: Request, principal: AsAgent, id: str, path: FilePath) -> Response:
    """Write the body to a file. It is a call of `write_file`, so the result can be `pending` or `denied`."""
    found, content = hosted(request, id, principal), await request.body()

    def write(box: ServedSandbox, operation: Operation) -> Result:
        args = {"path": path, "content": base64_text(content), "encoding": "base64"}
        return box.call("write_file", args, **operation.options(CallOptions(cwd=box.workdir)))

    return OperationResponse(found, write, streams=False)


@router.get(
    "/sandboxes/{id}/file",
    response_class=Response,
    responses={200: {"content": _BYTES}},
)
async def download_file(request: Request, principal: AsAgent, id: str, path: FilePath) -> Response:
    """A file's bytes. It is a call of `read_file`: what a rule hides or asks about is 403, and a missing file 404."""

    def read(box: ServedSandbox, operation: Operation) -> Response:
        options = operation.options(CallOptions(cwd=box.workdir))
        options["approver"] = None
        result = box.call("read_file", {"path": path, "encoding": "base64"}, **options)
        if result.status is not Status.OK:
            raise Problem(503 if result.fault else 403 if result.status is Status.DENIED else 404, result.output)
        if is_look_alike(result):
            raise Problem(404, f"There is no file with exactly the name {path!r}.")
        headers = {"X-Content-Type-Options": "nosniff", "Content-Disposition": "attachment"}
        return Response(file_bytes(result), 200, headers, "application/octet-stream")

    return OperationResponse(hosted(request, id, principal), read, streams=False)
