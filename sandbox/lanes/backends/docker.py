"""Lanes as containers of Docker, or of Podman through the same API. Each removes itself when its stdin closes.

The SDK creates, starts and removes them. Importing it takes over 100 ms, so the engine is found and asked what it is
without the SDK: judging a call needs that much, and so does falling back to another backend.

The engine relays a container's stdin and stdout through two more processes, which slows every call and halves the speed
of large output. So the runner is offered a Unix socket that leads straight to the host, in a folder that only its own
lane has. It connects before it runs anything, and the socket's name is then removed, so no command ever finds it. A
runner that cannot connect keeps to the relay, and so does one in a virtual machine.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import re
import socket
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sandbox.errors import SetupError
from sandbox.fs import nofollow, system
from sandbox.lanes.backends.backend import (
    DEFAULT_IMAGE,
    GUEST_LAYERS,
    HOSTNAME,
    LABEL,
    OVERLAYS,
    PYTHON_ARGUMENTS,
    TRUSTED_MARKS,
    USER_MARKS,
    Backend,
    Connection,
    guest_layer,
    python_command,
)
from sandbox.lanes.backends.images import build_if_missing
from sandbox.lanes.plan import Mode, Mount, Plan
from sandbox.model import Limits
from sandbox.text import visible

if TYPE_CHECKING:
    from docker import APIClient


OWNER_LABEL = f"{LABEL}.owner"

_HOST_IMAGE = "agent-tool-sandbox-host"
_READ_ONLY = ("/dev", "/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger")
"""The engine's own list, and /dev: root owns that, and could make `>/dev/null` write to a file in later calls."""
_CGROUPS = "/sys/fs/cgroup"
_STDOUT = 1
_importing = threading.Lock()
_DIRECT_SOCKET = "/sandbox/shortcut/socket"
_ENGINE_LINK = "engine"
"""A symlink in the scratch folder to the engine's socket, which says where to look for what a dead sandbox left."""
_DEFAULT_SOCKET = "/var/run/docker.sock"
MAX_API_VERSION = (1, 47)
_INFO_TIMEOUT = 10


@dataclass(frozen=True, slots=True)
class DockerEngine:
    """What an engine says about itself."""

    path: str
    """Its Unix socket."""
    api: str
    version: str
    cpus: int
    rootless: bool
    remaps_users: bool
    limits_cpus: bool
    on_this_kernel: bool
    has_cgroups: bool = True
    podman: bool = False
    runtimes: tuple[str, ...] = ()


def find(workspace: str) -> Docker:
    engine = describe_engine(find_socket())
    trusted = engine.on_this_kernel and not engine.rootless and system.can_mark(TRUSTED_MARKS)
    return Docker(engine, TRUSTED_MARKS if trusted else USER_MARKS)


def remove_leftovers(scratch: Path) -> None:
    """Remove the containers and volumes of one dead sandbox, and nothing else."""
    link = scratch / _ENGINE_LINK
    if not link.exists():
        return
    theirs: dict[str, Any] = {"label": f"{OWNER_LABEL}={scratch.name}"}  # Of two labels, Podman would take either.
    with client_of(describe_engine(os.readlink(link)), "remove what a dead sandbox left") as client:
        for container in client.containers(all=True, quiet=True, filters=theirs):
            _remove(client, container["Id"])
        _remove_volumes(client, [volume["Name"] for volume in client.volumes(filters=theirs)["Volumes"] or ()])


def find_socket() -> str:
    """`DOCKER_HOST`, else the chosen context, else the usual places."""
    host = os.environ.get("DOCKER_HOST") or _host_of_context()
    if not host:
        own = os.environ.get("XDG_RUNTIME_DIR", "/nonexistent")
        usual = (_DEFAULT_SOCKET, f"{own}/docker.sock", f"{own}/podman/podman.sock", "/run/podman/podman.sock")
        usable = (path for path in usual if os.access(path, os.W_OK))
        return next(usable, _DEFAULT_SOCKET)
    if not host.startswith("unix://"):
        raise SetupError(
            f"The Docker engine at {host} is not on a Unix socket, so it may not see this machine's files. "
            "Point DOCKER_HOST or DOCKER_CONTEXT at a local engine."
        )
    return host.removeprefix("unix://")


def describe_engine(path: str, timeout: float = _INFO_TIMEOUT) -> DockerEngine:
    try:
        with socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(timeout)
            sock.connect(path)
            sock.sendall(b"GET /info HTTP/1.0\r\nHost: docker\r\n\r\n")
            with sock.makefile("rb") as reply:
                head, _, body = reply.read(1 << 20).partition(b"\r\n\r\n")
        api = head.lower().partition(b"\napi-version:")[2].split()[0].decode()
        return from_info(path, api, json.loads(body))
    except PermissionError:
        raise SetupError(
            f"This user may not use the Docker engine at {path}. Join the `docker` group, or set up rootless Docker."
        ) from None
    except OSError as error:
        raise SetupError(
            f"No Docker engine answers at {path} ({error.strerror or error}). Start one, or install Docker."
        ) from None
    except (ValueError, LookupError, TypeError):
        raise SetupError(f"What answers at {path} is not a working Docker engine. Check `docker info`.") from None


def from_info(path: str, api: str, info: dict[str, Any]) -> DockerEngine:
    security, podman = info.get("SecurityOptions") or (), "BuildahVersion" in info
    rootless = "name=rootless" in security or bool(info.get("Rootless"))
    has_cgroups = info.get("CgroupDriver") != "none" and not (rootless and info.get("CgroupVersion") == "1")
    return DockerEngine(
        path=path,
        api=".".join(map(str, min(tuple(map(int, api.split("."))), MAX_API_VERSION))),
        version=info["ServerVersion"],
        cpus=info["NCPU"],
        rootless=rootless,
        remaps_users="name=userns" in security,
        limits_cpus=has_cgroups and bool(info.get("CpuCfsQuota")),
        on_this_kernel=info["KernelVersion"] == os.uname().release and "Desktop" not in info["OperatingSystem"],
        has_cgroups=has_cgroups,
        podman=podman,
        runtimes=() if podman else tuple(info.get("Runtimes") or ()),  # Podman lists some, and ignores the choice.
    )


def _host_of_context() -> str | None:
    folder = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
    name = os.environ.get("DOCKER_CONTEXT") or _lookup(folder / "config.json", "currentContext")
    if not name or name == "default":
        return None
    meta = folder / "contexts" / "meta" / hashlib.sha256(os.fsencode(name)).hexdigest() / "meta.json"
    if host := _lookup(meta, "Endpoints", "docker", "Host"):
        return host
    raise SetupError(f"There is no Docker context called {name!r}. Choose one from `docker context ls`.")


def _lookup(file: Path, *keys: str) -> str | None:
    try:
        value = json.loads(file.read_bytes())
        for key in keys:
            value = value[key]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return str(value)


class Docker(Backend):
    name = "docker"
    cgroup_advice = (
        "For the kernel to enforce it, the engine needs that cgroup controller. A rootless one needs cgroup v2, and "
        "`Delegate=cpu memory pids` under `[Service]`, which root can add with `systemctl edit user@.service`."
    )

    def __init__(self, engine: DockerEngine, view_marks: str = USER_MARKS) -> None:
        self._engine, self.view_marks = engine, view_marks
        self.on_this_kernel = engine.on_this_kernel
        self.default_image = None if engine.on_this_kernel else DEFAULT_IMAGE
        self._has_default_image = False
        known = {"Podman": engine.podman, "rootless": engine.rootless, "in a virtual machine": not self.on_this_kernel}
        traits = [name for name, given in known.items() if given]
        self.version = engine.version + (f" ({', '.join(traits)})" if traits else "")

    @property
    def has_cgroups(self) -> bool:
        return self._engine.has_cgroups

    def can_run(self, image: str | None, runtime: str | None) -> bool:
        return runtime in (None, *self._engine.runtimes)

    def why_no_view(self) -> str | None:
        return None

    def prepare(self, image: str | None, show: Callable[[str], object]) -> None:
        if self.default_image and image in (None, self.default_image) and not self._has_default_image:
            with client_of(self._engine, "build the default image") as client:
                build_if_missing(client, self.default_image, show)
            self._has_default_image = True

    def connect(self, plan: Plan, limits: Limits, scratch: Path) -> Connection:
        if not plan.image and not self._engine.on_this_kernel:
            raise SetupError(
                "This Docker engine runs in a virtual machine, which cannot use the host's toolchain. "
                "It was started after this sandbox, so run `sandbox stop`, or make a new sandbox."
            )
        if plan.runtime not in (None, *self._engine.runtimes):
            has = f"It has {', '.join(self._engine.runtimes)}" if self._engine.runtimes else "Use Docker's own engine"
            raise SetupError(
                f"The policy names the runtime {plan.runtime}, which this engine does not offer, so nothing runs. "
                f"{has}. docs/installing.md#gvisor says how to add gVisor."
            )
        self.prepare(plan.image, lambda line: print(line, file=sys.stderr))
        with suppress(FileExistsError):
            os.symlink(self._engine.path, scratch / _ENGINE_LINK)
        with client_of(self._engine, "start a container") as client, ExitStack() as on_failure:
            offer = None
            if plan.runtime or (self.on_this_kernel and not plan.has_view):  # A view's one call would not repay it.
                offer = _SocketOffer.open(scratch)
                offer.required = bool(plan.runtime)
                on_failure.callback(offer.close)
                plan = offer.added_to(plan)
            volumes: list[str] = []
            on_failure.callback(_remove_volumes, client, volumes)
            config = self.configure(plan, limits, scratch.name)
            if plan.has_view and not self.on_this_kernel:
                config = self.configure(_with_guest_layers(client, config, plan, volumes), limits, scratch.name)
                layers = {"Type": "volume", "Source": volumes[0], "Target": GUEST_LAYERS, "ReadOnly": True}
                config["HostConfig"]["Mounts"].append(layers)
            if self._engine.podman:
                _adapt_to_podman(client, config["HostConfig"], volumes)
            container = _create(client, config, plan)
            on_failure.callback(_remove, client, container)
            relayed = on_failure.enter_context(_attach(client, container))
            _start(client, container, plan)
            on_failure.pop_all()
        return _Container(self._engine, container, volumes, relayed, offer)

    def configure(self, plan: Plan, limits: Limits, owner: str) -> dict[str, Any]:
        """The request that creates a lane's container."""
        engine, labels = self._engine, {LABEL: "lane", OWNER_LABEL: owner}
        # A rootless engine's root is the user. Podman ignores `ReadonlyPaths`, so there root would own a writable /dev.
        keep_id = engine.rootless and engine.podman
        if plan.runtime:
            limits = _with_room_for_a_kernel(limits)
        mounts = [mount for mount in plan.mounts if mount.mode is not Mode.LINK]
        return {
            "Image": plan.image or f"{_HOST_IMAGE}:{hashlib.sha256(repr(_links(plan)).encode()).hexdigest()[:12]}",
            "Entrypoint": python_command(plan),
            "Cmd": list(PYTHON_ARGUMENTS),
            "User": "0:0" if engine.rootless and not keep_id else f"{os.getuid()}:{os.getgid()}",
            "Hostname": HOSTNAME,
            "WorkingDir": "/",
            "Labels": labels,
            "Healthcheck": {"Test": ["NONE"]},
            **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True),
            "HostConfig": {
                "AutoRemove": True,
                "Runtime": plan.runtime or "",
                "Init": False,
                "ReadonlyRootfs": True,
                "ReadonlyPaths": [*_READ_ONLY, *(_cgroup_mounts() if self._engine.remaps_users else ())],
                "NetworkMode": "none",
                "IpcMode": "private",
                "UsernsMode": "keep-id" if keep_id else "host" if engine.remaps_users else "",
                "GroupAdd": [] if engine.rootless else [str(group) for group in os.getgroups()],
                "CapDrop": ["ALL"],
                "SecurityOpt": ["no-new-privileges", "label=disable"],
                "LogConfig": {"Type": "none"},
                "Memory": limits.memory,
                "MemorySwap": limits.memory,
                "ShmSize": limits.memory // 2,
                "PidsLimit": limits.processes,
                "NanoCpus": round(min(limits.cpus, self._engine.cpus) * 1e9) if self._engine.limits_cpus else 0,
                "Mounts": [self._mount(mount, labels, plan) for mount in (*mounts, *_below_read_only(mounts))],
            },
        }

    def _mount(self, mount: Mount, labels: dict[str, str], plan: Plan) -> dict[str, Any]:
        _check_names(mount)
        if mount.mode not in OVERLAYS:
            return {"Type": "bind", "Source": mount.source, "Target": mount.target, "ReadOnly": mount.mode is Mode.READ}
        layers = (mount.upper, mount.work, *filter(None, [mount.cover]), mount.base or mount.source, *mount.lowers)
        upper, work, *lowers = (re.sub(r"([\\,:])", r"\\\1", path) for path in layers)
        is_in_its_place = plan.alias.in_lane(mount.source) == mount.target
        redirects = "on" if mount.renames and is_in_its_place else "off"  # Only a scan follows them.
        marks = f"redirect_dir={redirects}" if self.view_marks == TRUSTED_MARKS else "userxattr"
        options = f"lowerdir={':'.join(lowers)},upperdir={upper},workdir={work},{marks},index=off,metacopy=off"
        driver = {"Name": "local", "Options": {"type": "overlay", "device": "overlay", "o": options}}
        volume = {"NoCopy": True, "Labels": labels, "DriverConfig": driver}
        return {"Type": "volume", "Target": mount.target, "VolumeOptions": volume}


class _SocketOffer:
    """A listening socket for one runner, in a folder of its own."""

    def __init__(self, folder: str, listener: socket.socket) -> None:
        self.folder, self.listener = folder, listener
        self.required = False
        """Under gVisor a command can open the runner's stdin and stdout, and so read or forge what they carry."""

    @classmethod
    def open(cls, scratch: Path) -> _SocketOffer:
        offer = cls(tempfile.mkdtemp(prefix="shortcut-", dir=scratch), socket.socket(socket.AF_UNIX))
        offer.listener.setblocking(False)
        folder = os.open(offer.folder, os.O_RDONLY)  # Its real path may be too long for a socket's address.
        with suppress(OSError):
            offer.listener.bind(f"{system.descriptor_path(folder)}/{os.path.basename(_DIRECT_SOCKET)}")
            offer.listener.listen(1)
        os.close(folder)
        return offer

    def added_to(self, plan: Plan) -> Plan:
        return replace(plan, mounts=(*plan.mounts, Mount(self.folder, os.path.dirname(_DIRECT_SOCKET))))

    def close(self) -> None:
        self.listener.close()
        nofollow.remove(self.folder)


class _Container(Connection):
    """`relayed` is the engine's socket. Beside a direct one it still carries stderr, and the lane ends with either."""

    def __init__(
        self,
        engine: DockerEngine,
        container: str,
        volumes: list[str],
        relayed: socket.socket,
        offer: _SocketOffer | None,
    ) -> None:
        self._volumes = volumes
        self.socket = self._relayed = relayed
        self.direct_address = _DIRECT_SOCKET if offer else None
        self._engine, self._id, self._offer = engine, container, offer
        self._header = self._stderr = b""
        self._stream = self._left = 0

    def runner_started(self, direct: bool) -> None:
        if self._offer:
            if direct:
                self.socket = self._offer.listener.accept()[0]
            elif self._offer.required:
                raise SetupError(
                    "The policy's runtime does not let a lane connect to a socket of the host. "
                    "Add `--host-uds=open` to its `runtimeArgs` in the engine's daemon.json, and restart the engine."
                )
            self._offer.close()
            self._offer = None

    def unwrap(self, data: bytes) -> bytes:
        return self._demultiplex(data) if self.socket is self._relayed else data

    def _demultiplex(self, data: bytes) -> bytes:
        """The engine puts a header before each piece of output: the stream's number, three zeros, and a length.

        The SDK's reader of these blocks until a piece is whole, which would defeat the host's deadlines.
        """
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

    def stderr_tail(self) -> str:
        if self.socket is not self._relayed:
            self._relayed.settimeout(1)
            with suppress(OSError):
                while data := self._relayed.recv(4096):
                    self._demultiplex(data)
        return self._stderr.decode(errors="replace").strip() or self._memory_report()

    def _memory_report(self) -> str:
        """A runtime with a kernel of its own dies whole, and in silence. The container is gone, but not its events."""
        with suppress(SetupError), client_of(self._engine, "list events") as client:
            now: Any = f"{time.time():.9f}"  # The SDK would round a number down, and so miss this second's events.
            if any(client.events(since=1, until=now, filters={"container": self._id, "event": "oom"}, decode=True)):
                return "it went past `limits.memory`"
        return ""

    def dispose(self, timeout: float) -> None:
        self._relayed.close()
        if self._offer:
            with suppress(OSError):
                self._offer.close()
        with suppress(SetupError), client_of(self._engine, "remove a container") as client:
            if not timeout or not _await_removal(client, self._id, timeout):
                _remove(client, self._id)
            _remove_volumes(client, self._volumes)


@contextmanager
def client_of(engine: DockerEngine, purpose: str) -> Iterator[APIClient]:
    """The SDK's client. Its failures become a `SetupError` that says "Docker could not `purpose`"."""
    from docker import APIClient
    from docker.errors import DockerException

    try:
        with APIClient(f"unix://{engine.path}", version=engine.api) as client:
            client.trust_env = False
            yield client
    except (DockerException, OSError) as error:
        cause = getattr(error, "explanation", None) or f"the engine at {engine.path} does not answer ({error})"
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
            # Podman 4 drops a tag that is given apart from the name.
            client.import_image_from_data(_archive(_links(plan)), config["Image"], changes=[f"LABEL {LABEL}=host"])
    return str(client.create_container_from_config(config, name)["Id"])


def _with_guest_layers(client: Any, config: dict[str, Any], plan: Plan, made: list[str]) -> Plan:
    """The plan, with the upper and work folders of its views in a new volume, whose name goes to `made`.

    A share cannot hold them. They must belong to the lane's user before it starts, and an engine writes in a volume
    only through a container, so one is made for that and never started.
    """
    volume = client.create_volume(labels=config["Labels"])
    made.append(volume["Name"])
    mounts, data, numbers = [], io.BytesIO(), count()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for mount in plan.mounts:
            if mount.mode is Mode.VIEW:
                number = next(numbers)
                for name, mode in (("", 0o755), ("upper", os.stat(mount.upper).st_mode), ("work", 0o700)):
                    entry = tarfile.TarInfo(f"{guest_layer(number, '.')}/{name}")
                    entry.type, entry.mode, entry.mtime = tarfile.DIRTYPE, mode & 0o7777, int(time.time())
                    entry.uid, entry.gid = map(int, config["User"].split(":"))
                    archive.addfile(entry)
                folder = guest_layer(number, volume["Mountpoint"])
                mount = replace(mount, upper=f"{folder}/upper", work=f"{folder}/work")
            mounts.append(mount)
    host = {"NetworkMode": "none", "Mounts": [{"Type": "volume", "Source": volume["Name"], "Target": GUEST_LAYERS}]}
    writer = _create(client, {**config, "HostConfig": host}, plan)
    try:
        client.put_archive(writer, GUEST_LAYERS, data.getvalue())
    finally:
        _remove(client, writer)
    return replace(plan, mounts=tuple(mounts))


def _with_room_for_a_kernel(limits: Limits) -> Limits:
    """Limits for the cgroup of a runtime such as gVisor, whose own memory and threads count against them.

    Reaching one of these kills the whole lane. So they lie well above the policy's, which the runner then enforces.
    """
    return replace(limits, memory=limits.memory * 3 // 2 + (512 << 20), processes=4 * limits.processes + 512)


def _adapt_to_podman(client: APIClient, host: dict[str, Any], made: list[str]) -> None:
    """Say in other ways what Podman would ignore or misread. The names of the volumes that this makes go to `made`.

    It ignores the options of an anonymous volume, which it mounts empty. It joins the fields of one of `Mounts` with
    commas, and those of one of `Binds` with colons, and escapes neither.
    """
    mounts, host["Mounts"], host["Binds"] = host["Mounts"], [], []
    for mount in mounts:
        if options := mount.pop("VolumeOptions", None):
            driver = options["DriverConfig"]
            made.append(client.create_volume(None, driver["Name"], driver["Options"], options["Labels"])["Name"])
            mount["Source"] = made[-1]
        names = mount["Source"] + mount["Target"]
        if ":" not in names:
            flags = "nocopy" if options else "ro,rbind" if mount["ReadOnly"] else "rw,rbind"
            host["Binds"].append(f"{mount['Source']}:{mount['Target']}:{flags}")
        elif re.search(r'[,="\n]', names):
            raise SetupError(
                f"{visible(mount['Target'])} has to be mounted, but Podman would misread a name with such "
                "punctuation. Rename it, or use --backend bubblewrap."
            )
        else:
            host["Mounts"].append(mount)


def _remove_volumes(client: APIClient, names: list[str]) -> None:
    for name in names:
        client.remove_volume(name, force=True)


def _attach(client: APIClient, container: str) -> socket.socket:
    """A socket of our own to the container's stdio. The SDK's is closed with its response, which only a hook sees."""
    responses: list[Any] = []
    client.hooks["response"] = [lambda response, **_: responses.append(response)]
    try:
        attached = client.attach_socket(container, params={"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
        return socket.socket(fileno=os.dup(attached.fileno()))
    finally:
        client.hooks["response"] = []
        for response in responses:
            response.close()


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


def _await_removal(client: APIClient, container: str, timeout: float) -> bool:
    from docker.errors import NotFound

    try:
        with suppress(NotFound):
            client.wait(container, timeout=timeout, condition="removed")  # type: ignore[arg-type]
    except OSError:
        return False
    return True


def _cgroup_mounts() -> list[str]:
    """An engine that remaps users leaves these writable in every container, so root could raise its own limits.

    With cgroup v1 each controller is a mount of its own, which has the same name in a container as on the host.
    """
    controllers = system.mount_types() if sys.platform == "linux" else {}
    return [_CGROUPS, *(point for point in controllers if os.path.dirname(point) == _CGROUPS)]


def _check_names(mount: Mount) -> None:
    """The engine's JSON would turn any other name into a different one, and leave the real file uncovered."""
    for path in (mount.target, mount.source, mount.upper, mount.work, *mount.lowers):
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
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for path, text in links:
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.type, entry.linkname = tarfile.SYMTYPE, text
            archive.addfile(entry)
    return data.getvalue()


def _below_read_only(mounts: list[Mount]) -> list[Mount]:
    """Docker before 25 leaves what is mounted below a read-only folder writable, so each needs a mount of its own."""
    points = system.mount_types() if sys.platform == "linux" else {}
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
