"""The locks that order the calls on one workspace.

Within a sandbox, a `ReadWriteLock` lets calls that only read run side by side, and any other alone. Between sandboxes,
in any process, the `WritersLock` lets one write at a time. A writer takes them in that order.
"""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from threading import Event, Lock

from sandbox import places
from sandbox.cancel import Cancel, Cancelled
from sandbox.errors import ToolError
from sandbox.fs.files import locked

_CANCELLED = "The call was cancelled before it ran."


class ReadWriteLock:
    """Waiters are served in order of arrival, so neither readers nor writers starve.

    A user's own tool may make calls while it holds the lock. Those share its hold, and so cannot wait for it for ever.
    """

    def __init__(self) -> None:
        self._mutex = Lock()
        self._readers = 0
        self._writing = False
        self._queue: deque[tuple[bool, Event]] = deque()
        self._hold: ContextVar[Sequence[bool]] = ContextVar("writing", default=())
        """While this context holds the lock: one item, which says whether for writing."""

    @property
    def held(self) -> bool:
        """Whether the code that asks runs under this lock already."""
        return bool(self._hold.get())

    def read(self, cancel: Cancel) -> AbstractContextManager[None]:
        return self._holding(False, cancel)

    def write(self, cancel: Cancel) -> AbstractContextManager[None]:
        return self._holding(True, cancel)

    @contextmanager
    def write_unless_cancelled(self, cancel: Cancel) -> Iterator[None]:
        """A cancelled call goes on without the lock, to be put on record. It will run nothing."""
        with ExitStack() as stack:
            with suppress(Cancelled):
                stack.enter_context(self.write(cancel))
            yield

    @contextmanager
    def _holding(self, writing: bool, cancel: Cancel) -> Iterator[None]:
        if cancel.cancelled:
            raise Cancelled(_CANCELLED)
        if outer := self._hold.get():
            if writing and not all(outer):
                raise ToolError("A read-only tool cannot make a call that changes something.")
            yield
            return
        self._acquire(writing, cancel)
        hold = [writing]
        token = self._hold.set(hold)
        try:
            yield
        finally:
            hold.clear()  # Tasks that a user's tool left behind have copies of this context.
            self._hold.reset(token)
            with self._mutex:
                self._release(writing)

    def _acquire(self, writing: bool, cancel: Cancel) -> None:
        with self._mutex:
            if not self._queue and self._admit(writing):
                return
            place = (writing, Event())
            self._queue.append(place)
        try:
            with cancel.calling(place[1].set):
                place[1].wait()
            if cancel.cancelled:
                raise Cancelled(_CANCELLED)
        except BaseException:
            with self._mutex:
                if place in self._queue:
                    self._queue.remove(place)
                    self._admit_waiters()
                else:
                    self._release(writing)
            raise

    def _admit(self, writing: bool) -> bool:
        if self._writing or (writing and self._readers):
            return False
        if writing:
            self._writing = True
        else:
            self._readers += 1
        return True

    def _release(self, writing: bool) -> None:
        if writing:
            self._writing = False
        else:
            self._readers -= 1
        self._admit_waiters()

    def _admit_waiters(self) -> None:
        while self._queue and self._admit(self._queue[0][0]):
            self._queue.popleft()[1].set()


class WritersLock:
    """A file lock in the state folder. Each holder leaves a new token in the file, to show that it was there."""

    def __init__(self, workspace: str) -> None:
        self._path = places.workspace_state_dir(workspace) / "writers.lock"

    @contextmanager
    def hold(self, cancel: Cancel) -> Iterator[bytes]:
        """Wait for the lock, and yield the token of its last holder."""
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            lock = locked(self._path, create=True, give_up=lambda: cancel.cancelled)
        except BlockingIOError:
            raise Cancelled(_CANCELLED) from None
        with lock:
            try:
                yield os.read(lock.descriptor, 16)
            finally:
                with suppress(OSError):  # On a full disk, a conflict with this write is refused and not run again.
                    os.pwrite(lock.descriptor, os.urandom(16), 0)

    def token(self) -> bytes:
        """The token differs once another write has ended."""
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return b""
