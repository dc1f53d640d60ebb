"""The runner's file operations. Standard library only, and Python 3.9, since this also runs in images.

Every path is absolute and was judged as it is spelled, so no operation opens through a symlink: that is ELOOP.
Lists of names travel in the payload, each ended by a NUL.
"""

from __future__ import annotations

from sandbox.runner import listing, reading, writing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from sandbox.runner.wire import Fields

OPERATIONS: dict[str, Callable[[Fields, bytes], tuple[Fields, bytes]]] = {
    "read": reading.read,
    "pieces": reading.pieces,
    "load": reading.load,
    "write": writing.write,
    "entries": listing.entries,
    "links": listing.links,
    "probe": listing.probe,
    "resolve": listing.resolve,
}
