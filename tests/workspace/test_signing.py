"""Signing with keys that the tests make, through real git, ssh-keygen and gpg."""

import subprocess
import tempfile

import pytest

from sandbox import Answer
from sandbox.model import Action, Lane
from tests.support import Person, bash, on_each_backend

COMMIT = "git commit -q --allow-empty -m inside"
SIGNS = "allow: [{bash: git commit, with: {signing: true}}, {bash: git add}]"


@pytest.fixture
def ssh_key(repo, host):
    host("""
        mkdir ~/.ssh; ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/sign; ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/other
        echo "test@example.com $(cat ~/.ssh/sign.pub)" > ~/.ssh/signers
        git config --global gpg.format ssh; git config --global user.signingkey '~/.ssh/sign'
        git config --global gpg.ssh.allowedSignersFile '~/.ssh/signers'; git config --global commit.gpgsign true
    """)


@pytest.fixture
def gpg_key(repo, host, monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # The agent's socket needs a short path.
        monkeypatch.setenv("GNUPGHOME", folder)
        host("gpg -q --batch --passphrase '' --quick-gen-key 'Test User <test@example.com>' ed25519")
        host("git config --global commit.gpgsign true")
        yield
        host("gpgconf --kill all")


def last(host):
    return host("git log -1 --format='%s %G?'").strip()


@on_each_backend
def test_one_question_names_the_key_and_the_commit_is_signed_with_it(open_box, backend, ssh_key, host, home):
    box = open_box(person := Person(True), backend=backend)
    result = bash(box, f"echo two >> a.txt && git add -A && {COMMIT}; cat {home}/.ssh/sign* ~/.ssh/sign 2>&1")
    assert result.status == "denied" and not person.asked
    result = bash(box, f"echo two >> a.txt && git add -A && {COMMIT} && git log -1 --format=%G?")
    assert (result.stdout, last(host)) == ("G\n", "inside G")
    (request,) = person.asked
    assert request.verdict.access.signing and "~/.ssh/sign" in str(request.verdict.parts)


@on_each_backend
@pytest.mark.slow
def test_gpg_signs_commits_and_tags_and_its_keys_stay_outside(open_box, backend, gpg_key, host):
    box = open_box(Person(True), backend=backend)
    result = bash(box, f"{COMMIT} && git tag -s v1 -m one && gpg --list-secret-keys 2>/dev/null")
    assert (result.exit_code, result.stdout, last(host)) == (0, "", "inside G")
    host("git verify-tag v1")
    assert "none of the user's GPG keys" in bash(box, "git log -1 --show-signature 2>&1; git verify-commit HEAD").output


@pytest.mark.parametrize(
    "setting", ['user.signingkey "key::$(cat ~/.ssh/sign.pub)"', "gpg.ssh.defaultKeyCommand 'ssh-add -L'"]
)
@pytest.mark.slow
def test_a_key_that_only_the_agent_has_signs_too(open_box, ssh_key, host, monkeypatch, setting):
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(["ssh-agent", "-Da", f"{folder}/s"], stdout=-1) as agent,
    ):
        try:
            agent.stdout.readline()
            monkeypatch.setenv("SSH_AUTH_SOCK", f"{folder}/s")
            host(
                f"ssh-add -q ~/.ssh/sign; rm ~/.ssh/sign; git config --global --unset user.signingkey; "
                f"git config --global {setting}"
            )
            assert bash(open_box(Person(True)), COMMIT).exit_code == 0
        finally:
            agent.terminate()
    assert last(host) == "inside G"


@pytest.mark.parametrize("rules", [None, "allow: [{bash: git commit}]", "extends: auto"])
def test_without_a_yes_nothing_is_committed(open_box, ssh_key, host, rules):
    assert bash(open_box(Person(False), rules), COMMIT).status == "denied"
    assert last(host) == "first N"


def test_a_rule_gives_the_key_to_git_and_not_to_its_neighbours(open_box, ssh_key, host):
    box = open_box(rules=SIGNS)
    assert bash(box, f"git add -A && {COMMIT} && git status -s").exit_code == 0
    assert last(host) == "inside G"
    assert bash(box, f"{COMMIT}; sh other.sh").status == "denied"


def test_always_saves_the_grant(open_box, ssh_key, host):
    box = open_box(person := Person(Answer("always")))
    for number in range(2):
        assert bash(box, f"git add -A && git commit -q --allow-empty -m m{number}").exit_code == 0
    assert (len(person.asked), last(host)) == (1, "m1 G")


@pytest.mark.parametrize("direct", [False, True])
def test_a_script_that_commits_fails_until_it_asks_as_the_note_says(open_box, ssh_key, repo, host, direct):
    (repo / "release.sh").write_text(COMMIT)
    box = open_box(Person(True))
    result = bash(box, "sh release.sh", direct=direct)
    assert result.exit_code != 0 and "`# sandbox: signing`" in result.output and last(host) == "first N"
    assert bash(box, "# sandbox: signing\nsh release.sh").exit_code == 0
    assert last(host) == "inside G"


def test_turning_signing_on_counts_from_the_next_call(open_box, ssh_key, repo, host):
    (repo / "release.sh").write_text(COMMIT)
    host("git config --global commit.gpgsign false")
    box = open_box(Person(True))
    assert bash(box, "sh release.sh", direct=True).exit_code == 0
    host("printf '[commit]\\ngpgsign\\n' >> ~/.gitconfig")
    assert bash(box, "sh release.sh", direct=True).exit_code != 0
    assert bash(box, COMMIT).exit_code == 0 and last(host) == "inside G"


def test_only_git_objects_are_signed_and_only_with_the_configured_key(open_box, ssh_key, repo, host, home):
    (repo / "try.sh").write_text(f"""
        echo challenge > /tmp/text; "$(git config gpg.ssh.program)" -Y sign -n git -f ~/.ssh/sign /tmp/text
        ls /tmp/text.sig; git -c user.signingkey={home}/.ssh/other commit --allow-empty -m other
    """)
    result = bash(open_box(Person(True)), "# sandbox: signing\nsh try.sh")
    assert "only a commit, a tag or a push" in result.stderr and "not the key in git's settings" in result.stderr
    assert (result.stdout, last(host)) == ("", "first N")


def test_another_key_is_used_only_if_a_person_has_read_its_name(open_box, ssh_key, host, home):
    command = f"{COMMIT} -S{home}/.ssh/other"
    assert "not signed" in bash(open_box(rules=SIGNS), command).stderr
    assert bash(open_box(Person(True)), command).exit_code == 0
    assert host("git log -1 --format=%GK").strip() in host("ssh-keygen -lf ~/.ssh/other") and last(host) == "inside U"


def test_the_host_runs_the_users_signing_program_and_never_the_repositorys(open_box, ssh_key, repo, host, home):
    host("""
        printf '#!/bin/sh\\ntouch ~/$(basename $0).ran; exec ssh-keygen "$@"\\n' | tee ~/users > planted
        chmod +x ~/users planted
        git config --global gpg.ssh.program ~/users; git config gpg.ssh.program $PWD/planted
    """)
    box = open_box(rules=SIGNS)
    assert bash(box, COMMIT).exit_code == 0 and (home / "users.ran").exists()
    host("ln -sf $PWD/planted ~/users")
    assert "outside the workspace" in bash(box, COMMIT).stderr
    assert not (home / "planted.ran").exists()


def test_a_test_suites_own_repository_needs_no_key(open_box, ssh_key, repo):
    (repo / "test.sh").write_text(
        f"for d in /tmp $PYTEST_DEBUG_TEMPROOT; do cd $(mktemp -dp $d); git init -q; {COMMIT} || exit; done"
    )
    box = open_box()
    assert bash(box, "sh test.sh").exit_code == 0
    assert "does not sign" in bash(box, f"git init -q /tmp/r; cd /tmp/r && {COMMIT}").output


@pytest.mark.parametrize(
    ("configured", "command", "signs"),
    [
        ("", "git commit -m -S", False),
        ("", "git commit -aSm x", True),
        ("", "git -c commit.gpgsign=true commit -m x", True),
        ("", "git tag -u KEY v1 -m x", True),
        ("", "git push --signed", True),
        ("commit.gpgsign", "git rebase main", True),
        ("commit.gpgsign", "git cherry-pick x", True),
        ("commit.gpgsign", "git ci", True),
        ("commit.gpgsign", "npm version patch", True),
        ("commit.gpgsign", "npm version; npm version patch --no-git-tag-version", False),
        ("commit.gpgsign", "git merge --ff-only x", False),
        ("commit.gpgsign", "git rebase --abort", False),
        ("commit.gpgsign", "git commit --no-gpg-sign -m x", False),
        ("commit.gpgsign", "git -c commit.gpgsign=false commit -m x", False),
        ("commit.gpgsign", "git stash; git add .; git tag v1", False),
        ("tag.gpgsign", "git tag v1 -m x", True),
        ("tag.gpgsign", "git tag -d v1; git tag -l", False),
    ],
)
def test_the_key_is_asked_for_only_where_git_will_use_it(open_box, repo, host, configured, command, signs):
    host("git config alias.ci commit" + (f"; git config {configured} true" if configured else ""))
    verdict = open_box().check("bash", {"command": command})
    assert verdict.access.signing == signs
    assert not signs or (verdict.action, verdict.lane) == (Action.ASK, Lane.WRITE)
