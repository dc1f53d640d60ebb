"""An agent's shell call as our bash call, and its result as that agent's command."""

from __future__ import annotations

import os

from sandbox.api import Sandbox
from sandbox.cancel import Cancel
from sandbox.fs.paths import within
from sandbox.integrations.hooks.client import CWD
from sandbox.integrations.hooks.events import Json, Shell
from sandbox.integrations.hooks.tickets import Ticket
from sandbox.model import Lane, Result, Status
from sandbox.policy import read_directive
from sandbox.service.exits import KILLED, exit_code
from sandbox.text import visible


def arguments(shell: Shell) -> Json:
    """A first line such as `# sandbox: network timeout=300` gives what the agent's tool has no argument for."""
    directive = read_directive(shell.command)
    flags = {
        "direct": directive.direct,
        "network": directive.network,
        "background": directive.background or shell.background,
    }
    timeout = shell.timeout if directive.timeout is None else directive.timeout
    return {"command": shell.command, "timeout": timeout} | {flag: True for flag, wanted in flags.items() if wanted}


def deliver(box: Sandbox, result: Result, ticket: Ticket, cancel: Cancel, moves: bool) -> int:
    """Send what has not been streamed, and return the exit code."""
    notes = list(result.notes)
    code = exit_code(result)
    if result.ending and not result.fault:
        if result.lane is Lane.PREVIEW:
            ticket("stdout", result.stdout)
            ticket("stderr", result.stderr)
    elif result.status is Status.OK and result.job:
        ticket("stderr", _said(notes))
        ended = box.follow(result.job, lambda data: ticket.write(1, data), cancel)
        return KILLED if ended is None else ended
    else:
        notes = [result.output]
    if moves and not code and (cwd := result.cwd):
        if within(cwd, box.workspace) and os.path.isdir(cwd) and within(os.path.realpath(cwd), box.workspace):
            ticket.write(CWD, os.fsencode(cwd) + b"/")  # The slash keeps a last line break from being cut.
        else:
            notes.append(f"The next command does not start in {cwd}: only folders of the workspace carry over.")
    ticket("stderr", _said(notes))
    return code


def _said(notes: list[str]) -> str:
    return "".join(f"sandbox: {visible(note)}\n" for note in notes)
