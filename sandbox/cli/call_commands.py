"""`run`, `call` and `resume`, which the resident service carries out, and `stop`, which ends that service."""

from __future__ import annotations

import os
import shlex
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import TYPE_CHECKING

from sandbox.approval import Pending
from sandbox.cli import options, served
from sandbox.errors import SetupError, ToolError
from sandbox.service.exits import exit_code
from sandbox.service.launch import stop
from sandbox.text import plural

if TYPE_CHECKING:
    from sandbox.api import Arguments
    from sandbox.service.daemon import Client
    from sandbox.service.sandbox_pool import SandboxPool


_RUN_FLAGS = {
    "direct": "run on the real workspace, and not on a preview",
    "network": "run directly, and with the network",
    "background": "start it as a job, and return at once",
    "tty": "with --background: give the job a terminal, for job_input",
}


def configure_run(parser: ArgumentParser) -> None:
    parser.add_argument("command", nargs="+", help="bash text in quotes; or, after --, a program and its arguments")
    options.add(parser, "timeout")
    for flag, text in _RUN_FLAGS.items():
        parser.add_argument(f"--{flag}", action="store_true", help=text)
    served.add_options(parser)
    parser.epilog = (
        "The command's stdin is empty. "
        "Exits with the command's own code; 124 at a timeout, 125 if the sandbox failed, 126 if not allowed."
    )
    parser.set_defaults(run=served.send_to_service, serve=_serve_run)


def _serve_run(args: Namespace, client: Client, pool: SandboxPool) -> int:
    if len(args.command) > 1 and client.argv[-len(args.command) :] != args.command:
        # In `sandbox run npm init --yes`, the option is meant for npm, and must not answer our prompt.
        raise SetupError("It is unclear whose options those are. Put the whole command in quotes, or after --.")
    call: dict[str, object] = {"command": args.command[0] if len(args.command) == 1 else shlex.join(args.command)}
    call |= {flag: True for flag in _RUN_FLAGS if getattr(args, flag)}
    if args.timeout is not None:
        call["timeout"] = args.timeout
    with served.pooled_sandbox(args, client, pool) as (box, own):
        own["on_output"] = None if args.json else client
        return served.print_result(box.call("bash", call, **own), args, client, streamed=True)


def configure_call(parser: ArgumentParser) -> None:
    parser.add_argument("tool", help="such as read_file, grep or bash")
    parser.add_argument("arguments", nargs="?", default="{}", metavar="JSON", help="an object; - reads it from stdin")
    options.add(parser, "timeout")
    served.add_options(parser)
    parser.epilog = (
        "Prints the text that a model would get. Exits as `sandbox run` does, and with 1 for a tool's error."
    )
    parser.set_defaults(run=served.send_to_service, serve=_serve_call)


def _serve_call(args: Namespace, client: Client, pool: SandboxPool) -> int:
    from sandbox.tools.registry import decode_arguments  # It loads pydantic, which only the service needs.

    with served.pooled_sandbox(args, client, pool) as (box, own):
        text = client.stdin().decode("utf-8-sig", "surrogateescape") if args.arguments == "-" else args.arguments
        arguments: Arguments = text
        if args.tool == "bash" and args.timeout is not None:
            with suppress(ToolError):  # The pipeline reports and records broken JSON.
                arguments = {**decode_arguments(text), "timeout": args.timeout}
        result = box.call(args.tool, arguments, **own)
    if args.json or result.fault:
        return served.print_result(result, args, client)
    client.write("stdout", result.output.removesuffix("\n") + "\n")
    return exit_code(result)


def configure_resume(parser: ArgumentParser) -> None:
    parser.add_argument("id", help="the pending call's id, or its start")
    parser.add_argument("--wait", type=float, default=0, metavar="SECONDS", help="wait this long for the answer")
    served.add_options(parser)
    parser.set_defaults(run=served.send_to_service, serve=_serve_resume)


def _serve_resume(args: Namespace, client: Client, pool: SandboxPool) -> int:
    with served.pooled_sandbox(args, client, pool) as (box, own):
        own["on_output"] = None if args.json else client
        request = Pending(box.workspace).find(args.id).request
        result = box.resume(request.id, args.wait, **own)
        # A preview's output is repeated, since whoever resumes it may not have seen it.
        return served.print_result(result, args, client, streamed=result.lane != "preview")


def configure_stop(parser: ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="end the services of every workspace")
    options.add(parser, "workspace")
    parser.set_defaults(run=_stop)


def _stop(args: Namespace) -> int:
    # The workspace is not checked: it may have been deleted since its service started.
    count = stop(None if args.all else os.path.realpath(os.path.expanduser(args.workspace or ".")))
    print(f"Stopped {plural(count, 'service')}." if count else "No service is running.")
    return 0
