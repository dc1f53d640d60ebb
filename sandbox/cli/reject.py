"""Say no to a pending request."""

from argparse import ArgumentParser, Namespace

from sandbox.approval import Choice
from sandbox.cli import approve, options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("ids", nargs="+", metavar="ID", help="from `sandbox pending`; the start of an id is enough")
    parser.add_argument("-m", "--message", default="", help="tell the model why, or what to do instead")
    options.add(parser, "workspace")


def run(args: Namespace) -> int:
    return approve.answer(args, Choice.NO, args.message)
