"""How the service answers: JSON that keeps every byte of a text, and refusals in one form."""

from __future__ import annotations

from collections.abc import Mapping
from http import HTTPStatus

from starlette.responses import JSONResponse

from sandbox.remote.wire import ProblemDetails, dumps


class WireResponse(JSONResponse):
    """A route returns this itself, and names its `response_model`. FastAPI's own encoding refuses lone surrogates."""

    def render(self, content: object) -> bytes:
        return dumps(content)


class Problem(Exception):
    """Raise it to refuse a request. `detail` says what happened and what to do next."""

    def __init__(
        self, status: int, detail: str, headers: Mapping[str, str] | None = None, kind: str = "about:blank"
    ) -> None:
        super().__init__(detail)
        self.details = ProblemDetails(status=status, title=HTTPStatus(status).phrase, detail=detail, type=kind)
        self._headers = headers

    def response(self) -> WireResponse:
        return WireResponse(self.details, self.details.status, self._headers, "application/problem+json")
