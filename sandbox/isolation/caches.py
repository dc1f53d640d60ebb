"""Warm starts for a lane's caches, as links to what the host already has. Each cache is seeded before a lane has it."""

import glob
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sandbox.isolation.plan import Mode, Mount
from sandbox.model import Lane
from sandbox.pathnames import names_in

CRATES = "/sandbox/crates"

_MOST_LINKS = 1500
"""About 30 ms. Whatever lies beyond is compiled when it is first imported."""
_RARELY_IMPORTED = frozenset({"test", "tests", "idlelib", "lib2to3", "turtledemo", "ensurepip", "pip", "setuptools"})


def seed_bytecode(cache: Path, prefixes: Iterable[str]) -> None:
    """Python looks only under PYTHONPYCACHEPREFIX once that is set, and would compile its own library again."""
    room = _MOST_LINKS
    work = [found for prefix in prefixes for found in glob.glob(glob.escape(prefix) + "/lib/python3.*")][::-1]
    while work and room > 0:
        folder = work.pop()
        room -= 1
        names = names_in(folder)
        if "__pycache__" not in names and not folder.endswith("-packages") and "site-packages" not in names:
            continue
        inner = [f"{folder}/{name}" for name in names if name.isidentifier() or name == "site-packages"]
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
        wanted = [path for path in inner if os.path.basename(path) not in _RARELY_IMPORTED]
        work += sorted(wanted, key=lambda path: not path.endswith("-packages"))


def python_prefix(program: str | None) -> str:
    """The installation behind a `python3`. Behind a shim, ours is the best guess."""
    if program is None or "/shims/" in program:
        return sys.base_prefix
    return os.path.dirname(os.path.dirname(os.path.realpath(program)))


class Crates:
    """Cargo's registry for a Rust project: the host's crates, and room for more.

    The write lane adds to it, and previews, which are offline, only read it.
    """

    def __init__(self, registry: str, folder: Path) -> None:
        self._registry, self._folder = registry, folder
        folder.mkdir()
        for here, folders, files in os.walk(registry):
            mirror = str(folder) + here[len(registry) :]
            os.makedirs(mirror, exist_ok=True)
            if os.path.dirname(here) == registry + "/src":
                files, folders[:] = files + folders, []
            folders[:] = [name for name in folders if name != ".git"]
            for name in files:
                os.symlink(f"{here}/{name}", f"{mirror}/{name}")

    def mounts(self, lane: Lane) -> list[Mount]:
        mode = Mode.WRITE if lane is Lane.WRITE else Mode.READ
        return [Mount(self._registry, self._registry), Mount(str(self._folder), CRATES, mode)]
