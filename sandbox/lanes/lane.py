"""One running lane, as the host sees it."""

from __future__ import annotations

import codecs
import errno
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING, Any

from sandbox.errors import LaneError, SetupError, ToolError
from sandbox.fs import linux
from sandbox.fs.paths import beneath
from sandbox.lanes import bundle, replies, shortcut
from sandbox.lanes.plan import Mode, Plan
from sandbox.lanes.stream import FORKED, Exchange, Reply, Stream
from sandbox.model import Captured, Ending, Finished, Job, Limits, OnOutput, Process
from sandbox.runner.wire import WINDOW
from sandbox.text import size, visible
from sandbox.workspace.mounts.index import EntryType, kind_of

if TYPE_CHECKING:
    from sandbox.lanes.backends.base import Backend
    from sandbox.lanes.channels import Channel, Listener
    from sandbox.lanes.jobs import JobTable
    from sandbox.lanes.scratch import Scratch
    from sandbox.workspace.mounts.activity import Record

GRACE = 10.0
"""Seconds that the host waits beyond the runner's own deadline, before it kills the lane."""

MAX_COMMAND = 16 << 20
MAX_KEEP = 100 << 20

_START_PATIENCE = 60.0
_FILE_PATIENCE = 120.0
_TICK = 0.1
_CLOSED = "it was closed"
_MOST_SAVED = 256 << 20


class LiveLane:
    """A `Runner`. Nothing that it was asked to do is ever done twice: a failure ends the lane, and is raised.

    Without a job table, no process outlives its call. A `private` lane saves no output where other lanes could read it.
    """

    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        limits: Limits,
        scratch: Scratch,
        jobs: JobTable | None = None,
        private: bool = False,
        record: Record | None = None,
    ) -> None:
        self.plan, self.limits = plan, limits
        self.shell_ended = 0.0
        """When bash text last ended here, by the monotonic clock."""
        self.exposed: str | None = None
        """The guarded path that lost its mount, once the runner has ended a command for it."""
        self.told_of_paths = False
        """Whether `guard` has been called. The lane then guards more than its plan says, and takes no new calls."""
        self._jobs, self._quota, self._record = jobs, scratch.quota, record
        self._requests: set[Exchange] = set()
        self._closing, self._closed = threading.Lock(), False
        viewing = any(mount.mode is Mode.VIEW for mount in plan.mounts)
        settings = {
            "env": dict(plan.env),
            "image": bool(plan.image),
            "umask": linux.umask(),
            "memory": limits.memory,
            "processes": limits.processes,
            "cpus": limits.cpus,
            "spill_room": 0 if private else min(_MOST_SAVED, limits.scratch // 8),
            "confined_to": _confinement(plan) if backend.on_this_kernel and linux.has_landlock() else None,
            "spares": not viewing,  # bash's start would touch the view
            "separate": jobs is None and not viewing,  # a job may be signalled, and a view serves one call
            "boot_id": record and record.boot_id,
            **_guarded_paths(plan),
        }
        if record:
            plan = replace(plan, mounts=(*plan.mounts, record.mount))
        if backend.name == "docker" and not viewing:  # a view serves one call, which would not repay it
            with closing(shortcut.Offer(scratch.path)) as offer:
                self._connection = backend.connect(offer.added_to(plan), limits, scratch)
                self._greet(backend, settings, offer)
        else:
            self._connection = backend.connect(plan, limits, scratch)
            self._greet(backend, settings, None)

    def _greet(self, backend: Backend, settings: dict[str, Any], offer: shortcut.Offer | None) -> None:
        """Send the runner its code, and wait until it serves."""
        self._stream = Stream(self._connection)
        try:
            with self._stream.open() as exchange:
                self._stream.write(bundle.pack({**settings, "shortcut": offer and shortcut.ADDRESS}))
                fields, _ = self._expect(exchange, _START_PATIENCE)
            self.enforcers: dict[str, str] = replies.field(fields, "ready", dict)
            """What enforces `memory`, `processes` and `cpus`: a `cgroup`, the `runner`, or CPU `affinity`."""
            if self._record:
                self._record.withdraw()
            if offer and fields.get("shortcut"):
                self._connection = offer.accept(self._connection)
                self._stream = Stream(self._connection)
        except BaseException as error:
            self.close()
            if isinstance(error, LaneError | ValueError | OSError):
                raise SetupError(f"A {backend.name} lane did not start: {error}") from None
            raise

    @property
    def alive(self) -> bool:
        return self._stream.alive()

    def run(self, process: Process) -> Finished:
        finished = self._launch(process, background=False)
        if isinstance(process.command, str):
            self.shell_ended = monotonic()
        return finished

    def start(self, process: Process) -> Job:
        if self._jobs is None:
            raise ToolError("Only the write lane keeps background jobs. Call again with direct=true.")
        job = self._launch(process, background=True).job
        if job is None:
            raise ToolError("The job did not start: the call was cancelled, or the lane is out of processes.")
        return self._jobs.get(job)

    def request(self, op: str, fields: Mapping[str, Any], payload: bytes = b"") -> tuple[dict[str, Any], bytes]:
        with self._guarded(), self._stream.open() as exchange:
            self._requests.add(exchange)
            try:
                exchange.send({"op": "file", "name": op, "fields": fields}, payload)
                reply, data = self._expect(exchange, _FILE_PATIENCE)
            finally:
                self._requests.discard(exchange)
            replies.raise_error(reply)
            if "bug" in reply:
                raise ValueError(visible(str(reply["bug"])[:500]))
            return replies.field(reply, "answer", dict), data

    def guard(self, hidden: list[str], protected: list[str]) -> None:
        """Tell the runner of paths that have appeared on the host. It does not wait for an answer."""
        self.told_of_paths = True
        with self._stream.open() as exchange:
            exchange.signal({"op": "mounts", "hidden": hidden, "protected": protected})

    def check_mounts(self) -> bool:
        """Have the runner look at its mounts now. True if it is refusing writes in the place of one that fell off."""
        with suppress(LaneError), self._guarded(), self._stream.open() as exchange:
            exchange.send({"op": "mounts", "hidden": [], "protected": []})
            fields, _ = self._expect(exchange, _FILE_PATIENCE)
            self.exposed = replies.optional(fields, "exposed", str)
            return replies.field(fields, "refusing", bool) and not self.exposed
        return False

    def listen(self, address: int | str) -> Listener:
        """Take connections made in the lane to a loopback port (0 for any) or to a Unix socket's path."""
        from sandbox.lanes.channels import Listener

        return Listener(self._stream, address)

    def connect(self, address: int | str) -> Channel:
        """Connect to a port on the lane's loopback, or to a Unix socket in the lane."""
        from sandbox.lanes.channels import Channel

        return Channel(self._stream, {"op": "connect", "address": address})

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
                self._connection.dispose(patience=3 if self._stream.failure == _CLOSED else 0)
                if self._record:
                    self._record.end()

    def follow_job(self, exchange: Exchange) -> Finished:
        """Wait for a job's end, holding it to the scratch limit. Its last output is in `stdout`."""
        with self._guarded(), exchange:
            return replies.finished(self._await_result(exchange, None), MAX_KEEP)

    def read_job(self, job: Exchange, wait: float, keep: int) -> Captured | None:
        """A job's new output, or None if the job is over."""
        with self._guarded(), self._stream.open() as exchange:
            exchange.send({"op": "output", "job": job.number, "wait": wait, "keep": keep})
            reply = self._expect(exchange, wait + _FILE_PATIENCE)
            return None if "over" in reply[0] else (*replies.captures(reply, keep), Captured())[0]

    def _launch(self, process: Process, background: bool) -> Finished:
        cancel = process.cancel
        if cancel and cancel.cancelled:
            return Finished(Ending.CANCELLED, None, Captured(), Captured())
        fields, payload = _describe(process, background, keep_children=self._jobs is not None)
        exchange, job, before = self._stream.open(), None, self._quota.used
        try:
            with self._guarded():
                exchange.send(fields, payload)
                with cancel.calling(lambda: exchange.signal({"end": "cancelled"})) if cancel else nullcontext():
                    reply = self._await_result(exchange, process)
                replies.raise_error(reply[0])
                finished = replies.finished(reply, fields["keep"])
            if reply[0].get("job") and self._jobs:
                job = self._jobs.adopt(self, exchange, process.command)
                return replace(finished, job=job)
            full = self._quota.exceeded(self.limits.scratch, before, thorough=False)
            if full and finished.ending is Ending.EXIT and not self._quota.users:
                return replace(finished, ending=Ending.SCRATCH)
            return finished
        except OSError as error:
            if error.filename == f"{process.cwd}/.":
                raise ToolError(f"Cannot work in {process.cwd}: {error.strerror}. Give another cwd.") from None
            if error.errno == errno.EAGAIN:
                return Finished(Ending.PROCESSES, None, Captured(), Captured())
            raise ToolError(f"Cannot start the command: {error.strerror}.") from None
        except _CallbackFailed as failure:
            raise failure.error from None
        except KeyboardInterrupt:
            exchange.signal({"end": "cancelled"})
            raise
        finally:
            if job is None:
                exchange.close()

    def _await_result(self, exchange: Exchange, process: Process | None) -> Reply:
        """Relay a command's output, and hold it to the scratch limit and to the host's own deadline."""
        deadline = monotonic() + process.timeout + GRACE if process else float("inf")
        relay = _Relay(exchange, process.on_output, process.exact_output) if process and process.on_output else None
        before, warnings, next_check = self._quota.used, 0, monotonic() + _TICK
        self._quota.users.add(exchange)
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
                if self._quota.exceeded(self.limits.scratch, before, thorough=True):
                    # First only a command that has written much. If the growth goes on, whichever has written most.
                    alone = len(self._quota.users) == 1
                    exchange.send({"end_if_writing": "scratch", "least": 0 if alone or warnings > 1 else 1 << 20})
                    before, warnings = self._quota.used, warnings + 1
                if process and process.cancel and process.cancel.cancelled:
                    deadline = min(deadline, now + GRACE)
                if self._requests:  # a file operation may be holding the runner up, and has a deadline of its own
                    deadline = max(deadline, now + GRACE)
                if now > deadline:
                    raise self._stream.fail("it stopped answering")
        except BaseException:
            self._abandon(exchange)
            raise
        finally:
            self._quota.users.discard(exchange)
        if relay:
            relay.finish()
        self.exposed = replies.optional(reply[0], "exposed", str) or self.exposed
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

    def _expect(self, exchange: Exchange, patience: float) -> Reply:
        if reply := exchange.receive(patience):
            return reply
        raise self._stream.fail("it stopped answering")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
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


class _Relay:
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


def _guarded_paths(plan: Plan) -> dict[str, list[str]]:
    """The mounts that lie in the host's own folders, where the host can take them off. A view's stay on."""
    shown = {mount.target: mount.mode for mount in plan.mounts if mount.source == mount.target}
    if Mode.VIEW in shown.values():
        return {"hidden": [], "protected": []}
    writable = {path for path, mode in shown.items() if mode is Mode.WRITE}
    masks = (mount.target for mount in plan.mounts if mount.mode is Mode.READ and mount.source != mount.target)
    return {
        "hidden": [path for path in masks if beneath(path, shown)],
        "protected": [path for path in shown if path not in writable and beneath(path, writable)],
    }


def _describe(process: Process, background: bool, keep_children: bool) -> tuple[dict[str, Any], bytes]:
    """The frame that starts a process. Text that no program could be given is the model's mistake."""
    script, argv = (process.command, ()) if isinstance(process.command, str) else ("", process.command)
    try:
        text = os.fsencode(script)
        rest = os.fsencode("".join((process.cwd, *argv, *process.env, *process.env.values())))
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

    None for a lane that may change the host's files, and so use its sockets.
    """
    if any(mount.mode is Mode.WRITE and mount.source == mount.target for mount in plan.mounts):
        return None
    return [
        mount.target
        for mount in plan.mounts
        if mount.mode in (Mode.WRITE, Mode.VIEW)
        or (mount.mode is Mode.READ and kind_of(mount.source) is EntryType.SPECIAL)
    ]
