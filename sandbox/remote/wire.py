"""What travels between the client and the server. The OpenAPI description is made from these models.

Results, changes, verdicts, requests and answers are the API's own dataclasses, so a new field needs no edit here.
"""

from __future__ import annotations

import json
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from sandbox.approval import Answer, Choice, PendingRequest, Request
from sandbox.errors import SandboxError
from sandbox.model import Commands, Job, Limits, Remedy, Result

T = TypeVar("T")

STREAM = "application/x-ndjson"
"""A client that accepts this type gets an `Event` a line, and the outcome in the last."""
IDEMPOTENCY_KEY = "Idempotency-Key"
CUT_OFF = "urn:sandbox:cut-off"
"""The type of the problem that the server stopped in the middle of a request."""

MAX_FILES = 100_000
MAX_BATCH = 1000
MAX_WAIT = 3600.0

Label = Annotated[str, Field(max_length=256)]
Lifetime = Annotated[float, Field(gt=0, le=10 * 366 * 86400)]


class Message(BaseModel):
    """The base of what the server sends. A client passes over fields that a later release has added."""

    model_config = ConfigDict(frozen=True, val_json_bytes="base64", ser_json_bytes="base64", defer_build=True)


class Body(Message):
    """The base of what a client sends. A field that the server does not know is an error."""

    model_config = ConfigDict(extra="forbid", defer_build=False)


class ProblemDetails(Message):
    """Why a request was refused, as in RFC 9457."""

    status: int
    title: str
    detail: str
    type: str = "about:blank"


class RemoteError(SandboxError):
    """The server refused a request, or could not be reached. Then `status` is None."""

    def __init__(self, message: str, status: int | None = None, kind: str = "") -> None:
        super().__init__(message)
        self.status, self.kind = status, kind


# Sandboxes


class Offer(Message):
    """What the operator lets a new sandbox choose."""

    policies: tuple[str, ...] = Field(description="The first is the default.")
    images: tuple[str, ...]


class NewFork(Body):
    name: Label = Field(default="", description="What approvers see it called.")
    expires_after: Lifetime | None = Field(default=None, description="Seconds from now until it is removed.")
    expires_after_idle: Lifetime | None = Field(default=None, description="Seconds without use until it is removed.")


class NewSandbox(NewFork):
    files: dict[str, bytes] = Field(default={}, max_length=MAX_FILES, description="By relative path, in base64.")
    policy: Label | None = None
    image: Label | None = None
    workdir: Annotated[str, Field(max_length=2000, pattern=r"^/[^\x00]*$")] | None = Field(
        default=None, description="The image's folder to work in. On a private root, the default is its WORKDIR."
    )
    restrict: dict[str, Any] | None = Field(default=None, description="A policy document, which can only tighten.")
    volume: bool = Field(default=False, description="In a cluster, whether its files survive its pod.")
    jobs_count_as_use: bool = Field(default=True, description="Whether a running job puts off `expires_after_idle`.")


class SandboxInfo(Message):
    id: str
    name: str
    owner: str = Field(description="The name of the token that created it.")
    workspace: str = Field(description="Where its files are on the server, which also names its audit log.")
    policy: str
    image: str | None
    created: float
    expires: float | None
    expires_after_idle: float | None
    workdir: str | None = Field(default=None, description="Where its commands see its files, if not at `workspace`.")
    restrict: dict[str, Any] | None = None
    volume: bool = False
    jobs_count_as_use: bool = True
    forked_from: str | None = Field(default=None, description="The id of its parent.")


class PolicyInfo(Message):
    name: str
    limits: Limits
    prompts: bool
    commands: Commands = Commands.PREVIEWED


class SandboxState(Message):
    cwd: str
    backend: str
    policy: PolicyInfo
    jobs: tuple[Job, ...]
    startup: tuple[tuple[str, ...], tuple[str, ...]] = Field(
        default=((), ()), description="The ENTRYPOINT and the CMD of its image."
    )


# Calls


class CallOptions(Body):
    cwd: Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]*$")] | None = None
    shell: Label | None = Field(default="", description="Whose exported variables the call has. With `cwd`, none.")
    run_as: Label = Field(default="", description="On a private root, the image's user who runs the call.")
    run: Label = ""
    agent: Label = ""
    via: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{0,40}$")] = ""
    phrases: dict[Remedy, Annotated[str, Field(min_length=1, max_length=1000)]] = {}
    exact_output: bool = False
    output: bool = Field(default=True, description="Whether a stream has the command's output as it comes.")
    questions: bool = Field(default=False, description="Whether a stream asks, so that the call is not left pending.")


class ToolCallBody(Body):
    tool: str
    args: Any = Field(default=None, description="An object, or the JSON text that a model wrote.")


class CallBody(ToolCallBody, CallOptions):
    pass


class BatchBody(CallOptions):
    calls: list[ToolCallBody] = Field(max_length=MAX_BATCH)


class ResumeBody(CallOptions):
    wait: float = Field(default=0, ge=0, le=MAX_WAIT, description="Seconds to wait for an answer.")
    answer: Answer | None = Field(default=None, description="To answer it first. An agent's token can only say no.")


class UndoBody(CallOptions):
    id: str | None = Field(default=None, description="A call's id. The default is the last that changed anything.")


class CheckpointBody(CallOptions):
    name: str | None = None


class RewindBody(CallOptions):
    id: str = Field(description="A checkpoint's id or name, or a call's id for the moment before it.")


class FinishBody(Body):
    answer: Answer | None = None


class Prepared(Message):
    """A call that has done all that needs no answer."""

    id: str
    request: Request | None
    result: Result | None


class Output(Message):
    stream: Literal["stdout", "stderr"]
    text: str


class StreamedQuestion(Message):
    id: str
    requests: tuple[Request, ...] = Field(description="Several where a batch's can be asked together.")


class QuestionAnswers(Body):
    answers: list[Answer] = Field(max_length=MAX_BATCH, description="One for each request, in order.")


class Event(Message, Generic[T]):
    """One line of a stream. It has one field, and the last line has `outcome` or `problem`."""

    output: Output | None = None
    question: StreamedQuestion | None = None
    outcome: T | None = None
    problem: ProblemDetails | None = None


# Approvals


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


def parsed(kind: type[T], value: object) -> T:
    """What `dumps` wrote, from its JSON value."""
    try:
        found: T = _adapter(kind).validate_python(value)  # type: ignore[arg-type]
    except ValidationError as error:
        raise RemoteError(f"The server's answer cannot be read. Is it a newer release? {error}") from None
    return found


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    """A dataclass takes the settings of what holds it, and can be given none itself."""
    return TypeAdapter(kind | None, config=Message.model_config)


def base64_text(data: bytes) -> str:
    return b64encode(data).decode()


def _plain(value: Any) -> object:
    if names := _field_names(value.__class__):
        return {name: getattr(value, name) for name in names}
    if isinstance(value, BaseModel | Mapping):
        return dict(value)
    if isinstance(value, bytes):
        return base64_text(value)
    raise TypeError(f"{type(value).__name__} is not a JSON value")


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind)) if is_dataclass(kind) else ()


_ENCODER = json.JSONEncoder(default=_plain, separators=(",", ":"))
