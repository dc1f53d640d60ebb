"""What a backend is: a way to turn a mount plan and limits into a byte stream to the runner."""

import socket
from abc import ABC, abstractmethod

from sandbox.lanes.plan import Plan
from sandbox.lanes.scratch import Scratch
from sandbox.model import Limits

HOSTNAME = "sandbox"


USER_MARKS, TRUSTED_MARKS = "user.overlay.", "trusted.overlay."


class Connection(ABC):
    """The stdin and stdout of a started runner. Shutting the socket down ends the lane."""

    socket: socket.socket

    def unwrap(self, data: bytes) -> bytes:
        """The runner's stdout among these bytes from the socket."""
        return data

    @abstractmethod
    def last_words(self) -> str:
        """What the lane wrote to stderr, once the socket has ended."""

    @abstractmethod
    def dispose(self, patience: float) -> None:
        """Wait that long for the lane to end by itself, then kill it. Returns once it is gone, and never raises."""


class Backend(ABC):
    """Its module's `find(workspace)` proves cheaply that it is there, or raises `SetupError` with the remedy."""

    name: str
    version: str
    on_this_kernel = True
    """False where lanes run in a virtual machine."""
    view_marks = USER_MARKS
    """The prefix of the extended attributes with which a view marks its upper folder."""

    @abstractmethod
    def why_no_view(self) -> str | None: ...

    @abstractmethod
    def connect(self, plan: Plan, limits: Limits, scratch: Scratch) -> Connection:
        """Start a lane: no capabilities, no network, a read-only root, and the runner as PID 1."""
