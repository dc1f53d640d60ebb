import subprocess
import sys

import pytest

import sandbox
from sandbox import Sandbox, SetupError


def run_python(code, **options):
    return subprocess.run([sys.executable, "-c", code], text=True, capture_output=True, **options)


def test_a_first_read_loads_no_heavy_library_that_it_does_not_use(workspace):
    code = "import sys, sandbox\nassert sandbox.Sandbox(backend='bubblewrap').call('list_directory').status == 'ok'"
    loaded = run_python(f"{code}\nprint(*sys.modules)", cwd=workspace, check=True).stdout.split()
    assert {"asyncio", "bashlex", "docker", "tree_sitter"}.isdisjoint(loaded)


def test_each_public_name_loads():
    assert [getattr(sandbox, name).__module__.partition(".")[0] for name in sandbox.__all__] == ["sandbox"] * len(
        sandbox.__all__
    )


def test_an_import_that_fails_names_its_cause():
    failed = run_python("import re; del re.IGNORECASE; from sandbox import Sandbox")
    assert "IGNORECASE" in failed.stderr.splitlines()[-1]


def test_making_a_sandbox_and_checking_a_call_start_no_lane(open_box, monkeypatch):
    started = []
    monkeypatch.setattr("sandbox.lanes.backends.bubblewrap.Bubblewrap.connect", lambda *args: started.append(args))
    assert (open_box().check("bash", {"command": "ls"}).action, started) == ("allow", [])


def test_a_state_folder_that_cannot_be_made_is_named_with_the_remedy(workspace, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with pytest.raises(SetupError, match=r"state folder .*/file/sandbox.*XDG_STATE_HOME"):
        Sandbox(workspace)
