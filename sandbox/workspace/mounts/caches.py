"""Warm starts for a lane's caches, as links to what the host already has. Each cache is seeded before a lane has it."""

import glob
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from sandbox.fs.nofollow import NoFollowDir
from sandbox.fs.paths import names_in, within
from sandbox.lanes.plan import Mode, Mount
from sandbox.model import Lane
from sandbox.workspace.mounts.system import HOME

CRATES = "/sandbox/crates"
CARGO = HOME + "/.cargo"
BYTECODE = ".cache/bytecode"
"""In the previews' HOME. A view forgets its `__pycache__` folders after each command."""

_HOST_CRATES = "/sandbox/host-crates"
_CARGO_WRITES = (
    *("registry", "git", "config.toml", "credentials.toml"),
    *(".package-cache", ".package-cache-mutate", ".global-cache"),
)
_MOST_LINKS = 3000
"""Whatever lies beyond is compiled when it is first imported."""
_PYTHON_MARKS = frozenset({"pyproject.toml", "setup.cfg", "requirements.txt", "Pipfile", ".venv", "venv"})
_OFTEN_IMPORTED = frozenset({"_pytest", "pytest", "pluggy", "iniconfig", "packaging", "pip"})
_RARELY_IMPORTED = frozenset({"test", "tests", "idlelib", "lib2to3", "turtledemo", "ensurepip"})


def seed_bytecode(cache: Path, prefixes: Iterable[str]) -> None:
    """Python looks only under PYTHONPYCACHEPREFIX once that is set, and would compile its own library again."""
    room = _MOST_LINKS
    libraries = [found for prefix in prefixes for found in glob.glob(glob.escape(prefix) + "/lib/python3.*")]
    # A virtualenv has no use for its base's packages.
    work = [*(library + "/site-packages" for library in libraries[1:] or libraries), *libraries[:1]]
    while work and room > 0:
        folder = work.pop()
        room -= 1
        names = names_in(folder)
        if "__pycache__" not in names and not folder.endswith("/site-packages"):
            continue
        inner = [f"{folder}/{name}" for name in names if name.isidentifier()]
        inner = [path for path in inner if not path.endswith("/__pycache__") and os.path.isdir(path)]
        mirror, compiled = f"{cache}{folder}", folder + "/__pycache__"
        with suppress(FileExistsError):
            os.makedirs(os.path.dirname(mirror), exist_ok=True)
            if not inner:
                os.symlink(compiled, mirror)
                continue
            os.mkdir(mirror)
            for name in names_in(compiled):
                if ".opt-" not in name:
                    os.symlink(f"{compiled}/{name}", f"{mirror}/{name}")
                    room -= 1
        wanted = (path for path in inner if os.path.basename(path) not in _RARELY_IMPORTED)
        work += sorted(wanted, key=lambda path: os.path.basename(path) in _OFTEN_IMPORTED)


def drop_hasty_bytecode(home: str, workspace: str, since: float) -> None:
    """Remove what a preview that began at `since` compiled from files written in that second or later.

    Python knows a source by its size and its time in whole seconds. It would take such a file's next version for the
    same, or the real file for the version in a declined preview.
    """
    pending = [BYTECODE + workspace]
    with NoFollowDir(home) as tree:
        while pending:
            folder = pending.pop()
            with suppress(OSError), os.scandir(tree.inside(folder)) as listing:
                stirred = os.stat(tree.inside(folder)).st_mtime >= since
                for entry in listing:
                    path = f"{folder}/{entry.name}"
                    if entry.is_dir(follow_symlinks=False):
                        pending += [path] * (entry.name != "site-packages")
                    elif stirred and entry.is_file(follow_symlinks=False):
                        with open(tree.open(path), "rb", buffering=0) as file:
                            source_time = int.from_bytes(file.read(12)[8:], "little")
                        if source_time >= int(since):
                            os.unlink(tree.at(path))


def is_python_project(workspace: str) -> bool:
    return any(name.endswith(".py") or name in _PYTHON_MARKS for name in names_in(workspace))


def python_prefix(program: str | None) -> str:
    """The installation behind a `python3`. Behind a shim, ours is the best guess."""
    if program is None or "/shims/" in program:
        return sys.base_prefix
    return os.path.dirname(os.path.dirname(os.path.realpath(program)))


class Crates:
    """Cargo's registry for a Rust project: the host's crates, and room for more.

    The write lane adds to it, and previews, which are offline, only read it.
    """

    def __init__(self, cargo_home: str, folder: Path) -> None:
        self.home, self.registry = cargo_home, cargo_home + "/registry"
        self._mirror, self._front = str(folder / "registry"), folder / "front"
        for here, folders, files in os.walk(self.registry):
            inner = here[len(self.registry) :]
            os.makedirs(self._mirror + inner, exist_ok=True)
            if os.path.dirname(inner) == "/src":
                files, folders[:] = files + folders, []
            folders[:] = [name for name in folders if name != ".git"]
            for name in files:
                os.symlink(f"{_HOST_CRATES}{inner}/{name}", f"{self._mirror}{inner}/{name}")
        (self._front / "bin").mkdir(parents=True)
        for name in _CARGO_WRITES:
            (self._front / name).symlink_to(f"{CARGO}/{name}")

    def mounts(self, lane: Lane, others: Iterable[str]) -> list[Mount]:
        """Cargo rebuilds a crate whose path has changed, so its home has the host's path.

        That folder is read-only, and holds links into the lane's own HOME. It is left out if `others` are in the way.
        """
        mode = Mode.WRITE if lane is Lane.WRITE else Mode.READ
        mounts = [Mount(self.registry, _HOST_CRATES), Mount(self._mirror, CRATES, mode)]
        if not any(within(self.home, path) or within(path, self.home) for path in {*others} - {self.home + "/bin"}):
            mounts.append(Mount(str(self._front), self.home))
        return mounts

    def is_at_home(self, mounts: Mapping[str, Mount]) -> bool:
        return self.home in mounts and mounts[self.home].source == str(self._front)
