"""Moves away a protected path that a lane may have created unasked, since no mount can guard what does not exist yet.

Theory of operation. While no write lane can be running anything, every protected path is **accepted** as it is. While
one can, each new one is inspected as soon as it appears. It stays if any of these holds:

- The call was **granted** that path, or another process holds a **permit** for it, as one that applies a change does.
- No lane was writing when it was made (`activity.py`), so it is the user's.
- It is harmless: part of a fresh repository that makes git run nothing, or exactly what a commit already held before
  any lane could write. A lane can still write such a path, so it is **on probation**, and is inspected again.

Anything else is moved to the state folder, never deleted. The model and the person are both told, and `restore` puts it
back. The path does exist for a moment before that: docs/security.md lists this among the limits.
"""

import logging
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
from sandbox.fs.files import is_held, locked
from sandbox.fs.nofollow import opened_folder
from sandbox.fs.paths import (
    beneath,
    covered,
    is_folder,
    link_text,
    names_in,
    parents,
    read_regular,
    status,
    within,
)
from sandbox.model import Note
from sandbox.text import visible
from sandbox.workspace.git import CONTROLS, checkout_around, object_id, pointer
from sandbox.workspace.mounts.activity import Activity, abandoned
from sandbox.workspace.mounts.guarded_paths import GuardedPaths
from sandbox.workspace.mounts.index import FileEvents
from sandbox.workspace.mounts.prefilter import is_watched_git_dir
from sandbox.workspace.repository import Repository

MAX_NOTES = 10
MAX_BRANCHES = 500
MAX_TREE_DEPTH = 20

_PERMIT_KEPT_SECONDS = 60
_NOTIFIER = "/usr/bin/notify-send"

_SECTION = re.compile(rb'\[(\w+)(?: "[^"\\]*")?\]')
_SETTING = re.compile(rb"([\w-]+) ?= ?([^\\]*)")
_RUNS_NOTHING = re.compile(
    rb"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks|autocrlf"
    rb"|eol|longpaths|sparsecheckout(cone)?)|user\.(name|email)|(commit|tag)\.gpgsign|gc\.auto|init\.defaultbranch"
    rb"|remote\.(url|fetch|mirror|tagopt|promisor|partialclonefilter)|branch\.(remote|merge|rebase)"
    rb"|submodule\.(url|active)|extensions\.(objectformat|refstorage|worktreeconfig|relativeworktrees)"
    rb"|lfs\.repositoryformatversion|advice\.\w+"
)


@contextmanager
def permit(workspace: str, paths: Iterable[str] = ("",)) -> Iterator[str]:
    """Tell every sandbox, in any process and workspace, that what appears at these paths meanwhile is approved.

    A permit is a file that lists the paths. It counts while it is locked, and afterwards for what was changed before
    its mtime, since a sandbox may look only later. Yields the file's name.
    """
    folder = _permits_folder()
    folder.mkdir(exist_ok=True)
    for old in folder.iterdir():
        with suppress(OSError):
            if old.stat().st_mtime < time.time() - _PERMIT_KEPT_SECONDS and not is_held(old):
                old.unlink()
    name = os.urandom(8).hex()
    with locked(folder / name, create=True) as lock:
        (folder / name).write_bytes(
            b"\0".join(os.fsencode(os.path.join(workspace, path).rstrip("/")) for path in paths)
        )
        try:
            yield name
        finally:
            os.utime(lock.descriptor)


class Quarantine:
    """Compares the protected paths with what was accepted before. Not thread-safe."""

    def __init__(self, repository: Repository, activity: Activity) -> None:
        self._repository, self._workspace, self._activity = repository, repository.workspace, activity
        self._commits: KnownCommits | None = None
        self._saved: object = None
        self._as_committed: set[str] = set()
        """Paths that stay only while they match a commit."""
        self._accepted: dict[str, str | None] = {}
        """The protected paths that may stay, each with its text if it is a link."""
        self._before = GuardedPaths()
        self._git_dirs: set[str] = set()
        self._unlistable: set[str] = set()
        self.own_permits: set[str] = set()
        """The permits that this sandbox holds for others to see. Its own calls go by `granted`."""
        self.on_probation = False
        """Whether some new paths are harmless so far, and can still be written."""
        self._notes: list[Note] = []
        self._notes_left_out = 0

    def accept(self, guarded: GuardedPaths) -> None:
        """Let all that is protected now stay."""
        self._accepted = {path: guarded.links.get(path) for path in guarded.protected}
        self._before, self._git_dirs, self._unlistable = guarded, set(guarded.git_dirs), set(guarded.unlistable)
        self.on_probation, self._as_committed = False, set()

    def arm(self, granted: frozenset[str]) -> None:
        """Call before a write lane runs anything."""
        self._commits = self._commits or KnownCommits.latest(self._repository)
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

    def recover(self, guarded: GuardedPaths) -> None:
        """Inspect what the lanes of dead sandboxes made while nobody was looking."""
        for dead in abandoned(self._workspace):
            theirs = Quarantine(self._repository, dead)
            theirs._accepted, theirs._git_dirs = dead.state["accepted"], set(dead.state["git_dirs"])
            theirs._before = GuardedPaths(named=set(dead.state["named"]))
            theirs._commits = KnownCommits(self._repository, dead.state["tips"])
            theirs.inspect(guarded, frozenset(dead.state["granted"]), dead.rules_out)
            self._notes += [Note(f"An earlier sandbox was killed. {note.text}") for note in theirs.take_notes()]

    def is_outdated_by(self, events: FileEvents) -> bool:
        """Whether a path that matched a commit may no longer do so."""
        return bool(self._as_committed) and any(covered(p, self._as_committed) for p in events.moved | events.written)

    def inspect(
        self, guarded: GuardedPaths, granted: frozenset[str], is_foreign: Callable[[str], bool]
    ) -> tuple[bool, list[str]]:
        """Move away what a lane may have planted. Returns whether any was moved, and the new paths that others made.

        `is_foreign` tells whether a path cannot be the work of a lane.
        """
        planted: dict[str, str] = {}
        foreign = []
        self._as_committed = set()
        for path in sorted(guarded.protected):
            text = guarded.links.get(path)
            if self._accepted.get(path, False) == text or beneath(path, planted) or beneath(path, self._as_committed):
                continue
            git_dir = _git_dir_of(path, guarded)
            forbidden = path in guarded.forbidden and covered(path, granted) and not beneath(path, guarded.forbidden)
            if not forbidden and (_is_among(path, granted, text) or self._was_there_before(path, guarded)):
                self._accepted[path] = text
            elif is_foreign(path) or (not forbidden and self._is_permitted(path, text)):
                self._accepted[path] = text
                foreign.append(path)
            elif forbidden:
                planted[path] = guarded.protected[path]
            elif (git_dir or path.endswith("/.git")) and is_harmless_to_git(path, self._workspace):
                self.on_probation = True
            elif self._commits and self._commits.hold(path):
                self.on_probation = True
                self._as_committed.add(path)
            elif git_dir and git_dir not in self._git_dirs and "/.git/" not in git_dir + "/":
                # The folder's `config` or `hooks` may be the user's own. Without HEAD, git passes it by.
                planted[git_dir + "/HEAD"] = "it made its folder a repository whose settings git would run"
            else:
                planted[path] = guarded.protected[path]
        self._before = guarded
        moved = [path for path, why in planted.items() if self._move_and_report(path, why)]
        return bool(moved), foreign

    def entries_beside(self, granted: frozenset[str], guarded: GuardedPaths) -> dict[str, set[str]]:
        """What the protected folders above granted paths hold. The call can write there, but may add nothing else."""
        above = {folder for path in granted for folder in parents(path)}
        above = {folder for folder in above if covered(folder, guarded.protected) or folder in guarded.around_source}
        return {f: set(names_in(f)) for f in above if not covered(f, granted) and os.path.realpath(f) == f}

    def inspect_after_call(self, guarded: GuardedPaths, granted: frozenset[str], beside: dict[str, set[str]]) -> None:
        """Move away what was added `beside` granted paths, and repositories in folders that we can no longer list.

        These wait for the end of the call, because programs write temporary files and lock folders for a while.
        """
        for folder, names in self.entries_beside(granted, guarded).items():
            for path in (f"{folder}/{name}" for name in names - beside.get(folder, set())):
                if not self._is_approved(path, granted, guarded.links.get(path)):
                    self._move_and_report(path, "its folder is protected")
        for folder in guarded.unlistable - self._unlistable:
            for path in (folder + "/.git", folder + "/HEAD"):
                if os.path.lexists(path) and not self._is_approved(path, granted, None):
                    self._move_and_report(path, "git on the host runs what it names")

    def take_notes(self) -> tuple[Note, ...]:
        notes, more = self._notes, self._notes_left_out
        self._notes, self._notes_left_out = [], 0
        return (*notes, Note(f"{more:,} more protected paths were moved there too.")) if more else tuple(notes)

    def _is_approved(self, path: str, granted: frozenset[str], link: str | None) -> bool:
        return _is_among(path, granted, link) or self._is_permitted(path, link) or self._activity.rules_out(path)

    def _is_permitted(self, path: str, link: str | None) -> bool:
        return any(_is_among(path, paths, link) for paths in self._others_permits(path))

    def _others_permits(self, path: str) -> Iterator[frozenset[str]]:
        folder, found = _permits_folder(), status(path)
        for name in set(names_in(str(folder))) - self.own_permits:
            with suppress(OSError):
                if is_held(folder / name) or (found and found.st_ctime_ns <= (folder / name).stat().st_mtime_ns):
                    yield frozenset(os.fsdecode((folder / name).read_bytes()).split("\0"))

    def _was_there_before(self, path: str, guarded: GuardedPaths) -> bool:
        """Whether a path is only newly protected, and not new.

        It lies in an accepted folder, it was there before something came to point at it, or it is an accepted path
        that the host has renamed.
        """
        if any(self._accepted.get(folder, "") is None for folder in parents(path)):
            return True
        if path in guarded.named:
            return path not in self._before.named
        known = guarded.identities.get(path)
        return (
            known is not None
            and path not in guarded.links
            and any(self._before.identities.get(old) == known for old in self._accepted if old not in guarded.protected)
        )

    def _move_and_report(self, path: str, why: str) -> bool:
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
        if self._notes_left_out:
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

    def _note(self, text: str) -> None:
        if len(self._notes) < MAX_NOTES:
            self._notes.append(Note(text))
        else:
            self._notes_left_out += 1

    def _move(self, path: str) -> str:
        """Move a path to the quarantine folder, and return where it is now. A link that it replaced is put back.

        It first gets a harmless name where it is, which takes one step even if the rest is a slow copy or fails.
        """
        above, name = os.path.split(path)
        aside = ".sandbox-quarantine-" + os.urandom(8).hex()
        with opened_folder(above) as folder, _writable(folder):
            os.rename(name, aside, src_dir_fd=folder, dst_dir_fd=folder)
            if (text := self._accepted.get(path)) is not None:
                with suppress(FileExistsError):
                    os.symlink(text, name, dir_fd=folder)
            batch = f"{datetime.now():%Y%m%dT%H%M%S-%f}-{aside[-6:]}"
            kept = _quarantine_folder(self._workspace) / batch / _relative(path, self._workspace)
            try:
                kept.parent.mkdir(parents=True)
                shutil.move(f"{above}/{aside}", kept)
            except OSError:
                return visible(f"{above}/{aside}", one_line=True)
        return visible(str(kept), one_line=True)


def quarantined(workspace: str, but: Iterable[str] = ()) -> list[tuple[str, str]]:
    """Each batch's name and the path in the workspace that holds all of it, oldest first."""
    found = []
    for batch in sorted(set(names_in(str(_quarantine_folder(workspace)))).difference(but)):
        top = path = str(_quarantine_folder(workspace) / batch)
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
    copies = [
        str(_quarantine_folder(workspace) / batch / _relative(path, workspace)) for batch, _ in quarantined(workspace)
    ]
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
    """Whether approval for `paths` covers this one: it is at or beneath one, or is a real folder on the way to one."""
    return covered(path, paths) or (link is None and is_folder(path) and any(path in parents(p) for p in paths))


def _git_dir_of(path: str, guarded: GuardedPaths) -> str | None:
    """The git folder of which this is a control, or a hook."""
    for control in (path, os.path.dirname(path)):
        folder, name = os.path.split(control)
        if name in CONTROLS and folder in guarded.git_dirs:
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


def _quarantine_folder(workspace: str) -> Path:
    return places.workspace_state_dir(workspace) / "quarantine"


def _permits_folder() -> Path:
    """One folder for all workspaces, since one may lie inside another."""
    return places.state_dir() / "permits"


class KnownCommits:
    """The latest commits of the workspace's branches. A checkout of one may bring back protected files."""

    def __init__(self, repository: Repository, tips: list[str]) -> None:
        self._git, self._checkout = repository.git, checkout_around(repository.workspace)
        self._matched: set[tuple[str, bytes]] = set()
        self.tips = tips

    @classmethod
    def latest(cls, repository: Repository) -> "KnownCommits":
        """Call it before any lane can write, since a lane can commit."""
        commits = cls(repository, [])
        newest = ("--format=%(objectname)", "--sort=-committerdate", f"--count={MAX_BRANCHES}")
        tips = commits._run("for-each-ref", *newest, "refs/heads", "refs/remotes").decode().split()
        commits.tips = list(dict.fromkeys(tips))
        return commits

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
        if (found := status(path)) is None or depth > MAX_TREE_DEPTH:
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
        return bytes.fromhex(object_id(kind, content, len(self.tips[0])))

    def _run(self, *words: str, asked: list[str] | None = None) -> bytes:
        stdin = os.fsencode("".join(f"{line}\n" for line in asked or ()))
        return self._git.run(self._checkout, *words, stdin=stdin) if self._checkout else b""


def is_harmless_to_git(path: str, workspace: str) -> bool:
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
    return is_harmless_config(content, folder, workspace)


def is_harmless_config(content: bytes, git_dir: str, workspace: str) -> bool:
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
