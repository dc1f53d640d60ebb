"""`sandbox undo`: take back an applied preview or a file tool's write."""

import os
import sys
from argparse import ArgumentParser, Namespace

from sandbox.api import Sandbox
from sandbox.cli import options, served
from sandbox.model import Status
from sandbox.text import visible


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", help="the call's id, or its start (default: the last call that made changes)")
    options.add(parser, "workspace", "policy", "backend", "json")
    parser.epilog = "Exits with 1, and changes nothing, if the call cannot be undone or later work would be lost."


def run(args: Namespace) -> int:
    names = os.environ.get("SANDBOX_RUN", ""), os.environ.get("SANDBOX_AGENT", "")
    with Sandbox(options.workspace(args), policy=args.policy, backend=args.backend) as box:
        result = box.undo(args.id, run=names[0], agent=names[1], via="cli")
    if args.json:
        sys.stdout.write(served.as_json(result))
    else:
        print(visible(result.output), file=sys.stdout if result.status is Status.OK else sys.stderr)
    return served.exit_code(result)
