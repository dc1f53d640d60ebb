"""Whether the pattern of one `bash` rule matches one simple command.

There are two ways to match, so that doubt always falls on the strict side. An allow rule uses `CommandPattern.leads`:
the command must start with exactly the rule's words. A deny or ask rule uses `CommandPattern.match`, which finds its
flags and operands in any order and any spelling, and answers "maybe" where a word is known only at run time.
"""

from __future__ import annotations

import os
import re
import shlex
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from sandbox import shell
from sandbox.policy.path_patterns import HOME, composed
from sandbox.shell import Command, Word

_PIECE = r"""'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)|(\*+)|([^\s'"\\*]+)"""
_PASTED = r"[\xad\u200b\u2060\ufeff]"
_TOKEN = re.compile(rf"{_PIECE}|(\s+)|(.)", re.DOTALL)
_BUNDLE = re.compile(r"-([A-Za-z0-9]+)")
_NO_BUNDLES = frozenset(
    {"find", "go", "java", "javac", "terraform", "tofu", "openssl", "ffmpeg", "gcc", "g++", "clang", "xcodebuild"}
)
"""Programs whose long options have one dash."""
_QUOTED = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.""")
_KEYWORDS = frozenset({"if", "then", "else", "elif", "fi", "for", "while", "until", "do", "done", "case", "esac", "!"})


class RuleWord(NamedTuple):
    """One word of a rule, in which `*` matches any text."""

    pieces: tuple[str, ...]
    """The literal text round each unquoted `*`."""

    @property
    def text(self) -> str:
        return "*".join(self.pieces)

    @property
    def literal(self) -> bool:
        return len(self.pieces) == 1

    def matches(self, text: str) -> bool:
        pieces = self.pieces
        if len(pieces) == 1:
            return text == pieces[0]
        position, end = len(pieces[0]), len(text) - len(pieces[-1])
        if position > end or not text.startswith(pieces[0]) or not text.endswith(pieces[-1]):
            return False
        for piece in pieces[1:-1]:
            position = text.find(piece, position, end)
            if position == -1:
                return False
            position += len(piece)
        return True


def split_rule(text: str) -> tuple[RuleWord, ...]:
    """Split at spaces, with the shell's quotes. A quoted or escaped `*` is the character itself."""
    words: list[RuleWord] = []
    pieces: list[str] = []
    for token in _TOKEN.finditer(text + " "):
        single, double, escaped, star, plain, space, stray = token.groups()
        if stray is not None:
            raise ValueError(f"a {stray} is not closed")
        if space is not None:
            if pieces:
                words.append(RuleWord(tuple(pieces)))
            pieces = []
            continue
        if plain and (found := re.search(_PASTED if pieces else f"^[–—−“‘„]|{_PASTED}", plain)):
            raise ValueError(f"{found[0]!a} looks pasted from a web page. Type a plain - or quote, or put it in quotes")
        pieces = pieces or [""]
        if star:
            pieces.append("")
        else:
            pieces[-1] += re.sub(r'\\(["\\$`])', r"\1", double) if double else single or escaped or plain or ""
    if pieces:
        raise ValueError("a backslash at the end escapes nothing")
    return tuple(words)


class Match(IntEnum):
    NO = 0
    MAYBE = 1
    """It depends on a word that is known only at run time, or on how the program reads a shortened flag."""
    YES = 2


class UnorderedArguments(NamedTuple):
    """A command's arguments, taken apart without regard to their order."""

    flags: frozenset[str]
    operands: tuple[tuple[str, ...], ...]
    """For each operand or flag value, the ways to spell it."""
    unknown: tuple[Word, ...]

    @classmethod
    def of(cls, command: Command) -> UnorderedArguments:
        flags: set[str] = set()
        operands: list[tuple[str, ...]] = []
        unknown = []
        options = True
        at = command.subcommand or 0
        subcommand = command.words[at].text if at < len(command.words) else ""
        pushes = (command.program, subcommand) == ("git", "push")
        for word in command.words[1:]:
            text = word.text
            if not word.known:
                unknown.append(word)
            if options and text == "--":
                options = command.program in _NO_BUNDLES
            elif options and text[:1] == "-" and text != "-":
                names, value = _take_apart(text, command.program)
                flags.update(names)
                if value:
                    operands.append((value,))
            else:
                operands.append(_spellings(word, command.cwd))
                if text[:1] == "+" and command.program == "git":
                    # A refspec that starts with + forces its update.
                    flags.add("--force")
                    operands[-1] += (text[1:],)
                if pushes:  # `HEAD:main` and `refs/heads/main` both name the branch `main`
                    operands[-1] += (text.lstrip("+").rpartition(":")[2].removeprefix("refs/heads/"),)
                if pushes and text.lstrip("+").startswith(":") and text.lstrip("+") != ":":
                    flags.add("--delete")
        combined = shell.COMBINED_FLAGS.get((command.program, subcommand), {})
        flags.update([part for flag in flags for part in combined.get(flag, ())])
        return cls(frozenset(flags), tuple(operands), tuple(unknown))


class CommandPattern:
    """The words of a rule, with `~` replaced by the home folder."""

    def __init__(self, text: str, home: str, exact: bool = False) -> None:
        self.exact = exact
        self.words = tuple(_at_home(word, home) for word in split_rule(composed(text)))
        self.every = self.words == (RuleWord(("", "")),)
        """Whether the rule is `*`, which matches every command."""

    def leads(self, command: Command) -> bool:
        """Whether the command starts with exactly these words."""
        if len(command.words) < len(self.words):
            return self.every
        if self.exact and len(command.words) > len(self.words):
            return False
        for pattern, word in zip(self.words, command.words, strict=False):
            if not pattern.matches(word.text) or not (word.known or word.glob or self.every):
                return False
        return True

    @cached_property
    def escapes(self) -> frozenset[str]:
        """The ways to run other code that the rule itself names. The `x` is a value for a last flag that needs one."""
        script = shell.analyse(shlex.join([*(word.text for word in self.words), "x"]), "/", "/")
        return frozenset(escape for command in script.commands for escape in command.escapes)

    @cached_property
    def program(self) -> RuleWord:
        """The first word without its folder: `./deploy.sh` is also `scripts/../deploy.sh`."""
        pieces = self.words[0].pieces
        last = max((index for index, piece in enumerate(pieces) if "/" in piece), default=0)
        return RuleWord((pieces[last].rpartition("/")[2], *pieces[last + 1 :]))

    @cached_property
    def subcommand(self) -> RuleWord | None:
        return self.words[1] if len(self.words) > 1 and not self.words[1].text.startswith("-") else None

    @cached_property
    def flags(self) -> tuple[RuleWord, ...]:
        return tuple(flag for flag, _ in self._arguments if flag)

    @cached_property
    def operands(self) -> tuple[RuleWord, ...]:
        """Literal ones first, so that a wildcard never takes the argument that one of them needs."""
        return tuple(sorted((operand for _, operand in self._arguments if operand), key=lambda word: not word.literal))

    @cached_property
    def _arguments(self) -> list[tuple[RuleWord | None, RuleWord | None]]:
        found: list[tuple[RuleWord | None, RuleWord | None]] = []
        for word in self.words[1:]:
            name, equals, value = word.pieces[0].partition("=")
            if word.text == "--":
                continue
            if not word.text.startswith("-") or word.text == "-":
                found.append((None, RuleWord((os.path.normpath(word.text),)) if _is_path(word) else word))
            elif equals and name.startswith("--"):
                found.append((RuleWord((name,)), RuleWord((value, *word.pieces[1:]))))
            else:
                found.append((word, None))
        return found

    def spellings(self, flag: str) -> frozenset[str]:
        """The flag, and those that mean the same to this program."""
        subcommands = " ".join(word.text for word in self.words[1:] if not word.text.startswith("-"))
        return shell.flag_spellings(self.program.text, subcommands, flag) | {flag}

    def match(self, command: Command, arguments: UnorderedArguments) -> Match:
        """Whether the command has the rule's program, subcommand, flags and operands, however it spells them."""
        if self.every:
            return Match.YES
        if not self._names_program(command):
            return Match.NO
        result = self._match_subcommand(command)
        for flag in self.flags:
            result = result and min(result, self._match_flag(flag, arguments))
        return result and min(result, self._match_operands(arguments))

    def _names_program(self, command: Command) -> bool:
        if not command.program or not self.program.matches(command.program):
            return False
        # `scripts/*` means the programs in that folder, and not every program.
        if self.program.literal or self.program == self.words[0]:
            return True
        given = command.words[0].text
        whole = os.path.normpath(os.path.join(command.cwd or "", given))
        inside = RuleWord(("", "/" + self.words[0].pieces[0].removeprefix("./").lstrip("/"), *self.words[0].pieces[1:]))
        return "/" in given and inside.matches("/" + whole)

    def _match_subcommand(self, command: Command) -> Match:
        """The subcommand must stand in its place: the rule `git push` does not match `git stash push`."""
        if self.subcommand is None or command.subcommand is None or command.subcommand >= len(command.words):
            return Match.YES
        before, (word, *after) = command.words[: command.subcommand], command.words[command.subcommand :]
        if self.subcommand.matches(word.text):
            return Match.YES
        if not word.known or not all(earlier.known for earlier in before):
            return Match.MAYBE
        # After an option that is not known, what passes for the subcommand may be that option's value.
        following = next((later.text for later in after if not later.text.startswith("-")), "")
        if re.fullmatch(r"-[^=]+", before[-1].text) and command.program != "git" and self.subcommand.matches(following):
            return Match.MAYBE if re.fullmatch(r"[a-z-]+", word.text) else Match.YES
        return Match.NO

    def _match_flag(self, flag: RuleWord, arguments: UnorderedArguments) -> Match:
        if not flag.literal:
            if any(flag.matches(given) for given in arguments.flags):
                return Match.YES
            return Match.MAYBE if any(word.could_be_flag for word in arguments.unknown) else Match.NO
        result = self._match_spelling(flag.text, arguments)
        if result is not Match.YES and len(flag.text) > 2 and self.is_bundle(flag.text):
            return min(self._match_spelling("-" + letter, arguments) for letter in flag.text[1:])
        return result

    def is_bundle(self, flag: str) -> bool:
        return self.program.text not in _NO_BUNDLES and _BUNDLE.fullmatch(flag) is not None

    def _match_spelling(self, flag: str, arguments: UnorderedArguments) -> Match:
        combined = shell.COMBINED_FLAGS.get((self.program.text, self.subcommand.text if self.subcommand else ""), {})
        if flag in combined:
            return min(self._match_spelling(part, arguments) for part in combined[flag])
        spellings = self.spellings(flag)
        if not spellings.isdisjoint(arguments.flags):
            return Match.YES
        result = Match.NO
        for spelling in spellings:
            if any(word.prefix[:1] == "-" or word.could_be(spelling) for word in arguments.unknown):
                result = Match.MAYBE
            for given in arguments.flags:
                # Many programs take any start of a long flag, but `--force` is no way to say `--force-with-lease`.
                if len(given) > 2 and given[1] == "-" and spelling.startswith(given) and spelling[len(given)] != "-":
                    if 2 * len(given) > len(spelling) + 2:
                        return Match.YES
                    result = Match.MAYBE
        return result

    def _match_operands(self, arguments: UnorderedArguments) -> Match:
        left = list(arguments.operands)
        result = Match.YES
        for operand in self.operands:
            taken = next((spellings for spellings in left if any(map(operand.matches, spellings))), None)
            if taken is not None:
                left.remove(taken)
            elif any(not operand.literal or word.could_be(operand.text) for word in arguments.unknown):
                result = Match.MAYBE
            else:
                return Match.NO
        return result


def unmatchable_words(text: str) -> str:
    """Why no simple command has these words. Empty if one may."""
    bare = _QUOTED.sub("q", text)
    if operator := re.search(r"&&|\|\||[|;&<>`]|\$\(", bare):
        return f"a rule sees one simple command at a time, without `{operator[0]}`. Write a rule for each command"
    if re.fullmatch(r"\w+\(.*\)", bare):
        return "that is another tool's notation, which `sandbox policy import` converts"
    if re.match(r"\s*[A-Za-z_]\w*=", bare):
        return "variables set before a command are not among its words"
    if bare.split()[0] in _KEYWORDS:
        return f"`{bare.split()[0]}` is the shell's grammar, and not a command"
    return ""


def _take_apart(flag: str, program: str) -> tuple[list[str], str]:
    """The flags that one word may stand for, and the value joined to them."""
    if flag[1] == "-" or program in _NO_BUNDLES:
        name, _, value = flag.partition("=")
        return [name], value
    bundle = _BUNDLE.match(flag)
    letters = bundle[1] if bundle else ""
    if program == "git" and "m" in letters:
        letters = letters[: letters.index("m") + 1]
    return [flag, flag.partition("=")[0], *("-" + letter for letter in letters)], flag[2:]


def _spellings(word: Word, cwd: str | None) -> tuple[str, ...]:
    """The ways to write an operand. For example, `build`, `./build/` and `build/*` all mean that folder."""
    text = word.text
    if not text or not (word.known or word.glob):
        return (text,)
    plain = text.removesuffix("*") or "." if word.glob and (text == "*" or text.endswith("/*")) else text
    if "/" not in plain and plain[0] != ".":
        return (text, f"{cwd.rstrip('/')}/{text}") if cwd else (text,)
    whole = os.path.normpath(os.path.join(cwd or "", plain))
    return text, os.path.normpath(plain), whole[1:] if whole.startswith("//") else whole


def _is_path(word: RuleWord) -> bool:
    return word.literal and "/" in word.text and "://" not in word.text


def _at_home(word: RuleWord, home: str) -> RuleWord:
    found = HOME.match(word.pieces[0])
    return RuleWord((home + word.pieces[0][found.end() :], *word.pieces[1:])) if found else word
