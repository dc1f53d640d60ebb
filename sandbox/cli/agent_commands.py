"""`install`, `uninstall`, `hook` and `mcp`: the ways to put an agent behind the sandbox."""

from __future__ import annotations

import json
import os
import signal
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

from sandbox.api import AsyncSandbox
from sandbox.approval import yes
from sandbox.cli import options, served
from sandbox.errors import SetupError
from sandbox.integrations.hooks import client as thin
from sandbox.integrations.hooks import installing
from sandbox.integrations.hooks.agent import parse_event
from sandbox.integrations.hooks.claude_code import LOCAL_FILE, ClaudeCode
from sandbox.integrations.hooks.handler import AGENTS, Hook, HookHandler
from sandbox.integrations.hooks.installing import Settings
from sandbox.policy import PolicySource
from sandbox.text import visible
from sandbox.workspace.mounts.quarantine import permit

if TYPE_CHECKING:
    from sandbox.service.daemon import Client
    from sandbox.service.sandbox_pool import SandboxPool


_HANDLER = HookHandler()


def configure_install(parser: ArgumentParser) -> None:
    _add_settings_options(parser)
    options.add(parser, "policy", "backend")
    parser.set_defaults(run=_install)


def _add_settings_options(parser: ArgumentParser) -> None:
    parser.add_argument("agent", choices=AGENTS, help="whose settings to change")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--user", action="store_true", help="in your own settings, for every project")
    where.add_argument("--local", action="store_true", help=f"in Claude Code's {LOCAL_FILE}, which is not shared")
    options.add(parser, "workspace")


def _settings_of(args: Namespace) -> Settings:
    agent = AGENTS[args.agent]
    if args.local and not isinstance(agent, ClaudeCode):
        raise SetupError(f"{agent.title} has no local settings. Leave out --local, or use --user.")
    folder = agent.user_folder(os.environ) if args.user else os.path.join(options.workspace(args), agent.folder)
    return Settings(os.path.join(folder, LOCAL_FILE if args.local else agent.file))


def _install(args: Namespace) -> int:
    agent, settings = AGENTS[args.agent], _settings_of(args)
    policy = served.policy_named(args, os.getcwd())
    PolicySource(options.workspace(args), policy).current()
    chosen = []
    if policy != "default":
        chosen += ["--policy", policy]
    if args.backend != "auto":
        chosen += ["--backend", args.backend]
    installing.install(settings, agent, installing.hook_entries(agent, os.path.abspath(sys.argv[0]), chosen))
    with permit(options.workspace(args), [os.path.realpath(settings.path)]):
        changed = settings.save()
    print(f"{'Added the hooks to' if changed else 'The hooks are already in'} {visible(settings.path)}.")
    print(agent.advice)
    return 0


def configure_uninstall(parser: ArgumentParser) -> None:
    _add_settings_options(parser)
    parser.set_defaults(run=_uninstall)


def _uninstall(args: Namespace) -> int:
    settings = _settings_of(args)
    installing.uninstall(settings, AGENTS[args.agent])
    if settings.save():
        if not args.user:
            with suppress(OSError):  # It holds other files.
                os.rmdir(os.path.dirname(settings.path))
        print(f"Removed the hooks from {visible(settings.path)}.")
    else:
        print(f"{visible(settings.path)} has none of our hooks. Give the --user or --local that you installed with.")
    return 0


def configure_mcp(parser: ArgumentParser) -> None:
    options.add(parser, "workspace", "policy", "backend", "yes")
    parser.add_argument(
        "--defer", action="store_true", help="send no forms: leave calls pending, for `sandbox approve`"
    )
    parser.add_argument("--run-id", metavar="ID", help="for the audit log (default: $SANDBOX_RUN, or a new one)")
    parser.set_defaults(run=_mcp)


def _mcp(args: Namespace) -> int:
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


def configure_hook(parser: ArgumentParser) -> None:
    parser.add_argument("agent", choices=AGENTS, help="which agent sent the event")
    options.add(parser, "workspace", "policy", "backend")
    parser.add_argument(
        "--deadline", type=float, metavar="SECONDS", help="refuse after this long; keep it under the agent's timeout"
    )
    parser.add_argument("--program", help=SUPPRESS)
    parser.allow_abbrev = False  # The thin client reads two of the options itself.
    parser.epilog = "`sandbox install` sets this up. Whatever fails comes out as the agent's own form of refusal."
    parser.set_defaults(run=_hook, serve=_serve_hook)


def _hook(args: Namespace) -> int:
    return thin.main(sys.argv[2:])


def _serve_hook(args: Namespace, client: Client, pool: SandboxPool) -> int:
    hook = Hook(AGENTS[args.agent], parse_event(client.stdin()), client.environ, client.cancel, args.program)
    policy, rules = served.policy_named(args, client.cwd), hook.agent.rules(pool.workspace, client.environ)
    answer = _HANDLER.answer(hook, lambda: pool.using(pool.workspace, policy, args.backend, client.environ, rules))
    if answer is not None:
        client.write("stdout", json.dumps(_well_formed(answer)) + "\n")
    return 0


def _well_formed(answer: object) -> object:
    """Codex cannot parse half of a surrogate pair, and would take the answer for a failure."""
    return json.loads(json.dumps(answer, ensure_ascii=False).encode(errors="replace"))
