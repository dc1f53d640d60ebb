"""List and revoke the rules that were saved by answering "always"."""

import json
import sys
from argparse import ArgumentParser, Namespace

from sandbox.approval.grants import Grants
from sandbox.cli import options
from sandbox.errors import SandboxError
from sandbox.policy import Rule
from sandbox.text import visible


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "action", nargs="?", choices=("list", "revoke"), default="list", help="what to do (default: list)"
    )
    parser.add_argument("rules", nargs="*", metavar="RULE", help="a number from the list, or a rule as it is listed")
    parser.add_argument("--all", action="store_true", help="revoke every saved rule")
    options.add(parser, "workspace", "json")


def run(args: Namespace) -> int:
    grants = Grants(options.workspace(args))
    saved = grants.all()
    if (args.action == "revoke") != bool(args.rules or args.all):
        raise SandboxError(
            "To revoke rules, name them: `sandbox grants revoke NUMBER`, or `sandbox grants revoke --all`."
        )
    chosen = [_find(typed, saved) for typed in args.rules] or saved
    if args.action == "revoke":
        grants.revoke(chosen)
    for number, rule in enumerate(chosen, 1):
        if args.json:
            print(json.dumps(rule.data()))
        else:
            print("Revoked" if args.action == "revoke" else f"{number:>3} ", visible(rule.text, one_line=True))
    if args.action == "list" and not args.json:
        where = f"Saved in {visible(str(grants.file))}. Take one back with `sandbox grants revoke NUMBER`."
        print(where if saved else "No rule is saved for this workspace.", file=sys.stderr)
    return 0


def _find(typed: str, saved: list[Rule]) -> Rule:
    for number, rule in enumerate(saved, 1):
        if typed.strip() in (str(number), rule.text):
            return rule
    for rule in saved:
        if typed.strip() == rule.pattern:
            return rule
    raise SandboxError(f"No saved rule is {typed!r}. `sandbox grants` lists them.")
