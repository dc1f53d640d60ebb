"""Starts the runner's child processes, and finds out which command each process in the lane belongs to.

Each command gets a number, its tag, as its hard limit on file locks. Linux has not enforced that limit since
2.4, but every descendant inherits it, through `setsid`, double forks and `env -i` alike, and none can raise it. Tags
grow, so a process that lowers its own can pass only for an older command, or for none.

A child is either a program, or a bash that starts before its command is known and then acts as `bash -c`.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import resource

from sandbox.runner import pseudo_terminal, shell_report
from sandbox.runner.hardening import GVISOR, TAG_LIMIT, LandlockDomains
from sandbox.runner.loop import Loop, Outbox

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.runner.protocol import Fields
    from sandbox.runner.users import User

_PAGE = resource.getpagesize()
_UNTAGGED = resource.getrlimit(TAG_LIMIT)[1]

FIRST_TAG = (_UNTAGGED & (1 << 50) - 1) // 2
"""So large that no program which reads it as a limit on memory holds back."""


def set_tag(pid: int, tag: int) -> None:
    resource.prlimit(pid, TAG_LIMIT, (tag, tag))


def tag_of(pid: int) -> int | None:
    """None if the process is gone."""
    try:
        tag = resource.prlimit(pid, TAG_LIMIT)[1]
        if tag == _UNTAGGED:  # forked in the moment before its program was given the tag
            return resource.prlimit(os.getpgid(pid), TAG_LIMIT)[1]
        return tag
    except ProcessLookupError:
        return _UNTAGGED if os.path.exists(f"/proc/{pid}") else None
    except OSError:
        return None


def by_tag() -> dict[int | None, list[int]]:
    """Every process but the runner, by tag, oldest first."""
    found: dict[int | None, list[int]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and name != "1" and (tag := tag_of(int(name))) is not None:
            found.setdefault(tag, []).append(int(name))
    return found


def none_left() -> bool:
    """Whether the runner is alone. Unlike `by_tag`, this cannot miss a process that keeps forking."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return True
    return False


def signal_each(signal: int, pids: list[int]) -> None:
    for pid in pids:
        try:
            os.kill(pid, signal)
        except OSError:
            continue


def memory_and_threads(pids: list[int]) -> tuple[int, int]:
    """Resident bytes, with shared pages counted each time, and threads."""
    memory = threads = 0
    for pid in pids:
        if fields := read_kernel_file(f"/proc/{pid}/stat").rpartition(b")")[2].split():
            threads += int(fields[17])
            memory += int(fields[21]) * _PAGE
    return memory, threads


def exact_memory(pids: list[int]) -> int:
    """Bytes that the kernel cannot take back, with shared pages counted once. Slow for large processes."""
    total = 0
    for pid in pids:
        rollup = read_kernel_file(f"/proc/{pid}/smaps_rollup")
        own = counter(rollup, b"Pss_Anon:") + counter(rollup, b"Pss_Shmem:")
        total += own << 10 or memory_and_threads([pid])[0]
    return total


def written(pids: list[int], anywhere: bool) -> int:
    """Bytes that these processes, and the children that they waited for, wrote to storage or else `anywhere`.

    gVisor counts nothing of those children. So their ticks of the processor are added, which tell a command that may be
    writing from one that is idle.
    """
    name = b"wchar:" if anywhere else b"write_bytes:"
    total = sum(counter(read_kernel_file(f"/proc/{pid}/io"), name) for pid in pids)
    for pid in pids if GVISOR else ():
        total += sum(map(int, read_kernel_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()[11:15]))
    return total


def watched_inodes() -> list[int]:
    """The inodes on which any process has an inotify watch."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            for fd in os.scandir(f"/proc/{pid}/fd"):
                if _link_text(fd.path) == "anon_inode:inotify":
                    with open(f"/proc/{pid}/fdinfo/{fd.name}", "rb") as file:
                        found += [int(part.split()[0], 16) for part in file.read().split(b" ino:")[1:]]
        except OSError:
            continue
    return found


def _link_text(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def read_kernel_file(path: str) -> bytes:
    """A small file of the kernel's, or nothing if it is gone."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:
        return b""


def counter(text: bytes, name: bytes) -> int:
    """The number after `name` in one of the kernel's tables, or 0."""
    words = text.split()
    return int(words[words.index(name) + 1]) if name in words else 0


# One line, so that the command's own lines count from 1. Descriptor 3 brings the command as an assignment, and ends in
# failure if the command's last directory and variables are wanted. They are reported twice over: the trap covers
# `exit`, and the last step covers a trap of the command's own.
_REPORT = shell_report.COMMAND
_RUN = 'exec 3<&-; SECONDS=0; eval "$BASH_EXECUTION_STRING"'
_WAIT = (
    f"BASH_EXECUTION_STRING=; if . /dev/fd/3; then {_RUN}; else trap '{{ {_REPORT} || :; }} 2>/dev/null' EXIT; {_RUN}; "
    f"{{ __status=$?; builtin set +ex; builtin trap - DEBUG ERR; {_REPORT}; }} &>/dev/null; builtin exit $__status; fi"
)
_MAY_CHANGE_STATE = (
    *(b"cd", b"pushd", b"popd", b"source", b". ", b".\t", b"$", b"`", b"\\"),
    *(b"=", b"export", b"unset", b"declare", b"typeset", b"deactivate"),
)
_PLAIN = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."
_PLAIN_ARGUMENTS = _PLAIN + b" /,:=+@%^~*?'\""
_QUOTES_IN_A_WORD = 2000
_IGNORED_SIGNALS = [number for number in range(1, 32) if _signal.getsignal(number) == _signal.SIG_IGN]


def find_program(name: str, folders: list[str]) -> str | None:
    paths = [name] if "/" in name else [f"{folder}/{name}" for folder in folders if folder.startswith("/")]
    return next((path for path in paths if os.access(path, os.X_OK)), None)


def quote(word: str) -> str:
    return "'" + word.replace("'", "'\\''") + "'"


class Child:
    """A program in a process group of its own, with a tag. Whoever takes its `outputs` closes them.

    `inputs` are the descriptors that it reads from us. Without 0 among them, its stdin is /dev/null. With `tty`, 0 must
    be among them, and its three streams are one terminal. In a private root it runs as `user`.
    """

    def __init__(
        self,
        loop: Loop,
        domains: LandlockDomains,
        path: str,
        argv: list[str],
        env: dict[str, str],
        tag: int,
        inputs: list[int],
        tty: bool = False,
        user: User | None = None,
    ) -> None:
        self.tag, self.user = tag, user
        ours: dict[int, int] = {}
        theirs: dict[int, int] = {}
        # Not `setsid`, which Pythons built against an old C library, such as conda's, refuse.
        group: Fields = {} if tty else {"setpgroup": 0}
        if user:  # The pipes must be the user's too, or the program could not open /dev/stdout.
            user.__enter__()
        try:
            if tty:
                ours[1], theirs[0] = pseudo_terminal.open_terminal()
                ours[0], theirs[1], theirs[2] = os.dup(ours[1]), os.dup(theirs[0]), os.dup(theirs[0])
            if tty and not user:
                argv = pseudo_terminal.taking_control([path, *argv[1:]])
                path = argv[0]
            for fd in () if tty else (1, 2):
                ours[fd], theirs[fd] = os.pipe()
            for fd in inputs:
                if fd not in ours:
                    theirs[fd], ours[fd] = os.pipe()
            actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_DUP2, end, fd) for fd, end in theirs.items()]
            if 0 not in inputs:
                actions.append((os.POSIX_SPAWN_OPEN, 0, "/dev/null", os.O_RDONLY, 0))
            if tty and user:
                self.pid = pseudo_terminal.fork_taking_control(path, argv, env, theirs)
            else:
                self.pid = domains.spawn(
                    lambda: os.posix_spawn(path, argv, env, file_actions=actions, setsigdef=_IGNORED_SIGNALS, **group)
                )
        except BaseException:
            for end in ours.values():
                os.close(end)
            raise
        finally:
            if user:
                user.__exit__()
            for end in theirs.values():
                os.close(end)
        set_tag(self.pid, tag)
        self.outputs = {ours[fd]: name for fd, name in ((1, "stdout"), (2, "stderr")) if fd in ours}
        for fd in self.outputs:
            os.set_blocking(fd, False)
        self.inputs = {fd: Outbox(loop, ours[fd]) for fd in inputs}

    def end(self) -> tuple[str | None, dict[str, str | None] | None]:
        """Call once it is dead. Gives the directory and the variables that it said it ended with."""
        for box in self.inputs.values():
            box.close()
        return None, None


class WaitingShell(Child):
    """A bash that has started up, and waits until `begin` gives it a command."""

    def __init__(
        self,
        loop: Loop,
        domains: LandlockDomains,
        bash: str,
        env: dict[str, str],
        tag: int,
        inputs: list[int],
        tty: bool,
        user: User | None,
    ) -> None:
        self._report, self._env = f"/dev/shm/.report-{os.urandom(8).hex()}", env
        script = _WAIT.replace("FILE", self._report)
        # Started by its path, bash need not search PATH for itself. The last word is `$0`.
        super().__init__(loop, domains, bash, [bash, "-c", script, "bash"], env, tag, [*inputs, 3], tty, user)

    def begin(self, command: bytes, cwd: str, prelude: str) -> None:
        enter = f"cd -- {quote(cwd)} || exit; unset OLDPWD; export OLDPWD; {prelude}"
        last = _without_fork(command) or (b"; false" if any(sign in command for sign in _MAY_CHANGE_STATE) else b"")
        self.inputs[3].finish(os.fsencode(enter) + _assignments(command) + last)

    def end(self) -> tuple[str | None, dict[str, str | None] | None]:
        super().end()
        return shell_report.read(self._report, self._env)


def _assignments(command: bytes) -> bytes:
    """Shell code that stores the command. In one word, bash's time would grow with the square of the quotes."""
    parts = command.split(b"'")
    words = (b"'\\''".join(parts[at : at + _QUOTES_IN_A_WORD]) for at in range(0, len(parts), _QUOTES_IN_A_WORD))
    return b"BASH_EXECUTION_STRING='%b'" % b"'\\'; BASH_EXECUTION_STRING+='".join(words)


def _without_fork(command: bytes) -> bytes:
    """Shell code that makes a command of one plain program replace the shell, as it does under `bash -c`.

    `eval` would fork for it. The code tells a program from a builtin by `hash`, which never records a builtin.
    """
    name = command[:64].partition(b" ")[0]
    if not name[:1].isalpha() or name in (b"time", b"echo") or name.translate(None, _PLAIN):
        return b""
    if command.translate(None, _PLAIN_ARGUMENTS):
        return b""
    replace = b'BASH_EXECUTION_STRING="exec $BASH_EXECUTION_STRING"'
    return b"; hash %b 2>&- && [[ ${BASH_CMDS[%b]} ]] && %b" % (name, name, replace)
