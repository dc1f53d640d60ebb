"""The notation of the rows that describe programs, the look-up of a row, and the synonyms of commands.

A row's key is the program and its subcommands, with `|` between other names: `"git diff|log"`. Its value is a list of
terms with blanks between them:

    net                   a trait of the program
    <text> <in>...        the roles of its operands, in order; `...` repeats one. The default is `<path>...`
    <text:git>            an operand that adds a trait by being there
    -v,--verbose          a flag and its other spellings
    -o,--output=out       a flag with a value, and the value's role
    -i,--in-place?text    a flag whose value is optional, and so has to be attached
    -d,--delete:git       a flag that adds traits, joined by `+`

A program is read-only unless a trait or an `out` path says otherwise. A flag needs a term only if it takes a value,
adds a trait, or could pass for the abbreviation of one that does.
"""

from __future__ import annotations

import functools
import itertools
import re
from typing import NamedTuple

from sandbox.shell.programs.development import DEVELOPMENT_ROWS, GIT_ROWS
from sandbox.shell.programs.utilities import FILE_ROWS, NETWORK_ROWS, SYSTEM_ROWS, TEXT_ROWS
from sandbox.shell.script import Command, Word

ROWS = [
    row
    for table in (FILE_ROWS, TEXT_ROWS, SYSTEM_ROWS, GIT_ROWS, NETWORK_ROWS, DEVELOPMENT_ROWS)
    for row in table.items()
]
DEVELOPMENT_PROGRAMS = frozenset(name for key in DEVELOPMENT_ROWS for name in key.split()[0].split("|"))

ROLES = {
    "text": "no path: a pattern, a number, a message",
    "path": "may be a path",
    "in": "a file whose content is read",
    "out": "a path that is written",
    "dir": "the directory to run in",
    "url": "an address, with or without a scheme",
    "source": "a file that is read, or an address with a scheme",
    "var": "the name of a variable that is set",
    "cmd": "this and the remaining words are a command",
    "sh": "a shell script",
    "sed": "a sed script",
    "awk": "an awk program",
}

TRAITS = {
    "read": "none; it lets a plain reader have a row",
    "write": "changes files that it does not name",
    "run": "runs code that the command does not show",
    "net": "uses the network",
    "git": "changes git's own state",
    "config": "writes .git/config",
    "hooks": "writes .git/hooks",
    "job": "starts or touches a job, a process or a local service",
    "client": "beside `job`: it only connects to a TCP port, which it can do in any lane",
    "peek": "lists jobs, processes or local services",
    "unsure": "read-only in ordinary use, but there may be ways to make it more",
    "configured": "obeys settings that it finds from its directory, and those can name programs",
    "strict": "every flag has a term, so an unlisted one may do anything",
    "go": "flags are whole words with one dash or two",
    "ordered": "its flags end at its first operand",
    "wrap": "does nothing but run its command",
    "project": "runs its command in the project's own environment",
    "interpreter": "allowing it by name allows everything",
    "escape": "an allow rule must spell this flag out, as it must one with `run`",
    "dry": "only shows what would happen",
    "wet": "cancels `dry`",
    "offline": "does without the network",
    "inplace": "its `in` operands are written",
    "into": "its `out` operand is given by this flag instead",
    "last": "the words after this flag are not the program's own",
    "given": "its first operand is given by this flag instead",
}

HARMFUL_TRAITS = frozenset({"write", "run", "net", "git", "config", "hooks", "job", "inplace", "into", "unsure"})
HARMFUL_ROLES = frozenset({"out", "var", "cmd", "sh", "sed", "awk", "dir"})

_TERM = re.compile(r"(-[^=?:]*)(?:([=?])([a-z]+))?(?::([a-z+]+))?|<([a-z]+)(?::([a-z+]+))?>(\.\.\.)?")
_VERSION = re.compile(r"-?[\d.]+$")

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
MAX_SYNONYM_WORDS = 3
"""The most words, from the subcommand on, that a synonym replaces."""


class Flag(NamedTuple):
    spellings: tuple[str, ...]
    role: str
    """The role of its value. Empty if it takes none."""
    optional: bool
    traits: frozenset[str]
    harmful: bool


class Operand(NamedTuple):
    role: str
    traits: frozenset[str]


class ProgramRow(NamedTuple):
    name: str
    traits: frozenset[str]
    flags: dict[str, Flag]
    operands: tuple[Operand, ...]
    repeated: int
    """The index of the operand that repeats. Operands after it are counted from the end."""
    has_subcommands: bool
    takes_command: bool
    has_harmful_flag: bool
    counts_operands: bool
    """Whether harm depends on an operand's position."""


_parsed_rows: dict[str, ProgramRow] = {}


def find_row(name: str) -> ProgramRow | None:
    """The row of a program, such as `git`, or of a subcommand, such as `git stash list`."""
    return _parsed_rows.get(name) or _look_up(name)


def _look_up(name: str) -> ProgramRow | None:
    terms, _ = _index()
    if name in terms:
        return _parsed_rows.setdefault(name, _row(name))
    if name[-1:].isdigit() and len(name) < 40 and " " not in name and (bare := _VERSION.sub("", name)) in terms:
        return find_row(bare)  # python3.12, gcc-13
    return None


def row_names() -> list[str]:
    return list(_index()[0])


def spell_out(key: str) -> list[str]:
    """The names that a key stands for: `git diff` and `git log` for `git diff|log`."""
    return [" ".join(words) for words in itertools.product(*(choices.split("|") for choices in key.split()))]


def flag_spellings(program: str, subcommands: str, flag: str) -> frozenset[str]:
    """The spellings of a flag, itself included: `-f` and `--force` for `git`, `worktree remove`, `-f`."""
    path = [program, *subcommands.split()]
    for row in (find_row(" ".join(path[:length])) for length in range(len(path), 0, -1)):
        if row and flag in row.flags:
            return frozenset(row.flags[flag].spellings)
    return frozenset({flag})


@functools.cache
def _index() -> tuple[dict[str, str], frozenset[str]]:
    terms = {name: value for key, value in ROWS for name in spell_out(key)}
    return terms, frozenset(name.rpartition(" ")[0] for name in terms)


def _row(name: str) -> ProgramRow:
    terms, parents = _index()
    traits: set[str] = set()
    flags: dict[str, Flag] = {}
    operands: list[Operand] = []
    repeated = -1
    for term in terms[name].split():
        match = _TERM.fullmatch(term)
        if not match:
            traits.add(term)
        elif match[1]:
            added, role = _traits(match[4]), match[3] or ""
            harmful = role in HARMFUL_ROLES or not added.isdisjoint(HARMFUL_TRAITS)
            flag = Flag(tuple(match[1].split(",")), role, match[2] == "?", added, harmful)
            flags.update(dict.fromkeys(flag.spellings, flag))
        else:
            repeated = len(operands) if match[7] else repeated
            operands.append(Operand(match[5], _traits(match[6])))
    if repeated < 0:
        repeated = len(operands)
        operands.append(Operand("path", frozenset()))
    return ProgramRow(
        name,
        frozenset(traits),
        flags,
        tuple(operands),
        repeated,
        name in parents,
        any(operand.role == "cmd" for operand in operands),
        "strict" in traits or any(flag.harmful for flag in flags.values()),
        any(operand.traits or operand.role in HARMFUL_ROLES for operand in operands),
    )


def _traits(text: str | None) -> frozenset[str]:
    return frozenset(text.split("+") if text else ())


# Synonyms: other ways to write a command, so that a rule for one spelling covers them all


def synonyms(command: Command) -> list[Command]:
    """The command in each of its other spellings: `npm run test` for `npm t`."""
    program, words, at = command.program, command.words, command.subcommand
    if others := PROGRAM_SYNONYMS.get(program):
        folder = words[0].text.removesuffix(program)
        return [command._replace(program=name, words=(Word(folder + name), *words[1:])) for name in others]
    if program not in _SUBCOMMANDS or at is None:
        return []
    start = tuple(word.text if word.known else "" for word in words[at : at + MAX_SYNONYM_WORDS])
    return [
        command._replace(words=(*words[:at], *map(Word, other), *words[at + length :]))
        for other, length in _respellings(program, start)
    ]


def _respellings(program: str, start: tuple[str, ...]) -> list[tuple[tuple[str, ...], int]]:
    """The other ways to write the first words of `start`, each with how many words it replaces."""
    found: list[tuple[tuple[str, ...], int]] = []
    if len(start) == MAX_SYNONYM_WORDS and start[0] == "run" and start[1] in _QUIET:
        found.append((("run",), 2))
        return found + [(other, length + 1) for other, length in _respellings(program, ("run", start[2]))]
    for length in range(1, min(len(start), 2) + 1):
        found += [(other, length) for other in _subcommand_synonyms(program).get(start[:length], ())]
    script = start[1:2] if start[:1] == ("run",) else start[:1]
    if script and script[0] not in _NOT_SCRIPTS.get(program, script) and _SCRIPT.fullmatch(script[0]):
        found.append((script, 2) if start[0] == "run" else (("run", *script), 1))
    return found


@functools.cache
def _subcommand_synonyms(program: str) -> dict[tuple[str, ...], list[tuple[str, ...]]]:
    groups = ([tuple(spelling.split()) for spelling in group.split("|")] for group in _SUBCOMMANDS[program])
    return {spelling: [other for other in group if other != spelling] for group in groups for spelling in group}
