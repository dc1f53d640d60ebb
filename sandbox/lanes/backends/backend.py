"""What a backend is: a way to turn a mount plan and limits into a byte stream to the runner."""

import os
import socket
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from sandbox.lanes.plan import Mode, Plan
from sandbox.model import Limits
from sandbox.policy.context import OWN_HOST

HOSTNAME = OWN_HOST
LABEL = "agent-tool-sandbox"
"""Marks all that we make in an engine."""
PYTHON_ARGUMENTS = ("-I", "-S", "-X", "utf8", "-c", "import sys,marshal;exec(marshal.load(sys.stdin.buffer))")
"""What a backend gives the lane's Python, which then reads the runner's code from its stdin."""
OVERLAYS = (Mode.VIEW, Mode.CACHE)
USER_MARKS, TRUSTED_MARKS = "user.overlay.", "trusted.overlay."
DEFAULT_IMAGE = "sandbox-tools"
GUEST_LAYERS = "/sandbox/layers"
TOOLS = "/sandbox/tools"
"""Where a lane on an image has its copies of this machine's programs."""
PYTHON = f"{TOOLS}/bin/python"


def tool_command(name: str) -> list[str]:
    """Starts one of `TOOLS` through its own loader, which is named for it so that the process is too."""
    own, called = f"{TOOLS}/libexec/{name}", PYTHON if name == "python" else name
    return [f"{own}/{name}", "--library-path", own, "--argv0", called, f"{own}/program"]


def python_command(plan: Plan) -> list[str]:
    """`PYTHON` is a script, whose shell would drop some of an image's variables and add others."""
    return tool_command("python") if plan.python == PYTHON else [plan.python]


def guest_layer(number: int, top: str = GUEST_LAYERS) -> str:
    """In a virtual machine, the folder with the `upper` and `work` of a plan's view mount, as the lane can read it."""
    return f"{top}/{number}"


def is_deletion(status: os.stat_result) -> bool:
    """Whether an entry of an upper layer marks a deletion: as the kernel does, or as a copy from a guest does."""
    return status.st_mode == stat.S_IFIFO or (stat.S_ISCHR(status.st_mode) and status.st_rdev == 0)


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
    """False where lanes run in a virtual machine. A view's layers are then at `guest_layer`, and not on the host."""
    default_image: str | None = None
    """What lanes use if the policy names no image, where they cannot have the host's toolchain."""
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

    def prepare(self, image: str | None, show: Callable[[str], object]) -> None:  # noqa: B027
        """Do whatever is slow and comes before the first lane with the policy's image. `show` gets the progress."""

    @abstractmethod
    def connect(self, plan: Plan, limits: Limits, scratch: Path) -> Connection:
        """Start a lane: no capabilities, no network, a read-only root, and the runner as PID 1.

        The backend may keep files in the sandbox's `scratch` folder, and labels what it makes with that folder's name.
        """
