"""What an agent refused or asked about before our hook was installed, it still does."""

import subprocess

import pytest

from sandbox.integrations.hooks.claude_code import SettingsRules
from sandbox.policy import PolicySource
from tests.support import git, write


def permissions(path, **lists):
    write(path, {"permissions": lists})


def policy_of(start):
    source = PolicySource(start)
    source.include(SettingsRules(str(start), str(start.parent / "user"), ()))
    return source.current()


def test_its_path_rules_bind_the_text_and_the_mounts(claude, project, backend):
    claude.options = ["--backend", backend]
    claude.policy("allow: [{bash: python3}]")
    for name in ("secrets/db.txt", "src/secrets/db.txt", "diary.txt", "fixed.txt", "careful.txt"):
        write(project / name, "marker\n")
    assert claude.run("cat secrets/db.txt").stdout == "marker\n"
    deny, ask = ["Read(./secrets/**)", "Edit(/fixed.txt)"], ["Read(diary.txt)", "Edit(careful.txt)"]
    permissions(project / ".claude/settings.json", deny=deny, ask=ask)
    assert "Read(./secrets/**)" in claude.shell("cat secrets/db.txt").reason
    assert claude.shell("echo x > fixed.txt").decision == "deny"
    assert claude.shell("echo x > careful.txt").decision == "ask"
    asked = claude.shell("cat diary.txt")
    assert (asked.decision, claude.carry_out(asked).stdout) == ("ask", "marker\n")
    assert sorted(claude.run("grep -rlx marker .").stdout.split()) == ["./careful.txt", "./fixed.txt"]
    for name in ("fixed", "careful"):
        assert "Read-only file system" in claude.run(f"""python3 -c "open('{name}' + '.txt', 'w')" """).stderr


def test_managed_drop_ins_bind_as_they_come_and_go(claude, own_settings):
    folder = own_settings / "managed/managed-settings.d"
    assert claude.shell("uname").decision == "allow"
    for name in (".hidden.json", "old.json.bak"):
        permissions(folder / name, deny=["Bash(uname:*)"])
    assert claude.shell("uname").decision == "allow"
    permissions(folder / "10-team.json", deny=["Bash(uname:*)"])
    assert claude.shell("uname").decision == "deny"
    (folder / "10-team.json").unlink()
    assert claude.shell("uname").decision == "allow"


def test_a_push_keeps_its_remotes_host_beside_a_bash_rule(claude, project):
    script = "git init -q && git remote add origin https://git.example.com/a.git"
    subprocess.run(script, shell=True, cwd=project, check=True)
    permissions(project / ".claude/settings.json", deny=["Bash(terraform destroy:*)"])
    assert "git.example.com" in claude.shell("git push origin main").reason


def test_a_websocket_is_bound_by_host_rules(claude):
    claude.policy("deny: [{host: a.example.com}]\nask: [{host: b.example.com}]")
    answers = [claude.before("Monitor", {"ws": {"url": f"wss://{name}.example.com/feed"}}) for name in "abc"]
    assert [answer.decision for answer in answers] == ["deny", "ask", "pass"]
    assert claude.before("Monitor", {"ws": {"url": "wss://c.example.com"}, "command": "ls"}).decision == "deny"


@pytest.mark.parametrize(
    ("rules", "bound", "free"),
    [
        (["Edit(./top)"], ["top", "src/top", "top/a"], ["../top"]),
        (["Edit(lib/**)"], ["lib/a", "src/lib/a"], ["/usr/lib/a", "node_modules/a/lib/a"]),
        (["Edit(*.lock)"], ["node_modules/a/a.lock"], []),
        (["Edit(d/e/**)"], ["d/e/f"], ["src/d/e/f"]),
        (["Edit(/top)"], ["top"], ["src/top", "/top"]),
        (["Edit(//srv/a)"], ["/srv/a"], ["srv/a"]),
        (["Edit(*.cfg)", "Edit(!sample.cfg)"], ["a.cfg"], ["sample.cfg", "src/sample.cfg"]),
        (["Edit(!a.cfg)", "Edit(*.cfg)"], ["a.cfg"], []),
        (["Edit", 3, "(", "Edit([)", "Edit(a)"], ["a"], ["b"]),
    ],
)
def test_a_path_rule_means_what_it_does_to_claude_code(workspace, rules, bound, free):
    permissions(workspace / ".claude/settings.json", deny=rules)
    policy = policy_of(workspace)
    assert [name for name in bound + free if policy.protected(str((workspace / name).resolve()))] == bound


def test_each_file_has_its_own_base_and_nothing_in_one_loosens(workspace):
    git(workspace, "init", "-q")
    start = workspace / "src"
    permissions(workspace / "user/settings.json", deny=["Edit(/a)"], allow=["Edit(b)"])
    write(workspace / ".claude/settings.local.json", '{"permissions": 1, "permissions": {"deny": ["Edit(/b)"]}}')
    its_sandbox = {"filesystem": {"denyWrite": ["./c", "/srv/c"]}, "network": {"deniedDomains": ["a.example.com"]}}
    write(start / ".claude/settings.json", {"sandbox": its_sandbox})
    write(start / ".claude/settings.local.json", "{")
    policy = policy_of(start)
    assert not policy.protected(f"{start}/a")
    assert all(map(policy.protected, (f"{workspace}/user/a", f"{start}/b", f"{start}/c", "/srv/c")))
    assert policy.judge_host("a.example.com").action == "deny"


def test_codexs_prefix_rules_bind(codex, project):
    codex.policy("prompts: false")
    rules = project / ".codex/rules/team.rules"
    write(
        rules,
        'prefix_rule(pattern=["git", ["log", "show"]], decision="forbidden", justification="Not here.")\n'
        'prefix_rule(["uname"], "prompt")\nprefix_rule(pattern=["sudo"])',
    )
    assert "Not here." in codex.shell("true && git show").reason
    assert [codex.shell(command).decision for command in ("uname", "sudo ls", "git diff")] == ["deny", "deny", "allow"]
    write(rules, 'for name in ["a"]:\n    prefix_rule(pattern=[name], decision="forbidden")')
    assert "line 2 is computed" in codex.shell("ls").reason
    write(rules, f'prefix_rule({[["a", "b"]] * 40}, "prompt")')
    assert "more than 1,000" in codex.shell("ls").reason


def test_geminis_prefix_rules_bind_by_their_priority(gemini, own_settings):
    rule = '[[rule]]\ntoolName = "run_shell_command"\ncommandPrefix = {}\ndecision = "{}"\npriority = {}\n'.format
    rules = rule('["git", "uname"]', "deny", 10) + rule('"git status"', "allow", 20) + rule('"git log"', "allow", 5)
    write(own_settings / ".gemini/policies/mine.toml", rules + rule('"ls"', "deny", 1) + 'modes = ["plan"]')
    answers = [gemini.shell(command).decision for command in ("uname", "git log", "git status", "ls")]
    assert answers == ["deny", "deny", "pass", "pass"]
