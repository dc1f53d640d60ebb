"""The backends, and the choice among them. A backend's module is imported only when it is tried.

To add one, write a module as `backend.Backend` describes, and put its name in `NAMES`.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from sandbox.errors import SetupError

if TYPE_CHECKING:
    from pathlib import Path

    from sandbox.lanes.backends.backend import Backend

NAMES = ("docker", "bubblewrap")
"""In the order that `auto` tries them."""
CHOICES = ("auto", *NAMES)


def check_name(name: str) -> None:
    if name not in CHOICES:
        raise SetupError(f"There is no backend called {name!r}. Use auto, {' or '.join(NAMES)}.")


def choose(name: str, workspace: str) -> Backend:
    """The named backend, or for `auto` the first that is there. Raises `SetupError`, which says how to get one."""
    if name != "auto":
        backend: Backend = import_module(f"{__name__}.{name}").find(workspace)
        return backend
    problems = []
    for candidate in NAMES:
        try:
            return choose(candidate, workspace)
        except SetupError as error:
            problems.append(str(error))
    raise SetupError(" ".join(["No backend works here, and nothing runs without one.", *problems]))


def remove_leftovers(scratch: Path) -> None:
    """Remove whatever any backend made for the dead sandbox that had this scratch folder."""
    for name in NAMES:
        import_module(f"{__name__}.{name}").remove_leftovers(scratch)
