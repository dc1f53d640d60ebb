"""Call any tool, with its arguments as JSON."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import TYPE_CHECKING

from sandbox.cli import options, served
from sandbox.cli.served import run as run
from sandbox.errors import ToolError

if TYPE_CHECKING:
    from sandbox.api import Arguments
    from sandbox.service.boxes import Boxes
    from sandbox.service.peer import Client


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("tool", help="such as read_file, grep or bash")
    parser.add_argument("arguments", nargs="?", default="{}", metavar="JSON", help="an object; - reads it from stdin")
    options.add(parser, "timeout")
    served.add_options(parser)
    parser.epilog = (
        "Prints the text that a model would get. Exits as `sandbox run` does, and with 1 for a tool's error."
    )


def serve(args: Namespace, client: Client, boxes: Boxes) -> int:
    from sandbox.tools.registry import decode

    with served.opened(args, client, boxes) as (box, own):
        text = client.stdin().decode("utf-8-sig", "surrogateescape") if args.arguments == "-" else args.arguments
        arguments: Arguments = text
        if args.tool == "bash" and args.timeout is not None:
            with suppress(ToolError):  # The pipeline reports and records broken JSON.
                arguments = {**decode(text), "timeout": args.timeout}
        result = box.call(args.tool, arguments, **own)
    if args.json or result.fault:
        return served.report(result, args, client)
    client.write("stdout", result.output.removesuffix("\n") + "\n")
    return served.exit_code(result)
