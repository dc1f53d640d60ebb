"""Answers that last: proposing the rules that would spare a person the same question, and saving them.

A rule grants what was asked about and no more. One for a command lists what that needed, such as the network, and holds
its exact words if it may write. Where any rule would allow much more, as for `python -c ...`, or the command discards
work, none is proposed, and the person can say yes only once.
"""

from __future__ import annotations

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from sandbox import shell
from sandbox.approval.request import Choice, Grant, Request
from sandbox.fs.files import locked, write_atomically
from sandbox.lanes.network.addresses import AddressScope, Target, scope_of
from sandbox.model import Access, Action, Change, ChangeKind, Effect, Lane, Role
from sandbox.policy import Policy, Rule, dump_rules, escape_pattern, grants_file, read_directive, read_rules
from sandbox.policy.asked_access import FILES, PORTS
from sandbox.policy.command_rules import cannot_use_extras
from sandbox.policy.git_parts import SIGNS
from sandbox.policy.judge_bash import needs_of
from sandbox.shell import Command, Word

_HEADER = "# Answers of `always`. `sandbox grants` lists and revokes them.\n"
MAX_GRANTS = 6
"""More rules than this would be saved unread."""
_HOST = re.compile(r"[A-Za-z0-9_]([A-Za-z0-9_.-]{0,252})|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*")
_PLAIN_WORD = re.compile(r"[\w@%+=:,./^~\[\]-]{1,100}", re.ASCII)
_SUBCOMMAND_NAME = re.compile(r"[A-Za-z][\w:-]*", re.ASCII)
_DESTRUCTIVE = frozenset({"rm", "rmdir", "unlink", "shred", "truncate", "mv", "dd", "find"})
"""Programs whose arguments say what is lost."""
_RUNNING = frozenset({"run", "exec", "x", "dlx", "eval", "shell", "run-script"})
"""Subcommands that are wrappers unless what they run is named too."""
_TARGETED = frozenset({"install", "i", "add", "get", "push", "publish", "api"})
"""Subcommands whose arguments say what is fetched, or where something is sent."""
_DRASTIC = frozenset({"rm", "rmi", "remove", "delete", "destroy", "drop", "prune", "uninstall"})
_LOSE_WORK = re.compile("reset|checkout|restore|switch|stash|branch|tag|update-ref|reflog|clean|rebase|gc")
"""git subcommands that can throw something away."""
_OVERWRITES_A_REMOTE = re.compile(r"--(force|delete|mirror|prune)|-[a-z]*[fd]|[+:]")
_NEW_BRANCH = (("checkout", "-b"), ("switch", "-c"))
_KEEP_THE_FILES = (("add",), ("commit",))
"""git subcommands that leave the work tree as it is, whatever words follow."""
_NAME_A_COMMIT: dict[tuple[str, ...], tuple[str, ...]] = {("branch",): ("-d", "-f", "-m"), ("tag",): ("-d", "-f")}
"""git subcommands that add a name, each with the flags that make it remove or move one instead."""
_BUILT = frozenset({".o", ".obj", ".lo", ".d", ".a", ".so", ".gcno", ".gcda", ".class", ".pyc", ".beam", ".hi"})
"""The endings of what compilers write beside the sources, and nobody writes by hand."""
_FETCHERS = frozenset({"curl", "wget"})
_RUN_THE_PROJECT = frozenset({"cargo", "dotnet", "swift"})


class _TooBroad(Exception):
    """Any rule for this would allow much more than was asked."""


def propose(request: Request, home: str) -> tuple[Grant, ...]:
    """Rules that cover all that was asked, or none. There are none for what a deny rule or an ask rule decided."""
    verdict = request.verdict
    open_parts = [part for part in verdict.parts if part.action != Action.ALLOW]
    if verdict.action == Action.DENY or verdict.rule or any(part.rule for part in open_parts):
        return ()
    if any(change.discards for change in request.changes):
        return ()
    try:
        if request.host:
            grants = [host_grant(request.host, request.port)]
        elif request.changes:
            allowed = {part.text for part in verdict.parts if part.action == Action.ALLOW}
            grants = list(_edit_grants([change for change in request.changes if change.path not in allowed]))
            grants += _git_grants(request, request.command, home) if request.command is not None else ()
        elif request.command is not None and _needs_only_folders(request):
            grants = []
        elif request.command is not None:
            grants = [*_command_grants(request, request.command, home)]
            grants += [host_grant(part.text, 0) for part in open_parts if part.text in verdict.hosts and not part.span]
        else:
            grants = [Grant("tool", request.tool)] if verdict.lane == Lane.HOST or request.tool == "job_input" else []
        grants += [Grant("read", "/" + escape_pattern(path)) for path in _paths_outside(request, home)]
    except _TooBroad:
        return ()
    unique = tuple(dict.fromkeys(map(_without_amending, grants)))
    return unique if len(unique) <= MAX_GRANTS and all(grant.pattern.isprintable() for grant in unique) else ()


def _needs_only_folders(request: Request) -> bool:
    """Whether a command would get its preview, or simply run, once every lane had the folders that it asks for."""
    access, directive = request.verdict.access, read_directive(request.command or "")
    forced = directive.direct or request.args.get("direct") or request.args.get("background")
    only = access == Access(readable=access.readable) and not forced
    return only and bool(access.readable) and all(map(os.path.isdir, access.readable))


def _without_amending(grant: Grant) -> Grant:
    amends = grant.kind == "bash" and not grant.exact and re.fullmatch("git( .*)? commit", grant.pattern)
    return replace(grant, spared=("git commit --amend",)) if amends else grant


def asked_by_name(request: Request) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The hidden files and the ports that a command asks for, and that no rule gives it."""
    parts = request.verdict.parts if request.command is not None and not request.changes else ()
    named = [part.text for part in parts if not part.span]  # A command can start with the same text, but has a span.
    files = tuple(text.removeprefix(FILES) for text in named if text.startswith(FILES))
    return files, tuple(int(text.removeprefix(PORTS)) for text in named if re.fullmatch(rf"{PORTS}\d+", text))


def closed_addresses(request: Request, policy: Policy) -> list[str]:
    """The hosts of a request that only a rule can open, because they are or lead to addresses that are not public."""
    closed = [request.host] if request.host and Choice.ONCE in request.futile else []
    for host in () if request.host else request.verdict.hosts:
        with suppress(ValueError):
            target = Target.parse(f"[{host}]" if ":" in host else host, 1)
            if target.address and scope_of(target.address) is not AddressScope.PUBLIC:
                closed.append(target.host)
    return [host for host in closed if not policy.names_address(host, request.port or None)]


def host_grant(host: str, port: int) -> Grant:
    if not _HOST.fullmatch(host):
        raise _TooBroad
    return Grant("host", host if port in (0, 80, 443) else str(Target(host, port)))


def _paths_outside(request: Request, home: str) -> Iterator[str]:
    for path in request.verdict.access.readable:
        if os.path.commonpath([path, home]) == path or os.path.commonpath([path, request.workspace]) == path:
            raise _TooBroad
        yield path


def _edit_grants(changes: Sequence[Change]) -> Iterator[Grant]:
    """A folder of build output or packages whole, and output among the sources by its kind of name.

    Then for each top folder: the one file that changed, or the deepest folder that holds all that did.
    """
    if any(change.protected or change.points_outside for change in changes):
        raise _TooBroad
    groups = defaultdict(list)
    replaced = {change.path for change in changes if change.kind != ChangeKind.CREATED or not change.folder}
    for change in changes:
        folder, suffix = os.path.dirname(change.path), os.path.splitext(change.path)[1]
        if change.role is Role.GIT:
            continue
        if change.role is Role.FILE:
            groups[change.path.partition("/")[0]].append(change)
        elif change.group:
            yield (
                Grant("edit", escape_pattern(change.group) + "/**")
                if change.group not in replaced
                else _one(change.group)
            )
        elif folder and suffix in _BUILT:
            yield Grant("edit", f"{escape_pattern(folder.partition('/')[0])}/**/*{suffix}")
        else:
            yield Grant("edit", f"/*{suffix}") if suffix in _BUILT else _one(change.path)
    for _, group in sorted(groups.items()):
        if all(change.folder and change.kind == ChangeKind.MODE for change in group):
            raise _TooBroad  # A rule for a folder covers all that it holds.
        parents = {os.path.dirname(change.path) for change in group}
        made = {change.path for change in group if change.folder and change.kind == ChangeKind.CREATED}
        # A folder that was only made to hold something needs no rule of its own.
        paths = [change.path for change in group if change.path not in made or change.path not in parents]
        common = os.path.commonpath(paths)
        if len(paths) == 1 and os.path.dirname(common) in made:
            common = os.path.dirname(common)
        yield _one(common) if common in paths else Grant("edit", f"{escape_pattern(common)}/**")


def _one(path: str) -> Grant:
    return Grant("edit", escape_pattern(path) if "/" in path else f"/{escape_pattern(path)}")


def _git_grants(request: Request, text: str, home: str) -> Iterator[Grant]:
    """For the git commands of a previewed line. They stay on their preview, so any that discards work still asks."""
    asked = {(part.span, part.text) for part in request.verdict.parts if part.action != Action.ALLOW}
    commands = shell.analyse(text, request.start, home).commands
    git = [command for command in commands if command.git_state and (command.span, command.text) in asked]
    changes_files = any(change.role is Role.FILE for change in request.changes)
    # Rules for the files that `git switch` happened to change would let anything else change them too.
    if git and changes_files and not all(_verbs(command) in _KEEP_THE_FILES for command in git):
        raise _TooBroad
    for command in git:
        verbs = _verbs(command)
        count = (command.subcommand or 0) + max(len(verbs), 1)
        if verbs in _NAME_A_COMMIT and not any(word.could_be_flag for word in command.words[count:]):
            spared = tuple(f"git {verbs[0]} {flag}" for flag in _NAME_A_COMMIT[verbs])
            yield Grant("bash", _spelled(command, count), only=("git",), spared=spared)
        else:
            exact = verbs not in _KEEP_THE_FILES and verbs not in _NEW_BRANCH
            yield Grant("bash", _spelled(command, len(command.words) if exact else count), exact, ("git",))


def _command_grants(request: Request, text: str, home: str) -> Iterator[Grant]:
    """For a line that gets no preview. Each rule lists what the line needs, and answers for no more."""
    script, directive = shell.analyse(text, request.start, home), read_directive(text)
    if not script.complete:
        raise _TooBroad
    needs = needs_of(
        script.commands,
        direct=bool(request.args.get("direct")) or directive.direct,
        network=request.verdict.access.network,
        background=bool(request.args.get("background")),
    )
    files, ports = asked_by_name(request)
    signing = any(part.text == SIGNS and not part.span for part in request.verdict.parts)
    allowed = {(part.span, part.text) for part in request.verdict.parts if part.action == Action.ALLOW}
    only = tuple(sorted(needs))
    for index, command in enumerate(script.commands):
        settled = command.effect == Effect.READ_ONLY or (command.span, command.text) in allowed
        signs = signing and command.effect != Effect.READ_ONLY and _verbs(command) != ("add",)
        if signs or ((files or ports) and not cannot_use_extras(command)):
            settled = False
        if not settled:
            count = _words_that_say_what_runs(script.commands, index)
            # Further words could make a command write elsewhere, unless the workspace is read-only to it.
            leaves_the_files = _verbs(command) in _KEEP_THE_FILES if "write" in needs else command.connects
            exact = not leaves_the_files or bool(files or command.escapes) or _rest_matters(command, count)
            # `python -m pip` may run a module of the project's instead, so its rule must name the whole command.
            outer = None if command.parent is None else script.commands[command.parent]
            if outer and outer.wrapper and not outer.certain:
                pattern, exact = _spelled(outer, len(outer.words)), True
            else:
                pattern = _spelled(command, len(command.words) if exact else count)
            yield Grant("bash", pattern, exact, only, files, ports, signing=signs)


def _spelled(command: Command, count: int) -> str:
    words = command.words[:count]
    if not all(word.known and _PLAIN_WORD.fullmatch(word.text) for word in words):
        raise _TooBroad
    return shlex.join(word.text for word in words)


def _verbs(command: Command) -> tuple[str, ...]:
    """git's subcommand, with the flag that makes it start a branch. Empty for other programs."""
    if command.program != "git" or command.subcommand is None:
        return ()
    words = tuple(word.text for word in command.words[command.subcommand :])
    return words[:2] if words[:2] in _NEW_BRANCH and len(words) == 3 else words[:1]


def _may_discard_work(command: Command) -> bool:
    """For a command that gets no preview, only its words can tell."""
    words, verbs = [word.text for word in command.words], _verbs(command)
    first = command.subcommand or 1
    if command.program in _DESTRUCTIVE or not _DRASTIC.isdisjoint(verbs or words[first : first + 2]):
        return True
    if verbs == ("push",):
        return any(map(_OVERWRITES_A_REMOTE.match, words[first:]))
    return bool(_LOSE_WORK.fullmatch(" ".join(verbs))) or (verbs == ("commit",) and "--amend" in words)


def _words_that_say_what_runs(commands: Sequence[Command], index: int) -> int:
    """How many of a command's words say what it does. Raises `_TooBroad` if no number does, or it may discard work."""
    command = commands[index]
    words = command.words
    changes_files = command.writes and not (command.network or command.git_state)
    if not words or command.opaque or command.wrapper or changes_files or _may_discard_work(command):
        raise _TooBroad
    first = command.subcommand or 0
    inner = [number for number, other in enumerate(commands) if other.parent == index]
    if inner:  # Such as `uv run pytest`.
        tail = commands[inner[0]].words
        if len(inner) > 1 or not tail or words[-len(tail) :] != tail:
            raise _TooBroad
        count = len(words) - len(tail) + _words_that_say_what_runs(commands, inner[0])
    elif verbs := _verbs(command):
        count = first + len(verbs)
    elif shell.runs_anything(command.program) and not (first or command.local or command.network):
        count = _words_through_script(words)
    else:
        count = first + 1
        while count < min(len(words), first + 3) and _is_name(words[count], command):
            count += 1
    if not command.network and _stops_too_early(command.program, words[:count]):
        raise _TooBroad
    return count


def _rest_matters(command: Command, count: int) -> bool:
    """Whether a client's words after the first `count` say what is sent or where, so that a rule must fix them."""
    if command.program in _FETCHERS or not command.connects:  # Host rules bound where the fetchers go.
        return False
    verbs = [word.text for word in command.words[command.subcommand or 1 : count]]
    if command.local or not command.subcommand or not _TARGETED.isdisjoint(verbs[:2]):
        return True
    return len(verbs) < 2 and any(_SUBCOMMAND_NAME.fullmatch(word.text) for word in command.words[count:])


def _stops_too_early(program: str, words: Sequence[Word]) -> bool:
    """Whether the words stop before saying what is run, as `git`, `python -m` and `npm exec` do."""
    row = shell.find_row(program)
    if not (shell.runs_anything(program) or (row and row.has_subcommands)):
        return False
    operands = [word.text for word in words[1:] if not word.text.startswith("-") and "=" not in word.text]
    return not operands or (operands[-1] in _RUNNING and len(operands) < 3 and program not in _RUN_THE_PROJECT)


def _words_through_script(words: Sequence[Word]) -> int:
    """How many words it takes to name the script or module that an interpreter runs, with the script's subcommands."""
    position = 2 if len(words) > 1 and words[1].text == "-m" else 1
    if position >= len(words) or words[position].text.startswith(("-", "/tmp/", "/dev/")):
        raise _TooBroad
    if words[position].text in _RUNNING:
        return position + _words_through_script(words[position:])
    names = takewhile(lambda word: _SUBCOMMAND_NAME.fullmatch(word.text), words[position + 1 : position + 3])
    return position + 1 + len(list(names))


def _is_name(word: Word, command: Command) -> bool:
    return word.known and bool(_SUBCOMMAND_NAME.fullmatch(word.text)) and word.text not in command.hosts


class Grants:
    """The rules saved by answers of `always`: one policy file for each workspace, kept outside it."""

    def __init__(self, workspace: str) -> None:
        self.file: Path = grants_file(workspace)

    def all(self) -> list[Rule]:
        return read_rules(self.file)

    def add(self, rules: Iterable[Rule]) -> None:
        self._rewrite(lambda saved: list(dict.fromkeys([*saved, *rules])))

    def revoke(self, rules: Iterable[Rule]) -> None:
        revoked = set(rules)
        self._rewrite(lambda saved: [rule for rule in saved if rule not in revoked])

    def _rewrite(self, change: Callable[[list[Rule]], list[Rule]]) -> None:
        with locked(self.file.parent):
            text = _HEADER + dump_rules(change(self.all()))
            write_atomically(self.file, text.encode(), durable=True)


def as_rules(grants: Iterable[Grant]) -> list[Rule]:
    rules = []
    for grant in grants:
        extras = {"files": grant.files, "ports": grant.ports, "signing": grant.signing}
        given = extras if any(extras.values()) else None
        limits = {"exact": grant.exact, "only": grant.only, "with": given, "except": grant.spared}
        rules.append(Rule.model_validate({grant.kind: grant.pattern, **limits}))
    return rules
