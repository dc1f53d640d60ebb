"""Which of some paths a command may have tried to open, going by its text.

`hints.py` uses this to tell the model that a hidden file may be missing from a result. It enforces nothing, so a wrong
guess costs only a missing or a needless note.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise

from sandbox import shell
from sandbox.fs.globs import shell_matches
from sandbox.fs.paths import parents, within
from sandbox.model import Effect

_NAMES_ONLY = frozenset(
    {"ls", "echo", "printf", "basename", "dirname", "realpath", "readlink", "cd", "pushd", "find", "tree", "which"}
)
_TESTS = frozenset({"test", "[", "[["})
_GREPS = frozenset({"grep", "egrep", "fgrep", "rgrep"})
_SEARCHERS = frozenset({"rg", "ag", "ack"})
_ALWAYS_RECURSIVE = frozenset({"tar", "rsync", "7z", "rgrep"})
_RECURSING = _GREPS | _SEARCHERS | _ALWAYS_RECURSIVE | {"cp", "zip", "diff", "find", "tree", "du", "ls"}
_RECURSIVE_BY_FLAG = re.compile(r"-[a-zA-Z]*[rRa][a-zA-Z]*|--(dereference-)?recursive|--archive")
_GREP_RECURSIVE = re.compile(r"-[a-zA-Z]*[rR][a-zA-Z]*|--(dereference-)?recursive")
_TOKEN = re.compile(r"[\w.*?\[\]/@+-]+")
_GLOB = re.compile(r"[*?\[]")


def possibly_opened(
    script: shell.Script, text: str, cwd: str, paths: Collection[str], resolve: Callable[[str], str]
) -> set[str]:
    """Those of `paths` that the script names."""
    found: set[str] = set()
    commands = [command for command in script.commands if not command.wrapper or command.redirects]
    for command in commands:
        names = _resolved_names(command, resolve)
        if command.program in _TESTS and command.cwd:
            names = [os.path.normpath(os.path.join(command.cwd, word.text)) for word in command.words]
        if _opens_what_it_names(command):
            found.update(_named_among(names, paths))
        elif command.program in ("ls", "find", "tree", "cd"):
            found.update(filter(os.path.isdir, _named_among(names, paths)))
    if not script.complete or any(_opens_unknown_paths(command) for command in commands):
        tokens = {token for token in _TOKEN.findall(text) if "." in token or "/" in token or "_" in token}
        names = [os.path.normpath(os.path.join(cwd, token)) for token in tokens]
        found.update(_named_among(names, paths), (path for path in paths if os.path.basename(path) in tokens))
    return found


def walked_into(
    script: shell.Script, paths: Collection[str], resolve: Callable[[str], str], ignored: Callable[[str], bool]
) -> set[str]:
    """Those of `paths` that the script comes to in a folder. `ignored` tells whether .gitignore covers a path."""
    return {
        path
        for command in script.commands
        if command.program in _RECURSING
        for path in _met_by_recursion(command, script, _resolved_names(command, resolve), paths, ignored)
    }


def _resolved_names(command: shell.Command, resolve: Callable[[str], str]) -> list[str]:
    return [name if _GLOB.search(name) else resolve(name) for name in command.names]


def _opens_what_it_names(command: shell.Command) -> bool:
    if command.program in _TESTS:
        return any(word.text in ("-r", "-w", "-s") for word in command.words)
    return command.program not in _NAMES_ONLY or bool(command.reads or command.writes)


def _opens_unknown_paths(command: shell.Command) -> bool:
    return command.effect is Effect.UNKNOWN or (command.unplaced and _opens_what_it_names(command))


def _named_among(names: list[str], paths: Collection[str]) -> list[str]:
    """The paths that one of the names leads into."""
    spelled = {step for name in names for step in (name, *parents(name))}
    patterns = set(filter(_GLOB.search, names))
    return [path for path in paths if path in spelled or any(_leads_into(pattern, path) for pattern in patterns)]


def _leads_into(name: str, path: str) -> bool:
    """Whether a path or a pattern of the shell's may stand for `path`, or for something in it."""
    if not _GLOB.search(name):
        return within(name, path)
    patterns, parts = name.split("/"), path.split("/")
    return len(patterns) >= len(parts) and all(
        part == pattern or ((pattern.startswith(".") or not part.startswith(".")) and shell_matches(part, pattern))
        for pattern, part in zip(patterns, parts, strict=False)
    )


def _met_by_recursion(
    command: shell.Command,
    script: shell.Script,
    names: list[str],
    paths: Collection[str],
    ignored: Callable[[str], bool],
) -> Iterator[str]:
    """The paths that a recursive command, such as `grep -r` or `find`, comes to after its own filters."""
    program, words = command.program, [word.text for word in command.words[1:]]
    flag = _GREP_RECURSIVE if program in _GREPS or program == "diff" else _RECURSIVE_BY_FLAG
    flagged = program in (*_GREPS, "cp", "zip", "diff") and any(map(flag.fullmatch, words))
    feeds = program == "find" and any(other.unplaced and _opens_what_it_names(other) for other in script.commands)
    lists = program in ("find", "tree", "du") or (program == "ls" and any(re.fullmatch(r"-\w*R\w*", w) for w in words))
    if not (flagged or feeds or lists or program in _ALWAYS_RECURSIVE or program in _SEARCHERS):
        return
    tops = [name for name in names if _GLOB.search(name) or os.path.lexists(name)] or [command.cwd or "/"]
    only = _option_values(words, "--include", "-name", "-iname", "-g", "--glob")
    only = [pattern for pattern in only if not pattern.startswith("!")]
    only += [f"*.{kind}" for kind in _option_values(words, "-t", "--type") if program in _SEARCHERS]
    negated = {tested for word, tested in pairwise(words) if word in ("!", "-not")}
    if negated - {"-path", "-ipath", "-type"} or "-prune" in words or (negated and {"-o", "-or"} & set(words)):
        only = []
    skipped = _option_values(words, "--exclude", "--exclude-dir")
    for path in paths:
        folder, parts = os.path.isdir(path), path.split("/")
        top = next(
            (t for t in tops if _leads_into(t, "/".join(parts[: t.count("/") + 1])) and t.count("/") < len(parts)), None
        )
        below = parts[top.count("/") + 1 :] if top else []
        if not below or (lists and not feeds and not folder):
            continue
        if any(shell_matches(name, pattern) for name in below for pattern in skipped):
            continue
        if only and not folder and not any(shell_matches(parts[-1], os.path.basename(pattern)) for pattern in only):
            continue
        if program in _SEARCHERS and not only and _searcher_skips(words, below, lambda: ignored(path)):  # noqa: B023
            continue
        yield path


def _searcher_skips(words: list[str], names: list[str], ignored: Callable[[], bool]) -> bool:
    """Whether rg and its like skip a path, because it has a leading dot or git ignores it."""
    unrestricted = sum(word.count("u") for word in words if re.fullmatch(r"-[a-zA-Z]+", word))
    dotted = any(name.startswith(".") for name in names)
    if dotted and unrestricted < 2 and not {"--hidden", "-."} & set(words):
        return True
    return not unrestricted and not any(word.startswith("--no-ignore") for word in words) and ignored()


def _option_values(words: list[str], *flags: str) -> list[str]:
    joined = [word.partition("=")[2] for word in words if "=" in word and word.partition("=")[0] in flags]
    return joined + [value for flag, value in pairwise(words) if flag in flags]
