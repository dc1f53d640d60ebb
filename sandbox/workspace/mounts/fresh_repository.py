"""New protected paths that are harmless whoever made them: a fresh repository's files, and what git already held."""

import hashlib
import os
import re
import stat
import time

from sandbox.fs.paths import is_folder, link_text, names_in, parents, read_regular, status, within
from sandbox.workspace.git import Git, checkout_around, pointer
from sandbox.workspace.mounts.prefilter import is_watched_git_dir

MAX_BRANCHES = 500
MAX_DEPTH = 20

_SECTION = re.compile(rb'\[(\w+)(?: "[^"\\]*")?\]')
_SETTING = re.compile(rb"([\w-]+) ?= ?([^\\]*)")
_RUNS_NOTHING = re.compile(
    rb"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks|autocrlf"
    rb"|eol|longpaths|sparsecheckout(cone)?)|user\.(name|email)|(commit|tag)\.gpgsign|gc\.auto|init\.defaultbranch"
    rb"|remote\.(url|fetch|mirror|tagopt|promisor|partialclonefilter)|branch\.(remote|merge|rebase)"
    rb"|submodule\.(url|active)|extensions\.(objectformat|refstorage|worktreeconfig|relativeworktrees)"
    rb"|lfs\.repositoryformatversion|advice\.\w+"
)


class Commits:
    """The latest commits of the workspace's branches. Make it before any lane can write, since a lane can commit."""

    def __init__(self, workspace: str, tips: list[str] | None = None) -> None:
        self._git, self._checkout = Git(workspace), checkout_around(workspace)
        self._matched: set[tuple[str, bytes]] = set()
        newest = ("--format=%(objectname)", "--sort=-committerdate", f"--count={MAX_BRANCHES}")
        if tips is None:
            tips = self._run("for-each-ref", *newest, "refs/heads", "refs/remotes").decode().split()
        self.tips = list(dict.fromkeys(tips))

    def hold(self, path: str) -> bool:
        """Whether one of them has exactly this file or folder. git is given a moment to finish writing it."""
        if not self._checkout or not self.tips or not within(path, self._checkout.root) or "\n" in path:
            return False
        if (path, self._entry(path)) in self._matched:
            return True
        name = os.path.relpath(path, self._checkout.root)
        found = self._run("cat-file", "--batch-check", asked=[f"{tip}:{name}" for tip in self.tips]).split(b"\n")
        holders = {row[: len(tip)]: tip for tip, row in zip(self.tips, found, strict=False) if b":" not in row}
        for pause in (0, 0.01, 0.05, 0.2) if holders else ():
            time.sleep(pause)
            entry = self._entry(path)
            tip = holders.get(entry.partition(b"\0")[2].hex().encode())
            if tip and self._is_authentic(tip, name, entry):
                self._matched.add((path, entry))
                return True
        return False

    def _entry(self, path: str, depth: int = 0) -> bytes:
        """The path as an entry of a git tree, or nothing if it cannot be one."""
        if (found := status(path)) is None or depth > MAX_DEPTH:
            return b""
        if stat.S_ISDIR(found.st_mode):
            inner = [f"{path}/{name}" for name in names_in(path)]
            inner.sort(key=lambda entry: os.fsencode(entry + "/" if is_folder(entry) else entry))
            entries = [self._entry(entry, depth + 1) for entry in inner]
            mode, kind, content = b"40000", b"tree", b"".join(entries) if all(entries) else None
        elif (text := link_text(path)) is not None:
            mode, kind, content = b"120000", b"blob", os.fsencode(text)
        else:
            mode, kind, content = b"100755" if found.st_mode & 0o100 else b"100644", b"blob", read_regular(path)
        name = os.fsencode(os.path.basename(path))
        return b"" if content is None else b"%s %s\0%s" % (mode, name, self._hash(kind, content))

    def _is_authentic(self, tip: str, name: str, entry: bytes) -> bool:
        """Follow the hashes from the entry up to the commit. A lane can overwrite objects, and git does not check."""
        for folder in (*parents(name), ""):
            tree = self._run("cat-file", "tree", f"{tip}:{folder}")
            if entry not in tree:
                return False
            entry = b"40000 %s\0%s" % (os.fsencode(os.path.basename(folder)), self._hash(b"tree", tree))
        commit, root = self._run("cat-file", "commit", tip), entry.partition(b"\0")[2].hex()
        return commit.startswith(f"tree {root}\n".encode()) and self._hash(b"commit", commit).hex() == tip

    def _hash(self, kind: bytes, content: bytes) -> bytes:
        algorithm = "sha1" if len(self.tips[0]) == 40 else "sha256"
        return hashlib.new(algorithm, b"%s %d\0%s" % (kind, len(content), content)).digest()

    def _run(self, *words: str, asked: list[str] | None = None) -> bytes:
        stdin = os.fsencode("".join(f"{line}\n" for line in asked or ()))
        return self._git.run(self._checkout, *words, stdin=stdin) if self._checkout else b""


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
