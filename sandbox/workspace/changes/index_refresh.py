"""Git's index remembers each file's inode and times, to spare git reading the files. A preview meets that twice.

Before it is applied, a shell's prompt or an editor may run `git status`, which rewrites the index to renew those facts.
That stages nothing, so it is no conflict. After it is applied, its index remembers the files of the view, and not the
copies that took their place. `git diff-index` and `git apply --index` would take those for changed.
"""

from __future__ import annotations

import hashlib
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from sandbox.fs.nofollow import NoFollowDir, join
from sandbox.fs.system import sync_file
from sandbox.workspace import git
from sandbox.workspace.changes import content
from sandbox.workspace.changes.entries import Node, PathChange, is_file, is_folder, node_at
from sandbox.workspace.changes.workspace_tree import WorkspaceTree

MAX_HASHED = 64 << 20
"""A larger file's row is left for git to refresh."""

_Applied = dict[bytes, list[tuple[str, Node]]]
"""By their last name, the paths of the applied files and links, and what the view had there."""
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
    with suppress(OSError, ValueError), WorkspaceTree(workspace) as host:
        applied: _Applied = defaultdict(list)
        for path, _, after in entries:
            if after and not is_folder(after) and not git.in_git_folder(path):
                applied[os.fsencode(os.path.basename(path))].append((path, after))
        for path in indexes if applied else ():
            _rewrite(host, path, partial(_with_facts, host=host, workspace=workspace, applied=applied))


def _rewrite(host: NoFollowDir, path: str, refreshed: Callable[[bytes], bytes]) -> None:
    """Replace an index as git does, through its lock file. It keeps its time, by which git knows what to distrust."""
    lock = path + ".lock"
    with open(host.at(lock), "xb") as file:
        try:
            node, data = node_at(host, path), content.read_up_to(host.open(path), git.MAX_INDEX)
            if node is None or node.size != len(data):
                raise FileNotFoundError(path)
            file.write(refreshed(data))
            file.flush()
            os.fchown(file.fileno(), node.uid, node.gid)
            os.fchmod(file.fileno(), node.mode)
            os.utime(file.fileno(), ns=(node.mtime, node.mtime))
            sync_file(file.fileno())
            os.rename(host.at(lock), host.at(path))
        except BaseException:
            os.unlink(host.at(lock))
            raise


def _with_facts(index: bytes, host: NoFollowDir, workspace: str, applied: _Applied) -> bytes:
    """In every version of the format, a row starts with the ctime, the mtime, the device and the inode."""
    name = next((n for n, size in _CHECKSUMS.items() if hashlib.new(n, index[:-size]).digest() == index[-size:]), None)
    hash_size = _CHECKSUMS[name or "sha1"]
    body = bytearray(index[:-hash_size] if name else index)  # With `index.skipHash`, it has no checksum.
    for row, at in git.row_offsets(index, hash_size):
        for path, after in applied.get(row.rpartition(b"/")[2], ()):
            is_its_file = os.fsencode(os.path.normpath(f"{workspace}/{path}")).endswith(b"/" + row)
            found = host.stat(path) if is_its_file else None
            if found and _is_what_was_staged(index[at : at + 40 + hash_size], host, path, after, found):
                body[at : at + 24] = _times(found.st_ctime_ns, found.st_mtime_ns) + _words(found.st_dev, found.st_ino)
    return bytes(body) + (hashlib.new(name, body).digest() if name else b"")


def _is_what_was_staged(row: bytes, host: NoFollowDir, path: str, after: Node, found: os.stat_result) -> bool:
    """The times prove it without reading the file, unless the layer that we scanned was a copy of a guest's."""
    if row[36:40] != _words(found.st_size):
        return False
    if row[:16] == _times(after.ctime, after.mtime) and (found.st_mtime_ns, found.st_size) == (after.mtime, after.size):
        return True
    with suppress(OSError):
        is_link = stat.S_ISLNK(found.st_mode)
        data = os.fsencode(os.readlink(host.at(path))) if is_link else content.read_up_to(host.open(path), MAX_HASHED)
        return git.object_id(b"blob", data, 2 * len(row[40:])) == row[40:].hex()
    return False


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
