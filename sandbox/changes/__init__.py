"""What a preview changed: found, held, applied and taken back."""

from sandbox.changes.records import History
from sandbox.changes.store import Held, Store, Undone

__all__ = ["Held", "History", "Store", "Undone"]
