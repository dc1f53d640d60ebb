"""Starting and stopping services. Whoever adds, renames or removes a socket holds the lock on the sockets' folder."""

from __future__ import annotations

import _socket
import os
import signal
import subprocess
import sys
from contextlib import suppress

from sandbox.errors import SandboxError
from sandbox.fs import system
from sandbox.fs.files import locked
from sandbox.fs.paths import within
from sandbox.service import ipc

STOP_TIMEOUT = 20.0
"""Seconds that a service has to stop before it is killed."""
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[4:]; from sandbox.cli.served import service; service(*sys.argv[1:4])"


class ServiceError(SandboxError):
    """The service cannot start, or has died."""


def start(path: str, workspace: str, environ: dict[str, str]) -> _socket.socket:
    """Connect to the service at `path`, starting it unless another client just has.

    The socket listens before the service exists, so nobody waits or polls for it to be ready.
    """
    folder = os.path.dirname(path)
    try:
        os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
        os.makedirs(folder, 0o700, exist_ok=True)
        os.chmod(folder, 0o700)
        with locked(folder):
            return ipc.connect(path) or _spawn(path, workspace, environ)
    except OSError as error:
        raise ServiceError(
            f"Cannot start the service in {folder}: {error.strerror}. Set XDG_STATE_HOME to a writable folder."
        ) from None


def _spawn(path: str, workspace: str, environ: dict[str, str]) -> _socket.socket:
    for stale in (path, log_file(path)):
        with suppress(FileNotFoundError):
            os.unlink(stale)
    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    log = os.open(log_file(path), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    try:
        ipc.by_short_address(listener.bind, path)
        os.chmod(path, 0o600)
        listener.listen(_socket.SOMAXCONN)
        connection = ipc.connect(path)
        if connection is None:
            raise ServiceError(f"Cannot connect to {path}. Set XDG_STATE_HOME to a folder on a local file system.")
        arguments = [workspace, path, str(listener.fileno()), *_import_path(workspace)]
        service = subprocess.Popen(
            [sys.executable, "-I", "-c", _BOOTSTRAP, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env=environ,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        service.returncode = 0  # It is meant to outlive us, so Popen need not warn that it has.
        return connection
    finally:
        os.close(log)
        listener.close()


def _import_path(workspace: str) -> list[str]:
    """`sys.path` for the service: this process's, without what an agent can write to, but for the installation."""

    def leads_into(path: str, folder: str) -> bool:
        return within(os.path.realpath(path), os.path.realpath(folder))

    installed = (sys.prefix, sys.base_prefix)
    kept = [
        entry
        for entry in sys.path
        if os.path.isabs(entry)
        and (not leads_into(entry, workspace) or any(leads_into(entry, root) for root in installed))
    ]
    return list(dict.fromkeys([*kept, os.path.dirname(ipc.PACKAGE)]))


def log_file(path: str) -> str:
    return f"{path}.log"


def died(path: str) -> ServiceError:
    """The error for a service that ended during a call, with the last line of its log."""
    last = ""
    with suppress(OSError, IndexError), open(log_file(path), errors="replace") as log:
        last = f" Its last words, from {log.name}: {log.read().strip().splitlines()[-1]}"
    return ServiceError(f"The service ended before the call did. `sandbox audit log` shows what ran.{last}")


def stop(workspace: str | None = None) -> int:
    """End a workspace's services, or all. Returns, once they are gone, how many there were."""
    folder, prefix = ipc.socket_folder(), ipc.socket_prefix(workspace) if workspace else ""
    if not os.path.isdir(folder):
        return 0
    running = []
    with locked(folder):
        for name in os.listdir(folder):
            path = os.path.join(folder, name)
            if not name.startswith(prefix) or name.endswith(".log"):
                continue
            if connection := ipc.connect(path):
                running.append(connection)
                with suppress(ConnectionError):
                    connection.sendall(ipc.STOP)
            else:
                os.unlink(path)
    for connection in running:
        _await_end(connection)
    return len(running)


def _await_end(connection: _socket.socket) -> None:
    """The service leaves the connection open until its process ends."""
    try:
        connection.settimeout(STOP_TIMEOUT)
        connection.recv(1)
    except TimeoutError:
        pid, _ = system.peer_credentials(connection)
        if pid and f"{_BOOTSTRAP}\0" in system.command_line(pid):
            os.kill(pid, signal.SIGKILL)
    except ConnectionError:
        pass
    finally:
        connection.close()
