"""Build a Docker image for the lanes."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace

from sandbox.lanes.backends.images import build
from sandbox.text import visible


def configure(parser: ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    text = "Add what the lanes need to a Debian-like base."
    command = commands.add_parser("build", help=text, description=text)
    command.add_argument("--base", metavar="IMAGE", help="the image to start from (default: debian:stable-slim)")
    command.add_argument("-t", "--tag", default="sandbox-tools", help="the new image's name (default: %(default)s)")
    command.add_argument(
        "--package", action="extend", nargs="+", default=[], metavar="NAME", help="more Debian packages"
    )
    command.add_argument("--network", metavar="NAME", help="the Docker network to build in, such as host")
    command.add_argument("--no-cache", action="store_true", help="install afresh, even if nothing has changed")


def run(args: Namespace) -> int:
    packages = " ".join(args.package).replace(",", " ").split()
    for line in build(args.tag, args.base, packages, os.environ, args.network, args.no_cache):
        print(visible(line), file=sys.stderr, flush=True)
    print(f"Built {visible(args.tag)}. To use it, add this to your policy:\n\nimage: {json.dumps(args.tag)}\n")
    print("A service that already uses this name keeps the old image until `sandbox stop`.")
    return 0
