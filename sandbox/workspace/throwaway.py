"""Making, filling and removing a workspace of our own: one of the service's, a fork's, or one for an image."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from threading import Thread

from sandbox.errors import SandboxError, ToolError
from sandbox.fs import nofollow
from sandbox.fs.files import try_lock
from sandbox.fs.paths import names_in, parents
from sandbox.lanes.lane_files import FileKind, Files
from sandbox.lanes.scratch import new_locked_folder
from sandbox.model import Process, Runner
from sandbox.places import throwaway_dir, workspace_state_dir
from sandbox.workspace.origin import ROOT_FOLDER

MAX_PATH, MAX_NAME, MAX_DEPTH = 2048, 255, 64

_WORKSPACE_LINK = ".sandbox-workspace"

# A sandbox takes a repository that it finds for the user's own, and mounts the folders that it names. So only those of
# git's files are taken that name no path and no program.
_IN_GIT = re.compile(r"(?:^|/)\.git(?:/(.*))?\Z", re.IGNORECASE | re.DOTALL)
_GIT_DATA = re.compile(
    r"([A-Z]+_)?HEAD|COMMIT_EDITMSG|index|packed-refs|shallow|description|info/(exclude|refs)|hooks/[\w-]+\.sample"
    r"|(refs|logs)(/[^./][^/]*)+|objects/([0-9a-f]{2}|pack)/\w[\w.-]*|objects/info/(packs|commit-graph)"
)
_PLAIN_CONFIG = re.compile(
    rb"""\s*(\[(core|user|remote|branch|extensions)( "[\w./-]*")?\]|(repositoryformatversion|filemode|bare|symlinks"""
    rb"|logallrefupdates|ignorecase|precomposeunicode|objectformat|name|email|url|fetch|tagOpt|remote|merge) = [^\\]*)?"
)


def check_first_files(files: Mapping[str, bytes]) -> None:
    """Raise `ToolError` unless each path names a file of its own inside a workspace."""
    for path in files:
        if why := _fault(path, files):
            raise ToolError(f"A sandbox cannot start with the file {path[:200]!r}: {why}.")


def _fault(path: str, files: Mapping[str, bytes]) -> str | None:
    try:
        names = os.fsencode(path).split(b"/")
    except UnicodeError:
        return "its name is not valid text"
    if "\0" in path or {b"", b".", b".."}.intersection(names):
        return "give a relative path such as src/main.py, with no `.` or `..` in it"
    if len(names) > MAX_DEPTH or max(map(len, names)) > MAX_NAME or sum(map(len, names)) > MAX_PATH:
        return f"a path has at most {MAX_DEPTH} names, each of {MAX_NAME} bytes, and {MAX_PATH:,} bytes in all"
    if (inside := _IN_GIT.search(path)) and not _is_git_data(inside[1] or "", files[path]):
        return (
            "it could make git read or run any path of this machine. Of a .git folder, send HEAD, the index, refs and "
            "objects, and a config with no more than `git clone` writes"
        )
    if any(folder[1:] in files for folder in parents("/" + path)):
        return "a folder above it is also given as a file"
    return None


def _is_git_data(name: str, content: bytes) -> bool:
    if name == "config":
        return all(map(_PLAIN_CONFIG.fullmatch, content.splitlines()))
    return bool(_GIT_DATA.fullmatch(name))


def write_first_files(workspace: str, files: Mapping[str, bytes]) -> None:
    """Give a workspace in which no call has run the files that `check_first_files` has passed.

    They are the project as it was before the agent came, so no rule is asked. Rules bind from the first call on.
    """
    for path, content in files.items():
        folder, name = os.path.split(f"{workspace}/{path}")
        mode = 0o777 if content.startswith(b"#!") else 0o666
        with nofollow.opened_folder(folder, create=True) as above:
            with suppress(FileNotFoundError):  # It came with the image.
                os.unlink(name, dir_fd=above)
            descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=above)
        with open(descriptor, "wb") as file:
            file.write(content)
        if f"/{path}".endswith("/.git/HEAD"):  # git needs these two even when they are empty.
            for needed in ("objects", "refs"):
                os.makedirs(f"{folder}/{needed}", exist_ok=True)


def write_in_lane(runner: Runner, workdir: str, files: Mapping[str, bytes]) -> None:
    """As `write_first_files`, on a private root, which only a lane can write."""
    lane = Files(runner)
    for name, content in files.items():
        try:
            path = lane.resolve(os.path.join(workdir, name))
            exists = lane.probe([path])[0].kind is not FileKind.MISSING
            lane.replace(path, lane.load(path)[0] if exists else None, content)
        except OSError as error:
            raise ToolError(f"A sandbox cannot start with the file {name[:200]!r}: {error.strerror}.") from None
    if scripts := [name for name, content in files.items() if content.startswith(b"#!")]:
        listing = os.fsencode("".join(f"./{name}\0" for name in scripts))
        runner.run(Process("mapfile -d '' names; chmod +x \"${names[@]}\"", workdir, 60, stdin=listing))


def remove_workspace(workspace: str, keep: str | None = None) -> None:
    """Remove a workspace whose sandbox is closed, and its state, but for the files whose names start with `keep`."""
    _remove_state(workspace, keep)
    nofollow.remove(workspace)


def _remove_state(workspace: str, keep: str | None) -> None:
    state = workspace_state_dir(workspace)
    had_root = (state / ROOT_FOLDER).exists()
    for path in [entry for entry in state.iterdir() if not entry.name.startswith(keep)] if keep else [state]:
        nofollow.remove(path)
    if had_root:
        from sandbox.lanes.roots.layer_store import remove_unheld

        remove_unheld()


class Throwaway:
    """A folder for one workspace. It is locked while its process lives, so that others can tell when to remove it."""

    def __init__(self, top: str, subfolder: str, keep: str | None = None) -> None:
        """The workspace is to be at `top` and then `subfolder`. State files that start with `keep` stay."""
        throwaway_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder, self._lock = new_locked_folder(throwaway_dir())
        self._keep, self._pid = keep, os.getpid()
        self.top, self.workspace = f"{self._folder}{top}", f"{self._folder}{top}{subfolder}"
        (self._folder / _WORKSPACE_LINK).symlink_to(self.workspace)
        os.makedirs(self.top)

    def remove(self) -> None:
        """Call it once its sandbox is closed. A forked child leaves its parent's folder alone."""
        with self._lock:
            if os.getpid() == self._pid:
                _remove_throwaway(self._folder, self._keep)


def remove_abandoned(keep: str) -> Thread | None:
    """Begin to remove the throwaway workspaces of processes that were killed, if there are any throwaways at all."""

    def sweep(folders: list[Path]) -> None:
        for folder in folders:
            with suppress(OSError, SandboxError):  # It is tried again at the next start.
                if lock := try_lock(folder):
                    with lock:
                        _remove_throwaway(folder, keep)

    top = throwaway_dir()
    if not (folders := [top / name for name in names_in(str(top))]):
        return None
    thread = Thread(target=sweep, args=[folders], name="sandbox-sweep", daemon=True)
    thread.start()
    return thread


def _remove_throwaway(folder: Path, keep: str | None) -> None:
    """The state goes first, as only the folder says where that is."""
    if (link := folder / _WORKSPACE_LINK).is_symlink():
        _remove_state(os.readlink(link), keep)
    nofollow.remove(folder)
