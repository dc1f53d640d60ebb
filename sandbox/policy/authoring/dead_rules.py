"""Rules that can never match, or that a stricter rule always beats."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import chain

from sandbox import shell
from sandbox.fs.paths import within
from sandbox.model import STRICTNESS, Action, Effect
from sandbox.policy.command_match import CommandPattern, unmatchable_words
from sandbox.policy.command_rules import CommandMatcher
from sandbox.policy.examples import RuleProblem
from sandbox.policy.hosts import HostPattern
from sandbox.policy.merging import BUILT_IN_SOURCE, WRITABLE, ActiveRule
from sandbox.policy.path_rules import PathMatcher
from sandbox.policy.rulebook import Rulebook
from sandbox.shell import Command, Word

_ANYTHING = "\uf8ff"
"""Stands for whatever a wildcard takes: only another wildcard matches it."""
_TOOLS_BY_OTHER_NAMES = {"read": "read_file", "write": "write_file", "edit": "edit_file", "ls": "list_directory"}


def dead_rules(book: Rulebook, tools: Collection[str]) -> Iterator[RuleProblem]:
    """Find such rules among the user's own. `tools` are the built-in tools' names; a custom tool may have any other."""
    strictest = {
        (active.rule.kind, active.rule.pattern): active for active in reversed(book.rules) if not active.rule.except_
    }
    tool_globs = [active for active in book.by_kind["tool"] if re.search(r"[*?\[]", active.rule.pattern)]
    for active in book.rules:
        if active.shipped or active.origin.file == BUILT_IN_SOURCE:
            continue
        twin = strictest.get((active.rule.kind, active.rule.pattern), active)
        rivals = chain(_rivals(active, book, tool_globs), [twin])
        why = _malformed(active, book, tools) or _spared_whole(active, book) or _beaten(active, rivals)
        if why:
            yield RuleProblem(active.origin.file, active.origin.line, f"`{active.rule.text}` can never match: {why}")


def _malformed(active: ActiveRule, book: Rulebook, tools: Collection[str]) -> str:
    rule = active.rule
    if rule.bash:
        if re.fullmatch(r"(?:\S+|(?:git|gh|npm|pip|cargo|go|docker) \S+|.* -[\w-]+):\*", rule.bash):
            return f"leading words need no `:*`. Write `{rule.bash[:-2]}`"
        return unmatchable_words(rule.bash)
    if rule.tool and not any(fnmatchcase(name, rule.tool) for name in tools):
        plain = re.sub(r"[-_ ]", "", rule.tool.lower())
        meant = _TOOLS_BY_OTHER_NAMES.get(plain) or next((n for n in tools if n.replace("_", "") == plain), None)
        return f"the built-in tool is called `{meant}`" if meant else ""
    if rule.read and active.action is Action.ALLOW:
        hiding = book.guarded_reads.find(os.path.join(book.workspace, rule.read))
        if hiding and hiding.shipped and not rule.read.startswith("~"):
            return f"`{hiding.origin.text}` hides it, and deny beats allow. List it under `exempt`"
    if rule.edit and active.action is not Action.DENY and book.settings.root != WRITABLE:
        bases = [pattern.base for pattern in PathMatcher.of(active, book.workspace, book.home).patterns]
        if not any(within(base, book.workspace) or within(book.workspace, base) for base in bases):
            return "it lies outside the workspace, where nothing can be changed"
    return ""


def _spared_whole(active: ActiveRule, book: Rulebook) -> str:
    rule = active.rule
    spared = rule.pattern in rule.except_ or any(text in ("*", "**") for text in rule.except_)
    if rule.bash and active.action is Action.ALLOW and not spared:
        spared = not CommandMatcher.of(active, book.home).match(_sample(rule.bash, book))
    return "its `except` spares all that it names" if spared else ""


def _beaten(active: ActiveRule, rivals: Iterable[ActiveRule]) -> str:
    for other in rivals:
        if STRICTNESS[other.action] > STRICTNESS[active.action] and not other.rule.except_:
            return (
                f"the {other.action} rule `{other.origin.text}` ({other.origin.file}:{other.origin.line}) always wins"
            )
    return ""


def _rivals(active: ActiveRule, book: Rulebook, tool_globs: list[ActiveRule]) -> Iterator[ActiveRule]:
    """Rules that, but for their exceptions, match whatever this one does."""
    rule = active.rule
    if rule.bash:
        yield from book.commands.guarding(_sample(rule.bash, book))[0]
    elif rule.host:
        name, port = HostPattern.parse(rule.host)
        yield from (other for other, _ in book.host_rules(name.replace("*", _ANYTHING), port))
    elif rule.tool:
        yield from (other for other in tool_globs if fnmatchcase(rule.tool.replace("*", _ANYTHING), other.rule.pattern))
    else:
        guards = book.guarded_reads if rule.read else book.guarded_edits
        pattern = PathMatcher.of(active, book.workspace, book.home).patterns[0]
        if found := guards.find(pattern.base, bool(pattern.glob), whole=True):
            yield found


def _sample(text: str, book: Rulebook) -> Command:
    """The shortest command that a rule matches."""
    words = [_ANYTHING.join(word.pieces) for word in CommandPattern(text, book.home).words]
    commands = shell.analyse(shlex.join(words), book.workspace, book.home, book.workspace).commands
    return commands[0] if commands else Command(tuple(map(Word, words)), text, (0, 0), Effect.UNKNOWN, "")
