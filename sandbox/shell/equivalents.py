"""Other ways to write the same command, so that a rule for one speaks for all."""

from __future__ import annotations

import functools
import re

from sandbox.shell.script import Command, Word

_PAIRS = (("python", "python3"), ("pip", "pip3"), ("pytest", "py.test"))
PROGRAM_SYNONYMS: dict[str, tuple[str, ...]] = {name: (other,) for pair in _PAIRS for name, other in (pair, pair[::-1])}
PROGRAM_SYNONYMS |= {f"{pair[1]}.{minor}": pair for pair in _PAIRS[:2] for minor in range(8, 20)}
COMBINED_FLAGS = {("git", "branch"): {"-D": ("-d", "-f"), "-M": ("-m", "-f"), "-C": ("-c", "-f")}}
"""By program and subcommand, the flags that are short for several others."""
_SUBCOMMANDS = {
    "npm": (
        "run test|test|t|tst",
        "run start|start",
        "run|run-script",
        "install|i|add",
        "uninstall|un|remove|rm|r",
        "update|up|upgrade",
        "ci|clean-install",
        "exec|x",
        "publish|publis|publi|publ|pub|pu",
    ),
    "pnpm": ("run test|test|t", "run|run-script", "install|i", "remove|rm|uninstall|un", "update|up|upgrade"),
    "yarn": (),
    "bun": ("install|i", "add|a", "remove|rm"),
    "cargo": ("build|b", "check|c", "doc|d", "run|r", "test|t", "remove|rm"),
    "git": ("add|stage",),
}
_SCRIPT = re.compile(r"test|build|start|dev|lint|format|fmt|typecheck|type-check|[\w-]+:[\w:-]+")
"""Scripts that pnpm, yarn and bun run without `run`, since none of their own subcommands has the name."""
_NOT_SCRIPTS = {"pnpm": (), "yarn": (), "bun": ("test", "build")}
_QUIET = ("-s", "--silent")
_LONGEST = 3
"""The most words, from the subcommand on, that a synonym replaces."""


def synonyms(command: Command) -> list[Command]:
    """The command in each of its other spellings: `npm run test` for `npm t`."""
    program, words, at = command.program, command.words, command.subcommand
    if others := PROGRAM_SYNONYMS.get(program):
        folder = words[0].text.removesuffix(program)
        return [command._replace(program=name, words=(Word(folder + name), *words[1:])) for name in others]
    if program not in _SUBCOMMANDS or at is None:
        return []
    start = tuple(word.text if word.known else "" for word in words[at : at + _LONGEST])
    return [
        command._replace(words=(*words[:at], *map(Word, other), *words[at + length :]))
        for other, length in _respellings(program, start)
    ]


def _respellings(program: str, start: tuple[str, ...]) -> list[tuple[tuple[str, ...], int]]:
    """Each with how many words of `start` it replaces."""
    found: list[tuple[tuple[str, ...], int]] = []
    if len(start) == _LONGEST and start[0] == "run" and start[1] in _QUIET:
        found.append((("run",), 2))
        return found + [(other, length + 1) for other, length in _respellings(program, ("run", start[2]))]
    for length in range(1, min(len(start), 2) + 1):
        found += [(other, length) for other in _table(program).get(start[:length], ())]
    script = start[1:2] if start[:1] == ("run",) else start[:1]
    if script and script[0] not in _NOT_SCRIPTS.get(program, script) and _SCRIPT.fullmatch(script[0]):
        found.append((script, 2) if start[0] == "run" else (("run", *script), 1))
    return found


@functools.cache
def _table(program: str) -> dict[tuple[str, ...], list[tuple[str, ...]]]:
    groups = ([tuple(spelling.split()) for spelling in group.split("|")] for group in _SUBCOMMANDS[program])
    return {spelling: [other for other in group if other != spelling] for group in groups for spelling in group}
