"""Git's index remembers each file's inode and times, to spare git reading the files. A preview meets that twice.

Before it is applied, a shell's prompt or an editor may run `git status`, which rewrites the index to renew those facts.
That stages nothing, so it is no conflict. After it is applied, its index remembers the files of the view, and not the
copies that took their place. `git diff-index` and `git apply --index` would take those for changed.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from sandbox.fs.nofollow import NoFollowDir, join
from sandbox.fs.system import sync_file
from sandbox.workspace import git
from sandbox.workspace.changes import content
from sandbox.workspace.changes.entries import Node, PathChange, is_file, is_folder, node_at
from sandbox.workspace.changes.workspace_tree import WorkspaceTree

_CHECKSUMS = {"sha1": 20, "sha256": 32}


def remember_index(host: NoFollowDir, copies: str, path: str) -> None:
    """Keep the index that a preview would replace, beside the copies of the preview's new files."""
    with suppress(PermissionError):
        content.copy(host.open(path), _copy_of(copies, path))


def with_refreshed_indexes(entries: Sequence[PathChange], host: NoFollowDir, copies: str) -> tuple[PathChange, ...]:
    """The entries, in which an index that was only refreshed since `remember_index` is taken as it is now."""
    return tuple(_refreshed(entry, host, copies) if git.is_index(entry.path) else entry for entry in entries)


def refresh_applied_indexes(entries: Sequence[PathChange], workspace: str) -> None:
    """In each index among the applied entries, put the facts of each applied file in place of those of its original."""
    if not (indexes := [path for path, _, after in entries if is_file(after) and git.is_index(path)]):
        return
    # It may fail, as when git holds the index's lock. That costs only the refresh, which the next `git status` makes.
    with suppress(OSError), WorkspaceTree(workspace) as host:
        facts = {}
        for path, before, after in entries:
            found = node_at(host, path) if after and not is_folder(after) and not git.in_git_folder(path) else None
            if after and found and _is_as_applied(found, after):
                new = _times(found.ctime, found.mtime) + _words(os.lstat(host.at(path)).st_dev, found.inode)
                # A view may go on showing the inode of the file that it copied up.
                facts |= {
                    _times(after.ctime, after.mtime) + _words(node.inode): new for node in (before, after) if node
                }
        for path in indexes if facts else ():
            _rewrite(host, path, facts)


def _is_as_applied(found: Node, after: Node) -> bool:
    return (found.mtime, found.size) == (after.mtime, after.size) if is_file(after) else found.content == after.content


def _rewrite(host: NoFollowDir, path: str, facts: Mapping[bytes, bytes]) -> None:
    """Replace an index as git does, through its lock file. It keeps its time, by which git knows what to distrust."""
    lock = path + ".lock"
    with open(host.at(lock), "xb") as file:
        try:
            node, data = node_at(host, path), content.read_up_to(host.open(path), git.MAX_INDEX)
            if node is None or node.size != len(data):
                raise FileNotFoundError(path)
            file.write(_with_facts(data, facts))
            file.flush()
            os.fchown(file.fileno(), node.uid, node.gid)
            os.fchmod(file.fileno(), node.mode)
            os.utime(file.fileno(), ns=(node.mtime, node.mtime))
            sync_file(file.fileno())
            os.rename(host.at(lock), host.at(path))
        except BaseException:
            os.unlink(host.at(lock))
            raise


def _with_facts(index: bytes, facts: Mapping[bytes, bytes]) -> bytes:
    """In every version of the format, a row starts with the ctime, the mtime, the device and the inode."""
    name = next((n for n, size in _CHECKSUMS.items() if hashlib.new(n, index[:-size]).digest() == index[-size:]), None)
    body = bytearray(index[: -_CHECKSUMS[name]] if name else index)  # With `index.skipHash`, it has no checksum.
    for second in {key[:4] for key in facts}:
        at = -1
        while (at := index.find(second, at + 1)) >= 0:
            if new := facts.get(index[at : at + 16] + index[at + 20 : at + 24]):
                body[at : at + 24] = new
    return bytes(body) + (hashlib.new(name, body).digest() if name else b"")


def _times(*nanoseconds: int) -> bytes:
    return _words(*(part for time in nanoseconds for part in divmod(time, 10**9)))


def _words(*numbers: int) -> bytes:
    return b"".join((number & 0xFFFF_FFFF).to_bytes(4) for number in numbers)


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
