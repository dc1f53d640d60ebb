"""Keeps all that an agent wrote, and all that its commands print, out of a pod's own log.

Whoever may read `kubectl logs` need not be allowed to see a sandbox. An exception's text can quote a command, and any
library or child may print. So the standard streams are cut off, and the log gets only where a fault happened.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
import traceback
from types import TracebackType

OWN_LOGGER = "sandbox.fleet"
"""Its messages are shown whole. They must hold nothing that came from a sandbox."""


def silence_output() -> None:
    """From now on, for the whole process."""
    sys.stdout.flush()
    sys.stderr.flush()
    handler = logging.StreamHandler(os.fdopen(os.dup(sys.stderr.fileno()), "w"))
    handler.setFormatter(_WithoutText())
    with open(os.devnull, "wb") as nowhere:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(nowhere.fileno(), stream.fileno())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("uvicorn").handlers = [handler]
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda fault: _log_uncaught(fault.exc_type, fault.exc_value, fault.exc_traceback)


def _log_uncaught(kind: type[BaseException], error: BaseException | None, frames: TracebackType | None) -> None:
    logging.getLogger(OWN_LOGGER).error("An exception was not caught.", exc_info=(kind, error or kind(), frames))


class _WithoutText(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        place = f"A {record.levelname.lower()} from {record.pathname}:{record.lineno}. Its text is not shown."
        lines = [f"sandbox: {record.getMessage() if record.name == OWN_LOGGER else place}\n"]
        if record.exc_info and (kind := record.exc_info[0]):
            lines += [*traceback.format_tb(record.exc_info[2]), kind.__qualname__]
        return "".join(lines).rstrip()
