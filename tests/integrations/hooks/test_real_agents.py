"""The makers' own programs, set up by `sandbox install`, with a scratch home and no route but loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox import Sandbox
from tests.integrations.hooks.conftest import SANDBOX, Agent
from tests.machine import same_machine


def session(agent, calls, answers, *options, start=".", code_mode=False):
    """What the model was told, by the name of the call, and what the person was asked."""
    home = agent.workspace.parent / "home"
    home.mkdir()
    env = {name: value for name, value in os.environ.items() if name.startswith("XDG_")}
    env |= {"HOME": str(home), "TMPDIR": str(home), "PATH": "/usr/local/bin:/usr/bin:/bin"}
    here = {"cwd": agent.workspace, "env": env, "capture_output": True, "text": True}
    subprocess.run(["git", "init", "-q"], check=True, **here)
    subprocess.run([SANDBOX, "install", agent.name, "--backend", "bubblewrap", *options], check=True, **here)
    offline = ["bwrap", "--unshare-net", "--die-with-parent", *same_machine()]
    done = subprocess.run(
        [*offline, sys.executable, Path(__file__).with_name("real.py")],
        input=json.dumps([agent.name, list(calls.values()), answers, code_mode]),
        **here | {"cwd": agent.workspace / start},
    )
    assert done.returncode == 0, done.stderr
    with Sandbox(agent.workspace / start, backend="bubblewrap") as box:
        assert "Go." in [entry.summary for entry in box.history() if entry.kind == "checkpoint"]
    results, prompts = json.loads(done.stdout)
    return dict(zip(calls, results, strict=True)), prompts


def test_claude_code_allows_denies_and_asks_in_its_own_prompt(claude, project, scratch):
    (project / ".claude").mkdir()
    (project / ".claude/settings.json").write_text(
        '\ufeff{"permissions": {"deny": ["Bash(git push:*)", "Read(notes/**)"]}}'
    )
    (project / "notes").mkdir()
    (project / "notes/a.txt").write_text("needle = hidden-marker\n")
    (project / "src/id_rsa").write_text("hidden-marker = =\n")
    (project / "src/odd name,[1].pem").write_text("needle = hidden-marker\n")
    note = str(scratch / "note.txt")
    told, prompts = session(
        claude,
        {
            "allowed": ("Bash", {"command": "cd src && grep -r needle ..; true", "dangerouslyDisableSandbox": True}),
            "moved": ("Bash", {"command": "pwd"}),
            "denied": ("Bash", {"command": "sudo ls"}),
            "its own rule": ("Bash", {"command": "git push origin"}),
            "approved": ("Bash", {"command": "echo yes > approved.txt"}),
            "declined": ("Bash", {"command": "echo no > declined.txt"}),
            "hidden": ("Read", {"file_path": str(project / ".env")}),
            "search": ("Grep", {"pattern": "needle", "path": str(project), "glob": "*", "output_mode": "content"}),
            "written": ("Write", {"file_path": str(project / "new.txt"), "content": "new\n"}),
            "to /tmp": ("Write", {"file_path": note, "content": "one\n"}),
            "appended": ("Bash", {"command": f"echo two >> {note}"}),
            "read back": ("Read", {"file_path": note}),
            "edited": ("Edit", {"file_path": note, "old_string": "two", "new_string": "three"}),
            "from /tmp": ("Bash", {"command": f"cat {note}"}),
            "slow": ("Bash", {"command": "sleep 60", "timeout": 300}),
            "as a script": ("Workflow", {"scriptPath": str(project / "src/id_rsa")}),
        },
        [True, False, True],
    )
    assert "needle = 1" in told["allowed"]
    assert ".env" in told["allowed"].partition("sandbox: ")[2]
    assert told["moved"] == str(project / "src")
    assert "Nothing in the sandbox can become root" in told["denied"]
    assert "bash: git push" in told["its own rule"]
    assert "+yes" in prompts[0]
    assert "Applied to the workspace" in told["approved"]
    assert (project / "src/approved.txt").read_text() == "yes\n"
    assert "The user said no" in told["declined"]
    assert not (project / "src/declined.txt").exists()
    assert "is hidden" in told["hidden"]
    assert "needle = 1" in told["search"]
    assert "hidden-marker" not in str(told)
    assert (project / "new.txt").read_text() == "new\n"
    assert told["from /tmp"] == "one\nthree"
    assert "Timed out after 0.3 s" in told["slow"]
    assert len(prompts) == 3
    statuses = [record["status"] for record in claude.records()]
    assert statuses == ["ok", "ok", "denied", "denied", "ok", "denied", "denied", *["ok"] * 7, "timeout"]


@pytest.mark.parametrize("code_mode", [False, True])
@pytest.mark.slow
def test_codex_allows_denies_and_waits_for_a_person(codex, project, scratch, code_mode):
    def patch(*lines):
        return "apply_patch", "\n".join(["*** Begin Patch", *lines, "*** End Patch", ""])

    def shell(command, **more):
        return "exec_command", {"cmd": command, "yield_time_ms": 30_000, "login": False, **more}

    (project / ".codex").mkdir()
    (project / ".codex/hooks.json").write_text("\ufeff{}")
    (project / ".codex/rules").mkdir()
    (project / ".codex/rules/a.rules").write_text('prefix_rule(["uname"], "forbidden", justification="Not here.")')
    told, prompts = session(
        codex,
        {
            "allowed": shell("cat app.py; grep -r needle ..", workdir=str(project / "src")),
            "denied": shell("sudo ls"),
            "approved": shell("echo yes > approved.txt"),
            "declined": shell("echo no > declined.txt"),
            "patched": patch("*** Add File: new.txt", "+new", "*** Update File: src/app.py", "-needle = 1", "+n = 2"),
            "hidden": patch("*** Add File: other.txt", "+other", "*** Delete File: .env"),
            "to /tmp": patch(f"*** Add File: {scratch}", "+from the patch"),
            "from /tmp": shell(f"cat {scratch}"),
            "its own rule": shell("uname"),
        },
        [True, False, True],
        code_mode=code_mode,
    )
    assert "needle = 1" in told["allowed"]
    assert "hidden-marker" not in str(told)
    assert "Nothing in the sandbox can become root" in told["denied"]
    assert "+yes" in prompts[0]
    assert (project / "approved.txt").read_text() == "yes\n"
    assert "Not approved" in told["declined"]
    assert not (project / "declined.txt").exists()
    assert "+new" in prompts[2]
    assert "+n = 2" in prompts[2]
    assert (project / "src/app.py").read_text() == "n = 2\n"
    assert ".env is hidden" in told["hidden"]
    assert not (project / "other.txt").exists()
    assert "from the patch" in told["from /tmp"]
    assert "Not here." in told["its own rule"]
    statuses = [record["status"] for record in codex.records()]
    assert statuses == ["error", "denied", "ok", "denied", "ok", "denied", "ok", "ok", "denied"]


@pytest.mark.parametrize("name", ["claude-code", "codex"])
@pytest.mark.slow
def test_an_agent_that_starts_in_a_subfolder_is_bound_by_the_projects_policy(name, project):
    (project / ".sandbox").mkdir()
    (project / ".sandbox/policy.yaml").write_text("deny: [{read: src/app.py, reason: Said at the top.}]")
    if name == "codex":
        call, options = ("exec_command", {"cmd": "cat app.py"}), ()
    else:
        call, options = ("Bash", {"command": "cat app.py"}), ("--local",)
    told, _ = session(Agent(name, project), {"read": call}, [], *options, start="src", code_mode=name == "codex")
    assert "Said at the top." in told["read"]
