"""What keys that are typed into a terminal amount to, and which programs read them as shell commands."""

from __future__ import annotations

import re
from collections.abc import Sequence

from sandbox.shell.script import Script
from sandbox.shell.walk import analyse

INTERRUPT = "\x03"
"""Ctrl-C, which also drops what has been typed of a command."""
END_OF_INPUT = "\x04"

_SHELLS = re.compile(r"(?:r?ba|da|a|z|k|mk|c|tc|fi|ya|po|xon)?sh[\d.]*|busybox|nu|pwsh|elvish|tmux.*|screen|ssh|script")
_NOT_SHELLS = re.compile(
    r"""
    i?python[\d.]* | pypy3? | [bp]t?python | i?pdb3? | pytest | node | deno | bun | tsx | ts-node | irb | pry | ruby
    | rails | perl | php | lua[\d.]* | R | julia | ghci | iex | erl | jshell | scala | clj | swipl | bc
    | (?:rust-)?(?:gdb|lldb) | dlv | jdb | sqlite3 | duckdb | psql | mysql | mariadb | redis-cli | mongosh
    | git | vim? | nvim | nano | less | more | top | htop | cat
    """,
    re.VERBOSE,
)
"""Programs that read a language of their own, or single keys."""
_SET_UP = frozenset({"", "cd", "export", "source", ".", "env", "uv", "poetry", "pipenv", "bundle"})


def may_start_a_shell(command: str, cwd: str, home: str) -> bool:
    """False only for a line that is known to run nothing but programs that are no shells."""
    script = analyse(command, cwd, home)
    programs = [each.program for each in script.commands if not each.wrapper and each.program not in _SET_UP]
    return not (programs and _is_clear(script) and all(map(_NOT_SHELLS.fullmatch, programs)))


def is_interactive_shell(argv: Sequence[str]) -> bool:
    """Whether a process with these words reads commands from its stdin, rather than from `-c` or a script."""
    name, *rest = filter(None, argv) if any(argv) else ("",)
    if not _SHELLS.fullmatch(name.rpartition("/")[2].lstrip("-")):
        return False
    return not (name.endswith("sh") and rest and re.fullmatch(r"-[a-z]*c|[^-+].*", rest[0], re.DOTALL))


def split_entered(text: str) -> tuple[str, str]:
    """The whole lines, each ended by a line break, and the start of the next."""
    entered, enter, rest = text.replace("\r", "\n").rpartition("\n")
    return entered + enter, rest


def unsent_after(unsent: str, text: str, shell: bool) -> str:
    """What a program has yet to act on once `text` is typed. A shell also holds on to a command that is not whole."""
    entered, rest = split_entered((unsent + text).rpartition(INTERRUPT)[2])
    goes_on = shell and entered and (entered.endswith("\\\n") or not analyse(entered, "/", "/").complete)
    return entered + rest if goes_on else rest


def _is_clear(script: Script) -> bool:
    return script.complete and not any(each.opaque for each in script.commands)
