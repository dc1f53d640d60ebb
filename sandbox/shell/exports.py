"""The variables that earlier calls have exported or unset, and the bash text that sets them again.

That text is the **prelude**. It is run before a command, and judged and shown with it, so a remembered variable can do
nothing that it could not do if the command itself had set it.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping

from sandbox.shell.programs.rows import DEVELOPMENT_PROGRAMS, find_row
from sandbox.shell.state import is_evaluated_variable

Variables = Mapping[str, str | None]
"""By name, a value, or None for one that was unset. In a list such as PATH, the entry `$PATH` is the lane's own."""

MAX_VARIABLES = 150
MAX_SIZE = 64 << 10
"""Characters in all names and values together."""

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_SHELLS_OWN = frozenset({"PWD", "OLDPWD", "SHLVL", "_", "PS1", "SHELLOPTS", "BASHOPTS", "UID", "EUID", "PPID"})
_MAY_CHANGE = re.compile(
    r"(?:^|[;&|{\n]|\bthen |\bdo )[ \t]*+(?:(?:export|unset|declare|typeset|source|deactivate)\b|\.\s|\w++\+?=)"
)

# A virtualenv's `activate` leaves a function and a plain variable behind, which no later shell inherits.
_DEACTIVATE = (
    '_OLD_VIRTUAL_PATH=${PATH//"$VIRTUAL_ENV/bin:"/}; '
    "deactivate() { PATH=$_OLD_VIRTUAL_PATH; unset -v VIRTUAL_ENV VIRTUAL_ENV_PROMPT; unset -f deactivate; }\n"
)


def can_carry_over(name: str, value: str | None) -> bool:
    """False for what is no variable, and for those that bash keeps for itself or evaluates."""
    if not _NAME.fullmatch(name) or name in _SHELLS_OWN or is_evaluated_variable(name):
        return False
    return value is None or "\0" not in value


def is_too_much(variables: Variables) -> bool:
    return len(variables) > MAX_VARIABLES or sum(len(n) + len(v or "") for n, v in variables.items()) > MAX_SIZE


def may_change_variables(command: str) -> bool:
    """A guess, good for putting calls in order."""
    return _MAY_CHANGE.search(command) is not None


def statements(variables: Variables) -> list[str]:
    return [
        f"unset {name}" if text is None else f"export {name}={_quoted(name, text)}" for name, text in variables.items()
    ]


def prelude(variables: Variables) -> str:
    return "".join(f"{statement}\n" for statement in statements(variables))


def prelude_to_run(variables: Variables) -> str:
    """The prelude, with `deactivate` for an active virtualenv."""
    return prelude(variables) + (_DEACTIVATE if variables.get("VIRTUAL_ENV") else "")


def virtualenv_programs(variables: Variables) -> str | None:
    """The `bin` folder of the active virtualenv, if that is all that PATH has gained."""
    folder = f"{variables.get('VIRTUAL_ENV')}/bin"
    return folder if folder.startswith("/") and variables.get("PATH") == f"{folder}:$PATH" else None


def replaces_a_plain_tool(programs: Iterable[str]) -> bool:
    """Whether one has the name of a program such as `cat` or `grep`, which a reader may run in turn."""
    rows = filter(None, map(find_row, programs))
    return any(row.name not in DEVELOPMENT_PROGRAMS and "run" not in row.traits for row in rows)


def _quoted(name: str, value: str) -> str:
    entries = value.split(":")
    if not name.endswith("PATH") or f"${name}" not in entries:
        return shlex.quote(value)
    return ":".join(f'"{entry}"' if entry == f"${name}" else entry and shlex.quote(entry) for entry in entries)
