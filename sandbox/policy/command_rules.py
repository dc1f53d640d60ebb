"""Which `bash` rules match a simple command.

Rules are indexed by their program, and then by one of their other words, so that few are tried on any command.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sandbox import shell
from sandbox.model import Action
from sandbox.policy.command_match import CommandPattern, Match, RuleWord, UnorderedArguments
from sandbox.policy.merging import ActiveRule
from sandbox.policy.path_patterns import composed
from sandbox.policy.rule_index import NameIndex, Slot
from sandbox.shell import Command

MAX_CACHED_PROGRAMS = 1000


class CommandMatcher(NamedTuple):
    """A `bash` rule with its pattern, and the patterns of its `except`."""

    active: ActiveRule
    pattern: CommandPattern
    spared: tuple[CommandPattern, ...]

    @classmethod
    def of(cls, active: ActiveRule, home: str) -> CommandMatcher:
        rule = active.rule
        return cls(
            active, CommandPattern(rule.pattern, home, rule.exact), tuple(CommandPattern(t, home) for t in rule.except_)
        )

    def match(self, command: Command) -> Match:
        return self.match_any(_spellings(command))

    def match_any(self, forms: Sequence[Command], arguments: Sequence[UnorderedArguments] = ()) -> Match:
        """Match any of a command's spellings.

        The exceptions of an allow rule match as deny rules do, and the reverse, so that doubt is always strict.
        """
        if self.active.action is Action.ALLOW:
            if not any(map(self.pattern.leads, forms)):
                return Match.NO
            spared = any(pattern.match(form, UnorderedArguments.of(form)) for pattern in self.spared for form in forms)
            return Match.NO if spared else Match.YES
        if any(p.leads(form) for p in self.spared for form in forms if form.program == forms[0].program):
            return Match.NO
        return max(map(self.pattern.match, forms, arguments or map(UnorderedArguments.of, forms)))


class _ProgramRules:
    """The rules for one program, each filed under one of its other words."""

    def __init__(self) -> None:
        self.all: list[int] = []
        self.index = NameIndex()
        self.unfiled: list[int] = []

    def add(self, number: int, slots: Sequence[Slot]) -> None:
        self.all.append(number)
        if slots:
            self.index.file(number, slots)
        else:
            self.unfiled.append(number)

    def lookup(self, texts: Iterable[str]) -> list[int]:
        if len(self.all) == 1:
            return self.all
        return self.unfiled + [number for text in texts for number in self.index.lookup(text)]


class _ProgramIndex:
    """Finds the rules for a program by its name, which a rule may give with wildcards."""

    def __init__(self) -> None:
        self._numbers: dict[RuleWord, int] = {}
        self._groups: list[_ProgramRules] = []
        self._index = NameIndex()
        self._any: list[int] = []
        self._seen: dict[str, list[_ProgramRules]] = {}

    def group(self, program: RuleWord) -> _ProgramRules:
        if program not in self._numbers:
            number = self._numbers[program] = len(self._groups)
            self._groups.append(_ProgramRules())
            if slots := self._index.slots(program.pieces):
                self._index.file(number, slots)
            else:
                self._any.append(number)
        return self._groups[self._numbers[program]]

    def lookup(self, program: str) -> list[_ProgramRules]:
        found = self._seen.get(program)
        if found is None:
            found = [self._groups[number] for number in self._index.lookup(program) + self._any]
            if len(self._seen) < MAX_CACHED_PROGRAMS and len(program) < 100:
                self._seen[program] = found
        return found


class CommandRules:
    def __init__(self, rules: Iterable[ActiveRule], read_only: Iterable[str], home: str) -> None:
        self._matchers = [CommandMatcher.of(active, home) for active in rules]
        self._has_allow_rules = any(matcher.active.action is Action.ALLOW for matcher in self._matchers)
        self._declared = [CommandPattern(text, home) for text in read_only]
        self._guarding, self._allowing, self._declaring = _ProgramIndex(), _ProgramIndex(), _ProgramIndex()
        for number, (active, pattern, _) in enumerate(self._matchers):
            if active.action is Action.ALLOW:
                _file_by_words(self._allowing, number, pattern)
            else:
                _file_by_arguments(self._guarding.group(pattern.program), number, pattern)
        for number, pattern in enumerate(self._declared):
            _file_by_words(self._declaring, number, pattern)

    def matching(self, command: Command) -> tuple[list[ActiveRule], ActiveRule | None, list[CommandMatcher]]:
        """The results of `guarding`, followed by that of `allowing`."""
        if not command.text.isascii():
            command = with_composed_words(command)
        return *self.guarding(command), self.allowing(command) if self._has_allow_rules else []

    def guarding_indirectly(self, command: Command) -> tuple[list[ActiveRule], ActiveRule | None]:
        """`guarding` for the commands that this one may run in turn."""
        results = [self.guarding(with_composed_words(guess)) for guess in command.may_run]
        certain = [active for rules, _ in results for active in rules]
        return certain, next((doubt for _, doubt in results if doubt), None)

    def guarding(self, command: Command) -> tuple[list[ActiveRule], ActiveRule | None]:
        """The deny and ask rules that match, strictest first, and one that may match at run time."""
        groups = self._guarding.lookup(command.program)
        for name in shell.PROGRAM_SYNONYMS.get(command.program, ()):
            groups = groups + self._guarding.lookup(name)
        if not groups:
            return [], None
        forms = _spellings(command)
        arguments = [UnorderedArguments.of(form) for form in forms]
        texts = {text for each in arguments for texts in (each.flags, *each.operands) for text in texts}
        filed = sorted({number for group in groups for number in group.lookup(texts)})
        results = [(self._matchers[number].match_any(forms, arguments), number) for number in filed]
        doubt = next((number for result, number in results if result is Match.MAYBE), None)
        if doubt is None and arguments[0].unknown:
            others = (number for group in groups for number in group.all)
            doubt = next((n for n in others if self._matchers[n].match_any(forms, arguments) is Match.MAYBE), None)
        certain = [self._matchers[number].active for result, number in results if result is Match.YES]
        return certain, None if doubt is None else self._matchers[doubt].active

    def allowing(self, command: Command) -> list[CommandMatcher]:
        """The allow rules whose words lead the command. `why_not_covered` says whether they cover it."""
        forms = _spellings(command)
        numbers = {number for form in forms for number in _lookup_by_words(self._allowing, form)}
        return [self._matchers[n] for n in sorted(numbers) if self._matchers[n].match_any(forms)] if numbers else []

    def is_declared_read_only(self, command: Command) -> bool:
        return any(self._declared[number].leads(command) for number in _lookup_by_words(self._declaring, command))


def with_composed_words(command: Command) -> Command:
    """A rule matches whether an accent is typed as part of its letter or after it."""
    return command._replace(words=tuple(word._replace(text=composed(word.text)) for word in command.words))


def _spellings(command: Command) -> list[Command]:
    return [command, *shell.synonyms(command)]


def _file_by_words(programs: _ProgramIndex, number: int, pattern: CommandPattern) -> None:
    group = programs.group(pattern.words[0])
    group.add(number, [slot for word in reversed(pattern.words[1:]) for slot in group.index.slots(word.pieces)])


def _lookup_by_words(programs: _ProgramIndex, command: Command) -> list[int]:
    groups = programs.lookup(command.words[0].text if command.words else "")
    if not groups:
        return []
    texts = [word.text for word in command.words[1:]]
    return sorted({number for group in groups for number in group.lookup(texts)})


def _file_by_arguments(group: _ProgramRules, number: int, pattern: CommandPattern) -> None:
    """File a deny or ask rule under an operand that no other has, or else under each way to write its long flag."""
    slots = [slot for word in reversed(pattern.operands) for slot in group.index.slots(word.pieces)]
    flag = next((flag.text for flag in pattern.flags if flag.literal and flag.text.startswith("--")), None)
    if flag is None or any(key not in table for table, key in slots):
        group.add(number, slots)
        return
    group.all.append(number)
    for spelling in pattern.spellings(flag):
        for length in range(min(3, len(spelling)), len(spelling) + 1):
            group.index.file(number, group.index.slots([spelling[:length]]))
