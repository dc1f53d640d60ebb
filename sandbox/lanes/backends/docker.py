"""Lanes as Docker containers. Each removes itself, and its volumes, when its stdin closes."""

from __future__ import annotations

import hashlib
import io
import os
import re
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from sandbox.errors import SetupError
from sandbox.fs import linux
from sandbox.lanes import bundle
from sandbox.lanes.backends import docker_engine
from sandbox.lanes.backends.base import HOSTNAME, TRUSTED_MARKS, Backend, Connection
from sandbox.lanes.plan import Mode, Mount, Plan
from sandbox.model import Limits
from sandbox.text import visible

if TYPE_CHECKING:
    from docker import APIClient

    from sandbox.lanes.scratch import Scratch

LABEL, OWNER_LABEL = "agent-tool-sandbox", "agent-tool-sandbox.owner"

_HOST_IMAGE = "agent-tool-sandbox-host"
_READ_ONLY = ("/dev", "/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger")
"""The engine's own list, and /dev: root owns that, and could make `>/dev/null` write to a file in later calls."""
_CGROUPS = "/sys/fs/cgroup"
_STDOUT = 1
_importing = threading.Lock()


class Docker(Backend):
    name = "docker"

    def __init__(self, target: docker_engine.Engine) -> None:
        self._engine = target
        self.on_this_kernel = target.on_this_kernel
        self.version = self._engine.version + (" (rootless)" if self._engine.rootless else "")
        if not self._engine.rootless and linux.can_mark(TRUSTED_MARKS):
            self.view_marks = TRUSTED_MARKS

    def why_no_view(self) -> str | None:
        if not self._engine.on_this_kernel:
            return "the Docker engine runs in a virtual machine, which cannot lay one over this machine's files."
        return None

    def connect(self, plan: Plan, limits: Limits, scratch: Scratch) -> Connection:
        if not plan.image and not self._engine.on_this_kernel:
            raise SetupError(
                "This Docker engine runs in a virtual machine, which cannot use the host's toolchain. "
                "Run `sandbox image build`, and name the image under `image:` in the policy."
            )
        scratch.remember_engine(self._engine.path)
        config = self.configure(plan, limits, scratch.owner)
        with client_of(self._engine, "start a container") as client:
            container = _create(client, config, plan)
            try:
                wanted = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
                attached: Any = client.attach_socket(container, params=wanted)
                with closing(attached._response):
                    sock = socket.socket(fileno=os.dup(attached.fileno()))
                try:
                    _start(client, container, plan)
                except BaseException:
                    sock.close()
                    raise
            except BaseException:
                _remove(client, container)
                raise
        return _Container(self._engine, container, sock)

    def configure(self, plan: Plan, limits: Limits, owner: str) -> dict[str, Any]:
        """The request that creates a lane's container."""
        labels, rootless = {LABEL: "lane", OWNER_LABEL: owner}, self._engine.rootless
        mounts = [mount for mount in plan.mounts if mount.mode is not Mode.LINK]
        return {
            "Image": plan.image or f"{_HOST_IMAGE}:{hashlib.sha256(repr(_links(plan)).encode()).hexdigest()[:12]}",
            "Entrypoint": [plan.python],
            "Cmd": list(bundle.ARGUMENTS),
            "User": "0:0" if rootless else f"{os.getuid()}:{os.getgid()}",  # a rootless engine's root is the user
            "Hostname": HOSTNAME,
            "WorkingDir": "/",
            "Labels": labels,
            "Healthcheck": {"Test": ["NONE"]},
            **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True),
            "HostConfig": {
                "AutoRemove": True,
                "Init": False,
                "ReadonlyRootfs": True,
                "ReadonlyPaths": [*_READ_ONLY, *(_cgroup_mounts() if self._engine.remaps_users else ())],
                "NetworkMode": "none",
                "IpcMode": "private",
                "UsernsMode": "host" if self._engine.remaps_users else "",
                "GroupAdd": [] if rootless else [str(group) for group in os.getgroups()],
                "CapDrop": ["ALL"],
                "SecurityOpt": ["no-new-privileges", "label=disable"],
                "LogConfig": {"Type": "none"},
                "Memory": limits.memory,
                "MemorySwap": limits.memory,
                "ShmSize": limits.memory // 2,
                "PidsLimit": limits.processes,
                "NanoCpus": round(min(limits.cpus, self._engine.cpus) * 1e9) if self._engine.limits_cpus else 0,
                "Mounts": [self._mount(mount, labels) for mount in (*mounts, *_below_read_only(mounts))],
            },
        }

    def _mount(self, mount: Mount, labels: dict[str, str]) -> dict[str, Any]:
        _check_names(mount)
        if mount.mode is not Mode.VIEW:
            return {"Type": "bind", "Source": mount.source, "Target": mount.target, "ReadOnly": mount.mode is Mode.READ}
        lower, upper, work = (re.sub(r"([\\,:])", r"\\\1", path) for path in (mount.source, mount.upper, mount.work))
        redirects = "on" if mount.source == mount.target else "off"  # Only the workspace's scan can follow them.
        marks = f"redirect_dir={redirects}" if self.view_marks == TRUSTED_MARKS else "userxattr"
        options = f"lowerdir={lower},upperdir={upper},workdir={work},{marks},index=off,metacopy=off"
        driver = {"Name": "local", "Options": {"type": "overlay", "device": "overlay", "o": options}}
        volume = {"NoCopy": True, "Labels": labels, "DriverConfig": driver}
        return {"Type": "volume", "Target": mount.target, "VolumeOptions": volume}


class _Container(Connection):
    """The engine wraps each piece of output in a header: the stream's number, three zeros, and a length."""

    def __init__(self, running_on: docker_engine.Engine, container: str, sock: socket.socket) -> None:
        self.socket = sock
        self._engine, self._id = running_on, container
        self._header = self._stderr = b""
        self._stream = self._left = 0

    def unwrap(self, data: bytes) -> bytes:
        pieces, at = [], 0
        while at < len(data):
            piece = data[at : at + (self._left or 8 - len(self._header))]
            at += len(piece)
            if not self._left:
                self._header += piece
                if len(self._header) == 8:
                    self._stream, self._left, self._header = self._header[0], int.from_bytes(self._header[4:]), b""
                continue
            self._left -= len(piece)
            if self._stream == _STDOUT:
                pieces.append(piece)
            else:
                self._stderr = (self._stderr + piece)[-4000:]
        return b"".join(pieces)

    def last_words(self) -> str:
        return self._stderr.decode(errors="replace").strip()

    def dispose(self, patience: float) -> None:
        with suppress(SetupError), client_of(self._engine, "remove a container") as client:
            if not patience or not _await_removal(client, self._id, patience):
                _remove(client, self._id)


def sweep(path: str, owner: str) -> None:
    """Remove the containers and volumes of one dead sandbox, and nothing else."""
    theirs: dict[str, Any] = {"label": [LABEL, f"{OWNER_LABEL}={owner}"]}
    with client_of(docker_engine.describe(path), "remove what a dead sandbox left") as client:
        for container in client.containers(all=True, quiet=True, filters=theirs):
            _remove(client, container["Id"])
        for volume in client.volumes(filters=theirs)["Volumes"] or ():
            client.remove_volume(volume["Name"], force=True)


@contextmanager
def client_of(target: docker_engine.Engine, purpose: str) -> Iterator[APIClient]:
    from docker import APIClient
    from docker.errors import DockerException

    try:
        with APIClient(f"unix://{target.path}", version=target.api) as client:
            client.trust_env = False
            yield client
    except (DockerException, OSError) as error:
        cause = getattr(error, "explanation", None) or f"the engine at {target.path} does not answer ({error})"
        raise SetupError(f"Docker could not {purpose}: {cause}. `sandbox doctor` checks the machine.") from error


def _create(client: Any, config: dict[str, Any], plan: Plan) -> str:
    from docker.errors import NotFound

    name = f"sandbox-{config['Labels'][OWNER_LABEL]}-{os.urandom(3).hex()}"
    with suppress(NotFound):
        return str(client.create_container_from_config(config, name)["Id"])
    if plan.image:
        raise SetupError(f"Docker has no image called {plan.image}. Pull it, or make it with `sandbox image build`.")
    with _importing:
        if not client.images(config["Image"], quiet=True):
            repository, _, tag = config["Image"].partition(":")
            client.import_image_from_data(_archive(_links(plan)), repository, tag, changes=[f"LABEL {LABEL}=host"])
    return str(client.create_container_from_config(config, name)["Id"])


def _start(client: APIClient, container: str, plan: Plan) -> None:
    from docker.errors import APIError

    try:
        client.start(container)
    except APIError as error:
        if plan.image and re.search("executable file .*not found", str(error.explanation)):
            raise SetupError(
                f"The image {plan.image} has no {plan.python} on its PATH, and a lane needs Python 3.9 or later. "
                f"Add it with `sandbox image build --base {plan.image}`, and name the new image in the policy."
            ) from error
        raise


def _remove(client: APIClient, container: str) -> None:
    with suppress(OSError):  # it may be removing itself
        client.remove_container(container, v=True, force=True)
        return
    _await_removal(client, container, 10)


def _await_removal(client: APIClient, container: str, patience: float) -> bool:
    from docker.errors import NotFound

    try:
        with suppress(NotFound):
            client.wait(container, timeout=patience, condition="removed")  # type: ignore[arg-type]
    except OSError:
        return False
    return True


def _cgroup_mounts() -> list[str]:
    """An engine that remaps users leaves these writable in every container, so root could raise its own limits.

    With cgroup v1 each controller is a mount of its own, which has the same name in a container as on the host.
    """
    controllers = linux.mount_types() if sys.platform == "linux" else {}
    return [_CGROUPS, *(point for point in controllers if os.path.dirname(point) == _CGROUPS)]


def _check_names(mount: Mount) -> None:
    """The engine's JSON would turn any other name into a different one, and leave the real file uncovered."""
    for path in (mount.target, mount.source, mount.upper, mount.work):
        try:
            path.encode()
        except UnicodeEncodeError:
            raise SetupError(
                f"{visible(path)} has to be mounted, but its name is not valid UTF-8, which Docker needs. "
                "Rename it, or use --backend bubblewrap."
            ) from None


def _links(plan: Plan) -> list[tuple[str, str]]:
    return sorted((mount.target, mount.source) for mount in plan.mounts if mount.mode is Mode.LINK)


def _archive(links: list[tuple[str, str]]) -> bytes:
    """An image that is empty but for these symlinks. The host's toolchain is mounted into it."""
    import tarfile

    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for path, text in links:
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.type, entry.linkname = tarfile.SYMTYPE, text
            archive.addfile(entry)
    return data.getvalue()


def _below_read_only(mounts: list[Mount]) -> list[Mount]:
    """Docker before 25 leaves what is mounted below a read-only folder writable, so each needs a mount of its own."""
    points = linux.mount_types() if sys.platform == "linux" else {}
    targets = {mount.target for mount in mounts}
    added = {}
    for mount in mounts:
        for point in points if mount.mode is Mode.READ else ():
            if point.startswith(f"{mount.source}/"):
                place = target = mount.target + point[len(mount.source) :]
                while place not in targets:
                    place = os.path.dirname(place)
                if place == mount.target:
                    added[target] = Mount(point, target)
    return list(added.values())


def find(workspace: str) -> Docker:
    return Docker(docker_engine.describe(docker_engine.find_socket()))
