"""Show, test or import a policy."""

from __future__ import annotations

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace

from sandbox.cli import options
from sandbox.errors import SetupError
from sandbox.text import plural, visible

_SETTINGS_FILES = (".claude/settings.json", ".claude/settings.local.json")


def configure(parser: ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, function, text, common in (
        ("show", _show, "Print all layers merged, with where each rule came from.", ("workspace", "policy", "json")),
        ("test", _test, "Run the rules' examples, and find rules that never match.", ("workspace", "policy", "json")),
        ("import", _import, "Print the permissions of Claude Code's settings as a policy.", ("workspace",)),
        ("schema", _schema, "Print the JSON Schema, for editors.", ()),
    ):
        command = commands.add_parser(name, help=text, description=text)
        options.add(command, *common)
        command.set_defaults(policy_command=function)
    usual = f"Claude Code's settings (default: {' and '.join(_SETTINGS_FILES)})"
    commands.choices["import"].add_argument("files", nargs="*", metavar="FILE", help=usual)


def run(args: Namespace) -> int:
    return int(args.policy_command(args))


def _show(args: Namespace) -> int:
    import yaml

    from sandbox.policy import PolicySource

    text = PolicySource(options.workspace(args), args.policy).current().text()
    print(json.dumps(yaml.safe_load(text)) if args.json else text.rstrip("\n"))
    return 0


def _test(args: Namespace) -> int:
    from sandbox.policy import Policy
    from sandbox.policy.authoring.dead_rules import dead_rules
    from sandbox.policy.examples import run_examples
    from sandbox.policy.layers import Loader, locate
    from sandbox.tools.registry import BUILT_IN

    workspace = options.workspace(args)
    # A file is tested as it will be once it is trusted, which is when its author wants to know.
    loaded = Loader(workspace).layers(locate(args.policy, ""), enclosing=False)
    layers = list({layer.file.path: replace(layer, trusted=True) for layer in loaded}.values())
    results = list(run_examples(layers, workspace))
    failed = [finding for finding in results if finding]
    dead = sorted(dead_rules(Policy(layers, workspace).book, BUILT_IN))
    if args.json:
        lists = {"failed": [f._asdict() for f in failed], "never_match": [f._asdict() for f in dead]}
        print(json.dumps({"examples": len(results), **lists}))
    else:
        for finding in failed + dead:
            print(finding)
        passed = len(results) - len(failed)
        print(f"{passed:,} of {plural(len(results), 'example')} passed; {plural(len(dead), 'rule')} can never match.")
    return 1 if failed or dead else 0


def _import(args: Namespace) -> int:
    from sandbox.policy.claude_code import Conversion

    workspace = options.workspace(args)
    usual = [path for name in _SETTINGS_FILES if os.path.exists(path := os.path.join(workspace, name))]
    if not (args.files or usual):
        raise SetupError(f"The workspace has no {_SETTINGS_FILES[0]}. Name the settings file to import.")
    conversion = Conversion()
    found = [conversion.add_file(path) for path in args.files or usual]
    if not any(found):
        raise SetupError(f"There is no `permissions` block in {visible(' or '.join(args.files or usual))}.")
    print(conversion.text(), end="")
    carried = sum(map(len, conversion.rules.values()))
    print(f"Converted {plural(carried, 'rule')}.", file=sys.stderr)
    for item in conversion.left_out:
        print(f"Not carried over: {item}", file=sys.stderr)
    return 0


def _schema(args: Namespace) -> int:
    from sandbox.policy.authoring.show import json_schema

    print(json_schema(), end="")
    return 0
