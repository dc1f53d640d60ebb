"""Protected paths that did not exist cannot be mounted over. One that a lane may have created unasked is moved away.

A new path stays if it was approved, if no lane was writing when it was made, or while it is harmless. Otherwise the
person is told where it went, and can restore it.

New protected paths that are harmless whoever made them: a fresh repository's files, and what git already held.
"""

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import stat
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from sandbox import places
from sandbox.errors import SandboxError
from sandbox.fs.paths import (
    beneath,
    covered,
    is_folder,
    link_text,
    names_in,
    opened_folder,
    parents,
    read_regular,
    status,
    within,
)
from sandbox.text import visible
from sandbox.workspace.git import CONTROLS, Git, checkout_around, pointer
from sandbox.workspace.mounts.activity import Activity, abandoned
from sandbox.workspace.mounts.guarded_paths import GuardedPaths
from sandbox.workspace.mounts.index import FileEvents
from sandbox.workspace.mounts.prefilter import is_watched_git_dir

_PERMIT_KEPT = 60
_MOST_NOTES = 10
_NOTIFIER = "/usr/bin/notify-send"


@contextmanager
def permit(workspace: str, paths: Iterable[str] = ("",)) -> Iterator[str]:
    """Tell every guard, in any process and workspace, that what appears at these paths meanwhile is approved."""
    folder = _permits()
    folder.mkdir(exist_ok=True)
    for old in folder.iterdir():
        with suppress(OSError):
            if old.stat().st_mtime < time.time() - _PERMIT_KEPT and not _is_held(old):
                old.unlink()
    name = os.urandom(8).hex()
    with open(folder / name, "xb", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(b"\0".join(os.fsencode(os.path.join(workspace, path).rstrip("/")) for path in paths))
        try:
            yield name
        finally:
            os.utime(file.fileno())


class Quarantine:
    """Compares each survey with what was accepted before. Not thread-safe."""

    def __init__(self, workspace: str, activity: Activity) -> None:
        self._workspace, self._activity = workspace, activity
        self._commits: Commits | None = None
        self._saved: object = None
        self._as_committed: set[str] = set()
        """Paths that stay only while they match a commit."""
        self._accepted: dict[str, str | None] = {}
        """Each with its text, if it is a link."""
        self._before = GuardedPaths()
        self._git_dirs: set[str] = set()
        self._sealed: set[str] = set()
        self.own_permits: set[str] = set()
        self.on_probation = False
        """Whether some new paths are harmless so far, and can still be written."""
        self._notes: list[str] = []
        self._unlisted = 0

    def accept(self, survey: GuardedPaths) -> None:
        self._accepted = {path: survey.links.get(path) for path in survey.protected}
        self._before, self._git_dirs, self._sealed = survey, set(survey.git_dirs), set(survey.sealed)
        self.on_probation, self._as_committed = False, set()

    def arm(self, granted: frozenset[str]) -> None:
        """Call before a write lane runs anything."""
        self._commits = self._commits or Commits(self._workspace)
        self.save(granted)

    def save(self, granted: frozenset[str]) -> None:
        """Leave what the next sandbox needs to finish our work, should this one be killed."""
        current = (self._accepted, self._before.named, self._git_dirs, granted, self._activity.known_since)
        if self._commits and current != self._saved:
            lists = {"named": self._before.named, "git_dirs": self._git_dirs, "granted": granted}
            state: dict[str, Any] = {name: list(paths) for name, paths in lists.items()}
            with suppress(OSError):  # a full disk must not stop the calls that would free it
                self._activity.save({**state, "accepted": self._accepted, "tips": self._commits.tips})
                self._saved = (dict(self._accepted), *current[1:])

    def recover(self, survey: GuardedPaths) -> None:
        """Inspect what the lanes of dead sandboxes made while nobody was looking."""
        for dead in abandoned(self._workspace):
            theirs = Quarantine(self._workspace, dead)
            theirs._accepted, theirs._git_dirs = dead.state["accepted"], set(dead.state["git_dirs"])
            theirs._before = GuardedPaths(named=set(dead.state["named"]))
            theirs._commits = Commits(self._workspace, dead.state["tips"])
            theirs.inspect(survey, frozenset(dead.state["granted"]), dead.rules_out)
            self._notes += [f"An earlier sandbox was killed. {note}" for note in theirs.take_notes()]

    def is_outdated_by(self, news: FileEvents) -> bool:
        """Whether a path that matched a commit may no longer do so."""
        return bool(self._as_committed) and any(covered(p, self._as_committed) for p in news.moved | news.written)

    def inspect(
        self, survey: GuardedPaths, granted: frozenset[str], is_foreign: Callable[[str], bool]
    ) -> tuple[bool, list[str]]:
        """Move away what a lane may have planted. Gives whether there was any, and the new paths that others made."""
        planted: dict[str, str] = {}
        foreign = []
        self._as_committed = set()
        for path in sorted(survey.protected):
            text = survey.links.get(path)
            if self._accepted.get(path, False) == text or beneath(path, planted) or beneath(path, self._as_committed):
                continue
            git_dir = _git_dir_of(path, survey)
            forbidden = path in survey.forbidden and covered(path, granted) and not beneath(path, survey.forbidden)
            if not forbidden and (_is_among(path, granted, text) or self._is_not_the_lanes(path, survey)):
                self._accepted[path] = text
            elif is_foreign(path) or (not forbidden and self._is_permitted(path, text)):
                self._accepted[path] = text
                foreign.append(path)
            elif forbidden:
                planted[path] = survey.protected[path]
            elif (git_dir or path.endswith("/.git")) and is_inert(path, self._workspace):
                self.on_probation = True
            elif self._commits and self._commits.hold(path):
                self.on_probation = True
                self._as_committed.add(path)
            elif git_dir and git_dir not in self._git_dirs and "/.git/" not in git_dir + "/":
                # The folder's `config` or `hooks` may be the user's own. Without HEAD, git passes it by.
                planted[git_dir + "/HEAD"] = "it made its folder a repository whose settings git would run"
            else:
                planted[path] = survey.protected[path]
        self._before = survey
        return any([self._remove(path, why) for path, why in planted.items()]), foreign  # noqa: C419 (try them all)

    def entries_beside(self, granted: frozenset[str], survey: GuardedPaths) -> dict[str, set[str]]:
        """What the protected folders above granted paths hold."""
        above = {folder for path in granted for folder in parents(path) if covered(folder, survey.protected)}
        return {f: set(names_in(f)) for f in above if not covered(f, granted) and os.path.realpath(f) == f}

    def inspect_after_call(self, survey: GuardedPaths, granted: frozenset[str], beside: dict[str, set[str]]) -> None:
        """What can be judged only now, since programs write temporary files and lock folders for a while."""
        for folder, names in self.entries_beside(granted, survey).items():
            for path in (f"{folder}/{name}" for name in names - beside.get(folder, set())):
                if not self._is_approved(path, granted, survey.links.get(path)):
                    self._remove(path, "its folder is protected")
        for folder in survey.sealed - self._sealed:
            for path in (folder + "/.git", folder + "/HEAD"):
                if os.path.lexists(path) and not self._is_approved(path, granted, None):
                    self._remove(path, "git on the host runs what it names")

    def take_notes(self) -> tuple[str, ...]:
        notes, more = self._notes, self._unlisted
        self._notes, self._unlisted = [], 0
        return (*notes, f"{more:,} more protected paths were moved there too.") if more else tuple(notes)

    def _is_approved(self, path: str, granted: frozenset[str], link: str | None) -> bool:
        return _is_among(path, granted, link) or self._is_permitted(path, link) or self._activity.rules_out(path)

    def _is_permitted(self, path: str, link: str | None) -> bool:
        return any(_is_among(path, paths, link) for paths in self._permitted_elsewhere(path))

    def _permitted_elsewhere(self, path: str) -> Iterator[frozenset[str]]:
        folder, found = _permits(), status(path)
        for name in set(names_in(str(folder))) - self.own_permits:
            with suppress(OSError):
                if _is_held(folder / name) or (found and found.st_ctime_ns <= (folder / name).stat().st_mtime_ns):
                    yield frozenset(os.fsdecode((folder / name).read_bytes()).split("\0"))

    def _is_not_the_lanes(self, path: str, survey: GuardedPaths) -> bool:
        """It lies in what was accepted, it was there before something came to point at it, or the host moved it."""
        if any(self._accepted.get(folder, "") is None for folder in parents(path)):
            return True
        if path in survey.named:
            return path not in self._before.named
        known = survey.identities.get(path)
        return (
            known is not None
            and path not in survey.links
            and any(self._before.identities.get(old) == known for old in self._accepted if old not in survey.protected)
        )

    def _remove(self, path: str, why: str) -> bool:
        shown = visible(os.path.relpath(path, self._workspace), one_line=True)
        try:
            kept = self._move(path)
        except FileNotFoundError:
            return False
        except OSError as error:
            self._accepted[path] = None
            self._note(f"{shown} is protected ({why}) and appeared without approval. It could not be moved away "
                       f"({error.strerror}): tell the user to check it.")  # fmt: skip
            self._alert(f"A command may have made the protected path {shown}, and it cannot be moved. Check it.")
            return False
        command = restore_command(self._workspace, path)
        self._note(
            f"{shown} is protected ({why}) and appeared without approval, so it was moved to {kept}. "
            "If it is needed, write it with a file tool, so that the user is asked. "
            f"If no command of yours made it, tell the user, who gets it back with `{command}`."
        )
        self._alert(f"{shown} appeared while a command was writing, and was moved away. If it is yours: {command}")
        return True

    def _alert(self, text: str) -> None:
        """Tell the person now, in the program's log and on their desktop. `sandbox watch` looks for itself."""
        import logging  # which a first call need not wait for

        if self._unlisted:
            return
        logging.getLogger("sandbox").warning("sandbox: %s", text)
        if os.environ.get("DBUS_SESSION_BUS_ADDRESS"):
            plain = text.replace("&", "&amp;").replace("<", "&lt;").replace("\\", "\\\\")
            with suppress(OSError, RuntimeError):
                quiet = subprocess.DEVNULL
                notifier = subprocess.Popen(
                    [_NOTIFIER, "--", "sandbox", plain], stdin=quiet, stdout=quiet, stderr=quiet, cwd="/"
                )
                threading.Thread(target=notifier.wait, daemon=True).start()

    def _note(self, note: str) -> None:
        if len(self._notes) < _MOST_NOTES:
            self._notes.append(note)
        else:
            self._unlisted += 1

    def _move(self, path: str) -> str:
        """First under a harmless name, in one step. A link that it replaced is put back."""
        above, name = os.path.split(path)
        aside = ".sandbox-quarantine-" + os.urandom(8).hex()
        with opened_folder(above) as folder, _writable(folder):
            os.rename(name, aside, src_dir_fd=folder, dst_dir_fd=folder)
            if (text := self._accepted.get(path)) is not None:
                with suppress(FileExistsError):
                    os.symlink(text, name, dir_fd=folder)
            batch = f"{datetime.now():%Y%m%dT%H%M%S-%f}-{aside[-6:]}"
            kept = _store(self._workspace) / batch / _relative(path, self._workspace)
            try:
                kept.parent.mkdir(parents=True)
                shutil.move(f"{above}/{aside}", kept)
            except OSError:
                return visible(f"{above}/{aside}", one_line=True)
        return visible(str(kept), one_line=True)


def quarantined(workspace: str, but: Iterable[str] = ()) -> list[tuple[str, str]]:
    """Each batch's name and the path in the workspace that holds all of it, oldest first."""
    found = []
    for batch in sorted(set(names_in(str(_store(workspace)))).difference(but)):
        top = path = str(_store(workspace) / batch)
        while is_folder(path) and len(names := names_in(path)) == 1:
            path += "/" + names[0]
        if path != top:
            found.append((batch, workspace + path.removeprefix(top)))
    return found


def restore_command(workspace: str, path: str) -> str:
    words = ["sandbox", "restore", "--workspace", workspace, os.path.join(".", os.path.relpath(path, workspace))]
    return visible(shlex.join(words), one_line=True)


def restore(workspace: str, path: str) -> None:
    """Put back what was last moved away from this path. It replaces nothing, and fails before it moves anything."""
    copies = [str(_store(workspace) / batch / _relative(path, workspace)) for batch, _ in quarantined(workspace)]
    copies = [kept for kept in copies if os.path.lexists(kept) and os.path.realpath(up := os.path.dirname(kept)) == up]
    if not copies:
        raise SandboxError(f"Nothing was moved away from {path}. `sandbox restore` lists what was.")
    moves = list(_moves(copies[-1], path))
    with permit(workspace, [target for _, target in moves]):
        for kept, target in moves:
            with opened_folder(os.path.dirname(target), create=True):  # fails if a lane has put a link on the way
                shutil.move(kept, target)
            with suppress(OSError):
                os.removedirs(os.path.dirname(kept))


def _moves(kept: str, target: str) -> Iterator[tuple[str, str]]:
    if not os.path.lexists(target):
        yield kept, target
    elif is_folder(kept) and is_folder(target):
        for name in names_in(kept):
            yield from _moves(f"{kept}/{name}", f"{target}/{name}")
    else:
        raise SandboxError(f"{target} exists again, so nothing was restored. Move it aside, or compare it with {kept}.")


def _is_among(path: str, paths: frozenset[str], link: str | None) -> bool:
    return covered(path, paths) or (link is None and is_folder(path) and any(path in parents(p) for p in paths))


def _git_dir_of(path: str, survey: GuardedPaths) -> str | None:
    """The git folder of which this is a control, or a hook."""
    for control in (path, os.path.dirname(path)):
        folder, name = os.path.split(control)
        if name in CONTROLS and folder in survey.git_dirs:
            return folder
    return None


@contextmanager
def _writable(folder: int) -> Iterator[None]:
    """A lane can take the write permission from a folder after planting something in it."""
    mode = os.fstat(folder).st_mode & 0o7777
    if mode & 0o200:
        yield
        return
    os.chmod(".", mode | 0o200, dir_fd=folder)
    try:
        yield
    finally:
        os.chmod(".", mode, dir_fd=folder)


def _relative(path: str, workspace: str) -> str:
    return path.removeprefix(workspace + "/").lstrip("/")


def _store(workspace: str) -> Path:
    return places.workspace_state_dir(workspace) / "quarantine"


def _permits() -> Path:
    """One folder for all workspaces, since one may lie inside another."""
    return places.state_dir() / "permits"


def _is_held(file: Path) -> bool:
    with open(file, "rb") as opened:
        try:
            fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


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
