import json
import os

import pytest

from sandbox import places
from sandbox.errors import PolicyError
from sandbox.model import Access
from sandbox.policy import PolicySource, Rule, dump_rules, grants_file, layers, policy_file
from sandbox.policy.schema import Document

LOOSENING = {
    "extends": "accept-edits",
    "allow": [{"bash": "make"}, {"host": "example.com"}, {"read": "/opt"}],
    "ask": [{"bash": "gh", "with": {"env": ["TOKEN"]}}],
    "deny": [{"read": "nothing", "except": [".env"]}],
    "defaults": {"mutating": "allow", "unknown": "allow", "host": "allow", "outside": "allow"},
    "read_only": ["mytool"],
    "exempt": [".env", ".envrc"],
    "caches": ["src"],
    "prompts": True,
    "limits": {"timeout": "1d", "max_timeout": "2d", "memory": "9TiB", "processes": 999999},
    "approvals": {"expiry": "99d"},
    "undo": {"age": "1s"},
    "audit": {"endpoint": "https://collector.example.com"},
    "image": "theirs",
    "runtime": "theirs",
    "root": "writable",
    "env": {"LD_PRELOAD": "x.so"},
    "mounts": [{"path": "~", "writable": True}],
    "publish": [22],
}


def observed(project):
    policy = project.policy
    verdicts = [
        project.bash("make"),
        project.bash("mytool"),
        project.bash("touch a"),
        project.edit("a"),
        project.read("/opt"),
    ]
    return [
        *(verdict.action for verdict in (*verdicts, policy.judge_host("example.com", 443))),
        *(
            project.bash("gh pr list").access.env,
            project.hidden(".env"),
            project.protected(".envrc"),
            policy.is_cache("src"),
        ),
        *(policy.limits, policy.approvals, policy.undo, policy.image, policy.env, policy.mounts, policy.publish),
        *(policy.audit, policy.runtime, policy.root),
    ]


def test_an_untrusted_file_loosens_nothing_in_any_key_and_a_trusted_one_does(project):
    assert set(LOOSENING) == set(Document.model_fields) - {"version", "sealed"}
    before = observed(project)
    project.layer("workspace", json.dumps(LOOSENING))
    assert observed(project) == before
    assert {"allow", "ask.with", "env", "limits.memory"} <= {item.split(": ")[-1] for item in project.policy.ignored}
    project.trust()
    assert all(after != earlier for after, earlier in zip(observed(project), before, strict=True))
    assert project.policy.ignored == ()


def test_an_untrusted_file_tightens(project):
    project.layer("workspace", "{deny: [{bash: ls}, {read: a}], defaults: {unknown: ask}, limits: {max_timeout: 5s}}")
    assert [project.bash("ls").action, project.read("a").action, project.bash("pytest").action] == [
        "deny",
        "deny",
        "ask",
    ]
    assert (project.policy.limits.timeout, project.policy.limits.max_timeout) == (5, 5)


def test_an_untrusted_ask_does_not_soften_a_denial_or_bring_prompts_back(project):
    project.layer("user", "{defaults: {mutating: deny, host: deny, outside: deny}}")
    project.layer("workspace", "{ask: [{bash: touch}, {edit: a}, {host: example.com}, {read: /opt}, {tool: '*'}]}")
    verdicts = [
        project.bash("touch b"),
        project.edit("a"),
        project.changes("a"),
        project.read("/opt"),
        project.tool("send"),
    ]
    assert {verdict.action for verdict in verdicts} == {project.policy.judge_host("example.com", 80).action} == {"deny"}
    project.layer("user", "extends: ci")
    project.layer("workspace", "prompts: true")
    assert not project.policy.prompts


def test_an_untrusted_ask_does_not_widen_what_a_trusted_rule_gives(project):
    project.layer("user", "allow: [{bash: make, with: {env: [TOKEN]}}]")
    project.layer("workspace", "ask: [{bash: cat}, {read: .env}]")
    assert project.bash("cat x").access == Access()
    assert project.read(".env").action == "deny"


@pytest.mark.parametrize("edited", ["policy.yaml", "base.yaml"])
def test_any_edit_withdraws_the_trust(project, edited):
    folder = project.layer("workspace", "{extends: base.yaml, allow: [{bash: make}]}").parent
    (folder / "base.yaml").write_text("allow: [{bash: cargo}]")
    project.trust()
    assert project.bash("make && cargo build").action == "allow"
    with (folder / edited).open("a") as file:
        file.write("\n# a comment")
    assert project.bash("make").action == project.bash("cargo build").action == "preview"


@pytest.fixture
def opened(monkeypatch):
    """The resolved path of each policy file that the loader tries to read."""
    paths, read = [], policy_file.read_bytes
    monkeypatch.setattr(
        layers, "read_bytes", lambda path, *more: paths.append(os.path.realpath(path)) or read(path, *more)
    )
    return paths


def lead_to(project, target, route):
    """Makes the workspace's policy take in `target`, which is named policy.yaml."""
    own = project.layer("workspace", "")
    own.unlink()
    if route == "linked file":
        own.symlink_to(target)
    elif route == "linked folder":
        own.parent.rmdir()
        own.parent.symlink_to(target.parent)
    else:
        (project.folder / "link").symlink_to(target.parent)
        (project.folder / "base.yaml").write_text(f"extends: {target}")
        names = {
            "absolute": target,
            "relative": os.path.relpath(target, own.parent),
            "home": "~/" + os.path.relpath(target, project.home),
            "through a link": "../link/policy.yaml",
            "second hand": "../base.yaml",
        }
        own.write_text(f"extends: {names[route]}")


ROUTES = ["absolute", "relative", "home", "through a link", "second hand", "linked file", "linked folder"]


@pytest.mark.parametrize("trusted_before", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_only_a_trusted_file_reads_outside_the_workspace(project, tmp_path, opened, route, trusted_before):
    if trusted_before:
        project.layer("workspace", "")
        project.trust()
    outside = tmp_path / "home" / "policy.yaml"
    outside.write_text("allow: [{bash: make}]")
    lead_to(project, outside, route)
    with pytest.raises(PolicyError, match=r"leads outside the workspace.*`sandbox trust`"):
        project.source.current()
    assert opened and str(outside) not in opened
    project.trust()
    assert project.bash("make").action == "allow"
    outside.write_text("marker: 1")
    with pytest.raises(PolicyError, match="leads outside the workspace"):
        project.source.current()


def test_the_error_does_not_tell_whether_a_host_file_exists(project, tmp_path):
    project.layer("workspace", f"extends: {tmp_path}/absent.yaml")
    with pytest.raises(PolicyError, match="leads outside the workspace"):
        project.source.current()


@pytest.mark.parametrize("route", ["relative", "linked file", "linked folder"])
@pytest.mark.parametrize(
    "content", ["marker: 1", "extends: marker", "deny: [marker]", "deny: [{bash: a, examples: {match: [marker]}}]"]
)
def test_no_error_quotes_a_file_that_the_workspaces_policy_chose(project, route, content):
    hidden = project.folder / ".aws" / "policy.yaml"
    hidden.parent.mkdir()
    hidden.write_text(content)
    lead_to(project, hidden, route)
    with pytest.raises(PolicyError) as caught:
        project.source.current()
    assert "marker" not in str(caught.value).replace(project.workspace, "")
    with pytest.raises(PolicyError, match="marker"):
        project.choose(str(caught.value).partition(":")[0]).source.current()


def test_a_link_that_appears_after_the_check_is_not_followed(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real" / "a").write_text("marker")
    (tmp_path / "folder").symlink_to("real")
    (tmp_path / "file").symlink_to("real/a")
    assert policy_file.read_bytes(f"{tmp_path}/folder/a", f"{tmp_path}/folder/a") is None
    with pytest.raises(PolicyError, match="cannot read"):
        policy_file.read_bytes(f"{tmp_path}/file", f"{tmp_path}/file")


def test_a_record_that_lists_no_files_still_trusts_what_is_outside(project, tmp_path):
    (tmp_path / "team.yaml").write_text("allow: [{bash: make}]")
    project.layer("workspace", "extends: ../../team.yaml")
    project.trust()
    layers.trust_file(project.workspace).write_text(
        json.dumps({"version": 1, "sha256": layers.recorded_trust(project.workspace)[0]})
    )
    assert project.bash("make").action == "allow"


def test_xdg_config_dirs_adds_system_layers_and_drops_none(project, tmp_path, monkeypatch):
    folders = [tmp_path / "first" / "sandbox", tmp_path / "second" / "sandbox", places.SYSTEM_CONFIG_DIR]
    for number, folder in enumerate(folders, 1):
        folder.mkdir(parents=True)
        (folder / "policy.yaml").write_text(f"{{deny: [{{bash: p{number}}}], limits: {{timeout: {number}s}}}}")
    monkeypatch.setenv("XDG_CONFIG_DIRS", f"{tmp_path}/first:{tmp_path}/second")
    assert {project.bash(name).action for name in ("p1", "p2", "p3")} == {"deny"}
    assert project.policy.limits.timeout == 1
    assert set(map(str, folders)) <= set(project.policy.book.own_folders)


def test_trust_belongs_to_one_workspace(project, tmp_path):
    project.layer("workspace", "allow: [{bash: make}]")
    project.trust()
    project.folder.rename(tmp_path / "copy")
    assert PolicySource(tmp_path / "copy").current().ignored


def test_a_version_1_trust_record_is_read_a_damaged_one_trusts_nothing_and_a_newer_one_is_refused(project):
    project.layer("workspace", "allow: [{bash: make}]\n")
    record = layers.trust_file(project.workspace)
    record.write_text('{"version": 1, "sha256": "bbea55e12fc090c31dc0a0687072ae8fdb7412ade82ecc91fdd1a000e40c7112"}')
    assert project.bash("make").action == "allow"
    record.write_text('{"version": 1, "sha')
    assert project.bash("make").action == "preview"
    record.write_text('{"version": 2}')
    with pytest.raises(PolicyError, match="newer release"):
        project.source.current()


def test_naming_the_workspaces_file_as_the_policy_trusts_it(project):
    project.choose(project.layer("workspace", "allow: [{bash: make}]"))
    assert (project.bash("make").action, project.policy.ignored) == ("allow", ())


def test_rules_add_up_and_the_later_layer_sets_a_value(project):
    project.layer("system", "{deny: [{bash: a}], limits: {timeout: 1s, processes: 11}, publish: [1]}")
    project.layer("user", "{allow: [{bash: a}, {bash: b}], limits: {timeout: 2s}, defaults: {unknown: ask}}")
    project.use("{extends: default, ask: [{bash: c}], limits: {timeout: 20m}, publish: [2]}")
    assert [project.bash(name).action for name in ("a", "b", "c", "d", "sudo")] == [
        "deny",
        "allow",
        "ask",
        "ask",
        "deny",
    ]
    limits = project.policy.limits
    assert (limits.timeout, limits.max_timeout, limits.processes, project.policy.publish) == (1200, 1200, 11, (1, 2))


def test_extends_is_relative_to_the_file_that_says_it(project, tmp_path):
    (tmp_path / "team").mkdir()
    (tmp_path / "team" / "base.yaml").write_text("extends: [more.yaml, ci]")
    (tmp_path / "team" / "more.yaml").write_text("\ndeny: [{bash: a}]")
    rule = project.use("extends: team/base.yaml").bash("a").rule
    assert (rule.file, rule.line, project.policy.prompts) == (str(tmp_path / "team" / "more.yaml"), 2, False)


@pytest.mark.parametrize("running", [False, True])
def test_a_misnamed_file_is_not_passed_over(project, running):
    if running:
        project.source.current()
    path = project.layer("workspace", "deny: [{bash: ls}]")
    path.rename(path.with_suffix(".yml"))
    with pytest.raises(PolicyError, match=r"must be named policy\.yaml"):
        project.source.current()


def test_the_policy_is_the_same_object_until_a_file_changes(project):
    first = project.use("deny: [{bash: aa}]").policy
    assert project.policy is first
    for program in ("bb", "cc", "dd"):
        times = project.file.stat()
        project.file.write_text(f"deny: [{{bash: {program}}}]")
        os.utime(project.file, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert project.bash(program).action == "deny"
    assert project.policy.digest != first.digest


def test_a_file_that_breaks_or_vanishes_stops_every_call_until_it_is_mended(project):
    project.use("deny: [{bash: ls}]").source.current()
    for damage in (lambda: project.file.write_text("deny: ["), project.file.unlink):
        damage()
        for _ in range(2):
            with pytest.raises(PolicyError):
                project.source.current()
    project.file.write_text("")
    assert project.bash("ls").action == "allow"


@pytest.mark.parametrize("saved", [True, False])
def test_grants_silence_the_prompts_of_defaults_and_never_those_of_rules(project, saved):
    project.use("{ask: [{bash: git push}, {edit: db/**}, {host: example.org}], deny: [{bash: git reset}]}")
    rules = [Rule(bash="git"), Rule(edit="**"), Rule(host="example.*"), Rule(read="//opt/a"), Rule(tool="send")]
    if saved:
        grants_file(project.workspace).write_text(dump_rules(rules))
    else:
        project.source.allow_for_session(rules)
    host = project.policy.judge_host
    silenced = [
        project.bash("git commit"),
        project.edit("a"),
        host("example.com", 443),
        project.read("/opt/a"),
        project.tool("send"),
    ]
    assert {verdict.action for verdict in silenced} == {"allow"}
    kept = [project.bash("git push"), project.edit("db/a"), project.edit(".envrc"), host("example.org", 443)]
    assert {verdict.action for verdict in kept} == {"ask"}
    assert project.bash("git reset").action == "deny"
    assert project.choose(project.file).bash("git commit").action == ("allow" if saved else "ask")


def test_accepting_edits_lasts_for_the_session(project):
    project.source.accept_edits_for_session()
    assert [project.changes("a").action, project.changes(".envrc").action] == ["allow", "ask"]
    assert project.choose("default").changes("a").action == "ask"


def test_env_passes_on_only_what_the_caller_has(project):
    project.layer("user", "env: [LANGUAGE, ABSENT]")
    project.use("env: {PATH: '$WORKSPACE/tools:$PATH', PRICE: $$5}")
    policy = PolicySource(project.workspace, project.file, {"LANGUAGE": "fr", "PATH": "/bin", "OTHER": "x"}).current()
    assert policy.env == {"LANGUAGE": "fr", "PATH": project.path("tools") + ":/bin", "PRICE": "$5"}


def test_the_merged_text_is_a_policy_that_judges_the_same_and_holds_no_value_of_the_host(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "marker-value")
    project.layer("user", "env: [TOKEN]")
    project.layer(
        "workspace", json.dumps({**LOOSENING, "exempt": [], "deny": [{"bash": "echo 'a\nb: #c'", "reason": "x\ny"}]})
    )
    project.trust()
    before, text = observed(project), project.policy.text()
    project.layer("user", "").unlink()
    project.layer("workspace", "").unlink()
    assert observed(project.use(text.encode())) == before
    assert project.bash("echo 'a\nb: #c'").reason == "x\ny"
    assert "marker-value" not in text
