"""An index of glob patterns for single names, so that a look-up costs the same with ten rules as with a thousand."""

from __future__ import annotations

from collections.abc import Sequence

Slot = tuple[dict[str, list[int]], str]
"""A place where a number can be filed: a table, and the key in it."""


class NameIndex:
    """Files numbers under a whole name, or under its start or its end."""

    def __init__(self) -> None:
        self.whole: dict[str, list[int]] = {}
        self._starts: dict[str, list[int]] = {}
        self._ends: dict[str, list[int]] = {}
        self._start_lengths: set[int] = set()
        self._end_lengths: set[int] = set()

    def slots(self, pieces: Sequence[str]) -> list[Slot]:
        """Where a pattern can be filed, given the literal pieces round its wildcards. Nowhere, for a bare `*`."""
        slots = [(self.whole, pieces[0])] if len(pieces) == 1 else [(self._starts, pieces[0]), (self._ends, pieces[-1])]
        return [(table, key) for table, key in slots if key]

    def file(self, number: int, slots: Sequence[Slot]) -> None:
        """In the emptiest of the slots."""
        table, key = min(slots, key=lambda slot: len(slot[0].get(slot[1], ())))
        table.setdefault(key, []).append(number)
        if table is self._starts:
            self._start_lengths.add(len(key))
        elif table is self._ends:
            self._end_lengths.add(len(key))

    def lookup(self, name: str) -> list[int]:
        """A new list of the numbers whose patterns may match."""
        numbers = list(self.whole.get(name, ()))
        starts, ends = self._starts, self._ends
        for length in self._start_lengths:
            if name[:length] in starts:
                numbers += starts[name[:length]]
        for length in self._end_lengths:
            if name[-length:] in ends:
                numbers += ends[name[-length:]]
        return numbers
