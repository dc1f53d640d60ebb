"""Real lanes on a workspace that the test makes. Secrets are harmless markers."""

import os
import subprocess
from functools import cache
from typing import NamedTuple

import pytest

from sandbox.model import NO_ACCESS, Lane, Process
from sandbox.policy import PolicySource
from sandbox.workspace.door import Workspace
from sandbox.workspace.mounts.mount_supervisor import MountSupervisor
from sandbox.workspace.repository import Repository


class Ran(NamedTuple):
    code: int
    out: str
    notes: str
    touched: tuple | None


class Bench:
    def __init__(self, door):
        self.door, self.lanes = door, door.lanes

    def run(self, lane, command, access=NO_ACCESS, keep=False):
        with self.lanes.lease(lane, access) as lease:
            done = lease.run(Process(command, self.lanes.workspace, 60, keep_children=keep))
        return Ran(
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
def home(tmp_path, monkeypatch):
    folder = tmp_path / "home"
    folder.mkdir()
    (folder / ".gitconfig").write_text(
        "[user]\nname = Test User\nemail = test@example.com\n[init]\ndefaultBranch = main\n"
    )
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("PATH", "/usr/local/bin:/usr/bin:/bin")
    for variable in ("PYENV_ROOT", "PYENV_VERSION", "RUSTUP_HOME", "CARGO_HOME", "VIRTUAL_ENV", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(variable, raising=False)
    return folder


@pytest.fixture
def backend():
    """Plans are the same for each backend. A test of how one kind of mount holds is marked `on_each_backend`."""
    return "bubblewrap"


@pytest.fixture
def host(workspace):
    """Runs set-up on the host."""

    def run(script, cwd=workspace):
        return subprocess.run(["bash", "-ec", script], cwd=cwd, check=True, capture_output=True, text=True).stdout

    return run


@pytest.fixture
def repo(workspace, host):
    host("git init -q && echo one > a.txt && git add . && git commit -qm first")
    return workspace


@pytest.fixture
def policy_for(tmp_path):
    @cache
    def load(folder, rules=""):
        file = tmp_path / f"policy-{os.urandom(4).hex()}.yaml"
        file.write_text("extends: default\n" + rules)
        return PolicySource(str(folder), str(file)).current()

    return load


@pytest.fixture
def bench(backend, workspace, policy_for):
    opened = []

    def make(rules="", folder=workspace):
        opened.append(Workspace(str(folder), policy_for(folder, rules), backend))
        return Bench(opened[-1])

    yield make
    for door in opened:
        door.close()


@pytest.fixture
def guard(workspace, policy_for, private_state):
    """A guard with no lanes, for what plans alone can show."""
    opened = []

    def make(rules="", folder=workspace, **more):
        scratch = private_state / "state" / "sandbox" / f"plans-{len(opened)}"
        scratch.mkdir(parents=True)
        opened.append(MountSupervisor(Repository(str(folder)), policy_for(folder, rules), scratch, **more))
        return opened[-1]

    yield make
    for one in opened:
        one.close()
