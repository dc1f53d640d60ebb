"""`sandbox diff`: what a call changed, or would change if it is still waiting."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import asdict

from sandbox.approval.layout import Row, Style, diff_lines, paint
from sandbox.cli import options
from sandbox.errors import ChangeError
from sandbox.model import Change, ChangeKind
from sandbox.text import visible
from sandbox.workspace.changes.records import History


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "id", nargs="?", help="the call's id, or its start (default: the call that undo would take back)"
    )
    options.add(parser, "workspace", "json")


def run(args: Namespace) -> int:
    try:
        call_id, changes = History(options.workspace(args)).diff(args.id)
    except ChangeError as error:
        print(error, file=sys.stderr)
        return 1
    if args.json:
        print(json.dumps({"id": call_id, "changes": [asdict(change) for change in changes]}))
    else:
        colour = options.colour()
        sys.stdout.write(paint((row for change in changes for row in _rows(change)), colour))
    return 0


def _rows(change: Change) -> Iterator[Row]:
    path = visible(change.path, one_line=True)
    remarks = ["protected"] * change.protected + ["points outside"] * change.points_outside
    remarks += [visible(change.detail, one_line=True)] * bool(change.detail)
    title = f"{change.kind} {path}{'/' * change.folder}" + (f" ({'; '.join(remarks)})" if remarks else "")
    yield ((title, Style.BOLD),)
    if change.diff:
        yield (("--- " + ("/dev/null" if change.kind is ChangeKind.CREATED else f"a/{path}"), Style.DIM),)
        yield (("+++ " + ("/dev/null" if change.kind is ChangeKind.DELETED else f"b/{path}"), Style.DIM),)
        yield from ((line,) for line in diff_lines(visible(change.diff)))
