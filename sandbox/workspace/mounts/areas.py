"""The host's folders that lanes work in: the workspace, its repository, and what the policy adds.

A workspace may be a worktree or a subfolder of a repository. git then needs folders that lie outside it, so lanes are
shown those too, with the hooks and filters that it runs. So are the project's dependencies in other folders, where a
`read` rule allows it. The sandbox's own folders, called `private` throughout this package, are never shown.
"""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from sandbox import places
from sandbox.errors import SetupError
from sandbox.fs.paths import covered, outermost, parents, within
from sandbox.model import Access, Action
from sandbox.policy import Policy
from sandbox.policy.judge_paths import read_part
from sandbox.policy.path_rules import in_toolchain
from sandbox.workspace.git import CONTROLS, checkout_around, checkout_at, in_git_folder, pointer, submodule_dirs
from sandbox.workspace.mounts.git_settings import paths_for_git
from sandbox.workspace.outside_dependencies import outside_dependencies
from sandbox.workspace.policy_context import policy_context
from sandbox.workspace.repository import Repository

RESERVED = frozenset({"/proc", "/sys", "/dev", "/sandbox"})
"""Each lane has its own version of these, so the host's cannot be shown."""
MAX_SEARCHED_DEPENDENCIES = 20
"""In how many dependencies we look for further ones."""


class Areas(NamedTuple):
    """All paths are absolute and resolved."""

    workspace: str
    writable: tuple[str, ...] = ()
    """Beyond the workspace, and only for the write lane."""
    readable: tuple[str, ...] = ()
    levels: tuple[str, ...] = ()
    """The folders from the workspace's parent up to its repository's root. Their untracked entries are hidden."""
    git_withheld: bool = False
    """Whether there is a repository that lanes are not shown."""
    only_to_read: tuple[str, ...] = ()
    """Those of `readable` that the policy does not mount by name. No lane may use a socket in them."""
    spelled: tuple[str, ...] = ()
    """The areas as people and settings spell them, with the links on the way."""
    git_folder: str | None = None
    """The one of `writable` that is the repository's own, which a view covers as it does the workspace."""

    @property
    def roots(self) -> tuple[str, ...]:
        """The folders to search for hidden and protected paths. None lies in another."""
        return tuple(filter(os.path.isdir, outermost((self.workspace, *self.writable, *self.readable))))


def find_areas(
    repository: Repository, policy: Policy, home: str, private: Iterable[str], dependencies: Iterable[str] = ()
) -> Areas:
    """`dependencies` are from `allowed_dependencies`, which is too slow to ask each time."""
    workspace, checkout = repository.workspace, repository.checkout
    writable, readable, levels, withheld = [], [], [], False
    if checkout and not all(within(path, workspace) for path in checkout):
        # Without the rest of its work tree, git would take that for deleted. A home folder is too much to show.
        nested = checkout.root != workspace
        withheld = not repository.owns(checkout) or (
            nested and (within(home, checkout.root) or not repository.tracked(workspace))
        )
        if not withheld:
            writable += [checkout.git_dir, checkout.common_dir]
            levels = [folder for folder in parents(workspace) if within(folder, checkout.root)]
            readable += levels[-1:]
    for mount in policy.mounts:
        (writable if mount.writable else readable).append(os.path.realpath(mount.path))
    shown = {workspace, *writable, *readable}
    withheld = withheld and not (checkout and all(covered(path, shown) for path in checkout))
    context = replace(policy_context(repository), host_tmp=True)

    def may_add(path: str) -> bool:
        too_wide = within(home, path) or within(workspace, path)
        is_plain = os.path.isdir(path) or os.path.isfile(path)
        return is_plain and not (too_wide or in_toolchain(path) or policy.book.hiding_either(path, context))

    def beyond(paths: list[str]) -> tuple[str, ...]:
        return tuple(p for p in outermost(paths) if not within(p, workspace) and _may_show(p, frozenset(private)))

    for_git = paths_for_git(repository, only_users=policy.book.defaults["outside"] is Action.DENY)
    wanted = [path for path in (*for_git, *dependencies) if may_add(os.path.realpath(path))]
    added = [path for path in map(os.path.realpath, wanted) if not covered(path, shown)]
    spelled = {*wanted, *(mount.path for mount in policy.mounts), *([checkout.root + "/.git"] if checkout else ())}
    # An added folder gives way to what the policy mounts in it, which may be a socket.
    only_to_read = beyond([path for path in added if not any(within(other, path) for other in shown)])
    readable += only_to_read
    areas = Areas(
        workspace, beyond(writable), beyond(readable), tuple(levels), withheld, only_to_read, tuple(sorted(spelled))
    )
    common = checkout.common_dir if checkout and repository.owns(checkout) else ""
    viewable = common in areas.writable and in_git_folder(os.path.relpath(common, workspace))
    return areas._replace(git_folder=common) if viewable else areas


def allowed_dependencies(repository: Repository, policy: Policy, home: str) -> list[str]:
    """The project's dependencies outside the workspace, and theirs, that the policy lets every call read.

    A folder that a person has given from the prompt counts as one.
    """
    book, context = policy.book, replace(policy_context(repository), host_tmp=True)
    if not book.allowed_reads.matchers and book.defaults["outside"] is not Action.ALLOW:
        return []
    given = filter(os.path.isdir, book.given_paths)
    found = [path for path in given if read_part(book, path, context).action is Action.ALLOW]
    projects = [repository.workspace]
    if repository.alias and not policy.image:  # A fork's `../lib` is beside its parent.
        projects.append(repository.alias.lane)
    for project in projects:
        for path, spelled, _ in outside_dependencies(project, home):
            if not in_toolchain(path) and read_part(book, path, context).action is Action.ALLOW:
                found.append(spelled)
                if not covered(path, projects) and len(projects) <= MAX_SEARCHED_DEPENDENCIES:
                    projects.append(path)
    return found


def usable(access: Access, private: frozenset[str]) -> Access:
    """The part of `access` that mounts can give. Only paths that exist can be shown, and never our own.

    `.git/config` is wherever git keeps it, and takes in the submodules' own, which `git submodule update` rewrites.
    """
    writable = {spelling for path in access.writable for spelling in _with_git_counterparts(path)}
    files, readable = (tuple(p for p in paths if _may_show(p, private)) for paths in (access.files, access.readable))
    granted = tuple(sorted(path for path in writable if not covered(path, private)))
    return replace(access, files=files, readable=readable, writable=granted)


def _may_show(path: str, private: frozenset[str]) -> bool:
    return path not in ("/", "/tmp") and not covered(path, RESERVED | private) and os.path.exists(path)


def own_places(scratch: str) -> list[str]:
    """Our state, settings and sockets, as they are spelled."""
    return [scratch, *map(str, (places.state_dir(), places.config_dir(), *places.system_config_dirs()))]


def check_workspace(workspace: str, private: frozenset[str]) -> None:
    if workspace in ("/", "/etc", "/usr") or covered(workspace, RESERVED | private):
        raise SetupError(
            f"{workspace} cannot be a workspace: the sandbox needs it for itself. Choose a project's folder."
        )


def _with_git_counterparts(path: str) -> set[str]:
    """A path that a call may write, and the others that git writes when it changes that one."""
    paths = {path, os.path.realpath(path)}
    if (tree := checkout_at(path)) and pointer(tree.git_dir + "/gitdir") == path + "/.git":
        paths.add(tree.git_dir)  # A worktree goes with its own git folder.
    git_dir, _, control = path.rpartition("/")
    if control == "commondir" and git_dir.rpartition("/")[0].endswith("/worktrees"):
        paths.add(git_dir)
        if (entry := pointer(git_dir + "/gitdir")) and pointer(entry, b"gitdir: ") == git_dir:
            paths.add(os.path.dirname(entry))
        return paths
    for entry in (path, *parents(path)):
        folder, name = os.path.split(entry)
        if name == ".git":
            inner = path[len(entry) + 1 :]
            checkout = checkout_around(folder) if inner.split("/")[0] in CONTROLS else checkout_at(folder)
            if checkout:
                paths.update(os.path.normpath(f"{git_dir}/{inner}") for git_dir in checkout[1:])
            if checkout and inner == "config":
                paths.add(checkout.git_dir + "/config.worktree")
                paths.update(module + "/config" for module in submodule_dirs(checkout.git_dir))
            break
    return paths
