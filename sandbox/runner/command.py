"""One command, from its first byte of output to the death of its last process.

It sends the host `stream` frames if asked to, a `result` when its call is over, and, if it lives on as a job, a second
`result` when the job is over.
"""

from __future__ import annotations

import fcntl
import os

from sandbox.runner import processes
from sandbox.runner.capture import Capture
from sandbox.runner.wire import WINDOW

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.runner.children import Child
    from sandbox.runner.supervisor import Supervisor
    from sandbox.runner.wire import Fields

_SIGKILL, _SIGTERM = 9, 15
_TERM_GRACE = 0.3
_LINGER = 0.1  # for what ends by itself just after the shell, such as the reader in `> >(tee log)`
_JOB_KEEP = 256 << 10
_CHUNK = 64 << 10
_WIDE_PIPE = 256 << 10
_F_SETPIPE_SZ = 1031


class Command:
    def __init__(self, supervisor: Supervisor, exchange: int, shell: Child, fields: Fields) -> None:
        self.tag, self.pid, self.exchange = shell.tag, shell.pid, exchange
        self.is_job = False
        self._supervisor, self._loop, self._shell = supervisor, supervisor.loop, shell
        self._keep, self._keep_children = fields["keep"], fields["keep_children"]
        self._room = supervisor.spill_room if fields["spill"] else 0
        self._pipes = {shell.stdout: "stdout", shell.stderr: "stderr"}
        self._captures = {name: Capture(name, self._keep, self._room) for name in self._pipes.values()}
        self._read_size = _CHUNK
        self._window: int | None = WINDOW if fields["stream"] else None
        self._readers: dict[int, int] = {}
        self._shell_ended = False
        self._exit_code: int | None = None
        self._cwd: str = fields["cwd"]
        self._ending = "exit"
        self._killed = 0
        self._killing = False
        self._watch_pipes()
        if fields["background"]:
            self._become_job()
        else:
            self._loop.later(fields["timeout"], self._time_out)

    def receive(self, fields: Fields, payload: bytes) -> None:
        """A further frame from the host."""
        if "ack" in fields and self._window is not None:
            self._window += fields["ack"]
            self._watch_pipes()
        elif "end" in fields:
            self.end(fields["end"])
        elif "end_if_writing" in fields and self._supervisor.writes_most(self, fields["least"]):
            self.end(fields["end_if_writing"], gently=False)

    def end(self, ending: str, gently: bool = True) -> None:
        """Kill every process of this command. The first reason given stands."""
        if self._ending == "exit":
            self._ending = ending
        if gently and not self._killing:
            processes.send(_SIGTERM, self._supervisor.processes_of(self))
            self._loop.later(_TERM_GRACE, self._kill)
        else:
            self._kill()

    def reaped(self, pid: int, exit_code: int) -> None:
        """One of its processes ended as a child of the runner."""
        if pid == self.pid and not self._shell_ended:
            self._shell_ended = True
            self._exit_code, self._cwd = exit_code, self._shell.end() or self._cwd
            self._loop.never(self._time_out)
            if not self.is_job:
                self._loop.later(_LINGER, self._settle_survivors)
        elif self.is_job and self._shell_ended:
            self._exit_code = exit_code

    def finish_if_over(self) -> None:
        if self._shell_ended and not self._supervisor.processes_of(self):
            self._drain()
            for fd in list(self._pipes):
                self._close(fd)
            for timer in (self._settle_survivors, self._kill):
                self._loop.never(timer)
            self._answer_readers(everyone=True)
            self._send_result(job=False)
            self._supervisor.forget(self)

    def read_job(self, exchange: int, wait: float, keep: int) -> None:
        """Answer with the job's new output, once there is some or the wait is over."""
        self._readers[exchange] = keep
        self._loop.later(0 if self._captures["stdout"].size else wait, self._answer_readers)

    def _time_out(self) -> None:
        self.end("timeout")

    def _kill(self) -> None:
        self._killing = True
        self._supervisor.kill(self, _SIGKILL)
        self._loop.later(0.02, self._kill)
        self.finish_if_over()

    def _settle_survivors(self) -> None:
        if self._ending != "exit":
            return
        if self._keep_children:
            self._drain()
            self._become_job()
        else:
            self._killed = len(self._supervisor.processes_of(self))
            self._kill()

    def _become_job(self) -> None:
        self._send_result(job=True)
        self.is_job, self._window, self._keep = True, None, _JOB_KEEP
        self._start_job_capture()
        self._watch_pipes()

    def _start_job_capture(self) -> None:
        """A job has one stream, in the order written."""
        self._captures = dict.fromkeys(("stdout", "stderr"), Capture("job", _JOB_KEEP, self._room // 4))

    def _answer_readers(self, everyone: bool = False) -> None:
        self._loop.never(self._answer_readers)
        for exchange, keep in self._readers.items():
            if everyone:
                self._supervisor.send(exchange, {"over": True})
            else:
                description, data = self._captures["stdout"].take(keep)
                self._start_job_capture()
                self._supervisor.send(exchange, {"streams": [description]}, data)
        self._readers.clear()

    def _send_result(self, job: bool) -> None:
        names = ("stdout",) if self.is_job else ("stdout", "stderr")
        taken = [self._captures[name].take(self._keep) for name in names]
        fields = {
            "result": self._ending,
            "exit_code": self._exit_code if self._ending == "exit" else None,
            "streams": [description for description, _ in taken],
            "cwd": self._cwd if self._ending == "exit" else None,
            "killed": self._killed,
            "job": job,
            "exposed": self._supervisor.mounts.exposed,
        }
        self._supervisor.send(self.exchange, fields, b"".join(data for _, data in taken))

    def _watch_pipes(self) -> None:
        """While the host is behind, the pipes fill up and the command waits. Nothing else does."""
        for fd in self._pipes:
            if self._window is None or self._window > 0:
                self._loop.watch(fd, lambda fd=fd: self._read(fd))  # type: ignore[misc]
            else:
                self._loop.unwatch(fd)

    def _read(self, fd: int) -> int:
        try:
            data = os.read(fd, self._read_size)
        except BlockingIOError:
            return 0
        if not data:
            self._close(fd)
            return 0
        if self._supervisor.mounts.check_hidden():  # after the read, so that none of a hidden file gets through
            self._ending = "exposed" if self._ending == "exit" else self._ending
            self._loop.later(0, self._supervisor.check_mounts)
            return len(data)
        name = self._pipes[fd]
        self._captures[name].add(data)
        if len(data) == _CHUNK == self._read_size:
            self._widen(fd)
        if self._window is not None:
            self._supervisor.send(self.exchange, {"stream": name}, data)
            self._window -= len(data)
            if self._window <= 0:
                self._watch_pipes()
        if self._readers:
            self._loop.later(0.02, self._answer_readers)
        return len(data)

    def _widen(self, fd: int) -> None:
        self._read_size = _WIDE_PIPE
        try:
            fcntl.fcntl(fd, _F_SETPIPE_SZ, _WIDE_PIPE)
        except OSError:
            return

    def _drain(self) -> None:
        """Read what the pipes hold now, but do not chase a writer that is still alive."""
        for fd in list(self._pipes):
            left = 1 << 20
            while left > 0 and (count := self._read(fd)):
                left -= count

    def _close(self, fd: int) -> None:
        self._loop.unwatch(fd)
        os.close(fd)
        del self._pipes[fd]
