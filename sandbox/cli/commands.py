"""The table of subcommands, and parsing and running a command line in this process.

To add a subcommand NAME, add a row to `COMMANDS`, and a function `configure_NAME(parser)` to the module that the row
names. That function declares the arguments, and with `parser.set_defaults(run=...)` the function that takes them and
returns the exit code. A module is loaded only when one of its subcommands is named.
"""

import os
import sys
from argparse import Action, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from difflib import get_close_matches
from importlib import import_module
from io import TextIOWrapper
from typing import NoReturn

from sandbox import __version__
from sandbox.errors import FAILED, SandboxError
from sandbox.text import visible

COMMANDS = {
    "run": ("call_commands", "Run one bash command in the sandbox."),
    "call": ("call_commands", "Call any tool, with its arguments as JSON."),
    "check": ("check", "Explain the verdict on a command, part by part, and run nothing."),
    "undo": ("change_commands", "Take back the last change, or that of one call."),
    "history": ("change_commands", "List the checkpoints, and what each call changed."),
    "checkpoint": ("change_commands", "Mark this moment, to compare with or to go back to."),
    "rewind": ("change_commands", "Take back all that calls changed since a checkpoint."),
    "restore": ("change_commands", "Put back a protected path that the quarantine moved away."),
    "diff": ("change_commands", "Show what a call changed, or all calls since a checkpoint."),
    "pending": ("approval_commands", "List the requests that wait for an answer."),
    "approve": ("approval_commands", "Say yes to a pending request."),
    "reject": ("approval_commands", "Say no to a pending request."),
    "resume": ("call_commands", "Finish a pending call that has been answered."),
    "watch": ("watch", "Show calls as they happen, and answer requests."),
    "ui": ("ui", "Open a web page to answer requests, and to review and rewind, for all your workspaces."),
    "grants": ("policy_commands", "List or revoke saved approvals."),
    "audit": ("audit_commands", "Query, verify and export the audit log."),
    "init": ("policy_commands", "Write a starter policy for this workspace."),
    "policy": ("policy_commands", "Show, test or import a policy."),
    "trust": ("policy_commands", "Let the workspace's policy file loosen the policy."),
    "mcp": ("agent_commands", "Serve the tools to an MCP client, on stdin and stdout."),
    "serve": ("server_commands", "Serve many sandboxes over HTTP, with a web page for approvals."),
    "gateway": ("server_commands", "Serve the same on Kubernetes, with each sandbox in a pod."),
    "worker": ("worker_command", "Serve one sandbox in a pod. The Helm chart runs it."),
    "token": ("server_commands", "Create, list or revoke the tokens of `sandbox serve`."),
    "image": ("machine_commands", "Build a Docker image to use in place of the host's toolchain."),
    "install": ("agent_commands", "Put Claude Code, Codex or Gemini CLI behind the sandbox."),
    "uninstall": ("agent_commands", "Take the sandbox's hooks out of an agent's settings."),
    "hook": ("agent_commands", "Answer one event of an agent's hooks, given as JSON on stdin."),
    "doctor": ("machine_commands", "Check this machine, and say how to mend what is missing."),
    "cache": ("cache_commands", "Show or clear the downloads and build caches that this workspace keeps."),
    "publish": ("job_commands", "Open a background job's server in your browser."),
    "stop": ("call_commands", "End this workspace's resident service, with its background jobs."),
    "completion": ("completion", "Print a completion script for bash, zsh or fish."),
}
"""The module of each subcommand, and its summary, in the order of `sandbox --help`."""

_FIRST_STEPS = """\
The workspace is the current directory. Options follow the subcommand. Try:
  sandbox doctor
  sandbox run 'git status'
  sandbox run 'echo hello > notes.txt'
  sandbox undo"""


class Parser(ArgumentParser):
    """Exits with 125 on a usage error, which a script can tell from a command's own 2."""

    def error(self, message: str) -> NoReturn:
        self.exit(FAILED, f"{self.prog}: {visible(message)}\nTry `{self.prog} --help`.\n")

    def _match_arguments_partial(self, actions: Sequence[Action], arg_strings_pattern: str) -> list[int]:
        """Lets an optional word follow an option, as in `call grep --json '{...}'`. Python does so from 3.12.7."""
        counts = super()._match_arguments_partial(actions, arg_strings_pattern)
        while counts and not counts[-1] and arg_strings_pattern.startswith("O", sum(counts)):
            counts.pop()
        return counts


def configure(name: str, parser: ArgumentParser) -> None:
    """Load a subcommand's module, and have it declare the subcommand on its parser."""
    getattr(import_module(f"sandbox.cli.{COMMANDS[name][0]}"), f"configure_{name}")(parser)


def parser_for(names: Sequence[str]) -> Parser:
    """The parser, complete only for the subcommands named."""
    parser = Parser(
        prog="sandbox",
        description="Checks, gates, runs and records an AI agent's tool calls.",
        epilog=_FIRST_STEPS,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"sandbox {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (_, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in names:
            configure(name, command)
    return parser


def run(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # It was closed, so the next file to be opened would take its place.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        args = _parse(argv)
        code: int = args.run(args)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (SandboxError, OSError) as error:
        sys.stderr.write(error_message(error))
        return FAILED


def error_message(error: SandboxError | OSError) -> str:
    text = str(error)
    if isinstance(error, OSError) and error.filename:
        text = f"Cannot use {error.filename}: {error.strerror}."
    return f"sandbox: {visible(text)}\n"


def _parse(argv: Sequence[str]) -> Namespace:
    if not argv or argv[0] == "help":
        argv = [*argv[1:], "--help"]
    name = argv[0]
    parser = parser_for((name,))
    if name not in (*COMMANDS, "-h", "--help", "--version"):
        if name.startswith("-"):
            parser.error(f"Options follow the subcommand, as in `sandbox run {name} ...`.")
        guesses = get_close_matches(name, COMMANDS, 1)
        advice = f"Did you mean `{guesses[0]}`?" if guesses else "To run a program, use `sandbox run 'COMMAND'`."
        parser.error(f"There is no subcommand `{name}`. {advice}")
    args, rest = parser.parse_known_args(argv)
    if rest:
        parser.prog += f" {name}"
        advice = " Put the whole command in quotes." if name in ("run", "check") else ""
        parser.error(f"unrecognized arguments: {' '.join(rest)}.{advice}")
    return args
