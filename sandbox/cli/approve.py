"""Say yes to a pending request."""

from argparse import ArgumentParser, Namespace

from sandbox.approval import Answer, Choice, Pending, PendingRequest, headline
from sandbox.cli import options
from sandbox.places import user_name
from sandbox.text import visible

_FLAGS = {
    "--session": (Choice.SESSION, "also allow the proposed rules until the sandbox closes"),
    "--always": (Choice.ALWAYS, "also save the proposed rules, which `sandbox pending ID` shows"),
    "--edits": (Choice.ACCEPT_EDITS, "also accept all ordinary edits until the sandbox closes"),
    "--direct": (Choice.DIRECT, "drop the preview's changes, and run the command for real"),
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("ids", nargs="+", metavar="ID", help="from `sandbox pending`; the start of an id is enough")
    group = parser.add_mutually_exclusive_group()
    for flag, (choice, text) in _FLAGS.items():
        group.add_argument(flag, dest="choice", action="store_const", const=choice, help=text)
    options.add(parser, "workspace")


def run(args: Namespace) -> int:
    return answer(args, args.choice or Choice.ONCE)


def answer(args: Namespace, choice: Choice, message: str = "") -> int:
    pending = Pending(options.workspace(args))
    # A mistyped id is found before any request is answered.
    for entry in {entry.request.id: entry for entry in map(pending.find, args.ids)}.values():
        request = entry.request
        pending.answer(entry, Answer(choice, message, user_name(), "queue"))
        print(f"{'Rejected' if choice == Choice.NO else 'Approved'} {request.id}: {headline(request)}")
        if choice in (Choice.SESSION, Choice.ALWAYS):
            print(visible(f"  with the rules {', '.join(map(str, request.grants))}", one_line=True))
        if choice != Choice.NO:
            say_how_to_resume(entry)
    return 0


def say_how_to_resume(approved: PendingRequest) -> None:
    if not approved.awaited:
        how = f"sandbox resume {approved.request.id}"
        print(f"  It takes effect when its caller resumes it. From the command line: {how}", flush=True)
