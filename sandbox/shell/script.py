"""The values that describe a script: `Script`, `Command`, `Word` and `Redirect`, which `analyse` returns.

They are named tuples because a verdict makes dozens of them, and a frozen dataclass costs five times as much to build.
`CommandFacts`, at the end, is the draft from which a `Command` is made. It stays inside this package.
"""

from __future__ import annotations

from typing import NamedTuple

from sandbox.model import SEVERITY, Effect


class Word(NamedTuple):
    """One argument, after quote removal and after braces, `~` and `$HOME` are expanded."""

    text: str
    """Parts that are known only at run time stand as they were written."""
    known: bool = True
    """Whether bash passes exactly `text`, as exactly one argument."""
    prefix: str = ""
    """For a word that is not known: every argument that it becomes starts with this. Empty: it can be anything."""
    suffix: str = ""
    """Likewise, every argument that it becomes ends with this."""
    many: bool = False
    """Whether it can become no argument, or several."""
    glob: bool = False
    """Whether `text` is a file name pattern, and nothing else about the word is unknown."""
    guess: str = ""
    """For a word that is not known, a likely value. It may choose the read lane for a call, but it proves nothing."""

    @property
    def likely(self) -> str:
        return self.text if self.known else self.guess

    def could_be(self, text: str) -> bool:
        """Whether `text` may be among the arguments that this word becomes."""
        if self.known:
            return text == self.text
        return text.startswith(self.prefix) and text.endswith(self.suffix)

    @property
    def could_be_flag(self) -> bool:
        return self.text.startswith("-") if self.known else self.prefix[:1] in ("", "-")


class Redirect(NamedTuple):
    operator: str
    """Without its descriptor: `<`, `>`, `>>`, `>|`, `&>`, `&>>`, `<>`, `>&`, `<&`, `<<` or `<<<`."""
    target: Word
    """For `<<`, the body of the heredoc."""
    writes: bool = False
    """Whether it opens a file for writing. /dev/null, the standard streams and descriptors are not files."""


class Command(NamedTuple):
    """One simple command. Paths are absolute and normalised, but links in them are not resolved.

    A path that comes from a pattern keeps the pattern (`/ws/src/*.py`).
    """

    words: tuple[Word, ...]
    """Empty for a bare assignment or redirect."""
    text: str
    span: tuple[int, int]
    """Where it stands in the script. Inside `bash -c`, `eval` or backticks, where the enclosing text stands."""
    effect: Effect
    """Of the program, its redirects and its variables together."""
    reason: str
    """Why, as a short phrase such as `sort -o writes a file`."""
    program: str = ""
    """The last component of the first word. Empty if there is none, or it is known only at run time."""
    certain: bool = True
    """False if the effect holds only as far as the text shows.

    A word known at run time could be a writing flag (`find $dir`), a script (`sed -n "${n}p"`) or an expression that
    bash evaluates, or the command writes in /tmp, where a link may lead anywhere. The read lane makes that safe; the
    write lane does not. `cat $f` is certain: no argument makes cat write.
    """
    opaque: bool = False
    """Whether the words may not say what runs: the program is named at run time (`$tool x`, `eval "$x"`, `... | sh`),
    or an earlier command changed what names mean (a function, `alias`, `hash -p`). No allow rule covers it, and
    no deny rule can be ruled out."""
    wrapper: bool = False
    """Whether it only runs other commands, which follow it in `Script.commands` (`timeout 5 x`, `bash -c 'x'`, the call
    of a function). Its effect is its own: read-only, unless a redirect, flag or variable of its own says otherwise."""
    parent: int | None = None
    """The index in `Script.commands` of the command that runs this one: a wrapper, `find -exec`, `sudo`, `uv run`."""
    subcommand: int | None = None
    """For a program known to have subcommands, the index in `words` of the first word after its global options."""
    cwd: str | None = None
    """Where it runs, `git -C` and the like included. None if that is known only at run time."""
    variables: tuple[str, ...] = ()
    """Variables that the script puts in its environment: before it, by `env`, or by an earlier `export`; also an
    earlier plain assignment to a name that may already be exported (PATH). Compare with `is_harmless_variable`."""
    redirects: tuple[Redirect, ...] = ()
    """Its own. Those of a compound command (`done > f`) are a command of their own, with no words."""
    names: tuple[str, ...] = ()
    """Every argument, flag value and redirect that may be a path. Patterns, scripts and messages are left out where
    the program is known. Includes `reads` and `writes`."""
    reads: tuple[str, ...] = ()
    """Files whose content it is known to read: `cat f` and `< f`, not `ls f`."""
    writes: tuple[str, ...] = ()
    """Paths that it is known to create, change or remove, those in /tmp included."""
    unplaced: bool = False
    """Whether it names a path that `names` lacks, because the word or the directory is known only at run time."""
    network: bool = False
    hosts: tuple[str, ...] = ()
    """Hosts that its words name, in lower case and without a port."""
    connects: bool = False
    """Whether it is a client of some server, on the network or on the loopback."""
    client: bool = False
    """Whether it is `local` only in that it connects to a port on the loopback, as it can in any lane."""
    writes_unnamed: bool = False
    """Whether it is known to change files that `writes` lacks, as `curl -O` and `tar -x` do."""
    git_state: bool = False
    """Whether it changes git's index, refs or configuration. A repository in the sandbox's own /tmp does not count."""
    local: bool = False
    """Whether it starts or touches a background job, a process or a service on the loopback: `x &`, `kill`, `ps`,
    `curl localhost`. Only the write lane has those. Merely listing them (`ps`, `lsof`) is read-only."""
    background: bool = False
    """Whether its shell leaves it running: `x &` with no `wait`."""
    needs: tuple[str, ...] = ()
    """Usually protected paths that it must write to succeed, such as `.git/config` for `git push -u`. Those of an
    existing repository are given relative to its root; `git init` and `git clone` give an absolute `.git`."""
    escapes: tuple[str, ...] = ()
    """How its arguments take it beyond the program's ordinary use, each as a short phrase: they name code for it to run
    (`rg --pre`, `git -c`, awk's `system`) or make a reader overwrite or delete files (`git log --output`). An allow
    rule covers these only by spelling them out."""
    may_run: tuple[Command, ...] = ()
    """What it may start besides the commands that name it as their `parent`: through a launcher, a git alias or text
    that is piped to it. These are guesses, for deny and ask rules only."""


class Script(NamedTuple):
    commands: tuple[Command, ...]
    """Every simple command, wherever it is nested. A substitution comes before the command that uses it."""
    effect: Effect
    """The worst among the commands: unknown, then mutating. Unknown if the script is not complete."""
    complete: bool = True
    """Whether every character was accounted for. If not, `commands` holds what was understood all the same."""
    problem: str = ""
    """Why it is not complete."""
    too_big: bool = False
    """Whether the problem is that it is past a limit on size or nesting, so that the rest was not read at all."""
    expands_elsewhere: bool = False
    """Whether it expands something that is no command's word: in `for`, `case`, `select` or an assignment."""

    @property
    def certain(self) -> bool:
        return self.complete and all(command.certain for command in self.commands)


STREAMS = frozenset({"/dev/null", "/dev/stdout", "/dev/stderr", "/dev/fd/1", "/dev/fd/2", "/dev/tty"})
UNKNOWN_DIRECTORY = Word("", False)
"""A directory that is known only at run time."""


class InnerCommand(NamedTuple):
    """Something that a program runs: a command's words, or a shell script."""

    what: tuple[Word, ...] | Word
    variables: tuple[str, ...] = ()
    directory: Word | None = None
    same_shell: bool = False
    """Whether a `cd` or an assignment in it outlasts it."""
    in_project: bool = False
    """Whether the project's environment decides what its name means."""


class CommandFacts:
    """What has been found out so far about one command. Fields with no docstring mean what they do in `Command`."""

    # Most commands keep these defaults, and class attributes cost nothing to make.
    effect = Effect.READ_ONLY
    reason = ""
    certain = True
    opaque = False
    wrapper = False
    subcommand: int | None = None
    network = False
    connects = False
    client = False
    writes_unnamed = False
    git_state = False
    local = False
    configured = False
    """Whether it obeys settings that it finds from its directory, as git does."""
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
        self.inner: list[InnerCommand] = []
        self.hosts: list[str] = []
        self.needs: list[str] = []
        self.escapes: list[str] = []

    def worsen(self, effect: Effect, reason: str) -> None:
        """Take on an effect if it is more severe than the present one."""
        if SEVERITY[effect] > SEVERITY[self.effect]:
            self.effect, self.reason = effect, reason

    def escape(self, reason: str, effect: Effect = Effect.UNKNOWN) -> None:
        """Record that an argument takes the program beyond its ordinary use. See `Command.escapes`."""
        self.escapes.append(reason)
        self.worsen(effect, reason)

    def redirect(self, who: str, file: Word) -> None:
        """Record a file that the program writes as a redirect would, as sed's `w` does."""
        self.paths.append(("out", file))
        if file.text not in STREAMS:
            self.escapes.append(f"{who} writes {file.text}")

    def connect(self, who: str) -> None:
        self.network = self.connects = True
        self.worsen(Effect.MUTATING, f"{who} uses the network")

    def doubt(self, reason: str) -> None:
        """Keep the effect, but mark it as not certain. See `Command.certain`."""
        if self.certain and self.effect is Effect.READ_ONLY:
            self.reason = reason
        self.certain = False
