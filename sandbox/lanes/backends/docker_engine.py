"""Finds the Docker engine as the `docker` command would, and asks it what it is, without importing the SDK."""

import hashlib
import json
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandbox.errors import SetupError

_DEFAULT_SOCKET = "/var/run/docker.sock"
_NEWEST_API = (1, 47)
_PATIENCE = 10


@dataclass(frozen=True, slots=True)
class Engine:
    path: str
    """Its Unix socket."""
    api: str
    version: str
    cpus: int
    rootless: bool
    remaps_users: bool
    limits_cpus: bool
    on_this_kernel: bool


def find_socket() -> str:
    """`DOCKER_HOST`, else the chosen context, else the usual places."""
    host = os.environ.get("DOCKER_HOST") or _host_of_context()
    if not host:
        rootless = os.path.join(os.environ.get("XDG_RUNTIME_DIR", "/nonexistent"), "docker.sock")
        usable = (path for path in (_DEFAULT_SOCKET, rootless) if os.access(path, os.W_OK))
        return next(usable, _DEFAULT_SOCKET)
    if not host.startswith("unix://"):
        raise SetupError(
            f"The Docker engine at {host} is not on a Unix socket, so it may not see this machine's files. "
            "Point DOCKER_HOST or DOCKER_CONTEXT at a local engine."
        )
    return host.removeprefix("unix://")


def describe(path: str) -> Engine:
    try:
        with socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(_PATIENCE)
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


def from_info(path: str, api: str, info: dict[str, Any]) -> Engine:
    security = info.get("SecurityOptions") or ()
    return Engine(
        path=path,
        api=".".join(map(str, min(tuple(map(int, api.split("."))), _NEWEST_API))),
        version=info["ServerVersion"],
        cpus=info["NCPU"],
        rootless="name=rootless" in security,
        remaps_users="name=userns" in security,
        limits_cpus=bool(info.get("CpuCfsQuota")),
        on_this_kernel=info["KernelVersion"] == os.uname().release and "Desktop" not in info["OperatingSystem"],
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
