"""Lets a preview that changes git's index be applied although somebody has run `git status` meanwhile.

That rewrites the index, to renew the file times in it, and a shell's prompt or an editor may do so at any moment. It
stages nothing, so nothing is lost when the preview's index replaces it.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from sandbox.fs.nofollow import NoFollowDir, join
from sandbox.workspace import git
from sandbox.workspace.changes import content
from sandbox.workspace.changes.entries import PathChange, is_file, node_at


def remember_index(host: NoFollowDir, copies: str, path: str) -> None:
    """Keep the index that a preview would replace, beside the copies of the preview's new files."""
    with suppress(PermissionError):
        content.copy(host.open(path), _copy_of(copies, path))


def with_refreshed_indexes(entries: Sequence[PathChange], host: NoFollowDir, copies: str) -> tuple[PathChange, ...]:
    """The entries, in which an index that was only refreshed since `remember_index` is taken as it is now."""
    return tuple(_refreshed(entry, host, copies) if git.is_index(entry.path) else entry for entry in entries)


def _refreshed(entry: PathChange, host: NoFollowDir, copies: str) -> PathChange:
    found = node_at(host, entry.path)
    if not (found and is_file(found) and entry.before) or found.ctime == entry.before.ctime:
        return entry

    def now(name: str) -> bytes:
        return content.read_up_to(host.open(join(entry.path.rpartition("/")[0], name)), git.MAX_INDEX)

    def earlier(name: str) -> bytes:
        if name != "index":
            return now(name)
        return content.read_up_to(content.open_saved(_copy_of(copies, entry.path)), git.MAX_INDEX)

    return entry._replace(before=found) if git.staged_difference(earlier, now) == set() else entry


def _copy_of(copies: str, path: str) -> str:
    return content.saved(copies, path) + ".replaced"
