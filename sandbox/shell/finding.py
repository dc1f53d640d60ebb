"""What is found out about one program's words, before they are placed in a directory."""

from __future__ import annotations

from typing import NamedTuple

from sandbox.model import SEVERITY, Effect
from sandbox.shell.script import Word

STREAMS = frozenset({"/dev/null", "/dev/stdout", "/dev/stderr", "/dev/fd/1", "/dev/fd/2", "/dev/tty"})
ANYWHERE = Word("", False)
"""A directory that is known only at run time."""


class Inner(NamedTuple):
    """Something that a program runs: a command's words, or a shell script."""

    what: tuple[Word, ...] | Word
    variables: tuple[str, ...] = ()
    directory: Word | None = None
    same_shell: bool = False
    """Whether a `cd` or an assignment in it outlasts it."""
    in_project: bool = False
    """Whether the project's environment decides what its name means."""


class Finding:
    # Most findings keep these defaults, and class attributes cost nothing to make.
    effect = Effect.READ_ONLY
    reason = ""
    certain = True
    opaque = False
    wrapper = False
    subcommand: int | None = None
    network = False
    git_state = False
    local = False
    configured = False
    runs_input = False
    """Whether its standard input is a shell script."""
    may_run_input = False
    """Whether its script is known only at run time, and so may be its input or the output of a substitution."""

    def __init__(self) -> None:
        self.paths: list[tuple[str, Word]] = []
        """Each with its role: `path`, `in`, `out`, or `need` for one in `Command.needs`."""
        self.redirected: list[tuple[str, Word]] = []
        """The same for its redirects, which the shell opens before the program changes directory."""
        self.assigned: list[Word] = []
        """The variables that it sets in the shell."""
        self.directories: list[Word] = []
        """Where it goes before it acts, step by step."""
        self.inner: list[Inner] = []
        self.hosts: list[str] = []
        self.needs: list[str] = []
        self.escapes: list[str] = []

    def worsen(self, effect: Effect, reason: str) -> None:
        if SEVERITY[effect] > SEVERITY[self.effect]:
            self.effect, self.reason = effect, reason

    def escape(self, reason: str, effect: Effect = Effect.UNKNOWN) -> None:
        """See `Command.escapes`."""
        self.escapes.append(reason)
        self.worsen(effect, reason)

    def redirect(self, who: str, file: Word) -> None:
        """A redirect in all but name."""
        self.paths.append(("out", file))
        if file.text not in STREAMS:
            self.escapes.append(f"{who} writes {file.text}")

    def connect(self, who: str) -> None:
        self.network = True
        self.worsen(Effect.MUTATING, f"{who} uses the network")

    def doubt(self, reason: str) -> None:
        if self.certain and self.effect is Effect.READ_ONLY:
            self.reason = reason
        self.certain = False
