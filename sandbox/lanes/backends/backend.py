"""What a backend is: a way to turn a mount plan and limits into a byte stream to the runner."""

import socket
from abc import ABC, abstractmethod
from pathlib import Path

from sandbox.lanes.plan import Mode, Plan
from sandbox.model import Limits

HOSTNAME = "sandbox"
PYTHON_ARGUMENTS = ("-I", "-S", "-X", "utf8", "-c", "import sys,marshal;exec(marshal.load(sys.stdin.buffer))")
"""What a backend gives the lane's Python, which then reads the runner's code from its stdin."""
OVERLAYS = (Mode.VIEW, Mode.CACHE)
USER_MARKS, TRUSTED_MARKS = "user.overlay.", "trusted.overlay."


class Connection(ABC):
    """The stdin and stdout of a started runner. Shutting the socket down ends the lane."""

    socket: socket.socket
    direct_address: str | None = None
    """The path in the lane of a Unix socket that is quicker than stdin and stdout, if the backend offers one."""

    def runner_started(self, direct: bool) -> None:  # noqa: B027
        """Called before any command runs. If the runner has connected `direct`ly, that becomes `socket`."""

    def unwrap(self, data: bytes) -> bytes:
        """The runner's stdout among these bytes from the socket."""
        return data

    @abstractmethod
    def stderr_tail(self) -> str:
        """What the lane wrote to stderr, once the socket has ended."""

    @abstractmethod
    def dispose(self, timeout: float) -> None:
        """Wait that long for the lane to end by itself, then kill it. Returns once it is gone, and never raises."""


class Backend(ABC):
    """A container runtime. Other code asks for these capabilities, and uses `name` only in messages.

    Its module has two functions. `find(workspace)` proves cheaply that the backend is there and returns it, or raises
    `SetupError` with the remedy. `remove_leftovers(scratch)` removes what it made for a sandbox that has died.
    """

    name: str
    version: str
    on_this_kernel = True
    """False where lanes run in a virtual machine."""
    view_marks = USER_MARKS
    """The prefix of the extended attributes with which a view marks its upper folder."""
    cgroup_advice: str
    """What the user can do if one of a lane's limits is not enforced by a cgroup."""

    @property
    @abstractmethod
    def has_cgroups(self) -> bool:
        """Whether it expects the kernel to enforce a lane's memory and processes. The runner finds out for sure."""

    @abstractmethod
    def can_run(self, image: str | None, runtime: str | None) -> bool:
        """Whether it expects to start lanes of this image and runtime. It may make a short trial."""

    @abstractmethod
    def why_no_view(self) -> str | None:
        """Why this backend cannot make a copy-on-write view, if it cannot."""

    @abstractmethod
    def connect(self, plan: Plan, limits: Limits, scratch: Path) -> Connection:
        """Start a lane: no capabilities, no network, a read-only root, and the runner as PID 1.

        The backend may keep files in the sandbox's `scratch` folder, and labels what it makes with that folder's name.
        """
