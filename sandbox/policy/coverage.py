"""An allow rule covers only what was understood. These say what was not."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from sandbox import shell
from sandbox.policy.command_match import CommandPattern, split_rule
from sandbox.policy.context import PolicyContext
from sandbox.policy.path_rules import in_toolchain
from sandbox.policy.schema import Rule
from sandbox.shell import Command

_TAKE_TEXT = frozenset({"-m", "-am", "--message", "--body", "--title", "--notes", "--description", "--"})
"""Whatever follows one of these is no flag."""
_FILTERS = frozenset({"cat", "echo", "grep", "head", "tail", "true", "wc"})
_PATH_SETTING = re.compile(r"[A-Z_][A-Z0-9_]*=((?:\.\.)?/.*)")
_CPU_COUNT = re.compile(r"(?:-j|--jobs=|--parallel=)?\$\(nproc\)")
_STREAMS = frozenset({os.devnull, "/dev/stdin", "/dev/stdout", "/dev/stderr"})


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


def is_bystander(command: Command) -> bool:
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
