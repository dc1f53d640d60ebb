"""What every request passes first: its token, its rate and its size. Then each route names the roles that it serves.

All of it is checked before the body is read. A token comes only in the `Authorization` header, which a browser never
adds by itself, so another site's page can make no request in a user's name.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sandbox.server.responses import Problem
from sandbox.server.tokens import Principal, TokenRole
from sandbox.text import size

Authenticate = Callable[[str], Principal | None]

_NO_TOKEN = "This needs a valid token, as `Authorization: Bearer TOKEN`. `sandbox token create` makes one."
_BURST_SECONDS = 2


@dataclass(frozen=True, slots=True)
class RequestLimits:
    body: int = 64 << 20
    """Bytes in one request."""
    rate: float = 1000
    """Requests a second for each token. Two seconds' worth may come at once."""
    open: int = 512
    """Requests of one token that are being served at a time."""


def is_public(path: str) -> bool:
    """The health check and the page's own files say nothing about any sandbox."""
    return path in ("/health", "/") or path.startswith("/ui/")


class AuthenticationMiddleware:
    def __init__(self, app: ASGIApp, authenticate: Authenticate, limits: RequestLimits) -> None:
        self._app, self._authenticate, self._limits = app, authenticate, limits
        self._full_at: dict[str, float] = {}
        """By a token's name, when its allowance of requests will be whole again."""
        self._open: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or (scope.get("method") in ("GET", "HEAD") and is_public(scope["path"])):
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        try:
            principal = self._authenticate(token) if scheme.lower() == "bearer" else None
            if principal is None:
                raise Problem(401, _NO_TOKEN, {"WWW-Authenticate": "Bearer"})
            self._count(principal.name, scope["method"])
            if int(headers.get("content-length", 0)) > self._limits.body:
                raise Problem(413, self._too_large)
        except Problem as problem:
            return await problem.response()(scope, receive, send)
        scope["principal"], received = principal, 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._limits.body:
                raise HTTPException(413, self._too_large)
            return message

        async def send_while_valid(message: Message) -> None:
            if message.get("more_body") and self._authenticate(token) is None:
                raise _Revoked
            await send(message)

        self._open[principal.name] += 1
        try:
            await self._app(scope, receive_within_limit, send_while_valid)
        except* _Revoked:
            await send({"type": "http.response.body"})
        finally:
            self._open[principal.name] -= 1

    @property
    def _too_large(self) -> str:
        return f"A request can have at most {size(self._limits.body)}. Send it in parts."

    def _count(self, name: str, method: str) -> None:
        now = time.monotonic()
        full_at = max(now, self._full_at.get(name, now))
        if full_at - now >= _BURST_SECONDS:
            why = f"A token can make {self._limits.rate:g} requests a second. Wait, and send it again."
            raise Problem(429, why, {"Retry-After": str(int(full_at - now - _BURST_SECONDS) + 1)})
        if self._open[name] >= self._limits.open and method != "DELETE":  # A cancellation must get through.
            why = f"A token can have {self._limits.open:,} requests open at once. Wait for one to end."
            raise Problem(429, why, {"Retry-After": "1"})
        self._full_at[name] = full_at + 1 / self._limits.rate


class _Revoked(Exception):
    """A token was revoked, or expired, while a response was being streamed to it."""


class RoleCheck:
    """A route's dependency, which gives the principal if it has one of these roles."""

    def __init__(self, *roles: TokenRole) -> None:
        self.roles = roles

    async def __call__(self, request: Request) -> Principal:
        principal: Principal = request.scope["principal"]
        if principal.role not in self.roles:
            needed = " or ".join(self.roles)
            raise Problem(403, f"This needs the role {needed}, and the token {principal.name} is an {principal.role}.")
        return principal


Anyone = Annotated[Principal, Depends(RoleCheck(*TokenRole))]
AsAgent = Annotated[Principal, Depends(RoleCheck(TokenRole.AGENT, TokenRole.ADMIN))]
AsApprover = Annotated[Principal, Depends(RoleCheck(TokenRole.APPROVER, TokenRole.ADMIN))]
AsAdmin = Annotated[Principal, Depends(RoleCheck(TokenRole.ADMIN))]
