"""Serves the host's requests, on stdin and stdout or on a socket that the host offers.

When either closes the runner exits, and the kernel ends the lane.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import errno
import os

from sandbox.runner import processes, protocol, pseudo_terminal
from sandbox.runner.hardening import GVISOR, confine, harden
from sandbox.runner.loop import Loop, Outbox
from sandbox.runner.sockets import Channels
from sandbox.runner.supervisor import Supervisor
from sandbox.runner.users import NoSuchUser, User, Users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.runner.protocol import Fields

_NONBLOCKING = _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK
_ADDED_BY_PYTHON = ("LC_CTYPE", "C.UTF-8")
"""Python sets this when it starts with no locale. It would outrank the LANG of a policy or a command."""
_CHANNEL_OPS = ("listen", "accept", "connect", "ports")


def serve(settings: Fields) -> None:
    try:
        if settings["root"]:
            server = _in_private_root(settings, settings["root"])
        else:
            harden(settings["separate"])
            os.umask(settings["umask"])
            server = _LaneServer({**settings, "env": _over_image(settings["env"])} if settings["image"] else settings)
        if settings["confined_to"] is not None:  # Only now: the server has connected to a socket of the host's.
            confine(settings["confined_to"])
    except OSError as error:
        raise SystemExit(f"The runner cannot start: {error.strerror or error}") from None
    server.run()


def _in_private_root(settings: Fields, root: Fields) -> _LaneServer:
    from sandbox.runner import root_entry

    root_entry.enter(root, settings["memory"])
    users = Users(root["user"])
    harden(settings["separate"], setuid=not settings["separate"], one_id=users.ids == 1)
    root_entry.drop_capabilities()
    own = {"APT_CONFIG": root_entry.APT_SETTINGS} if users.ids == 1 else {}
    return _LaneServer({**settings, "env": {**own, **settings["env"]}}, users)


def _over_image(env: dict[str, str]) -> dict[str, str]:
    """An image's own variables stay, and its PATH keeps its order, after the folders that the plan adds."""
    theirs = os.environ.get("PATH", os.defpath).split(":")
    added = [folder for folder in env.get("PATH", "").split(":") if folder and folder not in theirs]
    own = {name: value for name, value in os.environ.items() if (name, value) != _ADDED_BY_PYTHON}
    merged = {"LANG": "C.UTF-8", **own, **env, "PATH": ":".join(added + theirs)}
    return merged if os.path.exists(merged.get("SHELL", "")) else {**merged, "SHELL": "/bin/sh"}


def _connect(address: str) -> int | None:
    connection = _socket.socket(_socket.AF_UNIX)
    if connection.connect_ex(address):
        connection.close()
        return None
    return connection.detach()


class _LaneServer:
    def __init__(self, settings: Fields, users: Users | None = None) -> None:
        self._loop, self._users = Loop(), users
        self._direct = _connect(settings["direct_socket"]) if settings["direct_socket"] else None
        # The loop has one watcher for each descriptor, so reading and writing need one each.
        self._outbox = Outbox(self._loop, os.dup(self._direct) if self._direct else 1)
        self._decoder = protocol.Decoder()
        self._supervisor = Supervisor(self._loop, self._send, settings, users)
        self._channels: Channels | None = None
        self._answers: list[bytes] = []
        self._woken, self._waker = (end.detach() for end in _socket.socketpair(_socket.AF_UNIX, _NONBLOCKING))

    def run(self) -> None:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        _signal.siginterrupt(_signal.SIGCHLD, False)  # the write monitor holds our own calls too
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
        _signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        for fd in {0, self._direct or 0}:
            os.set_blocking(fd, False)
            self._loop.watch(fd, lambda fd=fd: self._read(fd))  # type: ignore[misc]
        self._loop.watch(self._woken, self._wake)
        ready = {"ready": self._supervisor.limits.enforcers, "direct_socket": bool(self._direct)}
        os.write(1, protocol.encode(0, {**ready, "one_id": bool(self._users and self._users.ids == 1)}))
        self._supervisor.start_spare()
        self._loop.run()

    def _send(self, exchange: int, fields: Fields, payload: bytes = b"") -> None:
        self._outbox.write(protocol.encode(exchange, fields, payload))

    def _send_unless_exposed(self, exchange: int, fields: Fields, payload: bytes = b"") -> None:
        """What a command sent on a channel may hold a hidden file that has lost its mask."""
        if not payload or not self._supervisor.mounts.check_hidden():
            self._send(exchange, fields, payload)

    def _wake(self) -> None:
        os.read(self._woken, 4096)
        while self._answers:
            self._outbox.write(self._answers.pop(0))
        self._supervisor.reap()

    def _read(self, fd: int) -> None:
        try:
            data = os.read(fd, 1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            os._exit(0)
        if self._direct and fd != self._direct:
            return  # The host sends nothing more on stdin, which a command can open under gVisor.
        for exchange, fields, payload, _ in self._decoder.feed(data):
            try:
                self._dispatch(exchange, fields, payload)
            except OSError as error:
                self._send(exchange, _describe(error))
            except NoSuchUser as error:
                self._send(exchange, {"no_user": str(error)})

    def _dispatch(self, exchange: int, fields: Fields, payload: bytes) -> None:
        op, commands = fields.get("op"), self._supervisor.commands
        if op == "run":
            self._supervisor.run(exchange, fields, payload)
        elif op == "file":
            self._operate(exchange, fields, payload)
        elif op == "ping":
            self._send(exchange, {})
        elif op == "mounts":
            mounts = self._supervisor.mounts
            mounts.add(fields["hidden"], fields["protected"])
            self._supervisor.check_mounts()
            self._send(exchange, {"exposed": mounts.exposed, "refusing": bool(mounts.writable)})
        elif op == "output":
            if fields["job"] in commands:
                commands[fields["job"]].read_job(exchange, fields["wait"], fields["keep"])
            else:
                self._send(exchange, {"over": True})
        elif op == "readers":
            pids = self._supervisor.processes_of(commands[fields["job"]]) if fields["job"] in commands else []
            self._send(exchange, {"readers": pseudo_terminal.readers(pids)})
        elif op == "watched":
            self._send(exchange, {"inodes": processes.watched_inodes()})
        elif exchange in commands:
            commands[exchange].receive(fields, payload)
        elif op in _CHANNEL_OPS or self._channels:
            self._channels = self._channels or Channels(self._loop, self._send_unless_exposed)
            self._channels.receive(exchange, fields, payload)

    def _operate(self, exchange: int, fields: Fields, payload: bytes) -> None:
        """A file operation may be slow, so it gets a thread while any command runs."""
        user = self._users.find(fields["fields"].get("user", "")) if self._users else None

        def in_thread() -> None:
            self._answers.append(_answer(exchange, fields, payload, user))
            try:
                os.write(self._waker, b"\0")
            except BlockingIOError:
                return

        if self._supervisor.commands and not GVISOR:  # There a signal to any of our threads would end the lane.
            try:
                _thread.start_new_thread(in_thread, ())
                return
            except RuntimeError:
                pass  # the lane is out of processes
        self._outbox.write(_answer(exchange, fields, payload, user))


def _answer(exchange: int, fields: Fields, payload: bytes, user: User | None) -> bytes:
    try:
        if user:
            from sandbox.runner.root_files import OPERATIONS as operations

            with user:
                answer, data = operations[fields["name"]](fields["fields"], payload)
        else:  # Most lanes need no operation, and start sooner without these imports.
            from sandbox.runner.file_operations import OPERATIONS as operations

            if fields["name"] not in operations:
                from sandbox.runner.guest_operations import OPERATIONS as operations

            answer, data = operations[fields["name"]](fields["fields"], payload)
        return protocol.encode(exchange, {"answer": answer}, data)
    except OSError as error:
        return protocol.encode(exchange, _describe(error))
    except MemoryError:
        return protocol.encode(exchange, _describe(OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))))
    except Exception as error:
        return protocol.encode(exchange, {"bug": f"{fields['name']}: {error!r}"})


def _describe(error: OSError) -> Fields:
    name = os.fsdecode(error.filename) if isinstance(error.filename, (str, bytes)) else None
    return {"errno": error.errno or errno.EIO, "message": error.strerror or str(error), "filename": name}
