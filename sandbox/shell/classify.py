"""From a program's words to its effect."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from sandbox.model import Effect
from sandbox.shell import addresses, awk, rows, sed, special
from sandbox.shell.arguments import Arguments
from sandbox.shell.finding import Finding, Inner
from sandbox.shell.rows import Operand, Row
from sandbox.shell.script import Word
from sandbox.shell.special import git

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


def runs_anything(program: str) -> bool:
    """Whether the program is a shell, an interpreter or a wrapper, so that allowing it by name allows everything."""
    row = rows.find(program)
    if row is None:
        return False
    roles = {operand.role for operand in row.operands} | {flag.role for flag in row.flags.values()}
    return "interpreter" in row.traits or not roles.isdisjoint({"cmd", "sh", "sed", "awk"})


def classify(words: Sequence[Word]) -> tuple[str, Finding]:
    """The program's name, and what it does with these words."""
    finding = Finding()
    first = words[0]
    folder, slash, program = first.text.rpartition("/")
    if not first.known:
        finding.opaque = True
        finding.worsen(Effect.UNKNOWN, f"the program {first.text} is known only at run time")
        finding.paths += [("path", word) for word in words[1:]]
        return "", finding
    if slash and folder not in _SYSTEM_FOLDERS:
        finding.worsen(Effect.UNKNOWN, f"{first.text} is a program that we cannot see into")
        finding.paths.append(("path", first))
    row = rows.find(program)
    if words[-1].text in _HELP and _asks_for_help(words, row):
        finding.doubt(f"{program} should only describe itself")
        if row and row.has_subcommands and len(words) > 2:
            finding.subcommand = 1
    elif row is None:
        finding.worsen(Effect.UNKNOWN, f"{program} is a program that we cannot see into")
        _loose_paths(words[1:], finding)
    elif row.name in special.READERS:
        special.READERS[row.name](words, finding)
    else:
        respell = special.RESPELLERS.get(program)
        arguments = Arguments(row, respell(words) if respell else words, finding)
        _apply(arguments, finding)
        if refine := special.REFINERS.get(arguments.row.name):
            refine(arguments, finding)
        if program == "git" and arguments.flags:
            git.settings(arguments, finding)
    if slash:
        finding.wrapper &= folder in _SYSTEM_FOLDERS
        finding.assigned.clear()
    return program, finding


def _asks_for_help(words: Sequence[Word], row: Row | None) -> bool:
    if not 1 < len(words) < 5:
        return False
    path = [word.text for word in words[1:-1]]
    if words[-1].text == "-h":  # which means something else to many simpler programs
        return row is not None and row.has_subcommands and rows.find(" ".join([row.name, *path])) is not None
    if row and row.traits <= {"read"} and not (row.has_subcommands or row.counts_operands):
        return False  # its row says as much, and for certain
    if path and (words[-1].text != "--help" or not all(map(_SUBCOMMAND.fullmatch, path))):
        return False
    if row is None or not path or rows.find(" ".join([row.name, *path])):
        return True
    if row.takes_command or "interpreter" in row.traits:
        return False  # the flag may be meant for what it runs
    return "net" in row.traits or (len(path) == 1 and (row.has_subcommands or "run" in row.traits))


def _loose_paths(words: Sequence[Word], finding: Finding) -> None:
    """Note whatever could be a path among words whose meaning is not known."""
    for word in words:
        if not word.known or not word.text.startswith("-"):
            finding.paths.append(("path", word))
        if word.known and (match := re.match(r"-[\w-]*=|[\w.-]+=(?=[/.])|-[A-Za-z]+(?=/|\.\.)", word.text)):
            finding.paths.append(("path", Word(word.text[match.end() :])))


def _apply(arguments: Arguments, finding: Finding) -> None:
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
            finding.escapes.append(f"{given} {'names code to run' if 'run' in flag.traits else 'writes a file'}")
    for operand, word in _operands(arguments, flagged) if arguments.operands else ():
        values.append((operand.role, word))
        for trait in operand.traits:
            traits[trait] = f"{row.name} {word.text}"
    if flagged:
        traits = _with_flags(traits, flagged, finding)
    if arguments.rejected:
        finding.escape(f"{arguments.rejected} is a flag that we do not know")
        finding.opaque |= row.takes_command
    for text in arguments.unlisted:
        if "=" in text:
            _loose_paths([Word(text)], finding)
    if not _WEIGHTY.isdisjoint(traits):
        _apply_traits(traits, finding)
    if values or "net" in traits:
        _apply_values(values, traits.get("net"), finding)
    if arguments.command:
        finding.inner.append(Inner(arguments.command, in_project="project" in traits))
    if finding.inner:
        finding.wrapper = "wrap" in traits or "project" in traits


def _with_flags(traits: dict[str, str], flagged: dict[str, str], finding: Finding) -> dict[str, str]:
    if "dry" in flagged and "wet" not in flagged and not _CHANGES.isdisjoint(traits):
        traits = {trait: who for trait, who in traits.items() if trait not in _CHANGES}
        finding.doubt(f"{flagged['dry']} should change nothing")
    if "offline" in flagged:
        traits.pop("net", None)
    return traits | flagged


def _operands(arguments: Arguments, flagged: dict[str, str]) -> Iterable[tuple[Operand, Word]]:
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
        arguments.finding.doubt(f"{flagged['dry']} should change nothing")
        operands = [operand._replace(role="in") if operand.role == "out" else operand for operand in operands]
    return zip(operands, words, strict=False)


def _apply_traits(traits: dict[str, str], finding: Finding) -> None:
    for trait, (effect, phrase) in _EFFECTS.items():
        if trait in traits:
            finding.worsen(effect, f"{traits[trait]} {phrase}")
    if "unsure" in traits:
        finding.doubt(f"{traits['unsure']} only reads in ordinary use")
    finding.git_state = "git" in traits or "config" in traits or "hooks" in traits
    finding.local = "job" in traits or "peek" in traits
    finding.configured |= "configured" in traits
    if finding.git_state:
        finding.needs = [f".git/{name}" for name in ("config", "hooks") if name in traits]


def _apply_values(values: list[tuple[str, Word]], networker: str | None, finding: Finding) -> None:
    scripts: list[str] = []
    reached: list[str | None] = []
    for role, word in values:
        if role == "text":
            continue
        if role == "source":
            role, networker = (
                ("url", networker or word.text) if addresses.host(word.likely, bare=False) else ("in", networker)
            )
        if networker and role in ("url", "path"):
            likely = addresses.host(word.likely, bare=role == "url")
            if likely or role == "url":
                reached.append(likely)
                if (host := addresses.named_host(word, bare=role == "url")) and not addresses.is_loopback(host):
                    finding.hosts.append(host)
                continue
        if role in ("path", "in", "out"):
            finding.paths.append((role, word))
        elif role == "dir":
            finding.directories.append(word)
        elif role == "var":
            finding.assigned.append(word)
        elif role == "sh":
            finding.inner.append(Inner(word))
        elif role in ("sed", "awk"):
            scripts.append(word.likely)
            if not word.known:
                finding.doubt("the script is known only at run time")
            examine = sed.examine if role == "sed" else awk.examine
    if scripts:
        examine("\n".join(scripts), finding)
    if networker:
        loopback = [host is not None and addresses.is_loopback(host) for host in reached]
        finding.local |= any(loopback)
        finding.network = not (loopback and all(loopback))
        what = "uses the network" if finding.network else "talks to a local service"
        if finding.effect is Effect.MUTATING:
            finding.reason = f"{networker} {what}"
        finding.worsen(Effect.MUTATING, f"{networker} {what}")
