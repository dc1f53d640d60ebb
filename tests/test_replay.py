"""Replay and suggest, on calls that a real sandbox made."""

import shutil

import pytest

from sandbox import Sandbox, tool
from tests.support import bash, git


@pytest.fixture(autouse=True)
def repository(workspace):
    git(workspace, "init", "-q")


@pytest.fixture
def policy(tmp_path):
    def write(text, name="policy.yaml"):
        (tmp_path / name).write_text(f"extends: default\n{text}")
        return tmp_path / name

    return write


@tool(read_only=True, needs_approval=True)
def weather(city: str) -> str:
    """Tell the weather."""
    return "fine"


def test_replay_shows_what_a_policy_would_change_and_counts_redacted_calls_apart(audit, workspace, policy):
    with Sandbox(workspace, approver=lambda request: True, tools=[weather]) as box:
        (workspace / "build.sh").write_text("touch a.lock")
        for command in ("ls", "echo hi", "sudo ls", "sh build.sh", "PASSWORD=opensesame ls", "ls #" + "a " * 40_000):
            bash(box, command)
        box.call("write_file", {"path": "docs/a.md", "content": "password=opensesame\n" * 1000})
        box.call("weather", {"city": "Oslo"})
        box.call("nope", {})
        box.undo()

    (same,) = audit("replay", "--policy", "default", "--json").objects[-1:]
    assert same["summary"] == {"unchanged": 6, "changed": 0, "uncertain": 2, "skipped": 2, "shifts": {}}

    new = policy("allow:\n  - edit: docs/**\ndeny:\n  - bash: ls\n  - edit: '*.lock'\n  - tool: weather\n")
    *differences, last = audit("replay", "--policy", new, "--json").objects
    assert [(d["tool"], d["about"], d["before"], d["after"], d["rule"]) for d in differences if d["certain"]] == [
        ("bash", "call", "allow", "deny", "bash: ls"),
        ("bash", "changes", "ask", "deny", "edit: *.lock"),
        ("write_file", "call", "preview", "allow", "edit: docs/**"),
        ("weather", "call", "ask", "deny", "tool: weather"),
    ]
    assert (last["summary"]["changed"], last["summary"]["uncertain"]) == (4, 2)
    assert "4 verdicts would change" in audit("replay", "--policy", new).out


def test_calls_from_another_machines_workspace_are_judged_as_if_made_here(audit, tmp_path, policy):
    other = tmp_path / "laptop"
    (other / "private").mkdir(parents=True)
    with Sandbox(other) as box:
        box.call("read_file", {"path": str(other / "private/a.txt")})
    audit("export", "--workspace", other, tmp_path / "laptop.audit")
    new = policy("deny:\n  - read: private/**\n")
    difference, _ = audit("replay", "--from", tmp_path / "laptop.audit", "--policy", new, "--json").objects
    assert (difference["before"], difference["after"], difference["rule"]) == ("allow", "deny", "read: private/**")


def test_suggested_rules_save_the_prompts_that_they_claim(audit, workspace, policy):
    asked = []

    def approve(request):
        asked.append(request)
        return "declined" not in str(request.args)

    def work(box, round):
        for number in range(3):
            bash(box, f"mkdir -p dist && touch dist/{round}{number}.js dist/{round}{number}.css")
            bash(box, "git add .")
            bash(box, f"git commit -m {round}{number}")
            bash(box, f"touch notes/{round}{number} notes/{round}{number}b")
        bash(box, f"touch notes/{round}-declined")
        bash(box, f"touch once-{round}")

    (workspace / "notes").mkdir()
    git(workspace, "config", "user.name", "test")
    git(workspace, "config", "user.email", "test@example.com")
    with Sandbox(workspace, approver=approve, backend="bubblewrap") as box:
        work(box, "a")
    assert len(asked) == 14
    found = [(each["rules"], each["prompts_saved"]) for each in audit("suggest", "--json").objects]
    assert found == [
        ([{"edit": "dist/**"}], 3),
        ([{"bash": "git add", "only": ["git"]}], 3),
        ([{"bash": "git commit", "only": ["git"], "except": ["git commit --amend"]}], 3),
    ]

    adopted = policy(audit("suggest").out)
    asked.clear()
    with Sandbox(workspace, policy=adopted, approver=approve, backend="bubblewrap") as box:
        work(box, "b")
    assert len(asked) == 14 - 9
    assert audit("suggest", "--policy", adopted, "--json").objects == []


def test_no_rule_is_suggested_that_allows_a_declined_call_which_held_a_secret(audit, workspace):
    git(workspace, "config", "user.name", "test")
    git(workspace, "config", "user.email", "test@example.com")
    with Sandbox(workspace, approver=lambda request: "PASSWORD" not in request.command, backend="bubblewrap") as box:
        for message in ("one", "two"):
            bash(box, f"git commit --allow-empty -m {message}")
        assert len(audit("suggest", "--json").objects) == 1
        bash(box, "git commit --allow-empty -m PASSWORD=opensesame")
    assert audit("suggest", "--json").objects == []


def test_replay_knows_what_git_on_the_host_would_run(audit, workspace):
    git(workspace, "config", "core.hooksPath", "tools")
    with Sandbox(workspace, "accept-edits", backend="bubblewrap") as box:
        assert box.call("write_file", {"path": "tools/pre-commit", "content": "marker"}).status == "denied"
    (only,) = audit("replay", "--policy", "accept-edits", "--json").objects
    assert only["summary"]["unchanged"] == 1


def test_replay_agrees_with_a_read_of_several_files_of_which_one_is_hidden(audit, workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (workspace / "a.txt").write_text("marker\n")
    with Sandbox(workspace, backend="bubblewrap") as box:
        assert box.call("read_file", {"paths": ["a.txt", str(tmp_path / "home/.ssh/marker")]}).verdict.action == "allow"
    (only,) = audit("replay", "--policy", "default", "--json").objects
    assert only["summary"]["unchanged"] == 1


def test_replay_needs_no_backend(audit, workspace, tmp_path, monkeypatch):
    with Sandbox(workspace, backend="bubblewrap") as box:
        for command in ("git push origin main", "touch a", "cat /usr/bin/env /opt/none"):
            bash(box, command)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    (only,) = audit("replay", "--policy", "default", "--json").objects
    assert only["summary"]["unchanged"] == 3
