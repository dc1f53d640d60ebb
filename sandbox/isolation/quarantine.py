"""Protected paths that did not exist cannot be mounted over. One that a lane creates unasked is moved away."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sandbox import places
from sandbox.hostgit import CONTROLS
from sandbox.isolation.inert import is_inert
from sandbox.isolation.survey import Survey
from sandbox.pathnames import beneath, covered, is_folder, names_in, opened_folder, parents, status
from sandbox.text import visible

_PERMIT_KEPT = 60
_MOST_NOTES = 10


@contextmanager
def permit(workspace: str, paths: Iterable[str] = ("",)) -> Iterator[str]:
    """Tell every guard of this workspace, in any process, that what appears at these paths meanwhile is approved."""
    folder = _permits(workspace)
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

    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        self._accepted: dict[str, str | None] = {}
        """Each with its text, if it is a link."""
        self._before = Survey()
        self._git_dirs: set[str] = set()
        self._sealed: set[str] = set()
        self.own_permits: set[str] = set()
        self.on_probation = False
        """Whether a new repository's files are harmless so far, and can still be written."""
        self._notes: list[str] = []
        self._unlisted = 0

    def accept(self, survey: Survey) -> None:
        self._accepted = {path: survey.links.get(path) for path in survey.protected}
        self._before, self._git_dirs, self._sealed = survey, set(survey.git_dirs), set(survey.sealed)
        self.on_probation = False

    def inspect(self, survey: Survey, granted: frozenset[str]) -> bool:
        """Move away what a lane may have planted, and say whether there was any."""
        planted: dict[str, str] = {}
        for path in sorted(survey.protected):
            text = survey.links.get(path)
            if self._accepted.get(path, False) == text or beneath(path, planted):
                continue
            git_dir = _git_dir_of(path, survey)
            if path in survey.forbidden and covered(path, granted) and not beneath(path, survey.forbidden):
                planted[path] = survey.protected[path]
            elif self._is_approved(path, granted, text) or self._is_not_the_lanes(path, survey):
                self._accepted[path] = text
            elif (git_dir or path.endswith("/.git")) and is_inert(path, self._workspace):
                self.on_probation = True
            elif git_dir and git_dir not in self._git_dirs and "/.git/" not in git_dir + "/":
                # The folder's `config` or `hooks` may be the user's own. Without HEAD, git passes it by.
                planted[git_dir + "/HEAD"] = "it made its folder a repository whose settings git would run"
            else:
                planted[path] = survey.protected[path]
        self._before = survey
        return any([self._remove(path, why) for path, why in planted.items()])  # noqa: C419 (all must be tried)

    def entries_beside(self, granted: frozenset[str], survey: Survey) -> dict[str, set[str]]:
        """What the protected folders above granted paths hold."""
        above = {folder for path in granted for folder in parents(path) if covered(folder, survey.protected)}
        return {f: set(names_in(f)) for f in above if not covered(f, granted) and os.path.realpath(f) == f}

    def inspect_after_call(self, survey: Survey, granted: frozenset[str], beside: dict[str, set[str]]) -> None:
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
        def among(paths: frozenset[str]) -> bool:
            return covered(path, paths) or (link is None and is_folder(path) and any(path in parents(p) for p in paths))

        return among(granted) or any(map(among, self._permitted_elsewhere(path)))

    def _permitted_elsewhere(self, path: str) -> Iterator[frozenset[str]]:
        folder, found = _permits(self._workspace), status(path)
        for name in set(names_in(str(folder))) - self.own_permits:
            with suppress(OSError):
                if _is_held(folder / name) or (found and found.st_ctime_ns <= (folder / name).stat().st_mtime_ns):
                    yield frozenset(os.fsdecode((folder / name).read_bytes()).split("\0"))

    def _is_not_the_lanes(self, path: str, survey: Survey) -> bool:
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
            return False
        self._note(
            f"{shown} is protected ({why}) and appeared without approval, so it was moved to {kept}. "
            "If it is needed, write it with a file tool, so that the user is asked. "
            "If no command of yours made it, the user or their editor did: tell them where it is."
        )
        return True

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
            batch = time.strftime("%Y%m%dT%H%M%S-") + aside[-6:]
            kept = places.workspace_state_dir(self._workspace) / "quarantine" / batch / _relative(path, self._workspace)
            try:
                kept.parent.mkdir(parents=True)
                shutil.move(f"{above}/{aside}", kept)
            except OSError:
                return visible(f"{above}/{aside}", one_line=True)
        return visible(str(kept), one_line=True)


def _git_dir_of(path: str, survey: Survey) -> str | None:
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


def _permits(workspace: str) -> Path:
    return places.workspace_state_dir(workspace) / "permits"


def _is_held(file: Path) -> bool:
    with open(file, "rb") as opened:
        try:
            fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
