"""Tells build output and installed packages from the project's own files, and names the packages that come and go.

Nobody reads a diff of such files, so they get none. That must not become a way to slip an edit past a person. So what
git tracks never counts, and a command cannot make an existing folder count by ignoring it or by putting a marker in it.
"""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

from sandbox.fs.gitignore import Gitignore
from sandbox.fs.nofollow import join
from sandbox.fs.paths import read_regular, within
from sandbox.model import Role
from sandbox.workspace import git
from sandbox.workspace.changes import content
from sandbox.workspace.changes.entries import PathChange, is_file, is_folder
from sandbox.workspace.changes.versions import ChangedTrees, TreeVersion

DEPENDENCY_FOLDERS = ("node_modules", "bower_components", "site-packages", "__pypackages__")
DEPENDENCY_MARKERS = ("pyvenv.cfg", "conda-meta")
IGNORED_DEPENDENCY_FOLDERS = ("vendor", "Pods", "deps", ".pixi", ".tox", ".nox", ".terraform", ".pnpm-store")
"""Names that a project may also give to a folder of its own, so they count only where git ignores them."""
OUTPUT_FOLDER = re.compile(
    r"[._]?(build|builddir)([-_.].*)?|.*[-_]build|cmake-build-.*|bazel-.*|.*\.egg-info|target|dist|dist-newstyle|out|obj"
    r"|bin|coverage|htmlcov|_?site|zig-out|CMakeFiles|autom4te\.cache"
    r"|\.(next|nuxt|output|svelte-kit|gradle|zig-cache|stack-work|dart_tool|deps|libs|cache)"
)
OUTPUT_MARKERS = ("CACHEDIR.TAG", "CMakeCache.txt", "build.ninja", "meson-private")
OUTPUT_FILE = re.compile(r".*\.(o|obj|a|lo|la|so[.\d]*|d|gch|gc(da|no|ov)|class|py[co]|profraw)|\.coverage(\..*)?")
MAX_EDITS = 20
"""An ignored folder of another name may hold someone's own files. Up to this many edits in it keep their diffs."""

_WORD = r"[\w@][\w@/.+!~-]{0,100}"
_PACKAGE_PATHS = tuple(
    re.compile(rf"(?:^|/){pattern}\Z")
    for pattern in (
        r"([\w.]{1,100})-([\w.+!]{1,100})\.dist-info/METADATA",
        r"conda-meta/([\w.-]{1,100})-([\w.+!]{1,100})-[\w.]+\.json",
        r"specifications/([\w.-]{1,100}?)-(\d[\w.-]{0,100})\.gemspec",
    )
)
"""Files whose path gives a package's name and version."""
_NODE_PACKAGE = re.compile(r"(?:^|/)node_modules/((?:@[\w.-]{1,100}/)?\w[\w.-]{0,100})/package\.json\Z")
_TOML_LOCK = rf'^\[\[package\]\]\r?\nname = "({_WORD})"\r?\nversion = "({_WORD})"'
_LOCKED_PACKAGES = {
    **dict.fromkeys(("Cargo.lock", "uv.lock", "poetry.lock", "pdm.lock"), _TOML_LOCK),
    "package-lock.json": rf'node_modules/((?:@[\w.-]+/)?[\w.-]+)": \{{\s*"version": "({_WORD})"',
    "composer.lock": rf'"name": "({_WORD})",\s*"version": "({_WORD})"',
    "Gemfile.lock": rf"^    ({_WORD}) \(({_WORD})\)",
    "go.sum": rf"^({_WORD}) (v[\w.+-]{{1,100}}) h1:",
}
"""Lock files, and how each writes a package's name and version."""
_MAX_LOCK_FILE = 16 << 20
_INTERPRETER_LINK = re.compile(r"bin/((python|pypy)[\d.]*t?|\U0001d70bthon)")


class GeneratedFiles:
    """Answers for one list of entries."""

    def __init__(self, trees: ChangedTrees) -> None:
        entries, old, new, rules, _ = trees
        self._old, self._new, self._rules, self._workspace = old, new, rules, rules.workspace
        self._checkout = rules.checkout
        top = self._checkout.root if self._checkout else self._workspace
        self._gitignore = Gitignore(top, self._ignore_rules, self._is_repository)
        self._group, self._tracked = cache(self._find_group), cache(rules.tracked)
        groups: dict[tuple[Role, str], list[PathChange]] = defaultdict(list)
        for entry in entries.values():
            if entry.path and not git.in_git_folder(entry.path) and (group := self._group_of(entry)):
                groups[group].append(entry)
        self.groups = {
            entry.path: group for group, inside in groups.items() if self._counts(*group, inside) for entry in inside
        }
        """The role and the folder of each path that is output or part of a dependency."""

    def ignored(self, path: str, folder: bool = False) -> bool:
        return self._gitignore.ignores(f"{self._workspace}/{path}", folder)

    def packages(self, path: str) -> str:
        """The text of `Change.packages`."""
        name, role = path.rpartition("/")[2], self.groups.get(path, (Role.FILE,))[0]
        if role is not Role.DEPENDENCY and (role is not Role.FILE or name not in _LOCKED_PACKAGES):
            return ""
        old, new = (set(self._packages_in(tree, path, name, role)) for tree in (self._old, self._new))
        return "\n".join((*(f"-{each}" for each in sorted(old - new)), *(f"+{each}" for each in sorted(new - old))))

    def is_interpreter_link(self, path: str, target: str) -> bool:
        """Whether a link is the one from a virtualenv to the Python that made it. `target` is where it ends."""
        role, folder = self.groups.get(path, (Role.FILE, ""))
        named_so = _INTERPRETER_LINK.fullmatch(path[len(folder) + 1 :]) and role is Role.DEPENDENCY
        is_python = _INTERPRETER_LINK.fullmatch("/".join(target.split("/")[-2:]))
        return bool(named_so and is_python) and not self._rules.hidden_on_host(target)

    def _packages_in(self, tree: TreeVersion, path: str, name: str, role: Role) -> Iterator[str]:
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            if role is Role.FILE and not self._rules.hidden(path):
                text = (tree.read(path, _MAX_LOCK_FILE) or b"").decode(errors="replace")
                yield from map(" ".join, re.findall(_LOCKED_PACKAGES[name], text, re.MULTILINE))
            elif name == "package.json" and (found := _NODE_PACKAGE.search(path)):
                if re.fullmatch(_WORD, version := json.loads(tree.read(path) or b"")["version"]):
                    yield f"{found[1]} {version}"
            elif name.endswith(("METADATA", ".json", ".gemspec")) and tree.node(path):
                yield from (f"{found[1]} {found[2]}" for each in _PACKAGE_PATHS if (found := each.search(path)))

    def _group_of(self, entry: PathChange) -> tuple[Role, str] | None:
        path, (parent, _, name) = entry.path, entry.path.rpartition("/")
        folder = all(is_folder(node) for node in entry[1:] if node)
        if group := self._group(path if folder else parent):
            return None if self._tracked(group[1]) and self._tracked(path) else group
        if not self.ignored(path, folder) or self._tracked(path):
            return None
        if self._is_output_folder(parent):  # As with `build/*` and `!build/.gitkeep`.
            return Role.OUTPUT, parent
        return (Role.OUTPUT, "") if OUTPUT_FILE.fullmatch(name) or self._is_program(entry) else None

    def _find_group(self, folder: str) -> tuple[Role, str] | None:
        """The outermost folder of output or dependencies that is this one, or lies above it."""
        if not folder:
            return None
        parent, _, name = folder.rpartition("/")
        if above := self._group(parent):
            return above
        ignored = self.ignored(folder, True)
        by_name = name in DEPENDENCY_FOLDERS or (ignored and name in IGNORED_DEPENDENCY_FOLDERS)
        if by_name or self._marked(folder, DEPENDENCY_MARKERS):
            return Role.DEPENDENCY, folder
        if ignored:
            return Role.OUTPUT, parent if self._is_output_folder(parent) else folder
        return (Role.OUTPUT, folder) if OUTPUT_FOLDER.fullmatch(name) and self._marked(folder, OUTPUT_MARKERS) else None

    def _counts(self, role: Role, folder: str, inside: Sequence[PathChange]) -> bool:
        if role is Role.DEPENDENCY or not folder or self._is_output_folder(folder):
            return True
        return all(entry.after for entry in inside) and (len(inside) > MAX_EDITS or not any(e.before for e in inside))

    def _is_output_folder(self, folder: str) -> bool:
        return bool(
            folder and (OUTPUT_FOLDER.fullmatch(folder.rpartition("/")[2]) or self._marked(folder, OUTPUT_MARKERS))
        )

    def _marked(self, folder: str, markers: Sequence[str]) -> bool:
        tree = self._old if self._held_something(folder) else self._new
        return any(tree.node(join(folder, marker)) for marker in markers)

    def _held_something(self, folder: str) -> bool:
        try:
            return bool(self._old.names(folder))
        except PermissionError:
            return True

    def _is_program(self, entry: PathChange) -> bool:
        tree, node = (self._new, entry.after) if entry.after else (self._old, entry.before)
        with suppress(OSError):
            if node and is_file(node) and node.mode & 0o100:
                return content.read_up_to(tree.open(entry.path), 4) == b"\x7fELF"
        return False

    def _ignore_rules(self, absolute: str) -> bytes:
        """A folder's `.gitignore` as it was before. A new folder of output may bring its own."""
        checkout, excluded = self._checkout, b""
        if checkout and absolute == checkout.root:
            excluded = (read_regular(checkout.common_dir + "/info/exclude") or b"") + b"\n"
        if not within(absolute, self._workspace):
            return excluded + (read_regular(absolute + "/.gitignore") or b"")
        folder = absolute[len(self._workspace) + 1 :]
        brings_its_own = not self._old.node(folder) and self._is_output_folder(folder)
        with suppress(OSError, ValueError):
            return excluded + ((self._new if brings_its_own else self._old).read(join(folder, ".gitignore")) or b"")
        return excluded

    def _is_repository(self, absolute: str) -> bool:
        return os.path.lexists(absolute + "/.git")
