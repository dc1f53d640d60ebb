"""Take the sandbox's hooks out of an agent's settings."""

import os
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from sandbox.cli.install import add_place, settings_of
from sandbox.integrations.hooks import installing
from sandbox.integrations.hooks.agents import AGENTS
from sandbox.text import visible


def configure(parser: ArgumentParser) -> None:
    add_place(parser)


def run(args: Namespace) -> int:
    settings = settings_of(args)
    installing.uninstall(settings, AGENTS[args.agent])
    if settings.save():
        if not args.user:
            with suppress(OSError):  # It holds other files.
                os.rmdir(os.path.dirname(settings.path))
        print(f"Removed the hooks from {visible(settings.path)}.")
    else:
        print(f"{visible(settings.path)} has none of our hooks. Give the --user or --local that you installed with.")
    return 0
