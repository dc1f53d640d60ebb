"""The resident service's main program, and what the subcommands that run in it share.

Such a subcommand sets the default `serve` on its parser, a function of `(args, client, pool)` that runs in the service.
It must take the directory, the environment and the streams from `client`, never from its own process. It returns the
exit code, or None to leave the call to the client. Its `run` is `send_to_service`, unless it can do without a service.
"""

from __future__ import annotations

import gc
import json
import os
import sys
from argparse import ArgumentParser, Namespace
from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from typing import TYPE_CHECKING, NoReturn

from sandbox.approval import Answer, Approver, Pending, Request, Terminal, defer, yes
from sandbox.cancel import Cancel
from sandbox.cli import SERVED, options
from sandbox.cli.commands import Parser, configure, error_message
from sandbox.errors import FAILED, SandboxError
from sandbox.fs.paths import within
from sandbox.model import Result, Status
from sandbox.places import find_workspace
from sandbox.service.exits import exit_code
from sandbox.service.thin_client import forward
from sandbox.text import visible

if TYPE_CHECKING:
    from sandbox.api import Options, Sandbox
    from sandbox.service.daemon import Client
    from sandbox.service.sandbox_pool import SandboxPool


def send_to_service(args: Namespace) -> int:
    """For a command line that the thin client could not place: say what is wrong with it, or else send it on."""
    code = forward(sys.argv[1:], options.workspace(args))
    return FAILED if code is None else code


def service(workspace: str, path: str, listener: str) -> None:
    """The service's main program."""
    from sandbox.service.daemon import Daemon

    Daemon(workspace, path, int(listener), _carry_out).run()
    gc.freeze()  # `sandbox stop` waits for this process, whose last search for garbage would be wasted.


def add_options(parser: ArgumentParser) -> None:
    options.add(parser, "workspace", "policy", "backend", "json", "yes")
    parser.add_argument("--defer", action="store_true", help="do not prompt: leave the call pending, for `resume`")
    parser.add_argument("--run-id", metavar="ID", help="for the audit log (default: $SANDBOX_RUN)")
    parser.add_argument("--agent", metavar="NAME", help="for the audit log (default: $SANDBOX_AGENT)")


@contextmanager
def pooled_sandbox(args: Namespace, client: Client, pool: SandboxPool) -> Iterator[tuple[Sandbox, Options]]:
    """The sandbox that the options name, and the client's own options for a call."""
    workspace = _workspace(args, client)
    with pool.using(workspace, policy_named(args, client.cwd), args.backend, client.environ) as box:
        own: Options = {
            "approver": yes if args.yes else defer if args.defer else _TerminalOrWatch(client),
            "cwd": client.cwd if within(client.cwd, workspace) else workspace,
            "shell": args.run_id or client.environ.get("SANDBOX_RUN", ""),
            "exact_output": True,
            "cancel": client.cancel,
            "environ": client.environ,
            "run": args.run_id or client.environ.get("SANDBOX_RUN", ""),
            "agent": args.agent or client.environ.get("SANDBOX_AGENT", ""),
            "via": "cli",
        }
        yield box, own


def new_sandbox(args: Namespace, client: Client) -> Sandbox:
    """The sandbox that the client would open by itself, without the answers given for the service's session."""
    from sandbox.api import Sandbox

    policy = policy_named(args, client.cwd)
    return Sandbox(_workspace(args, client), policy, backend=args.backend, environ=client.environ)


def _workspace(args: Namespace, client: Client) -> str:
    return find_workspace(os.path.join(client.cwd, os.path.expanduser(args.workspace)))


def policy_named(args: Namespace, cwd: str) -> str:
    """A shipped name, or an absolute path."""
    from sandbox.policy.layers import SHIPPED, find_policy_file

    return args.policy if args.policy in SHIPPED else find_policy_file(args.policy, cwd)


def print_result(result: Result, args: Namespace, client: Client, *, streamed: bool = False) -> int:
    """Print a result as a shell user expects it, and return the exit code."""
    if args.json:
        client.write("stdout", as_json(result))
    elif result.ending is not None and not result.fault:  # A command ran.
        if not streamed:
            client.write("stdout", result.stdout)
            client.write("stderr", result.stderr)
        client.write("stderr", "".join(f"sandbox: {visible(note)}\n" for note in result.notes))
    elif result.status == Status.OK:
        client.write("stdout", result.output.removesuffix("\n") + "\n")
    else:
        client.write("stderr", f"sandbox: {visible(result.output.rstrip())}\n")
    return exit_code(result)


def as_json(result: Result) -> str:
    return json.dumps(asdict(result), default=lambda image: b64encode(image).decode()) + "\n"


class _TerminalOrWatch(Approver):
    """The client's terminal, or failing that, `sandbox watch` for as long as it runs."""

    channel = Terminal.channel

    def __init__(self, client: Client) -> None:
        self._client = client

    def ask(self, requests: Sequence[Request], cancel: Cancel) -> list[Answer]:
        answers = Terminal(self._client.console).ask(requests, cancel)
        pending = Pending(requests[0].workspace)
        if answers[0].channel == Terminal.channel or not pending.watched():
            return answers
        self._client.write("stderr", "sandbox: waiting for an answer in `sandbox watch`.\n")
        return pending.ask(requests, cancel, while_watched=True)


class _UsageError(Exception):
    pass


class _RaisingParser(Parser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError


@cache
def _parser(name: str) -> ArgumentParser:
    parser = _RaisingParser(add_help=False)
    configure(name, parser)
    return parser


def _carry_out(client: Client, pool: SandboxPool) -> int | None:
    name, *words = client.argv
    assert name in SERVED
    try:
        args = _parser(name).parse_args(words)
        code: int | None = args.serve(args, client, pool)
    except _UsageError:
        return None  # The client parses it again itself, and explains.
    except SandboxError as error:
        client.write("stderr", error_message(error))
        return FAILED
    return code
