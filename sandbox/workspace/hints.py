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
from sandbox.model import Access, Effect, Lane
from sandbox.policy import resolver
from sandbox.text import visible
from sandbox.workspace.git import checkout_around
from sandbox.workspace.mounts.areas import RESERVED, Areas
from sandbox.workspace.mounts.guarded_paths import GuardedPaths
from sandbox.workspace.mounts.planner import MountPlanner
from sandbox.workspace.mounts.watcher import TOO_LARGE
from sandbox.workspace.named_paths import reached
from sandbox.workspace.repository import Repository

_MOST_NAMED = 5
_MOST_CHECKED = 50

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
_STUCK = ("ead-only file system", "resource busy", "EROFS", "EBUSY", "cross-device link")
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

_ASK_FOR_FILE = " Only the user can give it to a command, with a rule's `with: {files: [...]}`."
_NO_NETWORK = (
    "The network was off for this command. "
    "To ask for it, pass network=true, or make `# sandbox: network` the first line."
)
_OWN_PROCESSES = "The sandbox has its own processes and ports: those of the user's machine are not visible here."
_OWN_LOOPBACK = (
    "localhost is the sandbox's own, so servers on the user's machine do not answer there. "
    "The user can open a port to one command with a rule's `with: {ports: [...]}`."
)
_JOBS_ELSEWHERE = (
    "Background jobs run in the write lane, which this command could not see. "
    "To reach them, pass direct=true, or make `# sandbox: direct` the first line."
)
_READ_LANE = (
    "This command ran with the workspace read-only. To ask to write, pass direct=true, or make `# sandbox: direct` the "
    "first line."
)
_CLEAN_ENVIRONMENT = (
    "Each command starts with a clean environment, without the user's variables or an earlier call's. "
    "The user can add one under `env` in the policy, or with a rule's `with: {env: [...]}`."
)


class Explainer:
    """For one lane, while its plan and the survey stand."""

    def __init__(
        self,
        lane: Lane,
        plan: Plan,
        survey: GuardedPaths,
        areas: Areas,
        layout: MountPlanner,
        repository: Repository,
        home: str,
    ) -> None:
        self._lane, self._plan, self._survey, self._areas = lane, plan, survey, areas
        self._layout, self._repository, self._home = layout, repository, home
        self._mounts = {mount.target: mount for mount in plan.mounts}
        self._env = dict(plan.env)
        self._resolve = resolver(areas.workspace, home)
        self._masked = dict(survey.hidden)
        if lane is not Lane.WRITE:
            self._masked |= dict.fromkeys(survey.special, "it is a socket or a FIFO, which needs direct=true")

    def explain(self, text: str, cwd: str, output: str, access: Access, jobs: bool) -> tuple[str, ...]:
        script = shell.analyse(text, cwd, self._home, self._areas.workspace)
        if _is_sealed_off(text, script):
            return ()
        # A reader's output is the content of files, and says nothing about what happened to the reader.
        complaints = output if script.effect is not Effect.READ_ONLY else _own_complaints(script, output)
        notes = (
            *self._hidden(script, text, cwd, output, complaints, access),
            *self._unmounted(script, text, complaints),
            *self._read_only(complaints, access),
            *self._network(script, text, complaints, access, jobs),
            *self._variables(script, text, complaints, access),
        )
        return tuple(dict.fromkeys(notes))

    def _hidden(
        self, script: shell.Script, text: str, cwd: str, output: str, complaints: str, access: Access
    ) -> Iterator[str]:
        masked = [path for path in self._masked if not covered(path, access.files)]
        if not masked:
            return
        met = reached(script, text, cwd, masked, self._resolve, self._is_ignored)
        met.update(_mentioned(masked, complaints, (*_DENIED, *_STUCK)))
        if any(command.program in ("ls", "find") for command in script.commands):
            met.update(_mentioned(masked, output, ("---------",)))
        if script.effect is Effect.UNKNOWN and ("dotenv" in text or _says_unset(complaints)):
            met.update(path for path in masked if ".env" in os.path.basename(path))
        for why in sorted({self._masked[path] for path in met}):
            paths = [path for path in met if self._masked[path] == why]
            ask = _ASK_FOR_FILE if why.startswith("the rule") else ""
            yield f"{self._named(paths)} hidden by the sandbox ({why}), so this result may be incomplete.{ask}"
        used = {_git_subcommand(command) for command in script.commands}
        unmet = [path for path in masked if path in self._survey.hidden and path not in met]
        skipped = [path for path in unmet if used & _GIT_COMPARES and path in self._survey.indexed]
        skipped += [path for path in unmet if used & _GIT_LISTS and path in self._unignored]
        if skipped:
            yield f"{self._named(set(skipped))} hidden by the sandbox, and left out of git's status, add and diff."

    @cached_property
    def _unignored(self) -> set[str]:
        return self._repository.unignored(self._survey.hidden)

    def _is_ignored(self, path: str) -> bool:
        listed = path in self._survey.indexed or path in self._unignored
        return not listed and checkout_around(os.path.dirname(path)) is not None

    def _unmounted(self, script: shell.Script, text: str, complaints: str) -> Iterator[str]:
        names = [
            name
            for command in script.commands
            if command.program not in ("cd", "echo", "printf", "mkdir", "mktemp")
            for name in command.names
            if name not in command.writes
        ]
        if any(phrase in complaints for phrase in _ABSENT):
            lines = (line for line in complaints.splitlines() if any(phrase in line for phrase in _ABSENT))
            names += [path for line in lines for path in _PATH.findall(line)]
        paths = {self._resolve(re.sub(r"/[^/]*[*?\[].*", "", name) or "/") for name in names[:_MOST_CHECKED]}
        missing = [path for path in paths if self._lacks(path)]
        scratch = [path for path in missing if within(path, "/tmp") and not within(path, self._home)]
        if scratch := [path for path in scratch if path == "/tmp" or not self._layout.tmp.has(path)]:
            yield f"The sandbox has its own /tmp: {self._named(scratch)} not the one on the user's machine."
        if outside := [path for path in missing if not within(path, "/tmp") or within(path, self._home)]:
            yield (
                f"{self._named(outside)} outside the workspace, and the sandbox shows little or nothing of what the "
                "user's machine has there. Ask for it with a file tool, or have the user add it under `mounts` in the "
                "policy."
            )
        if within(self._home, self._areas.workspace) and re.search(r"(^|[\s=])~|\$\{?HOME\b", text):
            yield f"~ is the sandbox's own home folder here. Write the user's as {visible(self._home)}."
        if self._areas.git_withheld and any(command.program == "git" for command in script.commands):
            yield (
                "The repository that this workspace belongs to lies outside it, and is not shown. "
                "The user can make its root the workspace, or add it under `mounts` in the policy."
            )
        if self._plan.image and "not found" in complaints:
            yield f"Commands run in the image {visible(self._plan.image)}, without the user's own programs."

    def _lacks(self, path: str) -> bool:
        if within(path, self._areas.workspace) or covered(path, RESERVED) or covered(path, self._masked):
            return False
        if self._plan.image and re.match(r"/(usr|bin|sbin|lib\w*|etc|opt)\b", path):
            return False
        return not self._layout.shows(path, self._mounts) and os.path.lexists(path)

    def _read_only(self, complaints: str, access: Access) -> Iterator[str]:
        if not any(phrase in complaints for phrase in _STUCK):
            return
        protected = self._survey.protected
        locked = [path for path in outermost(protected) if not covered(path, access.writable)]
        held = {parent for path in (*locked, *self._masked) for parent in parents(path)}
        held = {folder for folder in held if beneath(folder, {self._areas.workspace}) and not folder.endswith("/.git")}
        if self._lane is Lane.WRITE and (paths := _mentioned(locked, complaints, _STUCK, self._areas.workspace)):
            yield (
                f"{self._named(paths)} protected ({protected[paths[0]]}), and read-only to this command. "
                "Change it with a file tool, or in a command of its own that names it, so that the user is asked."
            )
        elif _mentioned(self._masked, complaints, _STUCK):
            return
        elif self._lane is Lane.READ:
            yield _READ_LANE
        elif "busy" in complaints and (paths := _mentioned(held, complaints, _STUCK)):
            yield f"{self._named(paths)} held in place by the sandbox, because of a hidden or protected path inside."
        elif "ead-only" in complaints or "EROFS" in complaints:
            yield (
                "In the sandbox, only the workspace, /tmp and $HOME can be written, and protected paths such as git's "
                "config only with approval. Install packages into the workspace, such as in a virtualenv."
            )

    def _network(self, script: shell.Script, text: str, complaints: str, access: Access, jobs: bool) -> Iterator[str]:
        commands = [c for c in script.commands if not any(word.text in ("--version", "--help") for word in c.words)]
        programs = {command.program for command in commands}
        asks = (word.text for command in commands if command.local for word in command.words)
        local = not programs.isdisjoint(_CLIENTS) or (programs & _FETCHERS and any(map(_LOOPBACK.search, asks)))
        remote = any(c.network and not (c.hosts and all(map(_LOOPBACK.fullmatch, c.hosts))) for c in commands)
        if not access.network and (remote or any(phrase in complaints for phrase in _OFFLINE)):
            yield _NO_NETWORK
        elif access.network and any(phrase in complaints for phrase in _OFFLINE):
            yield "The network is reached only through the proxy in $HTTPS_PROXY, and this program may not use one."
        looks = not programs.isdisjoint(_PROCESSES) or ("kill" in programs and "No such process" in complaints)
        looks |= any(re.match(r"/proc/(net|\*|\[)", name) for command in commands for name in command.names)
        refused = any(phrase in complaints for phrase in _REFUSED)
        if looks:
            yield _OWN_PROCESSES
        started = any(c.local and text[c.span[1] :].lstrip(" ")[:2] in ("& ", "&\n") for c in commands)
        serves = started or (jobs and self._lane is Lane.WRITE)
        if not access.ports and (refused or (local and not serves)):
            yield _OWN_LOOPBACK
        if jobs and self._lane is not Lane.WRITE and (looks or refused or local):
            yield _JOBS_ELSEWHERE
        for program in sorted(programs & _SERVICES - ({"ssh-add"} if access.ssh_agent else set())):
            yield f"`{program}` in the sandbox cannot see the user's machine. For its answer, ask the user to run it."
        for program in sorted(programs & _MACHINE):
            yield f"`{program}` describes the sandbox, not the user's machine."

    def _variables(self, script: shell.Script, text: str, complaints: str, access: Access) -> Iterator[str]:
        asked = []
        lists = False
        for command in script.commands:
            words = [word.text for word in command.words[1:] if not word.text.startswith("-")]
            asked += [name for word in command.words if not word.known for name in _VARIABLE.findall(word.text)]
            asked += words if command.program == "printenv" else []
            lists |= command.program in ("env", "printenv", "export") and not words
        unknown = script.effect is Effect.UNKNOWN
        if unknown and _READS_ENVIRONMENT.search(text):
            named = re.findall(r"(?:environ(?:\.get)?|getenv|process\.env|ENV)[(\[.]\\?['\"]?([A-Z][A-Z\d_]*)", text)
            asked, lists = asked + named, lists or not named
        lacking = {name for name in asked if ("_" in name or name in os.environ) and not _SHELLS_OWN.fullmatch(name)}
        lacking -= {*self._env, *access.env}
        if lists or (lacking and lacking - _assigned(text)) or (unknown and _says_unset(complaints)):
            yield _CLEAN_ENVIRONMENT

    def _named(self, paths: Iterable[str]) -> str:
        """The subject of a sentence, with its verb."""
        inside = self._areas.workspace + "/"
        names = sorted(visible(path.removeprefix(inside), one_line=True) for path in paths)
        more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
        return ", ".join(names[:_MOST_NAMED]) + more + (" is" if len(names) == 1 else " are")


def shortfalls(asked: Access, outside: GuardedPaths) -> Iterator[str]:
    """Where a call gets less of the host than it was approved to read."""
    for path in asked.readable:
        name = visible(path, one_line=True)
        if path == "/" or covered(path, RESERVED):
            yield f"{name} is the sandbox's own here, not that of the user's machine."
        elif any(why == TOO_LARGE and within(hidden, path) for hidden, why in outside.hidden.items()):
            yield f"{name} is too large to search for hidden files, so its subfolders are closed. Name a narrower path."


def _is_sealed_off(text: str, script: shell.Script) -> bool:
    """Whether a script only prints its own words."""
    return (
        script.complete
        and "$" not in text
        and "~" not in text
        and all(c.program in ("echo", "printf", "true", "pwd", "sleep") and not c.redirects for c in script.commands)
    )


def _own_complaints(script: shell.Script, output: str) -> str:
    programs = tuple(sorted({command.program for command in script.commands}))
    return "\n".join(_complaint(programs).findall(output))


@lru_cache(64)
def _complaint(programs: tuple[str, ...]) -> re.Pattern[str]:
    names = "|".join(map(re.escape, ("bash", "/bin/bash", "sh", "fatal", "error", "warning", *filter(None, programs))))
    return re.compile(rf"^(?:{names}): .*", re.MULTILINE)


def _assigned(text: str) -> set[str]:
    """The words that may be the names of variables which the script sets itself."""
    return set(re.findall(r"\w+", " ".join(_ASSIGNS.findall(text))))


def _says_unset(complaints: str) -> bool:
    clues = ("KeyError", "not set", "issing", "required", "not defined", "undefined", "unset", "not found")
    end = complaints[-4000:]  # a program stops when it finds that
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
