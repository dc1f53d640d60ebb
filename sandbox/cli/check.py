"""`sandbox check`: explain the verdict on a command, part by part. Nothing runs."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from sandbox.api import Sandbox
from sandbox.cli import options, served
from sandbox.errors import FAILED, SetupError
from sandbox.model import Access, Action, Lane, Origin, Verdict
from sandbox.text import shortened, visible

if TYPE_CHECKING:
    from sandbox.service.daemon import Client
    from sandbox.service.sandbox_pool import SandboxPool

_STDIN = (None, "-")
MAX_PART_SHOWN = 160
_LANES = {
    Lane.READ: "in the read lane",
    Lane.PREVIEW: "on a copy-on-write view, and asks only if something changed",
    Lane.WRITE: "in the write lane",
    Lane.HOST: "on the host",
}


def configure_check(parser: ArgumentParser) -> None:
    parser.add_argument(
        "command",
        nargs="?",
        help='a bash command; without one, stdin gives lines of {"command": ...} or {"tool": ..., "args": ...}',
    )
    options.add(parser, "workspace", "policy", "backend", "json")
    parser.set_defaults(run=_check, serve=_serve_check)


def _check(args: Namespace) -> int:
    if args.command is None and sys.stdin.isatty():
        raise SetupError("Give a command, as in `sandbox check 'git status'`, or pipe JSON lines in.")
    with Sandbox(options.workspace(args), policy=args.policy, backend=args.backend) as box:
        return _check_lines(box) if args.command in _STDIN else _check_one(box, args, options.write_to_stream)


def _serve_check(args: Namespace, client: Client, pool: SandboxPool) -> int | None:
    if args.command in _STDIN:
        return None  # The service gets stdin only whole, and each line is to be answered as it comes.
    with served.new_sandbox(args, client) as box:
        return _check_one(box, args, client.write)


def _check_one(box: Sandbox, args: Namespace, write: Callable[[str, str], None]) -> int:
    verdict = box.check("bash", {"command": args.command})
    text = json.dumps({"command": args.command, **asdict(verdict)}) if args.json else _explain(verdict)
    write("stdout", f"{text}\n")
    if box.policy.ignored:
        ignored = visible(", ".join(item.rpartition(": ")[2] for item in box.policy.ignored))
        write("stderr", f"Until `sandbox trust`, the workspace's policy is ignored in: {ignored}.\n")
    return 0


def _explain(verdict: Verdict) -> str:
    lines = [f"{verdict.action}: {_one_line(verdict.reason)}", f"  effect: {verdict.effect}"]
    if verdict.action is not Action.DENY:
        lines.append(f"  runs {'if approved, ' if verdict.action is Action.ASK else ''}{_LANES[verdict.lane]}")
    if given := _given(verdict.access):
        lines.append(f"  gets {_one_line(given)}")
    for part in verdict.parts:
        lines += [
            "",
            f"  {part.action:<8} {part.effect:<10} {_one_line(shortened(part.text, MAX_PART_SHOWN))}",
            f"{'':22}{_one_line(part.reason)}",
            f"{'':22}{_one_line(_decided_by(part.rule))}",
        ]
    return "\n".join(lines)


def _check_lines(box: Sandbox) -> int:
    """One line out for each line in. A bad line gets an `error`, and the rest are still answered."""
    failed = False
    for number, line in enumerate(sys.stdin.buffer, 1):
        if not line.removeprefix(b"\xef\xbb\xbf").strip():
            continue
        try:
            asked = _call_on_line(json.loads(line))
            answer = {**asked, **asdict(box.check(asked.get("tool", "bash"), asked.get("args", asked)))}
        except (ValueError, RecursionError) as error:
            failed = True
            cause = (
                f"expected one JSON value a line: {error.msg}"
                if isinstance(error, json.JSONDecodeError)
                else str(error)
            )
            answer = {"line": number, "error": cause}
            print(f"sandbox: line {number}: {visible(cause)}", file=sys.stderr)
        print(json.dumps(answer), flush=True)
    return FAILED if failed else 0


def _call_on_line(item: object) -> dict[str, Any]:
    if isinstance(item, str):
        return {"command": item}
    if isinstance(item, dict) and isinstance(item.get("tool"), str) and "args" in item:
        return {"tool": item["tool"], "args": item["args"]}
    if isinstance(item, dict) and isinstance(item.get("command"), str):
        return {key: item[key] for key in ("command", "cwd", "direct", "network", "background") if key in item}
    raise ValueError('expected a string, {"command": ...} or {"tool": ..., "args": ...}')


def _decided_by(rule: Origin | None) -> str:
    if rule is None:
        return "no rule: decided by `defaults`"
    return f"rule {rule}" if rule.line else f"rule {rule.text} ({rule.file})"


def _given(access: Access) -> str:
    given = ["the network, through the proxy"] if access.network else []
    if access.signing:
        given.append("the user's signing key")
    if access.ssh_agent:
        given.append("the SSH agent")
    given += (f"the variable {name}" for name in access.env)
    given += (f"the host's port {port}" for port in access.ports)
    given += (f"to read {path}" for path in dict.fromkeys(access.files + access.readable))
    given += (f"to write {path}" for path in access.writable)
    return "; ".join(given)


def _one_line(text: str) -> str:
    return visible(text, one_line=True)
