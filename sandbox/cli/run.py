"""Run one bash command in the sandbox."""

from __future__ import annotations

import shlex
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from sandbox.cli import options, served
from sandbox.cli.served import run as run
from sandbox.errors import SetupError

if TYPE_CHECKING:
    from sandbox.service.boxes import Boxes
    from sandbox.service.peer import Client

_FLAGS = {
    "direct": "run on the real workspace, and not on a preview",
    "network": "run directly, and with the network",
    "background": "start it as a job, and return at once",
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("command", nargs="+", help="bash text in quotes; or, after --, a program and its arguments")
    options.add(parser, "timeout")
    for flag, text in _FLAGS.items():
        parser.add_argument(f"--{flag}", action="store_true", help=text)
    served.add_options(parser)
    parser.epilog = (
        "The command's stdin is empty. "
        "Exits with the command's own code; 124 at a timeout, 125 if the sandbox failed, 126 if not allowed."
    )


def serve(args: Namespace, client: Client, boxes: Boxes) -> int:
    if len(args.command) > 1 and client.argv[-len(args.command) :] != args.command:
        # In `sandbox run npm init --yes`, the option is meant for npm, and must not answer our prompt.
        raise SetupError("It is unclear whose options those are. Put the whole command in quotes, or after --.")
    call: dict[str, object] = {"command": args.command[0] if len(args.command) == 1 else shlex.join(args.command)}
    call |= {flag: True for flag in _FLAGS if getattr(args, flag)}
    if args.timeout is not None:
        call["timeout"] = args.timeout
    with served.opened(args, client, boxes) as (box, own):
        own["on_output"] = None if args.json else client
        return served.report(box.call("bash", call, **own), args, client, streamed=True)
