"""Lanes as bubblewrap sandboxes.

bubblewrap enforces no limits, so each lane gets a cgroup where the machine delegates part of its cgroup v2 tree to us.
Nothing relies on that having worked: the runner reads its limits back, and itself watches any that it does not find.
"""

from __future__ import annotations

import os
import re
import shutil
import signal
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
from sandbox.fs import cgroups, nofollow, system
from sandbox.fs.paths import within
from sandbox.lanes.backends.backend import HOSTNAME, OVERLAYS, PYTHON_ARGUMENTS, Backend, Connection, python_command
from sandbox.lanes.backends.image_root import ImageFiles, root_mount
from sandbox.lanes.backends.user_namespace import IdRange, make_namespace, with_remedy
from sandbox.lanes.plan import Mode, Mount, Plan
from sandbox.model import Limits

_OLDEST, _WITH_SIZES, _WITH_NO_USERNS = (0, 4), (0, 7), (0, 8)
_INSTALL = "Install your system's bubblewrap package (on Debian or Ubuntu: sudo apt install bubblewrap)."
_ISOLATION = (
    *("--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--as-pid-1", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--hostname", HOSTNAME, "--chdir", "/"),
)
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
_OPTIONS = {Mode.READ: "--ro-bind", Mode.WRITE: "--bind", Mode.LINK: "--symlink"}
_CONTROLLERS = {"memory", "pids"}
_CPU_PERIOD = 100_000
_MOUNT_VIEWS = Path(__file__).with_name("mount_views.py")
_CGROUP = "/sys/fs/cgroup"


def find(workspace: str) -> Bubblewrap:
    """Never a program from the workspace, which an agent could have put there."""
    if sys.platform != "linux":
        raise SetupError("bubblewrap needs Linux.")
    for folder in [*os.get_exec_path(), "/usr/bin"]:
        found = shutil.which("bwrap", path=folder)
        if found and os.path.isabs(found):
            places = (os.path.realpath(folder), os.path.realpath(found))
            if not any(within(place, workspace) for place in places):
                return Bubblewrap(found, _version_of(found))
    raise SetupError(f"bubblewrap is not installed. {_INSTALL}")


def remove_leftovers(scratch: Path) -> None:
    """Remove the cgroups of a dead sandbox."""
    if parent := parent_cgroup():
        for folder in parent.glob(f"sandbox-{scratch.name}-*"):
            _remove_cgroup(str(folder))


class Bubblewrap(Backend):
    name = "bubblewrap"
    cgroup_advice = (
        "For the kernel to enforce it, use Docker, or on cgroup v2 start the agent under "
        "`systemd-run --user --scope -p Delegate=yes`. If systemd does not give your user the `cpu` controller, root "
        "can add `Delegate=cpu memory pids` under `[Service]` with `systemctl edit user@.service`."
    )

    def __init__(self, program: str, version: tuple[int, ...]) -> None:
        self.program, self._version = program, version
        self.version = ".".join(map(str, version))

    def why_no_view(self) -> str | None:
        if os.stat(self.program).st_mode & 0o4000:
            return f"{self.program} is setuid, and so refuses to make one. Install an ordinary build, or use Docker."
        return None

    def can_run(self, image: str | None, runtime: str | None) -> bool:
        """The trial has an empty root, so that not finding its program means that all else has worked."""
        if runtime or (image and self.why_no_view()):
            return False
        trial = [self.program, *_ISOLATION, "--proc", "/proc", "--", "/nonexistent"]
        return b"execvp" in subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, env={}).stderr

    @property
    def has_cgroups(self) -> bool:
        return parent_cgroup() is not None

    def connect(self, plan: Plan, limits: Limits, scratch: Path, image: ImageFiles | None = None) -> Connection:
        """A plan that names an image needs its files, which the connection closes."""
        if plan.runtime:
            raise SetupError(
                f"The policy names the runtime {plan.runtime}, and only Docker runs runtimes. "
                "Start a Docker engine, or remove `runtime:` from the policy."
            )
        assert image or not plan.image
        folder, mounts = scratch / f"lane-{os.urandom(4).hex()}", plan.mounts
        if image:
            mounts = (root_mount(image, (*mounts, Mount("/", _CGROUP)), folder), *mounts)
        launcher, inherited = [self.program], []
        if views := [mount for mount in mounts if mount.mode in OVERLAYS]:
            inherited.append(_user_namespace(self.program))
            layers = (path for view in views for path in (view.upper, view.work, view.source, *view.lowers, ","))
            launcher = [sys.executable, "-I", "-S", str(_MOUNT_VIEWS), str(inherited[0]), *layers, "--", *launcher]
        options = list(_ISOLATION)
        if self._version >= _WITH_NO_USERNS:
            options.append("--disable-userns")
        for mount in mounts:
            options += _options_for(mount)
        for name, value in image.env.items() if image else ():
            options += ["--setenv", name, value]
        size = ("--size", str(limits.memory // 2)) if self._version >= _WITH_SIZES else ()
        options += ["--proc", "/proc", "--dev", "/dev", *size, "--tmpfs", "/dev/shm"]
        host_nodes: list[str] = []
        if os.getuid() == 0:  # even with no capabilities, root owns the kernel's settings and the host's device nodes
            options += ["--remount-ro", "/proc"]
            for node in (node for node in _DEVICES if os.stat(node).st_uid == 0):
                if copy := _copy_of_device(node, folder):
                    options += ["--dev-bind", copy, node]
                else:
                    host_nodes.append(node)
        cgroup = create_cgroup(limits, scratch.name)
        if cgroup:
            options += ["--ro-bind", cgroup, _CGROUP]
        options += ["--remount-ro", "/dev", "--remount-ro", "/"]
        process = BubblewrapProcess(cgroup, folder, image)
        process.start(launcher, inherited, options, [*python_command(plan), *PYTHON_ARGUMENTS], host_nodes)
        return process


class BubblewrapProcess(Connection):
    """`--die-with-parent` means the thread that forked, so each lane has a thread that lives as long as it does."""

    def __init__(self, cgroup: str | None, folder: Path, image: ImageFiles | None = None) -> None:
        self._cgroup, self._folder, self._image = cgroup, folder, image

    def start(
        self, launcher: list[str], inherited: list[int], options: list[str], command: list[str], host_nodes: list[str]
    ) -> None:
        """`host_nodes` are the host's own device nodes that the lane gets, and must not be able to change."""
        self._stderr = tempfile.TemporaryFile(buffering=0, dir=self._folder.parent)  # noqa: SIM115
        self.socket, theirs = socket.socketpair()
        reader, writer = os.pipe()
        started: SimpleQueue[subprocess.Popen[bytes] | OSError] = SimpleQueue()

        def parent() -> None:
            try:
                if host_nodes:
                    _make_read_only(host_nodes)
                process = subprocess.Popen(
                    [*launcher, "--args", str(reader), "--", *command],
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=self._stderr,
                    pass_fds=[reader, *inherited],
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
            with theirs, open(reader, "rb"):
                self._parent.start()
                process = started.get()
            if isinstance(process, OSError):
                raise SetupError(f"Cannot start {launcher[-1]}: {process.strerror}.")
            self._process = process
            if self._cgroup:  # bubblewrap is still waiting for its options, so it has no child yet
                _enter_cgroup(self._cgroup, process.pid)
            arguments.write(b"".join(os.fsencode(option) + b"\0" for option in options))

    def stderr_tail(self) -> str:
        text = os.pread(self._stderr.fileno(), 4000, 0).decode(errors="replace").strip()
        return with_remedy(text) if re.search("namespace|uid map|RTM_NEWADDR", text) else text

    def dispose(self, timeout: float) -> None:
        self._parent.join(timeout)
        if self._parent.is_alive():
            self._kill()
        self._stderr.close()
        with suppress(OSError):
            nofollow.remove(self._folder)
        if self._image:
            self._image.close()
        if self._cgroup:
            _remove_cgroup(self._cgroup)

    def _kill(self) -> None:
        """Kill the runner rather than bubblewrap, whose exit then proves that the whole lane is gone."""
        with suppress(OSError):
            for child in system.children_of(self._process.pid):
                os.kill(child, signal.SIGKILL)
                self._parent.join(5)
        self._process.kill()
        self._parent.join(5)


def _options_for(mount: Mount) -> list[str]:
    if mount.mode in OVERLAYS:
        return ["--bind", mount.upper, mount.target]
    return [_OPTIONS[mount.mode], mount.source, mount.target]


@cache
def _user_namespace(program: str) -> int:
    """In which this user may mount, and keeps the ids that it has outside."""
    return make_namespace(program, [IdRange(os.getuid(), os.getuid(), 1)], [IdRange(os.getgid(), os.getgid(), 1)])


def _copy_of_device(node: str, folder: Path) -> str | None:
    """A copy to mount over the host's node, whose mode a command could change. None if no copy would work there."""
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
        if sys.platform == "linux" and not os.statvfs(folder).f_flag & os.ST_NODEV:
            copy, found = str(folder / os.path.basename(node)), os.stat(node)
            os.mknod(copy, found.st_mode, found.st_rdev)
            return copy
    return None


def _make_read_only(nodes: list[str]) -> None:
    """bubblewrap cannot do this itself: whatever it makes read-only, it also makes `nodev`."""
    try:
        system.make_read_only_for_thread(nodes)
    except OSError as error:
        raise OSError(
            error.errno,
            "as root, a command could change this machine's device nodes, which can be neither copied nor made "
            "read-only here. Run as an ordinary user, or use Docker",
        ) from error


@cache
def _version_of(program: str) -> tuple[int, ...]:
    try:
        said = subprocess.run([program, "--version"], capture_output=True, timeout=10, stdin=subprocess.DEVNULL).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"Cannot run {program}: {error}. {_INSTALL}") from error
    version = tuple(int(part) for part in re.findall(rb"\d+", said)[:3])
    if version < _OLDEST:
        raise SetupError(f"{program} is too old, or is not bubblewrap. {_INSTALL}")
    return version


def create_cgroup(limits: Limits, owner: str) -> str | None:
    parent = parent_cgroup()
    if parent is None:
        return None
    folder = parent / f"sandbox-{owner}-{os.urandom(4).hex()}"
    try:
        folder.mkdir()
    except OSError:
        return None
    for name, value in (
        ("memory.max", limits.memory),
        ("memory.swap.max", 0),
        ("pids.max", limits.processes),
        ("cpu.max", f"{round(limits.cpus * _CPU_PERIOD)} {_CPU_PERIOD}"),
    ):
        with suppress(OSError):
            (folder / name).write_text(str(value))
    return str(folder)


def _enter_cgroup(folder: str, pid: int) -> None:
    """If the move is refused, lift the limits, so that the runner does not take them for its own."""
    try:
        Path(folder, "cgroup.procs").write_text(str(pid))
    except OSError:
        for name in ("memory.max", "pids.max", "cpu.max"):
            with suppress(OSError):
                Path(folder, name).write_text("max")


def _remove_cgroup(folder: str) -> None:
    with suppress(OSError):
        os.rmdir(folder)


def delegated_cgroup(root: Path, membership: str) -> Path | None:
    """The nearest cgroup above ours that we may add to, and whose children get the controllers that we need.

    It has to be below systemd's `user@.service`, or else the root of a container's own tree: root may write anywhere,
    but the rest of the tree is not ours to change.
    """
    own = next((line[3:] for line in membership.splitlines() if line.startswith("0::")), "/")
    for place in Path(own.lstrip("/")).parents:
        folder = root / place
        given = any(part.startswith("user@") for part in place.parts) or (root / "cgroup.type").exists()
        with suppress(OSError):
            controllers = set((folder / "cgroup.subtree_control").read_text().split())
            if given and controllers >= _CONTROLLERS and os.access(folder / "cgroup.procs", os.W_OK):
                return folder
    return None


@cache
def parent_cgroup() -> Path | None:
    try:
        return delegated_cgroup(cgroups.ROOT, system.own_cgroups())
    except OSError:
        return None
