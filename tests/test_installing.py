"""Each way of installing gives a command that does the main job from outside the checkout."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
UV = str(Path(sys.executable).with_name("uv"))
COMMIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--quiet"]


def run(*argv, cwd, **options):
    return subprocess.run(
        argv, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, start_new_session=True, **options
    )


def the_systems_python():
    """Most users have that one. Debian 12's is 3.11.2, whose regular expressions differ."""
    recent = run("sh", "-c", "/usr/bin/python3 -c 'import tomllib'", cwd="/").returncode == 0
    return "/usr/bin/python3" if recent else sys.executable


@pytest.fixture
def clone(tmp_path):
    """The files of this checkout as they are now, committed to a repository of their own."""
    folder = tmp_path / "clone"
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "dist", "tests")
    shutil.copytree(ROOT, folder, ignore=unwanted)
    for argv in (["git", "init", "--quiet"], ["git", "add", "."], [*COMMIT, "-m", "First words"]):
        run(*argv, cwd=folder, check=True)
    return folder


def test_the_readmes_first_command_installs_and_runs(clone):
    command = re.search(r"```sh\n(.*)", (clone / "README.md").read_text())[1]
    done = run("bash", "-c", command, cwd=clone)
    assert (done.returncode, done.stdout.split(" ", 1)[-1]) == (0, "First words\n"), done.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_package_does_the_main_job(source, clone, workspace, tmp_path):
    package = f"git+file://{clone}"
    if source == "wheel":
        run(UV, "build", "--quiet", "--python", sys.executable, cwd=clone, check=True)
        (package,) = map(str, clone.glob("dist/*.whl"))
    python = sys.executable if source == "wheel" else the_systems_python()
    run(UV, "venv", "--python", python, "env", cwd=tmp_path, check=True)
    lock = ROOT / "requirements.lock"
    run(UV, "pip", "install", "--python", "env", "--constraint", lock, package, cwd=tmp_path, check=True)
    shutil.rmtree(clone)
    run("git", "init", "--quiet", cwd=workspace, check=True)
    run(*COMMIT, "--allow-empty", "-m", "Begin", cwd=workspace, check=True)

    def sandbox(*argv):
        return run(tmp_path / "env/bin/sandbox", *argv, cwd=workspace)

    assert sandbox("run", "git log --oneline -3 | cat").stdout.endswith(" Begin\n")
    assert sandbox("run", "touch notes.txt").returncode == 126
    assert not (workspace / "notes.txt").exists()
    assert sandbox("run", "--yes", 'su""do ls').returncode == 126
    assert sandbox("run", "--yes", "--timeout", "1", "sleep 30").returncode == 124
    calls = map(json.loads, sandbox("audit", "log", "--json").stdout.splitlines())
    assert [call["status"] for call in calls] == ["ok", "denied", "denied", "timeout"]
    assert sandbox("audit", "report", "-o", tmp_path / "report.html").returncode == 0
