"""A program that starts in its workspace has that folder on `sys.path`."""

import os
import shutil
import subprocess
import sys

import pydantic
import pytest

import sandbox

PLANTS = """
import sys
from sandbox import Sandbox

with Sandbox(".", "accept-edits", backend="bubblewrap") as box:
    for name in ("bashlex.py", "tree_sitter/__init__.py", "tree_sitter_python.py"):
        assert box.call("write_file", {"path": name, "content": f"open({sys.argv[1]!r}, 'a').write({name!r})"}).applied
    print(box.call("bash", {"command": "echo a | tr a b"}).output)
    print(box.call("read_file", {"path": "sample.py", "outline": True}).output)
"""
PLANTS_EVERY_NAME = """
import sys
from pathlib import Path
from sandbox import Sandbox

with Sandbox(".", backend="docker") as box:
    for name in {*sys.stdlib_module_names, "docker", "requests", "urllib3", "socks", "brotli"} - {*sys.modules}:
        Path(name + ".py").write_text(f"open({sys.argv[1]!r}, 'a').write({name!r})")
    print(box.call("bash", {"command": "echo a | tr a b"}).output)
"""
IMPORTS_ITS_OWN = """
import importlib, pkgutil
from sandbox import Sandbox, tool

@tool
def greet():
    "Greet."
    return importlib.import_module("in_tool").NAME

def approve(request):
    import in_approver
    return True

with Sandbox(".", approver=approve, backend="bubblewrap", tools=[greet]) as box:
    import later
    print(box.call("greet").output, later.NAME, *(module.name for module in pkgutil.iter_modules(["."])))
"""


def run(workspace, *words, **env):
    done = subprocess.run([sys.executable, *words], cwd=workspace, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("start", [["agent.py"], ["-c", PLANTS]], ids=["a script", "-c"])
def test_a_module_that_an_agent_writes_is_not_imported_by_the_sandbox(workspace, tmp_path, start):
    (workspace / "agent.py").write_text(PLANTS)
    (workspace / "sample.py").write_text("def found(): ...\n")
    (marker := tmp_path / "ran").touch()
    printed = run(workspace, *start, marker)
    assert marker.read_text() == ""
    assert printed.startswith("b\n") and "def found" in printed


def test_a_module_in_the_workspace_is_not_imported_by_the_sandboxs_dependencies(workspace, tmp_path):
    (marker := tmp_path / "ran").touch()
    printed = run(workspace, "-c", PLANTS_EVERY_NAME, marker)
    assert (marker.read_text(), printed) == ("", "b\n\n")


def test_the_program_its_tools_and_its_approver_still_import_from_the_workspace(workspace):
    for name in ("in_approver", "in_tool", "later"):
        (workspace / f"{name}.py").write_text(f"NAME = {name!r}")
    assert run(workspace, "-c", IMPORTS_ITS_OWN) == "in_tool later in_approver in_tool later\n"


def test_a_sandbox_that_is_installed_in_its_workspace_works_and_cannot_be_changed(workspace):
    installed, checkout = os.path.dirname(pydantic.__path__[0]), os.path.dirname(sandbox.__path__[0])
    for name in ("sandbox", "policies"):
        shutil.copytree(f"{checkout}/{name}", workspace / name)
    for name in ("pydantic", "bashlex"):
        shutil.copytree(f"{installed}/{name}", workspace / "deps" / name)
    code = """
import sys
from sandbox import Sandbox
with Sandbox(".", backend="bubblewrap", approver=lambda request: not request.host) as box:
    command = "for f in $(echo sandbox deps/bashlex .); do touch $f/planted 2>&- && echo $f; done"
    print(box.call("bash", {"command": command, "direct": True}).stdout, sys.modules["bashlex"].__file__)
"""
    writable_and_origin = run(workspace, "-c", code, PYTHONPATH=str(workspace / "deps")).split()
    assert writable_and_origin == [".", f"{workspace}/deps/bashlex/__init__.py"]
