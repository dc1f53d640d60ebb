"""Answer one event of an agent's hooks. The process that the agent starts is `sandbox.integrations.hooks.client`."""

from __future__ import annotations

import json
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from typing import TYPE_CHECKING

from sandbox.cli import options, served
from sandbox.integrations.hooks import client as thin
from sandbox.integrations.hooks.agents import AGENTS
from sandbox.integrations.hooks.desk import Desk, Hook
from sandbox.integrations.hooks.events import parse

if TYPE_CHECKING:
    from sandbox.service.boxes import Boxes
    from sandbox.service.peer import Client

_DESK = Desk()


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("agent", choices=AGENTS, help="which agent sent the event")
    options.add(parser, "workspace", "policy", "backend")
    parser.add_argument(
        "--deadline", type=float, metavar="SECONDS", help="refuse after this long; keep it under the agent's timeout"
    )
    parser.add_argument("--program", help=SUPPRESS)
    parser.allow_abbrev = False  # The thin client reads two of the options itself.
    parser.epilog = "`sandbox install` sets this up. Whatever fails comes out as the agent's own form of refusal."


def run(args: Namespace) -> int:
    return thin.main(sys.argv[2:])


def serve(args: Namespace, client: Client, boxes: Boxes) -> int:
    hook = Hook(AGENTS[args.agent], parse(client.stdin()), client.environ, client.cancel, args.program)
    policy, rules = served.policy_named(args, client.cwd), hook.agent.rules(boxes.workspace, client.environ)
    answer = _DESK.answer(hook, lambda: boxes.using(boxes.workspace, policy, args.backend, client.environ, rules))
    if answer is not None:
        client.write("stdout", json.dumps(_well_formed(answer)) + "\n")
    return 0


def _well_formed(answer: object) -> object:
    """Codex cannot parse half of a surrogate pair, and would take the answer for a failure."""
    return json.loads(json.dumps(answer, ensure_ascii=False).encode(errors="replace"))
