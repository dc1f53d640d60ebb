"""Dates source files from the moment that they reach the workspace, for builds that reread only what is newer.

An undo brings back a file with an old time, and a preview's file is as old as its prompt. Either would pass for
unchanged if a build ran in between. Output always keeps its time, since looking too old only costs a rebuild.
"""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from functools import cache

from sandbox.fs.nofollow import NoFollowDir, join
from sandbox.model import Change, ChangeKind, Role
from sandbox.workspace import git
from sandbox.workspace.changes import content
from sandbox.workspace.changes.entries import PathChange, is_file

BUILD_FILES = ("Cargo.toml", "Makefile", "makefile", "GNUmakefile", "CMakeLists.txt", "meson.build", "build.ninja")
COMPILED = re.compile(r"\.([ch](pp|xx)?|cc|hh|cu|mm?|[sS]|rs|[fF](90)?|proto|[ly]|tex)\Z")
"""What a preview renews. Other text may be output that the command made, from a source that was edited since."""
_SNIFFED = 8000
"""The bytes that tell text from a program or an archive."""


def with_renewed_sources(
    entries: Sequence[PathChange], changes: Sequence[Change], host: NoFollowDir, copies: str, started: int | None
) -> tuple[PathChange, ...]:
    """The entries, with new times in the same order of age. `started` is a preview's, or None for an undo."""
    paths = {entry.path for entry in entries}

    @cache
    def is_built(folder: str) -> bool:
        if any(join(folder, name) in paths or host.stat(join(folder, name)) for name in BUILD_FILES):
            return True
        return bool(folder) and is_built(folder.rpartition("/")[0])

    def is_text(path: str) -> bool:
        return b"\0" not in content.read_up_to(content.open_saved(content.saved(copies, path)), _SNIFFED)

    files = {path: after for path, _, after in entries if after and is_file(after) and not git.in_git_folder(path)}
    written = [c for c in changes if c.path in files and c.kind in (ChangeKind.CREATED, ChangeKind.MODIFIED)]
    plain = [change.path for change in written if change.role is Role.FILE]
    sources = [path for path in plain if is_built(path.rpartition("/")[0]) and is_text(path)]
    if started is not None:
        if len(sources) < len(written):  # It may have built them itself, and that must not look out of date.
            return tuple(entries)
        sources = [path for path in sources if COMPILED.search(path) and files[path].mtime >= started]
    now, ages = time.time_ns(), sorted({files[path].mtime for path in sources}, reverse=True)
    times = {mtime: now - rank for rank, mtime in enumerate(ages)}
    renewed = {path: files[path]._replace(mtime=times[files[path].mtime]) for path in sources}
    return tuple(entry._replace(after=renewed[entry.path]) if entry.path in renewed else entry for entry in entries)
