"""What a preview changed: found, held, applied and taken back."""

from typing import TYPE_CHECKING

from sandbox import lazy

__all__ = ["Held", "History", "Store", "Undone"]

if TYPE_CHECKING:
    from sandbox.changes.records import History
    from sandbox.changes.store import Held, Store, Undone
else:
    __getattr__ = lazy.exports(__name__, {"records": ("History",), "store": ("Held", "Store", "Undone")})
