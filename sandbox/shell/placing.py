"""Turns a finding into a command: its paths are placed in a directory, and its redirects and variables are weighed."""

from __future__ import annotations

import re
from typing import NamedTuple

from sandbox.model import Effect
from sandbox.pathnames import within
from sandbox.shell import addresses
from sandbox.shell.expansion import PIPE_PREFIX
from sandbox.shell.finding import STREAMS, Finding
from sandbox.shell.programs import DEVELOPMENT_PROGRAMS
from sandbox.shell.script import Command, Redirect, Word
from sandbox.shell.state import LONGEST_PATH, State, climbs_back, place
from sandbox.shell.variables import HARMLESS_VARIABLES, is_steering_variable, is_toolchain_variable

TOP_OF_REPOSITORY = "$(git rev-parse --show-toplevel)"
_REDIRECT = "a redirect"
_DESCRIPTOR = re.compile(r"\d+-?|-", re.ASCII)
_SOCKET = re.compile(r"/dev/(?:tcp|udp)/([^/]*)")


class Surroundings(NamedTuple):
    cwd: str
    home: str
    workspace: str
    root: str | None = None
    """The top of the git work tree round `cwd`."""

    def places(self, state: State) -> dict[str, str]:
        """See `Expander.places`."""
        if not state.cwd or state.others or state.functions or state.confused:
            return {}
        if not HARMLESS_VARIABLES.issuperset(state.variables):
            return {}
        places = dict.fromkeys(("$PWD", "${PWD}", "$(pwd)", "`pwd`"), state.cwd)
        if self.root and state.cwd == self.cwd:
            places[TOP_OF_REPOSITORY] = self.root
        return places

    def is_scratch(self, path: str) -> bool:
        """Whether the path is in the sandbox's own /tmp. A workspace may be mounted below that."""
        if not within(path, "/tmp") or within(path, self.workspace):
            return False
        fixed = re.split(r"[*?\[]", path, maxsplit=1)[0]
        return not (self.workspace.startswith(fixed) if fixed != path else within(self.workspace, path))

    def directory(self, state: State) -> str | None:
        """The state's directory, if a `cd` that failed could only have left the shell higher up in the workspace."""
        cwd = state.cwd
        for other in state.others:
            if cwd is None or other is None:
                return None
            if other != self.cwd and not (within(cwd, other) and within(other, self.workspace)):
                return None
        return cwd


def redirect(descriptor: str, operator: str, target: Word, finding: Finding) -> Redirect:
    """Describe a redirect, and add what it does to the finding."""
    copies = operator in ("<&", ">&") and (operator == "<&" or target.text[:1].isdigit())
    if (operator == "<" and descriptor not in ("", "0")) or (copies and target.text not in ("1", "2", "-")):
        finding.doubt("a file that is open for reading can be opened again for writing, as /dev/stdout")
    if operator in ("<<", "<<<", "<&") or (operator == ">&" and target.known and _DESCRIPTOR.fullmatch(target.text)):
        return Redirect(operator, target)
    if socket := _SOCKET.match(target.likely):
        is_local = addresses.is_loopback(socket[1])
        finding.worsen(Effect.MUTATING, f"{target.text} is a network connection")
        finding.local |= is_local
        finding.network |= not is_local
        if target.known and not is_local:
            finding.hosts.append(socket[1].lower())
        return Redirect(operator, target, True)
    if operator == ">&" and not target.known:
        finding.opaque = True  # bash expands such a word twice
    if operator == "<" and not target.known and "/dev/tcp/".startswith(target.prefix[:6]) and not _is_stream(target):
        finding.doubt(f"{target.text} is known only at run time, and could be a network connection")
    if operator == ">&" and re.search(r"[$`<>]", target.likely):
        finding.worsen(Effect.UNKNOWN, "bash expands the target of >& twice")
        finding.opaque = True
    finding.redirected.append(("in" if operator == "<" else "out", target))
    return Redirect(operator, target, operator != "<" and not _is_stream(target))


def _is_stream(word: Word) -> bool:
    return word.text in STREAMS if word.known else word.prefix == PIPE_PREFIX and word.text[0] in "<>"


class Paths:
    """The paths of one command."""

    __slots__ = ("finding", "names", "reads", "surroundings", "unplaced", "writes")

    def __init__(self, finding: Finding, surroundings: Surroundings) -> None:
        self.finding = finding
        self.surroundings = surroundings
        self.names: list[str] = []
        self.reads: list[str] = []
        self.writes: list[str] = []
        self.unplaced = False

    def add(self, role: str, word: Word, state: State, who: str) -> None:
        text = word.text
        if _is_stream(word):
            # `ln` replaces the link itself, and a program that opens its input first may find that behind it.
            if role == "out" and who not in (_REDIRECT, "tee"):
                self.finding.doubt(f"{who} writes only to {text}")
            return
        if (text == "-" and role != "out") or not text:
            return
        if role == "path" and (len(text) > LONGEST_PATH or "\n" in text):
            return
        path = place(text, state.cwd) if word.known or word.glob else None
        if path is None or climbs_back(text) or (state.others and self._may_stray(text, state)):
            self.unplaced = True
        if role == "need":
            self.finding.needs += [path] if path else []
            return
        if path is not None:
            self.names.append(path)
            if role != "path":
                (self.reads if role == "in" else self.writes).append(path)
        if role == "out":
            likely = path or place(word.guess, state.cwd)
            if likely and self.surroundings.is_scratch(likely):
                self.finding.doubt(f"{who} writes only in /tmp")
            else:
                self.finding.worsen(Effect.MUTATING, f"{who} writes {text}")

    def _may_stray(self, text: str, state: State) -> bool:
        return not text.startswith("/") and (text.startswith("..") or self.surroundings.directory(state) is None)


def command(
    words: tuple[Word, ...],
    text: str,
    span: tuple[int, int],
    program: str,
    finding: Finding,
    redirects: tuple[Redirect, ...],
    state: State,
    parent: int | None,
    surroundings: Surroundings,
) -> Command:
    paths = Paths(finding, surroundings)
    for role, word in finding.redirected:
        paths.add(role, word, state, _REDIRECT)
    for directory in finding.directories:
        paths.add("path", directory, state, program)
        state = state.moved(directory)
    for role, word in finding.paths:
        paths.add(role, word, state, program)
    cwd = surroundings.directory(state) if state.others else state.cwd
    if finding.configured and (cwd is None or not within(cwd, surroundings.workspace)):
        finding.doubt(f"{program} obeys settings in a directory that may be outside the workspace")
    if finding.git_state and state.cwd:
        # A throwaway repository is no part of the workspace, so a preview can run the command.
        makes_one = finding.subcommand and words[finding.subcommand].text in ("init", "clone")
        repository = next((path for path in finding.needs if makes_one and path.startswith("/")), state.cwd)
        finding.git_state = finding.network or not surroundings.is_scratch(repository)
    if words and (state.variables or state.confused):
        _weigh_environment(program, state, finding)
    fields = (
        words,
        text,
        span,
        finding.effect,
        finding.reason or ("runs the command after it" if finding.wrapper else "only reads"),
        program,
        finding.certain and not finding.opaque,
        finding.opaque,
        finding.wrapper,
        parent,
        finding.subcommand,
        cwd,
        state.variables,
        redirects,
        tuple(paths.names),
        tuple(paths.reads),
        tuple(paths.writes),
        paths.unplaced,
        finding.network,
        tuple(dict.fromkeys(finding.hosts)) if finding.hosts else (),
        finding.git_state,
        finding.local,
        tuple(finding.needs),
        tuple(finding.escapes),
        (),
    )
    return Command._make(fields)


def _weigh_environment(program: str, state: State, finding: Finding) -> None:
    if state.confused:
        finding.worsen(Effect.UNKNOWN, f"after {state.confused}, words may not mean what they seem to")
        finding.opaque = True
        return
    is_plain_tool = finding.certain and program not in DEVELOPMENT_PROGRAMS
    for name in state.variables:
        if name in HARMLESS_VARIABLES:
            continue
        if is_steering_variable(name) and name != "IFS" and not (is_plain_tool and is_toolchain_variable(name)):
            finding.worsen(Effect.UNKNOWN, f"{name} can change what runs")
        finding.doubt(f"{name} is set, and is not known to be harmless")
