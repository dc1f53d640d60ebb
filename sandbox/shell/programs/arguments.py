"""Sorts a command's words into flags, operands and subcommands, by the program's row and the rules of getopt.

The program itself might read them differently: a flag may be missing from the row, or a word may be known only at run
time. Wherever that could hide a harmful flag, the command is marked as not certain.
"""

from __future__ import annotations

from collections.abc import Sequence

from sandbox.shell.programs.rows import Flag, ProgramRow, find_row
from sandbox.shell.script import CommandFacts, Word


class ParsedArguments:
    """The flags and operands of one command, down to its last subcommand."""

    def __init__(self, row: ProgramRow, words: Sequence[Word], facts: CommandFacts) -> None:
        self.row = row
        self.facts = facts
        self.flags: list[tuple[str, Flag, Word | None]] = []
        """Each listed flag that was given: who was given it and how, its term, its value."""
        self.unlisted: list[str] = []
        self.operands: list[Word] = []
        self.command: tuple[Word, ...] = ()
        """The words from the `cmd` operand on."""
        self.shifted = False
        """Whether a word may be something other than we took it for, so that the words after it may be too."""
        self.rejected = ""
        """A flag that a strict row does not list."""
        self._read(words)

    def has(self, spelling: str) -> bool:
        return any(spelling in flag.spellings for _, flag, _ in self.flags)

    def values(self, spelling: str) -> list[Word]:
        return [value for _, flag, value in self.flags if value and spelling in flag.spellings]

    def _read(self, words: Sequence[Word]) -> None:
        index = start = 1
        ended = may_be_value = False
        while index < len(words):
            word, row = words[index], self.row
            index += 1
            text = word.text if word.known else word.guess
            if not word.known:
                self._run_time_word(word, ended)
            if not ended and text.startswith("-") and text != "-":
                if self.shifted and row.has_harmful_flag:
                    self._suspect(text)
                if text == "--":
                    ended = True
                    self.shifted |= may_be_value
                    continue
                unlisted = len(self.unlisted)
                flag = self._flag(word, text)
                if flag and index < len(words):
                    self.shifted |= may_be_value
                    self._value(flag, words[index])
                    index += 1
                if self.flags and "last" in self.flags[-1][1].traits:
                    self.command = tuple(words[index:])
                    return
                may_be_value = len(self.unlisted) > unlisted and "=" not in text
                continue
            if ended and self.shifted and row.has_harmful_flag and text.startswith("-"):
                self._suspect(text)
            if row.has_subcommands and not self.operands:
                if self.facts.subcommand is None:
                    self.facts.subcommand = index - 1
                if may_be_value:
                    self.facts.doubt(f"{row.name} {self.unlisted[-1]} may take a value")
                is_plain = word.known and " " not in text and not (index > start + 1 and "git" in row.traits)
                if is_plain and (child := find_row(f"{row.name} {text}")):
                    self.row, start, ended, may_be_value = child, index, False, False
                    self.facts.configured |= "configured" in row.traits
                    continue
            if row.takes_command and row.operands[len(self.operands)].role == "cmd":
                self.command = tuple(words[index - 1 :])
                return
            self.operands.append(word)
            ended |= row.takes_command or "ordered" in row.traits
            may_be_value = False

    def _run_time_word(self, word: Word, ended: bool) -> None:
        row = self.row
        if row.takes_command and row.operands[len(self.operands)].role == "cmd" and not word.guess.startswith("-"):
            return
        flag_is_plain = word.prefix.startswith("--") and "=" in word.prefix and not word.many
        if row.has_harmful_flag and word.could_be_flag and not flag_is_plain and (self.shifted or not ended):
            self.facts.doubt(f"{word.text} is known only at run time, and could be a flag of {row.name}")
            self.facts.opaque |= row.takes_command
        elif row.counts_operands and (word.many or word.could_be_flag) and not flag_is_plain:
            in_tail = row.repeated == len(row.operands) - 1 and len(self.operands) >= row.repeated
            if not in_tail or row.takes_command:
                self.facts.doubt(f"{word.text} is known only at run time")
                self.facts.opaque |= row.takes_command

    def _value(self, flag: tuple[str, Flag], value: Word) -> None:
        row = self.row
        self.flags.append((*flag, value))
        if not (row.has_harmful_flag or row.counts_operands):
            return
        doubtful = self.shifted or "strict" not in row.traits  # one row can serve subcommands whose flags differ
        if value.many or (doubtful and not value.known and value.could_be_flag):
            self.facts.doubt(f"{value.text} is known only at run time, and could be a flag of {row.name}")
            self.facts.opaque |= row.takes_command and value.many
        elif doubtful and value.text.startswith("-"):
            self._suspect(value.text)

    def _suspect(self, text: str) -> None:
        """Doubt the verdict if `text`, taken as a flag, could be a harmful one."""
        name = text.partition("=")[0]
        for spelling, flag in self.row.flags.items():
            is_short = len(spelling) == 2 and not text.startswith("--")
            if flag.harmful and (spelling[1] in text if is_short else len(name) > 2 and spelling.startswith(name)):
                self.facts.doubt(f"{text} may be a flag of {self.row.name}")

    def _flag(self, word: Word, text: str) -> tuple[str, Flag] | None:
        """Record a word of flags. Returns its last flag if the next word is that flag's value."""
        row = self.row
        name, equals, _ = text.partition("=")
        if "go" in row.traits:
            name = "-" + name.lstrip("-")
        elif not text.startswith("--") and (len(name) == 2 or name not in row.flags):
            return self._bundle(word, text)
        flag = row.flags.get(name) or self._abbreviated(name)
        if not flag:
            self._unlisted(text)
        elif flag.role and not flag.optional and not equals:
            return f"{row.name} {name}", flag
        else:
            value = word_from(word, text.index("=") + 1) if equals and flag.role else None
            self.flags.append((f"{row.name} {name}", flag, value))
        return None

    def _abbreviated(self, name: str) -> Flag | None:
        row = self.row
        if not (row.has_harmful_flag or row.counts_operands) or "go" in row.traits:
            return None
        matches = [flag for spelling, flag in row.flags.items() if spelling.startswith(name)]
        if not matches:
            return None
        self.facts.doubt(f"{name} may be short for another flag of {row.name}")
        return max(matches, key=lambda flag: flag.harmful)

    def _bundle(self, word: Word, text: str) -> tuple[str, Flag] | None:
        row = self.row
        if text[1:].isdigit() and not row.takes_command and text[:2] not in row.flags and "strict" not in row.traits:
            return None  # a count, as in `head -20`
        for index in range(1, len(text)):
            name = "-" + text[index]
            flag = row.flags.get(name)
            if not flag:
                self._unlisted(name)
                if index > 64:  # no bundle is this long: it is the value of an unlisted flag
                    self._suspect(text)
                    break
            elif not flag.role:
                self.flags.append((f"{row.name} {name}", flag, None))
            elif index + 1 < len(text) or flag.optional:
                self.flags.append(
                    (f"{row.name} {name}", flag, word_from(word, index + 1) if text[index + 1 :] else None)
                )
                break
            else:
                return f"{row.name} {name}", flag
        return None

    def _unlisted(self, text: str) -> None:
        self.unlisted.append(text)
        if "strict" in self.row.traits and text not in ("--help", "--version"):
            self.rejected = f"{self.row.name} {text}"


def word_from(word: Word, start: int) -> Word:
    """The end of a word, such as the value in `--output=file`."""
    if word.known:
        return Word(word.text[start:])
    text = word.text[start:] if word.text[:start] == word.guess[:start] else word.text
    return Word(text, False, word.prefix[start:], "", word.many, False, word.guess[start:])
