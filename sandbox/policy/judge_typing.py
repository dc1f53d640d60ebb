"""The verdict for text that is typed into a job's terminal.

The job has the real workspace, so typing counts as running code that we cannot see into and cannot preview. A `tool`
rule or `defaults.unknown` may allow that. The `bash` rules under deny and ask hold all the same:

- For a shell, each line is judged as it is entered, together with what earlier calls typed of it. Where the keys do not
  show what the shell will run, a person is asked.
- Any other program may hand a line to a shell, as gdb's `shell` does. A line that would match a rule is asked about.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import replace

from sandbox import shell
from sandbox.model import Action, Effect, Lane, Part, Verdict
from sandbox.policy.context import Intent, JobTerminal, PolicyContext
from sandbox.policy.judge_bash import judge_bash
from sandbox.policy.judge_paths import explain_default
from sandbox.policy.rulebook import Rulebook
from sandbox.shell.keystrokes import END_OF_INPUT, INTERRUPT, split_entered
from sandbox.text import shortened

MAX_LINE = 4000
"""Bytes. The kernel drops the end of a longer line that is typed ahead."""
MAX_SHOWN = 200

_EDITING_KEY = re.compile(r"[\x00-\x09\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_HISTORY = re.compile(r"![^\s=(]|^\^", re.MULTILINE)
_SHELL_ESCAPE = re.compile(r"[\s\x1b]*(?::?!+|\\!|\.?(?:shell|system)\s)")
_CHANGES_READING = frozenset({"bind", "bindkey", "fc", "r", "history", "read", "stty", "trap", "exec"})
"""After these, a later line may not be read as it is typed."""
_PROMPT_VARIABLE = re.compile(r"\b(?:PROMPT_COMMAND|R?PROMPT|PS\d|histchars)\b")


def judge_typing(book: Rulebook, intent: Intent, context: PolicyContext) -> Verdict:
    assert intent.typed
    text, terminal = intent.typed
    # Interrupting a job, like stopping it, changes nothing.
    effect = Effect.UNKNOWN if text.strip(INTERRUPT) else Effect.READ_ONLY
    default = book.defaults[effect]
    if rule := book.tool_rule(intent.tool, default):
        parts = [rule.part(intent.tool, effect)]
    elif effect is Effect.READ_ONLY:
        parts = [Part(intent.tool, effect, default, explain_default("it only interrupts a job", effect, default))]
    else:
        action, job = default, shortened(terminal.command, MAX_SHOWN)
        reason = explain_default(f"it types into `{job}`, which has the real workspace", effect, action)
        parts = [Part(intent.tool, effect, Action.ASK if action is Action.PREVIEW else action, reason)]
    if effect is Effect.UNKNOWN:
        if terminal.access:
            parts.append(
                _ask(terminal.command, "what is typed could use the secret or access that only this job was given")
            )
        if (terminal.unsent, text) != ("", END_OF_INPUT):
            for keys in (terminal.unsent + text).split(INTERRUPT):
                parts += _TypedText(book, terminal, context).parts(keys)
    return book.verdict(
        list(dict.fromkeys(parts)), Lane.READ if effect is Effect.READ_ONLY else Lane.WRITE, effect=effect
    )


class _TypedText:
    def __init__(self, book: Rulebook, terminal: JobTerminal, context: PolicyContext) -> None:
        self._book, self._terminal, self._context = book, terminal, context

    def parts(self, keys: str) -> Iterator[Part]:
        entered = split_entered(keys)[0]
        if self._terminal.shell:
            yield from self._matching_rules(entered)
            if doubt := self._why_unclear(keys, entered):
                yield _ask(keys, f"the policy's rules cannot be checked against `{_shown(keys)}`, as {doubt}")
        # Each line is also taken by itself, since a program or a shell may split the text otherwise than we did.
        for line in dict.fromkeys(entered.split("\n")):
            escape = _SHELL_ESCAPE.match(line)
            for part in self._matching_rules(line[escape.end() :] if escape else line):
                yield replace(part, action=Action.ASK, reason=f"a shell may get this line. {part.reason}")

    def _matching_rules(self, text: str) -> Iterator[Part]:
        """The parts that a deny or an ask rule would give this text as a command."""
        if text.strip():
            intent = Intent("bash", Effect.UNKNOWN, text, self._terminal.cwd, direct=True)
            for part in judge_bash(self._book, text, intent, self._context).parts:
                if part.rule and part.action in (Action.ASK, Action.DENY):
                    yield replace(part, span=None)

    def _why_unclear(self, keys: str, entered: str) -> str:
        if _EDITING_KEY.search(keys):
            return "it has keys that edit or complete the line"
        if any(len(os.fsencode(line)) > MAX_LINE for line in entered.split("\n")):
            return "a line is too long for a terminal"
        if _HISTORY.search(entered):
            return "the shell may put an earlier command in place of `!` or `^`"
        if not entered.strip():
            return ""
        # The last command stands for all later lines, to which `alias` and the like would give another meaning.
        script = shell.analyse(entered + "\ntrue", self._terminal.cwd, self._context.home, self._context.workspace)
        if not script.complete:
            return "it is no whole command. Ctrl-C drops it"
        for command in script.commands:
            if command.opaque:
                return "what it runs, now or later, is known only at run time"
            if command.program in _CHANGES_READING or _PROMPT_VARIABLE.search(command.text):
                return "it changes how the shell takes later lines"
            rules = self._book.commands
            if possible := rules.guarding(command)[1] or rules.guarding_indirectly(command)[1]:
                return f"at run time it may turn out to match `{possible.origin.text}`"
        return ""


def _ask(text: str, reason: str) -> Part:
    return Part(_shown(text), Effect.UNKNOWN, Action.ASK, reason)


def _shown(text: str) -> str:
    return shortened(text.strip("\r\n"), MAX_SHOWN)
