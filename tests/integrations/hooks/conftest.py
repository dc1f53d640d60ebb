import json
import os
import subprocess
import uuid
from dataclasses import dataclass

import pytest

from sandbox.approval import Pending
from sandbox.audit.query.logs import Logs
from tests.installed import SANDBOX
from tests.support import until

NAMES = ("claude-code", "codex", "gemini")


@dataclass
class Answer:
    event: dict
    decision: str
    reason: str
    arguments: dict
    note: str = ""


class Agent:
    """Plays an agent's part: it reads a hook's answer as that program does, and fails where that one would go on."""

    def __init__(self, name, workspace):
        self.name, self.workspace = name, workspace
        self.options = ["--backend", "bubblewrap"]
        self.shell_tool = "run_shell_command" if name == "gemini" else "Bash"
        self.common = {"session_id": "session-1", "cwd": str(workspace)}

    def start(self, event, *options, env=None):
        read, write = os.pipe()
        process = subprocess.Popen(
            [SANDBOX, "hook", self.name, *self.options, *options],
            stdin=read,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=self.workspace,
            env={name: value for name, value in os.environ.items() if "PROJECT_DIR" not in name} | (env or {}),
        )
        os.close(read)
        with open(write, "wb") as stdin:
            stdin.write(event if isinstance(event, bytes) else json.dumps(event).encode())
        process.event = event
        return process

    def event(self, tool, arguments, **more):
        name = "BeforeTool" if self.name == "gemini" else "PreToolUse"
        id = {} if self.name == "gemini" else {"tool_use_id": uuid.uuid4().hex}
        return self.common | id | {"hook_event_name": name, "tool_name": tool, "tool_input": arguments} | more

    def read(self, process):
        stdout, stderr = process.communicate()
        assert process.returncode == 0, stderr
        said, event = json.loads(stdout or "{}"), process.event
        inner = said.get("hookSpecificOutput", {})
        if self.name == "gemini":
            decision, reason, changed = said.get("decision"), said.get("reason"), inner.get("tool_input")
            assert decision in (None, "deny")  # It ignores `allow`, and `ask` would override its own denials.
        else:
            decision, reason = inner.get("permissionDecision"), inner.get("permissionDecisionReason")
            changed = inner.get("updatedInput")
        assert decision != "ask" or self.name == "claude-code"
        assert decision != "allow" or changed or self.name != "codex"
        assert decision != "deny" or reason
        arguments = None if decision == "deny" else changed or event["tool_input"]
        return Answer(event, decision or "pass", reason or "", arguments, inner.get("additionalContext", ""))

    def before(self, tool, arguments, **more):
        return self.read(self.start(self.event(tool, arguments, **more)))

    def tell(self, event):
        process = self.start(event)
        assert (*process.communicate(), process.returncode) == (b"", b"", 0)

    def after(self, answer, response="done"):
        name = "AfterTool" if self.name == "gemini" else "PostToolUse"
        self.tell(answer.event | {"hook_event_name": name, "tool_input": answer.arguments, "tool_response": response})

    def shell(self, command, **arguments):
        return self.before(self.shell_tool, {"command": command, **arguments})

    def launch(self, answer, then=""):
        """The agent's shell has read its profile, so its environment is not the hook's."""
        return subprocess.Popen(
            ["bash", "-c", answer.arguments["command"] + then],
            cwd=answer.event["cwd"],
            env={"PATH": "/usr/bin:/bin"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def carry_out(self, answer, then=""):
        assert answer.decision in ("allow", "ask") or (self.name, answer.decision) == ("gemini", "pass"), answer.reason
        process = self.launch(answer, then)
        stdout, stderr = process.communicate()
        return subprocess.CompletedProcess((), process.returncode, stdout, stderr)

    def run(self, command, **arguments):
        return self.carry_out(self.shell(command, **arguments))

    def question(self):
        return until(Pending(str(self.workspace)).all)[0]

    def records(self):
        with Logs.of(str(self.workspace)) as logs:
            return [entry.json() for entry in logs.entries()]

    def policy(self, text):
        path = self.workspace.parent / "policy.yaml"
        path.write_text(text)
        if "--policy" not in self.options:
            self.options += ["--policy", str(path)]


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    """The rules of whoever runs the tests must not bind them."""
    folder = tmp_path / "agents"
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(folder / ".claude"))
    monkeypatch.setenv("CLAUDE_CODE_MANAGED_SETTINGS_PATH", str(folder / "managed"))
    monkeypatch.setenv("CODEX_HOME", str(folder / ".codex"))
    monkeypatch.setenv("GEMINI_CLI_HOME", str(folder))
    return folder


@pytest.fixture
def project(workspace):
    (workspace / "src").mkdir()
    (workspace / "src/app.py").write_text("needle = 1\n")
    (workspace / ".env").write_text("needle = hidden-marker\n")
    return workspace


@pytest.fixture(params=NAMES)
def agent(request, project):
    return Agent(request.param, project)


@pytest.fixture
def agents(project):
    """All of them on one service, whose start is most of a short test's time."""
    return [Agent(name, project) for name in NAMES]


@pytest.fixture
def claude(project):
    return Agent("claude-code", project)


@pytest.fixture
def codex(project):
    return Agent("codex", project)


@pytest.fixture
def gemini(project):
    return Agent("gemini", project)
