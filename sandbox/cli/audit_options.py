"""What the audit commands share: which logs to read, and which calls in them."""

from __future__ import annotations

import os
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path

from sandbox.audit.log import workspace_relative
from sandbox.audit.query import logs
from sandbox.audit.query.audited_call import INVALID, STATUSES
from sandbox.audit.query.filters import Filter, parse_time
from sandbox.cli import options
from sandbox.errors import AuditError
from sandbox.model import Action
from sandbox.text import visible


def count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a count")
    return min(int(text), sys.maxsize - 1)


def paths(args: Namespace) -> list[Path]:
    if args.sources or args.all:
        return (logs.every_log() if args.all else []) + logs.bundles(args.sources)
    return logs.log_of(options.workspace(args))


def wanted(args: Namespace) -> Filter:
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
        path=args.path and workspace_relative(os.path.expanduser(args.path), options.workspace(args)),
        text=args.text,
        asked=args.asked,
    )


def say(text: str) -> None:
    print(visible(text, one_line=True))


def remark(text: str) -> None:
    print(visible(text, one_line=True), file=sys.stderr)


def _several(given: list[str]) -> tuple[str, ...]:
    return tuple(value.strip() for each in given for value in each.split(","))


def _among(values: tuple[str, ...], known: Sequence[str], option: str) -> tuple[str, ...]:
    for value in values:
        if value.lower() not in known:
            raise AuditError(f"{option} cannot be {value!r}. Choose from: {', '.join(known)}.")
    return tuple(map(str.lower, values))
