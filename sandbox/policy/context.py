"""What a policy is told: the call's intent, and the facts about the machine that keep judging pure."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sandbox.fs.paths import within
from sandbox.model import Effect
from sandbox.places import host_home
from sandbox.workspace.git import Git, checkout_around

SCRATCH = "/tmp"
_DESCRIPTOR = re.compile(r"/dev/std(in|out|err)|/(dev|proc/self)/fd/\d+")
_DIRECTIVE = re.compile(r"\s*#[ \t]*sandbox:[ \t]*((?:direct|network|background|timeout)\b[^\n]*)", re.IGNORECASE)
_TIMEOUT = re.compile(r"\btimeout[= ]+(\d+)")


@dataclass(frozen=True, slots=True)
class PolicyContext:
    workspace: str
    cwd: str
    home: str
    """The user's home folder on the host."""
    can_preview: bool
    resolve: Callable[[str], str]
    """From an absolute path to the one that it leads to. See `resolver`."""
    spared: Callable[[str], bool]
    """Whether the shipped rules leave a path alone, as they do what git checked out. See `Repository.spared`."""
    host_runs: Callable[[str], bool] = lambda path: False
    """Whether the host would run or obey what is written at a path, whatever the rules say."""
    rewrites: Callable[[str, tuple[str, ...]], tuple[str, ...]] = lambda cwd, revisions: ()
    """The tracked files that differ between the work tree and HEAD or any of the revisions; for `*`, all of them."""
    mounted: Callable[[str], bool] = lambda path: False
    """Whether lanes have a path because it is part of a toolchain on the user's PATH."""
    git_root: Callable[[str], str | None] = lambda cwd: found.root if (found := checkout_around(cwd)) else None
    """The top of the git work tree that holds a folder."""
    host_tmp: bool = False
    """Whether /tmp is the host's own, and so a folder like any other, rather than the sandbox's."""

    def git_aliases(self, folders: Iterable[str]) -> tuple[tuple[str, str], ...]:
        """The aliases that git has in any of these folders, each with what it stands for."""
        checkouts = {checkout_around(folder if self.in_workspace(folder) else self.workspace) for folder in folders}
        settings = (setting for checkout in checkouts for setting in Git(self.workspace).settings(checkout))
        return tuple((key.removeprefix("alias."), value) for _, key, value in settings if key.startswith("alias."))

    def in_workspace(self, path: str) -> bool:
        return within(path, self.workspace)

    def in_scratch(self, path: str) -> bool:
        """Whether a path lies in the sandbox's own /tmp."""
        return not self.host_tmp and _in_scratch(path, self.workspace, self.home)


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


@dataclass(frozen=True, slots=True)
class Directive:
    """What a command's first line asks for, as in `# sandbox: network timeout=300`.

    It stands in for the bash tool's arguments where an agent's own shell tool does not have them.
    """

    direct: bool = False
    network: bool = False
    background: bool = False
    timeout: float | None = None


NO_DIRECTIVE = Directive()


def read_directive(command: str) -> Directive:
    """Read the `# sandbox:` line. One that does not start with a known word is only a comment, and asks for nothing."""
    found = _DIRECTIVE.match(command)
    if not found:
        return NO_DIRECTIVE
    line = found[1].lower()
    words, seconds = re.findall(r"\w+", line), _TIMEOUT.search(line)
    return Directive(
        "direct" in words, "network" in words, "background" in words, float(seconds[1]) if seconds else None
    )


def resolver(workspace: str, home: str | None = None) -> Callable[[str], str]:
    """A `PolicyContext.resolve` that follows links on the host. A command has its own /tmp, and its own descriptors."""
    users_home = home or host_home()

    def resolve(path: str) -> str:
        plain = "/" + os.path.normpath(path).lstrip("/")
        if "\0" in path or _in_scratch(plain, workspace, users_home) or _DESCRIPTOR.fullmatch(plain):
            return plain
        if plain == path and not _has_link(path, len(workspace) if within(path, workspace) else 0):
            return path
        return os.path.realpath(path)

    return resolve


def _has_link(path: str, start: int) -> bool:
    """Whether a component after `start` is a link. It is asked on every call, and costs a third of `realpath`."""
    end = start
    while end < len(path):
        end = (path + "/").find("/", end + 1)
        try:
            if stat.S_ISLNK(os.lstat(path[:end]).st_mode):
                return True
        except OSError:
            break
    return False


def _in_scratch(path: str, workspace: str, home: str) -> bool:
    return (
        within(path, SCRATCH)
        and not within(path, workspace)
        and not (home.startswith(SCRATCH + "/") and within(path, home))
    )
