"""sandbox audit replay and suggest."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict, replace

from sandbox.approval.grants import as_rules
from sandbox.audit.query import replay as replaying
from sandbox.audit.query import replay as suggesting
from sandbox.audit.query.display import brief, json_line
from sandbox.audit.query.logs import Logs
from sandbox.cli import options
from sandbox.cli.audit_options import paths, remark, say, wanted
from sandbox.policy import PolicySource, dump_rules
from sandbox.text import plural


def replay(args: Namespace) -> int:
    policy, tally = PolicySource(options.workspace(args), args.policy).current(), replaying.Tally()
    with Logs(paths(args)) as logs:
        for difference, certain in replaying.replay(logs.entries(wanted(args)), policy, tally):
            entry, after = difference.entry, difference.after
            if args.json:
                call = {key: value for key, value in entry.json().items() if key in ("id", "time", "tool", "args")}
                shift = {"about": difference.about, "before": difference.before, "after": after.action}
                why = {"reason": after.reason, "rule": after.rule and after.rule.text, "certain": certain}
                print(json_line(call | shift | why))
                continue
            about = "" if difference.about == "call" else f" ({difference.about})"
            shift_text = f"{difference.before} -> {after.action}{about}{'' if certain else ' (uncertain)'}"
            say(
                f"{entry.id}  {shift_text:<18}  [{after.rule or 'defaults'}]  {entry.tool}: {brief(entry.subject, 120)}"
            )
    if args.json:
        print(json_line({"summary": asdict(tally)}))
        return 0
    shifts = ", ".join(f"{count:,} {shift}" for shift, count in tally.shifts.items())
    detail = f" ({shifts})" if shifts else ""
    say(f"{plural(tally.changed, 'verdict')} would change{detail}, and {tally.unchanged:,} would not.")
    if tally.uncertain:
        say(f"Uncertain, since text that the policy reads was redacted or cut: {plural(tally.uncertain, 'call')}.")
    if tally.skipped:
        say(f"Not judged by any policy, such as invalid calls and undos: {plural(tally.skipped, 'call')}.")
    return 0


def suggest(args: Namespace) -> int:
    """As text, the answer is a policy file."""
    policy = PolicySource(options.workspace(args), args.policy).current()
    with Logs(paths(args)) as logs:
        found = suggesting.suggest(logs.entries(replace(wanted(args), asked=True)), policy, max(args.min, 1))
    if args.json:
        for each in found:
            rules = [rule.data() for rule in as_rules(each.grants)]
            print(json_line({"rules": rules, "prompts_saved": each.saved, "example": each.example}))
    elif found:
        print("allow:")
        for each in found:
            say(f"  # would have saved {plural(each.saved, 'prompt')}, such as: {brief(each.example, 80)}")
            for line in dump_rules(as_rules(each.grants)).partition("allow:\n")[2].splitlines():
                print(f"  {line}")
    else:
        remark(f"No rule would have saved {args.min} prompts or more without allowing something that was declined.")
    return 0
