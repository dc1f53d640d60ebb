"""Finish a pending call that has been answered."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from sandbox.approval import Pending
from sandbox.cli import served
from sandbox.cli.served import run as run

if TYPE_CHECKING:
    from sandbox.service.boxes import Boxes
    from sandbox.service.peer import Client


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("id", help="the pending call's id, or its start")
    parser.add_argument("--wait", type=float, default=0, metavar="SECONDS", help="wait this long for the answer")
    served.add_options(parser)


def serve(args: Namespace, client: Client, boxes: Boxes) -> int:
    with served.opened(args, client, boxes) as (box, own):
        own["on_output"] = None if args.json else client
        request = Pending(box.workspace).find(args.id).request
        result = box.resume(request.id, args.wait, **own)
        # A preview's output is repeated, since whoever resumes it may not have seen it.
        return served.report(result, args, client, streamed=result.lane != "preview")
