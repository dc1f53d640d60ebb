"""Says where the sandbox may have shaped a result, and how to ask for more.

The command's text counts as much as its output, since agents throw errors away. A result that the sandbox cannot have
shaped gets no note.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache

from sandbox import shell
from sandbox.fs.paths import beneath, covered, outermost, parents, within
from sandbox.lanes.plan import Plan
from sandbox.model import Access, Effect, Lane, Note, Remedy
from sandbox.text import first_few, visible
from sandbox.workspace.git import checkout_around
from sandbox.workspace.mounts.areas import RESERVED, Areas
from sandbox.workspace.mounts.guarded_paths import GuardedPaths
from sandbox.workspace.mounts.named_paths import possibly_opened
from sandbox.workspace.mounts.planner import MountPlanner
from sandbox.workspace.policy_context import resolver
from sandbox.workspace.repository import Repository

MAX_CHECKED_NAMES = 50

_PROCESSES = frozenset(
    {"ps", "pgrep", "pkill", "pidof", "pstree", "killall", "top", "htop", "lsof", "fuser", "ss", "netstat"}
)
_SERVICES = frozenset(
    {
        "docker",
        "docker-compose",
        "podman",
        "nerdctl",
        "systemctl",
        "journalctl",
        "service",
        "crontab",
        "ssh-add",
        "tmux",
    }
)
_CLIENTS = frozenset({"psql", "pg_isready", "mysql", "mariadb", "redis-cli", "mongosh"})
_FETCHERS = frozenset({"curl", "wget", "http", "xh", "nc", "telnet", "grpcurl"})
_MACHINE = frozenset({"ip", "ifconfig", "hostname", "mount", "findmnt", "df", "lsblk", "who", "w", "getent"})
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|0\.0\.0\.0|\[?::1\]?")
_OFFLINE = (
    *("Could not resolve", "name resolution", "Name or service not known", "etwork is unreachable", "EAI_AGAIN"),
    *("ENOTFOUND", "ENETUNREACH", "UnknownHostException", "dns error", "dial tcp", "unable to resolve host"),
)
_REFUSED = (
    "onnection refused",
    "ECONNREFUSED",
    "Failed to connect to l",
    "Failed to connect to 127",
    "onnect call failed",
)
_DENIED = ("ermission denied", "EACCES", "not permitted")
_WRITE_REFUSED = ("ead-only file system", "resource busy", "EROFS", "EBUSY", "cross-device link")
_UNSET = re.compile(
    r"KeyError: '[A-Z_\d]{4,}'|[Ee]nv(ironment)? var(iable)?s?\b.{0,60}\b(not set|missing|required|not found|undefined)"
    r"|\b[A-Z][A-Z\d]*_[A-Z_\d]+\b['\"`]? (is |was |must be )?(not set|not defined|missing|required|unset)"
    r"|[Mm]issing\b.{0,30}\b(env(ironment)? var|[A-Z][A-Z\d]*_[A-Z_\d]+)"
)
_ABSENT = ("No such file", "ENOENT")
_PATH = re.compile(r"(?<![\w./])/[\w.@+-]+(?:/[\w.@+-]+)+")
_VARIABLE = re.compile(r"\$\{?([A-Z][A-Z\d_]*)")
_ASSIGNS = re.compile(r"\b\w+\+?=|\b(?:for|read|select)\b[^;\n|$]*")
_READS_ENVIRONMENT = re.compile(r"os\.environ|getenv|process\.env|ENV\[")
_SHELLS_OWN = re.compile(r"BASH\w*|EPOCH\w+|(OLD)?PWD|SHLVL|_")
_GIT_LISTS = frozenset({"status", "add", "ls-files", "clean", "stash", "check-ignore"})
_GIT_COMPARES = _GIT_LISTS | {"diff", "commit", "grep"}

_ASK_FOR_FILE = "Only the user can give it to a command, with a rule's `with: {files: [...]}`."
_SPECIAL = "it is a socket or a FIFO"
_NO_NETWORK = Note("The network was off for this command. To ask for it,", Remedy.NETWORK)
_OWN_PROCESSES = Note("The sandbox has its own processes and ports: those of the user's machine are not visible here.")
_OWN_LOOPBACK = Note(
    "localhost is the sandbox's own, so servers on the user's machine do not answer there. "
    "The user can open a port to one command with a rule's `with: {ports: [...]}`."
)
_JOBS_ELSEWHERE = Note(
    "Background jobs run in the write lane, which this command could not see. To reach them,", Remedy.DIRECT
)
_READ_LANE = Note("This command ran with the workspace read-only. To ask to write,", Remedy.DIRECT)
_CLEAN_ENVIRONMENT = Note(
    "Each command starts with a clean environment, without the user's variables or an earlier call's. "
    "The user can add one under `env` in the policy, or with a rule's `with: {env: [...]}`."
)


class Explainer:
    """Writes the notes for commands in one lane. It is good for as long as that lane's plan and guarded paths are."""

    def __init__(
        self,
        lane: Lane,
        plan: Plan,
        guarded: GuardedPaths,
        areas: Areas,
        planner: MountPlanner,
        repository: Repository,
        home: str,
    ) -> None:
        self._lane, self._plan, self._guarded, self._areas = lane, plan, guarded, areas
        self._planner, self._repository, self._home = planner, repository, home
        self._mounts = {mount.target: mount for mount in plan.mounts}
        self._env = dict(plan.env)
        self._resolve = resolver(areas.workspace, home)
        self._masked = dict(guarded.hidden)
        if lane is not Lane.WRITE:
            self._masked |= dict.fromkeys(guarded.special, _SPECIAL)

    def explain(self, text: str, cwd: str, output: str, access: Access, jobs: bool) -> tuple[Note, ...]:
        script = shell.analyse(text, cwd, self._home, self._areas.workspace)
        if _only_prints(text, script):
            return ()
        # A reader's output is the content of files, and says nothing about what happened to the reader.
        errors = output if script.effect is not Effect.READ_ONLY else _error_lines(script, output)
        notes = (
            *self._hidden(script, text, cwd, output, errors, access),
            *self._unmounted(script, text, errors),
            *self._read_only(errors, access),
            *self._interrupted(errors),
            *self._network(script, text, errors, access, jobs),
            *self._variables(script, text, errors, access),
        )
        return tuple(dict.fromkeys(notes))

    def _hidden(
        self, script: shell.Script, text: str, cwd: str, output: str, errors: str, access: Access
    ) -> Iterator[Note]:
        """Masks that the command may have met, and hidden files that git left out."""
        masked = [path for path in self._masked if not covered(path, access.files)]
        if not masked:
            return
        met = possibly_opened(script, text, cwd, masked, self._resolve, self._is_ignored)
        met.update(_mentioned(masked, errors, (*_DENIED, *_WRITE_REFUSED)))
        if any(command.program in ("ls", "find") for command in script.commands):
            met.update(_mentioned(masked, output, ("---------",)))
        if script.effect is Effect.UNKNOWN and ("dotenv" in text or _says_unset(errors)):
            met.update(path for path in masked if ".env" in os.path.basename(path))
        for why in sorted({self._masked[path] for path in met}):
            paths = [path for path in met if self._masked[path] == why]
            said = f"{self._subject(paths)} hidden by the sandbox ({why}), so this result may be incomplete."
            if self._lane is not Lane.WRITE and paths[0] in self._guarded.special:
                yield Note(f"{said} To use it,", Remedy.DIRECT)
            elif paths[0] in self._guarded.secret and paths[0] not in self._guarded.ours:
                yield Note(f"{said} {_ASK_FOR_FILE}")
            else:
                yield Note(said)
        used = {_git_subcommand(command) for command in script.commands}
        unmet = [path for path in masked if path in self._guarded.hidden and path not in met]
        skipped = [path for path in unmet if used & _GIT_COMPARES and path in self._guarded.indexed]
        skipped += [path for path in unmet if used & _GIT_LISTS and path in self._unignored]
        if skipped:
            yield Note(
                f"{self._subject(set(skipped))} hidden by the sandbox, and left out of git's status, add and diff."
            )

    @cached_property
    def _unignored(self) -> set[str]:
        return self._repository.unignored(self._guarded.hidden)

    def _is_ignored(self, path: str) -> bool:
        listed = path in self._guarded.indexed or path in self._unignored
        return not listed and checkout_around(os.path.dirname(path)) is not None

    def _unmounted(self, script: shell.Script, text: str, errors: str) -> Iterator[Note]:
        """Paths, programs and repositories that the host has and the lane lacks."""
        names = [
            name
            for command in script.commands
            if command.program not in ("cd", "echo", "printf", "mkdir", "mktemp")
            for name in command.names
            if name not in command.writes
        ]
        if any(phrase in errors for phrase in _ABSENT):
            lines = (line for line in errors.splitlines() if any(phrase in line for phrase in _ABSENT))
            names += [path for line in lines for path in _PATH.findall(line)]
        paths = {self._resolve(re.sub(r"/[^/]*[*?\[].*", "", name) or "/") for name in names[:MAX_CHECKED_NAMES]}
        missing = [path for path in paths if self._is_only_on_host(path)]
        scratch = [path for path in missing if within(path, "/tmp") and not within(path, self._home)]
        if scratch := [path for path in scratch if path == "/tmp" or not self._planner.tmp.has(path)]:
            yield Note(f"The sandbox has its own /tmp: {self._subject(scratch)} not the one on the user's machine.")
        if outside := [path for path in missing if not within(path, "/tmp") or within(path, self._home)]:
            yield Note(
                f"{self._subject(outside)} outside the workspace, and the sandbox shows little or nothing of what the "
                "user's machine has there. Ask for it with a file tool, or have the user add it under `mounts` in the "
                "policy."
            )
        if within(self._home, self._areas.workspace) and re.search(r"(^|[\s=])~|\$\{?HOME\b", text):
            yield Note(f"~ is the sandbox's own home folder here. Write the user's as {visible(self._home)}.")
        if self._areas.git_withheld and any(command.program == "git" for command in script.commands):
            yield Note(
                "The repository that this workspace belongs to lies outside it, and is not shown. "
                "The user can make its root the workspace, or add it under `mounts` in the policy."
            )
        if self._plan.image and "not found" in errors:
            yield Note(f"Commands run in the image {visible(self._plan.image)}, without the user's own programs.")

    def _is_only_on_host(self, path: str) -> bool:
        if within(path, self._areas.workspace) or covered(path, RESERVED) or covered(path, self._masked):
            return False
        if self._plan.image and re.match(r"/(usr|bin|sbin|lib\w*|etc|opt)\b", path):
            return False
        return not self._planner.shows(path, self._mounts) and os.path.lexists(path)

    def _read_only(self, errors: str, access: Access) -> Iterator[Note]:
        """Writes that a mount refused."""
        if not any(phrase in errors for phrase in _WRITE_REFUSED):
            return
        protected = self._guarded.protected
        locked = [path for path in outermost(protected) if not covered(path, access.writable)]
        held = {parent for path in (*locked, *self._masked) for parent in parents(path)}
        held = {folder for folder in held if beneath(folder, {self._areas.workspace}) and not folder.endswith("/.git")}
        if self._lane is Lane.WRITE and (paths := _mentioned(locked, errors, _WRITE_REFUSED, self._areas.workspace)):
            yield Note(
                f"{self._subject(paths)} protected ({protected[paths[0]]}), and read-only to this command. "
                "Change it with a file tool, or in a command of its own that names it, so that the user is asked."
            )
        elif _mentioned(self._masked, errors, _WRITE_REFUSED):
            return
        elif self._lane is Lane.READ:
            yield _READ_LANE
        elif "busy" in errors and (paths := _mentioned(held, errors, _WRITE_REFUSED)):
            yield Note(
                f"{self._subject(paths)} held in place by the sandbox, because of a hidden or protected path inside."
            )
        elif "ead-only" in errors or "EROFS" in errors:
            yield Note(
                "In the sandbox, only the workspace, /tmp and $HOME can be written, and protected paths such as git's "
                "config only with approval. Install packages into the workspace, such as in a virtualenv."
            )

    def _interrupted(self, errors: str) -> Iterator[Note]:
        """A signal can end a system call while the write monitor holds it, unless its handler asks for a restart."""
        if self._lane is Lane.WRITE and ("Interrupted system call" in errors or "EINTR" in errors):
            yield Note("The sandbox traces file creation, so a signal can interrupt that now and then. Run it again.")

    def _network(self, script: shell.Script, text: str, errors: str, access: Access, jobs: bool) -> Iterator[Note]:
        """The network, ports, processes and services, of which the lane has its own or none."""
        commands = [c for c in script.commands if not any(word.text in ("--version", "--help") for word in c.words)]
        programs = {command.program for command in commands}
        asks = (word.text for command in commands if command.local for word in command.words)
        local = not programs.isdisjoint(_CLIENTS) or (programs & _FETCHERS and any(map(_LOOPBACK.search, asks)))
        remote = any(c.network and not (c.hosts and all(map(_LOOPBACK.fullmatch, c.hosts))) for c in commands)
        if not access.network and (remote or any(phrase in errors for phrase in _OFFLINE)):
            yield _NO_NETWORK
        elif access.network and any(phrase in errors for phrase in _OFFLINE):
            yield Note(
                "The network is reached only through the proxy in $HTTPS_PROXY, and this program may not use one."
            )
        looks = not programs.isdisjoint(_PROCESSES) or ("kill" in programs and "No such process" in errors)
        looks |= any(re.match(r"/proc/(net|\*|\[)", name) for command in commands for name in command.names)
        refused = any(phrase in errors for phrase in _REFUSED)
        if looks:
            yield _OWN_PROCESSES
        started = any(c.local and text[c.span[1] :].lstrip(" ")[:2] in ("& ", "&\n") for c in commands)
        serves = started or (jobs and self._lane is Lane.WRITE)
        if not access.ports and (refused or (local and not serves)):
            yield _OWN_LOOPBACK
        if jobs and self._lane is not Lane.WRITE and (looks or refused or local):
            yield _JOBS_ELSEWHERE
        for program in sorted(programs & _SERVICES - ({"ssh-add"} if access.ssh_agent else set())):
            yield Note(
                f"`{program}` in the sandbox cannot see the user's machine. For its answer, ask the user to run it."
            )
        for program in sorted(programs & _MACHINE):
            yield Note(f"`{program}` describes the sandbox, not the user's machine.")

    def _variables(self, script: shell.Script, text: str, errors: str, access: Access) -> Iterator[Note]:
        """Variables that the command wanted and the lane does not have."""
        asked = []
        lists = False
        for command in script.commands:
            words = [word.text for word in command.words[1:] if not word.text.startswith("-")]
            asked += [name for word in command.words if not word.known for name in _VARIABLE.findall(word.text)]
            if command.program == "printenv":
                asked += words
            lists |= command.program in ("env", "printenv", "export") and not words
        unknown = script.effect is Effect.UNKNOWN
        if unknown and _READS_ENVIRONMENT.search(text):
            named = re.findall(r"(?:environ(?:\.get)?|getenv|process\.env|ENV)[(\[.]\\?['\"]?([A-Z][A-Z\d_]*)", text)
            asked, lists = asked + named, lists or not named
        lacking = {name for name in asked if ("_" in name or name in os.environ) and not _SHELLS_OWN.fullmatch(name)}
        lacking -= {*self._env, *access.env}
        if lists or (lacking and lacking - _assigned(text)) or (unknown and _says_unset(errors)):
            yield _CLEAN_ENVIRONMENT

    def _subject(self, paths: Iterable[str]) -> str:
        """The subject of a sentence, with its verb."""
        inside = self._areas.workspace + "/"
        names = sorted(path.removeprefix(inside) for path in paths)
        return first_few(names) + (" is" if len(names) == 1 else " are")


def access_not_given(asked: Access, outside: GuardedPaths) -> Iterator[Note]:
    """Where a call gets less of the host than it was approved to read."""
    for path in asked.readable:
        name = visible(path, one_line=True)
        if path == "/" or covered(path, RESERVED):
            yield Note(f"{name} is the sandbox's own here, not that of the user's machine.")
        elif any(within(folder, path) for folder in outside.too_large):
            yield Note(
                f"{name} is too large to search for hidden files, so its subfolders are closed. Name a narrower path."
            )


def _only_prints(text: str, script: shell.Script) -> bool:
    """Whether a script only prints its own words."""
    return (
        script.complete
        and "$" not in text
        and "~" not in text
        and all(c.program in ("echo", "printf", "true", "pwd", "sleep") and not c.redirects for c in script.commands)
    )


def _error_lines(script: shell.Script, output: str) -> str:
    programs = tuple(sorted({command.program for command in script.commands}))
    return "\n".join(_error_line_pattern(programs).findall(output))


@lru_cache(64)
def _error_line_pattern(programs: tuple[str, ...]) -> re.Pattern[str]:
    names = "|".join(map(re.escape, ("bash", "/bin/bash", "sh", "fatal", "error", "warning", *filter(None, programs))))
    return re.compile(rf"^(?:{names}): .*", re.MULTILINE)


def _assigned(text: str) -> set[str]:
    """The words that may be the names of variables which the script sets itself."""
    return set(re.findall(r"\w+", " ".join(_ASSIGNS.findall(text))))


def _says_unset(errors: str) -> bool:
    clues = ("KeyError", "not set", "issing", "required", "not defined", "undefined", "unset", "not found")
    end = errors[-4000:]  # a program stops when it finds that
    return any(clue in end for clue in clues) and _UNSET.search(end) is not None


def _mentioned(paths: Iterable[str], output: str, phrases: tuple[str, ...], workspace: str = "") -> list[str]:
    """The paths whose names stand on a line with one of the phrases. With `workspace`, whose last two names do."""
    if not any(phrase in output for phrase in phrases):
        return []
    lines = "\n".join(line for line in output.splitlines() if any(phrase in line for phrase in phrases))
    found = []
    for path in paths:
        name = "/".join(path.removeprefix(workspace + "/").split("/")[-2 if workspace else -1 :])
        if name in lines and re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w.-])", lines):
            found.append(path)
    return found


def _git_subcommand(command: shell.Command) -> str | None:
    index = command.subcommand
    return command.words[index].text if command.program == "git" and index and index < len(command.words) else None
