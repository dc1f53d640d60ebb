"""Each message of the user is a point to go back to."""

import subprocess

from sandbox import Sandbox
from sandbox.approval import Answer, Pending
from tests.integrations.hooks.conftest import SANDBOX


def say(agent, message):
    name = "BeforeAgent" if agent.name == "gemini" else "UserPromptSubmit"
    agent.tell(agent.common | {"hook_event_name": name, "prompt": message})


def test_a_rewind_to_a_message_takes_back_what_the_agent_did_after_it(agents, project):
    for agent in agents:
        agent.options += ["--policy", "auto"]
        for word in ("first", "second"):
            say(agent, f"Write the {word}\nfile, {agent.name}")
            assert agent.run(f"echo x > {agent.name}-{word}").returncode == 0
        subprocess.run([SANDBOX, "rewind", f"Write the second file, {agent.name}"], cwd=project, check=True)
        assert [path.name for path in project.glob(f"{agent.name}-*")] == [f"{agent.name}-first"]


def test_a_credential_in_a_message_is_not_kept(claude, project):
    say(claude, "Log in with PASSWORD=opensesame-42 please")
    say(claude, None)
    with Sandbox(project, backend="bubblewrap") as box:
        names = [entry.summary for entry in box.history() if entry.run == "session-1"]
    assert len(names) == 3 and names[1].startswith("Log in with") and "opensesame" not in str(names)


def test_claude_code_asks_for_access_in_the_queue_while_that_is_watched(claude, project):
    (project / "load.py").write_text("print(len(open('.env').read()))")
    command = "# sandbox: files=.env\npython3 load.py"
    assert claude.shell(command).decision == "ask"
    assert "host: 10.1.2.3" in claude.shell("curl 10.1.2.3").reason
    queue = Pending(str(project))
    with queue.watching():
        process = claude.start(claude.event("Bash", {"command": command}))
        queue.answer(claude.question().id, Answer("always"))
        assert claude.carry_out(claude.read(process)).stdout == "23\n"
    assert claude.shell("python3 load.py").decision == "allow"
