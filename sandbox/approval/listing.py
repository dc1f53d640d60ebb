"""A request's changes, as rows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from sandbox.approval.layout import BLANK, Row, Span, Style, clipped, diff_lines, omitted, quoted, rows
from sandbox.model import Change, ChangeKind
from sandbox.text import plural

LISTED = 20
"""Up to this many ordinary changes get a row each. More are summed by folder, in about as many rows."""
DIFF_ROWS = 160
_DIFF_ROWS_A_FILE = 20


def stands_out(change: Change) -> bool:
    return change.protected or change.points_outside or change.kind == ChangeKind.DELETED


def totals(changes: Sequence[Change]) -> list[Span]:
    kinds = Counter(change.kind for change in changes)
    spans = [(f"{kinds[kind]:,} {kind}", Style.ALERT if kind == "deleted" else Style.PLAIN) for kind in kinds]
    if protected := sum(change.protected for change in changes):
        spans.append((f"{protected:,} protected", Style.ALERT))
    if outward := sum(change.points_outside for change in changes):
        spans.append((plural(outward, "link") + " to outside", Style.ALERT))
    return [piece for span in spans for piece in ((", ", Style.PLAIN), span)][1:]


def standing_out(width: int, changes: Sequence[Change], everything: bool) -> Iterator[Row]:
    """Each is named. Only a large folder that is deleted whole stands for the plain deletions within it."""
    special = [change for change in changes if change.protected or change.points_outside]
    deleted = [change for change in changes if stands_out(change) and not (change.protected or change.points_outside)]
    gone = set() if everything or len(deleted) <= LISTED else {change.path for change in deleted if change.folder}
    tops = [next((folder for folder in _folders(change.path) if folder in gone), None) for change in deleted]
    within = Counter(tops)
    for change in special:
        yield from _named(width, change)
    for change, top in zip(deleted, tops, strict=True):
        if top is None:
            count = within[change.path]
            yield from _named(width, change, f"with all {plural(count, 'entry', 'entries')} in it" if count else "")


def ordinary(width: int, changes: Sequence[Change], everything: bool) -> Iterator[Row]:
    for folder, group in _groups([change for change in changes if not stands_out(change)], everything):
        if len(group) == 1:
            yield from _named(width, group[0])
        else:
            where = f"{folder}/" if folder else "elsewhere"
            yield from rows(width, "  ", (f"{'many':<9}", Style.DIM), where, "  ", *totals(group))


def diffs(width: int, changes: Sequence[Change], everything: bool) -> Iterator[Row]:
    """Protected files come first. Files that were summed by folder, or made in bulk, are left to `everything`."""
    with_diff = sum(1 for change in changes if change.diff)
    groups = _groups([change for change in changes if not stands_out(change)], everything)
    lone = [group[0] for _, group in groups if len(group) == 1]
    named = [change for change in changes if stands_out(change)] + (lone if everything else _not_in_bulk(lone, changes))
    chosen = sorted((c for c in named if c.diff), key=lambda c: (not c.protected, c.kind == ChangeKind.DELETED))
    room = DIFF_ROWS
    for index, change in enumerate(chosen):
        if room <= 0 and not everything:
            break
        share = max(room // (len(chosen) - index), _DIFF_ROWS_A_FILE)
        source = (row for line in diff_lines(change.diff) for row in quoted(width, line))
        shown = clipped(width, source, None if everything else share)
        yield BLANK
        yield from rows(width, "  diff     ", (change.path, Style.BOLD))
        yield from shown
        room -= len(shown) + 2
        with_diff -= 1
    if with_diff:
        yield from omitted(width, f"the diffs of {plural(with_diff, 'file')}")


def _not_in_bulk(some: list[Change], changes: Sequence[Change]) -> list[Change]:
    """Without the new files of a top folder that gains more than `LISTED`, as a build's output does."""
    gains = Counter(change.path.partition("/")[0] for change in changes if change.kind == ChangeKind.CREATED)
    return [c for c in some if c.kind != ChangeKind.CREATED or gains[c.path.partition("/")[0]] <= LISTED]


def _named(width: int, change: Change, note: str = "") -> Iterator[Row]:
    alert = stands_out(change)
    spans: list[Span] = [(f"{change.kind:<9}", Style.ALERT if alert else Style.PLAIN)]
    # The flags come before the name, which therefore cannot push them away.
    spans += [("PROTECTED ", Style.ALERT)] * change.protected
    spans += [("POINTS OUTSIDE ", Style.ALERT)] * change.points_outside
    spans.append((change.path + "/" * change.folder, Style.BOLD if alert else Style.PLAIN))
    extras = (
        (f"+{change.added:,}" if change.added else "", Style.ADDED),
        (f"-{change.removed:,}" if change.removed else "", Style.REMOVED),
        (change.detail, Style.PLAIN),
        (note, Style.ALERT),
    )
    spans += [(f"  {text}", style) for text, style in extras if text]
    return rows(width, "! " if alert else "  ", *spans)


def _folders(path: str) -> Iterator[str]:
    """The folders above a path, outermost first."""
    end = 0
    while (end := path.find("/", end + 1)) > 0:
        yield path[:end]


def _groups(changes: list[Change], everything: bool) -> list[tuple[str, list[Change]]]:
    """At most `LISTED` groups. Small ones are opened first, so that a lone edit is not lost beside a build."""
    if everything or len(changes) <= LISTED:
        return [(change.path, [change]) for change in changes]
    groups = _split("", changes)
    if len(groups) > LISTED:
        # Modified files and large folders say the most.
        ranked = sorted(groups, key=lambda name: (all(c.kind == "created" for c in groups[name]), -len(groups[name])))
        rest = [change for name in ranked[LISTED - 1 :] for change in groups.pop(name)]
        return [*sorted(groups.items()), ("", rest)]
    closed: set[str] = set()
    while candidates := [name for name, group in groups.items() if len(group) > 1 and name not in closed]:
        name = min(candidates, key=lambda name: len(groups[name]))
        inner = _split(f"{name}/", groups[name])
        closed.add(name)
        if len(groups) - 1 + len(inner) <= LISTED:
            del groups[name]
            groups |= inner
    return sorted(groups.items())


def _split(prefix: str, changes: list[Change]) -> dict[str, list[Change]]:
    groups = defaultdict(list)
    for change in changes:
        end = change.path.find("/", len(prefix))
        groups[change.path if end < 0 else change.path[:end]].append(change)
    return dict(groups)
