"""A call in flight. It can outlive the request that began it, so a question never makes it start again."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from sandbox.approval import Answer, Request
from sandbox.model import Result
from sandbox.text import visible

Report = Callable[[float, str], Awaitable[None]]
"""Takes the seconds since the call began, and a line to show."""

_PACE = 0.5
_HEARTBEAT = 5.0
_LINE = 200


@dataclass(frozen=True, slots=True)
class Question:
    request: Request
    answer: asyncio.Future[Answer]
    """Cancelled once the pipeline no longer waits for it."""

    def settle(self, answer: Answer) -> None:
        if not self.answer.done():
            self.answer.set_result(answer)


class Running:
    def __init__(self, work: Callable[[Running], Coroutine[Any, Any, Result]]) -> None:
        self._started = self._reported = time.monotonic()
        self._tail = self._shown = ""
        self._questions: deque[Question] = deque()
        self._news = asyncio.Event()
        self.task = asyncio.create_task(work(self))
        self.task.add_done_callback(lambda _: self._news.set())

    async def ask(self, request: Request) -> Answer:
        """The approver, for a question that must go back as the request's result."""
        question = Question(request, asyncio.get_running_loop().create_future())
        self._questions.append(question)
        self._news.set()
        return await question.answer

    def on_output(self, stream: str, text: str) -> None:
        """Called from another thread. Only the end is kept, so a flood of output costs nothing."""
        self._tail = (self._tail + text[-2 * _LINE :])[-2 * _LINE :]

    async def next(self, report: Report) -> Result | Question:
        """Wait for the result or for a question. Cancelling this stops the command."""
        loop = asyncio.get_running_loop()
        try:
            while not self.task.done():
                if self._questions:
                    return self._questions.popleft()
                self._news.clear()
                await self._progress(report)
                tick = loop.call_later(_PACE, self._news.set)
                await self._news.wait()
                tick.cancel()
        except BaseException:
            self.stop()
            raise
        return self.task.result()

    def stop(self) -> None:
        # Only once: a second cancellation would not wait for the command to end.
        if not self.task.cancelling():
            self.task.cancel()

    async def _progress(self, report: Report) -> None:
        now, line = time.monotonic(), "".join(self._tail.rstrip().splitlines()[-1:])[-_LINE:]
        if now - self._reported >= (_HEARTBEAT if line == self._shown else _PACE / 2):
            self._reported, self._shown = now, line
            await report(round(now - self._started, 2), visible(line, one_line=True) or "Working")
