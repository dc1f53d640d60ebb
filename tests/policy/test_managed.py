import os
import subprocess
import sys
from textwrap import dedent

import pytest

from sandbox import PolicyError, places
from sandbox.policy import Rule
from sandbox.policy.merging import ExtraMount
from tests.support import write

GIB = 1 << 30


@pytest.fixture
def manage(monkeypatch):
    monkeypatch.setattr("sandbox.policy.layers._ADMINISTRATORS", (0, os.getuid()))
    return lambda text: write(places.MANAGED_POLICY, dedent(text).lstrip("\n"))


def held_back(project):
    return [item.split(": ", 1)[1].split(", by ")[0] for item in project.policy.managed.held_back]


@pytest.mark.parametrize("policy", ["evaluation", "accept-edits"])
def test_a_shipped_policy_does_not_loosen_a_managed_default(project, manage, policy):
    project.choose(policy)
    assert project.changes("a.py").action == "allow"
    manage("defaults: {mutating: preview, unknown: preview}")
    assert project.bash("./script").lane == "preview"
    assert project.changes("a.py").action != "allow"


@pytest.mark.parametrize(
    ("default", "loosening", "judge"),
    [
        ("unknown", "bash: '*'", lambda project: project.bash("./script")),
        ("mutating", "bash: rm", lambda project: project.bash("rm a")),
        ("mutating", "edit: '**'", lambda project: project.edit("a")),
        ("mutating", "tool: '*'", lambda project: project.edit("a")),
        ("outside", "read: //srv", lambda project: project.read("/srv/a")),
        ("host", "host: '*'", lambda project: project.policy.judge_host("example.com")),
    ],
)
@pytest.mark.parametrize("section", ["allow", "ask"])
@pytest.mark.parametrize("floor", ["ask", "deny"])
def test_no_later_rule_lifts_a_managed_default(project, manage, default, loosening, judge, section, floor):
    project.layer("user", f"{section}: [{{{loosening}}}]")
    assert judge(project).action == section
    manage(f"defaults: {{{default}: {floor}}}")
    assert judge(project).action == floor


def test_the_managed_files_own_rules_lift_its_defaults_and_answers_do_not(project, manage):
    manage("{defaults: {host: ask}, allow: [host: packages.example.com]}")
    project.source.allow_for_session([Rule(host="other.example.com"), Rule(bash="make")])
    assert project.policy.judge_host("packages.example.com").action == "allow"
    assert project.policy.judge_host("other.example.com").action == "ask"
    assert project.bash("make").action == "allow"


def test_later_layers_still_tighten(project, manage):
    manage("{defaults: {mutating: preview}, limits: {memory: 4GiB}, allow: [bash: make], prompts: true}")
    project.use("{defaults: {mutating: deny}, limits: {memory: 1GiB}, deny: [bash: make], prompts: false}")
    assert (project.edit("a").action, project.bash("make").action) == ("deny", "deny")
    assert (project.policy.limits.memory, project.policy.prompts, held_back(project)) == (GIB, False, [])


def test_limits_are_ceilings(project, manage):
    manage("limits: {memory: 2GiB, max_timeout: 5m}")
    limits = project.use("limits: {memory: 8GiB, timeout: 2h, processes: 77}").policy.limits
    assert (limits.memory, limits.timeout, limits.max_timeout, limits.processes) == (2 * GIB, 300, 300, 77)


def test_a_managed_list_is_closed_even_if_it_is_empty(project, manage):
    project.use("{exempt: [.env], mounts: [/srv/a, {path: /srv/b, writable: true}], env: [HOME], publish: [80]}")
    assert not project.hidden(".env")
    manage("{exempt: [], mounts: [/srv/b], env: {A: b}}")
    policy = project.policy
    assert project.hidden(".env")
    assert (policy.mounts, policy.env, policy.publish) == ((ExtraMount("/srv/b"),), {"A": "b"}, (80,))
    assert held_back(project) == ["exempt", "env", "mounts"]


def test_a_list_does_not_get_round_a_managed_default(project, manage):
    manage("defaults: {unknown: deny, outside: deny}")
    project.use("{read_only: [mytool], mounts: [/srv]}")
    assert (project.bash("mytool").action, project.read("/srv/a").action) == ("deny", "deny")


def test_what_it_extends_is_managed_but_for_the_default(project, manage):
    manage("extends: ci")
    project.use("{prompts: true, allow: [bash: make]}")
    assert (project.policy.prompts, project.bash("make").action) == (False, "allow")


@pytest.mark.parametrize("given", ["secrets/prod.txt", "secrets", ".", "link"])
@pytest.mark.parametrize("action", ["ask", "deny"])
def test_with_does_not_reveal_what_it_hides(project, manage, given, action):
    (project.folder / "link").symlink_to(write(project.folder / "secrets/prod.txt", "x"))
    manage(f"{action}: [read: secrets/prod.txt]")
    project.use(f"allow: [{{bash: deploy, with: {{files: [{given}]}}}}, {{bash: serve, with: {{files: [.env]}}}}]")
    assert project.bash("deploy").action == action
    assert project.bash("serve").action == "allow"


def test_with_reaches_no_port_or_outside_file_that_it_denies(project, manage):
    manage("{defaults: {host: deny, outside: deny}, allow: [host: 'localhost:5432']}")
    project.use("""
        allow:
          - {bash: a, with: {ports: [5432]}}
          - {bash: b, with: {ports: [6379]}}
          - {bash: c, with: {files: [~/notes]}}
    """)
    assert [project.bash(name).action for name in "abc"] == ["allow", "deny", "deny"]


def test_policy_show_says_what_was_held_back_and_by_what(project, manage, command_line):
    managed = manage("limits: {memory: 1GiB}\ndefaults:\n  host: ask\n")
    user = project.layer("user", "allow:\n  - host: example.com\n  - bash: make\nlimits: {memory: 2GiB}\n")
    shown = command_line("policy", "show").out
    assert f"#   {managed} (managed)\n" in shown
    assert (
        "# Held back by the managed policy:\n"
        f"#   {user}:4: limits.memory, by {managed}:1: limits.memory\n"
        f"#   {user}:2: allow host: example.com, by {managed}:3: defaults.host\n"
    ) in shown
    assert "- bash: make  # line 3" in shown and "- host: example.com" not in shown


@pytest.mark.parametrize("which", ["file", "folder", "extended"])
def test_a_file_that_others_can_change_stops_every_call(project, manage, which):
    file = manage("extends: more.yaml")
    paths = {"file": file, "folder": file.parent, "extended": write(file.parent / "more.yaml", "prompts: false")}
    paths[which].chmod(0o777)
    with pytest.raises(PolicyError, match=f"only root .* `chmod go-w {paths[which]}`"):
        project.source.current()


def test_a_file_of_another_user_stops_every_call(project, manage, monkeypatch):
    manage("prompts: false")
    monkeypatch.setattr("sandbox.policy.layers._ADMINISTRATORS", ())
    with pytest.raises(PolicyError, match="chown root"):
        project.source.current()


def test_a_misnamed_file_is_not_passed_over(project):
    write(places.MANAGED_POLICY.with_suffix(".yml"), "prompts: false")
    with pytest.raises(PolicyError, match=r"must be named managed\.yaml"):
        project.source.current()


@pytest.mark.skipif(os.getuid() != 0, reason="only root can make a file of root's")
def test_no_variable_moves_the_real_file(workspace, tmp_path):
    """The file is put in /etc in a mount namespace, where the machine does not see it."""
    file = write(tmp_path / "managed.yaml", "deny: [{bash: make, reason: The administrator says no.}]")
    namespace = ["bwrap", "--dev-bind", "/", "/", "--overlay-src", "/etc", "--tmp-overlay", "/etc"]
    namespace += ["--ro-bind", file, "/etc/sandbox/managed.yaml"]
    moved = dict.fromkeys(["HOME", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS", "XDG_STATE_HOME"], str(tmp_path / "elsewhere"))
    code = "from sandbox import Sandbox; print(Sandbox('.', 'evaluation').check('bash', {'command': 'make'}).reason)"
    printed = subprocess.check_output([*namespace, sys.executable, "-c", code], cwd=workspace, env=os.environ | moved)
    assert printed == b"The administrator says no.\n"
