"""Guesses what a command may start besides what its row shows: by a launcher, a git alias or text fed to a shell.

The guesses end up in `Command.may_run`. Only deny and ask rules look there, so a wrong guess allows nothing and changes
no effect.

Each entry of `LAUNCHERS` is a pattern for a command's words. Flags and `NAME=value` words may stand anywhere in it, and
a flag that the program's row does not list is tried both with a value and without. So a pattern need not list flags.

    exec|x      one of these words
    !rm|link    the next word is none of these
    _           any one word that is no flag
    *           any number of words
    COMMAND     the remaining words are a command, or a shell script if the first holds blanks or operators
    ITSELF      the remaining words are given to the same program again
    INPUT       no word is left, and the program runs its input as a shell script
"""

from __future__ import annotations

import functools
import itertools
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence

from sandbox.shell.programs.rows import Flag, find_row
from sandbox.shell.script import Command, Word

_ARCHITECTURES = "setarch|linux32|linux64|i386|x86_64|uname26"
_SHELL_BY_DEFAULT = "unshare|nsenter|fakeroot|fakeroot-sysv|fakeroot-tcp|sudo|doas|pkexec|systemd-run|firejail|proot"
_VERSION_MANAGERS = "pyenv|rbenv|nodenv|goenv|jenv|plenv|phpenv|luaenv|asdf"
_NOT_A_PACKAGE = "!rm|link|unlink|ls|env|patch|install|test|init|info|login|help|set|config|version|which"
"""Subcommands of pnpm, yarn and bun that are also the names of programs."""

LAUNCHERS = (
    # coreutils, util-linux, shadow and debianutils
    "env|nice|nohup|stdbuf|ionice|setsid|time|chrt|choom|uclampset|prlimit|setpriv|setpgid|runcon|enosys COMMAND",
    "timeout|chroot|chrt|taskset|flock|runcon|sg|logsave|faketime|setlock _ COMMAND",
    f"{_ARCHITECTURES}|{_SHELL_BY_DEFAULT} COMMAND",
    f"{_ARCHITECTURES}|{_SHELL_BY_DEFAULT}|su|script|newgrp|parallel|batch INPUT",
    "setarch _ COMMAND",
    "setarch|chroot|su|runuser|sg|newgrp|script _ INPUT",
    "at * INPUT",
    "source|. _ INPUT",
    "runuser * -u|--user _ COMMAND",
    "su|runuser|scriptlive|capsh * -c|--command|--session-command COMMAND",
    "coresched|pipesz|schroot * -- COMMAND",
    "switch_root _ COMMAND",
    # moreutils
    "chronic|ifne|zrun COMMAND",
    "lckdo _ COMMAND",
    "pee|mispipe|concurrently * COMMAND",
    # Sessions, tracers and other tools of a distribution
    "strace|ltrace|valgrind|heaptrack|catchsegv|eatmydata|fakechroot|nocache|numactl|cpulimit|trickle COMMAND",
    "ssh-agent|dbus-run-session|dbus-launch|xvfb-run|systemd-cat|systemd-inhibit|aa-exec|cgexec COMMAND",
    "torsocks|proxychains|proxychains4|rlwrap|sshpass|unbuffer|daemonize|dumb-init|tini|caffeinate|retry COMMAND",
    "ccache|sccache|distcc|bear|scan-build|entr|watchexec|run-one|annotate-output|toybox|sem COMMAND",
    "gosu|su-exec|setuidgid|envdir _ COMMAND",
    "bwrap|rr|lldb * -- COMMAND",
    "gdb * --args COMMAND",
    "perf stat|record|trace COMMAND",
    "ip netns|vrf exec _ COMMAND",
    "tmux new|new-session|new-window|neww|split-window|splitw|run-shell|run|send-keys|send COMMAND",
    "screen COMMAND",
    "csh|tcsh|nix-shell * -c|--run|--command COMMAND",
    "nix develop|shell * -c|--command COMMAND",
    "git for-each-repo ITSELF",
    # JavaScript
    "corepack|npx|pnpx|pnx|bunx|cross-env|cross-env-shell|env-cmd|dotenv|nyc|c8 COMMAND",
    "npm|pnpm|yarn|bun exec|x|dlx COMMAND",
    "npm explore _ COMMAND",
    f"pnpm|yarn|bun {_NOT_A_PACKAGE} COMMAND",
    "pnpm|yarn|bun run COMMAND",
    "pnpm recursive|multi|m ITSELF",
    "yarn workspace _ ITSELF",
    "yarn workspaces foreach ITSELF",
    "yarn workspaces ITSELF",
    "yarn npm ITSELF",
    "lerna|nx exec COMMAND",
    "nodemon * -x|--exec COMMAND",
    # Python
    "python|pypy -m COMMAND",
    "coverage run -m COMMAND",
    "uv|poetry|pipenv|pdm|rye|pixi|hatch|pipx|conda|mamba|micromamba run COMMAND",
    "uv tool run|uvx COMMAND",
    "uvx COMMAND",
    "pixi|tox exec COMMAND",
    "hatch env run COMMAND",
    "poetry|pipenv|pixi|hatch shell INPUT",
    # Rust, Go, Ruby and others
    "rustup run _ COMMAND",
    "cargo watch * -s|--shell|-- COMMAND",
    "cargo watch * -x|--exec ITSELF",
    "cargo hack|llvm-cov|miri ITSELF",
    "go run|tool COMMAND",
    "go run|test|build|vet|install * -exec|-toolexec COMMAND",
    "bundle|bundler|gem|composer|opam|cabal|stack|carton exec|exe|ex|e COMMAND",
    "dotnet tool run COMMAND",
    "xcrun COMMAND",
    # Version and environment managers
    f"{_VERSION_MANAGERS}|nvm|fnm|perlbrew exec COMMAND",
    "asdf env _ COMMAND",
    "nvm|n|direnv exec _ COMMAND",
    "volta|devbox|op|doppler|infisical|dotenvx run COMMAND",
    "mise|rtx exec|x * --|-c|--command COMMAND",
    "rvm * do|exec COMMAND",
    "chruby-exec * -- COMMAND",
    "aws-vault exec _ COMMAND",
)

MAX_COMBINATIONS = 64
"""How many combinations of `parallel`'s `:::` lists are tried. Each argument is also tried by itself."""
MAX_PRINTED = 1 << 20
"""Characters that a format of `printf` may repeat to. Past that, the format and each argument count as a line."""
MAX_ALIAS = 1 << 16
"""Characters of a git alias whose quotes are read. A longer one is split at blanks."""

Guess = tuple[Word, ...] | Word
"""A command's words, or a shell script."""
GitAliases = tuple[tuple[str, str], ...]
"""Names with what they stand for. A name may occur more than once."""

_AS_SUBCOMMAND = re.compile(r"(git|cargo|docker|podman)-(.+)")
_PACKAGE = re.compile(r"(?:npm:)?(@?[^@=]+)(?:@|==).*")
_ASSIGNMENT = re.compile(r"\w+=(?!=)")
_SHELL_SYNTAX = re.compile(r"[\s;&|]")
_SOURCE = re.compile(r"::::?\+?")
_REPLACEMENT = re.compile(r"\{\d*[./]*\}")
_CONVERSION = re.compile(r"%[-+ #\d.]*[a-zA-Z]")
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|(0?[0-7]{3})|([nt]))")


def launched_commands(words: tuple[Word, ...]) -> Iterator[Guess]:
    """The commands and scripts that these words may start."""
    program = words[0].text.rpartition("/")[2]
    if not words[0].known:
        if program != words[0].text and re.fullmatch(r"[\w.+-]+", program):
            yield (Word(program), *words[1:])  # `$(git --exec-path)/git-push`
        return
    if match := _AS_SUBCOMMAND.fullmatch(program):
        yield (Word(match[1]), Word(match[2]), *words[1:])
    if program == "parallel":
        yield from _parallel(words)
    for kind, start in _matches(program, words):
        if start == len(words) or kind == "INPUT":
            continue
        first, rest = words[start], words[start + 1 :]
        if kind == "ITSELF":
            yield (words[0], *(map(Word, first.text.split()) if first.known else [first]), *rest)
        elif _SHELL_SYNTAX.search(first.text):
            yield Word(" ".join(word.text for word in (first, *rest)))
        elif first.known and (package := _PACKAGE.fullmatch(first.text)):
            yield (Word(package[1]), *rest)
        else:
            yield (first, *rest)


def launches_input(program: str, words: tuple[Word, ...]) -> bool:
    """Whether the command may run its input as a shell script, as `su` and `at` do."""
    if program in ("source", ".") and len(words) > 1 and words[1].known and not words[1].text.startswith("/dev/"):
        return False
    return ("INPUT", len(words)) in _matches(program, words)


@functools.cache
def _patterns() -> dict[str, list[list[str]]]:
    found: dict[str, list[list[str]]] = {}
    for programs, *pattern in map(str.split, LAUNCHERS):
        for program in programs.split("|"):
            found.setdefault(program, []).append(pattern)
    return found


def _matches(program: str, words: tuple[Word, ...]) -> Iterator[tuple[str, int]]:
    """For each way that a pattern fits the words: its last term, and the index at which that term stands."""
    row = find_row(program)
    name = row.name if row else program
    for *terms, kind in _patterns().get(name, ()):
        flags = dict(row.flags) if row else {}
        path, positions = name, {1}
        for term in terms:
            if not positions:
                break
            positions = _step(term, words, _past_flags(words, positions, flags))
            if positions and (child := find_row(f"{path} {words[min(positions) - 1].text}")):
                path, flags = child.name, flags | child.flags
        for position in sorted(_past_flags(words, positions, flags)):
            if position == len(words) or not _is_flag(words[position]):
                yield kind, position


def _step(term: str, words: tuple[Word, ...], positions: set[int]) -> set[int]:
    """Where the words can go on after one term of a pattern, given where that term can start."""
    if term == "*":
        return set(range(min(positions), len(words) + 1))
    present = [position for position in positions if position < len(words)]
    if term == "_":
        return {position + 1 for position in present if not _is_flag(words[position])}
    choices = term.removeprefix("!").split("|")
    if term.startswith("!"):
        return {at for at in present if words[at].text not in choices and not _is_flag(words[at])}
    return {position + 1 for position in present if words[position].text in choices}


def _is_flag(word: Word) -> bool:
    return word.text.startswith(("-", "+")) or _ASSIGNMENT.match(word.text) is not None


def _past_flags(words: tuple[Word, ...], starts: Iterable[int], flags: dict[str, Flag]) -> set[int]:
    """The given positions, and all that can be reached from them by stepping over flags and their values."""
    reached: set[int] = set()
    pending = list(starts)
    while pending:
        position = pending.pop()
        if position in reached or position > len(words):
            continue
        reached.add(position)
        if position == len(words) or not _is_flag(words[position]):
            continue
        text = words[position].text
        if flag := flags.get(text):
            pending.append(position + (2 if flag.role and not flag.optional else 1))
        elif "=" in text or not text.lstrip("-") or text.startswith("+"):
            pending.append(position + 1)
        else:
            pending += (position + 1, position + 2)
    return reached


def _parallel(words: tuple[Word, ...]) -> Iterator[Word]:
    """`parallel COMMAND ::: ARGUMENTS` gives a shell one line for each argument. moreutils' version writes `--`."""
    texts = [word.text for word in words]
    cuts = [index for index, text in enumerate(texts) if _SOURCE.fullmatch(text)]
    if not cuts and "--" in texts:
        cuts = [texts.index("--")]
    sources = [texts[start + 1 : end] for start, end in itertools.pairwise([*cuts, len(texts)])]
    lines = [[text] for source in sources for text in source] or [['"$input"']]
    if len(sources) > 1:
        lines += map(list, itertools.islice(itertools.product(*sources), MAX_COMBINATIONS))
    head = words[: cuts[0]] if cuts else words
    for start in sorted(_past_flags(head, [1], {})):
        if start < len(head) and _is_flag(head[start]):
            continue
        template = " ".join(texts[start : len(head)])
        for line in lines:
            yield Word(_filled(template, _REPLACEMENT, line) if "{" in template else " ".join([template, *line]))


def _filled(template: str, placeholder: re.Pattern[str], values: Iterable[str]) -> str:
    remaining = iter(values)
    return placeholder.sub(lambda _: next(remaining, ""), template)


def printed_text(command: Command) -> Iterator[Word]:
    """The literal text that a command prints or is given as input, each piece as a script."""
    for redirect in command.redirects:
        if redirect.operator in ("<<", "<<<"):
            yield Word(redirect.target.text)
    if command.program not in ("echo", "printf", "yes"):
        return
    texts = list(itertools.dropwhile(lambda text: text.startswith("-"), (word.text for word in command.words[1:])))
    if command.program == "printf" and texts and (count := len(_CONVERSION.findall(texts[0]))):
        rounds = range(1, max(len(texts), 2), count)
        length = len(texts[0]) * len(rounds)
        pieces = (_filled(texts[0], _CONVERSION, texts[start : start + count]) for start in rounds)
        text = "".join(pieces) if length <= MAX_PRINTED else "\n".join(texts)
    else:
        text = " ".join(texts)
    yield Word(_ESCAPE.sub(_unescaped, text))


def _unescaped(escape: re.Match[str]) -> str:
    if escape[3]:
        return "\n" if escape[3] == "n" else "\t"
    return chr(int(escape[1], 16) if escape[1] else int(escape[2], 8))


def unknown_git_subcommand(command: Command) -> str:
    """The name that git would look up among its aliases, if the command has one."""
    if command.program != "git" or command.subcommand is None:
        return ""
    name = command.words[command.subcommand].text
    return "" if find_row(f"git {name}") else name.lower()


def defined_git_aliases(words: Sequence[Word]) -> GitAliases:
    """Those that a git command sets, by `-c alias.p=push` or `config alias.p push`."""
    found = []
    for word, following in itertools.pairwise([*words, Word("")]):
        key, equals, value = word.text.partition("=")
        if key.lower().startswith("alias."):
            found.append((key.lower().removeprefix("alias."), value if equals else following.text))
    return tuple(found)


def expanded_git_alias(command: Command, value: str) -> Guess:
    """The command with `value` in the place of its subcommand. A value that starts with `!` is a shell script."""
    assert command.subcommand is not None
    arguments = command.words[command.subcommand + 1 :]
    if value.startswith("!"):
        return Word(" ".join([value[1:], *(shlex.quote(word.text) if word.known else '"$1"' for word in arguments)]))
    try:
        replacement = shlex.split(value) if len(value) <= MAX_ALIAS else value.split()
    except ValueError:
        replacement = value.split()
    return (*command.words[: command.subcommand], *map(Word, replacement), *arguments)
