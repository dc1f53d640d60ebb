"""End this workspace's service, with its lanes and background jobs."""

import os
from argparse import ArgumentParser, Namespace

from sandbox.cli import options
from sandbox.service.launch import stop
from sandbox.text import plural


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="end the services of every workspace")
    options.add(parser, "workspace")


def run(args: Namespace) -> int:
    # The workspace is not checked: it may have been deleted since its service started.
    count = stop(None if args.all else os.path.realpath(os.path.expanduser(args.workspace or ".")))
    print(f"Stopped {plural(count, 'service')}." if count else "No service is running.")
    return 0
