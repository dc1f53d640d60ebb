"""Try each backend for real, and say what works, what enforces each limit, and how to mend the rest."""

import json
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from sandbox.cli import options
from sandbox.errors import FAILED
from sandbox.lanes import backends
from sandbox.policy import PolicySource
from sandbox.text import visible
from sandbox.workspace.checkup import BackendFinding, examine

_MARKS = {"ok": "ok", "limited": "note", "broken": "FAIL"}


def configure(parser: ArgumentParser) -> None:
    options.add(parser, "workspace", "policy", "backend", "json")


def run(args: Namespace) -> int:
    """Exits with 125 unless the backend that a call would use works."""
    workspace = options.workspace(args)
    policy = PolicySource(workspace, args.policy).current()
    names = backends.NAMES if args.backend == "auto" else (args.backend,)
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(lambda name: examine(name, workspace, policy), names))
    chosen = next((report for report in reports if report.version), None)
    works = chosen is not None and chosen.works
    if args.json:
        found = {report.backend: {"works": report.works, **asdict(report)} for report in reports}
        print(json.dumps({"works": works, "backend": chosen and chosen.backend, "backends": found}))
        return 0 if works else FAILED
    for report in reports:
        print(visible(f"{report.backend} {report.version}".strip()), *map(_line, report.findings), "", sep="\n")
    spare = next((report for report in reports if report.works), None)
    if chosen and works:
        print(f"Calls will use {chosen.backend}.")
    elif chosen and spare:
        print(f"Calls would use {chosen.backend}, and fail. Mend it, or pass --backend {spare.backend}.")
    else:
        print("Nothing can run until a backend is mended.")
    return 0 if works else FAILED


def _line(finding: BackendFinding) -> str:
    return f"  {_MARKS[finding.state]:<4}  {finding.subject:<9}  {visible(finding.text, one_line=True)}"
