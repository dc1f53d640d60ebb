"""The two processes that an agent starts: the hook, and the command that a shell call is rewritten to.

Like the service's thin client, they import only what Python has already loaded or what is written in C.
"""

import _signal  # type: ignore[import-not-found]
import os
import sys

from sandbox.service import ipc
from sandbox.service.thin_client import Streams, forward, option

GEMINI = "gemini"
DEADLINES = {"claude-code": 570, "codex": 570, GEMINI: 55}
"""Seconds, a little under each agent's own default, after which it would let the call through."""
COLLECT = "--collect"
CWD = 3
"""The descriptor on which a collected command says where it ended."""

_PROJECT = {"claude-code": "CLAUDE_PROJECT_DIR", GEMINI: "GEMINI_PROJECT_DIR"}
_EVENTS_AFTER = ("Post", "After", "Stop", "UserPromptSubmit", "BeforeAgent", "SessionEnd")
_EXIT_BLOCK = 2
"""The exit code that every agent takes for a refusal."""
_EXIT_FAULT = 125
_COLLECT_TIMEOUT = 20.0
"""Seconds to wait for the first bytes of a ticket."""


class _DeadlinePassed(BaseException):
    pass


class _BufferedStreams(Streams):
    """Keeps the answer back until it is whole."""

    def __init__(self) -> None:
        super().__init__()
        self.written = {1: b"", 2: b""}

    def write(self, descriptor: int, data: bytes) -> None:
        self.written[descriptor] += data


def main(words: list[str]) -> int:
    if words[:1] == [COLLECT] and len(words) >= 3:
        return collect(os.path.join(words[1], words[2]), report_cwd=words[3:4] == ["--cwd"])
    agent = next((word for word in words if word in DEADLINES), None)
    if agent is None:
        sys.stderr.write(f"sandbox hook: name the agent: {', '.join(DEADLINES)}.\n")
        return _EXIT_BLOCK
    streams, event = _BufferedStreams(), b""
    try:
        try:
            _set_deadline(float(option(words, "--deadline") or DEADLINES[agent]))
            event = streams.stdin()
            problem = _ask(agent, words, streams)
        finally:
            _signal.setitimer(_signal.ITIMER_REAL, 0)
    except _DeadlinePassed:
        problem = "The hook ran out of time, or was stopped. Questions are answered in `sandbox ui` or `sandbox watch`."
    except Exception as error:
        problem = str(error) or repr(error)
    if problem:
        return _refuse(agent, event, problem)
    Streams().write(1, streams.written[1])
    return 0


def refusal(agent: str, reason: str) -> dict[str, object]:
    if agent == GEMINI:
        return {"decision": "deny", "reason": reason}
    decision = {"hookEventName": "PreToolUse", "permissionDecision": "deny", "permissionDecisionReason": reason}
    return {"hookSpecificOutput": decision}


def _set_deadline(seconds: float) -> None:
    def expire(*_: object) -> None:
        raise _DeadlinePassed

    if not seconds > 0:
        raise ValueError("--deadline must be a number of seconds above 0.")
    for number in (_signal.SIGALRM, _signal.SIGTERM, _signal.SIGINT, _signal.SIGHUP):
        _signal.signal(number, expire)
    _signal.setitimer(_signal.ITIMER_REAL, seconds)


def _ask(agent: str, words: list[str], streams: _BufferedStreams) -> str:
    """Forward the event to the service, and return what went wrong, if anything.

    The event's own `cwd` is the model's to choose, so it never names the workspace.
    """
    workspace = option(words, "--workspace") or os.environ.get(_PROJECT.get(agent, "")) or "."
    workspace = os.path.abspath(os.path.expanduser(workspace))
    code = forward(["hook", *words, "--program", os.path.abspath(sys.argv[0])], workspace, streams)
    if code is None:
        if not os.path.isdir(workspace):
            return f"The workspace {workspace} is not a folder."
        return f"The hook's options are wrong: {' '.join(words)}. See `sandbox hook --help`."
    said = streams.written[2].decode(errors="replace").removeprefix("sandbox: ").strip()
    return (said or f"The service ended with {code}.") if code else ""


def _refuse(agent: str, event: bytes, problem: str) -> int:
    import json

    try:
        afterwards = json.loads(event)["hook_event_name"].startswith(_EVENTS_AFTER)
    except Exception:
        afterwards = False
    if afterwards:  # There is nothing left to refuse, and a refusal would make the agent take another turn.
        sys.stderr.write(f"sandbox: {problem}\n")
        return 1
    reason = f"The sandbox could not check this call, so it was refused. {problem}"
    Streams().write(1, json.dumps(refusal(agent, reason)).encode() + b"\n")
    return 0


class Pipe:
    """A FIFO, as `ipc` takes a connection."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def recv(self, count: int) -> bytes:
        return os.read(self.descriptor, count)

    def sendall(self, data: bytes) -> None:
        Streams().write(self.descriptor, data)


def collect(ticket: str, report_cwd: bool) -> int:
    """Open a ticket, which lets its call go on, and act as that command. Ending this process cancels it."""
    import select

    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
    try:
        pipe = Pipe(os.open(ticket, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        why = "has been used, or has expired" if isinstance(error, FileNotFoundError) else f"cannot be read ({error})"
        sys.stderr.write(f"sandbox: nothing ran, because this call's ticket {why}. Make the call again.\n")
        return _EXIT_FAULT
    if select.select([pipe.descriptor], [], [], _COLLECT_TIMEOUT)[0]:
        os.set_blocking(pipe.descriptor, True)
        streams = Streams()
        while message := ipc.receive(pipe):
            if message[0] == ipc.EXIT:
                return int(message[1])
            if message[0] == ipc.WRITE and (message[1] != CWD or report_cwd):
                streams.write(*message[1:])
    sys.stderr.write("sandbox: the service ended before this call did. Make the call again.\n")
    return _EXIT_FAULT
