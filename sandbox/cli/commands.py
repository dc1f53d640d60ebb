"""The table of subcommands. Each is a module with `configure(parser)` and `run(args)`, loaded only when named."""

import os
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from importlib import import_module
from io import TextIOWrapper
from typing import NoReturn

from sandbox import __version__
from sandbox.errors import SandboxError
from sandbox.text import visible

FAILED = 125

COMMANDS = {
    "run": "Run one bash command in the sandbox.",
    "call": "Call any tool, with its arguments as JSON.",
    "check": "Explain the verdict on a command, part by part, and run nothing.",
    "undo": "Take back the last change, or that of one call.",
    "diff": "Show what a call changed.",
    "pending": "List the requests that wait for an answer.",
    "approve": "Say yes to a pending request.",
    "reject": "Say no to a pending request.",
    "resume": "Finish a pending call that has been answered.",
    "watch": "Show calls as they happen, and answer requests.",
    "grants": "List or revoke saved approvals.",
    "audit": "Query, verify and export the audit log.",
    "init": "Write a starter policy for this workspace.",
    "policy": "Show, test or import a policy.",
    "trust": "Let the workspace's policy file loosen the policy.",
    "mcp": "Serve the tools to an MCP client, on stdin and stdout.",
    "image": "Build a Docker image to use in place of the host's toolchain.",
    "install": "Put Claude Code, Codex or Gemini CLI behind the sandbox.",
    "uninstall": "Take the sandbox's hooks out of an agent's settings.",
    "hook": "Answer one event of an agent's hooks, given as JSON on stdin.",
    "doctor": "Check this machine, and say how to mend what is missing.",
    "stop": "End this workspace's resident service.",
}


class Parser(ArgumentParser):
    """Exits with 125 on a usage error, which a script can tell from a command's own 2."""

    def error(self, message: str) -> NoReturn:
        self.exit(FAILED, f"{self.prog}: {visible(message)}\nTry `{self.prog} --help`.\n")


def parser_for(names: Sequence[str]) -> Parser:
    """The parser, complete only for the subcommands named."""
    parser = Parser(
        prog="sandbox",
        description="Checks, gates, runs and records an AI agent's tool calls.",
        epilog="The workspace is the current directory. Options follow the subcommand.",
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"sandbox {__version__}")
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in names:
            import_module(f"sandbox.cli.{name}").configure(command)
    return parser


def run(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        args = parser_for(argv[:1]).parse_args(argv or ["--help"])
        code: int = import_module(f"sandbox.cli.{args.subcommand}").run(args)
        sys.stdout.flush()
        return code
    except SandboxError as error:
        print(f"sandbox: {visible(str(error))}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
