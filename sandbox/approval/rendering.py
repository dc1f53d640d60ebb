"""A request as text for a person, the same in a terminal, an MCP client and an agent's own prompt. It does no I/O.

The text is a list of `Row`s. Every character goes through `rows`, which escapes it and wraps it behind a margin. So
text from an agent can neither act on a terminal nor start a row, and the number of rows is the height on the screen.
Whatever is left out is announced in its place, and no amount of padding can push out what matters.
"""

from __future__ import annotations

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from enum import StrEnum
from itertools import islice
from unicodedata import east_asian_width

from sandbox.approval.request import Choice, Request
from sandbox.model import Action, Change, ChangeKind, Effect, Lane, Part, Role
from sandbox.places import shipped_dir
from sandbox.shell import analyse
from sandbox.shell.exports import statements
from sandbox.shell.state import is_steering_variable
from sandbox.summary import MOVED_FROM, FolderSummary, git_text, kind_counts, summarise, with_moves_joined
from sandbox.text import plural, visible


class Style(StrEnum):
    """Values are SGR parameters."""

    PLAIN = ""
    BOLD = "1"
    DIM = "2"
    ADDED = "32"
    REMOVED = "31"
    HUNK = "36"
    NOTICE = "33"
    ALERT = "1;31"
    MARKED = "1;4;33"


Span = tuple[str, Style]
Row = tuple[Span, ...]
BLANK: Row = ()
MIN_WIDTH = 20
_DIFF_STYLES = {"+": Style.ADDED, "-": Style.REMOVED, "@": Style.HUNK}
MAX_COMMAND_ROWS = 120
MAX_RECAP_ROWS_A_PART = 8
MAX_REASONS = 8
MAX_REASON_ROWS = 4
MAX_VARIABLES = 8
MAX_OUTPUT_LINES = 5
_SHIPPED = f"{shipped_dir('policies')}/"
_LABELS = {
    Choice.ONCE: "yes, once",
    Choice.SESSION: "yes, for this session",
    Choice.ALWAYS: "yes, always",
    Choice.ACCEPT_EDITS: "yes, and all ordinary edits this session",
    Choice.DIRECT: "drop these changes and run it for real",
    Choice.NO: "no",
    Choice.LATER: "later",
}
MAX_LISTED = 20
"""Up to this many ordinary changes get a row each. More are summed by folder, in about as many rows."""
MAX_DIFF_ROWS = 160
_MIN_DIFF_ROWS_A_FILE = 20


def render(request: Request, *, colour: bool = False, width: int = 100, everything: bool = False) -> str:
    """What is asked. Whatever is left out is announced where it would stand; `everything` leaves out nothing."""
    return paint(body(request, width, everything), colour)


def label(choice: Choice) -> str:
    return _LABELS[choice]


def headline(request: Request, width: int = 100) -> str:
    """One line for a list. It ends in a count of what was cut."""
    if request.host:
        text = f"connect to {_address(request)}"
    elif request.command is not None:
        text = request.command
    elif request.changes:
        text = f"{request.tool} {request.changes[0].path}"
    else:
        text = f"{request.tool} {json.dumps(dict(request.args), ensure_ascii=False)}"
    text = visible(text, one_line=True)
    kept = max(width - 20, 10)
    return text if len(text) <= width else f"{text[:kept]}… (+{len(text) - kept:,} more)"


def body(request: Request, width: int, everything: bool = False) -> list[Row]:
    width = max(width, MIN_WIDTH)
    lines = [*_title(request, width), *_call_rows(request, width, None if everything else MAX_COMMAND_ROWS)]
    lines += [*_facts(request, width, everything), *_output(request, width, everything)]
    if changes := request.changes:
        summary = summarise(changes)
        lines += [BLANK, *_field(width, "Changes", *change_totals(changes))]
        listed = summary.files if everything else with_moves_joined(summary.files)
        lines += [*_notable_rows(width, listed, everything), *_ordinary_rows(width, listed, everything)]
        lines += _folder_rows(width, summary.folders, everything)
        lines += _git_rows(width, summary.git, everything)
        lines += diff_rows(width, changes, everything)
    if files := request.tmp_files:
        lines += [BLANK, *_field(width, "In /tmp", "from earlier calls")]
        lines += [*_ordinary_rows(width, files, everything), *diff_rows(width, files, everything)]
    return lines


def recap(request: Request, width: int, height: int) -> list[Row]:
    """What matters most, in `height` rows if it can be, for the foot of a request that is taller than the screen."""
    width = max(width, MIN_WIDTH)
    totals = list(_field(width, "Changes", *change_totals(request.changes))) if request.changes else []
    title = list(_title(request, width))[:2]
    command, fields = _call_rows(request, width), list(_facts(request, width, False))
    summary = summarise(request.changes)
    alerts = [
        *_git_rows(width, summary.git, False, commits=False),
        *_notable_rows(width, with_moves_joined(summary.files), False),
    ]
    alerts += _folder_rows(width, [folder for folder in summary.folders if folder.deleted], False)
    for share in range(min(max(height, 1), MAX_RECAP_ROWS_A_PART), 0, -1):
        call = (
            _cut_command(command, width, share) if request.command is not None else _first_rows(width, command, share)
        )
        lines = [*title, *call, *_first_rows(width, fields, share), *totals, *_first_rows(width, alerts, 2 * share)]
        if len(lines) <= height:
            break
    return lines


def question(request: Request) -> str:
    if request.host:
        return f"Let this running command connect to {_address(request)}?"
    if request.tool == "job_input":
        return f"Type this into job {request.args.get('job')}?"
    if not request.changes:
        return "Run this command?" if request.command is not None else f"Call {request.tool}?"
    if not request.previewed:
        return f"Apply this change by {request.tool}?"
    summary = summarise(request.changes)
    if summary.discarded:
        return "Apply this command's changes, and lose the work shown?"
    if not (summary.files or summary.git) and len(summary.folders) == 1:
        [folder] = summary.folders
        if folder.path and not folder.deleted:
            return f"Keep what this command wrote in {folder.name}?"
    return "Apply this command's changes?"


def _title(request: Request, width: int) -> Iterator[Row]:
    return rows(width, "", ("sandbox: ", Style.NOTICE), (question(request), Style.BOLD))


def _address(request: Request) -> str:
    # A name that only looks like a known one shows as escapes.
    host = request.host.encode("ascii", "backslashreplace").decode()
    return f"{host}:{request.port}" if request.port else host


def _call_rows(request: Request, width: int, limit: int | None = None) -> list[Row]:
    if request.tool == "job_input":
        return _first_rows(width, _typed_rows(request, width), limit)
    if request.command is None:
        # The diff says all that a file tool's arguments do.
        return [] if request.changes else list(_arguments(request, width, limit))
    lines = list(_command(request, width))
    return _cut_command(lines, width, limit) if limit else lines


def _typed_rows(request: Request, width: int) -> Iterator[Row]:
    """The whole line as the job will have it, with this call's keys in bold."""
    terminal = request.args["terminal"]
    earlier, keys = (json.dumps(text, ensure_ascii=False)[1:-1] for text in (terminal["unsent"], request.args["text"]))
    yield from _quoted(width, (earlier, Style.DIM), (keys, Style.BOLD))
    yield from _field(width, "Job", terminal["command"])


def _variable_rows(request: Request, width: int, everything: bool) -> Iterator[Row]:
    """What earlier calls exported. Each has its own share of rows, and those that can change what runs come first."""
    variables = request.args.get("variables") or {}
    names = sorted(variables, key=lambda name: not is_steering_variable(name))
    shown = names if everything else names[:MAX_VARIABLES]
    for name, statement in zip(shown, statements({name: variables[name] for name in shown}), strict=True):
        style = Style.ALERT if is_steering_variable(name) else Style.PLAIN
        yield from _first_rows(width, _field(width, "After", (statement, style)), None if everything else 3)
    if rest := names[len(shown) :]:
        yield from _field(width, "After", f"setting {', '.join(rest)}")


def _cut_command(lines: list[Row], width: int, limit: int) -> list[Row]:
    if len(lines) <= limit:
        return lines
    # Padding cannot push a marked part out: rows where a mark begins are kept first, then the head and the tail.
    marked = [any(style == Style.MARKED for _, style in row) for row in lines]
    ranked = sorted(
        range(len(lines)),
        key=lambda i: (not marked[i] or (i > 0 and marked[i - 1]), min(i, 2 * (len(lines) - 1 - i) + 1)),
    )
    kept: list[Row] = []
    previous = -1
    for index in [*sorted(ranked[: max(limit * 2 // 3, 1)]), len(lines)]:
        if index - previous > 1:
            kept += _omitted(width, f"{plural(index - previous - 1, 'line')} of the command")
        kept += lines[index : index + 1]
        previous = index
    return kept


def command_lines(request: Request) -> Iterator[list[Span]]:
    """Each line of the command, with the parts marked that need approval. The text is not escaped."""
    text = request.command or ""
    marks = bytearray(len(text))
    for start, end in (part.span for part in _parts_in_question(request) if part.span):
        marks[start:end] = b"\1" * len(marks[start:end])
    whole = all(mark or character.isspace() for mark, character in zip(marks, text, strict=True))
    start = 0
    for line in text.removesuffix("\n").split("\n"):
        pieces: list[Span] = []
        end = start + len(line)
        while start < end:
            change = marks.find(1 - marks[start], start, end)
            stop = end if change < 0 else change
            pieces.append((text[start:stop], (Style.BOLD if whole else Style.MARKED) if marks[start] else Style.PLAIN))
            start = stop
        start += 1
        yield pieces


def _command(request: Request, width: int) -> Iterator[Row]:
    for pieces in command_lines(request):
        for row in _quoted(width, *pieces):
            yield row
            # Carets carry the mark where there is no colour. They stand outside the quoting bar.
            carets = "".join(("^" if style == Style.MARKED else " ") * cells(piece) for piece, style in row).rstrip()
            if carets:
                yield ((carets, Style.NOTICE),)


def _arguments(request: Request, width: int, limit: int | None) -> Iterator[Row]:
    """Each argument has its own share of rows, so that a long one cannot hide the next."""
    for name, value in request.args.items():
        line = _quoted(width, (f"{name}: ", Style.BOLD), json.dumps(value, ensure_ascii=False))
        yield from _first_rows(width, line, limit and max(limit // len(request.args), 1))


def _parts_in_question(request: Request) -> list[Part]:
    """The parts that need approval, those that a rule names first."""
    parts = [part for part in request.verdict.parts if part.action != Action.ALLOW]
    return sorted(parts, key=lambda part: (part.rule is None, part.action == Action.PREVIEW))


def facts(request: Request) -> list[tuple[str, list[Span]]]:
    """What a call gets and why it is asked about, as labels with their text, for a display that wraps it itself."""
    return [(row[0][0].strip(), list(row[1:])) for row in _facts(request, sys.maxsize, True)]


def _facts(request: Request, width: int, everything: bool) -> Iterator[Row]:
    """The most important come first, since a recap keeps only the start."""
    verdict, access = request.verdict, request.verdict.access
    hosts = ", ".join(verdict.hosts).encode("ascii", "backslashreplace").decode()
    extras = {
        "to run on the host, outside the sandbox": verdict.lane == Lane.HOST,
        f"to write protected {_paths(request, access.writable)}": access.writable,
        f"to read hidden {_paths(request, access.files)}": access.files,
        f"to read {_paths(request, access.readable)}, outside the workspace": access.readable,
        f"your {', '.join(access.env)}": access.env,
        "your SSH agent": access.ssh_agent,
        "your signing key": access.signing,
        f"this machine's port {', '.join(map(str, access.ports))}": access.ports,
        f"the network: {hosts}" if hosts else "the network, asking for each new host": access.network or hosts,
    }
    for text, wanted in extras.items():
        if wanted and not request.host:
            yield from _field(width, "Gets", (text, Style.ALERT))
    if request.tmp_files:
        more = " and more" if len(request.tmp_files) > 1 else ""
        yield from _field(width, "Gets", f"what earlier calls wrote in {request.tmp_files[0].path}{more}")
    if request.command is not None:
        yield from _variable_rows(request, width, everything)
    if request.timed_out:
        yield from _field(width, "Preview", ("was cut short, so its changes may be half done", Style.ALERT))
    elif request.exit_code is not None:
        style = Style.ALERT if request.exit_code else Style.PLAIN
        yield from _field(width, "Preview", (f"exit code {request.exit_code}", style), "; nothing is changed yet")
    if request.command is not None and request.start != request.workspace:
        yield from _field(width, "In", _paths(request, (request.start,)))
    if request.command is not None and request.args.get("background"):
        terminal = " with a terminal" if request.args.get("tty") else ""
        yield from _field(width, "Runs", f"in the background{terminal}, until it is stopped")
    if request.command is not None and verdict.lane == Lane.WRITE and _may_leave_a_job(request):
        who = "only approved calls reach" if access.private else "any later call, unasked, reaches"
        yield from _field(width, "Ports", f"{who} what it serves on localhost")
    yield from _reasons(request, width, everything)


def _may_leave_a_job(request: Request) -> bool:
    command = request.command or ""
    commands = analyse(command, request.start, "/").commands
    acting = (each for each in commands if each.effect is not Effect.READ_ONLY and "kill" not in each.program)
    return bool(request.args.get("background")) or any(each.local and not each.client for each in acting)


def _reasons(request: Request, width: int, everything: bool) -> Iterator[Row]:
    verdict = request.verdict
    reasons = dict.fromkeys(
        [(verdict.reason, verdict.rule), *((p.reason, p.rule) for p in _parts_in_question(request))]
    )
    if any(change.role == Role.GIT or change.discards for change in request.changes):  # Those say it, and better.
        reasons = {(reason, rule): None for reason, rule in reasons if rule or not reason.endswith("git's state")}
    shown = list(reasons)[: None if everything else MAX_REASONS]
    for index, (reason, rule) in enumerate(shown):
        yield from _first_rows(
            width, _field(width, "" if index else "Why", reason), None if everything else MAX_REASON_ROWS
        )
        if rule:
            where = f"{_paths(request, (rule.file,)).removeprefix(_SHIPPED)}:{rule.line}"
            yield from _field(width, "", (f"rule {rule.text} ({where})", Style.DIM))
    if len(reasons) > len(shown):
        yield from _omitted(width, plural(len(reasons) - len(shown), "more reason"))


def _output(request: Request, width: int, everything: bool) -> Iterator[Row]:
    """The end of what a preview printed, where it failed."""
    if not request.output.strip() or not (everything or request.exit_code or request.timed_out):
        return
    lines = [row for line in request.output.rstrip("\n").split("\n") for row in _quoted(width, (line, Style.DIM))]
    yield from _field(width, "Output")
    if not everything and len(lines) > MAX_OUTPUT_LINES:
        yield from _omitted(width, plural(len(lines) - MAX_OUTPUT_LINES, "earlier line"))
        lines = lines[-MAX_OUTPUT_LINES:]
    yield from lines


def _field(width: int, name: str, *spans: str | Span) -> Iterator[Row]:
    return rows(width, f"  {name:<9}", *spans)


def _paths(request: Request, paths: tuple[str, ...]) -> str:
    return ", ".join(path.removeprefix(f"{request.workspace}/") for path in paths)


# The list of changes


def _is_notable(change: Change) -> bool:
    """Whether a change is flagged, and listed before the ordinary ones."""
    return change.protected or change.points_outside or change.discards or change.kind == ChangeKind.DELETED


def change_totals(changes: Sequence[Change]) -> list[Span]:
    listed = with_moves_joined([change for change in changes if change.role != Role.GIT])
    moved = sum(change.detail.startswith(MOVED_FROM) for change in listed)
    kinds = kind_counts(change for change in listed if not change.detail.startswith(MOVED_FROM))
    spans = [(kinds[kind], Style.ALERT if kind == "deleted" else Style.PLAIN) for kind in kinds]
    if moved:
        spans.append((f"{moved:,} moved", Style.PLAIN))
    if any(change.role == Role.GIT for change in changes):
        spans.append(("git's state", Style.PLAIN))
    if any(change.discards for change in changes):
        spans.append(("work is lost", Style.ALERT))
    if protected := sum(change.protected for change in changes):
        spans.append((f"{protected:,} protected", Style.ALERT))
    if outward := sum(change.points_outside for change in changes):
        spans.append((plural(outward, "link") + " to outside", Style.ALERT))
    return [piece for span in spans for piece in ((", ", Style.PLAIN), span)][1:]


def _notable_rows(width: int, changes: Sequence[Change], everything: bool) -> Iterator[Row]:
    """Each is named, but a large folder that is deleted whole stands for the plain deletions within it."""
    special = [change for change in changes if change.protected or change.points_outside]
    deleted = [change for change in changes if _is_notable(change) and not (change.protected or change.points_outside)]
    gone = set() if everything or len(deleted) <= MAX_LISTED else {change.path for change in deleted if change.folder}
    tops = [next((folder for folder in _folders(change.path) if folder in gone), None) for change in deleted]
    within = Counter(tops)
    losing = {top for change, top in zip(deleted, tops, strict=True) if change.discards}
    for change in special:
        yield from _change_row(width, change)
    for change, top in zip(deleted, tops, strict=True):
        if top is None:
            count = within[change.path]
            note = f"with {'all ' * (count > 1)}{plural(count, 'entry', 'entries')} in it" if count else ""
            yield from _change_row(width, replace(change, discards=change.discards or change.path in losing), note)


def _ordinary_rows(width: int, changes: Sequence[Change], everything: bool) -> Iterator[Row]:
    for folder, group in _groups([change for change in changes if not _is_notable(change)], everything):
        if len(group) == 1:
            yield from _change_row(width, group[0])
        else:
            where = f"{folder}/" if folder else "elsewhere"
            yield from rows(width, "  ", (f"{'many':<9}", Style.DIM), where, "  ", *change_totals(group))


def _folder_rows(width: int, folders: Sequence[FolderSummary], everything: bool) -> Iterator[Row]:
    for folder in folders[: None if everything else MAX_LISTED]:
        margin, style = ("! ", Style.ALERT) if folder.deleted else ("  ", Style.PLAIN)
        kind = "deleted" if folder.deleted else "folder" if folder.path else "files"
        yield from rows(width, margin, (f"{kind:<9}", style), (folder.name, Style.BOLD), f"  {folder.description}")
        if everything and folder.path:
            yield from (row for change in folder.changes for row in _change_row(width, change))
    if not everything and len(folders) > MAX_LISTED:
        yield from _omitted(width, plural(len(folders) - MAX_LISTED, "more folder"))


def _git_rows(width: int, changes: Sequence[Change], everything: bool, commits: bool = True) -> Iterator[Row]:
    """Each statement, with the commits or the lost work that it is about. Those that lose work come first."""
    ranked = sorted(changes, key=lambda change: not (change.discards or change.protected))
    for change in ranked[: None if everything else MAX_LISTED]:
        flags = change_flags(change)
        label = f"{'git':<9}", Style.ALERT if flags else Style.PLAIN
        yield from rows(width, "! " if flags else "  ", label, *flags, git_text(change))
        if commits and change.diff:
            source = (row for line in diff_lines(change.diff) for row in _quoted(width, line))
            yield from _first_rows(width, source, None if everything else _MIN_DIFF_ROWS_A_FILE)
    if not everything and len(ranked) > MAX_LISTED:
        yield from _omitted(width, f"{plural(len(ranked) - MAX_LISTED, 'more change')} to git's state")


def diff_rows(width: int, changes: Sequence[Change], everything: bool) -> Iterator[Row]:
    """Protected files come first, then lost work. Those summed by folder, or made in bulk, are left to `everything`."""
    changes = summarise(changes).files
    with_diff = sum(1 for change in changes if change.diff)
    groups = _groups([change for change in changes if not _is_notable(change)], everything)
    lone = [group[0] for _, group in groups if len(group) == 1]
    named = [change for change in changes if _is_notable(change)] + (
        lone if everything else _not_in_bulk(lone, changes)
    )
    chosen = sorted(
        (c for c in named if c.diff), key=lambda c: (not c.protected, not c.discards, c.kind == ChangeKind.DELETED)
    )
    room = MAX_DIFF_ROWS
    for index, change in enumerate(chosen):
        if room <= 0 and not everything:
            break
        share = max(room // (len(chosen) - index), _MIN_DIFF_ROWS_A_FILE)
        source = (row for line in diff_lines(change.diff) for row in _quoted(width, line))
        shown = _first_rows(width, source, None if everything else share)
        yield BLANK
        yield from rows(width, "  diff     ", (change.path, Style.BOLD))
        yield from shown
        room -= len(shown) + 2
        with_diff -= 1
    if with_diff:
        yield from _omitted(width, f"the diffs of {plural(with_diff, 'file')}")


def _not_in_bulk(some: list[Change], changes: Sequence[Change]) -> list[Change]:
    """Without the new files of a top folder that gains more than `MAX_LISTED`, as a build's output does."""
    gains = Counter(change.path.partition("/")[0] for change in changes if change.kind == ChangeKind.CREATED)
    return [c for c in some if c.kind != ChangeKind.CREATED or gains[c.path.partition("/")[0]] <= MAX_LISTED]


def _change_row(width: int, change: Change, note: str = "") -> Iterator[Row]:
    alert = _is_notable(change)
    spans: list[Span] = [(f"{change.kind:<9}", Style.ALERT if alert else Style.PLAIN)]
    spans += change_flags(change)  # They come before the name, which therefore cannot push them away.
    spans.append((f"{change.path}/" if change.folder else change.path, Style.BOLD if alert else Style.PLAIN))
    extras = (
        (f"+{change.added:,}" if change.added else "", Style.ADDED),
        (f"-{change.removed:,}" if change.removed else "", Style.REMOVED),
        (change.detail, Style.PLAIN),
        (note, Style.ALERT),
    )
    spans += [(f"  {text}", style) for text, style in extras if text]
    return rows(width, "! " if alert else "  ", *spans)


def change_flags(change: Change) -> list[Span]:
    flags = {"PROTECTED ": change.protected, "POINTS OUTSIDE ": change.points_outside, "LOSES WORK ": change.discards}
    return [(text, Style.ALERT) for text, applies in flags.items() if applies]


def _folders(path: str) -> Iterator[str]:
    """The folders above a path, outermost first."""
    end = 0
    while (end := path.find("/", end + 1)) > 0:
        yield path[:end]


def _groups(changes: list[Change], everything: bool) -> list[tuple[str, list[Change]]]:
    """At most `MAX_LISTED` groups. Small ones are opened first, so that a lone edit is not lost beside a build."""
    if everything or len(changes) <= MAX_LISTED:
        return [(change.path, [change]) for change in changes]
    groups = _split("", changes)
    if len(groups) > MAX_LISTED:
        # Modified files and large folders say the most.
        ranked = sorted(groups, key=lambda name: (all(c.kind == "created" for c in groups[name]), -len(groups[name])))
        rest = [change for name in ranked[MAX_LISTED - 1 :] for change in groups.pop(name)]
        return [*sorted(groups.items()), ("", rest)]
    closed: set[str] = set()
    while candidates := [name for name, group in groups.items() if len(group) > 1 and name not in closed]:
        name = min(candidates, key=lambda name: len(groups[name]))
        inner = _split(f"{name}/", groups[name])
        closed.add(name)
        if len(groups) - 1 + len(inner) <= MAX_LISTED:
            del groups[name]
            groups |= inner
    return sorted(groups.items())


def _split(prefix: str, changes: list[Change]) -> dict[str, list[Change]]:
    groups = defaultdict(list)
    for change in changes:
        end = change.path.find("/", len(prefix))
        groups[change.path if end < 0 else change.path[:end]].append(change)
    return dict(groups)


# Rows


def diff_lines(diff: str) -> Iterator[Span]:
    return ((line, _DIFF_STYLES.get(line[:1], Style.PLAIN)) for line in diff.removesuffix("\n").split("\n"))


def rows(width: int, margin: str, *spans: str | Span, then: str | None = None) -> Iterator[Row]:
    """One line, wrapped. Rows after the first have the margin `then`, which is indented further unless given."""
    then = " " * (len(margin) + 2) if then is None else then
    row: list[Span] = [(margin, Style.DIM)]
    room = width - len(margin)
    for span in spans:
        text, style = (span, Style.PLAIN) if isinstance(span, str) else span
        text, start = visible(text, one_line=True), 0
        while (end := _fitting(text, start, room)) < len(text):
            space = text.rfind(" ", start, end)
            if space > start + (end - start) // 2:
                end = space + 1
            yield (*row, (text[start:end], style))
            row, room, start = [(then, Style.DIM)], max(width - len(then), 2), end
        row.append((text[start:], style))
        room -= cells(text[start:])
    yield tuple(row)


def _quoted(width: int, *spans: str | Span) -> Iterator[Row]:
    """One line of a command, a diff or some output."""
    untabbed = ((s.replace("\t", "    ") if isinstance(s, str) else (s[0].replace("\t", "    "), s[1])) for s in spans)
    return rows(width, "  │ ", *untabbed, then="  ┆ ")


def _omitted(width: int, what: str) -> Iterator[Row]:
    return rows(width, "  ", (f"… {what} not shown", Style.NOTICE))


def _first_rows(width: int, source: Iterable[Row], limit: int | None) -> list[Row]:
    """The first `limit` rows, and a notice that counts the rest."""
    source = iter(source)
    kept = list(islice(source, limit))
    if rest := sum(1 for _ in source):
        kept += _omitted(width, plural(rest, "more line"))
    return kept


def paint(lines: Iterable[Row], colour: bool) -> str:
    return "".join(
        "".join(f"\x1b[{style}m{text}\x1b[0m" if colour and style and text else text for text, style in row) + "\n"
        for row in lines
    )


def cells(text: str) -> int:
    """The columns that a text takes on a screen. It may count too many, but never too few."""
    return len(text) if text.isascii() else sum(map(_cell, text))


def _cell(character: str) -> int:
    return 2 if east_asian_width(character) in "WF" else 1


def _fitting(text: str, start: int, room: int) -> int:
    """Where the longest piece from `start` that fits in `room` ends."""
    piece = text[start : start + room]
    if not piece.isascii():
        for index, character in enumerate(piece):
            room -= _cell(character)
            if room < 0:
                return start + index
    return start + len(piece)
