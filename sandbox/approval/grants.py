"""Answers that last: proposing the rules that would spare a person the same question, and saving them.

A rule is proposed only if it is about as narrow as what was asked. Where any rule would allow much more, such as for
`rm x` or `python -c ...`, none is, and the person can say yes only once.
"""

from __future__ import annotations

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from sandbox import shell
from sandbox.approval.request import Grant, Request
from sandbox.fs.files import locked, write_atomically
from sandbox.model import Action, Change, ChangeKind, Effect, Lane
from sandbox.policy import Rule, dump_rules, escape_pattern, grants_file, read_rules
from sandbox.shell import Command, Word

_HEADER = "# Answers of `always`. `sandbox grants` lists and revokes them.\n"
MAX_GRANTS = 6
"""More rules than this would be saved unread."""
_HOST = re.compile(r"[A-Za-z0-9_]([A-Za-z0-9_.-]{0,252})")
_PLAIN_WORD = re.compile(r"[\w@%+=:,./^~\[\]-]{1,100}", re.ASCII)
_SUBCOMMAND_NAME = re.compile(r"[A-Za-z][\w:-]*", re.ASCII)
_DESTRUCTIVE = frozenset({"rm", "rmdir", "unlink", "shred", "truncate", "mv", "dd", "find", "clean"})
"""Programs and subcommands whose arguments say what is lost."""
_RUNNING = frozenset({"run", "exec", "x", "dlx", "eval", "shell", "run-script"})
"""Subcommands that are wrappers unless what they run is named too."""
_TARGETED = frozenset({"install", "i", "add", "get", "push", "publish", "api"})
"""Subcommands whose arguments say what is fetched, or where something is sent."""
_DRASTIC = frozenset({"rm", "rmi", "remove", "delete", "destroy", "drop", "prune", "uninstall"})
_LOSE_WORK = frozenset({"reset", "checkout", "restore", "switch", "stash", "branch", "tag", "update-ref", "reflog"})
"""git subcommands that one more word can make throw something away."""
_NEW_BRANCH = (("checkout", "-b"), ("switch", "-c"))
_FETCHERS = frozenset({"curl", "wget"})
_TASK_RUNNERS = frozenset({"make", "gmake", "just", "task", "rake", "rails", "gradle", "gradlew", "mvn", "mvnw", "sbt"})
_RUN_THE_PROJECT = frozenset({"cargo", "dotnet", "swift"})


class _TooBroad(Exception):
    """Any rule for this would allow much more than was asked."""


def propose(request: Request, home: str) -> tuple[Grant, ...]:
    """Rules that cover all that was asked, or none. There are none for what a deny rule or an ask rule decided."""
    verdict = request.verdict
    open_parts = [part for part in verdict.parts if part.action != Action.ALLOW]
    if verdict.action == Action.DENY or verdict.rule or any(part.rule for part in open_parts):
        return ()
    try:
        if request.host:
            grants = [_host_grant(request.host, request.port)]
        elif request.changes:
            allowed = {part.text for part in verdict.parts if part.action == Action.ALLOW}
            grants = list(_edit_grants([change for change in request.changes if change.path not in allowed]))
        elif request.command is not None:
            grants = [*_command_grants(request, request.command, home)]
            grants += [_host_grant(part.text, 0) for part in open_parts if part.text in verdict.hosts and not part.span]
        else:
            grants = [Grant("tool", request.tool)] if verdict.lane == Lane.HOST else []
        grants += [Grant("read", "/" + escape_pattern(path)) for path in _paths_outside(request, home)]
    except _TooBroad:
        return ()
    unique = tuple(dict.fromkeys(grants))
    return unique if len(unique) <= MAX_GRANTS and all(grant.pattern.isprintable() for grant in unique) else ()


def _host_grant(host: str, port: int) -> Grant:
    if not _HOST.fullmatch(host):
        raise _TooBroad
    return Grant("host", host if port in (0, 80, 443) else f"{host}:{port}")


def _paths_outside(request: Request, home: str) -> Iterator[str]:
    for path in request.verdict.access.readable:
        if os.path.commonpath([path, home]) == path or os.path.commonpath([path, request.workspace]) == path:
            raise _TooBroad
        yield path


def _edit_grants(changes: Sequence[Change]) -> Iterator[Grant]:
    """For each top folder: the one file that changed, or the deepest folder that holds all that did."""
    if any(change.protected or change.points_outside for change in changes):
        raise _TooBroad
    groups = defaultdict(list)
    for change in changes:
        groups[change.path.partition("/")[0]].append(change)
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
        pattern = escape_pattern(common)
        if common in paths:
            yield Grant("edit", pattern if "/" in common else f"/{pattern}")
        else:
            yield Grant("edit", f"{pattern}/**")


def _command_grants(request: Request, text: str, home: str) -> Iterator[Grant]:
    script = shell.analyse(text, request.start, home)
    if not script.complete:
        raise _TooBroad
    allowed = {(part.span, part.text) for part in request.verdict.parts if part.action == Action.ALLOW}
    for index, command in enumerate(script.commands):
        if not (command.effect == Effect.READ_ONLY or (command.span, command.text) in allowed):
            words, exact = _rule_words(script.commands, index)
            yield Grant("bash", shlex.join(word.text for word in words), exact)


def _rule_words(commands: Sequence[Command], index: int) -> tuple[Sequence[Word], bool]:
    """The words that say what a command does, without those that differ each time, and whether none may follow."""
    command = commands[index]
    words = command.words
    # A rule also covers further arguments, so one for `rm x` or `cp a b` would cover any file, with no undo.
    changes_files = command.writes and not (command.network or command.git_state)
    if not words or command.opaque or command.wrapper or changes_files or command.program in _DESTRUCTIVE:
        raise _TooBroad
    first = command.subcommand or 0
    if first < len(words) and command.git_state and words[first].text in _DESTRUCTIVE:
        raise _TooBroad
    plain = list(takewhile(lambda word: word.known and _PLAIN_WORD.fullmatch(word.text), words))
    inner = [number for number, other in enumerate(commands) if other.parent == index]
    exact = False
    if inner:  # Such as `uv run pytest`.
        tail = commands[inner[0]].words
        if len(inner) > 1 or not tail or words[-len(tail) :] != tail:
            raise _TooBroad
        start, exact = _rule_words(commands, inner[0])
        count = len(words) - len(tail) + len(start)
    elif command.git_state and tuple(word.text for word in words[first : first + 2]) in _NEW_BRANCH:
        count = first + 2
    elif shell.runs_anything(command.program) and not (first or command.local or command.network):
        count = _words_through_script(words)
    else:
        count = first + 1
        while count < min(len(words), first + 3) and _is_name(words[count], command):
            count += 1
        if exact := bool(command.escapes) or _rest_matters(command, count):
            count = len(words)
    if count > len(plain) or _stops_too_early(command.program, plain[:count]):
        raise _TooBroad
    return plain[:count], exact


def _rest_matters(command: Command, count: int) -> bool:
    """Whether the words after the first `count` say what is at stake, so that a rule must not leave them open."""
    words = [word.text for word in command.words]
    row = shell.find_row(command.program)
    if command.program in _FETCHERS:  # Host rules bound where these go.
        return False
    verbs = words[command.subcommand or 1 : count]
    if command.local or not _DRASTIC.isdisjoint(verbs) or (command.git_state and not _LOSE_WORK.isdisjoint(verbs[:1])):
        return True
    if command.network and (not command.subcommand or not _TARGETED.isdisjoint(verbs[:2])):
        return True
    names_more = any(map(_SUBCOMMAND_NAME.fullmatch, words[count:]))
    if count == 1:
        return command.program in _TASK_RUNNERS or (names_more if row is None else "write" in row.traits)
    return command.network and len(verbs) < 2 and names_more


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
    return [Rule.model_validate({g.kind: g.pattern} | ({"exact": True} if g.exact else {})) for g in grants]
