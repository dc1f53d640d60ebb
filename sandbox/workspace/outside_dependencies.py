"""What a project uses from outside its folder: the targets of its links, and dependencies that it names by path.

A lane can write all that is read here. So the result only suggests what to ask for, and what to show once a `read` rule
allows it.
"""

import glob
import os
import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from sandbox.fs.paths import link_text, names_in, read_regular, within

MAX_ENTRIES = 30_000
"""How much of a project is searched, from the top down."""

_MANIFESTS = re.compile(
    r"Cargo\.toml|go\.(mod|work)|package\.json|pnpm-workspace\.yaml|[jt]sconfig.*\.json|pyproject\.toml|Pipfile"
    r"|requirements.*\.(txt|in)|Gemfile|composer\.json|pom\.xml|settings\.gradle(\.kts)?|CMakeLists\.txt|mix\.exs"
    r"|pubspec\.yaml|Package\.swift|.*\.[cf]sproj"
)
"""Files that may name a dependency by its path."""
_EDITABLE_INSTALLS = ("*.pth", "*.egg-link", "__editable__*_finder.py")
_NAMED_PATH = re.compile(r"""(?m)(?:^|(?<=[\s"'=>:(]))(?:(?:\.\./)+|(?://)?/)[\w.@+-][\w.@+/-]*""")
_NOT_SEARCHED = frozenset({".git", "__pycache__", "target"})


class OutsideDependency(NamedTuple):
    path: str
    """Resolved. It is a regular file or a folder."""
    spelled: str
    source: str
    """The link or the file that names it."""

    def names(self) -> set[str]:
        """What a program may call it when it finds it missing."""
        modules = (name.removesuffix(".py") for name in names_in(self.path)) if "-packages/" in self.source else ()
        return {os.path.basename(self.path), os.path.basename(self.spelled), *modules}


def outside_dependencies(project: str, home: str) -> list[OutsideDependency]:
    """Those that exist. A folder that holds the project or the home folder is too much to count as one."""
    found: dict[tuple[str, str], OutsideDependency] = {}
    for spelled, source in _named_by(project):
        path = os.path.realpath(spelled)
        if not (within(path, project) or within(project, path) or within(home, path)) and (
            os.path.isdir(path) or os.path.isfile(path)
        ):
            found.setdefault((path, source), OutsideDependency(path, spelled, source))
    return list(found.values())


def _named_by(project: str) -> Iterator[tuple[str, str]]:
    pending, left = deque([project]), MAX_ENTRIES
    while pending and left > 0:
        folder = pending.popleft()
        try:
            with os.scandir(folder) as listing:
                entries = list(listing)
        except OSError:
            continue
        left -= len(entries)
        if any(entry.name == "pyvenv.cfg" for entry in entries):
            yield from _editable_installs(folder)
            continue
        for entry in entries:
            if entry.is_symlink():
                if (text := link_text(entry.path) or "").startswith("/") or ".." in text:
                    yield entry.path, entry.path
            elif entry.is_dir():
                is_package = folder.endswith("/node_modules") or "/node_modules/@" in folder
                if entry.name.startswith("@") if is_package else entry.name not in _NOT_SEARCHED:
                    pending.append(entry.path)
            elif _MANIFESTS.fullmatch(entry.name):
                yield from _paths_in(entry.path)


def _editable_installs(virtualenv: str) -> Iterator[tuple[str, str]]:
    for pattern in _EDITABLE_INSTALLS:
        for file in glob.glob(f"{glob.escape(virtualenv)}/lib/*/site-packages/{pattern}"):
            yield from _paths_in(file)


def _paths_in(file: str) -> Iterator[tuple[str, str]]:
    text = "" if os.path.islink(file) else os.fsdecode(read_regular(file) or b"")
    whole_lines = (line for line in text.splitlines() if line.startswith("/") and "\0" not in line)
    for named in {*_NAMED_PATH.findall(text), *whole_lines}:
        if named.startswith("..") or named.strip("/").count("/"):
            yield os.path.normpath(os.path.join(os.path.dirname(file), re.sub("^/+", "/", named))), file
