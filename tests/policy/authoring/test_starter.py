import os

import pytest

from sandbox.policy.authoring.starter import ProjectNeeds, starter_text


def needs(project, files, environ=None):
    for name, text in files.items():
        (project.folder / name).write_text(text)
    return ProjectNeeds(project.policy, project.context, project.path("gitconfig"), environ or {})


def proposed(*arguments):
    return {rule.bash: rule.data()["with"] for proposal in needs(*arguments).proposals() for rule in proposal.rules}


def test_a_project_with_no_secrets_or_services_gets_a_file_that_changes_nothing(project):
    text = starter_text(needs(project, {"go.mod": "", ".env.example": "A=localhost:1"}), "default")
    before = [active.origin for active in project.policy.book.rules]
    assert [active.origin for active in project.use(text).policy.book.rules] == before


def test_the_starter_files_suggestions_work_when_uncommented(project):
    project.use(starter_text(needs(project, {}), "default").replace("  # ", "  "))
    assert [project.bash("git commit").action, project.bash("git push -f").action] == ["allow", "deny"]


def test_tests_are_offered_the_development_secrets_and_the_services_that_they_name(project):
    files = {
        "package.json": '{"scripts": {"test": "vitest"}}',
        "pnpm-lock.yaml": "",
        ".env": "CACHE=redis://localhost/0\nPGHOST=127.0.0.1\nPGPORT=6543\n# OLD=localhost:1\nAPI=https://example.com:8",
        ".env.production": "DB=localhost:2",
        "compose.yaml": "services: {db: {ports: ['127.0.0.1:3307:3306']}, web: {ports: ['8080:80']}}",
    }
    extras = {"files": [".env"], "ports": [3307, 6379, 6543]}
    assert proposed(project, files) == {"pnpm test": extras, "pnpm run test": extras}


@pytest.mark.parametrize(
    ("files", "commands"),
    [
        ({}, []),
        ({"Makefile": "all:"}, []),
        ({"Makefile": "test:", "test_device.py": "import serial"}, ["make test"]),
        ({"test_a.py": "import unittest", "tox.ini": "# no pytest here"}, ["python* -m unittest"]),
        ({"manage.py": "", "test_a.py": "from django.test import TestCase"}, ["python* manage.py test"]),
        ({"test_a.py": "def test_a(): pass"}, ["pytest", "python* -m pytest"]),
        ({"test_a.py": "import unittest", "requirements-dev.txt": "pytest>=8"}, ["pytest", "python* -m pytest"]),
        ({"pyproject.toml": "[tool.pytest.ini_options]"}, ["pytest", "python* -m pytest"]),
    ],
)
def test_secrets_are_offered_only_to_test_runners_that_the_project_uses(project, files, commands):
    assert list(proposed(project, {".env": "A=1", **files})) == commands


@pytest.mark.parametrize(
    ("config", "extras"),
    [
        ("\turl = git@example.com:a/b.git", {"ssh_agent": True}),
        ("\turl = ssh://example.com:22/a\n\tfetch = a\n\tfetch = b", {"ssh_agent": True}),
        ('\turl = https://example.com/a\n[credential]\n\thelper = "!echo password=$GIT_TOKEN"', {"env": ["GIT_TOKEN"]}),
        ("\turl = /srv/git/a", None),
    ],
)
def test_git_is_offered_what_its_remotes_need(project, config, extras):
    assert proposed(project, {"gitconfig": f'[remote "origin"]\n{config}\n'}).get("git push") == extras


def test_tokens_are_offered_by_name_and_no_secret_is_written(project):
    files = {
        "gitconfig": '[remote "origin"]\n\turl = https://me:marker-value@github.example.com/a',
        ".npmrc": "//packages.example.com/:_authToken=${NPM_TOKEN}\n_password=marker-value",
    }
    environ = {"GITHUB_TOKEN": "marker-value"}
    found = proposed(project, files, environ)
    assert (found["gh"], found["npm ci"]) == ({"env": ["GITHUB_TOKEN"]}, {"env": ["NPM_TOKEN"], "files": [".npmrc"]})
    assert "marker-value" not in starter_text(needs(project, files, environ), "default")


def test_files_that_cannot_be_read_are_passed_over(project):
    os.mkfifo(project.folder / "package.json")
    assert proposed(project, {"gitconfig": "not a config"}) == {}
