"""List the requests that wait for an answer, or show one whole."""

import json
import shutil
import sys
import time
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from sandbox.approval import Pending, PendingRequest, headline, render
from sandbox.cli import options
from sandbox.text import plural, visible


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", help="show this request with nothing left out; the start of an id is enough")
    options.add(parser, "workspace", "json")


def run(args: Namespace) -> int:
    pending = Pending(options.workspace(args))
    entries = [pending.find(args.id)] if args.id else pending.unanswered()
    width = shutil.get_terminal_size((100, 24)).columns
    if args.json:
        for entry in entries:
            print(json.dumps(_data(entry)))
    elif args.id:
        _show(entries[0], width)
    elif entries:
        for entry in entries:
            request = entry.request
            facts = f"  ({plural(len(request.changes), 'change')})" if request.changes else ""
            start = f"{request.id}  {_left(entry):>13}  "
            print(start + headline(request, width - len(start) - len(facts)) + facts)
        print("See one with `sandbox pending ID`; answer with `sandbox approve ID` or `reject ID`.", file=sys.stderr)
    else:
        print("No request is pending.", file=sys.stderr)
    return 0


def _show(entry: PendingRequest, width: int) -> None:
    request = entry.request
    print(render(request, colour=options.colour(), width=width, everything=True))
    if entry.answer:
        print(visible(f"Answered: {entry.answer.choice}. {entry.answer.message}".strip(), one_line=True))
        return
    print(f"Unanswered, {_left(entry)}.")
    if request.grants:
        print(visible(f"--session and --always allow {', '.join(map(str, request.grants))}", one_line=True))


def _left(entry: PendingRequest) -> str:
    if entry.awaited:
        return "caller waits"
    seconds = entry.expires - time.time()
    return f"{seconds / 60:.0f} min left" if seconds > 90 else f"{seconds:.0f} s left"


def _data(entry: PendingRequest) -> dict[str, object]:
    request = asdict(entry.request)
    del request["context"]
    answer = entry.answer and asdict(entry.answer)
    return request | {
        "choices": entry.request.choices,
        "created": entry.created,
        "expires": entry.expires,
        "answer": answer,
    }
