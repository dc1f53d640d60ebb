"""`sandbox audit`: querying the log, checking and sharing its chain, and trying policies on past calls."""

from __future__ import annotations

import os
import re
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from sandbox.audit import database, otlp, push, retention
from sandbox.audit.database import RUNNING
from sandbox.audit.log import workspace_relative
from sandbox.audit.query import display
from sandbox.audit.query.audited_call import INVALID, STATUSES, AuditedCall
from sandbox.audit.query.filters import Filter, parse_time
from sandbox.audit.query.logs import BUNDLE_SUFFIX, Follower, Log, Logs, bundles, every_log, log_of, workspace_of
from sandbox.audit.query.pushed_heads import PushedHeads
from sandbox.audit.query.summaries import call_stats, html_report
from sandbox.audit.verify import MAX_PROBLEMS, Anchor, ChainProblem, Verification, verify
from sandbox.cli import options
from sandbox.errors import AuditError, SandboxError, SetupError
from sandbox.model import Action
from sandbox.text import plural, visible

if TYPE_CHECKING:
    from sandbox.policy.merging import AuditTarget

_TIME = "such as 2h, 3d, yesterday or 2026-12-24"
_SCREENFUL = 50
_POLL = 0.15
_EMPTY = Anchor(0, database.GENESIS)


def configure_audit(parser: ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, run, text in (
        ("log", _log, "List calls."),
        ("show", _show, "Show one call whole."),
        ("stats", _stats, "Count calls, and show what was asked most and denied most."),
        ("report", _report, "Write one self-contained HTML page."),
        ("verify", _verify, "Check the hash chain. Exits with 1 if it is broken."),
        ("head", _head, "Print an anchor to keep elsewhere, for verify --head."),
        ("push", _push, "Send the policy's collectors what they lack. Exits with 1 if one is not up to date."),
        ("export", _export, "Write a bundle that can be read and verified elsewhere."),
        ("prune", _prune, "Drop old records, and leave the rest verifiable."),
        ("replay", _replay, "Show which past verdicts another policy would change."),
        ("suggest", _suggest, "Propose rules for what was approved again and again."),
    ):
        command = commands.add_parser(name, help=text, description=text)
        command.set_defaults(run=run)
        options.add(command, "workspace", "json")
        _add_sources(command, with_bundles=name not in ("push", "export", "prune"))
        if name in ("log", "stats", "report", "replay", "suggest"):
            _add_filters(command)
    each = commands.choices

    add = each["log"].add_argument
    add("-n", "--limit", type=_count, metavar="N", help="only the last N calls, or 0 for all (default: 50 as text)")
    add("-f", "--follow", action="store_true", help="keep printing calls as they happen")
    add("--csv", action="store_true", help="print CSV for a spreadsheet")

    add = each["show"].add_argument
    add("id", help="a call's id, or the start of it")
    add("--policy-text", action="store_true", help="print the policy that was in force instead")

    each["stats"].add_argument("--top", type=_count, default=10, metavar="N", help="length of the lists (default: 10)")

    _add_target(each["report"], "the page to write (default: audit-report.html)")
    each["report"].add_argument(
        "-n", "--limit", type=_count, default=10_000, metavar="N", help="only the last N calls (default: 10000)"
    )

    add = each["verify"].add_argument
    add("files", nargs="*", metavar="BUNDLE", help="the same as --from")
    add("--head", action="append", default=[], metavar="ANCHOR", help="an anchor from `audit head`, or a file of them")
    text = "what a collector's file exporter stored, or a folder of that: check against the heads that were pushed"
    add("--pushed", action="append", default=[], metavar="FILE", help=text)

    options.add(each["push"], "policy")

    _add_target(each["export"], "the bundle to write, or a folder for it (default: here)")

    add = each["prune"].add_argument
    add("--before", "--older-than", required=True, metavar="TIME", help=f"drop what is older than this, {_TIME}")
    add("--dry-run", action="store_true", help="only say what would be dropped")

    each["replay"].add_argument("--policy", required=True, metavar="NAME|FILE", help="the policy to try")

    options.add(each["suggest"], "policy")
    each["suggest"].add_argument("--min", type=_count, default=2, metavar="N", help="fewest prompts saved (default: 2)")


def _add_sources(parser: ArgumentParser, with_bundles: bool) -> None:
    parser.set_defaults(sources=[])
    parser.add_argument("--all", action="store_true", help="every workspace on this machine, not only this one")
    if with_bundles:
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


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a count")
    return min(int(text), sys.maxsize - 1)


def _workspace(args: Namespace) -> str:
    """A log outlasts its workspace, as that of a closed fork or of a removed sandbox does."""
    try:
        return options.workspace(args)
    except SetupError:
        if log_of(gone := os.path.realpath(os.path.expanduser(str(args.workspace)))):
            return gone
        raise


def _log_paths(args: Namespace) -> list[Path]:
    if args.sources or args.all:
        return (every_log() if args.all else []) + bundles(args.sources)
    return log_of(_workspace(args))


def _filter(args: Namespace) -> Filter:
    since, until = args.since and parse_time(args.since), args.until and parse_time(args.until, end=True)
    if since and until and since >= until:
        raise AuditError(f"--since ({since:%Y-%m-%d %H:%M}) is not before --until ({until:%Y-%m-%d %H:%M}).")
    return Filter(
        since=since or None,
        until=until or None,
        tools=_several(args.tool),
        actions=_among(_several(args.action), [*Action, INVALID], "--action"),
        statuses=_among(_several(args.status), STATUSES, "--status"),
        runs=_several(args.runs),
        agents=_several(args.agents),
        path=args.path and workspace_relative(os.path.expanduser(args.path), _workspace(args)),
        text=args.text,
        asked=args.asked,
    )


def _say(text: str) -> None:
    print(visible(text, one_line=True))


def _say_aside(text: str) -> None:
    print(visible(text, one_line=True), file=sys.stderr)


def _several(given: list[str]) -> tuple[str, ...]:
    return tuple(value.strip() for each in given for value in each.split(","))


def _among(values: tuple[str, ...], known: Sequence[str], option: str) -> tuple[str, ...]:
    for value in values:
        if value.lower() not in known:
            raise AuditError(f"{option} cannot be {value!r}. Choose from: {', '.join(known)}.")
    return tuple(map(str.lower, values))


# Queries


def _log(args: Namespace) -> int:
    if args.json and args.csv:
        raise AuditError("Choose one of --json and --csv.")
    chosen, as_text = _filter(args), not (args.json or args.csv)
    limit = _SCREENFUL if args.limit is None and as_text else args.limit
    with ExitStack() as stack:
        followers = {path: Follower(path, chosen) for path in _log_paths(args)} if args.follow else {}
        logs = stack.enter_context(Logs(_log_paths(args)))
        entries: Iterable[AuditedCall] = logs.entries(chosen)
        if limit:
            latest = logs.latest(chosen, limit + 1)
            entries = latest[-limit:]
            if len(latest) > limit and args.limit is None:
                _say_aside(f"These are the last {limit} calls. --limit 0 shows all.")
            elif not latest and as_text and not args.follow:
                _say_aside(
                    "No calls match." if logs.logs else "No calls are on record here. --all reads every workspace."
                )
        if args.follow:
            entries = _followed(entries, followers, args, chosen)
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


def _followed(
    past: Iterable[AuditedCall], followers: dict[Path, Follower], args: Namespace, chosen: Filter
) -> Iterator[AuditedCall]:
    """The followers were started before `past` was read, so nothing falls between; what both saw is shown once."""
    shown = set()
    for entry in past:
        shown.add((entry.id, entry.status))
        yield entry
    while True:
        for path in _log_paths(args):
            if path not in followers:
                followers[path] = Follower(path, chosen, from_start=True)
        for follower in followers.values():
            yield from (entry for entry in follower.poll() if (entry.id, entry.status) not in shown)
        shown.clear()
        sys.stdout.flush()
        time.sleep(_POLL)


def _show(args: Namespace) -> int:
    with Logs(_log_paths(args)) as logs:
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


def _stats(args: Namespace) -> int:
    with Logs(_log_paths(args)) as logs:
        found = call_stats(logs, _filter(args), args.top)
    if args.json:
        print(display.json_line(asdict(found)))
        return 0
    _say(plural(found.calls, "call"))
    for label, counts in (("status", found.by_status), ("action", found.by_action), ("tool", found.by_tool)):
        if counts:
            _say(f"  by {label:<7} " + ", ".join(f"{name} {count:,}" for name, count in counts.items()))
    if found.median_wait is not None:
        wait = display.elapsed_text(found.median_wait)
        print(f"\n{plural(found.prompts, 'prompt')}, {found.approved:,} approved, median wait {wait}\n\nAsked most")
    for each in found.most_asked:
        _say(f"  {each['count']:>6,}  {display.brief(each['what'], 60):<40}  {each['approved']:,} approved")
    if found.most_denied:
        print("\nDenied most")
    for each in found.most_denied:
        _say(f"  {each['count']:>6,}  {display.brief(each['what'], 60):<40}  {each['by']}")
    return 0


# The log as a chain


def _verify(args: Namespace) -> int:
    args.sources = [*args.sources, *args.files]
    anchors, found = _anchors(args.head), _log_paths(args)
    if anchors and len(found) > 1:
        raise AuditError("An anchor belongs to one log. Verify one workspace or bundle at a time with --head.")
    if args.pushed:
        results = _verified_against_pushed(args, found, anchors)
    else:
        results = [(str(path), _verified(path, anchors)) for path in found]
    if not results:
        lost = [
            ChainProblem(each.seq, f"the anchor names record {each.seq}, and the log is gone")
            for each in anchors
            if each.seq
        ]
        results = [("no log", Verification(0, 0, _EMPTY, tuple(lost)))]
    for name, result in results:
        if args.json:
            problems = [problem._asdict() for problem in result.problems]
            counts = {"records": result.records, "pruned": result.pruned, "head": str(result.head)}
            counts["anchored"] = result.anchored
            print(display.json_line({"log": name, "ok": not problems, **counts, "problems": problems}))
        elif result.problems:
            _say(f"BROKEN: {name}")
            for problem in result.problems:
                _say(f"  {problem.text}")
            if len(result.problems) == MAX_PROBLEMS:
                _say("  There may be more.")
        else:
            pruned = f", after {result.pruned:,} pruned" if result.pruned else ""
            held = ", anchor holds" if anchors else ""
            if args.pushed:
                held += f", pushed heads hold up to record {result.anchored:,}"
            _say(f"ok: {plural(result.records, 'record')}{pruned}{held} ({name})")
    return int(any(result.problems for _, result in results))


def _verified_against_pushed(
    args: Namespace, found: list[Path], anchors: list[Anchor]
) -> list[tuple[str, Verification]]:
    """A log of which nothing was pushed is a problem, and so is a log that was pushed from here and is gone."""
    pushed, results = PushedHeads(otlp.stored_heads(args.pushed)), []
    for path in found:
        heads = pushed.anchors(path)
        result = _verified(path, [*anchors, *heads])
        if not heads:
            unknown = ChainProblem(None, "none of the pushed heads is from this log, so it may have been replaced")
            result = replace(result, problems=(*result.problems, unknown))
        results.append((str(path), result))
    if args.all or not args.sources:
        for source, head in pushed.without_log(None if args.all else _workspace(args)):
            gone = ChainProblem(head.seq, f"records up to {head.seq:,} were pushed, and the log is gone")
            results.append((str(source), Verification(0, 0, _EMPTY, (gone,))))
    if not results:
        raise AuditError("No calls are on record here, and none of the pushed heads is from here.")
    return results


def _anchors(given: list[str]) -> list[Anchor]:
    anchors = []
    for each in given:
        if not os.path.isfile(each):
            anchors.append(Anchor.parse(each))
            continue
        with open(each, encoding="utf-8-sig", errors="replace") as file:
            lines = [line.split()[0] for line in file if line.strip()]
        anchors += map(Anchor.parse, lines or [""])
    return anchors


def _verified(path: Path, anchors: Sequence[Anchor] = ()) -> Verification:
    """Verify one log, with a progress bar. A file that cannot even be read as a log counts as broken."""
    from tqdm import tqdm

    shape = "verifying {percentage:3.0f}%|{bar}| {remaining} left"
    try:
        with Log(path) as log, tqdm(total=1, bar_format=shape, delay=0.5, leave=False, disable=None) as bar:
            return verify(log, anchors, lambda done, total: bar.update(done / max(total, 1) - bar.n))
    except AuditError as error:
        if not path.is_file():
            raise
        return Verification(0, 0, _EMPTY, (ChainProblem(None, str(error)),))


def _head(args: Namespace) -> int:
    with Logs(_log_paths(args)) as logs:
        heads = [(str(log.path), Anchor(*log.head())) for log in logs.logs] or [("no log", _EMPTY)]
    for name, anchor in heads:
        if args.json:
            print(display.json_line({"log": name, "head": str(anchor)}))
        else:
            _say(f"{anchor}  {name}" if len(heads) > 1 else str(anchor))
    return 0


def _push(args: Namespace) -> int:
    from sandbox.policy import PolicySource

    workspaces = [*filter(None, map(workspace_of, every_log()))] if args.all else [_workspace(args)]
    outcomes = []
    for workspace in workspaces:
        try:
            targets = PolicySource(workspace, args.policy).current().audit
        except SandboxError as error:
            _say_aside(f"{workspace}: {error}")
            outcomes.append(False)
            continue
        outcomes += [_pushed(workspace, target, args.json) for target in targets]
    if workspaces and not outcomes:
        raise AuditError("The policy names no collector. Set `audit.endpoint` in a policy file that is trusted.")
    return int(not all(outcomes))


def _pushed(workspace: str, target: AuditTarget, as_json: bool) -> bool:
    """Push one log to one collector, and say how that went."""
    head = problem = None
    try:
        cursor = push.push(workspace, target)
        head = Anchor(cursor.seq, cursor.hash)
        problem = f"It has dropped {plural(cursor.rejected, 'event')}." if cursor.rejected else None
    except (SandboxError, OSError) as error:
        problem = str(error)
    if as_json:
        facts = {"workspace": workspace, "endpoint": target.endpoint, "head": head and str(head), "problem": problem}
        print(display.json_line(facts))
    elif problem:
        _say(f"BEHIND: {target.endpoint} ({workspace}). {problem}")
    else:
        _say(f"ok: {target.endpoint} has all up to {head} ({workspace})")
    return not problem


def _export(args: Namespace) -> int:
    given = args.output or args.target or "."
    target = Path(given)
    with Logs(_log_paths(args)) as logs:
        if not logs.logs:
            raise AuditError("No calls are on record here, so there is nothing to export.")
        if args.all or given.endswith("/"):
            with suppress(OSError):  # writing into it says what is wrong
                target.mkdir(parents=True)
        for log in logs.logs:
            bundle = target / _bundle_name(log) if args.all or given.endswith("/") or target.is_dir() else target
            anchor = retention.export(log, bundle)
            if args.json:
                print(display.json_line({"bundle": str(bundle), "head": str(anchor)}))
            else:
                _say(f"Wrote {bundle}, with head {anchor}")
    return 0


def _bundle_name(log: Log) -> str:
    """The hash of the first record keeps apart logs of the same name, such as those of CI runs."""
    latest = log.latest_call()
    name = f"{latest.machine}-{os.path.basename(latest.workspace)}" if latest else "log"
    return re.sub(r"[^\w.-]+", "_", f"{name[:60]}-{(log.hash_at(log.first()) or '')[:8]}{BUNDLE_SUFFIX}")


def _prune(args: Namespace) -> int:
    if short := re.fullmatch(r"([\d.]+) ?m", args.before.strip(), re.IGNORECASE):
        raise AuditError(f"{short[0]} could be minutes or months. Write '{short[1]} minutes' or '{short[1]} months'.")
    before = parse_time(args.before)
    found = _log_paths(args)
    if not found:
        _say_aside("No calls are on record here.")
    for path in found:
        if _verified(path).problems:
            raise AuditError(f"{path} is broken, and pruning could drop the evidence. See `sandbox audit verify`.")
        with Log(path) as log:
            pruned = retention.prune(log, before, args.dry_run)
        if args.json:
            print(display.json_line({"log": str(path), "calls": pruned.calls, "kept_back": pruned.kept_back}))
            continue
        verb = "Would drop" if args.dry_run else "Dropped"
        _say(f"{verb} {plural(pruned.calls, 'call')} from before {before:%Y-%m-%d %H:%M} ({path})")
        for endpoint, cursor in pruned.unpushed:
            _say(f"Kept what {endpoint} lacks. Run `sandbox audit push`, or if it is no longer used, delete {cursor}.")
        if pruned.kept_back and not pruned.unpushed:
            _say(f"Kept {pruned.kept_back:,} more, from the start of a call that is unfinished or that ended later.")
    return 0


def _report(args: Namespace) -> int:
    chosen = _filter(args)
    with Logs(_log_paths(args)) as logs:
        entries = logs.latest(chosen, args.limit or sys.maxsize)
        total = max(len(entries), logs.counts(chosen).total())
        chains = [(_title(log), _verified(log.path)) for log in logs.logs]
    page = html_report(entries, total, chains)
    target = args.output or args.target or "audit-report.html"
    if target == "-":
        print(page, end="")
        return 0
    try:
        _refuse_to_replace(target)
        with open(target, "w", encoding="utf-8", opener=database.private_opener) as file:
            file.write(page)
    except OSError as error:
        raise AuditError(f"Cannot write {target}: {error.strerror}.") from error
    if args.json:
        print(display.json_line({"report": target, "calls": len(entries), "total": total}))
    else:
        part = f"the latest {len(entries):,} of " if len(entries) < total else ""
        _say(f"Wrote {target}, with {part}{plural(total, 'call')}")
    return 0


def _title(log: Log) -> str:
    """A live log's own path says nothing to a reader."""
    latest = log.latest_call()
    bundle = "" if log.path.name == database.FILE_NAME else f" in {log.path.name}"
    return f"{latest.user}@{latest.machine}:{latest.workspace}{bundle}" if latest else str(log.path)


def _refuse_to_replace(target: str) -> None:
    """Only an earlier report is replaced, so that `report laptop.audit` cannot destroy that bundle."""
    if os.path.isfile(target):
        with open(target, "rb") as file:
            start = file.read(1024)
        if start and b"<title>Sandbox audit report</title>" not in start:
            raise AuditError(f"{target} exists, and is no audit report. Choose another name; --from reads a bundle.")


# Trying policies on past calls


def _replay(args: Namespace) -> int:
    # These load pydantic, which takes longer than most queries do.
    from sandbox.policy import PolicySource
    from sandbox.replay import ReplayCounts, replay

    policy, counts = PolicySource(_workspace(args), args.policy).current(), ReplayCounts()
    with Logs(_log_paths(args)) as logs:
        for difference, certain in replay(logs.entries(_filter(args)), policy, counts):
            entry, after = difference.entry, difference.after
            if args.json:
                call = {key: value for key, value in entry.json().items() if key in ("id", "time", "tool", "args")}
                shift = {"about": difference.about, "before": difference.before, "after": after.action}
                why = {"reason": after.reason, "rule": after.rule and after.rule.text, "certain": certain}
                print(display.json_line(call | shift | why))
                continue
            about = "" if difference.about == "call" else f" ({difference.about})"
            shift_text = f"{difference.before} -> {after.action}{about}{'' if certain else ' (uncertain)'}"
            subject = f"{entry.tool}: {display.brief(entry.subject, 120)}"
            _say(f"{entry.id}  {shift_text:<18}  [{after.rule or 'defaults'}]  {subject}")
    if args.json:
        print(display.json_line({"summary": asdict(counts)}))
        return 0
    shifts = ", ".join(f"{count:,} {shift}" for shift, count in counts.shifts.items())
    detail = f" ({shifts})" if shifts else ""
    _say(f"{plural(counts.changed, 'verdict')} would change{detail}, and {counts.unchanged:,} would not.")
    if counts.uncertain:
        _say(f"Uncertain, since text that the policy reads was redacted or cut: {plural(counts.uncertain, 'call')}.")
    if counts.skipped:
        _say(f"Not judged by any policy, such as invalid calls and undos: {plural(counts.skipped, 'call')}.")
    return 0


def _suggest(args: Namespace) -> int:
    """As text, the answer is a policy file."""
    from sandbox.approval.grants import as_rules
    from sandbox.policy import PolicySource, dump_rules
    from sandbox.replay import suggest

    policy = PolicySource(_workspace(args), args.policy).current()
    with Logs(_log_paths(args)) as logs:
        found = suggest(logs.entries(replace(_filter(args), asked=True)), policy, max(args.min, 1))
    if args.json:
        for each in found:
            rules = [rule.data() for rule in as_rules(each.grants)]
            print(display.json_line({"rules": rules, "prompts_saved": each.saved, "example": each.example}))
    elif found:
        print("allow:")
        for each in found:
            _say(f"  # would have saved {plural(each.saved, 'prompt')}, such as: {display.brief(each.example, 80)}")
            for line in dump_rules(as_rules(each.grants)).partition("allow:\n")[2].splitlines():
                print(f"  {line}")
    else:
        _say_aside(f"No rule would have saved {args.min} prompts or more without allowing something that was declined.")
    return 0
