"""`sandbox watch`: show calls and quarantined paths as they happen, and ask about requests as they arrive."""

import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from threading import Event, Thread

from sandbox.approval import Pending, PendingError, PendingRequest, Terminal, headline
from sandbox.approval.terminal import Tty
from sandbox.audit.query.display import line
from sandbox.audit.query.logs import Follower
from sandbox.cancel import Cancel
from sandbox.cli import options
from sandbox.cli.approval_commands import say_how_to_resume
from sandbox.text import visible
from sandbox.workspace.mounts.quarantine import quarantined, restore_command

_POLL = 0.1
_PAUSE = 1.5
"""Seconds after a question is withdrawn, so that a key meant for it cannot answer the next."""


def configure_watch(parser: ArgumentParser) -> None:
    options.add(parser, "workspace")
    parser.set_defaults(run=_watch)


def _watch(args: Namespace) -> int:
    workspace = options.workspace(args)
    pending = Pending(workspace)
    colour = options.colour()
    can_ask = _has_terminal()
    listed: set[str] = set()
    moved = dict(quarantined(workspace))
    with ExitStack() as stack, suppress(KeyboardInterrupt, EOFError):
        follower = stack.enter_context(closing(Follower.of(workspace)))
        if can_ask:
            stack.enter_context(pending.watching())
        print(f"Watching {visible(workspace, one_line=True)}. Ctrl-C ends it.", file=sys.stderr)
        while True:
            for call in follower.poll():
                print(line(call, colour), flush=True)
            _tell_of_quarantine(workspace, moved)
            waiting = pending.unanswered()
            if waiting and can_ask:
                if not _ask(pending, waiting, interrupt=lambda: bool(quarantined(workspace, but=moved))):
                    _tell_of_quarantine(workspace, moved)
                    time.sleep(_PAUSE)
                continue
            for entry in waiting:
                if entry.digest not in listed:
                    print(f"Waiting for `sandbox approve {entry.request.id}`: {headline(entry.request)}", flush=True)
            listed = {entry.digest for entry in waiting}
            time.sleep(_POLL)
    return 0


def _tell_of_quarantine(workspace: str, moved: dict[str, str]) -> None:
    """Print what the quarantine has moved that is not yet in `moved`, and add it there."""
    for batch, path in quarantined(workspace, but=moved):
        moved[batch] = path
        print(f"Moved to the quarantine. If it is yours: {restore_command(workspace, path)}", flush=True)


def _has_terminal() -> bool:
    try:
        Tty().close()
    except OSError:
        return False
    return True


def _ask(pending: Pending, entries: list[PendingRequest], interrupt: Callable[[], bool]) -> bool:
    """Prompt, and record the answers. False if the prompt was withdrawn, for `interrupt` or because a request closed.

    Raises EOFError if the person leaves, and the requests stay pending.
    """
    withdrawn, done = Cancel(), Event()

    def withdraw_when_due() -> None:
        while not done.wait(_POLL):
            if interrupt() or not all(map(pending.is_open, entries)):
                withdrawn.cancel()

    Thread(target=withdraw_when_due, name="sandbox-watch", daemon=True).start()
    try:
        answers = Terminal().ask([entry.request for entry in entries], withdrawn)
    finally:
        done.set()
    if not answers[0].by:  # The prompt ended with no answer.
        if not withdrawn.cancelled:
            raise EOFError
        if not all(map(pending.is_open, entries)):
            print("That request was answered elsewhere, withdrawn or has expired.", flush=True)
        return False
    for entry, answer in zip(entries, answers, strict=True):
        try:
            pending.answer(entry, answer)
            if answer.approved:
                say_how_to_resume(entry)
        except PendingError as error:
            print(error, flush=True)
    return True
