"""What the model APIs share: a response's tool calls go in, and the messages that answer them come out.

A subclass reads the calls out of its API's response, and writes the results as that API's messages. In between, a
`Plan` says which batches to run. It is a generator that does no I/O, so the same code serves `Sandbox` and
`AsyncSandbox`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Coroutine, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, Unpack, overload

from sandbox.api import Arguments, Options
from sandbox.integrations.prompt import SYSTEM_PROMPT, system_prompt
from sandbox.model import Result, Status
from sandbox.remote.boxes import AnyAsyncSandbox, AnySandbox

Box = TypeVar("Box", bound=AnySandbox | AnyAsyncSandbox)
Blocking = TypeVar("Blocking", bound=AnySandbox)
Awaited = TypeVar("Awaited", bound=AnyAsyncSandbox)
Json = dict[str, Any]
SandboxCall = tuple[str, Arguments]
Plan = Generator[list[SandboxCall], list[Result], list[Result]]
"""It yields batches, is sent their results, and returns one result for each of the model's calls."""

CUT_OFF = Result(Status.ERROR, "Not run: your response was cut off inside this call. Send it again, in smaller parts.")


@dataclass(frozen=True, slots=True)
class ModelCall:
    """A tool call as the model made it."""

    id: str
    name: str
    arguments: Arguments
    complete: bool = True
    """False if the model ran out of tokens in the middle of the call."""


class Replies(list[Any]):
    """The messages to add to the conversation. Empty if the model made no call."""

    def __init__(self, messages: Iterable[Json], results: Iterable[Result]) -> None:
        super().__init__(messages)
        self.results = tuple(results)
        """One for each call, in order."""


class ModelApi(ABC, Generic[Box]):
    system_prompt = SYSTEM_PROMPT
    _via: str

    def __init__(self, box: Box) -> None:
        self.box: Box = box
        self.system_prompt = system_prompt(box.policy)

    @property
    @abstractmethod
    def tools(self) -> list[Any]:
        """The sandbox's tools, for a request's `tools`."""

    @overload
    def run(self: ModelApi[Blocking], response: object, **options: Unpack[Options]) -> Replies: ...
    @overload
    def run(self: ModelApi[Awaited], response: object, **options: Unpack[Options]) -> Coroutine[Any, Any, Replies]: ...
    def run(self, response: object, **options: Unpack[Options]) -> Replies | Coroutine[Any, Any, Replies]:
        """Run the tool calls of a response as one batch. With an `AsyncSandbox`, await it.

        It takes the SDK's objects or dictionaries: a whole response, its message, a list of calls, or one call.
        """
        options.setdefault("via", self._via)
        box: AnySandbox | AnyAsyncSandbox = self.box
        steps = self._steps(self._calls(response))
        return _run_steps(box, steps, options) if isinstance(box, AnySandbox) else _run_steps_async(box, steps, options)

    @abstractmethod
    def _calls(self, response: object) -> list[ModelCall]: ...

    @abstractmethod
    def _messages(self, answered: Sequence[tuple[ModelCall, Result]]) -> Iterable[Json]: ...

    def _plan(self, calls: Sequence[ModelCall]) -> Plan:
        return (yield from batch([(call.name, call.arguments) if call.complete else CUT_OFF for call in calls]))

    def _steps(self, calls: Sequence[ModelCall]) -> _Steps:
        results = yield from self._plan(calls)
        return Replies(self._messages(list(zip(calls, results, strict=True))) if calls else (), results)


_Steps = Generator[list[SandboxCall], list[Result], Replies]


def batch(calls: Sequence[SandboxCall | Result]) -> Plan:
    """Run the calls as one batch. An item that is already a result is passed through in its place."""
    asked = [call for call in calls if not isinstance(call, Result)]
    results = iter((yield asked) if asked else ())
    return [call if isinstance(call, Result) else next(results) for call in calls]


def field(value: object, name: str) -> Any:
    """A field of an SDK's object or of a dictionary. None if it is not there."""
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def listed(value: object, expected: str) -> Sequence[object]:
    """A list of typed items as it is, and one item as a list. Anything else is the programmer's mistake."""
    items = value if isinstance(value, list | tuple) else [value]
    for item in items:
        if not isinstance(field(item, "type"), str):
            raise TypeError(f"Expected {expected}, not {item!r:.80}. For a stream, pass its final response.")
    return items


# A call that is alone is not made as a batch, so that its working directory carries over.


def _run_steps(box: AnySandbox, steps: _Steps, options: Options) -> Replies:
    try:
        asked = next(steps)
        while True:
            asked = steps.send(box.call_many(asked, **options) if asked[1:] else [box.call(*asked[0], **options)])
    except StopIteration as stop:
        replies: Replies = stop.value
        return replies


async def _run_steps_async(box: AnyAsyncSandbox, steps: _Steps, options: Options) -> Replies:
    try:
        asked = next(steps)
        while True:
            results = await box.call_many(asked, **options) if asked[1:] else [await box.call(*asked[0], **options)]
            asked = steps.send(results)
    except StopIteration as stop:
        replies: Replies = stop.value
        return replies
