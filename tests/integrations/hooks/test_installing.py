import json
import os
import subprocess

import pytest

from sandbox.errors import SetupError
from sandbox.integrations.hooks import installing
from sandbox.integrations.hooks.handler import AGENTS
from sandbox.integrations.hooks.installing import Settings
from tests.integrations.hooks.conftest import SANDBOX

GEMINI = AGENTS["gemini"]
THEIRS = {"matcher": "Bash", "hooks": [{"type": "command", "command": "echo sandbox hook gemini"}]}
SAVED = {
    "empty object": "{}",
    "one line": '{"model": "é", "n": 1.50}',
    "a hook of their own": json.dumps({"hooks": {"BeforeTool": [THEIRS], "Stop": [THEIRS]}, "z": None}, indent=4),
    "the same on one line": json.dumps({"hooks": {"BeforeTool": [THEIRS]}}),
    "BOM, CRLF and tabs": '\ufeff{\r\n\t"a": [\r\n\t\t-1\r\n\t]\r\n}\r\n',
    "comments": '// mine\n{\n  /* "hooks": { */\n  "url": "https://example.com" // last\n}\n// end',
    "trailing commas": '{\n  "hooks": {\n    "Other": [],\n  },\n}\n',
    "only a comment inside": '{\n  "hooks": {\n    // none yet\n  }\n}\n',
    "a key twice": '{"hooks": {"Stop": []}, "hooks": {"Notification": []}}',
}


def install(path, program="/opt/bin/sandbox", agent=GEMINI):
    settings = Settings(str(path))
    installing.install(settings, agent, installing.hook_entries(agent, program, []))
    return settings.save()


def uninstall(path):
    settings = Settings(str(path))
    installing.uninstall(settings, GEMINI)
    return settings.save()


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_installing_loses_nothing_and_uninstalling_gives_back_the_same_bytes(tmp_path, text):
    path = tmp_path / "settings.json"
    path.write_bytes(text.encode())
    before = Settings(str(path))
    assert install(path)
    assert not install(path)
    assert install(path, "/moved to/sandbox")
    after = Settings(str(path))
    assert after.is_plain == before.is_plain
    assert after.value | {"hooks": None} == before.value | {"hooks": None}
    for event in GEMINI.events:
        *theirs, ours = after.value["hooks"][event]
        assert theirs == before.value.get("hooks", {}).get(event, [])
        assert ours["hooks"][0]["command"].startswith("'/moved to/sandbox' hook gemini")
    assert uninstall(path)
    assert path.read_bytes() == text.encode()
    assert not uninstall(path)


def test_our_hooks_are_known_under_any_name_of_the_program(tmp_path):
    path = tmp_path / "settings.json"
    assert [install(path, "/it's here/sbx"), install(path, "/it's here/sbx"), uninstall(path)] == [True, False, True]
    assert not path.exists()


def test_uninstalling_keeps_what_was_added_beside_our_hook(tmp_path):
    path = tmp_path / "settings.json"
    install(path)
    settings = json.loads(path.read_text())
    settings["hooks"]["BeforeTool"][0]["hooks"] += THEIRS["hooks"]
    settings["hooks"]["AfterTool"].append(THEIRS)
    path.write_text(json.dumps(settings, indent=2))
    uninstall(path)
    left = {"BeforeTool": [{"hooks": THEIRS["hooks"]}], "AfterTool": [THEIRS]}
    assert path.read_text() == json.dumps({"hooks": left}, indent=2)


def test_a_linked_file_stays_linked_and_keeps_its_mode(tmp_path):
    target, path = tmp_path / "dotfiles/gemini.json", tmp_path / "settings.json"
    target.parent.mkdir()
    target.write_text("")
    target.chmod(0o640)
    path.symlink_to(target)
    install(path)
    assert (path.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o640)
    assert "BeforeTool" in json.loads(target.read_text())["hooks"]
    assert os.listdir(target.parent) == ["gemini.json"]
    uninstall(path)
    assert path.read_text() == "{}\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{\n"a": 1\n"b": 2}', "not JSON"),
        (b"{'a': 1}", ":1: this is not JSON"),
        (b'{"a": 1,\n"b": nope}', ":2: this is not JSON"),
        (b"[]", "one JSON object"),
        (b"{}) + ({}", "one JSON object"),
        (b'{"hooks": []}', "`hooks` must be an object"),
        (b'{"hooks": {"AfterTool": {}}}', "a list"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (b'{"a":' + b"[" * 500 + b"]" * 500 + b"}", "nested"),
    ],
)
def test_a_file_that_cannot_be_understood_is_left_alone(tmp_path, data, cause):
    path = tmp_path / "settings.json"
    path.write_bytes(data)
    with pytest.raises(SetupError, match=cause):
        install(path)
    assert path.read_bytes() == data


@pytest.mark.parametrize("name", ["claude-code", "codex"])
@pytest.mark.parametrize("text", ["{} // mine", '{"a": 1,}'])
def test_hooks_are_not_put_in_a_file_that_the_agent_would_ignore(tmp_path, name, text):
    path = tmp_path / "settings.json"
    path.write_text(text)
    with pytest.raises(SetupError, match="ignores a file with comments"):
        install(path, agent=AGENTS[name])
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("words", "file", "event", "timeout"),
    [
        ("claude-code", "project/.claude/settings.json", "PreToolUse", 3600),
        ("claude-code --local", "project/.claude/settings.local.json", "PreToolUse", 3600),
        ("codex --user", "home/.codex/hooks.json", "PreToolUse", 3600),
        ("gemini", "project/.gemini/settings.json", "BeforeTool", 3_600_000),
    ],
)
def test_the_commands_write_each_agents_own_file(workspace, tmp_path, words, file, event, timeout):
    env = {name: value for name, value in os.environ.items() if name.startswith("XDG_")}
    here = {"cwd": workspace, "env": env | {"HOME": str(tmp_path / "home")}, "capture_output": True}
    assert subprocess.run([SANDBOX, "install", *words.split(), "--policy", "absent.yaml"], **here).returncode == 125
    (workspace / "mine.yaml").write_text("deny: []")
    subprocess.run([SANDBOX, "install", *words.split(), "--policy", "mine.yaml"], check=True, **here)
    ((hook,),) = (group["hooks"] for group in json.loads((tmp_path / file).read_text())["hooks"][event])
    assert hook["timeout"] == timeout
    assert f"--policy {workspace}/mine.yaml --deadline 3570 ||" in hook["command"]
    subprocess.run([SANDBOX, "uninstall", *words.split()], check=True, **here)
    assert not (tmp_path / file).exists() and os.listdir(workspace) == ["mine.yaml"]


@pytest.mark.parametrize("permissions", [None, {"allow": ["Read"]}, {"deny": ["Workflow", "Read(a)"]}])
def test_claude_codes_workflow_tool_is_denied_for_as_long_as_the_hooks_are_there(tmp_path, permissions):
    path, claude = tmp_path / "settings.json", AGENTS["claude-code"]
    text = json.dumps({"model": "a"} | ({"permissions": permissions} if permissions else {}), indent=2)
    path.write_text(text)
    assert [install(path, agent=claude), install(path, agent=claude)] == [True, False]
    assert json.loads(path.read_text())["permissions"]["deny"][-1] == "Workflow(*)"
    settings = Settings(str(path))
    installing.uninstall(settings, claude)
    settings.save()
    assert path.read_text() == text
