"""A workspace below the top of a project follows the project's policy."""

import itertools
import json
import os
import subprocess

import pytest

from sandbox import Sandbox
from sandbox.errors import PolicyError
from sandbox.places import host_home
from sandbox.policy import PolicyContext, PolicySource
from sandbox.workspace.policy_context import resolver
from tests.installed import SANDBOX
from tests.support import write


def policy_at(folder, **document):
    return write(folder / ".sandbox/policy.yaml", json.dumps(document))


def command_line(folder, *words):
    return subprocess.run([SANDBOX, *words], cwd=folder, capture_output=True, text=True)


def action(folder, command):
    with Sandbox(folder, backend="bubblewrap") as box:
        return box.check("bash", {"command": command}).action


@pytest.fixture
def top(tmp_path):
    folder = tmp_path / "my [1] $project"
    (folder / "src").mkdir(parents=True)
    return folder


def test_a_path_rule_means_the_same_files_as_at_the_top(top):
    patterns = ["a", "a/", "/a", "./a", "src/a", "src/", "src", "**/src/a", "*/a", "src/**", "*", "../b", "/*/b", "a/b"]
    names = [os.path.normpath(top / f / n) for f in ("", "src", "src/src", "..") for n in ("a", "b", "a/b", "c/a/b")]
    for pattern, spared in itertools.product(patterns, ([], ["src/a/b"], ["b"])):
        policy_at(top, deny=[{"edit": pattern, "except": spared}])
        above, below = (PolicySource(folder).current() for folder in (top, top / "src"))
        assert [below.protected(name) and 1 for name in names] == [above.protected(name) and 1 for name in names]


def test_its_rules_bind_the_lanes_of_a_workspace_that_stays_the_subfolder(top, backend):
    policy_at(top, deny=[{"bash": "uname"}, {"read": "src/private"}, {"read": "/notes"}, {"edit": "src/fixed"}])
    for name in ("src/private", "notes"):
        write(top / name, "hidden-marker\n")
    for name in ("src/notes", "src/fixed"):
        write(top / name, "plain\n")
    subprocess.run("git init -q && git add .", shell=True, cwd=top, check=True)
    with Sandbox(top / "src", backend=backend, approver=lambda request: not request.host) as box:
        assert box.workspace == str(top / "src")
        assert box.call("bash", {"command": "uname"}).status == "denied"
        found = box.call("bash", {"command": "grep -rh . . ../note?"}).stdout
        assert found == "plain\nplain\n"
        box.call("bash", {"command": """python3 -c "open('fix' + 'ed', 'w')" """, "direct": True})
    assert (top / "src/fixed").read_text() == "plain\n"


def test_it_loosens_once_trusted_with_paths_from_the_top(top):
    policy_at(
        top,
        allow=[{"bash": "cat", "with": {"files": ["src/.env"]}}, {"bash": "touch"}],
        caches=["/build"],
        exempt=["src/a.key"],
        mounts=["../data"],
        env={"LIBRARY": "$WORKSPACE/lib:$$WORKSPACE"},
    )
    write(top / "src/.env", "A=1\n")
    (top.parent / "data").mkdir()
    source = PolicySource(top / "src")
    assert action(top / "src", "touch a") != "allow"
    assert not source.current().mounts
    assert f"Trusted {top}/.sandbox/policy.yaml" in command_line(top / "src", "trust").stdout
    assert action(top, "touch a") == action(top / "src", "touch a") == "allow"
    policy, folder = source.current(), str(top / "src")
    assert policy.env == {"LIBRARY": f"{top}/lib:$WORKSPACE"}
    assert [mount.path for mount in policy.mounts] == [str(top.parent / "data")]
    assert not policy.is_cache("build/a")
    assert not policy.hidden(
        f"{folder}/a.key", PolicyContext(folder, folder, host_home(), False, resolver(folder), lambda path: False)
    )
    with Sandbox(folder, backend="bubblewrap") as box:
        assert box.call("bash", {"command": "cat .env"}).exit_code == 0
    assert command_line(top / "src", "policy", "test").returncode == 0


def test_only_the_nearest_policy_may_loosen_and_all_of_them_tighten(top):
    policy_at(top, allow=[{"bash": "touch"}], deny=[{"bash": "uname"}])
    command_line(top, "trust")
    policy_at(top / "src", allow=[{"bash": "uname"}])
    command_line(top / "src", "trust")
    assert (action(top / "src", "touch a"), action(top / "src", "uname")) == ("preview", "deny")


def test_a_policy_that_appears_or_breaks_above_counts_from_the_next_call(top):
    source = PolicySource(top / "src")
    assert not source.current().protected(f"{top}/src/a")
    file = policy_at(top, deny=[{"edit": "src/a"}])
    assert source.current().protected(f"{top}/src/a").file == str(file)
    file.write_text("deny: 3")
    with pytest.raises(PolicyError, match=r"policy\.yaml:1"):
        source.current()


def test_the_home_folder_and_folders_like_tmp_are_no_project(top, monkeypatch):
    policy_at(top, deny=[{"bash": "uname"}])
    assert "denied" in command_line(top / "src", "run", "--backend", "bubblewrap", "uname").stderr.lower()
    top.chmod(0o1777)
    assert action(top / "src", "uname") == "allow"
    top.chmod(0o755)
    monkeypatch.setenv("HOME", str(top))
    assert action(top / "src", "uname") == "allow"
