"""`diff`, `undo` and `restore`: seeing what calls changed in the workspace, and taking it back."""

from __future__ import annotations

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING

from sandbox.approval.rendering import Row, Style, diff_lines, paint
from sandbox.cli import options, served
from sandbox.errors import ChangeError
from sandbox.model import Change, ChangeKind, Status
from sandbox.service.exits import exit_code
from sandbox.text import visible
from sandbox.workspace.changes.history import ChangeHistory
from sandbox.workspace.mounts.quarantine import quarantined, restore

if TYPE_CHECKING:
    from sandbox.api import Sandbox
    from sandbox.service.daemon import Client
    from sandbox.service.sandbox_pool import SandboxPool


def configure_diff(parser: ArgumentParser) -> None:
    parser.add_argument(
        "id", nargs="?", help="the call's id, or its start (default: the call that undo would take back)"
    )
    options.add(parser, "workspace", "json")
    parser.set_defaults(run=_diff)


def _diff(args: Namespace) -> int:
    try:
        call_id, changes = ChangeHistory(options.workspace(args)).diff(args.id)
    except ChangeError as error:
        print(error, file=sys.stderr)
        return 1
    if args.json:
        print(json.dumps({"id": call_id, "changes": [asdict(change) for change in changes]}))
    else:
        colour = options.colour()
        sys.stdout.write(paint((row for change in changes for row in _diff_rows(change)), colour))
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
    options.add(parser, "workspace", "policy", "backend", "json")
    parser.epilog = "Exits with 1, and changes nothing, if the call cannot be undone or later work would be lost."
    parser.set_defaults(run=_undo, serve=_serve_undo)


def _undo(args: Namespace) -> int:
    from sandbox.api import Sandbox  # It takes a tenth of a second to load, and `diff` and `restore` do without.

    with Sandbox(options.workspace(args), policy=args.policy, backend=args.backend) as box:
        return _undo_in(box, args, os.environ, options.write_to_stream)


def _serve_undo(args: Namespace, client: Client, pool: SandboxPool) -> int:
    with served.new_sandbox(args, client) as box:
        return _undo_in(box, args, client.environ, client.write)


def _undo_in(box: Sandbox, args: Namespace, environ: Mapping[str, str], write: Callable[[str, str], None]) -> int:
    result = box.undo(args.id, run=environ.get("SANDBOX_RUN", ""), agent=environ.get("SANDBOX_AGENT", ""), via="cli")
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
