"""What a command needs of git that its words do not show: a signing key, or files that the host runs.

Knowing it beforehand lets one prompt name it. A wrong guess grants nothing, and costs a prompt or a failed call.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from itertools import pairwise

from sandbox.fs.paths import names_in, read_regular, within
from sandbox.shell import Command
from sandbox.workspace.git import HOOKS, Checkout, checkout_around, is_true, pointer
from sandbox.workspace.repository import Repository

_MAKES_COMMITS = frozenset({"commit", "merge", "rebase", "cherry-pick", "revert", "am", "pull"})
_MAKES_NONE = re.compile(r"--(abort|quit|ff-only|no-commit|edit-todo|show-current-patch|dry-run|no-gpg-sign)")
_WITH_A_VALUE = re.compile(r"-[a-zA-Z]*[mFCc]|--(message|file|author|date|trailer)")
_RELEASERS = {
    **dict.fromkeys(("npm", "pnpm"), re.compile(r"(?!.*--(no-)?git-tag-version)version [^-]")),
    "cz": re.compile(r"(?!.*--(dry-run|files-only))bump\b"),
    "cargo": re.compile(r"release .*(--execute|-x)\b"),
}
"""Programs that make a commit, each with the arguments with which it does."""

_PACKAGE_MANAGERS = frozenset({"npm", "pnpm", "yarn", "bun"})
_INSTALLS = frozenset({"install", "i", "ci"})
_INSTALL_OPTIONS = frozenset({"--omit", "--include", "--loglevel", "--registry", "--cache", "--reporter"})
"""Those that take a value, which is then no package's name."""
_AT_INSTALL = ("preinstall", "install", "postinstall", "prepare")
_HOOK_INSTALLERS = (
    # What a script holds, and what it then writes.
    (re.compile(r"""(?<![\w./-])husky(?![\w/-])"""), (".git/config", ".husky/_")),
    (re.compile(r"(?i)\bconfig\b.{0,40}core\.hooksPath"), (".git/config",)),
    (re.compile(r"lefthook|simple-git-hooks|(pre-commit|prek|lfs) install|\.git/hooks"), (".git/hooks",)),
)
_INSTALL_THEMSELVES = ("lefthook", "@evilmartians/lefthook", "simple-git-hooks")
"""Packages that set up hooks when they are installed."""
MAX_SCRIPTS = 20


def signing_key(repository: Repository, command: Command) -> str:
    """The key with which a git command will sign, as a person would know it. Empty if it signs nothing."""
    texts = [word.text for word in command.words]
    if command.program in _RELEASERS and _RELEASERS[command.program].match(" ".join(texts[1:])):
        command, texts = command._replace(subcommand=0), ["commit"]
    elif command.program != "git" or not command.git_state or command.subcommand is None:
        return next(filter(None, (signing_key(repository, other) for other in command.may_run)), "")
    subcommand, *rest = texts[command.subcommand :] or [""]
    if subcommand not in (*_MAKES_COMMITS, "commit-tree", "tag", "push"):
        return ""
    folder = os.path.realpath(command.cwd or repository.workspace)
    checkout = checkout_around(folder if within(folder, repository.workspace) else repository.workspace)
    settings = {key: value for _, key, value in repository.settings(checkout)}
    given = (text.partition("=") for text in texts[1 : command.subcommand])
    settings |= {key.lower(): value if equals else "true" for key, equals, value in given}
    rest = rest[: rest.index("--")] if "--" in rest else rest
    words = [word for before, word in pairwise(["", *rest]) if not _WITH_A_VALUE.fullmatch(before)]

    def has(flag: str) -> bool:
        return any(re.fullmatch(flag, word, re.DOTALL) for word in words)

    def is_set(key: str) -> bool:
        return is_true(settings.get(key, ""))

    if subcommand == "push":
        signs = has("--signed(=(true|yes|if-asked))?") or (is_set("push.gpgsign") and not has("--no-signed"))
    elif subcommand == "tag":
        by_default = is_set("tag.gpgsign") or (is_set("tag.forcesignannotated") and has("-f?[mF].*|--(message|file).*"))
        signs = has("-[af]*[su].*|--sign|--local-user.*") or (by_default and not has("-d|--delete|--no-sign"))
    else:
        unmade = any(map(_MAKES_NONE.fullmatch, words)) or (subcommand == "merge" and has("--squash"))
        by_default = is_set("commit.gpgsign") and subcommand != "commit-tree"
        signs = not unmade and (by_default or has("-[aqsvne]*S.*|--gpg-sign.*"))
    if not signs:
        return ""
    named = has("-[aqsvne]*S.+|--gpg-sign=.+") or (subcommand == "tag" and has("-[af]*u.*|--local-user.*"))
    key = "the key that it names" if named else settings.get("user.signingkey", "").removeprefix("key::")[:60]
    return key or "the default key"


def unnamed_writes(repository: Repository, command: Command, optional: bool) -> tuple[str, ...]:
    """The protected paths that a command writes without naming them. `optional` takes in hooks that exist already."""
    if command.program not in (*_PACKAGE_MANAGERS, "husky", "git") or not command.cwd:
        return ()
    texts = ["", *(word.text for word in command.words[command.subcommand or 1 :])]
    words = [word for before, word in pairwise(texts) if not word.startswith("-") and before not in _INSTALL_OPTIONS]
    if command.program == "git" and (len(words) < 2 or words[0] != "worktree"):
        return ()
    folder = os.path.realpath(command.cwd)
    if not within(folder, repository.workspace) or not (checkout := checkout_around(folder)):
        return ()
    if command.program == "git":
        return tuple(_worktree_controls(checkout, folder, words[1], words[2:3]))
    if any(word.text == "--ignore-scripts" for word in command.words):
        return ()
    text = "husky" if command.program == "husky" else _package_scripts(folder, command.program, words)
    written = [path for pattern, paths in _HOOK_INSTALLERS if pattern.search(text) for path in paths]
    if not written or not (optional or not _has_hooks(repository, checkout)):
        return ()
    return tuple(dict.fromkeys(f"{checkout.root if path.startswith('.git/') else folder}/{path}" for path in written))


def _worktree_controls(checkout: Checkout, cwd: str, verb: str, named: list[str]) -> Iterator[str]:
    """The `commondir` of each worktree that a command removes or moves. Leave to write it takes in the rest."""
    for name in sorted(names_in(checkout.common_dir + "/worktrees")):
        git_dir = f"{checkout.common_dir}/worktrees/{name}"
        tree = os.path.dirname(pointer(git_dir + "/gitdir") or "")
        is_named = any(tree == os.path.realpath(os.path.join(cwd, w)) or tree.endswith("/" + w) for w in named)
        if (verb in ("remove", "move") and is_named) or (verb == "prune" and not os.path.lexists(tree + "/.git")):
            yield git_dir + "/commondir"


def _package_scripts(folder: str, program: str, words: list[str]) -> str:
    """The text of the scripts in package.json that a command runs, and of the scripts and files which those name."""
    try:
        package = json.loads(read_regular(folder + "/package.json") or b"")
        scripts = {name: text for name, text in package.get("scripts", {}).items() if isinstance(text, str)}
        packages = {*package.get("dependencies", ()), *package.get("devDependencies", ())}
    except (ValueError, AttributeError, TypeError, RecursionError):
        return ""
    installs = (len(words) == 1 and words[0] in _INSTALLS) or (program == "yarn" and not words)
    names = list(_AT_INSTALL) if installs else words[1:2] if words[:1] == ["run"] else words[:1]
    texts = [name for name in _INSTALL_THEMSELVES if installs and name in packages]
    for name in names:
        if name in scripts:
            texts.append(scripts[name])
            named = re.findall(r"\brun(?:-s|-script)? ([\w:-]+)|([\w./-]+\.(?:sh|[cm]?[jt]s))\b", scripts[name])
            names += [n for pair in named for n in pair if n and n not in names][: MAX_SCRIPTS - len(names)]
        elif "." in name and within(file := os.path.realpath(f"{folder}/{name}"), folder):
            texts.append(os.fsdecode(read_regular(file, 64 << 10) or b""))
    return "\n".join(texts)


def _has_hooks(repository: Repository, checkout: Checkout) -> bool:
    named = [
        s.value for s in repository.settings(checkout) if s.key == "core.hookspath" and s.file in checkout.config_files
    ]
    folder = os.path.join(checkout.root, named[-1]) if named else checkout.common_dir + "/hooks"
    return not set(HOOKS).isdisjoint(names_in(folder))
