"""Finds the few rules that are worth trying on a name or a path, so that a thousand rules cost little more than ten.

Each pattern is filed under one piece of literal text that whatever it matches must contain: a whole name, the start of
a name, the end of one, or the folder that the pattern starts from. A look-up may return rules that do not match, and
the caller tries each. It must never miss one that does, because the rule that it missed might hide a secret.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from sandbox.fs.paths import covered, fold_case
from sandbox.fs.system import IGNORES_CASE, caseless
from sandbox.policy.path_patterns import GLOB_SYNTAX, PathPattern, composed

MAX_CACHED_FOLDERS = 50_000
MAX_INDEXED_PATH = 1024
"""Remembering each folder above a longer path would cost more than trying every pattern."""

T = TypeVar("T")

Slot = tuple[dict[str, list[int]], str]
"""A place where a rule's number can be filed: a table, and the key in it."""


class NameIndex:
    """Files the numbers of rules under a whole name, or under its start or its end."""

    def __init__(self) -> None:
        self._whole: dict[str, list[int]] = {}
        self._starts: dict[str, list[int]] = {}
        self._ends: dict[str, list[int]] = {}
        self._start_lengths: set[int] = set()
        self._end_lengths: set[int] = set()
        self._affixes: tuple[tuple[str, ...], tuple[str, ...]] | None = None

    def slots(self, pieces: Sequence[str]) -> list[Slot]:
        """Where a pattern can be filed, given the literal pieces round its wildcards. A bare `*` has no slot.

        The longer key comes first, since fewer names will have it.
        """
        first, last = pieces[0], pieces[-1]
        slots = [(self._whole, first)] if len(pieces) == 1 else [(self._starts, first), (self._ends, last)]
        return sorted((slot for slot in slots if slot[1]), key=lambda slot: -len(slot[1]))

    def file(self, number: int, slots: Sequence[Slot]) -> None:
        """File a number in the emptiest of the slots."""
        table, key = min(slots, key=lambda slot: len(slot[0].get(slot[1], ())))
        table.setdefault(key, []).append(number)
        self._affixes = None
        if table is self._starts:
            self._start_lengths.add(len(key))
        elif table is self._ends:
            self._end_lengths.add(len(key))

    def lookup(self, name: str) -> list[int]:
        """A new list of the numbers whose patterns may match the name."""
        numbers = list(self._whole.get(name, ()))
        starts, ends = self._starts, self._ends
        for length in self._start_lengths:
            if name[:length] in starts:
                numbers += starts[name[:length]]
        for length in self._end_lengths:
            if name[-length:] in ends:
                numbers += ends[name[-length:]]
        return numbers

    def select(self, names: Iterable[str], also: Iterable[str] = ()) -> list[str]:
        """The names for which `lookup` finds something, and those in `also`. This is the inner loop of a scan.

        A name that is not ASCII is always selected, as it may match once its accents are composed.
        """
        whole = {*self._whole, *also} if also else self._whole
        starts, ends = self._affixes = self._affixes or (tuple(self._starts), tuple(self._ends))
        return [n for n in names if n in whole or n.endswith(ends) or n.startswith(starts) or not n.isascii()]


class PathIndex(Generic[T]):
    """Files each value under a name that its pattern spells, or else under the pattern's base folder."""

    def __init__(self, values: Iterable[tuple[Iterable[PathPattern], T]], *, spread: bool = True) -> None:
        """With `spread`, each pattern takes its emptiest slot, so that `candidates` returns few values for a path.

        Without, it takes the last name that it spells, so that `candidate_names` returns few names for a tree.
        """
        self._values: list[T] = []
        self._bases: dict[str, list[int]] = {}
        self._names = NameIndex()
        for number, (patterns, value) in enumerate(values):
            self._values.append(value)
            for pattern in patterns:
                slots = self._slots(pattern)
                self._names.file(number, slots if spread else slots[:1])
        self._bases_in: dict[str, list[str]] = {}
        for base in self._bases:
            folder, _, name = base.rpartition("/")
            self._bases_in.setdefault(folder or "/", []).append(name)
        self._folders = {"": self._bases.get("/", [])}

    def _slots(self, pattern: PathPattern) -> list[Slot]:
        names = reversed(caseless(pattern.glob).split("/"))
        slots = [slot for name in names for slot in self._names.slots(GLOB_SYNTAX.split(name))]
        if pattern.anywhere:
            return slots or [(self._bases, "/")]
        return [*slots, (self._bases, caseless(pattern.base))]

    def candidates(self, path: str) -> list[T]:
        """The values whose patterns may match a composed path, in the order in which they were given."""
        if len(path) > MAX_INDEXED_PATH:
            return self._values
        if IGNORES_CASE:
            path = fold_case(path)
        folder, _, name = path.rpartition("/")
        inherited = self._folders.get(folder)
        numbers = self._names.lookup(name)
        numbers += self._numbers_for_folder(folder) if inherited is None else inherited
        if path in self._bases:
            numbers += self._bases[path]
        return [self._values[number] for number in sorted(set(numbers))] if numbers else []

    def candidate_names(self, folder: str, names: Iterable[str]) -> list[str]:
        """The names in a folder that may match. Unless `all_are_candidates` holds for the folder, no other name can."""
        if not IGNORES_CASE:
            return self._names.select(names, self._bases_in.get(composed(folder), ()))
        folded = {name: fold_case(name) for name in names}
        selected = set(self._names.select(folded.values(), self._bases_in.get(fold_case(folder), ())))
        return [name for name, key in folded.items() if key in selected]

    def all_are_candidates(self, folder: str, top: str) -> bool:
        """Whether a folder's own path lets a pattern match any name beneath it.

        The names in `top`, which is that folder or one above it, are left out. The caller knows that no glob sees them.
        """
        if "/" in self._bases or covered(caseless(composed(folder)), self._bases):
            return True
        return bool(self._names.select(filter(None, caseless(folder[len(top) :]).split("/"))))

    def _numbers_for_folder(self, folder: str) -> list[int]:
        """What is filed under this folder or one above it, which every path in the folder inherits."""
        known = self._folders
        if len(known) > MAX_CACHED_FOLDERS:
            known = self._folders = {"": known[""]}
        missing = []
        while folder not in known:
            missing.append(folder)
            folder = folder.rpartition("/")[0]
        numbers = known[folder]
        for path in reversed(missing):
            own = [*self._names.lookup(path.rpartition("/")[2]), *self._bases.get(path, ())]
            numbers = known[path] = list({*numbers, *own}) if own else numbers
        return numbers
