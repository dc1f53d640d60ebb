"""The exceptions to what searches skip: whatever git tracks."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from sandbox.fs.paths import names_in, parents, status, within
from sandbox.tools.search.programs import Programs
from sandbox.workspace.git import Checkout, checkout_around, checkout_at
from sandbox.workspace.repository import Repository

_REMEMBERED = 512


class Tracked(NamedTuple):
    """Absolute paths."""

    ignored_files: frozenset[str] = frozenset()
    """Tracked, although a `.gitignore` names them."""
    folders: frozenset[str] = frozenset()
    """Those above the tracked files that a search would otherwise skip."""
    bulky: tuple[str, ...] = ()
    """Those of `folders` whose name would have them skipped."""


class _Memory(NamedTuple):
    sources: tuple[str, ...]
    stamps: list[tuple[int, int, int] | None]
    tracked: Tracked
    submodules: tuple[str, ...]


_memories: dict[tuple[str, str, bool], _Memory] = {}


def tracked_in(workspace: str, root: str, bulky: Sequence[str], programs: Programs) -> Tracked:
    """For a search of `root`: by the repository round it, or else by those directly in it, and by their submodules."""
    if checkout := checkout_around(root):
        pending = [(max(checkout.root, workspace, key=len), checkout, False)]
    else:
        folders = (f"{root}/{name}" for name in names_in(root))
        pending = [(folder, inner, False) for folder in folders if (inner := _checkout_in(folder))]
    found = []
    for folder, checkout, ignored in pending:
        if status(checkout.index_file):
            known = _recalled(workspace, folder, checkout, ignored, bulky, programs)
            found.append(known.tracked)
            inside = (path for path in known.submodules if within(path, root))
            pending += [(p, inner, p in known.tracked.ignored_files) for p in inside if (inner := _checkout_in(p))]
    if len(found) == 1:
        return found[0]
    return Tracked(
        frozenset(path for one in found for path in one.ignored_files),
        frozenset(path for one in found for path in one.folders),
        tuple({path for one in found for path in one.bulky}),
    )


def _checkout_in(folder: str) -> Checkout | None:
    return checkout_at(folder) if os.access(folder + "/.git", os.F_OK) and os.path.realpath(folder) == folder else None


def _recalled(
    workspace: str, folder: str, checkout: Checkout, all_ignored: bool, bulky: Sequence[str], programs: Programs
) -> _Memory:
    """Git is asked again only when its index or a `.gitignore` has changed."""
    known = _memories.get((workspace, folder, all_ignored))
    if known and known.sources[0] == checkout.index_file and known.stamps == _stamps(known.sources):
        return known

    def listed(*rules: str) -> list[str]:
        git = ("git", "-c", "core.fsmonitor=false", "ls-files", "-z", "--cached", "--ignored", *rules)
        return [f"{folder}/{name}" for name in programs.run(git, folder).text.split("\0")[:-1]]

    sources = (checkout.index_file, *(f"{p}/.gitignore" for p in (folder, *parents(folder)) if within(p, workspace)))
    stamps = _stamps(sources)
    notable = listed("--exclude=.gitignore", *(f"--exclude={name}/" for name in bulky))
    nested = tuple(path for path in notable if path.endswith("/.gitignore"))
    # Unlike git, newer ripgreps carry the outer rules into an inner repository.
    outer = [f"--exclude-from={file}" for file, stamp in zip(sources[2:], stamps[2:], strict=True) if stamp]
    stamps += _stamps(nested)
    ignored = listed("--exclude=*") if all_ignored else listed("--exclude-per-directory=.gitignore", *outer)
    submodules = tuple(p for p in Repository(workspace).gitlinks(checkout) if p.startswith(folder + "/"))
    holders = {os.path.dirname(path) for path in (*notable, *ignored)}.union(submodules)
    folders = frozenset(holders.union(*map(parents, holders)))
    tracked = Tracked(frozenset(ignored), folders, tuple(path for path in folders if os.path.basename(path) in bulky))
    if len(_memories) >= _REMEMBERED:
        _memories.clear()
    known = _memories[workspace, folder, all_ignored] = _Memory(sources + nested, stamps, tracked, submodules)
    return known


def _stamps(paths: Sequence[str]) -> list[tuple[int, int, int] | None]:
    return [(facts.st_ino, facts.st_size, facts.st_ctime_ns) if facts else None for facts in map(status, paths)]
