"""sandbox audit verify, head, export, prune and report: the commands that treat a log as a chain."""

from __future__ import annotations

import os
import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sandbox.audit import database, retention
from sandbox.audit.query.display import json_line
from sandbox.audit.query.filters import parse_time
from sandbox.audit.query.logs import BUNDLE_SUFFIX, Log, Logs
from sandbox.audit.verify import MAX_PROBLEMS, Anchor, ChainProblem, Verification
from sandbox.audit.verify import verify as verify_chain
from sandbox.cli.audit_options import paths, remark, say, wanted
from sandbox.errors import AuditError
from sandbox.text import plural

_EMPTY = Anchor(0, database.GENESIS)


def verify(args: Namespace) -> int:
    args.sources = [*args.sources, *args.files]
    anchors, found = _anchors(args.head), paths(args)
    if anchors and len(found) > 1:
        raise AuditError("An anchor belongs to one log. Verify one workspace or bundle at a time with --head.")
    findings = [(str(path), _finding(path, anchors)) for path in found]
    if not findings:
        lost = [
            ChainProblem(each.seq, f"the anchor names record {each.seq}, and the log is gone")
            for each in anchors
            if each.seq
        ]
        findings = [("no log", Verification(0, 0, _EMPTY, tuple(lost)))]
    for name, finding in findings:
        if args.json:
            problems = [problem._asdict() for problem in finding.problems]
            counts = {"records": finding.records, "pruned": finding.pruned, "head": str(finding.head)}
            print(json_line({"log": name, "ok": not problems, **counts, "problems": problems}))
        elif finding.problems:
            say(f"BROKEN: {name}")
            for problem in finding.problems:
                say(f"  {problem.text}")
            if len(finding.problems) == MAX_PROBLEMS:
                say("  There may be more.")
        else:
            pruned = f", after {finding.pruned:,} pruned" if finding.pruned else ""
            say(f"ok: {plural(finding.records, 'record')}{pruned}{', anchor holds' * bool(anchors)} ({name})")
    return int(any(finding.problems for _, finding in findings))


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


def _finding(path: Path, anchors: Sequence[Anchor] = ()) -> Verification:
    """A file that is there but cannot be read as a log is as broken as can be."""
    from tqdm import tqdm

    shape = "verifying {percentage:3.0f}%|{bar}| {remaining} left"
    try:
        with Log(path) as log, tqdm(total=1, bar_format=shape, delay=0.5, leave=False, disable=None) as bar:
            return verify_chain(log, anchors, lambda done, total: bar.update(done / max(total, 1) - bar.n))
    except AuditError as error:
        if not path.is_file():
            raise
        return Verification(0, 0, _EMPTY, (ChainProblem(None, str(error)),))


def head(args: Namespace) -> int:
    with Logs(paths(args)) as logs:
        heads = [(str(log.path), Anchor(*log.head())) for log in logs.logs] or [("no log", _EMPTY)]
    for name, anchor in heads:
        if args.json:
            print(json_line({"log": name, "head": str(anchor)}))
        else:
            say(f"{anchor}  {name}" if len(heads) > 1 else str(anchor))
    return 0


def export(args: Namespace) -> int:
    given = args.output or args.target or "."
    target = Path(given)
    with Logs(paths(args)) as logs:
        if not logs.logs:
            raise AuditError("No calls are on record here, so there is nothing to export.")
        if args.all or given.endswith("/"):
            with suppress(OSError):  # writing into it says what is wrong
                target.mkdir(parents=True)
        for log in logs.logs:
            bundle = target / _bundle_name(log) if args.all or given.endswith("/") or target.is_dir() else target
            anchor = retention.export(log, bundle)
            if args.json:
                print(json_line({"bundle": str(bundle), "head": str(anchor)}))
            else:
                say(f"Wrote {bundle}, with head {anchor}")
    return 0


def _bundle_name(log: Log) -> str:
    """The hash of the first record keeps apart logs of the same name, such as those of CI runs."""
    latest = next(log.entries(newest_first=True), None)
    name = f"{latest.machine}-{os.path.basename(latest.workspace)}" if latest else "log"
    return re.sub(r"[^\w.-]+", "_", f"{name[:60]}-{(log.hash_at(log.first()) or '')[:8]}{BUNDLE_SUFFIX}")


def prune(args: Namespace) -> int:
    if short := re.fullmatch(r"([\d.]+) ?m", args.before.strip(), re.IGNORECASE):
        raise AuditError(f"{short[0]} could be minutes or months. Write '{short[1]} minutes' or '{short[1]} months'.")
    before = parse_time(args.before)
    found = paths(args)
    if not found:
        remark("No calls are on record here.")
    for path in found:
        if _finding(path).problems:
            raise AuditError(f"{path} is broken, and pruning could drop the evidence. See `sandbox audit verify`.")
        with Log(path) as log:
            pruned = retention.prune(log, before, args.dry_run)
        if args.json:
            print(json_line({"log": str(path), "calls": pruned.calls, "kept_back": pruned.kept_back}))
            continue
        verb = "Would drop" if args.dry_run else "Dropped"
        say(f"{verb} {plural(pruned.calls, 'call')} from before {before:%Y-%m-%d %H:%M} ({path})")
        if pruned.kept_back:
            say(f"Kept {pruned.kept_back:,} more, from the start of a call that is unfinished or that ended later.")
    return 0


def report(args: Namespace) -> int:
    from sandbox.audit.query.summaries import html_report

    chosen = wanted(args)
    with Logs(paths(args)) as logs:
        entries = logs.latest(chosen, args.limit or sys.maxsize)
        total = max(len(entries), logs.counts(chosen).total())
        chains = [(_title(log), _finding(log.path)) for log in logs.logs]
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
        print(json_line({"report": target, "calls": len(entries), "total": total}))
    else:
        part = f"the latest {len(entries):,} of " if len(entries) < total else ""
        say(f"Wrote {target}, with {part}{plural(total, 'call')}")
    return 0


def _title(log: Log) -> str:
    """A live log's own path says nothing to a reader."""
    latest = next(log.entries(newest_first=True), None)
    bundle = f" in {log.path.name}" * (log.path.name != database.FILE_NAME)
    return f"{latest.user}@{latest.machine}:{latest.workspace}{bundle}" if latest else str(log.path)


def _refuse_to_replace(target: str) -> None:
    """Only an earlier report gives way: `report laptop.audit` must not cost the bundle."""
    if os.path.isfile(target):
        with open(target, "rb") as file:
            start = file.read(1024)
        if start and b"<title>Sandbox audit report</title>" not in start:
            raise AuditError(f"{target} exists, and is no audit report. Choose another name; --from reads a bundle.")
