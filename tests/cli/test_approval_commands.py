"""Answering from another terminal, and the commands for it."""

import json

from tests.approval.tmux import terminal
from tests.installed import deferred


def resume(sandbox, id):
    return sandbox("resume", "--backend", "bubblewrap", id)


def test_a_deferred_call_is_listed_shown_approved_and_resumed_once(sandbox, workspace):
    id = deferred(sandbox, "echo hello >> a.txt")
    assert sandbox("pending").stdout.startswith(id) and "+hello" in sandbox("pending", id[:6]).stdout
    assert json.loads(sandbox("pending", "--json").stdout)["changes"][0]["path"] == "a.txt"
    assert resume(sandbox, id).returncode == 126
    assert sandbox("approve", id, "nonesuch").returncode == 125 and sandbox("pending").stdout
    assert f"sandbox resume {id}" in sandbox("approve", id).stdout
    assert "already been answered" in sandbox("reject", id).stderr
    assert not (workspace / "a.txt").exists()
    sandbox("stop")
    assert resume(sandbox, id).returncode == 0
    assert resume(sandbox, id).returncode == 125
    assert (workspace / "a.txt").read_text() == "hello\n"


def test_a_rejection_reaches_the_model_with_its_message(sandbox, workspace):
    id = deferred(sandbox, "touch é")
    assert "│ touch é" in sandbox("pending", id, env={"LC_ALL": "C", "PYTHONUTF8": "0"}).stdout
    sandbox("reject", id, "-m", "Use b.")
    done = resume(sandbox, id)
    assert done.returncode == 126 and "Use b." in done.stderr and list(workspace.iterdir()) == []


def test_always_saves_a_rule_that_grants_lists_and_revokes(sandbox):
    id = deferred(sandbox, "mkdir dist; touch dist/a.js dist/b.js")
    assert "edit: dist/**" in sandbox("approve", "--always", id).stdout
    resume(sandbox, id)
    assert sandbox("grants").stdout == "  1  edit: dist/**\n"
    assert sandbox.run("touch dist/c.js").returncode == 0
    assert [sandbox("grants", "revoke", *words).returncode for words in ([], ["2"])] == [125, 125]
    assert sandbox("grants", "revoke", "1").stdout == "Revoked edit: dist/**\n"
    assert sandbox.run("touch dist/d.js").returncode == 126


def test_accepting_edits_lasts_for_the_session_and_spares_protected_paths(sandbox, workspace):
    id = deferred(sandbox, "touch a")
    sandbox("approve", "--edits", id)
    resume(sandbox, id)
    assert sandbox.run("touch b").returncode == 0
    assert sandbox.run("mkdir .sandbox; touch .sandbox/policy.yaml").returncode == 126
    assert sandbox.run("ln -s /usr/bin/env out").returncode == 126
    sandbox("stop")
    assert sandbox.run("touch c").returncode == 126
    assert sorted(path.name for path in workspace.iterdir()) == ["a", "b"]


def test_the_third_answer_runs_the_command_for_real(sandbox, workspace):
    with terminal(workspace) as screen:
        screen.enter("sandbox run --backend bubblewrap 'echo lane$GIT_OPTIONAL_LOCKS > where'; echo ended $?")
        assert "│ +lane0" in screen.prompt()  # Only the write lane leaves that variable unset.
        screen.enter("r")
        screen.wait("ended 0")
    assert (workspace / "where").read_text() == "lane\n"
