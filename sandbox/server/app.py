"""The application: the routers behind authentication, one form for all errors, and the OpenAPI description."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.types import Lifespan

from sandbox import __version__
from sandbox.approval import PendingError
from sandbox.errors import ChangeError, PolicyError, SandboxError, ToolError
from sandbox.remote.wire import ProblemDetails
from sandbox.server.authentication import Authenticate, AuthenticationMiddleware, RequestLimits, is_public
from sandbox.server.responses import Problem, WireResponse
from sandbox.server.workspaces import Workspaces

_MAX_FAULTS = 5
_STATUSES: dict[type[Exception], int] = {
    ToolError: 422,
    ChangeError: 409,
    PendingError: 409,
    PolicyError: 409,  # A workspace's own policy file can be broken.
    SandboxError: 503,
    OSError: 503,
}
"""The first that fits an error of the API gives its status."""


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """FastAPI cannot see that the middleware asks for a token, so that is added here."""
        described = super().openapi()
        described["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path, operations in described["paths"].items():
            for operation in operations.values():
                operation["security"] = [] if is_public(path) else [{"token": []}]
                refusal = operation["responses"]["4XX"]
                refusal["content"] = {"application/problem+json": next(iter(refusal["content"].values()))}
        return described


def create_app(
    workspaces: Workspaces,
    authenticate: Authenticate,
    routers: Iterable[APIRouter],
    limits: RequestLimits | None = None,
    lifespan: Lifespan[FastAPI] | None = None,
    middleware: Sequence[Middleware] = (),
) -> FastAPI:
    """A route needs a token unless `is_public` names its path. `middleware` sees only the requests that are let in."""
    app = _Application(
        title="sandbox",
        version=__version__,
        openapi_url="/v1/openapi.json",
        docs_url=None,  # These two pages load scripts from other hosts.
        redoc_url=None,
        redirect_slashes=False,
        default_response_class=WireResponse,
        responses={"4XX": {"model": ProblemDetails, "description": "The request was refused."}},
        generate_unique_id_function=lambda route: route.name,
        separate_input_output_schemas=False,
        lifespan=lifespan,
        middleware=middleware,
    )
    app.state.workspaces = workspaces
    app.add_middleware(AuthenticationMiddleware, authenticate=authenticate, limits=limits or RequestLimits())
    for kind in (Problem, HTTPException, RequestValidationError, *_STATUSES):
        app.add_exception_handler(kind, _refuse)
    for router in routers:
        app.include_router(router)
    app.add_api_route("/health", health)
    return app


async def health() -> dict[str, str]:
    """Answers while the service runs. It needs no token."""
    return {"status": "ok"}


async def _refuse(request: Request, error: Exception) -> Response:
    return as_problem(error).response()


def as_problem(error: Exception) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, HTTPException):
        return Problem(error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        faults = [f"{'.'.join(map(str, fault['loc']))[:200]}: {fault['msg']}." for fault in error.errors()]
        return Problem(422, " ".join(faults[:_MAX_FAULTS]))
    return Problem(next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500), str(error))
