"""Git's folders, and git itself run on the host so that nothing which a repository configures is executed."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sandbox.fs.linux import real_folder
from sandbox.fs.paths import is_folder, names_in, parents, read_regular, within

CONTROLS = ("config", "config.worktree", "commondir", "hooks")
"""The entries of a git folder that decide what git runs."""

_TIMEOUT = 10
_PASSED = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")
_FIXED = {
    "LC_ALL": "C",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_LITERAL_PATHSPECS": "1",
    # A partial clone fetches what it lacks, through whatever program its config names.
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "",
}
_PROGRAM_KEY = re.compile(
    r"(cmd|command|program|helper|editor|pager|askpass|fsmonitor|gitproxy|external|textconv|driver|difffilter|tunnel"
    r"|clean|smudge|process|(upload|receive)pack|packobjectshook|smtpserver|(tool|browser|man)\..*\.path"
    r"|^(alias|pager)\..*|^submodule\..*\.update)$"
)
"""How the keys end whose values git runs, such as `hook.<name>.command` and `filter.<name>.clean`."""
_COMMAND_WORD = re.compile(r"""[;&|(){}`\n]|(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s;&|(){}`'"\\])+""")
_TOP = re.compile(r"\$\(git rev-parse --show-toplevel\)|`git rev-parse --show-toplevel`|\$\(pwd\)|\$PWD\b|\$\{PWD\}")
_INTERPRETER = re.compile(r"(ba|da|k|z|fi)?sh|python[\d.]*|node|deno|bun|tsx|ruby|perl|php|lua|pwsh|source|\.")
_LAUNCHERS = ("env", "/usr/bin/env", "exec", "run", "xargs", "nice", "time", "!", "if", "then", "else", "do")
_SETTING = re.compile(rb"file:([^\0]*)\0([^\0\n]*)\n?([^\0]*)\0")


class Checkout(NamedTuple):
    root: str
    git_dir: str
    common_dir: str
    """Where objects, config and hooks are. It differs from `git_dir` in a worktree."""

    @property
    def index_file(self) -> str:
        return self.git_dir + "/index"


class Setting(NamedTuple):
    file: str
    key: str
    value: str


def checkout_at(folder: str) -> Checkout | None:
    entry = folder + "/.git"
    git_dir = real_folder(entry) or pointer(entry, b"gitdir: ")
    return Checkout(folder, git_dir, pointer(git_dir + "/commondir") or git_dir) if git_dir else None


def checkout_around(path: str) -> Checkout | None:
    """The nearest checkout that is at `path` or above it."""
    for folder in (path, *parents(path)):
        if (
            os.access(folder + "/.git", os.F_OK)
            and not _is_empty(folder + "/.git")
            and (checkout := checkout_at(folder))
        ):
            return checkout
    return None


def _is_empty(entry: str) -> bool:
    """git passes such a `.git` by. One that only lacks HEAD still counts: a lane can remove that, and put it back."""
    try:
        return not os.access(entry + "/HEAD", os.F_OK) and not os.listdir(entry)
    except OSError:
        return False


def pointer(file: str, prefix: bytes = b"") -> str | None:
    """The resolved path that one of git's one-line files names."""
    text = read_regular(file, 8192)
    if not text or not text.startswith(prefix) or b"\0" in text:
        return None
    return os.path.realpath(os.path.join(os.path.dirname(file), os.fsdecode(text[len(prefix) :].rstrip(b"\r\n"))))


def is_git_dir(folder: str) -> bool:
    """Whether git could take `folder` for a repository. It goes by shape, not by name."""
    head, common, objects, refs = (os.path.lexists(f"{folder}/{n}") for n in ("HEAD", "commondir", "objects", "refs"))
    return head and (common or (objects and refs))


def submodule_dirs(git_dir: str) -> Iterator[str]:
    """The git folders of a repository's submodules, and of theirs. No link is followed."""
    pending = [git_dir + "/modules"]
    while pending:
        if not is_folder(folder := pending.pop()):
            continue
        if is_git_dir(folder):
            yield folder
            pending.append(folder + "/modules")
        else:
            pending += (f"{folder}/{name}" for name in names_in(folder))


def programs_in(setting: Setting, root: str) -> set[str]:
    """The programs and scripts that git runs for a setting, in the work tree at `root`. They need not exist."""
    _, key, value = setting
    if not _PROGRAM_KEY.search(key):
        return set()
    if key.startswith(("alias.", "submodule.")) and not value.startswith("!"):  # otherwise it is one of git's own
        return set()
    command = re.sub(r"\$HOME\b|\$\{HOME\}", "~", _TOP.sub(".", value.removeprefix("!")))
    paths = {os.path.join(root, word) for word in _programs_in(command)}
    if "/" in value and os.path.isfile(whole := os.path.join(root, value)):  # some keys hold a path, spaces and all
        paths.add(whole)
    return {path for path in paths if not os.path.isdir(path)}


def _programs_in(command: str) -> Iterator[str]:
    """Each command's own name, and what it hands to an interpreter. Other operands are data, which stays editable."""
    runs, interpreted, option = True, False, ""
    for word in _COMMAND_WORD.findall(command):
        text = "".join(shlex.split(word)) if word.strip() else word
        if word in ";&|(){}`\n":
            runs, interpreted = True, False
        elif runs and re.fullmatch(r"-[a-z]*c", option):
            yield from _programs_in(text)
            runs = False
        elif not re.match(r"-|\w+=", text):
            # A bare name is looked up on PATH, unless an interpreter opens it or it ends as a script does.
            is_path = "/" in text or (option != "-m" and (interpreted or re.search(r"\w\.[a-z]+$", text)))
            if runs and is_path and text != "run" and not re.search(r"[$%*]", text):
                yield os.path.expanduser(text)
            interpreted = _INTERPRETER.fullmatch(os.path.basename(text)) is not None
            runs = interpreted or text in _LAUNCHERS
        option = word if word.startswith("-") else ""


class Git:
    """Only for plumbing that reads. Commands that compare the work tree must be given `without` its filters."""

    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        self._program: str | None = None

    def run(self, checkout: Checkout | None, *words: str, stdin: bytes = b"", without: Iterable[str] = ()) -> bytes:
        """What git printed, which is nothing if it is missing or hangs. `without` names settings to blank."""
        if self._program is None:
            self._program = self._find()
        if not self._program:
            return b""
        place = [f"--git-dir={checkout.git_dir}", f"--work-tree={checkout.root}"] if checkout else []
        blanked = [word for key in ("core.fsmonitor", *without) for word in ("-c", key + "=")]
        try:
            return subprocess.run(
                [self._program, "--no-pager", *place, *blanked, *words],
                input=stdin,
                capture_output=True,
                cwd=checkout.root if checkout else "/",
                env={name: os.environ[name] for name in _PASSED if name in os.environ} | _FIXED,
                timeout=_TIMEOUT,
            ).stdout
        except (OSError, ValueError, subprocess.TimeoutExpired):
            return b""

    def settings(self, checkout: Checkout | None) -> tuple[Setting, ...]:
        """Every setting in force, weakest first. Sections and names are in lower case."""
        listing = self.run(checkout, "config", "--list", "--show-origin", "-z")
        base = checkout.root if checkout else "/"
        fields = (map(os.fsdecode, found) for found in _SETTING.findall(listing))
        return tuple(Setting(os.path.join(base, file), key, value) for file, key, value in fields)

    def _find(self) -> str:
        """The first git on PATH that no lane can have written."""
        for folder in (*os.get_exec_path(), "/usr/bin"):
            program = folder + "/git"
            if folder.startswith("/") and os.access(program, os.X_OK):
                real = os.path.realpath(program)
                if not any(within(path, self._workspace) for path in (real, os.path.realpath(folder))):
                    return real
        return ""
