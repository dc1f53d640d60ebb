"""The exceptions to what searches skip: whatever git tracks."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from sandbox.hostgit import checkout_around
from sandbox.pathnames import parents, status
from sandbox.tools.search.programs import Programs

_REMEMBERED = 16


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


_memories: dict[str, _Memory] = {}


def tracked_in(workspace: str, bulky: Sequence[str], programs: Programs) -> Tracked:
    """Git is asked again only when its index or a `.gitignore` has changed."""
    checkout = checkout_around(workspace)
    if checkout is None or status(checkout.index_file) is None:
        return Tracked()
    known = _memories.get(workspace)
    if known and known.sources[0] == checkout.index_file and known.stamps == _stamps(known.sources):
        return known.tracked

    def listed(*rules: str) -> list[str]:
        git = ("git", "-c", "core.fsmonitor=false", "ls-files", "-z", "--cached", "--ignored", *rules)
        return [f"{workspace}/{name}" for name in programs.run(git, workspace).text.split("\0")[:-1]]

    sources = (checkout.index_file, workspace + "/.gitignore")
    stamps = _stamps(sources)
    notable = listed("--exclude=.gitignore", *(f"--exclude={name}/" for name in bulky))
    nested = tuple(path for path in notable if path.endswith("/.gitignore"))
    stamps += _stamps(nested)
    ignored = listed("--exclude-per-directory=.gitignore")
    holders = {os.path.dirname(path) for path in (*notable, *ignored)}
    folders = frozenset(holders.union(*map(parents, holders)))
    tracked = Tracked(frozenset(ignored), folders, tuple(path for path in folders if os.path.basename(path) in bulky))
    if len(_memories) >= _REMEMBERED:
        _memories.clear()
    _memories[workspace] = _Memory(sources + nested, stamps, tracked)
    return tracked


def _stamps(paths: Sequence[str]) -> list[tuple[int, int, int] | None]:
    return [(facts.st_ino, facts.st_size, facts.st_ctime_ns) if facts else None for facts in map(status, paths)]
