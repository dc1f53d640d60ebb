"""Calls that an agent never comes back for."""

import os
import threading
from contextlib import ExitStack

from sandbox.cancel import Cancel
from sandbox.integrations.hooks.open_calls import MAX_OPEN, OpenCall, OpenCalls
from sandbox.integrations.hooks.tickets import Ticket
from tests.support import until


def test_they_hold_no_thread_never_run_and_are_bounded(private_state):
    calls, ran, ended = OpenCalls(), [], []
    threads, descriptors = threading.active_count(), len(os.listdir("/proc/self/fd"))

    def add(number, expiry):
        ticket = Ticket(Cancel())

        def dropped(status, why):
            ticket.revoke()
            ended.append(number)

        calls.add(OpenCall("session", {str(number)}, ExitStack(), dropped, dropped), expiry)
        ticket.issue(lambda: ran.append(number))

    for number in range(MAX_OPEN + 2):
        add(number, 3600)
    assert threading.active_count() <= threads + 2
    assert ended == [0, 1]
    add("brief", 0.2)
    until(lambda: "brief" in ended)
    calls.abandon(calls.find("session"), "error", "")
    assert (len(ended), ran) == (MAX_OPEN + 3, [])
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 1
    assert os.listdir(private_state / "state/sandbox/tickets") == []
