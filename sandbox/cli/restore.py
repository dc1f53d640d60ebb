"""`sandbox restore`: list what the quarantine has moved away, or put a path back."""

import os
from argparse import ArgumentParser, Namespace

from sandbox.cli import options
from sandbox.text import visible
from sandbox.workspace.mounts.quarantine import quarantined, restore


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", help="where it was, from the top of the workspace (default: list them)")
    options.add(parser, "workspace")
    parser.epilog = "Restore only what you made yourself, or have read: your editor, your shell or git may run it."


def run(args: Namespace) -> int:
    workspace = options.workspace(args)
    if args.path is None:
        paths = dict.fromkeys(os.path.relpath(path, workspace) for _, path in quarantined(workspace))
        print("\n".join(visible(path, one_line=True) for path in paths) or "Nothing is in the quarantine.")
    else:
        restore(workspace, os.path.normpath(os.path.join(workspace, args.path)))
        print(f"Restored {visible(args.path, one_line=True)}.")
    return 0
