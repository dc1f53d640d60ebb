"""A result as a process's exit code."""

from sandbox.errors import FAILED
from sandbox.model import Ending, Result, Status

KILLED = 137

_CODES = {Status.OK: 0, Status.TIMEOUT: 124, Status.DENIED: 126, Status.PENDING: 126}


def exit_code(result: Result) -> int:
    if result.fault or result.verdict is None:
        return FAILED
    if result.status != Status.ERROR:
        return _CODES[result.status]
    return result.exit_code or (KILLED if result.ending not in (None, Ending.EXIT) else 1)
