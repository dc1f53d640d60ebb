"""What every backend must do. Each test runs on each real backend; `../test_ordinary_user.py` repeats some."""

import os
import subprocess
import time
from pathlib import Path

import pytest
import yaml

from sandbox.lanes.backends import docker
from sandbox.model import NO_ACCESS, Lane, Process
from sandbox.policy import PolicySource
from sandbox.workspace.door import Workspace
from tests.support import GUEST, GVISOR, beside_the_engine, in_every_lane, until


class LaneDriver:
    """A sandbox's lanes, without the pipeline in front of them."""

    def __init__(self, workspace, backend, **limits):
        self.workspace, self.backend = Path(workspace), backend
        self.door = Workspace(str(workspace), self.policy(**limits), backend)
        self.lanes, self.jobs = self.door.lanes, self.door.lanes.jobs
        self.notes = ()

    def policy(self, **limits):
        file = self.workspace.parent / f"policy-{os.urandom(4).hex()}.yaml"
        file.write_text(yaml.safe_dump({"extends": "default", "limits": limits}))
        return PolicySource(str(self.workspace), file).current()

    def process(self, command, timeout=60, cwd=None, **options):
        return Process(command, cwd or str(self.workspace), timeout, **options)

    def run(self, command, lane=Lane.READ, access=NO_ACCESS, **options):
        with self.lanes.lease(lane, access) as lease:
            finished = lease.run(self.process(command, **options))
        self.notes = tuple(note.worded() for note in lease.notes)
        return finished

    def write(self, command, **options):
        return self.run(command, Lane.WRITE, keep_children=True, **options)

    def say(self, command, lane=Lane.READ, **options):
        """The output of a command that must succeed."""
        finished = self.run(command, lane, **options)
        assert (finished.ending, finished.exit_code) == ("exit", 0), finished
        return finished.stdout.head.decode().strip()

    def start(self, command, access=NO_ACCESS):
        with self.lanes.lease(Lane.WRITE, access) as lease:
            return lease.start(self.process(command)).id

    def read_until(self, job, wanted):
        """A job's output, up to these bytes."""
        seen = bytearray()

        def arrived():
            seen.extend(self.jobs.output(job, 1, 30_000)[1].head)
            return wanted in seen

        until(arrived)
        return bytes(seen)

    def runner_pid(self, lane=Lane.READ):
        """The number, beside the engine, of the lane's first process. Under gVisor it is that of the lane's kernel."""
        if GVISOR:
            mark = self.say("mktemp -p /dev/shm", lane)
            (container,) = (name for name, words in in_every_lane(f"rm -v {mark}").items() if words)
            return int(self.docker("inspect", "--format", "{{.State.Pid}}", container)[0])
        namespace = self.say("readlink /proc/self/ns/pid", lane)
        if GUEST:
            is_ours = f"[ $(readlink /proc/$pid/ns/pid) = '{namespace}' ]"
            return int(*beside_the_engine(f"for pid in $(pgrep python); do {is_ours} && echo $pid; done"))
        for pid in filter(str.isdigit, os.listdir("/proc")):
            try:
                if os.readlink(f"/proc/{pid}/ns/pid") == namespace:
                    status = Path(f"/proc/{pid}/status").read_text()
                    numbers = dict(line.split(":", 1) for line in status.splitlines())
                    return int(pid if numbers["NSpid"].split()[-1] == "1" else numbers["PPid"])
            except OSError:
                continue
        time.sleep(0.05)  # an ordinary user may look only at the waiting shell, which was not there yet
        return self.runner_pid(lane)

    @property
    def on_podman(self):
        return "Podman" in self.lanes.backend.version

    @staticmethod
    def docker(*arguments):
        engine = ("--host", f"unix://{docker.find_socket()}")
        return subprocess.run(
            ["docker", *engine, *arguments], capture_output=True, text=True, check=True
        ).stdout.split()


@pytest.fixture(scope="session")
def shared_drivers(tmp_path_factory):
    drivers = {}

    def get(backend, **limits):
        key = (backend, *limits.items())
        if key not in drivers:
            workspace = tmp_path_factory.mktemp("shared") / "project"
            workspace.mkdir()
            drivers[key] = LaneDriver(workspace, backend, **limits)
        return drivers[key]

    yield get
    for driver in drivers.values():
        driver.door.close()


@pytest.fixture
def driver(shared_drivers, backend):
    """Warm lanes that tests share."""
    driver = shared_drivers(backend)
    yield driver
    driver.jobs.stop_all([job.id for job in driver.jobs.all()])


@pytest.fixture
def new_driver(workspace, backend):
    """Makes lanes of the test's own."""
    drivers = []

    def make(**limits):
        drivers.append(LaneDriver(workspace, backend, **limits))
        return drivers[-1]

    yield make
    for driver in drivers:
        driver.door.close()
