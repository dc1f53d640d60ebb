"""A request as text for a person. Pure, and the same in a terminal, an MCP client and an agent's own prompt."""

from __future__ import annotations

import json
from collections.abc import Iterator

from sandbox.approval import listing
from sandbox.approval.layout import BLANK, NARROWEST, Row, Span, Style, cells, clipped, omitted, paint, quoted, rows
from sandbox.approval.request import Choice, Request
from sandbox.model import Action, Lane, Part
from sandbox.places import shipped_dir
from sandbox.text import plural, visible

COMMAND_ROWS = 120
_RECAP_SHARE = 8
_REASONS = 8
_REASON_ROWS = 4
_OUTPUT_LINES = 5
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
    width = max(width, NARROWEST)
    lines = [*_title(request, width), *_call_rows(request, width, None if everything else COMMAND_ROWS)]
    lines += [*_facts(request, width, everything), *_output(request, width, everything)]
    if changes := request.changes:
        lines += [BLANK, *_field(width, "Changes", *listing.totals(changes))]
        lines += listing.standing_out(width, changes, everything)
        lines += listing.ordinary(width, changes, everything)
        lines += listing.diffs(width, changes, everything)
    if files := request.tmp_files:
        lines += [BLANK, *_field(width, "In /tmp", "from earlier calls")]
        lines += [*listing.ordinary(width, files, everything), *listing.diffs(width, files, everything)]
    return lines


def recap(request: Request, width: int, height: int) -> list[Row]:
    """What matters most, in `height` rows if it can be, for the foot of a request that is taller than the screen."""
    width = max(width, NARROWEST)
    totals = list(_field(width, "Changes", *listing.totals(request.changes))) if request.changes else []
    title = list(_title(request, width))[:2]
    command, facts = _call_rows(request, width), list(_facts(request, width, False))
    alerts = list(listing.standing_out(width, request.changes, False))
    for share in range(min(max(height, 1), _RECAP_SHARE), 0, -1):
        call = _cut(command, width, share) if request.command is not None else clipped(width, command, share)
        lines = [*title, *call, *clipped(width, facts, share), *totals, *clipped(width, alerts, 2 * share)]
        if len(lines) <= height:
            break
    return lines


def _title(request: Request, width: int) -> Iterator[Row]:
    if request.host:
        question = f"Let this running command connect to {_address(request)}?"
    elif request.changes:
        question = "Apply this command's changes?" if request.previewed else f"Apply this change by {request.tool}?"
    else:
        question = "Run this command?" if request.command is not None else f"Call {request.tool}?"
    return rows(width, "", ("sandbox: ", Style.NOTICE), (question, Style.BOLD))


def _address(request: Request) -> str:
    # A name that only looks like a known one shows as escapes.
    host = request.host.encode("ascii", "backslashreplace").decode()
    return f"{host}:{request.port}" if request.port else host


def _call_rows(request: Request, width: int, limit: int | None = None) -> list[Row]:
    if request.command is None:
        # The diff says all that a file tool's arguments do.
        return [] if request.changes else list(_arguments(request, width, limit))
    lines = list(_command(request.command, [part.span for part in _deciding(request) if part.span], width))
    return _cut(lines, width, limit) if limit else lines


def _cut(lines: list[Row], width: int, limit: int) -> list[Row]:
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
            kept += omitted(width, f"{plural(index - previous - 1, 'line')} of the command")
        kept += lines[index : index + 1]
        previous = index
    return kept


def _command(text: str, spans: list[tuple[int, int]], width: int) -> Iterator[Row]:
    marks = bytearray(len(text))
    for start, end in spans:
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
        for row in quoted(width, *pieces):
            yield row
            # Carets carry the mark where there is no colour. They stand outside the quoting bar.
            carets = "".join(("^" if style == Style.MARKED else " ") * cells(piece) for piece, style in row).rstrip()
            if carets:
                yield ((carets, Style.NOTICE),)


def _arguments(request: Request, width: int, limit: int | None) -> Iterator[Row]:
    """Each argument has its own share of rows, so that a long one cannot hide the next."""
    for name, value in request.args.items():
        line = quoted(width, (f"{name}: ", Style.BOLD), json.dumps(value, ensure_ascii=False))
        yield from clipped(width, line, limit and max(limit // len(request.args), 1))


def _deciding(request: Request) -> list[Part]:
    """The parts that need approval, those that a rule names first."""
    parts = [part for part in request.verdict.parts if part.action != Action.ALLOW]
    return sorted(parts, key=lambda part: (part.rule is None, part.action == Action.PREVIEW))


def _facts(request: Request, width: int, everything: bool) -> Iterator[Row]:
    """Most weighty first, since a recap keeps only the start."""
    verdict, access = request.verdict, request.verdict.access
    hosts = ", ".join(verdict.hosts).encode("ascii", "backslashreplace").decode()
    extras = {
        "to run on the host, outside the sandbox": verdict.lane == Lane.HOST,
        f"to write protected {_paths(request, access.writable)}": access.writable,
        f"to read hidden {_paths(request, access.files)}": access.files,
        f"to read {_paths(request, access.readable)}, outside the workspace": access.readable,
        f"your {', '.join(access.env)}": access.env,
        "your SSH agent": access.ssh_agent,
        f"this machine's port {', '.join(map(str, access.ports))}": access.ports,
        f"the network: {hosts}" if hosts else "the network, asking for each new host": access.network or hosts,
    }
    for text, wanted in extras.items():
        if wanted and not request.host:
            yield from _field(width, "Gets", (text, Style.ALERT))
    if request.tmp_files:
        more = " and more" if len(request.tmp_files) > 1 else ""
        yield from _field(width, "Gets", f"what earlier calls wrote in {request.tmp_files[0].path}{more}")
    if request.timed_out:
        yield from _field(width, "Preview", ("was cut short, so its changes may be half done", Style.ALERT))
    elif request.exit_code is not None:
        style = Style.ALERT if request.exit_code else Style.PLAIN
        yield from _field(width, "Preview", (f"exit code {request.exit_code}", style), "; nothing is changed yet")
    if request.command is not None and request.start != request.workspace:
        yield from _field(width, "In", _paths(request, (request.start,)))
    if request.command is not None and request.args.get("background"):
        yield from _field(width, "Runs", "in the background, until it is stopped")
    yield from _reasons(request, width, everything)


def _reasons(request: Request, width: int, everything: bool) -> Iterator[Row]:
    verdict = request.verdict
    reasons = dict.fromkeys([(verdict.reason, verdict.rule), *((p.reason, p.rule) for p in _deciding(request))])
    shown = list(reasons)[: None if everything else _REASONS]
    for index, (reason, rule) in enumerate(shown):
        yield from clipped(width, _field(width, "" if index else "Why", reason), None if everything else _REASON_ROWS)
        if rule:
            where = f"{_paths(request, (rule.file,)).removeprefix(_SHIPPED)}:{rule.line}"
            yield from _field(width, "", (f"rule {rule.text} ({where})", Style.DIM))
    if len(reasons) > len(shown):
        yield from omitted(width, plural(len(reasons) - len(shown), "more reason"))


def _output(request: Request, width: int, everything: bool) -> Iterator[Row]:
    """The end of what a preview printed, where it failed."""
    if not request.output.strip() or not (everything or request.exit_code or request.timed_out):
        return
    lines = [row for line in request.output.rstrip("\n").split("\n") for row in quoted(width, (line, Style.DIM))]
    yield from _field(width, "Output")
    if not everything and len(lines) > _OUTPUT_LINES:
        yield from omitted(width, plural(len(lines) - _OUTPUT_LINES, "earlier line"))
        lines = lines[-_OUTPUT_LINES:]
    yield from lines


def _field(width: int, name: str, *spans: str | Span) -> Iterator[Row]:
    return rows(width, f"  {name:<9}", *spans)


def _paths(request: Request, paths: tuple[str, ...]) -> str:
    return ", ".join(path.removeprefix(f"{request.workspace}/") for path in paths)
