import subprocess

import pytest

from sandbox.workspace.repository import Repository

SETTINGS = ".vscode/settings.json"


@pytest.fixture
def git(project):
    """On `main`, with a branch `same`, and a branch `other` whose editor settings differ."""

    def run(line):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", "-C", project.workspace, *identity, *line.split()], check=True, capture_output=True)

    (project.folder / ".vscode").mkdir()
    run("init -b other")
    for text in ("old", "new"):
        (project.folder / SETTINGS).write_text(text)
        run("add .")
        run(f"commit -m {text}")
        run("switch -C main")
    run("branch same")
    repository = Repository(project.workspace)
    project.facts.update(host_runs=repository.host_runs, rewrites=repository.rewrites)
    project.use("allow: [{bash: git}, {edit: '**'}, {host: example.com}]")
    return run


def asked(project, commands):
    """The commands that ask, each of which must be asking for the settings file."""
    verdicts = {command: project.bash(command) for command in commands}
    for verdict in verdicts.values():
        assert verdict.access.writable == ((project.path(SETTINGS),) if verdict.action == "ask" else ())
    return [command for command, verdict in verdicts.items() if verdict.action == "ask"]


def test_a_command_that_will_rewrite_a_protected_file_asks_and_names_it(project, git):
    rewriting = ["git switch other", "git checkout -b x other", "git reset --hard HEAD~", "git revert other"]
    others = ["git switch same", "git switch -c x", "git reset other", "git stash", "git commit", "git pull"]
    assert asked(project, rewriting + others) == rewriting
    assert f"needs to write {SETTINGS}, which is protected" in project.bash("git switch other").reason


def test_a_protected_file_with_local_changes_matters_only_to_commands_that_would_touch_it(project, git):
    (project.folder / SETTINGS).write_text("mine")
    rewriting = ["git stash", "git stash -m drop", "git restore .", "git checkout -- ."]
    others = ["git restore src", "git checkout -- src", "git restore --staged .", "git stash drop", "git switch -c x"]
    assert asked(project, rewriting + others) == rewriting


def test_a_pull_that_is_asked_about_may_rewrite_any_protected_file(project, git):
    assert asked(project.choose("default"), ["git pull"]) == ["git pull"]


def test_a_denied_path_is_not_rewritten(project, git):
    project.use("deny: [{edit: .vscode}]")
    assert project.bash("git switch other").action == "deny"
    assert project.bash("git pull").access.writable == ()


def test_a_clone_by_itself_may_fill_its_own_folder(project, git):
    assert project.bash("git clone https://example.com/lib.git").access.writable == (project.path("lib"),)
    assert project.bash("git clone https://example.com/a . && make").access.writable == (project.path(".git"),)


def test_what_only_the_repository_shows_that_the_host_runs_is_protected(project, git):
    git("config core.hooksPath tools/hooks")
    hook = "tools/hooks/pre-commit"
    assert project.edit(hook).action == project.changes(hook).action == project.changes("lib/.git").action == "ask"
    assert project.edit(hook).access.writable == (project.path(hook),)
    assert project.edit("tools/other").action == "allow"
