"""Waiting for something that another thread or process does."""

import time


def until(condition, describe=lambda: "", timeout=60):
    """The condition's first true value. `describe` gives what to show if it never has one."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting\n{describe()}"
        time.sleep(0.02)
    return value
