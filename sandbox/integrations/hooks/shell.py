"""An agent's shell call as our bash call, and its result as that agent's command."""

from __future__ import annotations

import os
import re

from sandbox.fs.paths import within
from sandbox.integrations.hooks.agent import Agent
from sandbox.integrations.hooks.client import CWD
from sandbox.integrations.hooks.events import Json, Shell
from sandbox.integrations.hooks.tickets import Ticket
from sandbox.model import Lane, Result, Status
from sandbox.pipeline.delegated import Command
from sandbox.service.exits import KILLED, exit_code
from sandbox.text import visible

_WISHES = re.compile(r"\s*#[ \t]*sandbox:([^\n]*)", re.IGNORECASE)
_TIMEOUT = re.compile(r"\btimeout[= ]+(\d+)")
_FLAGS = ("direct", "network", "background")
_READ_THE_JOB = re.compile(r'Read it with job_output\(job="\w+"\); end it with stop_job\.')


def arguments(shell: Shell) -> Json:
    """A first line such as `# sandbox: network timeout=300` gives what the agent's tool has no argument for."""
    line = found[1].lower() if (found := _WISHES.match(shell.command)) else ""
    wished = {*re.findall(r"\w+", line), *["background"] * shell.background}
    timeout = float(seconds[1]) if (seconds := _TIMEOUT.search(line)) else shell.timeout
    return {"command": shell.command, "timeout": timeout} | {flag: True for flag in _FLAGS if flag in wished}


def reworded(text: str, agent: Agent) -> str:
    """Advice that names our own tools' arguments, as this agent's model can follow it."""
    text = re.sub(r"pass (?:direct|network)=true, or ", "", text)
    text = re.sub(r"\b(direct|network)=true", r"`# sandbox: \1` as the first line", text)
    text = re.sub(r"\b[Ss]et(?= background=true)", lambda verb: "Use" if verb[0] == "Set" else "use", text)
    text = re.sub(r"\bbackground=true", agent.background, text).replace("Set a longer timeout", agent.longer)
    return _READ_THE_JOB.sub("To read its output, send that to a file in /tmp. End it with kill.", text)


def deliver(command: Command, result: Result, ticket: Ticket, agent: Agent, moves: bool, workspace: str) -> int:
    """Send what has not been streamed, and return the exit code."""
    notes = list(result.notes)
    code = exit_code(result)
    if "ending" in result.data and not result.fault:
        if result.lane is Lane.PREVIEW:
            ticket("stdout", result.stdout)
            ticket("stderr", result.stderr)
    elif result.status is Status.OK:
        ticket("stderr", _said(notes, agent))
        ended = command.follow(result.data["job"], lambda data: ticket.write(1, data))
        return KILLED if ended is None else ended
    else:
        notes = [result.output]
    if moves and not code and (cwd := result.data.get("cwd")):
        if within(cwd, workspace) and os.path.isdir(cwd) and within(os.path.realpath(cwd), workspace):
            ticket.write(CWD, os.fsencode(cwd) + b"/")  # The slash keeps a last line break from being cut.
        else:
            notes.append(f"The next command does not start in {cwd}: only folders of the workspace carry over.")
    ticket("stderr", _said(notes, agent))
    return code


def _said(notes: list[str], agent: Agent) -> str:
    return "".join(f"sandbox: {visible(reworded(note, agent))}\n" for note in notes)
