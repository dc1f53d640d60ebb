"""`publish`, which opens a job's server in the person's browser."""

from __future__ import annotations

import sys
import webbrowser
from argparse import ArgumentParser, Namespace

from sandbox.cli import options
from sandbox.errors import SandboxError
from sandbox.lanes.network.port_offers import offered, publish


def configure_publish(parser: ArgumentParser) -> None:
    parser.add_argument("port", nargs="?", type=int, help="the job's port (default: the only one)")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    options.add(parser, "workspace")
    parser.epilog = "The port stays on this machine's loopback for as long as the sandbox has a job."
    parser.set_defaults(run=_publish)


def _publish(args: Namespace) -> int:
    offers = offered(options.workspace(args))
    if not offers:
        raise SandboxError("No job in this workspace listens on a port.")
    port = next(iter(offers)) if args.port is None and len(offers) == 1 else args.port
    if port not in offers:
        raise SandboxError(f"Name a port on which a job listens: {', '.join(map(str, sorted(offers)))}.")
    address = f"http://127.0.0.1:{publish(offers[port])}/"
    print(address, flush=True)
    if sys.stdout.isatty() and not args.no_browser:
        webbrowser.open(address)
    return 0
