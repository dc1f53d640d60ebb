"""Lanes on a volume that ignores case, and with /tmp as a link. The local engine is taken for a guest's."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from sandbox import Sandbox, Status
from sandbox.lanes.backends import docker
from tests.images import base_archive
from tests.machine import ROOT
from tests.support import PLATFORM, git, until, write

SECRET = "marker-of-the-test"
SPELLINGS = ".ENV .Env APP/.env app/.ENV Private/a.txt PRIVATE/A.TXT cafe\u0301.txt CAF\u00c9.TXT"
on_the_imitation = pytest.mark.skipif(PLATFORM != "macos", reason="the first test runs it")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_on_the_imitation_of_macos():
    script = """
        docker import "$0" sandbox-tools
        PYTHONPATH=$PWD/tests/macos "$1" -m pytest -q --tb=short -p no:cacheprovider "$2"
    """
    command = [ROOT / "scripts/platform", "macos", "bash", "-ec", script, base_archive(), sys.executable, __file__]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "2 passed" in done.stdout, done.stdout[-8000:] + done.stderr[-2000:]


@pytest.fixture
def as_if_in_a_guest(monkeypatch):
    describe = docker.describe_engine
    monkeypatch.setattr(docker, "describe_engine", lambda path: replace(describe(path), on_this_kernel=False))


@pytest.fixture
def project(as_if_in_a_guest, tmp_path, monkeypatch):
    # These walk many folders of our own, which takes minutes on this file system, and has nothing to do with case.
    for walk in ("cache_layers.CacheLayers.after_command", "cache_layers.CacheLayers.prune", "scratch.Quota.used"):
        monkeypatch.setattr(f"sandbox.lanes.{walk}", lambda *_, **__: 0)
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


@on_the_imitation
@pytest.mark.timeout(600)
def test_tmp_is_the_sandboxs_own_and_a_project_may_be_named_through_a_link(as_if_in_a_guest, tmp_path, monkeypatch):
    assert os.readlink("/tmp") == "private/tmp" and str(tmp_path).startswith("/private/")
    linked = Path(str(tmp_path).removeprefix("/private"))
    monkeypatch.setenv("XDG_STATE_HOME", str(linked / "state"))
    write(linked / "project/.env", SECRET), write(linked / "project/a", "one\n")
    asked = []
    with Sandbox(
        linked / "project", "default", lambda request: not asked.append(request.verdict.reason), "docker"
    ) as box:
        results = [
            box.call("write_file", {"path": "/tmp/note", "content": "two\n"}),
            box.call("bash", {"command": "cat /tmp/note a; echo three >/tmp/other; grep -c ^root: /etc/passwd"}),
            box.call("read_file", {"path": "/tmp/other"}),
            box.call("read_file", {"path": f"{linked}/project/a"}),
            box.call("bash", {"command": f"cat {tmp_path}/project/a"}),
        ]
        assert ([result.status for result in results], asked) == ([Status.OK] * 5, []), (asked, results[-1].output)
        assert results[1].stdout == "two\none\n1\n" and "three" in results[2].output and results[4].stdout == "one\n"
        assert box.call("read_file", {"path": f"{linked}/project/.env"}).status is Status.DENIED
    assert not os.path.lexists("/tmp/note")


@on_the_imitation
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
        direct = bash(f"{read_all}; echo 1 >made; python3 -c \"open('.git/CONFIG', 'a').write('x')\"", direct=True)
        assert direct.applied and "was not kept" in direct.output and SECRET[::-1] not in direct.output, direct.output
        assert (project / "made").exists() and box.undo().status is Status.OK and not (project / "made").exists()
        assert (project / ".git/config").read_text() == config

        written = box.call("write_file", {"path": "APP/Other.py", "content": "three\n"})
        assert written.status is Status.OK, written.output
        write(project / "go", "")
        script = f"cat go; echo up; until [ -s go ]; do sleep 0.1; done; {read_all} >seen; cat go >>seen"
        job = bash(script, background=True).job
        until(lambda: "up" in box.call("job_output", {"job": job, "wait": 1}).stdout)
        os.replace(write(project / "draft", "later\n"), project / "go")
        until(lambda: "exited" in box.call("job_output", {"job": job, "wait": 1}).output)
        assert (project / "seen").read_text() == "later\n"
        # A read that the save interrupts gets ENOENT from libfuse. Those after it get ESTALE, as on a real share.
        script = "cat go; until cat go 2>&1 | grep Stale; do sleep 0.1; done"
        save = lambda *_: os.replace(write(project / "draft", "again\n"), project / "go")  # noqa: E731
        assert "its view lost it" in box.call("bash", {"command": script, "direct": True}, on_output=save).output
        write(project / ".ENV.local", SECRET)
        late = bash(f"{read_all}; cat app/Other.py")
        assert late.stdout.endswith("three\n") and SECRET[::-1] not in late.output, late.output
        for done in (written, previewed):
            undone = box.undo(done.id)
            assert undone.status is Status.OK, undone.output
        assert (project / "app/main.py").read_text() == "one\n" and not (project / "New.txt").exists()
