"""Read, check and share the record of calls."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from importlib import import_module

from sandbox.audit.query.audited_call import INVALID, STATUSES
from sandbox.cli import options
from sandbox.cli.audit_options import count
from sandbox.model import Action

_COMMANDS = {
    "log": ("audit_queries", "List calls."),
    "show": ("audit_queries", "Show one call whole."),
    "stats": ("audit_queries", "Count calls, and show what was asked most and denied most."),
    "report": ("audit_chain", "Write one self-contained HTML page."),
    "verify": ("audit_chain", "Check the hash chain. Exits with 1 if it is broken."),
    "head": ("audit_chain", "Print an anchor to keep elsewhere, for verify --head."),
    "export": ("audit_chain", "Write a bundle that can be read and verified elsewhere."),
    "prune": ("audit_chain", "Drop old records, and leave the rest verifiable."),
    "replay": ("audit_rules", "Show which past verdicts another policy would change."),
    "suggest": ("audit_rules", "Propose rules for what was approved again and again."),
}
"""Each is the function of that name in a sibling module."""
_TIME = "such as 2h, 3d, yesterday or 2026-12-24"


def configure(parser: ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", dest="audit_command", metavar="COMMAND", required=True)
    each = {name: commands.add_parser(name, help=text, description=text) for name, (_, text) in _COMMANDS.items()}
    for name, command in each.items():
        options.add(command, "workspace", "json")
        _add_sources(command, bundles=name not in ("export", "prune"))
        if name in ("log", "stats", "report", "replay", "suggest"):
            _add_filters(command)

    add = each["log"].add_argument
    add("-n", "--limit", type=count, metavar="N", help="only the last N calls, or 0 for all (default: 50 as text)")
    add("-f", "--follow", action="store_true", help="keep printing calls as they happen")
    add("--csv", action="store_true", help="print CSV for a spreadsheet")

    add = each["show"].add_argument
    add("id", help="a call's id, or the start of it")
    add("--policy-text", action="store_true", help="print the policy that was in force instead")

    each["stats"].add_argument("--top", type=count, default=10, metavar="N", help="length of the lists (default: 10)")

    _add_target(each["report"], "the page to write (default: audit-report.html)")
    each["report"].add_argument(
        "-n", "--limit", type=count, default=10_000, metavar="N", help="only the last N calls (default: 10000)"
    )

    add = each["verify"].add_argument
    add("files", nargs="*", metavar="BUNDLE", help="the same as --from")
    add("--head", action="append", default=[], metavar="ANCHOR", help="an anchor from `audit head`, or a file of them")

    _add_target(each["export"], "the bundle to write, or a folder for it (default: here)")

    add = each["prune"].add_argument
    add("--before", "--older-than", required=True, metavar="TIME", help=f"drop what is older than this, {_TIME}")
    add("--dry-run", action="store_true", help="only say what would be dropped")

    each["replay"].add_argument("--policy", required=True, metavar="NAME|FILE", help="the policy to try")

    options.add(each["suggest"], "policy")
    each["suggest"].add_argument("--min", type=count, default=2, metavar="N", help="fewest prompts saved (default: 2)")


def run(args: Namespace) -> int:
    module = import_module(f"sandbox.cli.{_COMMANDS[args.audit_command][0]}")
    return int(getattr(module, args.audit_command)(args))


def _add_sources(parser: ArgumentParser, bundles: bool) -> None:
    parser.set_defaults(sources=[])
    parser.add_argument("--all", action="store_true", help="every workspace on this machine, not only this one")
    if bundles:
        text = "read these bundles, or folders of them, instead"
        parser.add_argument("--from", dest="sources", action="extend", nargs="+", metavar="BUNDLE", help=text)


def _add_filters(parser: ArgumentParser) -> None:
    add = parser.add_argument_group(
        "filters", "Repeat one of the last five, or use commas, for any of several."
    ).add_argument
    add("--since", metavar="TIME", help=f"calls from this time on, {_TIME}")
    add("--until", metavar="TIME", help="calls up to this time; a whole day counts to its end")
    add("--path", default="", help="calls that changed or named this file, folder or glob")
    add("--text", "--grep", default="", help="calls with this text in their arguments or rule")
    add("--asked", action="store_true", help="calls that needed an approval")
    add("--tool", action="append", default=[], help="such as bash or edit_file")
    add("--action", action="append", default=[], help=", ".join([*Action, INVALID]))
    add("--status", action="append", default=[], help=", ".join(STATUSES))
    add("--run", dest="runs", action="append", default=[], metavar="ID", help="as given by --run-id or $SANDBOX_RUN")
    add("--agent", dest="agents", action="append", default=[], metavar="NAME", help="as given by --agent or a hook")


def _add_target(parser: ArgumentParser, text: str) -> None:
    parser.add_argument("target", nargs="?", metavar="FILE", help=text)
    parser.add_argument("-o", "--output", metavar="FILE", help="the same, as an option")
