"""Python's compiled modules in previews.

A view's `__pycache__` folders are thrown away, so previews compile into a folder of their HOME instead. It starts as
links to what the host has compiled already, and is filled before any lane can write it.
"""

import glob
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sandbox.fs.nofollow import NoFollowDir
from sandbox.fs.paths import names_in

BYTECODE = ".bytecode"
"""In the previews' HOME."""

MAX_BYTECODE_LINKS = 3000
"""Whatever lies beyond is compiled when it is first imported."""
_INSTALLS_PACKAGES = re.compile(r"-m\s*(venv|ensurepip)\b|\bpip[\d.]*\s+install\b|\bvirtualenv\s")
_PYTHON_MARKS = frozenset({"pyproject.toml", "setup.cfg", "requirements.txt", "Pipfile", ".venv", "venv"})
_OFTEN_IMPORTED = frozenset({"_pytest", "pytest", "pluggy", "iniconfig", "packaging", "pip"})
_RARELY_IMPORTED = frozenset({"test", "tests", "idlelib", "lib2to3", "turtledemo", "ensurepip"})


def seed_bytecode(cache: Path, prefixes: Iterable[str]) -> None:
    """Link the host's compiled modules into `cache`. `prefixes` are the base installation, and then its virtualenvs.

    Python looks only under PYTHONPYCACHEPREFIX once that is set, and would compile its own library again.
    """
    links_left = MAX_BYTECODE_LINKS
    libraries = [found for prefix in prefixes for found in glob.glob(glob.escape(prefix) + "/lib/python3.*")]
    # A virtualenv has no use for its base's packages.
    work = [*(library + "/site-packages" for library in libraries[1:] or libraries), *libraries[:1]]
    while work and links_left > 0:
        folder = work.pop()
        links_left -= 1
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
                    links_left -= 1
        wanted = (path for path in inner if os.path.basename(path) not in _RARELY_IMPORTED)
        work += sorted(wanted, key=lambda path: os.path.basename(path) in _OFTEN_IMPORTED)


def variables_for(command: str) -> dict[str, str]:
    """pip records where it compiled each file to, and that record is applied to the workspace."""
    return {"PYTHONPYCACHEPREFIX": ""} if _INSTALLS_PACKAGES.search(command) else {}


def drop_racy_bytecode(home: str, workspace: str, since: float) -> None:
    """Remove what a preview that began at `since` compiled from files written in that second or later.

    Python knows a source by its size and its time in whole seconds. It would take such a file's next version for the
    same, or the real file for the version in a declined preview.
    """
    pending = [BYTECODE + workspace]
    with NoFollowDir(home) as tree:
        while pending:
            folder = pending.pop()
            with suppress(OSError), os.scandir(tree.inside(folder)) as listing:
                written_to = os.stat(tree.inside(folder)).st_mtime >= since
                for entry in listing:
                    path = f"{folder}/{entry.name}"
                    if entry.is_dir(follow_symlinks=False):
                        if entry.name != "site-packages":
                            pending.append(path)
                    elif written_to and entry.is_file(follow_symlinks=False):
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
