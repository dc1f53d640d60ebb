"""Makes the final `Command` from a command's facts and the shell's state at that point.

Paths become absolute here, which shows whether a write lands in the workspace or only in the sandbox's own /tmp.
Redirects and exported variables can make the effect worse.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from sandbox.fs.alias import NO_ALIAS, Alias
from sandbox.fs.paths import within
from sandbox.model import Effect
from sandbox.shell.classify import is_loopback
from sandbox.shell.parse.expansion import PIPE_PREFIX
from sandbox.shell.programs.rows import DEVELOPMENT_PROGRAMS
from sandbox.shell.script import STREAMS, Command, CommandFacts, Redirect, Word
from sandbox.shell.state import (
    HARMLESS_VARIABLES,
    MAX_PATH,
    ShellState,
    absolute_path,
    climbs_back,
    is_steering_variable,
    is_toolchain_variable,
)

TOP_OF_REPOSITORY = "$(git rev-parse --show-toplevel)"
_REDIRECT = "a redirect"
_DESCRIPTOR = re.compile(r"\d+-?|-", re.ASCII)
_SOCKET = re.compile(r"/dev/(?:tcp|udp)/([^/]*)")


class Directories(NamedTuple):
    """The folders that matter to a whole script. `cwd` is where it starts."""

    cwd: str
    home: str
    workspace: str
    root: str | None = None
    """The top of the git work tree round `cwd`."""
    alias: Alias = NO_ALIAS

    def absolute(self, text: str, cwd: str | None) -> str | None:
        """`absolute_path`, with the workspace under one name however the script spells it."""
        path = absolute_path(text, cwd and self.alias.in_lane(cwd))
        return path and self.alias.on_host(path)

    def moved(self, state: ShellState, directory: Word) -> ShellState:
        state = state.moved(directory)
        return state._replace(cwd=self.alias.on_host(state.cwd)) if self.alias and state.cwd else state

    def known_expansions(self, state: ShellState) -> dict[str, str]:
        """The values of `$PWD`, `$(pwd)` and the like, if nothing in the state can have changed what they give."""
        if not state.cwd or state.other_cwds or state.functions or state.unclear_after:
            return {}
        if not HARMLESS_VARIABLES.issuperset(state.variables):
            return {}
        known_expansions = dict.fromkeys(("$PWD", "${PWD}", "$(pwd)", "`pwd`"), state.cwd)
        if self.root and state.cwd == self.cwd:
            known_expansions[TOP_OF_REPOSITORY] = self.root
        return known_expansions

    def is_scratch(self, path: str) -> bool:
        """Whether the path is in the sandbox's own /tmp. A workspace may be mounted below that."""
        if not within(path, "/tmp") or within(path, self.workspace):
            return False
        fixed = re.split(r"[*?\[]", path, maxsplit=1)[0]
        return not (self.workspace.startswith(fixed) if fixed != path else within(self.workspace, path))

    def directory(self, state: ShellState) -> str | None:
        """The state's directory, if a `cd` that failed could only have left the shell higher up in the workspace."""
        cwd = state.cwd
        for other in state.other_cwds:
            if cwd is None or other is None:
                return None
            if other != self.cwd and not (within(cwd, other) and within(other, self.workspace)):
                return None
        return cwd


def make_redirect(descriptor: str, operator: str, target: Word, facts: CommandFacts) -> Redirect:
    """Describe a redirect, and add what it does to the facts."""
    copies = operator in ("<&", ">&") and (operator == "<&" or target.text[:1].isdigit())
    if (operator == "<" and descriptor not in ("", "0")) or (copies and target.text not in ("1", "2", "-")):
        facts.doubt("a file that is open for reading can be opened again for writing, as /dev/stdout")
    if operator in ("<<", "<<<", "<&") or (operator == ">&" and target.known and _DESCRIPTOR.fullmatch(target.text)):
        return Redirect(operator, target)
    if socket := _SOCKET.match(target.likely):
        is_local = is_loopback(socket[1])
        facts.worsen(Effect.MUTATING, f"{target.text} is a network connection")
        facts.client |= is_local and not facts.local
        facts.local |= is_local
        facts.network |= not is_local
        if target.known and not is_local:
            facts.hosts.append(socket[1].lower())
        return Redirect(operator, target, True)
    if operator == ">&" and not target.known:
        facts.opaque = True  # bash expands such a word twice
    if operator == "<" and not target.known and "/dev/tcp/".startswith(target.prefix[:6]) and not _is_stream(target):
        facts.doubt(f"{target.text} is known only at run time, and could be a network connection")
    if operator == ">&" and re.search(r"[$`<>]", target.likely):
        facts.worsen(Effect.UNKNOWN, "bash expands the target of >& twice")
        facts.opaque = True
    facts.redirected.append(("in" if operator == "<" else "out", target))
    return Redirect(operator, target, operator != "<" and not _is_stream(target))


def _is_stream(word: Word) -> bool:
    return word.text in STREAMS if word.known else word.prefix == PIPE_PREFIX and word.text[0] in "<>"


class _CommandPaths:
    """Collects the absolute paths that one command names, reads and writes."""

    __slots__ = ("directories", "facts", "names", "reads", "unplaced", "writes")

    def __init__(self, facts: CommandFacts, directories: Directories) -> None:
        self.facts = facts
        self.directories = directories
        self.names: list[str] = []
        self.reads: list[str] = []
        self.writes: list[str] = []
        self.unplaced = False

    def add(self, role: str, word: Word, state: ShellState, who: str) -> None:
        text = word.text
        if _is_stream(word):
            # `ln` replaces the link itself, and a program that opens its input first may find that behind it.
            if role == "out" and who not in (_REDIRECT, "tee"):
                self.facts.doubt(f"{who} writes only to {text}")
            return
        if (text == "-" and role != "out") or not text:
            return
        if role == "path" and (len(text) > MAX_PATH or "\n" in text):
            return
        path = self.directories.absolute(text, state.cwd) if word.known or word.glob else None
        if path is None or climbs_back(text) or (state.other_cwds and self._may_stray(text, state)):
            self.unplaced = True
        if role == "need":
            self.facts.needs += [path] if path else []
            return
        if path is not None:
            self.names.append(path)
            if role != "path":
                (self.reads if role == "in" else self.writes).append(path)
        if role == "out":
            likely = path or self.directories.absolute(word.guess, state.cwd)
            if likely and self.directories.is_scratch(likely):
                self.facts.doubt(f"{who} writes only in /tmp")
            else:
                self.facts.worsen(Effect.MUTATING, f"{who} writes {text}")

    def _may_stray(self, text: str, state: ShellState) -> bool:
        return not text.startswith("/") and (text.startswith("..") or self.directories.directory(state) is None)


def make_command(
    words: tuple[Word, ...],
    text: str,
    span: tuple[int, int],
    program: str,
    facts: CommandFacts,
    redirects: tuple[Redirect, ...],
    state: ShellState,
    parent: int | None,
    directories: Directories,
) -> Command:
    paths = _CommandPaths(facts, directories)
    for role, word in facts.redirected:
        paths.add(role, word, state, _REDIRECT)
    for directory in facts.directories:
        paths.add("path", directory, state, program)
        state = directories.moved(state, directory)
    for role, word in facts.paths:
        paths.add(role, word, state, program)
    cwd = directories.directory(state) if state.other_cwds else state.cwd
    if facts.configured and (cwd is None or not within(cwd, directories.workspace)):
        facts.doubt(f"{program} obeys settings in a directory that may be outside the workspace")
    if facts.git_state and state.cwd:
        # A throwaway repository is no part of the workspace, so a preview can run the command.
        makes_one = facts.subcommand and words[facts.subcommand].text in ("init", "clone")
        repository = next((path for path in facts.needs if makes_one and path.startswith("/")), state.cwd)
        facts.git_state = facts.network or not directories.is_scratch(repository)
    if words and (state.variables or state.unclear_after):
        _weigh_environment(program, state, facts)
    return Command(
        words=words,
        text=text,
        span=span,
        effect=facts.effect,
        reason=facts.reason or ("runs the command after it" if facts.wrapper else "only reads"),
        program=program,
        certain=facts.certain and not facts.opaque,
        opaque=facts.opaque,
        wrapper=facts.wrapper,
        parent=parent,
        subcommand=facts.subcommand,
        cwd=cwd,
        variables=state.variables,
        redirects=redirects,
        names=tuple(paths.names),
        reads=tuple(paths.reads),
        writes=tuple(paths.writes),
        unplaced=paths.unplaced,
        network=facts.network,
        hosts=tuple(dict.fromkeys(facts.hosts)),
        connects=facts.connects,
        client=facts.client,
        writes_unnamed=facts.writes_unnamed,
        git_state=facts.git_state,
        local=facts.local,
        needs=tuple(facts.needs),
        escapes=tuple(facts.escapes),
    )


def _weigh_environment(program: str, state: ShellState, facts: CommandFacts) -> None:
    """Make the effect unknown if a variable or an earlier command can change what the program does."""
    if state.unclear_after:
        facts.worsen(Effect.UNKNOWN, f"after {state.unclear_after}, words may not mean what they seem to")
        facts.opaque = True
        return
    if program in ("export", "unset"):  # bash does these itself, so a variable can always be put right again
        return
    is_plain_tool = facts.certain and program not in DEVELOPMENT_PROGRAMS
    for name in state.variables:
        if name in HARMLESS_VARIABLES:
            continue
        if is_steering_variable(name) and name != "IFS" and not (is_plain_tool and is_toolchain_variable(name)):
            facts.worsen(Effect.UNKNOWN, f"{name} can change what runs")
        facts.doubt(f"{name} is set, and is not known to be harmless")
