"""A home folder, a repository and a policy that the test makes, and mount plans for them."""

import os
import subprocess
from functools import cache

import pytest

from sandbox.policy import PolicySource
from sandbox.workspace.mounts.mount_supervisor import MountSupervisor
from sandbox.workspace.repository import Repository
from sandbox.workspace.tmp import Tmp


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Stands in for the user's, so that none of their settings or tools shape a test."""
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
def host(workspace, home):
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
def open_supervisor(workspace, policy_for, private_state, home):
    """A mount supervisor with no lanes, for what plans alone can show."""
    opened = []

    def make(rules="", folder=workspace, jobs_running=lambda: False):
        scratch = private_state / "state" / "sandbox" / f"plans-{len(opened)}"
        scratch.mkdir(parents=True)
        tmp = Tmp.create(scratch, jobs_running)
        opened.append(MountSupervisor(Repository(str(folder)), policy_for(folder, rules), scratch, tmp, jobs_running))
        return opened[-1]

    yield make
    for one in opened:
        one.close()
