"""The shell's state between commands: its directory, its exported variables and its functions.

The lists at the top say which variables are harmless, and which can change what a program runs or where it writes.
The functions at the end apply assignments and builtins such as `export` and `set` to the state.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from posixpath import normpath
from typing import NamedTuple

from sandbox.model import Effect
from sandbox.shell.parse.expansion import Expander
from sandbox.shell.parse.syntax import ParsedScript, SyntaxTree
from sandbox.shell.script import UNKNOWN_DIRECTORY, CommandFacts, Word

HARMLESS_VARIABLES = frozenset(
    """
    CI TZ LANG LANGUAGE TERM COLORTERM COLUMNS LINES NO_COLOR FORCE_COLOR CLICOLOR CLICOLOR_FORCE TIME_STYLE BLOCK_SIZE
    LS_COLORS LSCOLORS GREP_COLOR GREP_COLORS JQ_COLORS GCC_COLORS QUOTING_STYLE SOURCE_DATE_EPOCH DEBIAN_FRONTEND
    DEBUG VERBOSE LOG_LEVEL LOGLEVEL DO_NOT_TRACK VIRTUAL_ENV_PROMPT
    CGO_ENABLED GOOS GOARCH GOARM GOAMD64 GO111MODULE GOEXPERIMENT GOMAXPROCS GOGC GOMEMLIMIT GOTRACEBACK
    RUST_BACKTRACE RUST_LIB_BACKTRACE RUST_LOG RUST_TEST_THREADS RUST_MIN_STACK CARGO_TERM_COLOR CARGO_INCREMENTAL
    CARGO_BUILD_JOBS CARGO_NET_OFFLINE
    NODE_ENV NODE_NO_WARNINGS NODE_DISABLE_COLORS NEXT_TELEMETRY_DISABLED TURBO_TELEMETRY_DISABLED RAILS_ENV RACK_ENV
    MIX_ENV DOTNET_CLI_TELEMETRY_OPTOUT DOTNET_NOLOGO
    PYTHONUNBUFFERED PYTHONDONTWRITEBYTECODE PYTHONHASHSEED PYTHONIOENCODING PYTHONUTF8 PYTHONFAULTHANDLER PYTHONDEVMODE
    PYTEST_DISABLE_PLUGIN_AUTOLOAD PY_COLORS PIP_DISABLE_PIP_VERSION_CHECK PIP_NO_INPUT UV_OFFLINE UV_NO_SYNC UV_FROZEN
    OMP_NUM_THREADS MKL_NUM_THREADS OPENBLAS_NUM_THREADS CUDA_VISIBLE_DEVICES TOKENIZERS_PARALLELISM
    GIT_TERMINAL_PROMPT GIT_OPTIONAL_LOCKS GIT_AUTHOR_DATE GIT_COMMITTER_DATE GH_NO_UPDATE_NOTIFIER GH_PROMPT_DISABLED
    LC_ALL LC_COLLATE LC_CTYPE LC_MESSAGES LC_MONETARY LC_NUMERIC LC_TIME
    """.split()  # noqa: SIM905
)

_EVALUATED = frozenset(
    "RANDOM SRANDOM SECONDS OPTIND HISTCMD LINENO BASHPID MAILCHECK PS4 BASH_CMDS BASH_ALIASES".split()  # noqa: SIM905
)

_STEERING = re.compile(
    r"""
    (?:LD|GO|CD|MAN|INFO|LOC|NLS|AWK|AWKLIB|PYTHON|CLASS|C|F|\w+_LIBRARY_|PKG_CONFIG_|GCONV_|NODE_|GEM_|LIBRARY_)?PATH
    | (?:\w+_)?(?:HOME|PAGER|EDITOR|ASKPASS|OPTIONS|OPTS|CONFIG|CONFIG_PATH|CONFIG_FILE|TOKEN|CA_BUNDLE)
    | (?:LD|DYLD|BASH|GIT|GH|XDG|SSH|SSL|NODE|NPM|YARN|PNPM|BUN|PIP|UV|CARGO|RUSTUP|CONDA|PYTEST|GLIBC|SANDBOX)_\w+
    | (?:PYTHON|PERL|RUBY|RUSTC|LESS|npm_config_)\w* | (?i:\w+_proxy)
    | GO(?:ROOT|BIN|ENV|CACHE|MODCACHE|PROXY|TOOLCHAIN|WORK)
    | IFS | ENV | SHELL | SHELLOPTS | BASHOPTS | GLOBIGNORE | EXECIGNORE | POSIXLY_CORRECT | PROMPT_COMMAND
    | PWD | OLDPWD | \w*FLAGS
    | TMPDIR | VISUAL | BROWSER | VIRTUAL_ENV | TEXTDOMAIN(?:DIR)? | HISTFILE | CC | CXX | TAPE | GZIP | UNZIP | MAGIC
    """,
    re.VERBOSE,
)
_TOOLCHAIN = re.compile(r"GO[A-Z]+|(?:PYTHON|RUSTC|CARGO_|RUSTUP_|NODE_|NPM_|UV_|PIP_|JAVA_)\w*|VIRTUAL_ENV|CLASSPATH")

MAX_PATH = 4096
MAX_OTHERS = 8
_CLIMBS_BACK = re.compile(r"(?:^|/)(?!\.\.?/)[^/]+/+(?:\./+)*\.\.(?:/|$)")
ANY_DIRECTORY: frozenset[str | None] = frozenset({None})

_PLAIN_ARITHMETIC = re.compile(
    r"(?:[\s\d+\-*/%()<>=!&|^~?:,;\"]|\$[?#$]|\$\{#\w+(?:\[[@*]\])?\}|0[xX][\da-fA-F]+|(?!))*+"
)
_COMMAND_IN_SUBSCRIPT = re.compile(r"\w\[[^\]]{0,200}(?:\$\(|`)")
_DECLARED = re.compile(r"([A-Za-z_]\w*+)(?:\[(.*?)\])?(?:(\+?=)(.*))?", re.ASCII | re.DOTALL)
_SET_FLAGS = re.compile(r"[-+][euxvfCETnbhm]*o?")
_SET_OPTIONS = frozenset({"errexit", "nounset", "pipefail", "xtrace", "verbose", "noglob", "noclobber", "errtrace"})
_SHOPT_OPTIONS = frozenset({"globstar", "nullglob", "dotglob", "failglob", "nocasematch", "inherit_errexit", "extglob"})
MAX_VARIABLES = 200


def is_harmless_variable(name: str) -> bool:
    return name in HARMLESS_VARIABLES


def is_steering_variable(name: str) -> bool:
    """Whether bash or common programs act on it, or a lane may export it. Even a plain assignment to it matters."""
    return name not in HARMLESS_VARIABLES and _STEERING.fullmatch(name) is not None


def is_toolchain_variable(name: str) -> bool:
    """Whether it steers a language's tools, but not the likes of `grep`."""
    return _TOOLCHAIN.fullmatch(name) is not None


def is_evaluated_variable(name: str) -> bool:
    """Whether bash evaluates what is assigned to it, or looks up commands in it."""
    return name in _EVALUATED


class ShellState(NamedTuple):
    """What earlier commands have left behind for the next one."""

    cwd: str | None
    """Where the shell is if every `cd` ran and worked."""
    other_cwds: frozenset[str | None] = frozenset()
    """Where else it may be. None stands for anywhere."""
    previous: str | None = None
    """Where `cd -` goes."""
    variables: tuple[str, ...] = ()
    functions: Mapping[str, tuple[SyntaxTree, ParsedScript]] = {}
    exports_all: bool = False
    unclear_after: str = ""
    """The command after which names may no longer mean what they seem to."""

    def moved(self, directory: Word) -> ShellState:
        """The state after a change of directory that worked."""
        if len(directory.text) + len(self.cwd or "") > MAX_PATH:
            return self._replace(cwd=None, other_cwds=ANY_DIRECTORY, previous=self.cwd)
        if not directory.known:
            guess = directory.guess if directory.guess.startswith("/tmp") else None
            return self._replace(cwd=guess and absolute_path(guess, None), other_cwds=ANY_DIRECTORY, previous=self.cwd)
        other_cwds = (
            frozenset()
            if directory.text.startswith("/")
            else {absolute_path(directory.text, at) for at in self.other_cwds}
        )
        return self._replace(
            cwd=absolute_path(directory.text, self.cwd), other_cwds=frozenset(other_cwds), previous=self.cwd
        )

    def or_else(self, other_cwds: frozenset[str | None]) -> ShellState:
        """The state if the shell may also be in these directories, as after a `cd` that may have failed."""
        joined = (self.other_cwds | other_cwds) - {self.cwd}
        return self._replace(other_cwds=joined if len(joined) <= MAX_OTHERS else ANY_DIRECTORY)

    def exporting(self, *names: str) -> ShellState:
        return self._replace(variables=tuple(dict.fromkeys(self.variables + names))) if names else self


def absolute_path(path: str, cwd: str | None) -> str | None:
    """The normalised path. None if it is relative and the directory is not known."""
    if not path.startswith("/"):
        if cwd is None:
            return None
        path = f"{cwd}/{path}"
    if "/." in path or "//" in path or path.endswith("/"):
        return normpath("/" + path.lstrip("/"))
    return path


def climbs_back(path: str) -> bool:
    """Whether it has a `name/..`, which leads elsewhere than it seems to if `name` is a link."""
    return ".." in path and _CLIMBS_BACK.search(path) is not None


# Builtins that change the state


def note_arithmetic(text: str, facts: CommandFacts, expander: Expander) -> None:
    """Record the risk in arithmetic: bash evaluates each variable in it, and a value such as `a[$(x)]` runs x."""
    if _PLAIN_ARITHMETIC.fullmatch(text):
        return
    facts.doubt("bash evaluates a value that is known only at run time")
    names = set(re.findall(r"[A-Za-z_]\w*", text))
    shown = [text, *(expander.guesses.get(name, "") for name in names)]
    if any(map(_COMMAND_IN_SUBSCRIPT.search, shown)):
        facts.worsen(Effect.UNKNOWN, "bash evaluates a subscript that holds a command")
        facts.opaque = True


def assign(name: str, value: str | None, state: ShellState, facts: CommandFacts, expander: Expander) -> ShellState:
    """The state after a variable is set or unset without `export`."""
    expander.remember(name, value or "1")
    if is_evaluated_variable(name):
        facts.doubt(f"bash acts on what is assigned to {name}")
        if name.startswith("BASH_") or not (value or "").isdigit():
            facts.worsen(Effect.UNKNOWN, facts.reason)
            return state._replace(unclear_after=name)
    return export_variable(name, state) if state.exports_all or is_steering_variable(name) else state


def export_variable(name: str, state: ShellState) -> ShellState:
    return state.exporting(name) if len(state.variables) < MAX_VARIABLES else state._replace(unclear_after="export")


def assign_word(
    word: Word, state: ShellState, facts: CommandFacts, expander: Expander, *, exported: bool = False
) -> ShellState:
    """Like `assign`, for an argument that names the variable, such as `x`, `x[1]` or `x=1`."""
    match = _DECLARED.fullmatch(word.text)
    if not match or (not word.known and (word.many or not word.prefix.startswith(word.text[: match.end(3)]))):
        if not word.known or "[" in word.text:
            note_arithmetic(word.likely + " name", facts, expander)
            return state._replace(unclear_after=word.text)
        return state
    if match[2] is not None:
        note_arithmetic(match[2], facts, expander)
        if "$(" in match[2] or "`" in match[2]:
            note_arithmetic(word.text, facts, expander)
    state = assign(match[1], word.likely.partition("=")[2] if match[3] else None, state, facts, expander)
    return export_variable(match[1], state) if exported else state


def declare(words: Sequence[Word], state: ShellState, facts: CommandFacts, expander: Expander) -> ShellState:
    name = words[0].text
    letters = "".join(word.text[1:] for word in words[1:] if word.known and word.text.startswith(("-", "+")))
    if set(letters) - set("-aAfFgprx" + ("n" if name == "export" else "")):
        facts.doubt(f"{name} -{letters} changes what later assignments do")
        state = state._replace(unclear_after=f"{name} -{letters}")
    for word in words[1:]:
        if word.known and word.text.startswith(("-", "+")):
            continue
        value = word.text.partition("=")[2]
        if word.many and value.startswith("(") and word.text.partition("=")[0].isidentifier():
            word = Word(word.text.partition("=")[0])  # an array, whose words have been read already
        elif value.startswith("(") or (not word.known and (name != "export" or letters)):
            note_arithmetic(
                f"a[{value}]" if word.known else "value", facts, expander
            )  # it may be read again, as an array
        state = assign_word(word, state, facts, expander, exported=name == "export" or "x" in letters)
    return state


def set_options(words: Sequence[Word], state: ShellState, facts: CommandFacts, expander: Expander) -> ShellState:
    for before, word in itertools.pairwise(words):
        if word.known and word.text in ("--", "-"):
            break
        is_option = before is not words[0] and before.text.endswith("o")
        if word.known and (word.text == "allexport" if is_option else word.text in ("-a", "+a")):
            state = state._replace(exports_all=True)
        elif not word.known or not (word.text in _SET_OPTIONS if is_option else _SET_FLAGS.fullmatch(word.text)):
            if word.known and not is_option and not word.text.startswith(("-", "+")):
                break
            return state._replace(unclear_after=f"set {word.text}")
    return state


def shell_options(words: Sequence[Word], state: ShellState, facts: CommandFacts, expander: Expander) -> ShellState:
    texts = {word.text for word in words[1:]}
    if "extglob" in texts or not texts - {"-s", "-u", "-q", "-p"} <= _SHOPT_OPTIONS:
        return state._replace(unclear_after="shopt")
    return state


def redefine_name(words: Sequence[Word], state: ShellState, facts: CommandFacts, expander: Expander) -> ShellState:
    """`alias`, `hash` and `enable` can give a name another meaning."""
    name = words[0].text
    for word in words[1:]:
        if not word.known or name == "enable" or "=" in word.text or re.match(r"-\w*p", word.text):
            facts.worsen(Effect.UNKNOWN, f"{name} changes what a name runs")
            return state._replace(unclear_after=name)
    return state


def let(words: Sequence[Word], state: ShellState, facts: CommandFacts, expander: Expander) -> ShellState:
    for word in words[1:]:
        note_arithmetic(word.text if word.known else f"{word.text} value", facts, expander)
    return state


def cd_destination(words: Sequence[Word], state: ShellState, home: str | None) -> Word:
    """Where `cd`, `pushd` or `popd` goes."""
    name = words[0].text
    operands = [word for word in words[1:] if word.text not in ("--", "-L")]
    if not operands:
        return Word(home) if name == "cd" and home and "HOME" not in state.variables else UNKNOWN_DIRECTORY
    if len(operands) > 1 or name == "popd" or "CDPATH" in state.variables or operands[0].text[:1] in ("+", "-"):
        if operands[0].text == "-" and state.previous:
            return Word(state.previous, False, guess=state.previous)
        return UNKNOWN_DIRECTORY
    return operands[0] if operands[0].text else Word(".")


DECLARATIONS = frozenset({"export", "declare", "typeset", "local", "readonly"})
CHANGES_DIRECTORY = frozenset({"cd", "pushd", "popd"})

BUILTINS: dict[str, Callable[[Sequence[Word], ShellState, CommandFacts, Expander], ShellState]] = {
    **dict.fromkeys(DECLARATIONS, declare),
    **dict.fromkeys(("alias", "hash", "enable"), redefine_name),
    "set": set_options,
    "shopt": shell_options,
    "let": let,
}
