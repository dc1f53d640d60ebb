"""Tells the files of a freshly made repository from planted ones. Builds and tests make repositories all the time."""

import os
import re

from sandbox.hostgit import pointer
from sandbox.isolation.sieve import is_watched_git_dir
from sandbox.pathnames import is_folder, read_regular, within

_SECTION = re.compile(rb'\[(\w+)(?: "[^"\\]*")?\]')
_SETTING = re.compile(rb"([\w-]+) ?= ?([^\\]*)")
_RUNS_NOTHING = re.compile(
    rb"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks|autocrlf"
    rb"|eol|longpaths|sparsecheckout(cone)?)|user\.(name|email)|(commit|tag)\.gpgsign|gc\.auto|init\.defaultbranch"
    rb"|remote\.(url|fetch|mirror|tagopt|promisor|partialclonefilter)|branch\.(remote|merge|rebase)"
    rb"|submodule\.(url|active)|extensions\.(objectformat|refstorage|worktreeconfig|relativeworktrees)"
    rb"|lfs\.repositoryformatversion|advice\.\w+"
)


def is_inert(path: str, workspace: str) -> bool:
    """Whether this `.git` file, or control of a git folder, makes git run nothing. In doubt, it is not."""
    folder, name = os.path.split(path)
    if os.path.islink(path):
        return False
    if name == "hooks" or (name.endswith(".sample") and folder.endswith("/hooks")):
        return True
    content = read_regular(path)
    if content is None or folder.endswith("/hooks"):
        return False
    if name == ".git":
        target = pointer(path, b"gitdir: ") or ""
        spelled = os.path.normpath(os.path.join(folder, os.fsdecode(content.removeprefix(b"gitdir: ").rstrip(b"\n"))))
        known = target == spelled and within(target, workspace) and is_watched_git_dir(target) and is_folder(target)
        return not content or (known and not re.search(rb"[^./]/\.\./", content))
    if name == "commondir":
        return os.path.dirname(folder).endswith("/worktrees") and content in (b"", b"../..\n")
    return _is_inert_config(content, folder, workspace)


def _is_inert_config(content: bytes, git_dir: str, workspace: str) -> bool:
    section = b""
    for line in filter(None, map(bytes.strip, content.split(b"\n"))):
        if header := _SECTION.fullmatch(line):
            section = header[1]
        elif not (setting := _SETTING.fullmatch(line)) or b"::" in line:  # `ext::` and the like name a program
            return False
        elif (key := (section + b"." + setting[1]).lower()) == b"core.worktree":
            tree = os.path.normpath(os.path.join(git_dir, os.fsdecode(setting[2])))
            if "/.git/modules/" not in git_dir or not within(tree, workspace) or b'"' in line:
                return False
        elif not _RUNS_NOTHING.fullmatch(key):
            return False
    return True
