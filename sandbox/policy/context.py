"""What a policy is told: the call's intent, and the facts about the machine that keep judging pure."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from sandbox.errors import ToolError
from sandbox.fs.alias import NO_ALIAS, Alias
from sandbox.fs.paths import covered, within
from sandbox.model import Effect
from sandbox.shell import Command

SCRATCH = "/tmp"
KERNEL_FOLDERS = ("/proc", "/sys", "/dev")
OWN_HOST = "sandbox"
"""A lane's host name, which leads to its own loopback."""
OUTSIDE_THE_ROOT = (*KERNEL_FOLDERS, "/sandbox")
"""What a lane mounts on a private root, and so is no part of it."""
_DIRECTIVE = re.compile(
    r"\s*#[ \t]*sandbox:[ \t]*((?:(?:direct|network|background|timeout|signing)\b|(?:file|port)s?=)[^\n]*)",
    re.IGNORECASE,
)
_NAMED = re.compile(r"""\b(file|port)s?=((?:"[^"]*"|'[^']*'|\\.|[^\s"'\\])*)""", re.IGNORECASE)
MAX_NAMED = 16
"""The most files, and the most ports, that one call can ask for. A person must be able to read the list."""
_TIMEOUT = re.compile(r"\btimeout[= ]+(\d+)")


@dataclass(frozen=True, slots=True)
class PolicyContext:
    """The facts about the host that a verdict depends on. `workspace.policy_context` gathers them."""

    workspace: str
    cwd: str
    home: str
    """The user's home folder on the host."""
    can_preview: bool
    resolve: Callable[[str], str]
    """From an absolute path to the one that it leads to."""
    spared: Callable[[str], bool]
    """Whether the shipped rules leave a path alone, as they do what git checked out. See `Repository.spared`."""
    host_runs: Callable[[str], bool] = lambda path: False
    """Whether the host would run or obey what is written at a path, whatever the rules say."""
    rewrites: Callable[[str, tuple[str, ...]], tuple[str, ...]] = lambda cwd, revisions: ()
    """The tracked files that differ between the work tree and HEAD or any of the revisions; for `*`, all of them."""
    mounted: Callable[[str], bool] = lambda path: False
    """Whether lanes have a path because it is part of a toolchain on the user's PATH."""
    git_root: Callable[[str], str | None] = lambda cwd: None
    """The top of the git work tree that holds a folder."""
    git_aliases: Callable[[Iterable[str]], tuple[tuple[str, str], ...]] = lambda folders: ()
    """The aliases that git has in any of some folders, each with what it stands for."""
    can_preview_git: Callable[[Command], bool] = lambda command: False
    """Whether a view holds all of git's state that a command would change."""
    signing_key: Callable[[Command], str] = lambda command: ""
    """The key with which a git command will sign, if it will."""
    unnamed_writes: Callable[[Command, bool], tuple[str, ...]] = lambda command, optional: ()
    """Protected paths that a command writes without naming them. See `workspace/git_needs.py`."""
    names_in: Callable[[str], list[str] | None] = lambda folder: None
    """The entries of a folder, or None if they are not known."""
    is_folder: Callable[[str], bool] = lambda path: False
    host_tmp: bool = False
    """Whether /tmp is the host's own, and so a folder like any other, rather than the sandbox's."""
    private_root: bool = False
    """Whether paths are those of a writable root. All its files, /tmp's too, then count as the workspace's."""
    alias: Alias = NO_ALIAS

    def in_workspace(self, path: str) -> bool:
        if self.private_root:
            return within(path, "/dev/shm") or not covered(path, KERNEL_FOLDERS)
        return within(self.alias.on_host(path), self.workspace)

    def in_scratch(self, path: str) -> bool:
        """Whether a path lies in the sandbox's own /tmp."""
        return not (self.host_tmp or self.private_root) and in_sandbox_tmp(
            self.alias.on_host(path), self.workspace, self.home
        )


@dataclass(frozen=True, slots=True)
class JobTerminal:
    """A job's terminal at one moment: all that the verdict on typing into it depends on."""

    command: str
    """The job's."""
    cwd: str
    shell: bool
    """Whether a shell may read what is typed."""
    unsent: str = ""
    """What earlier calls typed since the last whole command."""
    access: bool = False
    """Whether the job was given more than the write lane has, such as a secret or the network."""


@dataclass(frozen=True, slots=True)
class Intent:
    """What one call would do. Paths are absolute and resolved."""

    tool: str
    effect: Effect
    """Ignored where there is a `command`, whose text shows it."""
    command: str | None = None
    cwd: str | None = None
    reads: tuple[str, ...] = ()
    edits: tuple[str, ...] = ()
    direct: bool = False
    network: bool = False
    background: bool = False
    on_host: bool = False
    needs_approval: bool = False
    # The repr is part of a pending request's binding, which has the following through the call's arguments.
    prelude: str = field(default="", repr=False)
    """Bash text that sets the variables of earlier calls. The command is judged as if this stood before it."""
    typed: tuple[str, JobTerminal] | None = field(default=None, repr=False)
    """Text to type, and the terminal of the job that gets it."""
    files: tuple[str, ...] = field(default=(), repr=False)
    """The hidden files and the paths outside the workspace that a command asks for, as the call spells them."""
    ports: tuple[int, ...] = field(default=(), repr=False)
    """The ports of the host's loopback that it asks for."""
    run_as: str = field(default="", repr=False)
    """The user of a private root as whom the call acts, if its caller names one."""


@dataclass(frozen=True, slots=True)
class Directive:
    """What a command's first line asks for, as in `# sandbox: network timeout=300`.

    It stands in for the bash tool's arguments where an agent's own shell tool does not have them.
    """

    direct: bool = False
    network: bool = False
    background: bool = False
    timeout: float | None = None
    files: tuple[str, ...] = ()
    ports: tuple[int, ...] = ()
    signing: bool = False


NO_DIRECTIVE = Directive()


def read_directive(command: str) -> Directive:
    """Read the `# sandbox:` line. One that does not start with a known word is only a comment, and asks for nothing."""
    found = _DIRECTIVE.match(command)
    if not found:
        return NO_DIRECTIVE
    named: dict[str, list[str]] = {"file": [], "port": []}
    for kind, value in _NAMED.findall(found[1]):
        items = shlex.shlex(value.removeprefix("[").removesuffix("]") if value[:1] == "[" else value, posix=True)
        items.whitespace, items.whitespace_split, items.commenters = ",", True, ""
        try:
            named[kind.lower()] += list(items) or [""]
        except ValueError:
            named[kind.lower()].append("")
    if not all(path and "\0" not in path for path in named["file"]):
        raise ToolError("In the `# sandbox:` line, files= takes paths with commas between them: files=.env,../lib")
    if not all(re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536 for port in named["port"]):
        raise ToolError("In the `# sandbox:` line, ports= takes numbers with commas between them: ports=5432,6379")
    line = _NAMED.sub("", found[1]).lower()
    words, seconds = re.findall(r"\w+", line), _TIMEOUT.search(line)
    flags = ("direct" in words, "network" in words, "background" in words)
    asked = ((*named["file"],), (*map(int, named["port"]),), "signing" in words)
    return Directive(*flags, float(seconds[1]) if seconds else None, *asked)


def in_sandbox_tmp(path: str, workspace: str, home: str) -> bool:
    """Whether a path names the sandbox's own /tmp, and not a workspace or home folder that lies in the host's."""
    return (
        within(path, SCRATCH)
        and not within(path, workspace)
        and not (home.startswith(SCRATCH + "/") and within(path, home))
    )
