"""A program's arguments, variables and input as one bash line, so that the policy judges and the log records it all."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_MOST_INLINE = 64 << 10


class Line(NamedTuple):
    text: str
    upload: tuple[str, bytes] | None = None
    """A file that must first be written to the sandbox's /tmp. The line removes it."""


def line_for(argv: Sequence[str], env: Mapping[str, str], stdin: str | bytes | None) -> Line:
    """`exec` makes it the program of that name, never a builtin or a keyword of bash."""
    if not argv:
        raise ValueError("cmd is empty. Give the program and its arguments.")
    if isinstance(argv, str):
        raise ValueError(f'cmd is a list of words, such as ["bash", "-c", {argv[:60]!r}].')
    if any(not name or "=" in name for name in env) or (env and "=" in argv[0]):
        raise ValueError("With env, neither a variable's name nor the program's may be empty or hold `=`.")
    settings = ["/usr/bin/env", "--", *(f"{name}={value}" for name, value in env.items())] if env else []
    program = f"exec -- {shlex.join([*settings, *argv])}"
    if not stdin:
        return Line(program)
    if isinstance(stdin, str) and len(stdin) <= _MOST_INLINE and "\0" not in stdin:
        return Line(f"printf %s {shlex.quote(stdin)} | {program}")
    path = f"/tmp/.stdin-{os.urandom(8).hex()}"
    data = stdin.encode() if isinstance(stdin, str) else stdin
    return Line(f"{{ /bin/rm {path}; {program}; }} < {path}", (path, data))
