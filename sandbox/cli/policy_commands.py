"""`init`, `policy`, `trust` and `grants`: writing, reading and trusting a policy, and the rules that answers saved."""

from __future__ import annotations

import json
import os
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from dataclasses import replace

import yaml

from sandbox.approval.grants import Grants
from sandbox.cli import options
from sandbox.errors import SandboxError, SetupError
from sandbox.policy import SHIPPED, Policy, PolicySource, Rule, workspace_file
from sandbox.policy.authoring.dead_rules import dead_rules
from sandbox.policy.authoring.starter import ProjectNeeds, starter_text
from sandbox.policy.claude_settings import Conversion
from sandbox.policy.examples import require_examples, run_examples
from sandbox.policy.layers import (
    Layer,
    Loader,
    enclosing_folders,
    find_policy_file,
    record_trust,
    trust_record,
    withdraw_trust,
)
from sandbox.policy.policy_file import inline
from sandbox.policy.show import json_schema
from sandbox.text import plural, visible
from sandbox.tools.registry import BUILT_IN_TOOLS
from sandbox.workspace.mounts.quarantine import permit
from sandbox.workspace.policy_context import policy_context
from sandbox.workspace.repository import Repository

_SETTINGS_FILES = (".claude/settings.json", ".claude/settings.local.json")


def configure_init(parser: ArgumentParser) -> None:
    options.add(parser, "workspace")
    parser.add_argument("--policy", default="default", choices=SHIPPED, help="the shipped policy to extend")
    parser.set_defaults(run=_init)


def _init(args: Namespace) -> int:
    workspace = options.workspace(args)
    target = workspace_file(workspace)
    if os.path.lexists(target):
        raise SetupError(f"{visible(str(target))} already exists. Edit it, or remove it to start again.")
    repository = Repository(workspace)
    context = policy_context(repository, can_preview=False)
    configs = (os.path.join(folder, "config") for folder in repository.git_dirs)
    needs = ProjectNeeds(
        PolicySource(workspace).current(), context, next(filter(os.path.isfile, configs), None), os.environ
    )
    text = starter_text(needs, args.policy)
    try:
        with permit(workspace, [str(target)]):
            target.parent.mkdir(exist_ok=True)
            with target.open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise SetupError(f"Cannot write {visible(str(target))}: {error.strerror}.") from None
    print(f"Wrote {visible(str(target))}.")
    proposals = needs.proposals()
    for proposal in proposals:
        commands = ", ".join(rule.pattern for rule in proposal.rules)
        print(f"  Proposed for {commands}: with {inline(proposal.rules[0].data()['with'])}")
    if proposals:
        print("Those commands now always ask. Remove the rules that you do not need, or move them under `allow`.")
    print("Read the file, then run `sandbox trust`. Until then it can only tighten.")
    return 0


def configure_policy(parser: ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, function, text, common in (
        (
            "show",
            _show_policy,
            "Print all layers merged, with where each rule came from.",
            ("workspace", "policy", "json"),
        ),
        (
            "test",
            _test_policy,
            "Run the rules' examples, and find rules that never match.",
            ("workspace", "policy", "json"),
        ),
        ("import", _import_policy, "Print the permissions of Claude Code's settings as a policy.", ("workspace",)),
        ("schema", _print_schema, "Print the JSON Schema, for editors.", ()),
    ):
        command = commands.add_parser(name, help=text, description=text)
        options.add(command, *common)
        command.set_defaults(run=function)
    usual = f"Claude Code's settings (default: {' and '.join(_SETTINGS_FILES)})"
    commands.choices["import"].add_argument("files", nargs="*", metavar="FILE", help=usual)


def _show_policy(args: Namespace) -> int:
    text = PolicySource(options.workspace(args), args.policy).current().text()
    print(json.dumps(yaml.safe_load(text)) if args.json else text.rstrip("\n"))
    return 0


def _test_policy(args: Namespace) -> int:
    workspace = options.workspace(args)
    # A file is tested as it will be once it is trusted, which is when its author wants to know.
    loaded = Loader(workspace).layers(find_policy_file(args.policy, ""), enclosing=False)
    layers = list({layer.file.path: replace(layer, trusted=True) for layer in loaded}.values())
    results = list(run_examples(layers, workspace))
    failed = [finding for finding in results if finding]
    dead = sorted(dead_rules(Policy(layers, workspace).book, BUILT_IN_TOOLS))
    if args.json:
        lists = {"failed": [f._asdict() for f in failed], "never_match": [f._asdict() for f in dead]}
        print(json.dumps({"examples": len(results), **lists}))
    else:
        for finding in failed + dead:
            print(finding)
        passed = len(results) - len(failed)
        print(f"{passed:,} of {plural(len(results), 'example')} passed; {plural(len(dead), 'rule')} can never match.")
    return 1 if failed or dead else 0


def _import_policy(args: Namespace) -> int:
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


def _print_schema(args: Namespace) -> int:
    print(json_schema(), end="")
    return 0


def configure_trust(parser: ArgumentParser) -> None:
    parser.add_argument("--revoke", action="store_true", help="withdraw the trust")
    options.add(parser, "workspace")
    parser.add_argument("--yes", action="store_true", help=SUPPRESS)  # Scripts pass it, but nothing is asked.
    parser.set_defaults(run=_trust)


def _trust(args: Namespace) -> int:
    start = options.workspace(args)
    workspace = next((f for f in (start, *enclosing_folders(start)) if os.path.lexists(workspace_file(f))), start)
    name = visible(str(workspace_file(workspace)))
    if args.revoke:
        withdraw_trust(workspace)
        print(f"{name} can now only tighten.")
        return 0
    layers = Loader(workspace).workspace_chain()
    if not layers:
        raise SetupError(f"There is no {name} to trust. `sandbox init` writes one.")
    require_examples(layers, workspace)
    record_trust(workspace, trust_record(layers))
    print(f"Trusted {name}. Any edit to it, or to a file that it extends, withdraws the trust.")
    for line in (line for layer in layers if not layer.shipped for line in _loosenings(layer)):
        print(f"  {visible(line, one_line=True)}")
    return 0


def _loosenings(layer: Layer) -> list[str]:
    """All that a file says, but for the rules that tighten, which apply without trust."""
    data = layer.file.document.data()
    lines = [f"allow {inline(rule)}" for rule in data.pop("allow", ())]
    lines += [f"ask {inline(rule)}" for rule in data.pop("ask", ()) if "with" in rule]
    return lines + [f"{key} {inline(value)}" for key, value in data.items() if key != "deny"]


def configure_grants(parser: ArgumentParser) -> None:
    parser.add_argument(
        "action", nargs="?", choices=("list", "revoke"), default="list", help="what to do (default: list)"
    )
    parser.add_argument("rules", nargs="*", metavar="RULE", help="a number from the list, or a rule as it is listed")
    parser.add_argument("--all", action="store_true", help="revoke every saved rule")
    options.add(parser, "workspace", "json")
    parser.set_defaults(run=_grants)


def _grants(args: Namespace) -> int:
    grants = Grants(options.workspace(args))
    saved = grants.all()
    if (args.action == "revoke") != bool(args.rules or args.all):
        raise SandboxError(
            "To revoke rules, name them: `sandbox grants revoke NUMBER`, or `sandbox grants revoke --all`."
        )
    chosen = [_find_rule(typed, saved) for typed in args.rules] or saved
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


def _find_rule(typed: str, saved: list[Rule]) -> Rule:
    for number, rule in enumerate(saved, 1):
        if typed.strip() in (str(number), rule.text):
            return rule
    for rule in saved:
        if typed.strip() in (rule.pattern, f"{rule.kind}: {rule.pattern}"):
            return rule
    raise SandboxError(f"No saved rule is {typed!r}. `sandbox grants` lists them.")
