"""The layers of all this user's private roots, each of which lasts for as long as some root holds it.

    layers/ID         the layer's files
    layers/ID.held    an empty file, to which each holder has a hard link in its own folder

The count of those links is the count of holders, so it stays true whichever process is killed, and when. A new hold is
only ever made from another, so a layer that has lost its last can get no more.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sandbox import places
from sandbox.errors import SetupError
from sandbox.fs.files import try_lock
from sandbox.lanes.images import store_entries


def level_of(layer: str) -> int:
    """How many rounds of merging made it."""
    return int(layer.partition("-")[0])


class HeldLayers:
    """One root's holds."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._store = folder, _store_dir()
        for each in (self._store, folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)

    def path(self, layer: str) -> str:
        return f"{self._store}/{layer}"

    def new(self, level: int = 0) -> str:
        """The id of a layer that is held, and whose folder is yet to be made."""
        layer = f"{level}-{os.urandom(8).hex()}"
        (self._folder / layer).touch(0o600, exist_ok=False)
        os.link(self._folder / layer, self.path(layer) + ".held")
        return layer

    def share(self, other: HeldLayers, layers: Iterable[str]) -> None:
        for layer in layers:
            os.link(other._folder / layer, self._folder / layer)

    def keep_only(self, layers: Iterable[str]) -> list[str]:
        """Let go of the others, and return them for `remove_unheld`."""
        released = list(set(os.listdir(self._folder)).difference(layers))
        for layer in released:
            (self._folder / layer).unlink()
        return released


def remove_unheld(layers: Iterable[str] | None = None) -> None:
    """Of these layers, or of all. What cannot be removed now is tried again with all."""
    store = _store_dir()
    for layer in (path.stem for path in store.glob("*.held")) if layers is None else layers:
        count = store / f"{layer}.held"
        with suppress(OSError, SetupError):
            if count.stat().st_nlink == 1 and (lock := try_lock(count)):
                with lock:
                    store_entries.namespace(many_ids=True).remove(store / layer)
                    count.unlink()


def _store_dir() -> Path:
    return Path(os.path.realpath(places.state_dir() / "layers"))
