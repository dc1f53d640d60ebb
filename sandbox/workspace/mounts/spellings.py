"""Makes masks hold on a volume that ignores case or Unicode form, where `.ENV` is `.env`.

A mount covers one spelling. The guest's kernel takes any other for another entry, and asks the share, which answers
with the real file. So the mask has to be what the share itself finds, which takes a folder of ours on such a volume:

- In the read lane, each folder on the way to a mask is a copy of its listing, with the real entries mounted on it.
- A view gets a further layer above the workspace, with a mask for each hidden path.
- Neither leaves the workspace writable, so the write lane's commands get a view. File tools need none, since their
  paths are resolved.
"""

import os
import unicodedata
from collections.abc import Iterable
from dataclasses import replace

from sandbox.errors import SetupError
from sandbox.fs import system
from sandbox.fs.paths import beneath, is_folder, names_in, parents, within
from sandbox.lanes.plan import Mode, Mount
from sandbox.text import visible
from sandbox.workspace.mounts.guarded_paths import GuardedPaths
from sandbox.workspace.mounts.masks import Masks

_REMEDY = "The user can move the project to a case-sensitive volume, as docs/installing.md#macos says."


def other_spelling(path: str, top: str) -> str | None:
    """Another name by which the host finds this path, which lies beneath `top`. It starts after `top`."""
    if not system.IGNORES_CASE:
        return None
    rest = path[len(top) :]
    others = {rest.swapcase(), unicodedata.normalize("NFC", rest), unicodedata.normalize("NFD", rest)} - {rest}
    return next((other for other in sorted(others) if os.path.lexists(top + other)), None)


def why_unguarded(guarded: GuardedPaths, tops: Iterable[str]) -> str | None:
    """How a command that may write in one of these folders could get round a mount there, or None."""
    for top in tops:
        for path in (*guarded.hidden, *guarded.protected):
            if within(path, top) and (other := other_spelling(path, top)):
                shown = visible(f"{path} as {other[1:]}", one_line=True)
                return f"On this volume a command could open the guarded {shown}, unless it has a view. {_REMEDY}"
    return None


def cover_other_spellings(
    mounts: dict[str, Mount], covered: Iterable[str], guarded: GuardedPaths, masks: Masks
) -> dict[str, tuple[str, ...]]:
    """Give views their layer of masks. Returns the folders to show as copies of their listings, outermost first.

    `covered` are the targets of the mounts that stand in for what the host has there.
    """
    shown = {target for target, mount in mounts.items() if mount.source == target}
    folders: set[str] = set()
    layers: dict[str, dict[str, str | None]] = {}
    for path in covered:
        top = next((folder for folder in parents(path) if folder in shown), None)
        if top is None or mounts[top].mode is Mode.WRITE or not (other := other_spelling(path, top)):
            continue
        _check_state_folder(masks, other.lower() == path[len(top) :].lower())
        if mounts[top].mode is not Mode.VIEW:
            folders.update(folder for folder in parents(path) if within(folder, top))
            continue
        source = mounts[path].source
        layers.setdefault(top, {})[path[len(top) + 1 :]] = None if masks.holds(source) else source
        if is_folder(source):  # Only a file hides a lower layer's folder, and no folder can be mounted on that.
            if any(beneath(target, {path}) for target in mounts):
                raise SetupError(f"On this volume, a preview cannot be given a part of a hidden folder. {_REMEDY}")
            del mounts[path]
    for top, files in layers.items():
        mounts[top] = replace(mounts[top], cover=masks.layer(top, files))
    listings = {top: tuple(f"{top}/{name}" for name in sorted(names_in(top))) for top in sorted(folders)}
    guarded.trigger_folders.update(listings)
    for path in (path for entries in listings.values() for path in entries):
        guarded.identities.setdefault(path, system.identity(path))
    return listings


def _check_state_folder(masks: Masks, by_case: bool) -> None:
    """A mask is found by another spelling only if its own volume ignores case too."""
    above, name = os.path.split(os.path.dirname(masks.file()))
    if by_case and not os.path.lexists(f"{above}/{name.swapcase()}"):
        raise SetupError(
            "The workspace's volume ignores case and the state folder's does not, so files cannot be hidden. "
            f"Set XDG_STATE_HOME to a folder on the workspace's volume. {_REMEDY}"
        )
