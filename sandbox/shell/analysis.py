"""The way in: from a script's text to what it does."""

from __future__ import annotations

import functools

from sandbox.model import SEVERITY, Effect
from sandbox.shell.indirect import GitAliases
from sandbox.shell.placing import Surroundings
from sandbox.shell.script import Script
from sandbox.shell.state import State
from sandbox.shell.syntax import MAX_TEXT, Budget, TooBig
from sandbox.shell.walk import Walk
from sandbox.text import size

FAULT = "the analysis failed"
"""How a problem starts if it is ours, not the script's."""

_LONGEST_CACHED = 16 << 10


def analyse(
    text: str, cwd: str, home: str, workspace: str | None = None, root: str | None = None, git_aliases: GitAliases = ()
) -> Script:
    """What a script does, as far as its text shows. Never raises.

    `workspace` defaults to `cwd`. It tells writes in the sandbox's own /tmp from those in a workspace below /tmp.
    `root` is what `TOP_OF_REPOSITORY` gives in `cwd`, and `git_aliases` are those of git's configuration.
    """
    return (_cached if len(text) <= _LONGEST_CACHED else _analyse)(text, cwd, home, workspace or cwd, root, git_aliases)


@functools.lru_cache(maxsize=64)
def _start(cwd: str, home: str, workspace: str, root: str | None) -> tuple[Surroundings, State]:
    return Surroundings(cwd, home, workspace, root), State(cwd)


def _analyse(text: str, cwd: str, home: str, workspace: str, root: str | None, git_aliases: GitAliases) -> Script:
    if len(text) > MAX_TEXT:
        return Script((), Effect.UNKNOWN, False, f"it is longer than {size(MAX_TEXT)}", too_big=True)
    walk = Walk(text, *_start(cwd, home, workspace, root), Budget())
    walk.git_aliases = git_aliases
    problems = walk.budget.problems
    try:
        walk.script(text)
        if walk.uncalled:
            walk.uncalled_functions()
    except TooBig as problem:
        walk.budget.excess = str(problem)
    except Exception as error:  # fail closed, also when the caller's stack is nearly full
        problems.insert(0, f"{FAULT}: {error!r}")
    if "\0" in text:
        problems.append("it holds a NUL character")
    commands = tuple(walk.commands)
    if walk.budget.excess:
        return Script(commands, Effect.UNKNOWN, False, walk.budget.excess, too_big=True)
    if problems:
        return Script(commands, Effect.UNKNOWN, False, problems[0])
    effect = Effect.READ_ONLY
    for command in commands:
        if command.effect is not effect and SEVERITY[command.effect] > SEVERITY[effect]:
            effect = command.effect
    return Script(commands, effect, expands_elsewhere=walk.expands_elsewhere)


_cached = functools.lru_cache(maxsize=256)(_analyse)
