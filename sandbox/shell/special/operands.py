"""Programs whose operands are a language of their own."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from sandbox.model import Effect
from sandbox.shell import rows
from sandbox.shell.arguments import Arguments, rest
from sandbox.shell.expansion import PIPE_PREFIX
from sandbox.shell.finding import Finding
from sandbox.shell.script import Word
from sandbox.shell.variables import is_steering_variable

_SQL_QUERY = re.compile(
    r"\s*+(?:(?:select|explain|with\b(?!.*\b(?:insert|update|delete|replace)\b))\b"
    r"(?!.*(?:writefile|edit|load_extension)\W*\().*"
    r"|pragma\s+(?:table|index|foreign_key)_\w*(?:info|list)\b[^=]*|\.(?:tables|schema|indexes|dump|headers|mode)\b[^\n]*|)",
    re.IGNORECASE | re.DOTALL,
)
_SHELL_SYNTAX = re.compile(r"[$`;&|<>\n]")
_NPM_FLAG = re.compile(r"-+(?:config\.)?([a-z-]{3,})(=.*)?", re.DOTALL)
_REMOTE_FILE = re.compile(r"(\w+://)?(?:[^/@:]+@)?([\w.-]+)(?(1)[:/]|:)")


def test(words: Sequence[Word], finding: Finding) -> None:
    """`test -v 'a[$(x)]'` runs x."""
    for word, after in itertools.pairwise([*words[1:], Word("")]):
        if word.many or (word.could_be("-v") and (not after.known or "[" in after.text)):
            finding.doubt(f"{word.text} could make test evaluate a subscript")
            if word.known and after.known:
                finding.worsen(Effect.UNKNOWN, "test -v evaluates a subscript")
                finding.opaque = True


def printf(words: Sequence[Word], finding: Finding) -> None:
    for index, word in enumerate(words[1:], 1):
        if words[index - 1].text == "-v":
            finding.assigned.append(word)
        elif not word.known:
            if word.could_be_flag or index + 1 < len(words):  # the format `%n` sets a variable too
                finding.doubt(f"{word.text} is known only at run time, and could make printf set a variable")
            return
        elif word.text.startswith("-v") and word.text != "-v":
            finding.assigned.append(rest(word, 2))
        elif word.text not in ("-v", "--"):
            if re.search(r"%[^%a-zA-Z]*+[hlLjzt]*+n", word.text.replace("%%", "")):
                finding.assigned += words[index + 1 :]
            return


def dd(words: Sequence[Word], finding: Finding) -> None:
    for word in words[1:]:
        if word.likely.startswith(("if=", "of=")):
            finding.paths.append(("in" if word.likely[0] == "i" else "out", rest(word, 3)))
        if not word.known and "of=".startswith(word.prefix[:3]):
            finding.doubt(f"{word.text} is known only at run time, and could name a file to write")


def tar(arguments: Arguments, finding: Finding) -> None:
    archives = arguments.values("-f")
    directories, finding.directories = finding.directories, []
    writes = any(map(arguments.has, ("-c", "-r", "-u", "-A", "--delete")))
    finding.paths += [("out" if writes else "in", archive) for archive in archives if archive.text != "-"]
    if arguments.has("-x") and not arguments.has("-O"):
        finding.paths += [("out", directory) for directory in directories or [Word(".")]]
    else:
        finding.paths += [("path", directory) for directory in directories]
    if any(not archive.known or ":" in archive.text for archive in archives):
        finding.doubt("tar reaches an archive with a colon in its name through a remote shell")
    if any(archive.known and _REMOTE_FILE.match(archive.text) for archive in archives):
        finding.connect("tar")


def make(arguments: Arguments, finding: Finding) -> None:
    """`make CC=x` picks a program, and a recipe hands `make T='; x'` to the shell."""
    if any(
        word.likely == "-" or word.likely.startswith("/dev/") or word.prefix == PIPE_PREFIX
        for word in arguments.values("-f")
    ):
        finding.escape("make -f takes its recipes from the command line")
    for word in arguments.operands:
        name, equals, value = word.text.partition("=")
        if equals and (not name.isidentifier() or is_steering_variable(name) or _SHELL_SYNTAX.search(value)):
            finding.escape(f"make {name}= can name a program to run")


def date(arguments: Arguments, finding: Finding) -> None:
    if any(re.fullmatch(r"\d{8,12}(?:\.\d\d)?", word.text) for word in arguments.operands) and not arguments.has("-j"):
        finding.worsen(Effect.MUTATING, "date sets the clock")


def sysctl(arguments: Arguments, finding: Finding) -> None:
    if any("=" in word.text for word in arguments.operands):
        finding.worsen(Effect.MUTATING, "sysctl changes a setting")


def unzip(arguments: Arguments, finding: Finding) -> None:
    if not any("dry" in flag.traits for _, flag, _ in arguments.flags) and not arguments.has("-d"):
        finding.paths.append(("out", Word(".")))


def link(arguments: Arguments, finding: Finding) -> None:
    if len(arguments.operands) == 1 and not arguments.has("-t"):
        finding.paths.append(("out", Word(".")))


def mktemp(arguments: Arguments, finding: Finding) -> None:
    finding.doubt("mktemp writes in /tmp")
    if not any(map(arguments.has, ("-t", "-p", "--tmpdir"))):
        finding.paths += [("out", word) for word in arguments.operands]


def sqlite(arguments: Arguments, finding: Finding) -> None:
    statements = [part for word in arguments.operands[1:] for part in re.split(r";|\n(?=\.)", word.likely)]
    if not statements or not all(map(_SQL_QUERY.fullmatch, statements)):
        finding.worsen(Effect.UNKNOWN, "sqlite3 runs statements that may write")
    finding.doubt("sqlite3 only runs queries")


def remote_copy(arguments: Arguments, finding: Finding) -> None:
    for word in arguments.operands:
        if remote := _REMOTE_FILE.match(word.likely):
            finding.connect(arguments.row.name)
            if word.known:
                finding.hosts.append(remote[2].lower())


def respell_tar(words: Sequence[Word]) -> Sequence[Word]:
    """`tar czf a b` is `tar -c -z -f a b`."""
    if len(words) > 1 and words[1].known and words[1].text.isalpha():
        values = iter(words[2:])
        flags: list[Word] = []
        for letter in words[1].text:
            flags.append(Word("-" + letter))
            flags += itertools.islice(values, letter in "bCfFgHIKLNTVX")
        return [words[0], *flags, *values]
    return words


def respell_npm(words: Sequence[Word]) -> Sequence[Word]:
    """A long flag may have any number of dashes: `-script-shell`. pnpm also takes `--config.script-shell`."""
    row = rows.find("npm")
    spelled = list(words)
    for index, word in enumerate(words):
        flag = _NPM_FLAG.fullmatch(word.text) if word.known else None
        if row and flag and any(spelling.startswith("--" + flag[1]) for spelling in row.flags):
            spelled[index] = Word("--" + word.text[flag.start(1) :])
    return spelled


def respell_cargo(words: Sequence[Word]) -> Sequence[Word]:
    """In `cargo +nightly publish`, the toolchain is no subcommand."""
    if len(words) > 1 and words[1].known and words[1].text.startswith("+"):
        return [words[0], Word("--toolchain=" + words[1].text[1:]), *words[2:]]
    return words


def respell_jq(words: Sequence[Word]) -> Sequence[Word]:
    """Some flags take a name and a value. Drop the name."""
    pairs = ("--arg", "--argjson", "--slurpfile", "--rawfile")
    return [words[0], *(word for before, word in itertools.pairwise(words) if before.text not in pairs)]
