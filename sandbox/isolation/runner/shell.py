"""A bash that is started before its command is known, and then behaves like `bash -c COMMAND`."""

from __future__ import annotations

import os

from sandbox.isolation.runner import processes
from sandbox.isolation.runner.loop import Loop, Outbox

# One line, so that the command's own lines count from 1. Descriptor 3 brings the command as an assignment. A change of
# directory is reported twice over: the trap covers `exit`, and the last step covers a trap of the command's own.
_REPORT = "[[ ${OLDPWD-} ]] && builtin pwd -P >|CWD_FILE"
_WAIT = (
    f"BASH_EXECUTION_STRING=; trap '{{ {_REPORT} || :; }} 2>/dev/null' EXIT; . /dev/fd/3 || exit; exec 3<&-; "
    'SECONDS=0; eval "$BASH_EXECUTION_STRING"; '
    f"{{ __status=$?; builtin set +ex; builtin trap - DEBUG ERR; {_REPORT}; }} &>/dev/null; builtin exit $__status"
)
_PLAIN = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."
_PLAIN_ARGUMENTS = _PLAIN + b" /,:=+@%^~*?'\""
_SIGNALS = [number for number in range(1, 32) if number not in (9, 19)]


def find_bash(path: str) -> str | None:
    """The system's own comes first, because PATH may lead into the workspace."""
    places = ["/bin", "/usr/bin", *path.split(":")]
    return next((f"{place}/bash" for place in places if os.access(f"{place}/bash", os.X_OK)), None)


def quote(word: str) -> str:
    return "'" + word.replace("'", "'\\''") + "'"


class Shell:
    """Does nothing until `begin`. Whoever takes `stdout` and `stderr` closes them."""

    def __init__(self, loop: Loop, bash: str, env: dict[str, str], tag: int, stdin: bytes | None = None) -> None:
        self.tag = tag
        self._cwd: str | None = None
        self._cwd_file = f"/dev/shm/.cwd-{os.urandom(8).hex()}"
        ends: list[int] = []
        try:
            for _ in range(3 if stdin is None else 4):
                ends += os.pipe()
            self.stdout, stdout, self.stderr, stderr, script, script_writer = ends[:6]
            actions = [
                (os.POSIX_SPAWN_DUP2, ends[6], 0) if stdin is not None else (os.POSIX_SPAWN_OPEN, 0, "/dev/null", 0, 0),
                (os.POSIX_SPAWN_DUP2, stdout, 1),
                (os.POSIX_SPAWN_DUP2, stderr, 2),
                (os.POSIX_SPAWN_DUP2, script, 3),
            ]
            arguments = ["bash", "-c", _WAIT.replace("CWD_FILE", self._cwd_file)]
            self.pid = os.posix_spawn(
                bash, arguments, env, file_actions=actions, setsid=True, setsigdef=_SIGNALS, setsigmask=()
            )
        except BaseException:
            for end in ends:
                os.close(end)
            raise
        processes.set_tag(self.pid, tag)
        for end in (stdout, stderr, script, *ends[6:7]):
            os.close(end)
        os.set_blocking(self.stdout, False)
        os.set_blocking(self.stderr, False)
        self._inputs = [Outbox(loop, script_writer)]
        if stdin is not None:
            self._inputs.append(Outbox(loop, ends[7]))
            self._inputs[1].finish(stdin)

    def begin(self, command: bytes, cwd: str) -> None:
        self._cwd = cwd
        enter = f"cd -- {quote(cwd)} || return; unset OLDPWD; export OLDPWD; BASH_EXECUTION_STRING='"
        self._inputs[0].finish(os.fsencode(enter) + command.replace(b"'", b"'\\''") + b"'" + _without_fork(command))

    def end(self) -> str | None:
        """Call once the shell is dead. Gives the directory that it said it ended in, or else the one it began in."""
        for box in self._inputs:
            box.close()
        try:
            fd = os.open(self._cwd_file, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                os.unlink(self._cwd_file)
                line = os.read(fd, 4097)
            finally:
                os.close(fd)
        except OSError:
            return self._cwd
        return os.fsdecode(line[:-1]) if line.startswith(b"/") and line.endswith(b"\n") else self._cwd


def _without_fork(command: bytes) -> bytes:
    """`bash -c` becomes a lone program instead of forking for it, but `eval` does not. Builtins are never hashed."""
    name = command[:64].partition(b" ")[0]
    if not name[:1].isalpha() or name == b"time" or name.translate(None, _PLAIN):
        return b""
    if command.translate(None, _PLAIN_ARGUMENTS):
        return b""
    replace = b'BASH_EXECUTION_STRING="exec $BASH_EXECUTION_STRING"'
    return b"; hash %b 2>&- && [[ ${BASH_CMDS[%b]} ]] && %b; :" % (name, name, replace)
