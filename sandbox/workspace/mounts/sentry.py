"""The thread that lets a guard act on a change as it happens, without waiting for the next call."""

import select
import threading
import time
import weakref
from collections.abc import Callable

Patrol = Callable[[bool], int | None]
"""Hears whether its descriptor woke it. Returns the one to wait on next, -1 for none, or None to stop."""

_ROUND = 0.25
"""Seconds between looks at whether jobs still run, and at folders that inotify does not cover."""
_BATCH = 0.002
"""Seconds for which events may gather after each look, so that a build does not keep us busy."""


def post_sentry(patrol: Patrol) -> None:
    """`patrol` is a bound method. The thread does not keep its object alive."""
    threading.Thread(target=_repeat, args=[weakref.WeakMethod(patrol)], name="sandbox-sentry", daemon=True).start()


def _repeat(patrol: Callable[[], Patrol | None]) -> None:
    woken = False
    while (look := patrol()) and (descriptor := look(woken)) is not None:
        del look
        time.sleep(_BATCH)
        waiting = select.poll()
        if descriptor >= 0:
            waiting.register(descriptor, select.POLLIN)
        woken = bool(waiting.poll(_ROUND * 1000))
