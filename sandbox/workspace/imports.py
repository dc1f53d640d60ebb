"""Keeps the sandbox from importing a module that an agent has written into a workspace.

A program that is started in its workspace has that folder on `sys.path`, ahead of the standard library. We import some
modules only when a call needs them, and so do our dependencies. By then an agent may have written a `bashlex.py`.

So Python's finder for such a folder finds nothing for an import that our code has caused. The program's own imports
work as before, also in its tools and approvers. Workspaces stay listed while the process lives, as their files do.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import FrameType, ModuleType
from typing import Any

from sandbox import places
from sandbox.fs.paths import covered, within

_PACKAGE = os.path.dirname(places.__file__)
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_workspaces: set[str] = set()
_exempt: set[str] = set()


@cache
def dependencies_dir() -> str:
    """The folder in which our dependencies are installed."""
    spec = find_spec("pydantic")
    assert spec and spec.origin
    return os.path.dirname(os.path.dirname(spec.origin))


def never_import_from(workspace: str, installation: Iterable[str]) -> None:
    """`installation` names the protected folders in the workspace from which the sandbox itself runs."""
    if os.path.realpath(dependencies_dir()) == workspace:  # Nothing could be imported at all.
        return
    _exempt.update(installation)
    _workspaces.add(workspace)
    if _filtering_finder not in sys.path_hooks:
        sys.path_hooks.insert(0, _filtering_finder)
    for entry in sys.path:
        with suppress(OSError):  # The working directory may be gone.
            if within(os.path.realpath(entry), workspace):
                sys.path_importer_cache.pop(entry or os.getcwd(), None)


def _filtering_finder(entry: str) -> Any:
    """A path hook. It alters the usual finder instead of wrapping it, because `pkgutil` goes by a finder's type."""
    folder = os.path.realpath(entry)
    if not covered(folder, _workspaces) or covered(folder, _exempt):
        raise ImportError  # The next hook takes it.
    finder = _usual_finder(entry)
    find = finder.find_spec

    def find_unless_ours(name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        return None if _is_our_import() else find(name, target)

    finder.find_spec = find_unless_ours
    return finder


def _usual_finder(entry: str) -> Any:
    for hook in sys.path_hooks:
        if hook is not _filtering_finder:
            with suppress(ImportError):
                return hook(entry)
    raise ImportError


def _is_our_import() -> bool:
    """Whether the nearest caller that is no library is in this package."""
    frame: FrameType | None = sys._getframe(2)
    while frame:
        file = frame.f_code.co_filename
        if within(file, _PACKAGE):
            return True
        installed = "/site-packages/" in file or "/dist-packages/" in file or within(file, dependencies_dir())
        if not (installed or within(file, _STANDARD_LIBRARY) or file.startswith("<frozen ")):
            return False
        frame = frame.f_back
    return False
