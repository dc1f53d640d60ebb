"""What the model APIs share: a response's tool calls go in, and the messages that answer them come out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Coroutine, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, Unpack, overload

from sandbox.api import Arguments, AsyncSandbox, Options, Sandbox
from sandbox.integrations.prompt import SYSTEM_PROMPT
from sandbox.model import Result, Status

Box = TypeVar("Box", bound=Sandbox | AsyncSandbox)
Json = dict[str, Any]
Asked = tuple[str, Arguments]
Plan = Generator[list[Asked], list[Result], list[Result]]
"""Yields batches, is sent their results, and returns one result a call. It does no I/O, so it serves sync and async."""

CUT_OFF = Result(Status.ERROR, "Not run: your response was cut off inside this call. Send it again, in smaller parts.")


@dataclass(frozen=True, slots=True)
class ModelCall:
    id: str
    name: str
    arguments: Arguments
    complete: bool = True
    """False if the model ran out of tokens in it."""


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

    @property
    @abstractmethod
    def tools(self) -> list[Any]:
        """The sandbox's tools, for a request's `tools`."""

    @overload
    def run(self: ModelApi[Sandbox], response: object, **options: Unpack[Options]) -> Replies: ...
    @overload
    def run(
        self: ModelApi[AsyncSandbox], response: object, **options: Unpack[Options]
    ) -> Coroutine[Any, Any, Replies]: ...
    def run(self, response: object, **options: Unpack[Options]) -> Replies | Coroutine[Any, Any, Replies]:
        """Run the tool calls of a response as one batch. With an `AsyncSandbox`, await it.

        It takes the SDK's objects or dictionaries: a whole response, its message, a list of calls, or one call.
        """
        options.setdefault("via", self._via)
        box: Sandbox | AsyncSandbox = self.box
        steps = self._steps(self._calls(response))
        return _drive(box, steps, options) if isinstance(box, Sandbox) else _adrive(box, steps, options)

    @abstractmethod
    def _calls(self, response: object) -> list[ModelCall]: ...

    @abstractmethod
    def _messages(self, answered: Sequence[tuple[ModelCall, Result]]) -> Iterable[Json]: ...

    def _plan(self, calls: Sequence[ModelCall]) -> Plan:
        return (yield from batch([(call.name, call.arguments) if call.complete else CUT_OFF for call in calls]))

    def _steps(self, calls: Sequence[ModelCall]) -> _Steps:
        results = yield from self._plan(calls)
        return Replies(self._messages(list(zip(calls, results, strict=True))) if calls else (), results)


_Steps = Generator[list[Asked], list[Result], Replies]


def batch(calls: Sequence[Asked | Result]) -> Plan:
    """Run as one batch those that have no result yet."""
    asked = [call for call in calls if not isinstance(call, Result)]
    results = iter((yield asked) if asked else ())
    return [call if isinstance(call, Result) else next(results) for call in calls]


def field(value: object, name: str) -> Any:
    """From an SDK's object or a dictionary. None if it is not there."""
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def listed(value: object, expected: str) -> Sequence[object]:
    """A list of typed items as it is, and one item as a list. Anything else is the programmer's mistake."""
    items = value if isinstance(value, list | tuple) else [value]
    for item in items:
        if not isinstance(field(item, "type"), str):
            raise TypeError(f"Expected {expected}, not {item!r:.80}. For a stream, pass its final response.")
    return items


# A call that is alone is not made as a batch, so that its working directory carries over.


def _drive(box: Sandbox, steps: _Steps, options: Options) -> Replies:
    try:
        asked = next(steps)
        while True:
            asked = steps.send(box.call_many(asked, **options) if asked[1:] else [box.call(*asked[0], **options)])
    except StopIteration as stop:
        replies: Replies = stop.value
        return replies


async def _adrive(box: AsyncSandbox, steps: _Steps, options: Options) -> Replies:
    try:
        asked = next(steps)
        while True:
            results = await box.call_many(asked, **options) if asked[1:] else [await box.call(*asked[0], **options)]
            asked = steps.send(results)
    except StopIteration as stop:
        replies: Replies = stop.value
        return replies
