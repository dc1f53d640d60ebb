"""Runs commands: starts them, passes on their output, reaps their processes and holds them to the limits.

A command lasts until its last process is dead. It sends the host `stream` frames if asked to, and a `result` when its
call is over. If it lives on as a job, it sends a second `result` when the job is over.

To save each call the start of bash, a spare shell is started ahead. It waits only while the runner is otherwise alone,
so no command can signal, trace or feed a shell that is waiting for another call.
"""

from __future__ import annotations

import errno
import fcntl
import os
import select
from time import monotonic

from sandbox.runner import processes, pseudo_terminal
from sandbox.runner.capture import Capture
from sandbox.runner.hardening import GVISOR, LandlockDomains
from sandbox.runner.limits import LimitEnforcer
from sandbox.runner.monitor import FallenMounts, WriteMonitor, open_mount_table
from sandbox.runner.processes import Child, WaitingShell, find_program, quote
from sandbox.runner.protocol import WINDOW
from sandbox.runner.users import User, Users

TYPE_CHECKING = False

if TYPE_CHECKING:
    from collections.abc import Callable

    from sandbox.runner.loop import Loop
    from sandbox.runner.protocol import Fields


MAX_JOB_OUTPUT = 256 << 10
"""Bytes of a job's unread output that stay in memory."""

_OUR_PROGRAMS = "/sandbox/tools/bin"
"""What a lane on an image is given: the search programs, and a bash for an image that has none."""
_CALL_TICK, _JOB_TICK = 0.025, 0.1
"""Seconds between measurements, while a call runs and while only jobs do."""
_SPARE_DELAY_AFTER_PROGRAM = 0.01  # Searches come in runs, and each would only have to kill the spare again.
_QUIET = 0.2
"""Seconds without output after which a program in a terminal is taken to have answered."""
_TERM_GRACE = 0.3
_LINGER, _LINGER_FOR_A_READER = 0.1, 2.0
"""Seconds for what ends by itself just after the shell. The reader in `> >(tee log)` would lose output if cut short."""
_CHUNK, _WIDE_PIPE = 64 << 10, 256 << 10
_SIGKILL, _SIGTERM, _F_SETPIPE_SZ = 9, 15, 1031


class Supervisor:
    """All the commands of the lane."""

    def __init__(self, loop: Loop, send: Callable[..., None], settings: Fields, users: Users | None) -> None:
        """Only a private root has `users`."""
        self.loop, self.send, self._users = loop, send, users
        self.max_saved: int = settings["max_saved"]
        self.limits = LimitEnforcer(
            settings["memory"], settings["processes"], settings["cpus"], bool(users), settings["shares_memory"]
        )
        self.commands: dict[int, RunningCommand] = {}
        """By exchange."""
        self._env: dict[str, str] = settings["env"]
        self._spares: bool = settings["spares"]
        self._bash = None if users else self._find_bash()  # In a private root, commands can move or remove it.
        self._own_kernel: bool = settings["own_kernel"]
        """Such a kernel does not count what is written to the host's folders as written to storage."""
        self._spare_delay = 0.0
        self._tag = processes.FIRST_TAG
        self._spare: WaitingShell | None = None
        self._domains = LandlockDomains(settings["separate"])
        self.mounts = FallenMounts(settings["hidden"], settings["protected"])
        self._monitor: WriteMonitor | None = None
        if settings["boot_id"] is not None:
            self._monitor = WriteMonitor(self.mounts, settings["boot_id"])
        loop.watch(open_mount_table(), self.check_mounts, select.POLLPRI)

    def run(self, exchange: int, fields: Fields, payload: bytes) -> None:
        """The payload is the command's text, then its stdin."""
        os.stat(fields["cwd"] + "/.")
        argv, tty, inputs = fields["argv"], fields["tty"], [0] if fields["stdin"] or fields["tty"] else []
        env = {**pseudo_terminal.ENV, **fields["env"]} if tty else fields["env"]
        user = self._users.find(fields["user"]) if self._users else None
        if argv or env or inputs:
            self._drop_spare(kill=True)
        if self._monitor:
            self._monitor.undo_logs.expect()
        child = self._start_program(argv, fields["cwd"], env, inputs, user) if argv else None
        self._spare_delay = _SPARE_DELAY_AFTER_PROGRAM if child else 0
        if child is None:
            child, self._spare = self._spare or self._start_shell(env, inputs, user, tty), None
            text = os.fsencode("exec -- " + " ".join(map(quote, argv))) if argv else payload[: fields["text"]]
            child.begin(text, fields["cwd"], fields["prelude"])
        if inputs and not tty:
            child.inputs[0].finish(payload[fields["text"] :])
        if self._monitor:
            self._monitor.undo_logs.started(child.tag, [command.tag for command in self.commands.values()])
        self.commands[exchange] = RunningCommand(self, exchange, child, fields, b">(" in payload[: fields["text"]])
        self.loop.cancel(self.start_spare)
        self.loop.call_later(_CALL_TICK, self._measure)

    def check_mounts(self) -> None:
        """Kill every command if a hidden path is uncovered, or a protected one that nothing else can refuse."""
        self.mounts.check_protected()
        if not (self._monitor and self._monitor.listening):
            self.mounts.exposed = self.mounts.exposed or min(self.mounts.writable, default=None)
        if self.mounts.check_hidden() and self.commands:
            processes.signal_each(_SIGKILL, [-1])
            for command in list(self.commands.values()):
                command.end("exposed", gently=False)

    def start_spare(self) -> None:
        """Start the next call's shell, if the runner is alone."""
        if self._spares and not self.commands and processes.none_left():
            try:
                self._spare = self._start_shell({}, [], None)
            except OSError:
                return  # the call that needs one will report why

    def reap(self) -> None:
        """Collect the children that have ended, and finish the commands that have no process left."""
        touched = []
        while not processes.none_left():
            child = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if child is None:
                break
            if self._spare and child.si_pid == self._spare.pid:
                self._drop_spare(kill=False)
                continue
            owner = self._owner(child.si_pid)
            os.waitpid(child.si_pid, 0)
            if owner:
                owner.reaped(child.si_pid, child.si_status + (0 if child.si_code == os.CLD_EXITED else 128))
                touched.append((owner, child.si_status))
        if touched and self.mounts.exposed:
            self.check_mounts()
        if limit := self.limits.hit():
            self._end_biggest_user(limit, [owner for owner, status in touched if status in (_SIGKILL, 128 + _SIGKILL)])
        for command in list(self.commands.values()):
            if command.exchange in self.commands:
                command.finish_if_over()

    def processes_of(self, command: RunningCommand) -> list[int]:
        """The command's processes, and any that have changed their tag. -1 stands for all, if none could be listed."""
        if processes.none_left():
            return []
        others = {other.tag for other in self.commands.values() if other is not command}
        pids = [pid for tag, pids in processes.by_tag().items() if tag not in others for pid in pids]
        return pids if pids or others else [-1]

    def kill(self, command: RunningCommand, signal: int) -> None:
        """With no other command to spare, one `kill(-1)` leaves no moment to fork in."""
        processes.signal_each(signal, [-1] if len(self.commands) == 1 else [-command.pid, *self.processes_of(command)])

    def writes_most(self, command: RunningCommand, least: int | None) -> bool:
        """Whether, since this was last asked of it, it has written `least` bytes and no other command wrote more."""
        before, anywhere = command.written_when_asked, self._own_kernel
        command.written_when_asked = {
            tag: processes.written(pids, anywhere) for tag, pids in processes.by_tag().items()
        }
        since = {tag: max(0, total - before.get(tag, 0)) for tag, total in command.written_when_asked.items()}
        return least is not None and since.get(command.tag, 0) >= max([least, int(GVISOR), *since.values()])

    def forget(self, command: RunningCommand) -> None:
        del self.commands[command.exchange]
        if not self.commands:
            self.loop.cancel(self._measure)
            self.loop.call_later(self._spare_delay, self.start_spare)

    def _find_bash(self) -> str:
        system_first = ["/usr/bin", "/bin", *self._env.get("PATH", "").split(":")]  # PATH may lead into the workspace
        bash = find_program("bash", system_first)
        if not bash or os.path.basename(os.path.realpath(bash)) in ("busybox", "dash", "sh"):  # Some images link it.
            bash = find_program("bash", [_OUR_PROGRAMS])
        if bash is None:
            raise OSError(errno.ENOENT, "bash is not installed")
        if bash.startswith(_OUR_PROGRAMS) and not os.path.exists("/bin/sh"):  # Ours is started by a script.
            raise OSError(errno.ENOENT, "the image has no /bin/sh, and a sandbox needs a shell")
        return bash

    def _environment(self, more: dict[str, str], user: User | None) -> dict[str, str]:
        return {"HOME": user.home, **self._env, **more} if user else {**self._env, **more}

    def _start_program(
        self, argv: list[str], cwd: str, env: dict[str, str], inputs: list[int], user: User | None
    ) -> Child | None:
        """None if it cannot be started, which a shell will then say in the usual words and exit code."""
        env = self._environment(env, user)
        self._tag += 1
        try:
            os.chdir(cwd)
            path = find_program(argv[0], [_OUR_PROGRAMS, *env.get("PATH", "").split(":")])
            child = Child(self.loop, self._domains, path, argv, env, self._tag, inputs, user=user) if path else None
        except OSError:
            return None
        finally:
            os.chdir("/")
        if child:
            self.limits.prefer_as_victim(child.pid)
        return child

    def _start_shell(
        self, env: dict[str, str], inputs: list[int], user: User | None, tty: bool = False
    ) -> WaitingShell:
        self._tag += 1
        bash, env = self._bash or self._find_bash(), self._environment(env, user)
        shell = WaitingShell(self.loop, self._domains, bash, env, self._tag, inputs, tty, user)
        self.limits.prefer_as_victim(shell.pid)
        return shell

    def _drop_spare(self, kill: bool) -> None:
        spare, self._spare = self._spare, None
        if spare:
            if kill:
                os.kill(spare.pid, _SIGKILL)
            os.waitpid(spare.pid, 0)
            spare.end()
            for fd in spare.outputs:
                os.close(fd)

    def _owner(self, pid: int) -> RunningCommand | None:
        for command in self.commands.values():
            if command.pid == pid:
                return command
        tag = processes.tag_of(pid)
        return next((command for command in self.commands.values() if command.tag == tag), None)

    def _measure(self) -> None:
        began = monotonic()
        if self._monitor:
            self._monitor.note_running()
        found = processes.by_tag()
        tags = [command.tag for command in self.commands.values()]
        owned = {tag: found.pop(tag, []) for tag in tags}
        owned[max(tags)] += [pid for pids in found.values() for pid in pids]
        if limit := self.limits.exceeded(owned):
            self._end_biggest_user(limit, [])
        self.check_mounts()  # the mount table says nothing when a mount moves away with its file
        if self.commands:
            tick = _JOB_TICK if all(command.is_job for command in self.commands.values()) else _CALL_TICK
            self.loop.call_later(min(max(tick, 30 * (monotonic() - began)), 0.5), self._measure)

    def _end_biggest_user(self, limit: str, killed: list[RunningCommand]) -> None:
        """End the command that used most. For memory, look first among those that lost a process to the kernel."""
        suspects = (limit == "memory" and killed) or self.commands.values()
        if suspects:
            max(suspects, key=lambda command: self.limits.last_usage(limit, command.tag)).end(limit, gently=False)


class RunningCommand:
    """One command, from its first byte of output to the death of its last process."""

    def __init__(self, supervisor: Supervisor, exchange: int, shell: Child, fields: Fields, has_reader: bool) -> None:
        self.tag, self.pid, self.exchange = shell.tag, shell.pid, exchange
        self.is_job = False
        self.written_when_asked: dict[int | None, int] = {}
        self._supervisor, self._loop, self._shell = supervisor, supervisor.loop, shell
        self._keep, self._keep_children = fields["keep"], fields["keep_children"]
        self._max_saved = supervisor.max_saved if fields["spill"] else 0
        self._pipes = dict(shell.outputs)
        self._uid = shell.user.uid if shell.user else 0
        self._captures = {name: Capture(name, self._keep, self._max_saved, self._uid) for name in ("stdout", "stderr")}
        self._read_size = _CHUNK
        self._window: int | None = WINDOW if fields["stream"] else None
        self._readers: dict[int, int] = {}
        self._has_terminal: bool = fields["tty"]
        self._linger = _LINGER_FOR_A_READER if has_reader else _LINGER
        self._answer_by = self._last_active = 0.0
        self._shell_ended = False
        self._exit_code: int | None = None
        self._cwd: str = fields["cwd"]
        self._variables: dict[str, str | None] | None = None
        self._ending = "exit"
        self._killed = 0
        self._killing = False
        self._watch_pipes()
        if fields["background"]:
            self._become_job()
        else:
            self._loop.call_later(fields["timeout"], self._time_out)

    def receive(self, fields: Fields, payload: bytes) -> None:
        """A further frame from the host."""
        if "ack" in fields and self._window is not None:
            self._window += fields["ack"]
            self._watch_pipes()
        elif "input" in fields:
            if not self._shell_ended:
                self._shell.inputs[0].write(payload)
                self._last_active = monotonic()
        elif "end" in fields:
            self.end(fields["end"])
        elif "end_if_writing" in fields and self._supervisor.writes_most(self, fields["least"]):
            self.end(fields["end_if_writing"], gently=False)

    def end(self, ending: str, gently: bool = True) -> None:
        """Kill every process of this command. The first reason given stands."""
        if self._ending == "exit":
            self._ending = ending
        if gently and not self._killing:
            processes.signal_each(_SIGTERM, self._supervisor.processes_of(self))
            self._loop.call_later(_TERM_GRACE, self._kill)
        else:
            self._kill()

    def reaped(self, pid: int, exit_code: int) -> None:
        """One of its processes ended as a child of the runner."""
        if pid == self.pid and not self._shell_ended:
            self._shell_ended = True
            cwd, self._variables = self._shell.end()
            self._exit_code, self._cwd = exit_code, cwd or self._cwd
            self._loop.cancel(self._time_out)
            if not self.is_job:
                self._loop.call_later(self._linger, self._handle_survivors)
        elif self.is_job and self._shell_ended:
            self._exit_code = exit_code

    def finish_if_over(self) -> None:
        if self._shell_ended and not self._supervisor.processes_of(self):
            self._drain()
            for fd in list(self._pipes):
                self._close(fd)
            for timer in (self._handle_survivors, self._kill):
                self._loop.cancel(timer)
            self._answer_readers(everyone=True)
            self._send_result(job=False)
            self._supervisor.forget(self)

    def read_job(self, exchange: int, wait: float, keep: int) -> None:
        """Answer with the job's new output, once there is some or the wait is over."""
        self._readers[exchange] = keep
        self._answer_by = monotonic() + wait
        self._loop.call_later(wait, self._answer_readers)
        if self._captures["stdout"].size:
            self._answer_readers_soon(0)

    def _answer_readers_soon(self, delay: float) -> None:
        """A terminal is read once it is quiet, so that a reading has a whole answer or a whole screen."""
        if self._has_terminal:
            self._loop.cancel(self._answer_readers)
            delay = min(self._last_active + _QUIET, self._answer_by) - monotonic()
        self._loop.call_later(delay, self._answer_readers)

    def _time_out(self) -> None:
        self.end("timeout")

    def _kill(self) -> None:
        self._killing = True
        self._supervisor.kill(self, _SIGKILL)
        self._loop.call_later(0.02, self._kill)
        self.finish_if_over()

    def _handle_survivors(self) -> None:
        """Processes have outlived the shell. They become a job if the call allows that, and are killed otherwise."""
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
        self.is_job, self._window, self._keep = True, None, MAX_JOB_OUTPUT
        self._start_job_capture()
        self._watch_pipes()

    def _start_job_capture(self) -> None:
        """A job has one stream, in the order written."""
        capture = Capture("job", MAX_JOB_OUTPUT, self._max_saved // 4, self._uid)
        self._captures = dict.fromkeys(("stdout", "stderr"), capture)

    def _answer_readers(self, everyone: bool = False) -> None:
        self._loop.cancel(self._answer_readers)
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
            "variables": self._variables if self._ending == "exit" else None,
            "killed": self._killed,
            "job": job,
            "exposed": self._supervisor.mounts.exposed,
        }
        self._supervisor.send(self.exchange, fields, b"".join(data for _, data in taken))

    def _watch_pipes(self) -> None:
        """Stop reading while the host has not acknowledged enough. The pipes then fill, and only this command waits."""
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
        except OSError:  # how a terminal says that nobody has it open any more
            data = b""
        if not data:
            self._close(fd)
            return 0
        if self._supervisor.mounts.check_hidden():  # after the read, so that none of a hidden file gets through
            self._ending = "exposed" if self._ending == "exit" else self._ending
            self._loop.call_later(0, self._supervisor.check_mounts)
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
        self._last_active = monotonic()
        if self._readers:
            self._answer_readers_soon(0.02)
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
