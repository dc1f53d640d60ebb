"""Makes the copy of a checkout a repository of its own, so that git in it never leads back to the original.

Nothing runs in the copy yet, but it has whatever links the original had. So a file is changed only if no link leads to
it.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Container

from sandbox.fs import nofollow
from sandbox.fs.alias import Alias
from sandbox.fs.files import write_atomically
from sandbox.fs.paths import covered, is_folder, names_in, within
from sandbox.fs.tree_copy import copy_tree
from sandbox.workspace.git import Checkout, Git, pointer, submodule_dirs
from sandbox.workspace.repository import Repository

_SHARED = frozenset(
    {"objects", "refs", "packed-refs", "logs", "config", "hooks", "info", "shallow", "description", "lfs", "rr-cache"}
)
"""What all worktrees of a repository share."""
_OF_THE_MAIN_WORKTREE = ("logs/HEAD", "refs/bisect", "refs/worktree", "refs/rewritten", "info/sparse-checkout")
_OF_A_LINKED_WORKTREE = ("commondir", "gitdir", "locked")


def make_self_contained(original: Checkout, copy: Alias, repository: Repository, writable: Container[str]) -> None:
    """`copy.lane` is the original's top. `writable` are the folders outside it that its lanes may write."""
    git_dir, git = copy.host + "/.git", repository.git
    if not within(original.common_dir, original.root) and covered(original.git_dir, writable):
        _bring_in(original, git_dir)
        for config in (git_dir + "/config", git_dir + "/config.worktree"):
            _configure(git, config, "--unset-all", "core.worktree")
            _configure(git, config, "core.bare", "false")
        for module in submodule_dirs(original.git_dir):
            trees = [value for _, key, value in git.settings(None, module + "/config") if key == "core.worktree"]
            if trees and within(tree := os.path.realpath(os.path.join(module, trees[-1])), original.root):
                moved, tree = git_dir + module.removeprefix(original.git_dir), copy.on_host(tree)
                _configure(git, moved + "/config", "core.worktree", os.path.relpath(tree, moved))
                _point(tree + "/.git", moved)
    if _has_no_link(worktrees := git_dir + "/worktrees"):
        for name in names_in(worktrees):
            entry = pointer(f"{original.git_dir}/worktrees/{name}/gitdir")
            entry = entry and repository.alias.on_host(entry)
            if entry and within(entry, original.root):
                _point(copy.on_host(entry), f"{worktrees}/{name}")
            elif entry and os.path.lexists(entry):  # It stays the original's.
                nofollow.remove(f"{worktrees}/{name}")


def _bring_in(original: Checkout, git_dir: str) -> None:
    """Put a copy of the git folder, which lies elsewhere, in the place of the file or link that names it."""
    nofollow.remove(git_dir)
    os.mkdir(git_dir)
    if original.git_dir == original.common_dir:
        copy_tree(original.git_dir, git_dir)
        return
    copy_tree(original.common_dir, git_dir, {*set(names_in(original.common_dir)) - _SHARED, *_OF_THE_MAIN_WORKTREE})
    os.mkdir(own := f"{git_dir}/{os.urandom(8).hex()}")
    copy_tree(original.git_dir, own, _OF_A_LINKED_WORKTREE)
    pending = [""]
    for folder in pending:
        for path in (f"{folder}/{name}" for name in os.listdir(own + folder)):
            if not os.path.lexists(git_dir + path):
                os.rename(own + path, git_dir + path)
            elif is_folder(own + path) and is_folder(git_dir + path):
                pending.append(path)
    shutil.rmtree(own)


def _configure(git: Git, file: str, *words: str) -> None:
    if _has_no_link(file):
        git.run(None, "config", "--file", file, *words)


def _point(entry: str, git_dir: str) -> None:
    """A relative path means the same on the host as in a lane."""
    if _has_no_link(entry) and os.path.isfile(entry):
        text = os.fsencode(f"gitdir: {os.path.relpath(git_dir, os.path.dirname(entry))}\n")
        write_atomically(entry, text, durable=False, mode=0o644)


def _has_no_link(path: str) -> bool:
    return os.path.exists(path) and os.path.realpath(path) == path
