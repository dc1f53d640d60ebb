"""The notation in which `programs/` describes a program, and the look-up of its rows.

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

from sandbox.shell.programs import ROWS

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


class Flag(NamedTuple):
    spellings: tuple[str, ...]
    role: str
    """Of its value. Empty if it takes none."""
    optional: bool
    traits: frozenset[str]
    harmful: bool


class Operand(NamedTuple):
    role: str
    traits: frozenset[str]


class Row(NamedTuple):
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


_found: dict[str, Row] = {}


def find(name: str) -> Row | None:
    """The row of a program, such as `git`, or of a subcommand, such as `git stash list`."""
    return _found.get(name) or _look_up(name)


def _look_up(name: str) -> Row | None:
    terms, _ = _index()
    if name in terms:
        return _found.setdefault(name, _row(name))
    if name[-1:].isdigit() and len(name) < 40 and " " not in name and (bare := _VERSION.sub("", name)) in terms:
        return find(bare)  # python3.12, gcc-13
    return None


def names() -> list[str]:
    return list(_index()[0])


def spell_out(key: str) -> list[str]:
    return [" ".join(words) for words in itertools.product(*(choices.split("|") for choices in key.split()))]


def flag_spellings(program: str, subcommands: str, flag: str) -> frozenset[str]:
    """The spellings of a flag, itself included: `-f` and `--force` for `git`, `worktree remove`, `-f`."""
    path = [program, *subcommands.split()]
    for row in (find(" ".join(path[:length])) for length in range(len(path), 0, -1)):
        if row and flag in row.flags:
            return frozenset(row.flags[flag].spellings)
    return frozenset({flag})


@functools.cache
def _index() -> tuple[dict[str, str], frozenset[str]]:
    terms = {name: value for key, value in ROWS for name in spell_out(key)}
    return terms, frozenset(name.rpartition(" ")[0] for name in terms)


def _row(name: str) -> Row:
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
    return Row(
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
