"""What travels between the client and the server. The OpenAPI description is made from these models.

Results, changes, verdicts, requests and answers are the API's own dataclasses, so a new field needs no edit here.
"""

from __future__ import annotations

import json
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

from sandbox.approval import Answer, Choice, PendingRequest, Request


class Message(BaseModel):
    """The base of what the server sends. A client passes over fields that a later release has added."""

    model_config = ConfigDict(frozen=True, val_json_bytes="base64", ser_json_bytes="base64", defer_build=True)


class Body(Message):
    """The base of what a client sends. A field that the server does not know is an error."""

    model_config = ConfigDict(extra="forbid")


class ProblemDetails(Message):
    """Why a request was refused, as in RFC 9457."""

    status: int
    title: str
    detail: str


class WaitingRequest(Message):
    """A request that a person has yet to answer."""

    request: Request
    sandbox: str = Field(description="The id of its sandbox or workspace.")
    choices: tuple[Choice, ...]
    created: float
    expires: float
    digest: str = Field(description="Send it with the answer, which then fits nothing but the request that was shown.")

    @classmethod
    def of(cls, entry: PendingRequest, sandbox: str, **more: object) -> Self:
        return cls(
            request=shown(entry.request),
            sandbox=sandbox,
            choices=entry.request.choices,
            created=entry.created,
            expires=entry.expires,
            digest=entry.digest,
            **more,
        )


class AnswerBody(Body):
    answer: Answer = Field(description="The server sets `by` and `channel` itself.")
    digest: str | None = None


def shown(request: Request) -> Request:
    """A request without what only the pipeline may see."""
    return replace(request, context={})


def dumps(value: object) -> bytes:
    """JSON that keeps lone surrogates, which stand for bytes that are not UTF-8. Pydantic's own would refuse them."""
    return _ENCODER.encode(value).encode()


def _plain(value: object) -> object:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, BaseModel | Mapping):
        return dict(value)
    if isinstance(value, bytes):
        return b64encode(value).decode()
    raise TypeError(f"{type(value).__name__} is not a JSON value")


_ENCODER = json.JSONEncoder(default=_plain, separators=(",", ":"))
