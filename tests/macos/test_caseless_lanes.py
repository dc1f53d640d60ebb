"""Masks on a volume that ignores case. The local engine is taken for one in a virtual machine."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from sandbox import Sandbox, Status
from sandbox.lanes.backends import docker
from tests.lanes.backends.test_images import base_archive
from tests.machine import ROOT
from tests.support import PLATFORM, git, until, write

SECRET = "marker-of-the-test"
SPELLINGS = ".ENV .Env APP/.env app/.ENV Private/a.txt PRIVATE/A.TXT cafe\u0301.txt CAF\u00c9.TXT"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_in_a_private_mount_namespace():
    """The engine that is set up for gVisor is in one. Its default runtime is used."""
    script = """
        docker import "$0" sandbox-tools
        PLATFORM=caseless PYTHONPATH=$PWD/tests/macos "$1" -m pytest -q -p no:cacheprovider "$2" -k no_spelling
    """
    command = [ROOT / "scripts/platform", "gvisor", "bash", "-ec", script, base_archive(), sys.executable, __file__]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout[-8000:] + done.stderr[-2000:]


@pytest.fixture
def project(tmp_path, monkeypatch):
    describe = docker.describe_engine
    monkeypatch.setattr(docker, "describe_engine", lambda path: replace(describe(path), on_this_kernel=False))
    store, point = tmp_path / "store", tmp_path / "volume"
    store.mkdir(), point.mkdir()
    program = [sys.executable, "-I", Path(__file__).with_name("caseless_volume.py"), store, point]
    with subprocess.Popen(program) as server:
        try:
            until(lambda: os.path.ismount(point))
            monkeypatch.setenv("XDG_STATE_HOME", str(point / "state"))
            yield point / "Project"
        finally:
            subprocess.run(["umount", "--lazy", point])
            server.kill()


@pytest.mark.skipif(PLATFORM != "caseless", reason="the test above runs it")
@pytest.mark.timeout(600)
def test_no_spelling_gets_round_a_guard(project, tmp_path):
    for name in (".env", "app/.env", "private/a.txt", "caf\u00e9.txt"):
        write(project / name, f"{SECRET} {name}")
    write(project / "app/main.py", "one\n")
    git(project, "init", "-q")
    assert (project / ".ENV").read_text().startswith(SECRET) and ".env" in os.listdir(project)
    config = (project / ".git/config").read_text()
    write(tmp_path / "policy.yaml", "image: sandbox-tools\ndeny: [{read: private/}, {read: caf\u00e9.txt}]")
    write(project / "names", f"{SPELLINGS} .env.LOCAL".replace(" ", "\n"))
    read_all = "xargs -n 1 rev < names"  # No rule sees these names, and no known secret is masked when reversed.

    def approver(request):
        return (
            not request.verdict.access.files and ".git" not in str([change.path for change in request.changes]).lower()
        )

    with Sandbox(str(project).replace("Project", "PROJECT"), tmp_path / "policy.yaml", approver, "docker") as box:

        def bash(command, **arguments):
            return box.call("bash", {"command": command, **arguments})

        for name in SPELLINGS.split():
            result = box.call("read_file", {"path": name})
            assert result.status is Status.DENIED, result.output

        read = bash(f"{read_all}; cat app/main.py")
        assert read.lane == "read" and read.stdout.endswith("one\n") and SECRET[::-1] not in read.output, read.output

        previewed = bash(f"{read_all}; echo two > APP/MAIN.PY; echo new > New.txt")
        assert previewed.applied and SECRET[::-1] not in previewed.output, previewed.output
        assert (project / "app/main.py").read_text() == "two\n"
        assert bash("cat app/main.py New.txt").stdout == "two\nnew\n"

        renamed = bash("python3 -c \"import os; os.rename('New.txt', 'x'); os.rename('x', 'NEW.txt')\"")
        assert "two spellings" in renamed.output and "New.txt" in os.listdir(project), renamed.output

        refused = bash("python3 -c \"open('.GIT/CONFIG', 'a').write('[core]\\\\nfsmonitor = x')\"")
        assert not refused.applied and "protected" in refused.output, refused.output
        direct = bash("# sandbox: direct\npython3 -c \"open('.git/CONFIG', 'a').write('x')\"")
        assert "case-sensitive volume" in direct.output, direct.output
        assert (project / ".git/config").read_text() == config

        written = box.call("write_file", {"path": "APP/Other.py", "content": "three\n"})
        assert written.status is Status.OK, written.output
        write(project / ".ENV.local", SECRET)
        late = bash(f"{read_all}; cat app/Other.py")
        assert late.stdout.endswith("three\n") and SECRET[::-1] not in late.output, late.output
        for done in (written, previewed):
            undone = box.undo(done.id)
            assert undone.status is Status.OK, undone.output
        assert (project / "app/main.py").read_text() == "one\n" and not (project / "New.txt").exists()
