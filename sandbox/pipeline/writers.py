"""The one lock that all writers of a workspace share, whichever process they are in."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sandbox import places
from sandbox.cancel import Cancel, Cancelled

_POLL = 0.005


class WritersLock:
    """A file lock in the state folder. Each holder leaves a new token in the file, to show that it was there."""

    def __init__(self, workspace: str) -> None:
        self._path = places.workspace_state_dir(workspace) / "writers.lock"

    @contextmanager
    def hold(self, cancel: Cancel) -> Iterator[bytes]:
        """Wait for the lock, and yield the token of its last holder."""
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            while not _try_lock(descriptor):
                if cancel.cancelled:
                    raise Cancelled("The call was cancelled before it ran.")
                time.sleep(_POLL)
            last = os.read(descriptor, 16)
            try:
                yield last
            finally:
                os.pwrite(descriptor, os.urandom(16), 0)
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would not do, if a forked child has a copy.
            os.close(descriptor)

    def token(self) -> bytes:
        """It differs once another write has ended."""
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return b""


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
