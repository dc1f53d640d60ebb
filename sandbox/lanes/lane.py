"""One running lane, as the host sees it: its start, and the commands and file operations that run in it.

`open_lane` has a backend start a bare Python, and sends it the runner's code and settings as the first bytes of the
stream. From then on the runner enforces timeouts and limits. The host trusts it only so far: it keeps a deadline of its
own, measures the scratch folder itself, and ends the lane at the first reply that breaks the protocol.
"""

from __future__ import annotations

import codecs
import errno
import marshal
import math
import os
import pkgutil
import stat
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from time import monotonic
from typing import Any, Protocol

from sandbox import runner
from sandbox.errors import LaneError, SetupError, ToolError
from sandbox.fs import cgroups, system
from sandbox.fs.paths import beneath, status
from sandbox.lanes.backends.backend import HOSTNAME, Backend, Connection
from sandbox.lanes.cache_layers import CacheLayers
from sandbox.lanes.plan import Mode, Mount, Plan
from sandbox.lanes.scratch import Quota, QuotaWatch, Scratch
from sandbox.lanes.stream import (
    FORKED,
    Channel,
    Exchange,
    LaneStream,
    Listener,
    Reply,
    open_channel,
    open_listener,
    optional_field,
    parse_captures,
    parse_finished,
    parse_readers,
    raise_error,
    required_field,
)
from sandbox.model import NO_ACCESS, Captured, Ending, Finished, Job, Limits, OnOutput, Process, Remedy
from sandbox.runner.protocol import WINDOW
from sandbox.text import size, visible

GRACE = 10.0
"""Seconds that the host waits beyond the runner's own deadline, before it kills the lane."""

MAX_COMMAND = 16 << 20
MAX_KEEP = 100 << 20
MAX_SAVED = 256 << 20
"""Bytes of one long output that are saved in /tmp."""

_START_TIMEOUT, _REPLY_TIMEOUT = 60.0, 120.0
_TICK = 0.1
_CLOSED = "it was closed"
_MARSHAL_VERSION = 4  # which every Python 3 that we support reads
_BOOTSTRAP = """
tag, modules, settings = marshal.load(sys.stdin.buffer)
source, code = modules.pop("sandbox.runner.boot")
exec(marshal.loads(code) if tag == sys.implementation.cache_tag else source)
boot(tag, modules, settings)
"""


class JobKeeper(Protocol):
    """Takes over the commands that outlive their calls. See `JobTable`."""

    def adopt(self, lane: LiveLane, exchange: Exchange, process: Process) -> str: ...

    def get(self, job: str) -> Job: ...


class WriteLog(Protocol):
    """The file in which a write lane's runner records when its commands write. See `runner.monitor`."""

    mount: Mount
    boot_id: bytes
    """Tells the runner whether it has the host's kernel, and so its clock."""

    def withdraw(self) -> None:
        """Called once the runner has opened the file, to take it out of the commands' sight."""

    def end(self) -> None:
        """Called once the lane is dead."""


def open_lane(
    backend: Backend,
    plan: Plan,
    limits: Limits,
    scratch: Scratch,
    jobs: JobKeeper | None = None,
    private: bool = False,
    write_log: WriteLog | None = None,
    caches: CacheLayers | None = None,
) -> LiveLane:
    """Start a lane, and wait until its runner serves. Raises `SetupError` if it does not.

    Without `jobs`, no process outlives its call. A `private` lane saves no output where other lanes could read it.
    A plan that has caches needs their layers, which the lane ends when it closes.
    """
    mounted = replace(plan, mounts=caches.mounts(backend)) if caches else plan
    on_this_kernel = backend.on_this_kernel and not plan.runtime  # gVisor, for one, is a kernel of its own.
    settings = {
        "env": dict(plan.in_lane().env),
        "image": bool(plan.image),
        "own_kernel": not on_this_kernel,
        "umask": system.umask(),
        "memory": limits.memory,
        "shares_memory": backend.name != "docker" and math.isfinite(cgroups.own_limits().memory),
        "processes": limits.processes,
        "cpus": limits.cpus,
        "max_saved": 0 if private else min(MAX_SAVED, limits.scratch // 8),
        "confined_to": _confinement(mounted) if on_this_kernel and system.has_landlock() else None,
        # bash's start would touch a view. In a private root it may be a command's own program, run outside any call.
        "spares": not (plan.has_view or plan.root),
        "separate": jobs is None and not plan.has_view,  # a job may be signalled, and a view serves one call
        "boot_id": write_log and write_log.boot_id,
        **_guarded_paths(mounted, backend.on_this_kernel),
        "root": _root_settings(plan),
    }
    mounts = (*mounted.mounts, write_log.mount) if write_log else mounted.mounts
    if plan.image:
        from sandbox.lanes.images import read_only  # Most sandboxes have no image, and start sooner without.

        connection = read_only.connect(backend, replace(plan, mounts=mounts).in_lane(), limits, scratch.path)
    else:
        connection = backend.connect(replace(plan, mounts=mounts).in_lane(), limits, scratch.path)
    lane = LiveLane(connection, plan, limits, scratch.quota, jobs, write_log, caches)
    try:
        lane._boot(settings)
    except BaseException as error:
        lane.close()
        if isinstance(error, LaneError | ValueError | OSError):
            raise SetupError(f"A {backend.name} lane did not start: {error}") from None
        raise
    return lane


class LiveLane:
    """A `Runner`. Nothing that it was asked to do is ever done twice: a failure ends the lane, and is raised."""

    def __init__(
        self,
        connection: Connection,
        plan: Plan,
        limits: Limits,
        quota: Quota,
        jobs: JobKeeper | None,
        write_log: WriteLog | None,
        caches: CacheLayers | None,
    ) -> None:
        self.plan, self.limits, self.caches = plan, limits, caches
        self.access = NO_ACCESS
        """What the call that it was started for was given."""
        self.enforcers: dict[str, str] = {}
        """What enforces `memory`, `processes` and `cpus`: a `cgroup`, the `runner`, or CPU `affinity`."""
        self.exposed: str | None = None
        """The guarded path that lost its mount, once the runner has ended a command for it."""
        self.told_of_paths = False
        """Whether `tell_of_paths` was called. The lane then guards more than its plan says, and takes no calls."""
        self.one_id = False
        """Whether it is on a private root whose only user is root."""
        self._connection, self._stream = connection, LaneStream(connection)
        self._jobs, self._quota, self.write_log = jobs, quota, write_log
        self._requests: set[Exchange] = set()
        self._closing, self._closed = threading.Lock(), False

    def _boot(self, settings: dict[str, Any]) -> None:
        """Send the runner its code. Nothing more may be sent until it has answered."""
        settings = {**settings, "direct_socket": self._connection.direct_address}
        bundle = (sys.implementation.cache_tag, _runner_modules(), settings)
        with self._stream.open() as exchange:
            self._stream.write(marshal.dumps(_BOOTSTRAP, _MARSHAL_VERSION) + marshal.dumps(bundle, _MARSHAL_VERSION))
            fields, _ = self._expect(exchange, _START_TIMEOUT)
        self.enforcers = required_field(fields, "ready", dict)
        self.one_id = bool(fields.get("one_id"))
        if self.write_log:
            self.write_log.withdraw()
        direct = bool(self._connection.direct_address and fields.get("direct_socket"))
        self._connection.runner_started(direct)
        if direct:
            self._stream = LaneStream(self._connection)

    @property
    def alive(self) -> bool:
        return self._stream.alive()

    def run(self, process: Process) -> Finished:
        return self._launch(process, background=False)

    def start(self, process: Process) -> Job:
        if self._jobs is None:
            raise ToolError("Only the write lane keeps background jobs.", remedy=Remedy.DIRECT)
        job = self._launch(process, background=True).job
        if job is None:
            raise ToolError("The job did not start: the call was cancelled, or the lane is out of processes.")
        return self._jobs.get(job)

    def request(self, op: str, fields: Mapping[str, Any], payload: bytes = b"") -> tuple[dict[str, Any], bytes]:
        if not (alias := self.plan.alias):
            return self._request(op, fields, payload)
        moved = {"path": alias.in_lane(fields["path"])} if "path" in fields else {}
        paths = {"paths": list(map(alias.in_lane, fields["paths"]))} if "paths" in fields else {}
        if op == "probe":
            payload = os.fsencode("\0".join(map(alias.in_lane, os.fsdecode(payload).split("\0"))))
        answer, data = self._request(op, {**fields, **moved, **paths}, payload)
        return answer, os.fsencode(alias.on_host(os.fsdecode(data))) if op == "resolve" else data

    def _request(self, op: str, fields: Mapping[str, Any], payload: bytes) -> tuple[dict[str, Any], bytes]:
        with self._ending_on_failure(), self._stream.open() as exchange:
            self._requests.add(exchange)
            try:
                exchange.send({"op": "file", "name": op, "fields": fields}, payload)
                reply, data = self._expect(exchange, _REPLY_TIMEOUT)
            finally:
                self._requests.discard(exchange)
            _raise_refusal(reply)
            if "bug" in reply:
                raise ValueError(visible(str(reply["bug"])[:500]))
            return required_field(reply, "answer", dict), data

    def tell_of_paths(self, hidden: list[str], protected: list[str]) -> None:
        """Tell the runner of paths that have appeared on the host. It does not wait for an answer."""
        self.told_of_paths = True
        hidden, protected = (list(map(self.plan.alias.in_lane, paths)) for paths in (hidden, protected))
        with self._stream.open() as exchange:
            exchange.send_if_alive({"op": "mounts", "hidden": hidden, "protected": protected})

    def check_mounts(self) -> bool:
        """Have the runner look at its mounts now. True if it is refusing writes in the place of one that fell off."""
        with suppress(LaneError), self._ending_on_failure(), self._stream.open() as exchange:
            exchange.send({"op": "mounts", "hidden": [], "protected": []})
            fields, _ = self._expect(exchange, _REPLY_TIMEOUT)
            self.exposed = optional_field(fields, "exposed", str)
            return required_field(fields, "refusing", bool) and not self.exposed
        return False

    def listen(self, address: int | str) -> Listener:
        """Take connections made in the lane to a loopback port (0 for any) or to a Unix socket's path."""
        return open_listener(self._stream, address)

    def connect(self, address: int | str) -> Channel:
        """Connect to a port on the lane's loopback, or to a Unix socket in the lane."""
        return open_channel(self._stream, address)

    def hang_up(self) -> None:
        """Let the lane begin to end, without waiting for it."""
        self._stream.fail(_CLOSED)

    def close(self) -> None:
        """Returns once every process of the lane is dead."""
        with self._closing:
            if not self._closed and self._stream.failure != FORKED:
                self._closed = True
                self.hang_up()
                self._stream.close()
                self._connection.dispose(timeout=3 if self._stream.failure == _CLOSED else 0)
                if self.write_log:
                    self.write_log.end()
                if self.caches:
                    self.caches.end()

    def follow_job(self, exchange: Exchange) -> Finished:
        """Wait for a job's end, holding it to the scratch limit. Its last output is in `stdout`."""
        with self._ending_on_failure(), exchange, self._quota.watch(self.limits.scratch) as scratch:
            return parse_finished(self._await_result(exchange, None, scratch), MAX_KEEP)

    def read_job(self, job: Exchange, wait: float, keep: int) -> Captured | None:
        """A job's new output, or None if the job is over."""
        with self._ending_on_failure(), self._stream.open() as exchange:
            exchange.send({"op": "output", "job": job.number, "wait": wait, "keep": keep})
            reply = self._expect(exchange, wait + _REPLY_TIMEOUT)
            return None if "over" in reply[0] else (*parse_captures(reply, keep), Captured())[0]

    def terminal_readers(self, job: Exchange) -> list[tuple[str, list[str]]]:
        """The directory and the first words of each of a job's processes whose stdin is a terminal."""
        with self._ending_on_failure(), self._stream.open() as exchange:
            exchange.send({"op": "readers", "job": job.number})
            readers = parse_readers(self._expect(exchange, _REPLY_TIMEOUT)[0])
            return [(self.plan.alias.on_host(cwd), words) for cwd, words in readers]

    def watched_inodes(self) -> set[int]:
        """Those on which a process in the lane has an inotify watch."""
        return self._numbers("watched", "inodes")

    def served_ports(self) -> set[int]:
        """The TCP ports on which commands listen. Those from `listen` are not among them."""
        return {port for port in self._numbers("ports", "ports") if 0 < port < 65536}

    def _numbers(self, op: str, key: str) -> set[int]:
        with self._ending_on_failure(), self._stream.open() as exchange:
            exchange.send({"op": op})
            found = required_field(self._expect(exchange, _REPLY_TIMEOUT)[0], key, list)
            return {number for number in found if isinstance(number, int)}

    def _launch(self, process: Process, background: bool) -> Finished:
        cancel = process.cancel
        if cancel and cancel.cancelled:
            return Finished(Ending.CANCELLED, None, Captured(), Captured())
        fields, payload = _run_request(process, background, keep_children=self._jobs is not None)
        cwd = fields["cwd"] = self.plan.alias.in_lane(process.cwd)
        if self.plan.alias:
            fields["argv"] = list(map(self.plan.alias.in_lane, fields["argv"]))
        exchange, job = self._stream.open(), None
        try:
            with self._ending_on_failure(), self._quota.watch(self.limits.scratch) as scratch:
                exchange.send(fields, payload)
                with cancel.calling(lambda: exchange.send_if_alive({"end": "cancelled"})) if cancel else nullcontext():
                    reply = self._await_result(exchange, process, scratch)
                _raise_refusal(reply[0])
                finished = parse_finished(reply, fields["keep"])
                overfilled = scratch.overfilled()
            if reply[0].get("job") and self._jobs:
                job = self._jobs.adopt(self, exchange, process)
                return replace(finished, job=job)
            if overfilled and finished.ending is Ending.EXIT:
                return replace(finished, ending=Ending.SCRATCH)
            return finished
        except OSError as error:
            if error.filename == f"{cwd}/.":
                raise ToolError(f"Cannot work in {cwd}: {error.strerror}. Give another cwd.") from None
            if error.errno == errno.EAGAIN:
                return Finished(Ending.PROCESSES, None, Captured(), Captured())
            raise ToolError(f"Cannot start the command: {error.strerror}.") from None
        except _CallbackFailed as failure:
            raise failure.error from None
        except KeyboardInterrupt:
            exchange.send_if_alive({"end": "cancelled"})
            raise
        finally:
            if job is None:
                exchange.close()

    def _await_result(self, exchange: Exchange, process: Process | None, scratch: QuotaWatch) -> Reply:
        """Relay a command's output, and hold it to the scratch limit and to the host's own deadline."""
        deadline = monotonic() + process.timeout + GRACE if process else float("inf")
        relay = None
        if process and process.on_output:
            relay = _OutputRelay(exchange, process.on_output, process.exact_output)
        next_check = monotonic() + _TICK
        try:
            while True:
                reply = exchange.receive(_TICK)
                if reply and "stream" not in reply[0]:
                    break
                if reply and relay:
                    deadline += relay.show(reply)
                if (now := monotonic()) < next_check:
                    continue
                next_check = now + _TICK
                if scratch.has_grown_too_far():
                    exchange.send({"end_if_writing": Ending.SCRATCH, "least": scratch.least_to_blame()})
                if process and process.cancel and process.cancel.cancelled:
                    deadline = min(deadline, now + GRACE)
                if self._requests:  # a file operation may be holding the runner up, and has a deadline of its own
                    deadline = max(deadline, now + GRACE)
                if now > deadline:
                    raise self._stream.fail("it stopped answering")
        except BaseException:
            self._abandon(exchange)
            raise
        if relay:
            relay.finish()
        self.exposed = optional_field(reply[0], "exposed", str) or self.exposed
        scratch.blamed = reply[0].get("result") == Ending.SCRATCH
        if self.caches:
            self.caches.after_command(failed=reply[0].get("exit_code") != 0 and not reply[0].get("job"))
        return reply

    def _abandon(self, exchange: Exchange) -> None:
        """Kill a command whose caller was interrupted, and see it die."""
        deadline = monotonic() + GRACE
        with suppress(LaneError):
            exchange.send({"end": "cancelled"})
            while monotonic() < deadline:
                reply = exchange.receive(_TICK)
                if reply and "stream" not in reply[0] and not reply[0].get("job"):
                    return
            self._stream.fail("it stopped answering")

    def _expect(self, exchange: Exchange, timeout: float) -> Reply:
        if reply := exchange.receive(timeout):
            return reply
        raise self._stream.fail("it stopped answering")

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """Whatever goes wrong with the runner ends the lane before it is reported."""
        try:
            yield
        except (LaneError, ValueError) as error:
            reason = self._stream.fail(f"it broke the protocol ({error})")
            self.close()
            raise LaneError(
                f"The sandbox's lane failed: {reason}. The call was not tried again, and may have been partly done. "
                "The next call starts a new lane."
            ) from None


class _CallbackFailed(Exception):
    """Carries the caller's own exception past the handling of the runner's."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _OutputRelay:
    """Passes a command's output to a callback as text, and lets the runner send more once the callback has taken it."""

    def __init__(self, exchange: Exchange, on_output: OnOutput, exact: bool) -> None:
        self._exchange, self._on_output, self._taken = exchange, on_output, 0
        errors = "surrogateescape" if exact else "replace"
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")(errors) for name in ("stdout", "stderr")}

    def show(self, reply: Reply) -> float:
        """Gives the seconds that the callback took, which are not the runner's fault."""
        name, began = "stderr" if reply[0]["stream"] == "stderr" else "stdout", monotonic()
        self._pass(name, self._decoders[name].decode(reply[1]))
        self._taken += len(reply[1])
        if self._taken >= WINDOW // 4:
            self._exchange.send({"ack": self._taken})
            self._taken = 0
        return monotonic() - began

    def finish(self) -> None:
        for name, decoder in self._decoders.items():
            self._pass(name, decoder.decode(b"", final=True))

    def _pass(self, name: str, text: str) -> None:
        try:
            if text:
                self._on_output(name, text)
        except Exception as error:
            raise _CallbackFailed(error) from error


@cache
def _runner_modules() -> dict[str, tuple[bytes, bytes]]:
    """Each module's source and bytecode, the latter from this interpreter's own cache."""
    found = {}
    for module in pkgutil.iter_modules(runner.__path__, f"{runner.__name__}."):
        spec: Any = find_spec(module.name)
        found[module.name] = spec.loader.get_data(spec.origin), marshal.dumps(spec.loader.get_code(module.name))
    return found


def _raise_refusal(reply: dict[str, Any]) -> None:
    if why := optional_field(reply, "no_user", str):
        error = ToolError(visible(why[:500], one_line=True))
        error.data = {"no_such_user": True}
        raise error
    raise_error(reply)


def _root_settings(plan: Plan) -> dict[str, Any] | None:
    """What `runner.root_entry` needs."""
    if (root := plan.root) is None:
        return None
    additions = [(mount.source, mount.target) for mount in plan.mounts]
    own = {"path": root.mount.path, "user": root.user, "writable": root.writable, "hostname": HOSTNAME}
    return {**own, "additions": additions, "hidden": root.hidden, "protected": root.protected}


def _guarded_paths(plan: Plan, local: bool) -> dict[str, list[str]]:
    """The mounts that lie in the host's own folders, where the host can take them off. A local view's stay on."""
    shown = {mount.target: mount.mode for mount in plan.mounts if mount.source == mount.target}
    if local and Mode.VIEW in shown.values():
        return {"hidden": [], "protected": []}
    writable = {path for path, mode in shown.items() if mode is Mode.WRITE}
    masks = (mount.target for mount in plan.mounts if mount.mode is Mode.READ and mount.source != mount.target)
    return {
        "hidden": [plan.alias.in_lane(path) for path in masks if beneath(path, shown)],
        "protected": [plan.alias.in_lane(path) for path in shown if path not in writable and beneath(path, writable)],
    }


def _run_request(process: Process, background: bool, keep_children: bool) -> tuple[dict[str, Any], bytes]:
    """The frame that starts a process. Text that no program could be given is the model's mistake."""
    script, argv = (process.command, ()) if isinstance(process.command, str) else ("", process.command)
    try:
        text = os.fsencode(script)
        rest = os.fsencode("".join((process.cwd, process.prelude, *argv, *process.env, *process.env.values())))
    except UnicodeEncodeError:
        raise ToolError("The command is not valid Unicode. Write odd bytes as escapes, such as $'\\xff'.") from None
    if b"\0" in text or b"\0" in rest:
        raise ToolError("The command holds a NUL character, which no program can be given. Use printf '\\0'.")
    if len(text) > MAX_COMMAND:
        raise ToolError(f"The command is longer than {size(MAX_COMMAND)}. Put the data in a file with write_file.")
    if any(not name or "=" in name for name in process.env):
        raise ToolError("A variable's name is empty or holds `=`.")
    fields = {
        "op": "run",
        "text": len(text),
        "argv": argv,
        "stdin": process.stdin is not None,
        "cwd": process.cwd,
        "env": process.env,
        "prelude": process.prelude,
        "tty": process.tty,
        "user": process.user,
        "timeout": process.timeout,
        "keep": min(process.keep, MAX_KEEP),
        "spill": process.spill,
        "stream": process.on_output is not None,
        "keep_children": keep_children and process.keep_children,
        "background": background,
    }
    return fields, text + (process.stdin or b"")


def _confinement(plan: Plan) -> list[str] | None:
    """Where a lane may write and connect: its own folders, and a socket that the policy mounts by name.

    None for a lane that may change the host's files, and so use its sockets, and for a private root, which has none.
    """
    if plan.root or any(mount.mode is Mode.WRITE and mount.source == mount.target for mount in plan.mounts):
        return None
    return [
        plan.alias.in_lane(mount.target)
        for mount in plan.mounts
        if mount.mode in (Mode.WRITE, Mode.VIEW, Mode.CACHE) or (mount.mode is Mode.READ and _is_special(mount.source))
    ]


def _is_special(path: str) -> bool:
    found = status(path)
    return found is not None and stat.S_IFMT(found.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
