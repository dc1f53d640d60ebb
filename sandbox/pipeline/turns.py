"""The reader-writer rule: calls that only read run side by side, and any other runs alone."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from threading import Event, Lock

from sandbox.cancel import Cancel, Cancelled
from sandbox.errors import ToolError


class Turns:
    """Turns are served in order of arrival, so neither readers nor writers starve."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._readers = 0
        self._writing = False
        self._queue: deque[tuple[bool, Event]] = deque()
        self._mine: ContextVar[Sequence[bool]] = ContextVar("alone", default=())

    @property
    def held(self) -> bool:
        """Whether the code that asks was called by a user's tool whose turn it is."""
        return bool(self._mine.get())

    @contextmanager
    def queue(self, cancel: Cancel) -> Iterator[None]:
        """Wait for a turn alone. A cancelled call goes on without one, since it will run nothing."""
        with ExitStack() as stack:
            with suppress(Cancelled):
                stack.enter_context(self.take(cancel, alone=True))
            yield

    @contextmanager
    def take(self, cancel: Cancel, *, alone: bool) -> Iterator[None]:
        """Wait for a turn. A call that a user's tool makes shares the turn of that tool."""
        held = self._mine.get()
        if cancel.cancelled:
            raise Cancelled("The call was cancelled before it ran.")
        if held:
            if alone and not all(held):
                raise ToolError("A read-only tool cannot make a call that changes something.")
            yield
            return
        self._enter(alone, cancel)
        mine = [alone]
        token = self._mine.set(mine)
        try:
            yield
        finally:
            mine.clear()  # Tasks that a user's tool left behind hold copies of this context.
            self._mine.reset(token)
            with self._lock:
                self._leave(alone)

    def _enter(self, alone: bool, cancel: Cancel) -> None:
        with self._lock:
            if not self._queue and self._admit(alone):
                return
            place = (alone, Event())
            self._queue.append(place)
        try:
            with cancel.calling(place[1].set):
                place[1].wait()
            if cancel.cancelled:
                raise Cancelled("The call was cancelled before it ran.")
        except BaseException:
            with self._lock:
                if place in self._queue:
                    self._queue.remove(place)
                    self._advance()
                else:
                    self._leave(alone)
            raise

    def _admit(self, alone: bool) -> bool:
        if self._writing or (alone and self._readers):
            return False
        self._writing = alone
        self._readers += not alone
        return True

    def _leave(self, alone: bool) -> None:
        self._writing = False
        self._readers -= not alone
        self._advance()

    def _advance(self) -> None:
        while self._queue and self._admit(self._queue[0][0]):
            self._queue.popleft()[1].set()
