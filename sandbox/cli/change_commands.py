"""`history`, `diff`, `checkpoint`, `undo`, `rewind` and `restore`: seeing what calls changed, and taking it back."""

from __future__ import annotations

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from sandbox.approval.rendering import Row, Style, diff_lines, paint
from sandbox.cli import options, served
from sandbox.errors import ChangeError
from sandbox.model import Change, ChangeKind, Result, Status
from sandbox.service.exits import exit_code
from sandbox.summary import git_text, summarise
from sandbox.text import visible
from sandbox.workspace.changes.history import ChangeHistory
from sandbox.workspace.mounts.quarantine import quarantined, restore

if TYPE_CHECKING:
    from sandbox.api import Options, Sandbox
    from sandbox.service.daemon import Client
    from sandbox.service.sandbox_pool import SandboxPool

_POINT = "a checkpoint, by its name or id, or the moment before a call, by its id"

Write = Callable[[str, str], None]
Work = Callable[["Sandbox", Namespace, "Options", Write], int]
"""A subcommand that needs a sandbox, but no lane. It writes to `stdout` or `stderr`, and returns the exit code."""


def _in_this_process(work: Work, args: Namespace) -> int:
    from sandbox.api import Sandbox  # It takes a tenth of a second to load, and `diff ID` and `restore` do without.

    with Sandbox(options.workspace(args), policy=args.policy, backend=args.backend) as box:
        return work(box, args, _options(os.environ), options.write_to_stream)


def _in_the_service(work: Work, args: Namespace, client: Client, pool: SandboxPool) -> int:
    with served.new_sandbox(args, client) as box:
        return work(box, args, _options(client.environ), client.write)


def _options(environ: Mapping[str, str]) -> Options:
    return {"run": environ.get("SANDBOX_RUN", ""), "agent": environ.get("SANDBOX_AGENT", ""), "via": "cli"}


def _carried_out_by(work: Work, parser: ArgumentParser) -> None:
    options.add(parser, "workspace", "policy", "backend", "json")
    parser.set_defaults(run=partial(_in_this_process, work), serve=partial(_in_the_service, work))


def configure_history(parser: ArgumentParser) -> None:
    _carried_out_by(_history, parser)


def _history(box: Sandbox, args: Namespace, own: Options, write: Write) -> int:
    entries = box.history()
    if args.json:
        write("stdout", "".join(json.dumps(asdict(entry)) + "\n" for entry in entries))
    else:
        write("stdout", "".join(f"{entry.line()}\n" for entry in entries) or "Nothing is in the history yet.\n")
    return 0


def configure_checkpoint(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="a name, which `diff --since` and `rewind` take in place of the id")
    parser.epilog = "Prints the checkpoint's id."
    _carried_out_by(_checkpoint, parser)


def _checkpoint(box: Sandbox, args: Namespace, own: Options, write: Write) -> int:
    checkpoint = box.checkpoint(args.name, **own)
    write("stdout", f"{json.dumps(asdict(checkpoint)) if args.json else checkpoint.id}\n")
    return 0


def configure_diff(parser: ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument("id", nargs="?", help="the call's id, or its start (default: the call that undo would take back)")
    what.add_argument("--since", metavar="ID", help=f"show the net changes since {_POINT}")
    options.add(parser, "workspace", "policy", "backend", "json")
    parser.set_defaults(run=_diff)


def _diff(args: Namespace) -> int:
    try:
        if args.since is not None:
            return _in_this_process(lambda box, *_: _print_diff(args, args.since, box.diff(args.since)), args)
        return _print_diff(args, *ChangeHistory(options.workspace(args)).diff(args.id))
    except ChangeError as error:
        print(error, file=sys.stderr)
        return 1


def _print_diff(args: Namespace, point: str, changes: Sequence[Change]) -> int:
    if args.json:
        print(json.dumps({"id": point, "changes": [asdict(change) for change in changes]}))
        return 0
    summary = summarise(changes)
    rest = [f"{folder.name} ({folder.description})" for folder in summary.folders]
    rows = [row for change in summary.files for row in _diff_rows(change)]
    rows += (((visible(line, one_line=True), Style.BOLD),) for line in rest)
    for change in summary.git:
        rows.append(((f"git: {visible(git_text(change), one_line=True)}", Style.BOLD),))
        rows += ((line,) for line in diff_lines(visible(change.diff)))
    sys.stdout.write(paint(rows, options.colour()))
    return 0


def _diff_rows(change: Change) -> Iterator[Row]:
    path = visible(change.path, one_line=True)
    flags = (("protected", change.protected), ("points outside", change.points_outside), (change.detail, change.detail))
    remarks = visible("; ".join(text for text, applies in flags if applies), one_line=True)
    title = f"{change.kind} {path}{'/' if change.folder else ''}" + (f" ({remarks})" if remarks else "")
    yield ((title, Style.BOLD),)
    if change.diff:
        yield (("--- " + ("/dev/null" if change.kind is ChangeKind.CREATED else f"a/{path}"), Style.DIM),)
        yield (("+++ " + ("/dev/null" if change.kind is ChangeKind.DELETED else f"b/{path}"), Style.DIM),)
        yield from ((line,) for line in diff_lines(visible(change.diff)))


def configure_undo(parser: ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", help="the call's id, or its start (default: the last call that made changes)")
    parser.epilog = "Exits with 1, and changes nothing, if the call cannot be undone or later work would be lost."
    _carried_out_by(lambda box, args, own, write: _print_result(box.undo(args.id, **own), args, write), parser)


def configure_rewind(parser: ArgumentParser) -> None:
    parser.add_argument("id", help=_POINT)
    parser.epilog = "What you changed yourself stays. `sandbox undo` takes a rewind back."
    _carried_out_by(lambda box, args, own, write: _print_result(box.rewind(args.id, **own), args, write), parser)


def _print_result(result: Result, args: Namespace, write: Write) -> int:
    if args.json:
        write("stdout", served.as_json(result))
    else:
        write("stdout" if result.status is Status.OK else "stderr", f"{visible(result.output)}\n")
    return exit_code(result)


def configure_restore(parser: ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", help="where it was, from the top of the workspace (default: list them)")
    options.add(parser, "workspace")
    parser.epilog = "Restore only what you made yourself, or have read: your editor, your shell or git may run it."
    parser.set_defaults(run=_restore)


def _restore(args: Namespace) -> int:
    workspace = options.workspace(args)
    if args.path is None:
        paths = dict.fromkeys(os.path.relpath(path, workspace) for _, path in quarantined(workspace))
        print("\n".join(visible(path, one_line=True) for path in paths) or "Nothing is in the quarantine.")
    else:
        restore(workspace, os.path.normpath(os.path.join(workspace, args.path)))
        print(f"Restored {visible(args.path, one_line=True)}.")
    return 0
