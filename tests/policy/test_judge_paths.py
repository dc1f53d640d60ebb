import pytest

from sandbox.model import Access, Change, ChangeKind, Effect
from sandbox.policy import Rule


def outcome(verdict):
    return f"{verdict.action} {verdict.lane}"


@pytest.mark.parametrize("name", ["src/a.py", ".", ".git/config", "/tmp/notes", "/usr/include/stdio.h"])
def test_reading_the_workspace_the_scratch_folder_and_the_toolchain_needs_no_prompt(project, name):
    verdict = project.read(name)
    assert (outcome(verdict), verdict.access) == ("allow read", Access())


@pytest.mark.parametrize("name", ["~/Downloads/a.csv", "/opt/data", "/usrdata"])
def test_a_path_outside_asks_and_is_then_readable_but_never_writable(project, name):
    verdict = project.read(name)
    assert (outcome(verdict), verdict.rule, verdict.access) == (
        "ask read",
        None,
        Access(readable=(project.path(name),)),
    )
    assert project.use("allow: [{edit: '//**'}, {edit: '**'}]").edit(name).action == "deny"


def test_the_hosts_processes_cannot_be_read(project):
    assert project.read("/proc/1/environ").action == "deny"


def test_only_a_rule_that_names_a_place_outside_allows_reading_there(project):
    project.use(
        "{allow: [{read: '**'}, {read: '/**'}, {read: '*.csv'}, {read: ~/Downloads/**}], mounts: [/srv/models]}"
    )
    assert project.read("/opt/a.csv").action == "ask"
    assert project.read("~/Downloads").action == project.read("~/Downloads/a").action == "allow"
    assert project.read("~/Downloads/id_rsa").action == "deny"
    assert (project.read("/srv/models/a").action, project.read("/srv/models/a").access) == ("allow", Access())


def test_a_read_under_ask_is_hidden_until_it_is_approved(project):
    project.use("ask: [{read: hr/**}]")
    assert project.hidden("hr/pay.csv")
    assert (project.read("hr").action, project.read("hr").access.files) == ("ask", (project.path("hr"),))


def test_a_file_tools_change_is_judged_by_the_edit_rules(project):
    project.use("{allow: [{edit: docs/**}], ask: [{edit: docs/api/**}], deny: [{edit: '*.lock', reason: Run uv.}]}")
    verdicts = [project.edit(name) for name in ("a.py", "docs/a.md", "docs/api/a.md")]
    assert [outcome(verdict) for verdict in verdicts] == ["preview write", "allow write", "ask write"]
    assert [verdict.access.writable for verdict in verdicts] == [(), (), (project.path("docs/api/a.md"),)]
    assert (project.edit("docs/a.lock").action, project.edit("a.lock").reason) == (
        "deny",
        "a.lock is protected. Run uv.",
    )


@pytest.mark.parametrize("policy", ["default", "read-only", "ci"])
def test_writing_to_the_scratch_folder_is_free(project, policy):
    verdict = project.choose(policy).edit("/tmp/try.py")
    assert (outcome(verdict), verdict.effect, verdict.scratch) == ("allow read", "read_only", True)


def test_changes_are_applied_if_all_are_allowed_and_dropped_if_any_is_denied(project):
    project.use("{allow: [{edit: dist/**}], deny: [{edit: dist/keep}]}")
    assert project.changes("dist/a", "dist/b").action == "allow"
    assert project.changes("dist/a", "dist/keep", "src/a").action == "deny"
    mixed = project.changes("dist/a", "src/a", "src/b")
    assert (mixed.action, mixed.reason) == ("ask", "no rule allows the change to src/a, or 1 more")
    assert [part.text for part in mixed.parts] == ["dist/a"]


def test_a_folder_made_for_an_allowed_file_needs_no_rule(project):
    project.use("allow: [{edit: '*.md'}]")
    folder = Change("docs", ChangeKind.CREATED, folder=True)
    assert project.changes(folder, "docs/a.md").action == "allow"
    assert project.changes(folder, "a.md").action == "ask"


def test_accept_edits_still_asks_about_what_reaches_further(project):
    project.choose("accept-edits")
    assert (
        project.changes("a", ".gitignore", Change("b", ChangeKind.DELETED)).action
        == project.edit("a").action
        == "allow"
    )
    for change in (".envrc", ".git/refs/heads/main", Change("l", ChangeKind.LINK, points_outside=True)):
        assert project.changes("a", change).action == "ask", change
    assert project.changes(Change(".env", ChangeKind.DELETED)).action == "deny"
    assert [project.bash(line).action for line in ("touch a", "pip install x", "git commit")] == [
        "preview",
        "ask",
        "ask",
    ]


def test_read_only_denies_every_change_whatever_earlier_layers_allow(project):
    project.layer("user", "{allow: [{bash: make}, {edit: '**'}, {host: example.com}], ask: [{bash: touch}]}")
    project.choose("read-only").source.allow_for_session([Rule(bash="pytest"), Rule(edit="**")])
    verdicts = [project.bash(line) for line in ("make", "pytest", "touch a", "# sandbox: direct\nls")]
    verdicts += [
        project.edit("a"),
        project.edit(".envrc"),
        project.changes("a"),
        project.changes(".envrc"),
        project.tool("send"),
    ]
    assert (
        {verdict.action for verdict in verdicts} == {project.policy.judge_host("example.com", 443).action} == {"deny"}
    )
    assert project.bash("git log").action == project.read("a").action == "allow"
    assert project.use("{extends: read-only, allow: [{bash: make}]}").bash("make").action == "allow"


def test_ci_denies_whatever_would_be_asked(project):
    project.use("{extends: ci, allow: [{edit: dist/**}], ask: [{bash: gh}]}")
    verdicts = [
        project.bash("gh pr list"),
        project.bash("git commit"),
        project.edit("a"),
        project.edit(".envrc"),
        project.read("/opt"),
    ]
    verdicts += [project.changes("a"), project.tool("send"), project.policy.judge_host("example.com", 443)]
    assert all(verdict.action == "deny" and "never prompts" in verdict.reason for verdict in verdicts)
    assert not project.policy.prompts
    assert [project.bash("pytest").action, project.changes("dist/a").action] == ["preview", "allow"]


def test_a_users_own_tool_is_asked_about_unless_it_only_reads_or_a_rule_decides(project):
    assert outcome(project.tool("send")) == "ask host"
    assert outcome(project.tool("look", Effect.READ_ONLY)) == "allow host"
    project.use("{allow: [{tool: 'send*'}], deny: [{tool: 'get_*', except: [get_time]}, {tool: read_file}]}")
    assert project.tool("send_mail").action == "allow"
    assert project.tool("send_mail", needs_approval=True).action == "ask"
    assert [project.tool(name, Effect.READ_ONLY).action for name in ("get_weather", "get_time")] == ["deny", "allow"]
    assert project.read("a").action == "deny"


def test_allowing_a_file_tool_does_not_open_protected_or_outside_paths(project):
    project.use("allow: [{tool: write_file}, {tool: read_file}]")
    assert [project.edit("a").action, project.edit(".envrc").action, project.read("/opt").action] == [
        "allow",
        "ask",
        "ask",
    ]


def test_a_toolchain_that_lanes_already_have_is_read_without_a_prompt(project):
    project.facts["mounted"] = lambda path: path.startswith(project.path("~/.pyenv/"))
    verdict = project.read("~/.pyenv/versions/3.12/lib/os.py")
    assert (verdict.action, verdict.access) == ("allow", Access())
