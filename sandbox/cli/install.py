"""Put an agent behind the sandbox."""

import os
import sys
from argparse import ArgumentParser, Namespace

from sandbox.cli import options
from sandbox.cli.served import policy_named
from sandbox.errors import SetupError
from sandbox.integrations.hooks import installing
from sandbox.integrations.hooks.agents import AGENTS
from sandbox.integrations.hooks.claude_code import LOCAL_FILE, ClaudeCode
from sandbox.integrations.hooks.settings import Settings
from sandbox.policy import PolicySource
from sandbox.text import visible
from sandbox.workspace.mounts.quarantine import permit


def configure(parser: ArgumentParser) -> None:
    add_place(parser)
    options.add(parser, "policy", "backend")


def add_place(parser: ArgumentParser) -> None:
    parser.add_argument("agent", choices=AGENTS, help="whose settings to change")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--user", action="store_true", help="in your own settings, for every project")
    where.add_argument("--local", action="store_true", help=f"in Claude Code's {LOCAL_FILE}, which is not shared")
    options.add(parser, "workspace")


def settings_of(args: Namespace) -> Settings:
    agent = AGENTS[args.agent]
    if args.local and not isinstance(agent, ClaudeCode):
        raise SetupError(f"{agent.title} has no local settings. Leave out --local, or use --user.")
    folder = agent.user_folder(os.environ) if args.user else os.path.join(options.workspace(args), agent.folder)
    return Settings(os.path.join(folder, LOCAL_FILE if args.local else agent.file))


def run(args: Namespace) -> int:
    agent, settings = AGENTS[args.agent], settings_of(args)
    policy = policy_named(args, os.getcwd())
    PolicySource(options.workspace(args), policy).current()
    chosen = ["--policy", policy] * (policy != "default") + ["--backend", args.backend] * (args.backend != "auto")
    installing.install(settings, agent, installing.handlers(agent, os.path.abspath(sys.argv[0]), chosen))
    with permit(options.workspace(args), [os.path.realpath(settings.path)]):
        changed = settings.save()
    print(f"{'Added the hooks to' if changed else 'The hooks are already in'} {visible(settings.path)}.")
    print(agent.advice)
    return 0
