"""Gathers what a policy needs to know about the host, so that judging itself reads no file."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial

from sandbox.fs.alias import NO_ALIAS, Alias
from sandbox.fs.paths import names_in, within
from sandbox.fs.system import IGNORES_CASE, caseless, real_path
from sandbox.lanes.lane_files import FileKind, Files
from sandbox.lanes.plan import Root
from sandbox.places import host_home
from sandbox.policy import PolicyContext
from sandbox.policy.context import in_sandbox_tmp
from sandbox.workspace.git_needs import signing_key, unnamed_writes
from sandbox.workspace.repository import Repository

_DESCRIPTOR = re.compile(r"/dev/std(in|out|err)|/(dev|proc/self)/fd/\d+")


def policy_context(
    repository: Repository,
    *,
    cwd: str | None = None,
    can_preview: bool = True,
    mounted: Callable[[str], bool] = lambda path: False,
) -> PolicyContext:
    """The context of a call in the repository's workspace. Every other context is a `replace` of one made here."""
    workspace, home = repository.workspace, host_home()
    return PolicyContext(
        workspace,
        cwd or workspace,
        home,
        can_preview,
        resolve=resolver(workspace, home, lambda: repository.entered_by, repository.alias),
        spared=repository.spared,
        host_runs=partial(_host_runs_any_spelling, repository) if IGNORES_CASE else repository.host_runs,
        rewrites=repository.rewrites,
        mounted=mounted,
        git_root=repository.root_of,
        git_aliases=repository.aliases,
        names_in=names_in,
        alias=repository.alias,
        signing_key=partial(signing_key, repository),
        unnamed_writes=partial(unnamed_writes, repository),
    )


def root_context(root: Root, files: Callable[[], AbstractContextManager[Files]]) -> PolicyContext:
    """The context of a call on a private root. All its facts come from a lane, and none from the host's own paths."""

    def resolve(path: str) -> str:
        plain = "/" + os.path.normpath(path).lstrip("/")
        if "\0" in path or _DESCRIPTOR.fullmatch(plain):
            return plain
        with files() as found:
            return found.resolve(path)

    def is_folder(path: str) -> bool:
        with files() as found:
            return found.probe([found.resolve(path)])[0].kind is FileKind.FOLDER

    top, home = root.workdir, root.image.home
    return PolicyContext(top, top, home, False, resolve, lambda path: False, is_folder=is_folder, private_root=True)


def resolver(
    workspace: str, home: str | None = None, entered_by: Callable[[], Iterable[str]] = tuple, alias: Alias = NO_ALIAS
) -> Callable[[str], str]:
    """A `PolicyContext.resolve` that follows links on the host. A command has its own /tmp, and its own descriptors.

    A path in /tmp by which a caller `entered_by` the workspace leads there all the same.
    """
    users_home = home or host_home()

    def resolve(path: str) -> str:
        plain = "/" + os.path.normpath(path).lstrip("/")
        if "\0" in path or _DESCRIPTOR.fullmatch(plain):
            return plain
        if alias:
            plain = alias.on_host(alias.unfolded(plain))
        if in_sandbox_tmp(plain, workspace, users_home):
            ways = (way for way in entered_by() if within(plain, way) and os.path.realpath(way) == workspace)
            return next((resolve(workspace + plain[len(way) :]) for way in ways), plain)
        if alias:
            path = plain = alias.resolve(path)
            if not IGNORES_CASE:
                return path
        if IGNORES_CASE:
            return _as_lanes_have_it(real_path(path), workspace, users_home)
        if plain == path and not _has_link(path, len(workspace) if within(path, workspace) else 0):
            return path
        return os.path.realpath(path)

    return resolve


def _host_runs_any_spelling(repository: Repository, path: str) -> bool:
    """A preview's changes are spelled as the command chose. What does not exist yet, git looks for in small letters."""
    stored = os.path.join(real_path(os.path.dirname(path)), os.path.basename(path))
    top = repository.workspace if within(stored, repository.workspace) else ""
    return any(map(repository.host_runs, {path, stored, real_path(path), top + caseless(stored[len(top) :])}))


def _as_lanes_have_it(path: str, workspace: str, home: str) -> str:
    """On macOS, /etc and /tmp lead into /private. A lane has its own of both, and no /private."""
    own = within(path, "/private/etc") or within(path, "/private/tmp")
    shown = within(path, workspace) or within(path, home) or within(workspace, path)
    return path.removeprefix("/private") if own and not shown else path


def _has_link(path: str, start: int) -> bool:
    """Whether a component after `start` is a link. It is asked on every call, and costs a third of `realpath`."""
    end = start
    while end < len(path):
        end = (path + "/").find("/", end + 1)
        try:
            if stat.S_ISLNK(os.lstat(path[:end]).st_mode):
                return True
        except OSError:
            break
    return False
