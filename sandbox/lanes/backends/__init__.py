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
"""Of two that can do as much, `auto` takes the earlier."""
CHOICES = ("auto", *NAMES)


def check_name(name: str) -> None:
    if name not in CHOICES:
        raise SetupError(f"There is no backend called {name!r}. Use auto, {' or '.join(NAMES)}.")


def choose(name: str, workspace: str, image: str | None = None, runtime: str | None = None) -> Backend:
    """The named backend, or for `auto` the one that can do most. Raises `SetupError`, which says how to get one.

    Being able to start the policy's lanes counts most, then having the user's toolchain unless an image is named, then
    previews, then limits that the kernel enforces.
    """
    if name != "auto":
        backend: Backend = import_module(f"{__name__}.{name}").find(workspace)
        return backend
    problems = []
    found: dict[Backend, tuple[bool, ...]] = {}
    for candidate in NAMES:
        try:
            backend = choose(candidate, workspace)
        except SetupError as error:
            problems.append(str(error))
            continue
        if not found and candidate == NAMES[-1]:
            return backend  # There is nothing to compare it with, so a trial would only delay the first call.
        has_tools, has_view = bool(image) or not backend.default_image, backend.why_no_view() is None
        found[backend] = backend.can_run(image, runtime), has_tools, has_view, backend.has_cgroups
        if all(found[backend]):
            break
    if not found:
        raise SetupError(" ".join(["No backend works here, and nothing runs without one.", *problems]))
    return max(found, key=found.__getitem__)


def remove_leftovers(scratch: Path) -> None:
    """Remove whatever any backend made for the dead sandbox that had this scratch folder."""
    for name in NAMES:
        import_module(f"{__name__}.{name}").remove_leftovers(scratch)
