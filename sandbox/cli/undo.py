"""`sandbox undo`: take back an applied preview or a file tool's write."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from sandbox.api import Sandbox
from sandbox.cli import options, served
from sandbox.model import Status
from sandbox.text import visible

if TYPE_CHECKING:
    from sandbox.service.boxes import Boxes
    from sandbox.service.peer import Client


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", help="the call's id, or its start (default: the last call that made changes)")
    options.add(parser, "workspace", "policy", "backend", "json")
    parser.epilog = "Exits with 1, and changes nothing, if the call cannot be undone or later work would be lost."


def run(args: Namespace) -> int:
    with Sandbox(options.workspace(args), policy=args.policy, backend=args.backend) as box:
        return _undo(box, args, os.environ, options.write)


def serve(args: Namespace, client: Client, boxes: Boxes) -> int:
    with served.afresh(args, client) as box:
        return _undo(box, args, client.environ, client.write)


def _undo(box: Sandbox, args: Namespace, environ: Mapping[str, str], write: Callable[[str, str], None]) -> int:
    result = box.undo(args.id, run=environ.get("SANDBOX_RUN", ""), agent=environ.get("SANDBOX_AGENT", ""), via="cli")
    if args.json:
        write("stdout", served.as_json(result))
    else:
        write("stdout" if result.status is Status.OK else "stderr", f"{visible(result.output)}\n")
    return served.exit_code(result)
