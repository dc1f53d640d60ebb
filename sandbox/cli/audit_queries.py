"""sandbox audit log, show and stats."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

from sandbox.audit.database import RUNNING
from sandbox.audit.query import display
from sandbox.audit.query.audited_call import AuditedCall
from sandbox.audit.query.filters import Filter
from sandbox.audit.query.logs import Follower, Logs
from sandbox.cli import options
from sandbox.cli.audit_options import paths, remark, say, wanted
from sandbox.errors import AuditError
from sandbox.text import plural, visible

_SCREENFUL = 50
_POLL = 0.15


def log(args: Namespace) -> int:
    if args.json and args.csv:
        raise AuditError("Choose one of --json and --csv.")
    chosen, as_text = wanted(args), not (args.json or args.csv)
    limit = _SCREENFUL if args.limit is None and as_text else args.limit
    with ExitStack() as stack:
        followers = {path: Follower(path, chosen) for path in paths(args)} if args.follow else {}
        logs = stack.enter_context(Logs(paths(args)))
        entries: Iterable[AuditedCall] = logs.entries(chosen)
        if limit:
            latest = logs.latest(chosen, limit + 1)
            entries = latest[-limit:]
            if len(latest) > limit and args.limit is None:
                remark(f"These are the last {limit} calls. --limit 0 shows all.")
            elif not latest and as_text and not args.follow:
                remark("No calls match." if logs.logs else "No calls are on record here. --all reads every workspace.")
        if args.follow:
            entries = _live(entries, followers, args, chosen)
            entries = entries if as_text else (entry for entry in entries if entry.status != RUNNING)
            stack.enter_context(suppress(KeyboardInterrupt))
        if args.csv:
            display.write_csv(entries, sys.stdout)
            return 0
        colour = options.colour()
        place = bool(args.all or args.sources)
        for entry in entries:
            print(display.json_line(entry.json()) if args.json else display.line(entry, colour, place))
    return 0


def _live(
    past: Iterable[AuditedCall], followers: dict[Path, Follower], args: Namespace, chosen: Filter
) -> Iterator[AuditedCall]:
    """The followers were started before `past` was read, so nothing falls between; what both saw is shown once."""
    shown = set()
    for entry in past:
        shown.add((entry.id, entry.status))
        yield entry
    while True:
        for path in paths(args):
            if path not in followers:
                followers[path] = Follower(path, chosen, from_start=True)
        for follower in followers.values():
            yield from (entry for entry in follower.poll() if (entry.id, entry.status) not in shown)
        shown.clear()
        sys.stdout.flush()
        time.sleep(_POLL)


def show(args: Namespace) -> int:
    with Logs(paths(args)) as logs:
        found = logs.latest(Filter(id=args.id.strip()), 6)
        found = [entry for entry in found if entry.id == args.id] or found
        if not found:
            raise AuditError(f"No call here has the id {args.id!r}. `sandbox audit log` lists them.")
        if len(found) > 1:
            raise AuditError(f"Several ids start with {args.id!r}, such as {', '.join(each.id for each in found)}.")
        if args.policy_text:
            print(visible(logs.policy(found[0].policy) or ""), end="")
        else:
            print(display.json_line(found[0].json()) if args.json else display.details(found[0]))
    return 0


def stats(args: Namespace) -> int:
    from sandbox.audit.query.summaries import call_stats

    with Logs(paths(args)) as logs:
        found = call_stats(logs, wanted(args), args.top)
    if args.json:
        print(display.json_line(asdict(found)))
        return 0
    say(plural(found.calls, "call"))
    for label, counts in (("status", found.by_status), ("action", found.by_action), ("tool", found.by_tool)):
        if counts:
            say(f"  by {label:<7} " + ", ".join(f"{name} {count:,}" for name, count in counts.items()))
    if found.median_wait is not None:
        wait = display.seconds(found.median_wait)
        print(f"\n{plural(found.prompts, 'prompt')}, {found.approved:,} approved, median wait {wait}\n\nAsked most")
    for each in found.most_asked:
        say(f"  {each['count']:>6,}  {display.brief(each['what'], 60):<40}  {each['approved']:,} approved")
    if found.most_denied:
        print("\nDenied most")
    for each in found.most_denied:
        say(f"  {each['count']:>6,}  {display.brief(each['what'], 60):<40}  {each['by']}")
    return 0
