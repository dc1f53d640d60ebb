"""Which `bash` rules match a simple command, and whether an allow rule that matches also covers it.

Rules are indexed by their program, and then by one of their other words, so that few are tried on any command.

An allow rule covers only what was understood. `pytest > ~/.bashrc` starts with the words of the rule `pytest`, but does
more than its author meant to allow. The functions from `why_words_are_not_enough` on find such cases, and say why.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sandbox import shell
from sandbox.model import Action
from sandbox.policy.command_match import CommandPattern, Match, RuleWord, UnorderedArguments, split_rule
from sandbox.policy.context import PolicyContext
from sandbox.policy.merging import ActiveRule
from sandbox.policy.path_patterns import composed
from sandbox.policy.path_rules import in_toolchain
from sandbox.policy.rule_index import NameIndex, Slot
from sandbox.policy.schema import Rule
from sandbox.shell import Command

MAX_CACHED_PROGRAMS = 1000
_TAKE_TEXT = frozenset({"-m", "-am", "--message", "--body", "--title", "--notes", "--description", "--"})
"""Whatever follows one of these is no flag."""
_FILTERS = frozenset({"cat", "echo", "grep", "head", "tail", "true", "wc"})
_PATH_SETTING = re.compile(r"[A-Z_][A-Z0-9_]*=((?:\.\.)?/.*)")
_CPU_COUNT = re.compile(r"(?:-j|--jobs=|--parallel=)?\$\(nproc\)")
_STREAMS = frozenset({os.devnull, "/dev/stdin", "/dev/stdout", "/dev/stderr"})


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


def why_words_are_not_enough(command: Command) -> str:
    """Why the command may do more than its words say. Empty if it cannot."""
    if command.opaque:
        return "what it runs is known only at run time"
    for redirect in command.redirects:
        if redirect.writes:
            return f"it redirects into {redirect.target.text}"
    for name in command.variables:
        if not shell.is_harmless_variable(name):
            return f"it sets {name}"
    return ""


def why_not_covered(command: Command, context: PolicyContext) -> str:
    """Why an allow rule that matches the command does not cover it. Empty if it does."""
    if reason := why_words_are_not_enough(command) or _why_directory_is_unsafe(command, context):
        return reason
    previous = ""
    for word in command.words:
        if not word.known and _could_hide_more(word, previous, command):
            return f"{word.text} is known only at run time"
        previous = word.text
    if command.unplaced:
        return "it names a path that is known only at run time"
    # `make CC=/tmp/cc` names a path too.
    settings = filter(None, (_PATH_SETTING.fullmatch(word.text) for word in command.words))
    for name in (*command.names, *(os.path.join(command.cwd or "", found[1]) for found in settings)):
        if name not in _STREAMS and not context.in_workspace(context.resolve(name)):
            return f"{name} is outside the workspace"
    return ""


def _could_hide_more(word: shell.Word, previous: str, command: Command) -> bool:
    """Whether a word that is known only at run time could turn into a flag, or into several words."""
    if word.glob:  # A file can be named like a flag.
        return word.could_be_flag and not command.certain
    return not _CPU_COUNT.fullmatch(word.text) and (word.many or (word.could_be_flag and previous not in _TAKE_TEXT))


def unnamed_escape(pattern: CommandPattern, command: Command) -> str:
    """A way to run other code, such as a flag, that the command uses and the rule does not name. Empty if none."""
    return "" if pattern.every else next((escape for escape in command.escapes if escape not in pattern.escapes), "")


def why_reader_needs_mounts(command: Command, context: PolicyContext) -> str:
    """Why a command that looks read-only needs the read lane's mounts behind it. Empty if it can do without."""
    if not command.certain:
        return why_words_are_not_enough(command) or "only a read-only mount could make sure that it writes nothing"
    return why_words_are_not_enough(command) or (
        "" if command.program == "cd" else _why_directory_is_unsafe(command, context)
    )


def _why_directory_is_unsafe(command: Command, context: PolicyContext) -> str:
    if command.cwd is None:
        return "its directory is known only at run time"
    if command.cwd != context.workspace and not context.in_workspace(context.resolve(command.cwd)):
        return f"it runs in {command.cwd}, outside the workspace"
    return ""


def names_inner_command(pattern: CommandPattern, outer: Command, inner: Command) -> bool:
    """Whether a rule for `outer` also names the command that it runs, as `uv run pytest` does and `find` does not."""
    words = pattern.words
    if len(words) == len(outer.words) > 1 and all(word.literal for word in words):
        return True
    if words[-1].text in ("run", "exec"):
        return True
    return bool(inner.words) and any(word.matches(inner.words[0].text) for word in words[1:])


def is_intended_program(rule: Rule, command: Command, context: PolicyContext) -> bool:
    """Whether a command runs what an ask rule's author meant, and not just something of that name."""
    if not rule.with_ or not command.words or "PATH" in command.variables:
        return False
    given = command.words[0].text
    if "/" not in given or "/" in split_rule(rule.pattern)[0].text:
        return True
    folder = os.path.dirname(os.path.normpath(os.path.join(command.cwd or "", given)))
    return in_toolchain(folder) or (context.in_workspace(folder) and folder.endswith(("/bin", "/.bin")))


def cannot_use_extras(command: Command) -> bool:
    """Whether it can share a line with a command that is given secrets, and see none of them."""
    if not all(word.known for word in command.words) or why_words_are_not_enough(command):
        return False
    if command.program == "cd":
        return True
    if command.reads or command.unplaced or any(not redirect.target.known for redirect in command.redirects):
        return False
    return command.wrapper or (command.program in _FILTERS and not command.names and not _recurses(command.words))


def _recurses(words: Sequence[shell.Word]) -> bool:
    flags = (word.text for word in words if words[0].text.endswith("grep") and word.text.startswith("-"))
    return any(flag.startswith(("--r", "--d")) or (flag[:2] != "--" and set(flag) & set("rRd")) for flag in flags)
