"""Starts commands, reaps their processes and holds them to the limits.

A spare shell waits only while the runner is otherwise alone. So no command ever shares the lane with a shell that is
waiting for another call, and cannot signal it, trace it or feed it.
"""

from __future__ import annotations

import errno
import os
import select
from time import monotonic

from sandbox.runner import processes
from sandbox.runner.children import Child, Shell, find_program, quote
from sandbox.runner.command import Command
from sandbox.runner.fallen_mounts import Mounts, open_mount_table
from sandbox.runner.landlock import Domains
from sandbox.runner.limits import Limits

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from sandbox.runner.loop import Loop
    from sandbox.runner.monitor import WriteMonitor
    from sandbox.runner.wire import Fields

_CALL_TICK, _JOB_TICK = 0.025, 0.1
_AFTER_A_PROGRAM = 0.01  # searches come in runs, and each would only have to kill the spare again
_SIGKILL = 9


class Supervisor:
    def __init__(self, loop: Loop, send: Callable[..., None], settings: Fields) -> None:
        self.loop, self.send = loop, send
        self.spill_room: int = settings["spill_room"]
        self.limits = Limits(settings["memory"], settings["processes"], settings["cpus"])
        self.commands: dict[int, Command] = {}
        """By exchange."""
        self._env: dict[str, str] = settings["env"]
        self._spares: bool = settings["spares"]
        system_first = ["/usr/bin", "/bin", *self._env.get("PATH", "").split(":")]  # PATH may lead into the workspace
        self._bash = find_program("bash", system_first) or _no_bash()
        self._spare_delay = 0.0
        self._tag = processes.FIRST_TAG
        self._spare: Shell | None = None
        self._domains = Domains(settings["separate"])
        self.mounts = Mounts(settings["hidden"], settings["protected"])
        self._monitor: WriteMonitor | None = None
        if settings["boot_id"] is not None:
            from sandbox.runner import monitor

            self._monitor = monitor.WriteMonitor(self.mounts, settings["boot_id"])
        loop.watch(open_mount_table(), self.check_mounts, select.POLLPRI)

    def run(self, exchange: int, fields: Fields, payload: bytes) -> None:
        """The payload is the command's text, then its stdin."""
        os.stat(fields["cwd"] + "/.")
        argv, env, inputs = fields["argv"], fields["env"], [0] if fields["stdin"] else []
        if argv or env or inputs:
            self._drop_spare(kill=True)
        child = self._start_program(argv, fields["cwd"], env, inputs) if argv else None
        self._spare_delay = _AFTER_A_PROGRAM if child else 0
        if child is None:
            child, self._spare = self._spare or self._start_shell(env, inputs), None
            text = os.fsencode("exec -- " + " ".join(map(quote, argv))) if argv else payload[: fields["text"]]
            child.begin(text, fields["cwd"])
        if inputs:
            child.inputs[0].finish(payload[fields["text"] :])
        self.commands[exchange] = Command(self, exchange, child, fields)
        self.loop.never(self.prepare)
        self.loop.later(_CALL_TICK, self._measure)

    def check_mounts(self) -> None:
        """Kill every command if a hidden path is uncovered, or a protected one that nothing else can refuse."""
        self.mounts.check_protected()
        if not (self._monitor and self._monitor.listening):
            self.mounts.exposed = self.mounts.exposed or min(self.mounts.writable, default=None)
        if self.mounts.check_hidden() and self.commands:
            processes.send(_SIGKILL, [-1])
            for command in list(self.commands.values()):
                command.end("exposed", gently=False)

    def prepare(self) -> None:
        """Start the next call's shell, if it may wait."""
        if self._spares and not self.commands and processes.none_left():
            try:
                self._spare = self._start_shell({}, [])
            except OSError:
                return  # the call that needs one will report why

    def reap(self) -> None:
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
        if measure := self.limits.hit():
            self._blame(measure, [owner for owner, status in touched if status in (_SIGKILL, 128 + _SIGKILL)])
        for command in list(self.commands.values()):
            if command.exchange in self.commands:
                command.finish_if_over()

    def processes_of(self, command: Command) -> list[int]:
        """Its own, and any that have shed their tag."""
        if processes.none_left():
            return []
        others = {other.tag for other in self.commands.values() if other is not command}
        pids = [pid for tag, pids in processes.census().items() if tag not in others for pid in pids]
        return pids if pids or others else [-1]

    def kill(self, command: Command, signal: int) -> None:
        """With no other command to spare, one `kill(-1)` leaves no moment to fork in."""
        processes.send(signal, [-1] if len(self.commands) == 1 else [-command.pid, *self.processes_of(command)])

    def writes_most(self, command: Command, least: int) -> bool:
        written = {tag: processes.written(pids) for tag, pids in processes.census().items()}
        return written.get(command.tag, 0) >= max([least, *written.values()])

    def forget(self, command: Command) -> None:
        del self.commands[command.exchange]
        if not self.commands:
            self.loop.never(self._measure)
            self.loop.later(self._spare_delay, self.prepare)

    def _start_program(self, argv: list[str], cwd: str, env: dict[str, str], inputs: list[int]) -> Child | None:
        """None if it cannot be started, which a shell will then say in the usual words and exit code."""
        env = {**self._env, **env}
        self._tag += 1
        try:
            os.chdir(cwd)
            path = find_program(argv[0], env.get("PATH", "").split(":"))
            child = Child(self.loop, self._domains, path, argv, env, self._tag, inputs) if path else None
        except OSError:
            return None
        finally:
            os.chdir("/")
        if child:
            self.limits.prefer_as_victim(child.pid)
        return child

    def _start_shell(self, env: dict[str, str], inputs: list[int]) -> Shell:
        self._tag += 1
        shell = Shell(self.loop, self._domains, self._bash, {**self._env, **env}, self._tag, inputs)
        self.limits.prefer_as_victim(shell.pid)
        return shell

    def _drop_spare(self, kill: bool) -> None:
        spare, self._spare = self._spare, None
        if spare:
            if kill:
                os.kill(spare.pid, _SIGKILL)
            os.waitpid(spare.pid, 0)
            spare.end()
            os.close(spare.stdout)
            os.close(spare.stderr)

    def _owner(self, pid: int) -> Command | None:
        for command in self.commands.values():
            if command.pid == pid:
                return command
        tag = processes.tag_of(pid)
        return next((command for command in self.commands.values() if command.tag == tag), None)

    def _measure(self) -> None:
        began = monotonic()
        if self._monitor:
            self._monitor.note_running()
        found = processes.census()
        tags = [command.tag for command in self.commands.values()]
        owned = {tag: found.pop(tag, []) for tag in tags}
        owned[max(tags)] += [pid for pids in found.values() for pid in pids]
        if measure := self.limits.exceeded(owned):
            self._blame(measure, [])
        self.check_mounts()  # the mount table says nothing when a mount moves away with its file
        if self.commands:
            tick = _JOB_TICK if all(command.is_job for command in self.commands.values()) else _CALL_TICK
            self.loop.later(min(max(tick, 30 * (monotonic() - began)), 0.5), self._measure)

    def _blame(self, measure: str, killed: list[Command]) -> None:
        suspects = (measure == "memory" and killed) or self.commands.values()
        if suspects:
            max(suspects, key=lambda command: self.limits.share(measure, command.tag)).end(measure, gently=False)


def _no_bash() -> str:
    raise OSError(errno.ENOENT, "bash is not installed")
