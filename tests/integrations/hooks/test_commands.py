"""An agent's shell calls."""

import os
import subprocess
from pathlib import Path

import pytest

from sandbox.approval import Answer, Pending, render
from sandbox.service.launch import stop
from tests.integrations.hooks.conftest import SANDBOX
from tests.support import until


def test_a_read_runs_in_a_lane_with_its_streams_and_exit_code(agent):
    answer = agent.shell("grep -rh needle . 2>/dev/null; echo warning >&2; exit 3", description="kept")
    assert (answer.decision, answer.arguments["description"]) == ("pass" if agent.name == "gemini" else "allow", "kept")
    done = agent.carry_out(answer)
    assert (done.returncode, done.stdout) == (3, "needle = 1\n")
    assert done.stderr.startswith("warning\nsandbox: ")
    agent.after(answer)
    (record,) = agent.records()
    assert (record["via"], record["run"], record["lane"], record["exit_code"]) == (agent.name, "session-1", "read", 3)


def test_commands_run_on_each_backend(claude, backend, project):
    claude.options = ["--backend", backend]
    assert claude.run("echo hi | tee made.txt").stdout == "hi\n"
    assert (project / "made.txt").read_text() == "hi\n"


def test_the_text_never_reaches_the_agents_shell(claude, project):
    marker = project.parent / "marker"
    text = f"'\"; $(touch {marker}) `touch {marker}` \\' ! }} é\t\\\n#"
    assert claude.run(f"cd . && cat <<'END'\n{text}\nEND").stdout == f"{text}\n"
    assert claude.run(f"cat <<'END' | wc -c\n{'x' * 200_000}\nEND").stdout == "200001\n"
    assert not marker.exists()


def test_a_preview_that_changes_nothing_asks_nobody_and_runs_once(agents):
    for agent in agents:
        answer = agent.shell("python3 -c \"open('/tmp/count', 'a').write('x'); print('ran')\"")
        assert answer.decision in ("allow", "pass")
        assert agent.carry_out(answer).stdout == "ran\n"
        assert agent.run("cat /tmp/count").stdout == "x"


def test_a_denied_command_is_refused_with_the_reason(agents):
    for agent in agents:
        answer = agent.shell("echo a && sudo ls")
        assert answer.decision == "deny"
        assert "Nothing in the sandbox can become root" in answer.reason


def test_claude_code_shows_held_changes_and_a_yes_applies_them_once(claude, project):
    answer = claude.shell("date +%N | tee stamp.txt")
    assert answer.decision == "ask"
    assert not (project / "stamp.txt").exists()
    done = claude.carry_out(answer)
    assert f"+{done.stdout}" in answer.reason == answer.arguments["description"]
    assert (project / "stamp.txt").read_text() == done.stdout
    (project / "stamp.txt").unlink()
    again = claude.carry_out(answer)
    assert (again.returncode, again.stdout, (project / "stamp.txt").exists()) == (125, "", False)
    (approval,) = claude.records()[0]["approvals"]
    assert (approval["approved"], approval["channel"]) == (True, "claude-code")


def test_a_long_request_cannot_push_what_matters_out_of_the_prompt(claude):
    answer = claude.shell(f"seq -f '{'😀' * 20} %g' 500 > a.txt; : {'padding ' * 500}; rm src/app.py")
    shown = answer.arguments["description"]
    assert len(shown.encode("utf-16-le")) // 2 <= 2000
    assert any("deleted" in line and "src/app.py" in line for line in shown.splitlines())
    whole = Path(shown.splitlines()[0].partition("less ")[2])
    assert "😀 500" in whole.read_text()
    claude.carry_out(answer)
    assert not whole.exists()


@pytest.mark.parametrize("ending", ["PostToolBatch", "UserPromptSubmit", "SessionEnd", "expiry"])
def test_a_prompt_that_was_not_accepted_cannot_be_used_later(claude, project, ending):
    if ending == "expiry":
        claude.policy("approvals: {expiry: 1s}")
    answer = claude.shell("touch made.txt")
    if ending != "expiry":
        claude.tell(claude.common | {"hook_event_name": ending, "tool_calls": [answer.event]})
    until(lambda: claude.records()[0]["status"] in ("denied", "error"))
    assert claude.carry_out(answer).returncode == 125
    assert not (project / "made.txt").exists()


def test_a_model_that_knew_a_ticket_still_could_not_use_it(claude, project):
    held = claude.shell("touch made.txt")
    (ticket,) = Path(os.environ["XDG_STATE_HOME"], "sandbox/tickets").iterdir()
    for command in (held.arguments["command"], f"cat {ticket}", f"{SANDBOX} run --yes 'touch made.txt'"):
        answer = claude.shell(command, dangerouslyDisableSandbox=True, timeout=5000)
        if answer.decision == "allow":
            assert answer.arguments["dangerouslyDisableSandbox"] is False
            assert claude.carry_out(answer).returncode != 0
    assert claude.before("Read", {"file_path": str(ticket)}).decision == "deny"
    assert not (project / "made.txt").exists()
    assert claude.carry_out(held).returncode == 0
    assert (project / "made.txt").exists()


def test_a_rule_added_while_the_prompt_is_open_has_the_last_word(claude, project):
    claude.policy("deny: []")
    answer = claude.shell("touch made.txt")
    claude.policy("deny: [{edit: made.txt}]")
    assert claude.carry_out(answer).returncode == 126
    assert not (project / "made.txt").exists()


@pytest.mark.parametrize("name", ["codex", "gemini"])
def test_an_agent_with_no_prompt_waits_for_a_person(request, name, project):
    agent = request.getfixturevalue(name)
    for choice in ("no", "once"):
        hook = agent.start(agent.event(agent.shell_tool, {"command": "echo new > made.txt"}))
        question = agent.question()
        assert "+new" in render(question)
        assert hook.poll() is None
        Pending(str(project)).answer(question.id, Answer(choice, "Not now."))
        answer = agent.read(hook)
        assert not (project / "made.txt").exists()
        assert ("Not now." in answer.reason) == (answer.decision == "deny") == (choice == "no")
    agent.carry_out(answer)
    assert (project / "made.txt").read_text() == "new\n"


def test_no_answer_is_a_refusal_that_says_where_to_answer(codex):
    codex.policy("approvals: {timeout: 1s}")
    answer = codex.shell("touch made.txt")
    assert answer.decision == "deny"
    assert "sandbox watch" in answer.reason


def test_a_policy_that_never_asks_refuses(agents):
    for agent in agents:
        agent.options += ["--policy", "ci"]
        assert agent.shell("# sandbox: network\ncurl https://example.com").decision == "deny"


def test_the_agents_timeout_is_the_commands(claude, codex):
    answer = claude.shell("echo early; sleep 60", timeout=200)
    assert answer.arguments["timeout"] > 200
    done = claude.carry_out(answer)
    assert (done.returncode, done.stdout) == (124, "early\n")
    done = codex.run("# sandbox: timeout=1\nsleep 60")
    assert done.returncode == 124
    assert "after 1 s" in done.stderr
    assert "`# sandbox: timeout=SECONDS`" in done.stderr


def test_cd_carries_over_for_claude_code_within_the_workspace(claude, project):
    assert claude.carry_out(claude.shell("cd src"), " && pwd").stdout == f"{project}/src\n"
    assert claude.carry_out(claude.shell("mkdir 'a $b' && cd 'a $b'"), " && pwd").stdout == f"{project}/a $b\n"
    assert claude.carry_out(claude.shell("cd src; exit 4")).returncode == 4
    done = claude.carry_out(claude.shell("cd /tmp"), " && pwd")
    assert done.stdout == f"{project}\n"
    assert "does not start in /tmp" in done.stderr


def test_a_command_starts_in_the_agents_directory_which_is_not_the_workspace(claude, gemini, project):
    assert gemini.run("pwd", dir_path="src").stdout == f"{project}/src\n"
    claude.workspace, claude.common["cwd"] = project / "src", str(project / "src")
    hook = claude.start(claude.event("Bash", {"command": "pwd; ls .."}), env={"CLAUDE_PROJECT_DIR": str(project)})
    assert claude.carry_out(claude.read(hook)).stdout == f"{project}/src\nsrc\n"


@pytest.mark.parametrize(("tool", "more"), [("Bash", {"run_in_background": True}), ("Monitor", {})])
def test_a_background_command_is_a_job_that_ends_with_the_agents_task(claude, tool, more):
    claude.policy("allow: [{bash: '*'}]")
    answer = claude.before(tool, {"command": "grep -rh needle . 2>&-; sleep 987", **more})
    claude.after(answer)
    claude.tell(claude.common | {"hook_event_name": "PostToolBatch", "tool_calls": [answer.event]})
    answer.arguments["command"] = "exec " + answer.arguments["command"]
    with claude.launch(answer) as task:
        assert task.stdout.readline() == "needle = 1\n"
        task.kill()
    jobs = [SANDBOX, "call", "list_jobs", *claude.options]
    until(lambda: "running" not in subprocess.check_output(jobs, cwd=claude.workspace, text=True).lower())
    assert claude.run("echo last; exit 7", run_in_background=True).returncode == 7
    advice = claude.run("sleep 987 &").stderr
    assert "End it with kill" in advice and "job_output" not in advice


def test_ending_the_agents_command_cancels_ours(claude):
    answer = claude.shell("echo started; sleep 987")
    answer.arguments["command"] = "exec " + answer.arguments["command"]
    with claude.launch(answer) as process:
        assert process.stdout.readline() == "started\n"
        process.kill()
    until(lambda: claude.records()[0]["status"] == "error")


def test_a_service_that_ends_fails_the_command(claude):
    with claude.launch(claude.shell("echo started; sleep 987")) as process:
        assert process.stdout.readline() == "started\n"
        stop()
        assert process.wait() != 0


def test_other_shells_are_refused(claude, codex):
    assert claude.before("PowerShell", {"command": "ls"}).decision == "deny"
    assert "apply_patch tool" in codex.shell("apply_patch <<'EOF'\n*** Begin Patch\nEOF").reason


def test_claude_codes_own_rules_still_bind_a_rewritten_command(claude, project):
    (project / ".claude").mkdir()
    rules = '{"permissions": {"deny": ["Bash(ls:*)"], "ask": ["Bash(pwd)"], "allow": ["Bash(touch:*)"]}}'
    (project / ".claude/settings.local.json").write_text(rules)
    assert [claude.shell(text).decision for text in ("ls -l", "pwd", "touch x", "id")] == [
        "deny",
        "ask",
        "ask",
        "allow",
    ]


def test_a_command_that_was_rewritten_again_by_another_hook_is_on_record(claude):
    claude.after(claude.shell("ls"))
    assert "outside the sandbox" in claude.records()[0]["output_excerpt"]


def test_an_answer_from_the_queue_can_pick_files(codex, project):
    process = codex.start(codex.event("Bash", {"command": "touch kept dropped"}))
    Pending(str(project)).answer(codex.question().id, Answer("once", paths=["kept"]))
    assert "dropped" in codex.carry_out(codex.read(process)).stderr
    assert ((project / "kept").exists(), (project / "dropped").exists()) == (True, False)
