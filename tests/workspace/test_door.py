"""Only workspace/ looks at a project's files on the host. Real calls run under `tracer`, which says who looked."""

import subprocess
import sys
from pathlib import Path

import pytest

from sandbox.tools.registry import Registry
from tests.integrations.hooks import conftest as hooks
from tests.workspace.changes.overlays import sh

ROOT = str(Path(__file__).parents[2])
SETTINGS = (".sandbox", ".claude", ".codex", ".gemini")
"""Policy files and agents' settings are read by the packages that understand them."""

PROJECT = """
git init -q; git config user.name n; git config user.email n@example.com; git config alias.st status
git remote add origin https://git.example.com/project
mkdir -p src build .sandbox .claude; echo 'needle = 1' > src/a.py; echo kept > build/kept; echo build > .gitignore
echo 'TOKEN=k3J9x8Qm2Lp7' > .env; ln -s src link; ln -s a.py src/b.py; echo '{}' > .claude/settings.json
echo 'deny: [{read: private/**}, {edit: src/frozen.py}]' > .sandbox/policy.yaml; mkdir private; echo no > private/x
git add -f src build .gitignore; git commit -qm first; git branch other
"""

CALLS = [
    ("read_file", {"path": "link/b.py"}),
    ("read_file", {"path": "src/a.py", "outline": True}),
    ("list_directory", {"path": "src"}),
    ("directory_tree", {}),
    ("glob", {"pattern": "**/*.py"}),
    ("grep", {"pattern": "needle|kept"}),
    ("write_file", {"path": "new/c.py", "content": "c = 1\n"}),
    ("edit_file", {"path": "src/a.py", "old_string": "1", "new_string": "2"}),
    ("bash", {"command": "cd src && cat a.py"}),
    ("bash", {"command": 'cd "$(git rev-parse --show-toplevel)" && git st'}),
    ("bash", {"command": "sh -c \"$(echo 'echo previewed > src/d.py')\""}),
    ("bash", {"command": "git checkout -q other", "direct": True}),
    ("bash", {"command": "sleep 60", "background": True, "tty": True}),
    ("job_input", {"job": "1", "text": "x", "wait": 0}),
    ("list_jobs", {}),
    ("job_output", {"job": "1", "wait": 0}),
    ("stop_job", {"job": "1"}),
    ("changes", {"action": "diff"}),
]

SESSION = f"""
from sandbox import Sandbox
from sandbox.approval import Approver, Answer, Choice
from sandbox.cli import main

class Person(Approver):
    channel = "test"

    def ask(self, requests, cancel):
        return [Answer(Choice.NO if r.host or r.verdict.hosts else Choice.ONCE) for r in requests]

with Sandbox(workspace, approver=Person(), backend="bubblewrap") as box:
    for call in {CALLS}:
        result = box.call(*call)
        assert result.status == "ok", (call, result.output)
    assert box.call("read_file", {{"path": "src/missing.py"}}).status == "error"
    assert box.call("read_file", {{"path": ".env"}}).status == "denied"
    assert box.call("bash", {{"command": "git push"}}).status == "denied"
    batch = box.call_many([("bash", {{"command": "sh -c 'echo $RANDOM > e'"}}), ("read_file", {{"path": "src/a.py"}})])
    assert [result.status for result in batch] == ["ok", "ok"]
    assert box.call("write_file", {{"path": "f", "content": ""}}).applied and box.undo().status == "ok"
for command in (["replay", "--policy", "read-only"], ["suggest"]):
    sys.argv[1:] = ["audit", *command, "--workspace", workspace]
    assert main() == 0
"""


@pytest.fixture
def project(workspace):
    sh(workspace, PROJECT)
    return workspace


@pytest.fixture
def log(tmp_path):
    return tmp_path / "looks"


@pytest.fixture
def prelude(project, log):
    """Code that starts the tracer."""
    start = f"from tests.workspace.tracer import trace; workspace = {str(project)!r}; trace(workspace, {str(log)!r})"
    return f"import sys; sys.path.append({ROOT!r}); {start}\n"


def looks(log):
    return {tuple(line.split("\t")) for line in log.read_text().splitlines()}


def trespasses(log):
    """Checking that the workspace's own folder exists, as every way in does, looks at nothing in it."""
    return sorted(
        (culprit, operation, path)
        for culprit, operation, path in looks(log)
        if not culprit.startswith("workspace/")
        and path.split("/")[0] not in SETTINGS
        and not (path == "." and operation not in ("os.listdir", "os.scandir"))
    )


def test_the_calls_cover_every_tool():
    assert {tool for tool, _ in CALLS} == {tool.name for tool in Registry()}


def test_calls_previews_batches_approvals_undo_and_replay_go_through_the_door(prelude, log):
    subprocess.run([sys.executable, "-c", prelude + SESSION], check=True, stdout=subprocess.DEVNULL)
    assert {"src/a.py", "link", ".env", ".git/HEAD"} <= {path for _, _, path in looks(log)}
    assert trespasses(log) == []


def test_hooks_go_through_the_door(project, prelude, log, tmp_path, monkeypatch):
    program = tmp_path / "sandbox"
    program.write_text(
        f"#!{sys.executable}\nimport sys\nfrom sandbox.cli import main\nfrom sandbox.service import launch\n"
        f"launch._BOOTSTRAP = {prelude!r} + launch._BOOTSTRAP\nsys.exit(main())\n"
    )
    program.chmod(0o755)
    monkeypatch.setattr(hooks, "SANDBOX", str(program))
    for variable in ("CLAUDE_CONFIG_DIR", "CLAUDE_CODE_MANAGED_SETTINGS_PATH", "CODEX_HOME", "GEMINI_CLI_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    claude, codex, gemini = (hooks.Agent(name, project) for name in ("claude-code", "codex", "gemini"))
    for agent in (claude, codex, gemini):
        agent.common["cwd"] = str(project / "src")
        assert agent.run("cd ../link && cat a.py").stdout == "needle = 1\n"
    edit = {"file_path": f"{project}/link/b.py", "old_string": "1", "new_string": "2"}
    for agent, tool, arguments, decision in [
        (claude, "Read", {"file_path": f"{project}/link/../src/b.py"}, "allow"),
        (claude, "Edit", edit, "ask"),
        (claude, "Write", {"file_path": f"{project}/src/new.py", "content": ""}, "ask"),
        (claude, "Grep", {"pattern": "needle", "path": str(project)}, "allow"),
        (claude, "Glob", {"pattern": "**/x", "path": str(project)}, "deny"),
        (gemini, "read_file", {"file_path": "b.py"}, "pass"),
        (gemini, "read_file", {"file_path": "@src/a.py"}, "pass"),
        (gemini, "glob", {"pattern": "*.py", "dir_path": str(project / "src")}, "pass"),
        (gemini, "read_many_files", {"include": ["*.py", "a.py"]}, "pass"),
    ]:
        answer = agent.before(tool, arguments)
        assert answer.decision == decision, (tool, answer.reason)
        if decision != "deny":
            agent.after(answer)
    assert any(culprit.startswith("workspace/") for culprit, _, _ in looks(log))
    assert trespasses(log) == []


@pytest.mark.parametrize(
    "look",
    [
        "open(path + '/a.py').close()",
        "os.listdir(path)",
        "next(os.walk(path))",
        "os.path.isdir(path)",
        "os.path.realpath(path)",
        "os.access(path, os.F_OK)",
        "os.readlink(path + '/b.py')",
        "pathlib.Path(path).exists()",
        "paths.read_regular(path + '/a.py')",
        "nofollow.NoFollowDir(workspace).stat('src')",
    ],
)
def test_a_look_from_another_package_is_caught(prelude, log, look):
    code = f"""
import os, pathlib
from sandbox.fs import nofollow, paths
from tests.workspace.tracer import PACKAGE
path = workspace + "/src"
exec(compile({look!r}, PACKAGE + "tools/new.py", "exec"))
"""
    subprocess.run([sys.executable, "-c", prelude + code], check=True)
    assert {culprit for culprit, _, _ in trespasses(log)} == {"tools/new.py:<module>"}
