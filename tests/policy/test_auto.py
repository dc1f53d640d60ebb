"""The `auto` policy asks only about what cannot be taken back."""

import pytest

from sandbox.model import Effect


@pytest.fixture
def auto(project):
    return project.choose("auto")


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("sed -i s/a/b/ x.py && rm -r old", {}),
        ("cmake -B build && make -j$(nproc) -C build > log", {}),
        ("git add -A && git commit -m x && git reset --hard HEAD~", {}),
        ("PORT=3000 npm run dev", {"background": True}),
        ("python3 -m http.server & sleep 1; curl localhost:8000; kill %1", {}),
        ("./script", {"direct": True}),
    ],
)
def test_edits_builds_local_git_and_jobs_just_run(auto, command, arguments):
    assert auto.bash(command, **arguments).action == "allow"


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("pip install a", {}),
        ("git push", {}),
        ("./script", {"network": True}),
        ("ls", {"network": True}),
        ("./script", {"files": (".env",)}),
        ("./script", {"ports": (5432,)}),
        ("./script", {"files": ("/opt/library",)}),
        ("echo x > .envrc", {"direct": True}),
    ],
)
def test_the_network_secrets_protected_paths_and_the_outside_are_asked_about(auto, command, arguments):
    assert auto.bash(command, **arguments).action == "ask"


def test_file_tools_and_your_own_tools_follow_the_same_line(auto):
    assert [auto.edit(path).action for path in ("a.py", ".envrc", ".env")] == ["allow", "ask", "deny"]
    assert (auto.read("/opt/a").action, auto.read(".env").action) == ("ask", "deny")
    assert (auto.tool("send_mail").action, auto.tool("weather", Effect.READ_ONLY).action) == ("ask", "allow")


def test_an_allowed_host_or_command_does_not_let_others_reach_out(project):
    project.use("extends: auto\nallow: [{host: example.com}, {bash: npm ci}]")
    assert project.bash("npm ci").action == "allow"
    assert [project.bash(line).action for line in ("git push https://example.com/r", "npm ci; ./script")] == ["ask"] * 2


def test_a_deny_rule_is_not_got_round_by_words_that_are_known_only_at_run_time(project):
    project.use("extends: auto\ndeny: [{bash: git push}]")
    assert (project.bash('eval "$x"').lane, project.bash('eval "$x"', direct=True).action) == ("preview", "ask")
