"""Says where the sandbox may have shaped a result, and how to ask for more.

The command's text counts as much as its output, since agents throw errors away. A result that the sandbox cannot have
shaped gets no note. The way to ask for more is given only for what the command was after, not for what it passed by.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from sandbox import shell
from sandbox.fs.paths import beneath, covered, outermost, parents, route, status, within
from sandbox.lanes.plan import Plan
from sandbox.model import Access, Action, Effect, Lane, Note, Remedy
from sandbox.policy import Policy
from sandbox.policy.judge_paths import read_part
from sandbox.text import first_few, visible
from sandbox.workspace.git import checkout_around
from sandbox.workspace.mounts.areas import RESERVED, Areas
from sandbox.workspace.mounts.git_hints import git_notes
from sandbox.workspace.mounts.guarded_paths import GuardedPaths
from sandbox.workspace.mounts.named_paths import possibly_opened, walked_into
from sandbox.workspace.mounts.planner import MountPlanner
from sandbox.workspace.mounts.rootfs import HOME
from sandbox.workspace.outside_dependencies import outside_dependencies
from sandbox.workspace.policy_context import policy_context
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
    }
)
_CLIENTS = frozenset({"psql", "pg_isready", "mysql", "mariadb", "redis-cli", "mongosh"})
_FETCHERS = frozenset({"curl", "wget", "http", "xh", "nc", "telnet", "grpcurl"})
_MACHINE = frozenset({"ip", "ifconfig", "hostname", "mount", "findmnt", "lsblk", "who", "w", "getent"})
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
_NOT_FOUND = re.compile(
    r"(?i)no such file|ENOENT|no module named|(?:can|could)(?: ?not|n?'t) (?:find|load|locate|resolve|open|read)"
    r"|not found|does not exist|failed to (?:load|read|resolve)|not a valid editable|non-resolvable"
)
"""How programs say that a dependency is missing."""
_PORT = re.compile(r"(?:localhost|127\.[\d.]+|::1\]?)(?::| port |', |\", )(\d{2,5})\b")
_PATH = re.compile(r"(?<![\w./])/[\w.@+-]+(?:/[\w.@+-]+)+")
_VARIABLE = re.compile(r"\$\{?([A-Z][A-Z\d_]*)")
_ASSIGNS = re.compile(r"\b\w+\+?=|\b(?:for|read|select)\b[^;\n|$]*")
_READS_ENVIRONMENT = re.compile(r"os\.environ|getenv|process\.env|ENV\[")
_SHELLS_OWN = re.compile(r"BASH\w*|EPOCH\w+|(OLD)?PWD|SHLVL|_")
_SPECIAL = "it is a socket or a FIFO"
_NO_NETWORK = Note("The network was off for this command. To ask for it,", Remedy.NETWORK)
_OWN_PROCESSES = Note("The sandbox has its own processes and ports, not the user's.")
_JOBS_ELSEWHERE = Note(
    "Background jobs run in the write lane, whose processes are not seen here. To see them,", Remedy.DIRECT
)
_READ_LANE = Note("This command ran with the workspace read-only. To ask to write,", Remedy.DIRECT)
_GIVE_VARIABLE = "The user can add one under `env` in the policy, or with a rule's `with: {env: [...]}`."
_WITHOUT_DOTENV = Note("If the project runs without that file, `export PYTHON_DOTENV_DISABLED=1` (python-dotenv 1.2+).")


@dataclass(frozen=True, slots=True)
class RanCommand:
    """A command that has just ended."""

    text: str
    cwd: str
    output: str
    environ: Mapping[str, str]
    """The user's variables, which the command would have had outside."""
    prelude: str = ""
    """Bash text that sets the variables of earlier calls."""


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
        policy: Policy,
        look_for_more: Callable[[Iterable[str]], bool],
    ) -> None:
        """`look_for_more` is `WorkspaceWatcher.look_for_more`, for what a command lacked and may have unasked."""
        self._lane, self._plan, self._guarded, self._areas = lane, plan, guarded, areas
        self._planner, self._repository, self._look_for_more = planner, repository, look_for_more
        self._book, self._context = policy.book, policy_context(repository)
        self._home, self._resolve = self._context.home, self._context.resolve
        self._mounts = {mount.target: mount for mount in plan.mounts}
        self._env = dict(plan.env)
        self._masked = dict(guarded.hidden)
        if lane is not Lane.WRITE:
            self._masked |= dict.fromkeys(guarded.special, _SPECIAL)

    def explain(self, ran: RanCommand, access: Access, jobs: bool) -> tuple[Note, ...]:
        alias = self._repository.alias
        text, cwd, output = ran.text, ran.cwd, alias.text_on_host(ran.output)
        script = shell.analyse(text, cwd, self._home, self._areas.workspace, alias=alias)
        if _only_prints(text, script):
            return ()
        # A reader's output is the content of files, and says nothing about what happened to the reader.
        errors = output if script.effect is not Effect.READ_ONLY else _error_lines(script, output)
        notes = (
            *self._hidden(script, text, cwd, output, errors, access),
            *self._unmounted(script, text, errors),
            *git_notes(script, output, access, self._repository, self._is_lacking),
            *self._read_only(errors, access),
            *self._interrupted(errors),
            *self._network(script, text, errors, access, jobs),
            *self._variables(script, ran, errors, access),
        )
        return tuple(dict.fromkeys(notes))

    def _hidden(
        self, script: shell.Script, text: str, cwd: str, output: str, errors: str, access: Access
    ) -> Iterator[Note]:
        """Masks that the command may have met, and hidden files that git left out."""
        masked = [path for path in self._masked if not covered(path, access.files)]
        if not masked:
            return
        passed = walked_into(script, masked, self._resolve, self._is_ignored)
        if any(command.program in ("ls", "find") for command in script.commands):
            passed.update(_mentioned(masked, output, ("---------",)))
        wanted = possibly_opened(script, text, cwd, masked, self._resolve)
        wanted.update(set(_mentioned(masked, errors, (*_DENIED, *_WRITE_REFUSED))) - passed)
        if script.effect is Effect.UNKNOWN and ("dotenv" in text or _says_unset(errors)):
            wanted.update(path for path in masked if ".env" in os.path.basename(path))
        wanted |= passed.intersection(self._guarded.hidden) - self._guarded.secret  # The name does not say why.
        for why, remedy in sorted({(self._masked[path], self._remedy(path)) for path in wanted}, key=str):
            paths = [path for path in wanted if (self._masked[path], self._remedy(path)) == (why, remedy)]
            way = {Remedy.DIRECT: " To use it,", Remedy.FILES: " To ask for it,", None: ""}[remedy]
            yield Note(f"{self._subject(paths)} hidden by the sandbox ({why}).{way}", remedy)
        if wanted and "/dotenv/main.py" in errors:
            yield _WITHOUT_DOTENV
        if passed - wanted:
            yield Note(f"{self._subject(passed - wanted)} hidden and unreadable.")
        unmet = [path for path in masked if path in self._guarded.hidden and path not in wanted | passed]
        if skipped := {path for command in script.commands for path in self._left_out_by_git(command, unmet)}:
            yield Note(f"{self._subject(skipped)} hidden, so left out by git.")

    def _remedy(self, path: str) -> Remedy | None:
        """How to get a masked path. There is no asking for a folder, or for what the user has decided to deny."""
        if path not in self._guarded.hidden:
            return Remedy.DIRECT
        if path not in self._guarded.secret or path in self._guarded.ours or os.path.isdir(path):
            return None
        chosen = self._book.hiding_by_choice(path)
        return None if chosen and chosen.action is Action.DENY else Remedy.FILES

    def _left_out_by_git(self, command: shell.Command, hidden: list[str]) -> Iterator[str]:
        """The hidden files that this command would have listed or taken outside: the changed, and the untracked."""
        if command.program != "git" or not command.subcommand or command.subcommand >= len(command.words):
            return
        subcommand, *words = (word.text for word in command.words[command.subcommand :])
        untracked = subcommand in ("status", "add", "clean", "check-ignore") or (
            subcommand in ("stash", "ls-files")
            and any(re.fullmatch(r"-\w*[uao]\w*|--(inc|all|oth).*", w) for w in words)
        )
        if not untracked and subcommand not in ("diff", "commit", "grep", "stash", "ls-files"):
            return
        named = [name for name in command.names if subcommand == "add" and not re.search(r"[*?\[:]", name)]
        for path in hidden:
            if named and not any(within(path, name) or within(name, path) for name in named):
                continue
            if entries := self._guarded.indexed.get(path):
                now = ((status(entry.path), entry) for entry in entries)
                changed = any(not at or (at.st_size, int(at.st_mtime)) != (was.size, was.mtime) for at, was in now)
                if changed or subcommand == "grep" or (untracked and path in self._unignored):
                    yield path
            elif untracked and path in self._unignored:
                yield path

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
            found = (path for line in lines if "load public key" not in line for path in _PATH.findall(line))
            names += [self._home + path.removeprefix(HOME) if within(path, HOME) else path for path in found]
        names = [re.sub(r"/[^/]*[*?\[].*", "", name) or "/" for name in names[:MAX_CHECKED_NAMES]]
        missing = {path for path in map(self._resolve, names) if self._is_only_on_host(path)}
        needed = self._missing_dependencies(errors)
        missing = {path for path in missing if not covered(path, needed)} | needed
        linked = [name for name in names if self._has_lacking_link(name)] if _NOT_FOUND.search(errors) else []
        if (linked or (needed and self._may_read(needed))) and self._look_for_more(linked):
            yield Note("The sandbox lacked a link or a folder that this command uses, and has it now. Run it again.")
            missing = {path for path in missing if path not in needed or not self._may_read([path])}
        scratch = {path for path in missing - needed if within(path, "/tmp") and not within(path, self._home)}
        if any(path == "/tmp" or not self._planner.tmp.has(path) for path in scratch):
            yield Note("The sandbox has its own /tmp, without the user's files.")
        if outside := missing - scratch:
            said = f"{self._subject(outside)} outside the workspace, and not shown."
            can_ask = any(map(self._can_ask_for, outside))
            yield Note(f"{said} To ask for it,", Remedy.FILES) if can_ask else Note(said)
        if within(self._home, self._areas.workspace) and re.search(r"(^|[\s=])~|\$\{?HOME\b", text):
            yield Note(f"~ is the sandbox's own home folder here. Write the user's as {visible(self._home)}.")
        if self._areas.git_withheld and any(command.program == "git" for command in script.commands):
            yield Note(
                "The repository that this workspace belongs to lies outside it, and is not shown. "
                "The user can make its root the workspace, or add it under `mounts` in the policy."
            )
        if self._plan.image and "not found" in errors:
            yield Note(f"Commands run in the image {visible(self._plan.image)}, without the user's own programs.")

    def _missing_dependencies(self, errors: str) -> set[str]:
        """The project's dependencies in other folders that the lane lacks, and that an error message names."""
        said = [line for line in errors[-20_000:].splitlines() if _NOT_FOUND.search(line)]
        if not said:
            return set()
        # A build tool may name the path in one line, and give the cause in another.
        words, workspace = set(re.findall(r"[\w@+-]+(?:\.[\w-]+)*", "\n".join(said))), self._areas.workspace
        words |= {word.partition(".")[0] for word in words}
        projects = (workspace, *filter(os.path.isdir, self._areas.only_to_read))
        found = (dependency for project in projects for dependency in outside_dependencies(project, self._home))
        lacking = (dependency for dependency in found if self._is_only_on_host(dependency.path))
        return set(outermost(one.path for one in lacking if one.path in errors or not words.isdisjoint(one.names())))

    def _has_lacking_link(self, name: str) -> bool:
        """Whether a path leads to what the lane has, but through a link of the host's that it was not given."""
        links, end = route(name) if not self._context.in_scratch(name) else ([], name)
        known = {link for path in self._areas.spelled for link in route(path)[0]} if links else set()
        return any(link not in known and self._is_lacking(link) for link in links) and not self._is_lacking(end)

    def _may_read(self, paths: Iterable[str]) -> bool:
        return any(read_part(self._book, path, self._context).action is Action.ALLOW for path in paths)

    def _can_ask_for(self, path: str) -> bool:
        too_wide = within(self._areas.workspace, path) or within(self._home, path)
        return not too_wide and read_part(self._book, path, self._context).action is not Action.DENY

    def _is_lacking(self, path: str) -> bool:
        return covered(path, self._masked) or self._is_only_on_host(path)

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
        unwrapped = " ".join(errors.split())
        offline = any(phrase in unwrapped for phrase in _OFFLINE)
        if not access.network and (remote or offline):
            yield _NO_NETWORK
        elif offline:
            yield Note(
                "The network is reached only through the proxy in $HTTPS_PROXY, and this program may not use one."
            )
        looks = not programs.isdisjoint(_PROCESSES) or ("kill" in programs and "No such process" in errors)
        looks |= any(re.match(r"/proc/(net|\*|\[)", name) for command in commands for name in command.names)
        refused = any(phrase in errors for phrase in _REFUSED)
        if looks:
            yield _OWN_PROCESSES
        started = any(c.local and text[c.span[1] :].lstrip(" ")[:2] in ("& ", "&\n") for c in commands)
        # A line that starts its own server is refused only until that listens.
        if not access.ports and not started and (refused or (local and not jobs)):
            ports = sorted(set(_PORT.findall(f"{text}\n{errors[-4000:]}")))
            which = f"port {first_few(ports)}" if ports else "a port"
            yield Note(f"localhost is the sandbox's own. To ask for {which} of the user's machine,", Remedy.PORTS)
        if jobs and self._lane is not Lane.WRITE and looks:
            yield _JOBS_ELSEWHERE
        for program in sorted(programs & _SERVICES - ({"ssh-add"} if access.ssh_agent else set())):
            yield Note(
                f"`{program}` in the sandbox cannot see the user's machine. For its answer, ask the user to run it."
            )
        if "tmux" in programs and ("no server running" in errors or "error connecting" in errors):
            yield Note("tmux in the sandbox has only the sessions that were started there.")
        for program in sorted(programs & _MACHINE):
            yield Note(f"`{program}` describes the sandbox, not the user's machine.")

    def _variables(self, script: shell.Script, ran: RanCommand, errors: str, access: Access) -> Iterator[Note]:
        """Variables that the command wanted, and that the user has and the lane does not."""
        text, asked = ran.text, []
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
        if unknown and _says_unset(errors):
            asked += re.findall(r"\b[A-Z][A-Z\d_]{3,}\b", errors[-4000:])
        lacking = {name for name in asked if name in ran.environ and not _SHELLS_OWN.fullmatch(name)}
        if lacking and (lacking := lacking - {*self._env, *access.env} - _assigned(f"{ran.prelude}\n{text}")):
            yield Note(
                f"Commands get a clean environment, without the user's {first_few(sorted(lacking))}. {_GIVE_VARIABLE}"
            )
        elif lists:
            yield Note("Commands get a clean environment, without most of the user's variables.")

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
