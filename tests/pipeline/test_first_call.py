import gc
import importlib
import pkgutil
import subprocess
import sys

import pytest

from sandbox import Sandbox, SetupError, lazy

NEVER = [
    *("asyncio", "concurrent", "difflib", "docker", "logging", "pathspec", "tree_sitter", "yaml"),
    *("sandbox.approval.request", "sandbox.changes.store", "sandbox.isolation.network", "sandbox.isolation.views"),
]


@pytest.mark.parametrize(
    ("call", "nor"),
    [
        ("call('bash', {'command': 'cat a'}).status == 'ok'", ["re2"]),
        ("call('read_file', {'path': 'a'}).status == 'ok'", ["bashlex"]),
        ("check('bash', {'command': 'cat a'}).action == 'allow'", ["sqlite3"]),
    ],
)
def test_a_new_process_loads_nothing_heavy_that_its_first_read_does_not_use(workspace, call, nor):
    (workspace / "a").write_text("text\n")
    code = f"import sys, sandbox\nassert sandbox.Sandbox(backend='bubblewrap').{call}\nprint(*sys.modules)"
    for _ in range(2):  # The very first also validates the policy, and puts its text on record.
        loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=workspace).split()
    assert "sandbox.pipeline" in loaded
    assert [name for name in NEVER + nor if name in loaded] == []


@pytest.mark.parametrize("name", ["", ".approval", ".audit", ".changes", ".policy"])
def test_each_name_of_a_lazy_package_loads_and_no_module_takes_its_place(name):
    package = importlib.import_module(f"sandbox{name}")
    assert [public for public in package.__all__ if not hasattr(package, public)] == []
    assert {module.name for module in pkgutil.iter_modules(package.__path__)}.isdisjoint(package.__all__)


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_loading_leaves_the_garbage_collector_as_it_was(switch):
    switch()
    try:
        with pytest.raises(ImportError), lazy.loading():
            importlib.import_module("sandbox.nothing")
        assert gc.isenabled() is (switch is gc.enable)
    finally:
        gc.enable()


def test_making_a_sandbox_and_checking_a_call_start_no_lane(open_box):
    box = open_box()
    assert box.check("bash", {"command": "ls"}).action == "allow"
    assert not box._pipeline.lanes._open


def test_a_state_folder_that_cannot_be_made_is_named_with_the_remedy(workspace, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with pytest.raises(SetupError, match=r"state folder .*/file/sandbox.*XDG_STATE_HOME"):
        Sandbox(workspace)


def test_loading_leaves_frozen_what_the_application_froze():
    code = "import gc; gc.freeze(); from sandbox import Sandbox; assert gc.get_freeze_count() > 1000"
    subprocess.run([sys.executable, "-c", code], check=True)
