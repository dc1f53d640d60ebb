"""Real lanes on a workspace that the test makes. Secrets are harmless markers."""

from typing import NamedTuple

import pytest

from sandbox.model import NO_ACCESS, Lane, Process
from sandbox.workspace.door import Workspace


class LaneOutput(NamedTuple):
    code: int
    out: str
    notes: str
    touched: tuple | None


class Lanes:
    def __init__(self, door):
        self.door, self.lanes = door, door.lanes

    def run(self, lane, command, access=NO_ACCESS, keep=False):
        with self.lanes.lease(lane, access) as lease:
            done = lease.run(Process(command, self.lanes.workspace, 60, keep_children=keep))
        return LaneOutput(
            done.exit_code,
            (done.stdout.head + done.stderr.head).decode(),
            "\n".join(note.worded() for note in lease.notes),
            lease.touched,
        )

    def read(self, command, access=NO_ACCESS):
        return self.run(Lane.READ, command, access)

    def write(self, command, access=NO_ACCESS, keep=False):
        return self.run(Lane.WRITE, command, access, keep)


@pytest.fixture(autouse=True)
def _in_a_home_of_its_own(home):
    pass


@pytest.fixture
def backend():
    """Plans are the same for each backend. A test of how one kind of mount holds is marked `on_each_backend`."""
    return "bubblewrap"


@pytest.fixture
def open_lanes(backend, workspace, policy_for):
    opened = []

    def make(rules="", folder=workspace):
        opened.append(Workspace(str(folder), policy_for(folder, rules), backend))
        return Lanes(opened[-1])

    yield make
    for door in opened:
        door.close()
