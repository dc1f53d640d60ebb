"""The options that subcommands share."""

import sys
from argparse import ArgumentParser, Namespace
from typing import Any

from sandbox.lanes import backends
from sandbox.places import find_workspace, wants_colour

_OPTIONS: dict[str, dict[str, Any]] = {
    "workspace": {"default": ".", "metavar": "DIR", "help": "the folder to work in (default: the current one)"},
    "policy": {
        "default": "default",
        "metavar": "NAME|FILE",
        "help": "default, auto, read-only, accept-edits, ci, evaluation, task, or a YAML file",
    },
    "backend": {
        "default": "auto",
        "choices": backends.CHOICES,
        "help": "auto takes the one that can do most on this machine",
    },
    "timeout": {"type": float, "metavar": "SECONDS", "help": "stop a bash command after this long"},
    "json": {"action": "store_true", "help": "print JSON"},
    "yes": {"action": "store_true", "help": "answer each prompt with 'once'; never overrides a deny"},
}


def add(parser: ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(f"--{name}", **_OPTIONS[name])


def workspace(args: Namespace) -> str:
    return find_workspace(args.workspace)


def write_to_stream(stream: str, text: str) -> None:
    """To this process's own `stdout` or `stderr`."""
    getattr(sys, stream).write(text)


def colour() -> bool:
    return sys.stdout.isatty() and wants_colour()
