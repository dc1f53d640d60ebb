"""The runner's children: programs, and a bash that starts before its command is known and then acts as `bash -c`."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os

from sandbox.runner import processes
from sandbox.runner.landlock import Domains
from sandbox.runner.loop import Loop, Outbox

# One line, so that the command's own lines count from 1. Descriptor 3 brings the command as an assignment, and ends in
# failure if the command's last directory is wanted. That is reported twice over: the trap covers `exit`, and the last
# step covers a trap of the command's own.
_REPORT = "[[ ${OLDPWD-} ]] && builtin pwd -P >|CWD_FILE"
_RUN = 'exec 3<&-; SECONDS=0; eval "$BASH_EXECUTION_STRING"'
_WAIT = (
    f"BASH_EXECUTION_STRING=; if . /dev/fd/3; then {_RUN}; else trap '{{ {_REPORT} || :; }} 2>/dev/null' EXIT; {_RUN}; "
    f"{{ __status=$?; builtin set +ex; builtin trap - DEBUG ERR; {_REPORT}; }} &>/dev/null; builtin exit $__status; fi"
)
_MAY_MOVE = (b"cd", b"pushd", b"popd", b"source", b". ", b".\t", b"$", b"`", b"\\")
_PLAIN = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."
_PLAIN_ARGUMENTS = _PLAIN + b" /,:=+@%^~*?'\""
_IGNORED_SIGNALS = [number for number in range(1, 32) if _signal.getsignal(number) == _signal.SIG_IGN]


def find_program(name: str, folders: list[str]) -> str | None:
    paths = [name] if "/" in name else [f"{folder}/{name}" for folder in folders if folder.startswith("/")]
    return next((path for path in paths if os.access(path, os.X_OK)), None)


def quote(word: str) -> str:
    return "'" + word.replace("'", "'\\''") + "'"


class Child:
    """A program in a process group of its own, with a tag. Whoever takes `stdout` and `stderr` closes them.

    `inputs` are the descriptors that it reads from us. Without 0 among them, its stdin is /dev/null.
    """

    def __init__(
        self, loop: Loop, domains: Domains, path: str, argv: list[str], env: dict[str, str], tag: int, inputs: list[int]
    ) -> None:
        self.tag = tag
        ours: dict[int, int] = {}
        theirs: dict[int, int] = {}
        try:
            for fd in (1, 2):
                ours[fd], theirs[fd] = os.pipe()
            for fd in inputs:
                theirs[fd], ours[fd] = os.pipe()
            actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_DUP2, end, fd) for fd, end in theirs.items()]
            if 0 not in inputs:
                actions.append((os.POSIX_SPAWN_OPEN, 0, "/dev/null", os.O_RDONLY, 0))
            # Not `setsid`, which Pythons built against an old C library, such as conda's, refuse.
            self.pid = domains.spawn(
                lambda: os.posix_spawn(path, argv, env, file_actions=actions, setpgroup=0, setsigdef=_IGNORED_SIGNALS)
            )
        except BaseException:
            for end in ours.values():
                os.close(end)
            raise
        else:
            processes.set_tag(self.pid, tag)
        finally:
            for end in theirs.values():
                os.close(end)
        self.stdout, self.stderr = ours[1], ours[2]
        os.set_blocking(self.stdout, False)
        os.set_blocking(self.stderr, False)
        self.inputs = {fd: Outbox(loop, ours[fd]) for fd in inputs}

    def end(self) -> str | None:
        """Call once it is dead. Gives the directory that it said it ended in."""
        for box in self.inputs.values():
            box.close()
        return None


class Shell(Child):
    """Does nothing until `begin`."""

    def __init__(
        self, loop: Loop, domains: Domains, bash: str, env: dict[str, str], tag: int, inputs: list[int]
    ) -> None:
        self._cwd_file = f"/dev/shm/.cwd-{os.urandom(8).hex()}"
        script = _WAIT.replace("CWD_FILE", self._cwd_file)
        # Started by its path, bash need not search PATH for itself. The last word is `$0`.
        super().__init__(loop, domains, bash, [bash, "-c", script, "bash"], env, tag, [*inputs, 3])

    def begin(self, command: bytes, cwd: str) -> None:
        enter = f"cd -- {quote(cwd)} || exit; unset OLDPWD; export OLDPWD; BASH_EXECUTION_STRING='"
        last = _without_fork(command) or (b"; false" if any(sign in command for sign in _MAY_MOVE) else b"")
        self.inputs[3].finish(os.fsencode(enter) + command.replace(b"'", b"'\\''") + b"'" + last)

    def end(self) -> str | None:
        super().end()
        try:
            fd = os.open(self._cwd_file, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                os.unlink(self._cwd_file)
                line = os.read(fd, 4097)
            finally:
                os.close(fd)
        except OSError:
            return None
        return os.fsdecode(line[:-1]) if line.startswith(b"/") and line.endswith(b"\n") else None


def _without_fork(command: bytes) -> bytes:
    """`bash -c` becomes a lone program instead of forking for it, but `eval` does not. Builtins are never hashed."""
    name = command[:64].partition(b" ")[0]
    if not name[:1].isalpha() or name in (b"time", b"echo") or name.translate(None, _PLAIN):
        return b""
    if command.translate(None, _PLAIN_ARGUMENTS):
        return b""
    replace = b'BASH_EXECUTION_STRING="exec $BASH_EXECUTION_STRING"'
    return b"; hash %b 2>&- && [[ ${BASH_CMDS[%b]} ]] && %b" % (name, name, replace)
