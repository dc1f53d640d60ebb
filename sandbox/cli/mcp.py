"""Serve the tools to an MCP client, on stdin and stdout."""

import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec

from sandbox.cli import options
from sandbox.errors import SetupError


def configure(parser: ArgumentParser) -> None:
    options.add(parser, "workspace", "policy", "backend", "yes")
    parser.add_argument(
        "--defer", action="store_true", help="send no forms: leave calls pending, for `sandbox approve`"
    )
    parser.add_argument("--run-id", metavar="ID", help="for the audit log (default: $SANDBOX_RUN, or a new one)")


def run(args: Namespace) -> int:
    from sandbox.api import AsyncSandbox
    from sandbox.approval import yes

    if find_spec("mcp") is None or find_spec("mcp_types") is None:
        raise SetupError(
            "The MCP server needs this package's mcp extra. In a checkout, run `scripts/install mcp`, "
            f"or `pip install '.[mcp]'` with the environment at {sys.prefix} active."
        )
    run_id = args.run_id or os.environ.get("SANDBOX_RUN") or f"mcp-{os.urandom(4).hex()}"
    box = AsyncSandbox(args.workspace, args.policy, yes if args.yes else None, args.backend, run=run_id)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Until `serve` takes over. Exiting closes the sandbox.
    box.warm()  # The lane starts during the second that the SDK takes to load.

    from sandbox.integrations.mcp import serve

    if sys.stdin.isatty():
        print("sandbox: waiting for an MCP client on stdin. Ctrl-D ends it.", file=sys.stderr)
    serve(box, elicit=not args.defer)
    return 0
