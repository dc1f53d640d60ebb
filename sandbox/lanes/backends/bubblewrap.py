"""Lanes as bubblewrap sandboxes."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import SimpleQueue

from sandbox.errors import SetupError
from sandbox.fs.paths import within
from sandbox.lanes import bundle
from sandbox.lanes.backends import cgroups
from sandbox.lanes.backends.base import HOSTNAME, Backend, Connection
from sandbox.lanes.plan import Mode, Mount, Plan
from sandbox.lanes.scratch import Scratch
from sandbox.model import Limits

_OLDEST, _WITH_SIZES, _WITH_NO_USERNS, _WITH_VIEWS = (0, 4), (0, 7), (0, 8), (0, 11)
_INSTALL = "Install your system's bubblewrap package (on Debian or Ubuntu: sudo apt install bubblewrap)."
_ISOLATION = (
    *("--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--as-pid-1", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--hostname", HOSTNAME, "--chdir", "/"),
)
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
_CLONE_NEWNS = 0x20000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE = 0x1, 0x20, 0x1000, 0x4000, 0x80000
_OPTIONS = {Mode.READ: "--ro-bind", Mode.WRITE: "--bind", Mode.LINK: "--symlink"}


class Bubblewrap(Backend):
    name = "bubblewrap"

    def __init__(self, program: str) -> None:
        self._program = program
        self._version = _version_of(self._program)
        self.version = ".".join(map(str, self._version))
        if self._version < _OLDEST:
            raise SetupError(f"{self._program} is too old, or is not bubblewrap. {_INSTALL}")

    def why_no_view(self) -> str | None:
        if self._version < _WITH_VIEWS:
            return f"bubblewrap {self.version} cannot make one. Install 0.11 or later, or use Docker."
        if os.stat(self._program).st_mode & 0o4000:
            return f"{self._program} is setuid, and so refuses to make one. Install an ordinary build, or use Docker."
        return None

    def connect(self, plan: Plan, limits: Limits, scratch: Scratch) -> Connection:
        if plan.image:
            raise SetupError(
                f"The policy names the image {plan.image}, and only Docker runs images. "
                "Start a Docker engine, or remove `image:` from the policy."
            )
        options = list(_ISOLATION)
        if self._version >= _WITH_NO_USERNS:
            options.append("--disable-userns")
        for mount in plan.mounts:
            options += _options_for(mount)
        size = ("--size", str(limits.memory // 2)) if self._version >= _WITH_SIZES else ()
        options += ["--proc", "/proc", "--dev", "/dev", *size, "--tmpfs", "/dev/shm"]
        devices = scratch.path / f"dev-{os.urandom(4).hex()}"
        exposed: list[str] = []
        if os.getuid() == 0:  # even with no capabilities, root owns the kernel's settings and the host's device nodes
            options += ["--remount-ro", "/proc"]
            for node in (node for node in _DEVICES if os.stat(node).st_uid == 0):
                if copy := _copy_of_device(node, devices):
                    options += ["--dev-bind", copy, node]
                else:
                    exposed.append(node)
        cgroup = cgroups.create(limits, scratch.owner)
        if cgroup:
            options += ["--ro-bind", cgroup, "/sys/fs/cgroup"]
        options += ["--remount-ro", "/dev", "--remount-ro", "/"]
        return _Sandbox(self._program, options, [plan.python, *bundle.ARGUMENTS], cgroup, devices, exposed)


class _Sandbox(Connection):
    """`--die-with-parent` means the thread that forked, so each lane has a thread that lives as long as it does."""

    def __init__(
        self,
        program: str,
        options: list[str],
        command: list[str],
        cgroup: str | None,
        devices: Path,
        exposed: list[str],
    ) -> None:
        self._cgroup, self._devices = cgroup, devices
        self._stderr = tempfile.TemporaryFile(buffering=0, dir=devices.parent)  # noqa: SIM115
        self.socket, theirs = socket.socketpair()
        listing, writer = os.pipe()
        started: SimpleQueue[subprocess.Popen[bytes] | OSError] = SimpleQueue()

        def parent() -> None:
            try:
                if exposed:
                    _make_read_only(exposed)
                process = subprocess.Popen(
                    [program, "--args", str(listing), "--", *command],
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=self._stderr,
                    pass_fds=[listing],
                    env={},
                    cwd="/",
                    start_new_session=True,
                )
            except OSError as error:
                started.put(error)
            else:
                started.put(process)
                process.wait()

        self._parent = threading.Thread(target=parent, name="sandbox-bubblewrap", daemon=True)
        with suppress(BrokenPipeError), open(writer, "wb") as arguments:
            with theirs, open(listing, "rb"):
                self._parent.start()
                process = started.get()
            if isinstance(process, OSError):
                raise SetupError(f"Cannot start {program}: {process.strerror}.")
            self._process = process
            if cgroup:  # bubblewrap is still waiting for its options, so it has no child yet
                cgroups.enter(cgroup, process.pid)
            arguments.write(b"".join(os.fsencode(option) + b"\0" for option in options))

    def last_words(self) -> str:
        words = os.pread(self._stderr.fileno(), 4000, 0).decode(errors="replace").strip()
        if re.search("namespace|uid map|RTM_NEWADDR", words):
            words += (
                " (This machine may not let ordinary programs make user namespaces. Allow them, or on Ubuntu give "
                "bwrap an AppArmor profile with `userns`, or use Docker.)"
            )
        return words

    def dispose(self, patience: float) -> None:
        self._parent.join(patience)
        if self._parent.is_alive():
            self._kill()
        self._stderr.close()
        shutil.rmtree(self._devices, ignore_errors=True)
        if self._cgroup:
            cgroups.remove(self._cgroup)

    def _kill(self) -> None:
        """Kill the runner rather than bubblewrap, whose exit then proves that the whole lane is gone."""
        pid = self._process.pid
        with suppress(OSError), open(f"/proc/{pid}/task/{pid}/children") as children:
            for child in children.read().split():
                os.kill(int(child), 9)
                self._parent.join(5)
        self._process.kill()
        self._parent.join(5)


def _options_for(mount: Mount) -> list[str]:
    if mount.mode is Mode.VIEW:
        return ["--overlay-src", mount.source, "--overlay", mount.upper, mount.work, mount.target]
    return [_OPTIONS[mount.mode], mount.source, mount.target]


def _copy_of_device(node: str, folder: Path) -> str | None:
    """A copy to mount over the host's node, whose mode a command could change. None if no copy would work there."""
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
        if not os.statvfs(folder).f_flag & os.ST_NODEV:
            copy, found = str(folder / os.path.basename(node)), os.stat(node)
            os.mknod(copy, found.st_mode, found.st_rdev)
            return copy
    return None


def _make_read_only(nodes: list[str]) -> None:
    """Give this thread, and so its child, a mount namespace in which these device nodes work but cannot be changed.

    bubblewrap cannot do that itself: whatever it makes read-only, it also makes `nodev`.
    """
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)

    def check(result: int) -> None:
        if result:
            raise OSError(
                ctypes.get_errno(),
                "as root, a command could change this machine's device nodes, which can be neither copied nor made "
                "read-only here. Run as an ordinary user, or use Docker",
            )

    check(libc.unshare(_CLONE_NEWNS))
    check(libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_SLAVE), None))
    for node in map(os.fsencode, nodes):
        kept = os.statvfs(node).f_flag & (os.ST_NOSUID | os.ST_NOEXEC)  # `mount` has the same numbers for these.
        check(libc.mount(node, node, None, ctypes.c_ulong(_MS_BIND), None))
        check(libc.mount(None, node, None, ctypes.c_ulong(_MS_REMOUNT | _MS_BIND | _MS_RDONLY | kept), None))


def find(workspace: str) -> Bubblewrap:
    """Never a program from the workspace, which an agent could have put there."""
    if sys.platform != "linux":
        raise SetupError("bubblewrap needs Linux.")
    for folder in [*os.get_exec_path(), "/usr/bin"]:
        found = shutil.which("bwrap", path=folder)
        if found and os.path.isabs(found):
            places = (os.path.realpath(folder), os.path.realpath(found))
            if not any(within(place, workspace) for place in places):
                return Bubblewrap(found)
    raise SetupError(f"bubblewrap is not installed. {_INSTALL}")


@cache
def _version_of(program: str) -> tuple[int, ...]:
    try:
        said = subprocess.run([program, "--version"], capture_output=True, timeout=10, stdin=subprocess.DEVNULL).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"Cannot run {program}: {error}. {_INSTALL}") from error
    return tuple(int(part) for part in re.findall(rb"\d+", said)[:3])
