"""Finds the effect of one command from its words: read-only, mutating or unknown.

The program's row gives each flag and operand a role and traits. `classify` turns those into `CommandFacts`: the effect,
the paths and hosts that are named, and any command that this one runs. It knows nothing of the commands around it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from sandbox.model import Effect
from sandbox.shell.programs import special
from sandbox.shell.programs.arguments import ParsedArguments
from sandbox.shell.programs.rows import Operand, ProgramRow, find_row
from sandbox.shell.programs.sed_awk import examine_awk, examine_sed
from sandbox.shell.script import CommandFacts, InnerCommand, Word

_SYSTEM_FOLDERS = frozenset({"/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/local/bin"})
_HELP = frozenset({"--help", "--version", "-version", "-h"})
_SUBCOMMAND = re.compile(r"[a-z][a-z-]*")
_CHANGES = frozenset({"write", "run", "git", "config", "hooks", "job"})
_WEIGHTY = _CHANGES | {"unsure", "peek", "configured"}
_EFFECTS = {
    "run": (Effect.UNKNOWN, "runs code that the command does not show"),
    "git": (Effect.MUTATING, "changes git's state"),
    "config": (Effect.MUTATING, "changes git's configuration"),
    "hooks": (Effect.MUTATING, "installs git hooks"),
    "write": (Effect.MUTATING, "changes files"),
    "job": (Effect.MUTATING, "starts or touches a job or a local service"),
}

_HOST = r"(?:[^/@\s\\?#]*@)?(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9][\w.-]*)"
_URL = re.compile(rf"(?!(?:s3|gs|az|hf|docker):)(?:[a-z+]+:)?[A-Za-z][\w+.-]*://{_HOST}(?::\d*)?(?=[/?#]|$)", re.ASCII)
"""A bucket or an image is no host."""
_REMOTE_PATH = re.compile(r"[\w.-]+@([A-Za-z0-9][\w.-]*):", re.ASCII)
_BARE = re.compile(rf"{_HOST}(?::\d*)?(?=[/?#]|$)", re.ASCII)
_LOOPBACK = re.compile(r"(?:[\w.-]+\.)?localhost|127(?:\.\d+){3}|0\.0\.0\.0|::1?")


def runs_anything(program: str) -> bool:
    """Whether the program is a shell, an interpreter or a wrapper, so that allowing it by name allows everything."""
    row = find_row(program)
    if row is None:
        return False
    roles = {operand.role for operand in row.operands} | {flag.role for flag in row.flags.values()}
    return "interpreter" in row.traits or not roles.isdisjoint({"cmd", "sh", "sed", "awk"})


def classify(words: Sequence[Word]) -> tuple[str, CommandFacts]:
    """The program's name, and what it does with these words."""
    facts = CommandFacts()
    first = words[0]
    folder, slash, program = first.text.rpartition("/")
    if not first.known:
        facts.opaque = True
        facts.worsen(Effect.UNKNOWN, f"the program {first.text} is known only at run time")
        facts.paths += [("path", word) for word in words[1:]]
        return "", facts
    if slash and folder not in _SYSTEM_FOLDERS:
        facts.worsen(Effect.UNKNOWN, f"{first.text} is a program that we cannot see into")
        facts.paths.append(("path", first))
    row = find_row(program)
    if words[-1].text in _HELP and _asks_for_help(words, row):
        facts.doubt(f"{program} should only describe itself")
        if row and row.has_subcommands and len(words) > 2:
            facts.subcommand = 1
    elif row is None:
        facts.worsen(Effect.UNKNOWN, f"{program} is a program that we cannot see into")
        _loose_paths(words[1:], facts)
    elif row.name in special.READERS:
        special.READERS[row.name](words, facts)
    else:
        respell = special.RESPELLERS.get(program)
        arguments = ParsedArguments(row, respell(words) if respell else words, facts)
        _apply(arguments, facts)
        if refine := special.REFINERS.get(arguments.row.name):
            refine(arguments, facts)
        if program == "git" and arguments.flags:
            special.git_settings(arguments, facts)
    if slash:
        facts.wrapper &= folder in _SYSTEM_FOLDERS
        facts.assigned.clear()
    return program, facts


def _asks_for_help(words: Sequence[Word], row: ProgramRow | None) -> bool:
    """Whether a last word such as `--help` is meant for this program, and not for one that it runs."""
    if not 1 < len(words) < 5:
        return False
    path = [word.text for word in words[1:-1]]
    if words[-1].text == "-h":  # which means something else to many simpler programs
        return row is not None and row.has_subcommands and find_row(" ".join([row.name, *path])) is not None
    if row and row.traits <= {"read"} and not (row.has_subcommands or row.counts_operands):
        return False  # its row says as much, and for certain
    if path and (words[-1].text != "--help" or not all(map(_SUBCOMMAND.fullmatch, path))):
        return False
    if row is None or not path or find_row(" ".join([row.name, *path])):
        return True
    if row.takes_command or "interpreter" in row.traits:
        return False  # the flag may be meant for what it runs
    return "net" in row.traits or (len(path) == 1 and (row.has_subcommands or "run" in row.traits))


def _loose_paths(words: Sequence[Word], facts: CommandFacts) -> None:
    """Note whatever could be a path among words whose meaning is not known."""
    for word in words:
        if not word.known or not word.text.startswith("-"):
            facts.paths.append(("path", word))
        if word.known and (match := re.match(r"-[\w-]*=|[\w.-]+=(?=[/.])|-[A-Za-z]+(?=/|\.\.)", word.text)):
            facts.paths.append(("path", Word(word.text[match.end() :])))


def _apply(arguments: ParsedArguments, facts: CommandFacts) -> None:
    """Record what the traits and roles of the row, of the given flags and of the operands amount to."""
    row = arguments.row
    traits = dict.fromkeys(row.traits, row.name) if row.traits else {}  # each with who brought it
    flagged: dict[str, str] = {}
    values: list[tuple[str, Word]] = []
    for given, flag, value in arguments.flags:
        for trait in flag.traits:
            flagged[trait] = given
        if value is not None:
            values.append((flag.role, value))
        # A command or a script that is seen through is judged by itself.
        if "escape" in flag.traits or ("run" in flag.traits and flag.role != "sh" and not row.takes_command):
            facts.escapes.append(f"{given} {'names code to run' if 'run' in flag.traits else 'writes a file'}")
    for operand, word in _operands(arguments, flagged) if arguments.operands else ():
        values.append((operand.role, word))
        for trait in operand.traits:
            traits[trait] = f"{row.name} {word.text}"
    if flagged:
        traits = _with_flags(traits, flagged, facts)
    if arguments.rejected:
        facts.escape(f"{arguments.rejected} is a flag that we do not know")
        facts.opaque |= row.takes_command
    for text in arguments.unlisted:
        if "=" in text:
            _loose_paths([Word(text)], facts)
    if not _WEIGHTY.isdisjoint(traits):
        _apply_traits(traits, facts)
    if values or "net" in traits:
        _apply_values(values, traits.get("net"), facts)
    if arguments.command:
        facts.inner.append(InnerCommand(arguments.command, in_project="project" in traits))
    if facts.inner:
        facts.wrapper = "wrap" in traits or "project" in traits


def _with_flags(traits: dict[str, str], flagged: dict[str, str], facts: CommandFacts) -> dict[str, str]:
    """Add the traits of the flags, and remove those that a dry run or an offline flag cancels."""
    if "dry" in flagged and "wet" not in flagged and not _CHANGES.isdisjoint(traits):
        traits = {trait: who for trait, who in traits.items() if trait not in _CHANGES}
        facts.doubt(f"{flagged['dry']} should change nothing")
    if "offline" in flagged:
        traits.pop("net", None)
    return traits | flagged


def _operands(arguments: ParsedArguments, flagged: dict[str, str]) -> Iterable[tuple[Operand, Word]]:
    """Pair each operand with its term in the row. Flags such as `-e`, `-t` and `-i` change which term that is."""
    row, words = arguments.row, arguments.operands
    if not flagged and row.repeated == len(row.operands) - 1:
        return zip(row.operands + row.operands[-1:] * len(words), words, strict=False)
    head, repeated, tail = row.operands[: row.repeated], row.operands[row.repeated], row.operands[row.repeated + 1 :]
    if "given" in flagged:
        head = head[1:]
    if "into" in flagged or len(words) < len(head) + len(tail):
        tail = ()
    operands = [*head, *[repeated] * (len(words) - len(head) - len(tail)), *tail]
    if "inplace" in flagged:
        operands = [operand._replace(role="out") if operand.role == "in" else operand for operand in operands]
    elif "dry" in flagged and any(operand.role == "out" for operand in operands):
        arguments.facts.doubt(f"{flagged['dry']} should change nothing")
        operands = [operand._replace(role="in") if operand.role == "out" else operand for operand in operands]
    return zip(operands, words, strict=False)


def _apply_traits(traits: dict[str, str], facts: CommandFacts) -> None:
    for trait, (effect, phrase) in _EFFECTS.items():
        if trait in traits:
            facts.worsen(effect, f"{traits[trait]} {phrase}")
    if "unsure" in traits:
        facts.doubt(f"{traits['unsure']} only reads in ordinary use")
    facts.git_state = "git" in traits or "config" in traits or "hooks" in traits
    facts.writes_unnamed = "write" in traits
    facts.local = "job" in traits or "peek" in traits
    facts.client = "client" in traits
    facts.configured |= "configured" in traits
    if facts.git_state:
        facts.needs = [f".git/{name}" for name in ("config", "hooks") if name in traits]


def _apply_values(values: list[tuple[str, Word]], network_user: str | None, facts: CommandFacts) -> None:
    scripts: list[str] = []
    reached: list[str | None] = []
    for role, word in values:
        if role == "text":
            continue
        if role == "source":
            role, network_user = (
                ("url", network_user or word.text) if host_in(word.likely, bare=False) else ("in", network_user)
            )
        if network_user and role in ("url", "path"):
            likely = host_in(word.likely, bare=role == "url")
            if likely or role == "url":
                reached.append(likely)
                if (host := named_host(word, bare=role == "url")) and not is_loopback(host):
                    facts.hosts.append(host)
                continue
        if role in ("path", "in", "out"):
            facts.paths.append((role, word))
        elif role == "dir":
            facts.directories.append(word)
        elif role == "var":
            facts.assigned.append(word)
        elif role == "sh":
            facts.inner.append(InnerCommand(word))
        elif role in ("sed", "awk"):
            scripts.append(word.likely)
            if not word.known:
                facts.doubt("the script is known only at run time")
            examine = examine_sed if role == "sed" else examine_awk
    if scripts:
        examine("\n".join(scripts), facts)
    if network_user:
        loopback = [host is not None and is_loopback(host) for host in reached]
        facts.connects = True
        facts.client |= any(loopback) and not facts.local
        facts.local |= any(loopback)
        facts.network = not (loopback and all(loopback))
        what = "uses the network" if facts.network else "talks to a local service"
        if facts.effect is Effect.MUTATING:
            facts.reason = f"{network_user} {what}"
        facts.worsen(Effect.MUTATING, f"{network_user} {what}")


# Hosts


def host_in(text: str, *, bare: bool) -> str | None:
    """The host in a URL or in `user@host:path`. With `bare`, also in `host:port/path`."""
    match = _URL.match(text) or _REMOTE_PATH.match(text) or (_BARE.match(text) if bare and "://" not in text else None)
    return match[1].strip("[]").rstrip(".").lower() if match else None


def named_host(word: Word, *, bare: bool) -> str | None:
    """The host of a word, if nothing that is known only at run time can change it."""
    if word.known:
        return host_in(word.text, bare=bare)
    name = host_in(word.prefix, bare=bare)
    return name if name == host_in(word.prefix + "@elsewhere", bare=bare) else None


def is_loopback(name: str) -> bool:
    return _LOOPBACK.fullmatch(name) is not None
