"""The agents' own file tools, which run on the host."""

import os
import subprocess
from pathlib import Path

import pytest

from sandbox.approval import Answer, Pending
from sandbox.cli.commands import run
from tests.integrations.hooks.conftest import SANDBOX


def patch(*lines):
    return {"command": "\n".join(["*** Begin Patch", *lines, "*** End Patch"])}


def reading(agent, path):
    tool, key = {"claude-code": ("Read", "file_path"), "codex": ("view_image", "path")}.get(
        agent.name, ("read_file", "file_path")
    )
    return agent.before(tool, {key: str(path)})


def writing(agent, path):
    if agent.name == "codex":
        return agent.before("apply_patch", patch(f"*** Add File: {path}", "+new"))
    tool = "write_file" if agent.name == "gemini" else "Write"
    return agent.before(tool, {"file_path": str(path), "content": "new\n"})


def test_a_hidden_file_cannot_be_read_under_any_name(agents, project):
    (project / "link").symlink_to(".env")
    (project / "hard").hardlink_to(project / ".env")
    (project / "src/deep").mkdir()
    (project / "deep").symlink_to("src/deep")
    (project.parent / "in-tmp").symlink_to(project / ".env")
    for agent in agents:
        for path in (".env", "link", "hard", "deep/../.env", "deep/../../.env", project.parent / "in-tmp", "~/.ssh/id"):
            assert "hidden" in reading(agent, path).reason, (agent.name, path)
        assert reading(agent, "/proc/self/environ").decision == "deny"
        assert reading(agent, "\udc80").decision == "deny"
        assert reading(agent, "src/app.py").decision in ("allow", "pass")


def test_edits_follow_the_path_rules(agents, project):
    (project / "src/out").symlink_to("/var/empty-of-ours")
    for agent in agents:
        agent.policy("allow: [{edit: src/**}]\ndeny: [{edit: src/frozen.py}]")
        assert writing(agent, "src/new.py").decision in ("allow", "pass")
        for path, cause in [("src/frozen.py", "protected"), (".env", "hidden"), ("src/out", "outside the workspace")]:
            assert cause in writing(agent, path).reason


def test_the_post_tool_hook_completes_the_record_and_says_that_nothing_was_observed(agent):
    agent.options += ["--policy", "accept-edits"]
    answer = writing(agent, "new.txt")
    assert agent.records()[0]["status"] != "ok"
    agent.after(answer)
    (record,) = agent.records()
    assert (record["status"], record["lane"], record["changed_paths"]) == ("ok", None, None)
    assert record["args"]["path"] == "new.txt"


def test_claude_code_asks_about_an_edit_and_its_answer_is_recorded(claude):
    accepted, declined = writing(claude, "one.txt"), writing(claude, ".git/hooks/pre-commit")
    assert (accepted.decision, declined.decision) == ("ask", "ask")
    assert "protected" in declined.reason
    claude.after(accepted)
    claude.tell(claude.common | {"hook_event_name": "PostToolBatch", "tool_calls": [accepted.event, declined.event]})
    assert [(record["status"], len(record["approvals"])) for record in claude.records()] == [("ok", 1), ("denied", 0)]


def test_a_person_sees_every_file_of_a_patch(codex, project):
    (project / "old.txt").write_text("gone\n")
    lines = ["*** Add File: a.txt", "+a", "  *** Delete File: old.txt \r", "*** Update File: src/app.py"]
    hook = codex.start(codex.event("apply_patch", patch(*lines, "*** Move to: b.py", "@@", "-needle = 1", "+n = 2")))
    question = codex.question()
    shown = [(change.path, change.kind, change.added, change.removed) for change in question.changes]
    assert shown == [
        ("a.txt", "created", 1, 0),
        ("old.txt", "deleted", 0, 1),
        ("src/app.py", "deleted", 0, 0),
        ("b.py", "created", 1, 1),
    ]
    Pending(str(project)).answer(question.id, Answer("accept_edits"))
    assert codex.read(hook).decision == "pass"
    assert writing(codex, "later.txt").decision == "pass"
    for last in ("*** Delete File: .env", "*** Move to: /var/elsewhere", "*** Copy File: x", "*** Add File: "):
        assert codex.before("apply_patch", patch(*lines, last)).decision == "deny"


@pytest.mark.parametrize(("policy", "status"), [("deny: [{edit: new.txt}]", "denied"), ("deny: [", "error")])
def test_a_policy_that_changes_while_a_person_is_asked_has_the_last_word(gemini, project, policy, status):
    gemini.policy("deny: []")
    hook = gemini.start(gemini.event("write_file", {"file_path": "new.txt", "content": ""}))
    question = gemini.question()
    gemini.policy(policy)
    Pending(str(project)).answer(question.id, Answer("once"))
    assert gemini.read(hook).decision == "deny"
    assert gemini.records()[0]["status"] == status


def test_gemini_is_held_to_the_path_that_was_judged(gemini, project):
    arguments = {"file_path": "src/app.py", "old_string": "1", "new_string": "2", "instruction": "kept"}
    hook = gemini.start(gemini.event("replace", arguments))
    question = gemini.question()
    assert "+needle = 2" in question.changes[0].diff
    Pending(str(project)).answer(question.id, Answer("once"))
    answer = gemini.read(hook)
    assert answer.arguments == arguments | {"file_path": str(project / "src/app.py")}
    gemini.after(answer, {"llmContent": "", "error": {"message": "no match"}})
    assert gemini.records()[0]["status"] == "error"


@pytest.mark.parametrize("start", [".", "src"])
def test_claude_codes_search_leaves_out_hidden_files(claude, project, start):
    claude.policy("deny: [{read: vault/}]")
    (project / "src/vault").mkdir()
    for name in ("src/vault/a.txt", "src/{a, b}[1]\\.pem", "src/é.key"):
        (project / name).write_text("needle = hidden-marker\n")
    claude.common["cwd"] = str(project / start)
    answer = claude.before("Grep", {"pattern": "needle", "path": str(project), "glob": "*"})
    assert ".env" in answer.note
    globs = [f"--glob={glob}" for glob in answer.arguments["glob"].split()]
    search = ["rg", "--hidden", "--no-filename", *globs, "needle", answer.arguments["path"]]
    assert subprocess.check_output(search, cwd=project / start) == b"needle = 1\n"
    assert claude.before("Grep", {"pattern": "needle", "path": str(project / ".env")}).decision == "deny"


def test_a_search_that_cannot_leave_them_out_is_refused_only_if_it_could_reach_one(claude, gemini, project):
    for agent in (claude, gemini):
        agent.policy("deny: [{read: vault/}]")
    (project / "vault").mkdir()
    (project / "vault/plan.md").touch()
    (project / "docs").mkdir()
    (project / "docs/link.txt").symlink_to("../.env")
    for agent, tool, arguments, expected in [
        (gemini, "grep_search", {"pattern": "needle"}, "deny"),
        (gemini, "grep_search", {"pattern": "needle", "include_pattern": "!*.py"}, "deny"),
        (gemini, "grep_search", {"pattern": "needle", "include_pattern": "*.{py,md}"}, "deny"),
        (gemini, "grep_search", {"pattern": "needle", "include_pattern": "*.{py,js}"}, "pass"),
        (gemini, "grep_search", {"pattern": "needle", "dir_path": "src"}, "pass"),
        (gemini, "read_many_files", {"include": ["src/app.py", ".ENV"]}, "deny"),
        (gemini, "read_many_files", {"include": ["**/@(.env|x)"]}, "deny"),
        (gemini, "read_many_files", {"include": ["docs/*.txt"]}, "deny"),
        (gemini, "read_many_files", {"include": ["src/**", "src/app.py"]}, "pass"),
        (gemini, "list_directory", {"dir_path": "vault"}, "deny"),
        (claude, "Glob", {"pattern": "**/*.py"}, "allow"),
        (claude, "Glob", {"pattern": "**/*.md"}, "deny"),
        (claude, "Glob", {"pattern": "src/*/../../*"}, "deny"),
        (claude, "Glob", {"pattern": "~/.ssh/*"}, "deny"),
    ]:
        assert agent.before(tool, arguments).decision == expected, arguments


def test_a_file_written_to_tmp_is_there_for_the_next_command(agent, scratch):
    for name in ("a.txt", "b.txt"):
        answer = writing(agent, scratch / name)
        assert answer.decision in ("allow", "pass")
        scratch.mkdir(exist_ok=True)
        (scratch / name).write_text("new\n")
        agent.after(answer)
    assert agent.run(f"cat {scratch}/*").stdout == "new\nnew\n"


def test_a_file_tool_sees_in_tmp_what_commands_left_there(claude, scratch):
    for command, expected in [(f"echo one > {scratch}", "one\n"), (f"echo two > {scratch}", "two\n")]:
        claude.run(command)
        assert reading(claude, scratch).decision == "allow"
        assert scratch.read_text() == expected
    claude.run(f"rm {scratch}")
    reading(claude, scratch)
    assert not scratch.exists()
    claude.run(f"mkdir {scratch}")
    assert "Use a shell command" in claude.before("Grep", {"pattern": "x", "path": str(scratch)}).reason


def test_a_file_that_a_patch_deletes_in_tmp_is_gone_for_commands(codex, scratch):
    codex.run(f"echo one > {scratch}")
    answer = codex.before("apply_patch", patch(f"*** Delete File: {scratch}"))
    scratch.unlink()
    codex.after(answer)
    assert codex.run(f"test -e {scratch}").returncode == 1


def test_the_hosts_own_files_in_tmp_are_not_scratch(claude, scratch):
    scratch.mkdir()
    (scratch / "theirs").write_text("theirs\n")
    assert reading(claude, scratch / "theirs").decision == "ask"
    assert writing(claude, scratch / "new").decision == "ask"
    claude.run(f"mkdir {scratch}; echo ours | tee {scratch}/theirs {scratch}/planted")
    assert "would look at the host's" in reading(claude, scratch / "theirs").reason
    assert reading(claude, scratch / "planted").decision == "deny"
    assert writing(claude, scratch / "theirs").decision == "ask"
    assert [(path.name, path.read_text()) for path in scratch.iterdir()] == [("theirs", "theirs\n")]


def test_claude_code_keeps_its_own_notes_but_not_its_settings(claude, tmp_path, monkeypatch):
    settings = tmp_path / "home/.claude"
    monkeypatch.setenv("HOME", str(settings.parent))
    monkeypatch.setenv("TMPDIR", str(settings.parent))
    monkeypatch.delenv("CLAUDE_CONFIG_DIR", raising=False)
    monkeypatch.delenv("CLAUDE_CODE_TMPDIR", raising=False)
    settings.mkdir(parents=True)
    claude.common["transcript_path"] = str(settings / "projects/p/s.jsonl")
    assert writing(claude, settings / "plans/plan.md").decision == "pass"
    assert reading(claude, settings / "projects/p/s/tool-results/1.txt").decision == "pass"
    assert reading(claude, Path(settings.parent, f"claude-{os.getuid()}/p/s/tasks/1.output")).decision == "pass"
    assert writing(claude, settings / "settings.json").decision == "deny"
    assert writing(claude, settings / "plans/../settings.json").decision == "deny"


def test_other_tools_are_recorded_and_bound_only_by_rules_that_name_them(claude):
    claude.policy("deny: [{tool: 'mcp__mail__*'}, {host: bad.example.com}]\nask: [{tool: WebSearch}]")
    calls = [
        ("TodoWrite", {"todos": []}, "pass"),
        ("mcp__notes__run", {"command": "list"}, "pass"),
        ("mcp__mail__send", {}, "deny"),
        ("WebSearch", {"query": "x"}, "ask"),
        ("WebFetch", {"url": "https://example.com/"}, "pass"),
        ("WebFetch", {"url": "https:b%61d.example.com"}, "deny"),
        ("WebFetch", {"url": "https://BAD.example.com\\@example.com/"}, "deny"),
    ]
    assert [claude.before(tool, arguments).decision for tool, arguments, _ in calls] == [call[2] for call in calls]
    assert [record["tool"] for record in claude.records()] == [call[0] for call in calls]


def test_undo_takes_back_an_edit_that_the_agent_made(claude, project):
    claude.run("echo first > first.txt")
    answer = writing(claude, "second.txt")
    (project / "second.txt").write_text("second\n")
    claude.after(answer)
    subprocess.run([SANDBOX, "undo"], cwd=project, capture_output=True, check=True)
    assert [path.name for path in project.glob("*.txt")] == ["first.txt"]


def test_the_log_finds_replays_and_suggests_rules_for_an_agents_own_calls(claude, codex, project, capsys):
    def audit(*words):
        assert run(["audit", *words, "--workspace", str(project)]) == 0
        return capsys.readouterr().out

    for _ in range(2):
        claude.after(claude.before("Edit", {"file_path": "src/app.py", "old_string": "1", "new_string": "2"}))
    claude.after(claude.before("TodoWrite", {}))
    claude.after(claude.before("Grep", {"pattern": "x", "path": "src", "output_mode": "content"}))
    assert codex.shell("apply_patch < x").decision == "deny"
    assert audit("replay", "--policy", "default").startswith("0 verdicts would change, and 4 would not.")
    assert "(2 preview -> allow)" in audit("replay", "--policy", "accept-edits")
    assert "edit: src/app.py" in audit("suggest")

    codex.policy("allow: [{edit: '*.txt'}]")
    codex.after(codex.before("apply_patch", patch("*** Add File: a.txt", "+a", "*** Add File: b.txt", "+second")))
    assert "changes not observed" in audit("log", "--path", "b.txt")
    assert "created (proposed)  b.txt" in audit("show", codex.records()[-1]["id"])
    codex.policy("deny: [{edit: b.txt}, {read: src}, {tool: TodoWrite}]")
    assert "(2 preview -> deny, 3 allow -> deny)" in audit("replay", *codex.options[-2:])


def test_gemini_is_judged_on_the_path_that_it_will_decode(gemini, project):
    gemini.policy("deny: [{edit: src/app.py}, {read: vault/}]")
    (project / "vault").mkdir()
    (project / "vault/a").touch()
    (project / "%2Eenv").touch()
    (project / "link").symlink_to("%2Eenv")
    refused = [
        *(("read_file", {"file_path": path}) for path in ("%2Eenv", "src%2F..%2F.env", "@.env", "%252Eenv", "link")),
        ("read_file", {"file_path": "a%00"}),
        ("write_file", {"file_path": "src/%61pp.py", "content": ""}),
        ("replace", {"file_path": f"{project}/src/%61pp.py", "old_string": "1", "new_string": "2"}),
        ("grep_search", {"pattern": "a", "dir_path": "%76ault"}),
        ("glob", {"pattern": "*", "dir_path": "%76ault"}),
    ]
    for tool, arguments in refused:
        assert gemini.before(tool, arguments).decision == "deny", arguments
    for given, meant in {"a%20b": "a b", "100%.txt": "100%.txt", "%FF": "%FF", "@src/app.py": "src/app.py"}.items():
        assert gemini.before("read_file", {"file_path": given}).arguments == {"file_path": f"{project}/{meant}"}


def test_claude_code_is_judged_on_the_path_that_it_will_trim(claude, project):
    assert claude.before("Grep", {"pattern": "needle", "path": f"{project}/.env \ufeff"}).decision == "deny"


def test_gemini_can_save_and_revise_a_plan(gemini, project, tmp_path, monkeypatch):
    plans = tmp_path / "home/.gemini/tmp/project/session-1/plans"
    plans.mkdir(parents=True)
    monkeypatch.setenv("GEMINI_PLANS_DIR", str(plans))
    gemini.policy("prompts: false\nallow: [{edit: other.md}]")
    for path in (str(plans / "plan.md"), "other.md"):
        arguments = {"file_path": path, "content": "a"}
        assert gemini.before("write_file", arguments).arguments == arguments
    (plans / "plan.md").write_text("a")
    revised = gemini.before("replace", {"file_path": "plan.md", "old_string": "a", "new_string": "b"})
    assert revised.arguments["file_path"] == str(plans / "plan.md")
    assert gemini.before("write_file", {"file_path": f"{plans}/../a.md", "content": ""}).decision == "deny"


def test_an_agents_own_tool_cannot_write_a_mask_over_a_secret(claude, project):
    value = "tok_9f8Qz71LmW04xkP2"
    (project / ".env").write_text(f"API_TOKEN={value}\n")
    (project / "config.txt").write_text(f"token {value}\n")
    seen = claude.run("cat config.txt").stdout
    assert "[masked: " in seen
    answer = claude.before("Write", {"file_path": str(project / "config.txt"), "content": seen + "more\n"})
    assert (answer.decision, "mask" in answer.reason) == ("deny", True)
    assert value not in str(claude.records())
