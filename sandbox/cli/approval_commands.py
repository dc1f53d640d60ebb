"""`pending`, `approve` and `reject`: answering requests from another terminal."""

import json
import shutil
import sys
import time
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from sandbox.approval import Answer, Choice, Pending, PendingError, PendingRequest, headline, render
from sandbox.cli import options
from sandbox.places import user_name
from sandbox.text import plural, visible

_APPROVE_FLAGS = {
    "--session": (Choice.SESSION, "also allow the proposed rules until the sandbox closes"),
    "--always": (Choice.ALWAYS, "also save the proposed rules, which `sandbox pending ID` shows"),
    "--edits": (Choice.ACCEPT_EDITS, "also accept all ordinary edits until the sandbox closes"),
    "--direct": (Choice.DIRECT, "drop the preview's changes, and run the command for real"),
}


def configure_pending(parser: ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", help="show this request with nothing left out; the start of an id is enough")
    options.add(parser, "workspace", "json")
    parser.set_defaults(run=_pending)


def _pending(args: Namespace) -> int:
    pending = Pending(options.workspace(args))
    entries = [pending.find(args.id)] if args.id else pending.unanswered()
    width = shutil.get_terminal_size((100, 24)).columns
    if args.json:
        for entry in entries:
            print(json.dumps(_request_json(entry)))
    elif args.id:
        _show_request(entries[0], width)
    elif entries:
        for entry in entries:
            request = entry.request
            facts = f"  ({plural(len(request.changes), 'change')})" if request.changes else ""
            start = f"{request.id}  {_time_left(entry):>13}  "
            print(start + headline(request, width - len(start) - len(facts)) + facts)
        print("See one with `sandbox pending ID`; answer with `sandbox approve ID` or `reject ID`.", file=sys.stderr)
    else:
        print("No request is pending.", file=sys.stderr)
    return 0


def _show_request(entry: PendingRequest, width: int) -> None:
    request = entry.request
    print(render(request, colour=options.colour(), width=width, everything=True))
    if entry.answer:
        print(visible(f"Answered: {entry.answer.choice}. {entry.answer.message}".strip(), one_line=True))
        return
    print(f"Unanswered, {_time_left(entry)}.")
    if request.grants:
        flags = "--session and --always allow" if Choice.ALWAYS in request.choices else "--session allows"
        print(visible(f"{flags} {', '.join(map(str, request.grants))}", one_line=True))


def _time_left(entry: PendingRequest) -> str:
    if entry.awaited:
        return "caller waits"
    seconds = entry.expires - time.time()
    return f"{seconds / 60:.0f} min left" if seconds > 90 else f"{seconds:.0f} s left"


def _request_json(entry: PendingRequest) -> dict[str, object]:
    request = asdict(entry.request)
    del request["context"]
    answer = entry.answer and asdict(entry.answer)
    return request | {
        "choices": entry.request.choices,
        "created": entry.created,
        "expires": entry.expires,
        "answer": answer,
    }


def configure_approve(parser: ArgumentParser) -> None:
    parser.add_argument("ids", nargs="+", metavar="ID", help="from `sandbox pending`; the start of an id is enough")
    group = parser.add_mutually_exclusive_group()
    for flag, (choice, text) in _APPROVE_FLAGS.items():
        group.add_argument(flag, dest="choice", action="store_const", const=choice, help=text)
    only = "apply only the changes at or under this path, named as the request shows it; may be repeated"
    group.add_argument("--only", action="append", metavar="PATH", help=only)
    options.add(parser, "workspace")
    parser.set_defaults(run=_approve)


def _approve(args: Namespace) -> int:
    if args.only and (len(args.ids) > 1 or not all(args.only)):
        raise PendingError("--only takes a path, and goes with one request at a time.")
    return _answer(args, args.choice or Choice.ONCE, paths=args.only)


def _answer(args: Namespace, choice: Choice, message: str = "", paths: list[str] | None = None) -> int:
    pending = Pending(options.workspace(args))
    # A mistyped id is found before any request is answered.
    for entry in {entry.request.id: entry for entry in map(pending.find, args.ids)}.values():
        request = entry.request
        pending.answer(entry, Answer(choice, message, user_name(), "queue", paths))
        print(f"{'Rejected' if choice == Choice.NO else 'Approved'} {request.id}: {headline(request)}")
        if paths:
            print(visible(f"  only the changes in {', '.join(paths)}", one_line=True))
        if choice in (Choice.SESSION, Choice.ALWAYS):
            print(visible(f"  with the rules {', '.join(map(str, request.grants))}", one_line=True))
        if choice != Choice.NO:
            say_how_to_resume(entry)
    return 0


def say_how_to_resume(approved: PendingRequest) -> None:
    if not approved.awaited:
        how = f"sandbox resume {approved.request.id}"
        print(f"  It takes effect when its caller resumes it. From the command line: {how}", flush=True)


def configure_reject(parser: ArgumentParser) -> None:
    parser.add_argument("ids", nargs="+", metavar="ID", help="from `sandbox pending`; the start of an id is enough")
    parser.add_argument("-m", "--message", default="", help="tell the model why, or what to do instead")
    options.add(parser, "workspace")
    parser.set_defaults(run=_reject)


def _reject(args: Namespace) -> int:
    return _answer(args, Choice.NO, args.message)
