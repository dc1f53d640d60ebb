"""`sandbox check`, `policy`, `init` and `trust`."""

import json
import subprocess

import pytest
import yaml

from tests.support import write


@pytest.fixture
def sandbox(command_line, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    def run(*arguments, stdin="", code=0):
        printed = command_line(*arguments, stdin=stdin)
        assert printed.code == code, printed.err
        return printed

    return run


def verdict(sandbox, command, *options):
    return json.loads(sandbox("check", "--json", *options, command).out)


def test_check_shows_each_part_with_its_effect_and_rule_and_runs_nothing(sandbox, workspace):
    file = write(workspace / ".sandbox/policy.yaml", "deny:\n  - bash: git clean\n    reason: It loses work.\n")
    lines = [line.split() for line in sandbox("check", "ls '\x1b[2J' && git clean -fd").out.splitlines()]
    assert lines[0] == ["deny:", "It", "loses", "work."]
    assert ["allow", "read_only", "ls", "'\\x1b[2J'"] in lines
    assert ["deny", "mutating", "git", "clean", "-fd"] in lines
    assert ["rule", "bash:", "git", "clean", f"({file}:2)"] in lines
    assert verdict(sandbox, "touch made")["effect"] == "mutating"
    assert not (workspace / "made").exists()


def test_check_answers_each_line_of_a_batch_even_after_a_bad_one(sandbox):
    asked = [
        '\ufeff{"command": "ls", "note": 1}\r',
        "",
        "{broken",
        '"sudo ls"',
        "[1]",
        '{"tool": "read_file", "args": {"path": ".env"}}',
        '{"command": "ls", "direct": true}',
    ]
    answers = [json.loads(line) for line in sandbox("check", stdin="\n".join(asked), code=125).out.splitlines()]
    assert [answer.get("action") or answer["line"] for answer in answers] == ["allow", 3, "deny", 5, "deny", "ask"]


def test_a_broken_policy_is_one_message_and_exit_125(sandbox, workspace):
    file = write(workspace / ".sandbox/policy.yaml", "allow: []\ndney: []\n")
    for arguments in (["check", "ls"], ["policy", "show"], ["policy", "test"], ["trust"]):
        assert f"{file}:2: unknown key `dney`. Use `deny`." in sandbox(*arguments, code=125).err


def test_trust_lets_the_workspaces_file_loosen_and_says_how(sandbox, workspace):
    assert "sandbox init" in sandbox("trust", code=125).err
    write(workspace / ".sandbox/policy.yaml", "allow: [{bash: git push}]")
    untrusted = sandbox("check", "git push")
    assert untrusted.out.startswith("ask")
    assert "sandbox trust" in untrusted.err
    assert "allow {bash: git push}" in sandbox("trust").out
    assert verdict(sandbox, "git push")["action"] == "allow"
    sandbox("trust", "--revoke")
    assert verdict(sandbox, "git push")["action"] == "ask"


def test_show_prints_the_merged_policy_with_what_was_ignored(sandbox, workspace):
    file = write(workspace / ".sandbox/policy.yaml", "deny: [{bash: 'yes'}]\nallow: [{bash: make}]")
    text = sandbox("policy", "show", "--policy", "accept-edits").out
    merged = yaml.safe_load(text)
    assert {"bash": "yes"} in merged["deny"]
    assert "sudo" in [rule.get("bash") for rule in merged["deny"]]
    assert merged["allow"] == [{"edit": "**"}]
    assert f"{file}:2: allow" in text


def test_test_reports_failed_examples_and_dead_rules_together(sandbox, workspace):
    assert "0 rules can never match" in sandbox("policy", "test").out
    text = "allow:\n  - bash: sudo make\ndeny:\n  - bash: rm\n    examples: {match: [rm a, mv a b]}\n"
    file = write(workspace / ".sandbox/policy.yaml", text)
    lines = sandbox("policy", "test", code=1).out.splitlines()
    assert lines[0].startswith(f"{file}:5: `bash: rm` does not match its example `mv a b`")
    assert lines[1].startswith(f"{file}:2: `bash: sudo make` can never match")


def test_import_prints_a_policy_that_works_and_lists_the_rest(sandbox, workspace):
    assert "Name the settings file" in sandbox("policy", "import", code=125).err
    write(workspace / ".claude/settings.json", '{"permissions": {"allow": ["Bash(git commit:*)", "WebSearch"]}}')
    write(workspace / ".claude/settings.local.json", '{"permissions": {"deny": ["Read(./notes)"]}}')
    done = sandbox("policy", "import")
    assert "Not carried over: allow: WebSearch" in done.err
    file = write(workspace / "imported.yaml", done.out)
    answers = sandbox("check", "--policy", str(file), stdin='"git commit -m x"\n"cat notes"').out.splitlines()
    assert [json.loads(answer)["action"] for answer in answers] == ["allow", "deny"]


def test_init_proposes_rules_that_work_once_trusted_and_never_overwrites(sandbox, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    subprocess.run(["git", "-C", workspace, "remote", "add", "origin", "git@git.example.com:a/b.git"], check=True)
    write(workspace / ".env", "DATABASE_URL=postgres://app:marker-value@localhost:5433/app\n")
    write(workspace / "tests/test_a.py", "def test_a(): pass")
    said = sandbox("init").out
    text = (workspace / ".sandbox/policy.yaml").read_text()
    assert "marker-value" not in said + text
    assert "already exists" in sandbox("init", code=125).err
    sandbox("policy", "test")
    sandbox("trust")
    access = verdict(sandbox, "python3 -m pytest -q")["access"]
    assert (access["files"], access["ports"]) == ([str(workspace / ".env")], [5433])
    assert verdict(sandbox, "git push")["access"]["ssh_agent"]
