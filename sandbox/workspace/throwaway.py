"""Filling and removing a workspace that we made ourselves, such as one of the service's."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from sandbox.errors import ToolError
from sandbox.fs import nofollow
from sandbox.fs.paths import parents
from sandbox.places import workspace_state_dir

MAX_PATH, MAX_NAME, MAX_DEPTH = 2048, 255, 64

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
    """Fill an empty workspace, in which no call has run, with files that `check_first_files` has passed.

    They are the project as it was before the agent came, so no rule is asked. Rules bind from the first call on.
    """
    for path, content in files.items():
        folder, name = os.path.split(f"{workspace}/{path}")
        mode = 0o777 if content.startswith(b"#!") else 0o666
        with nofollow.opened_folder(folder, create=True) as above:
            descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=above)
        with open(descriptor, "wb") as file:
            file.write(content)
        if f"/{path}".endswith("/.git/HEAD"):  # git needs these two even when they are empty.
            for needed in ("objects", "refs"):
                os.makedirs(f"{folder}/{needed}", exist_ok=True)


def remove_workspace(workspace: str, keep: str | None = None) -> None:
    """Remove a workspace whose sandbox is closed, and its state, but for the files whose names start with `keep`."""
    state = workspace_state_dir(workspace)
    for path in [entry for entry in state.iterdir() if not entry.name.startswith(keep)] if keep else [state]:
        nofollow.remove(path)
    nofollow.remove(workspace)
