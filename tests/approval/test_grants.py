"""Proposals, as a person is offered them: from the real policy's verdict, and tried against it."""

import os

import pytest

from sandbox import Sandbox
from sandbox.approval import Request
from sandbox.model import Effect
from sandbox.pipeline.services import Services
from sandbox.policy import Intent, PolicyContext, PolicySource
from sandbox.workspace.policy_context import resolver
from tests.approval.samples import change
from tests.support import git

POLICY = """
allow: [{bash: make check}, {edit: docs/**}]
ask: [{bash: npm publish}, {edit: migrations/**}, {host: asked.example.com}]
"""


@pytest.fixture
def offered(workspace, tmp_path):
    (tmp_path / "p.yaml").write_text(POLICY)
    source, root = PolicySource(workspace, tmp_path / "p.yaml"), str(workspace)
    context = PolicyContext(root, root, os.path.expanduser("~"), True, resolver(root), lambda path: False)
    approvals = Services(source, "bubblewrap", ()).approvals

    def rules(command="make", changes=(), host="", port=0):
        policy = source.current()
        if host:
            verdict = policy.judge_host(host, port)
        elif changes:
            verdict = policy.judge_changes(changes, context)
        else:
            verdict = policy.judge(Intent("bash", Effect.UNKNOWN, command, direct=True), context)
        assert verdict.action == "ask"
        args = {"command": command, "direct": not changes}
        request = Request("c1", root, "bash", args, root, verdict, tuple(changes), host=host, port=port)
        return [str(grant) for grant in approvals.with_grants(request).grants]

    return rules


@pytest.mark.parametrize(
    ("command", "rules"),
    [
        ("npm run lint", ["bash: npm run lint"]),
        ("npm run lint -- --fix | tail -5", ["bash: npm run lint"]),
        ("CI=1 timeout 60 npm test", ["bash: npm test"]),
        ("bash -c 'cargo build --release'", ["bash: cargo build"]),
        ("git add -A && git commit -m 'Fix it'", ["bash: git add", "bash: git commit"]),
        ("make check && git commit -m x", ["bash: git commit"]),
        ("git push origin main", ["bash: git push origin main (exactly)"]),
        ("pip install -r requirements.txt", ["bash: pip install -r requirements.txt (exactly)"]),
        ("python3 -m pytest -x tests/", ["bash: pytest"]),
        ("python manage.py migrate --noinput", ["bash: python manage.py migrate"]),
        ("bash scripts/build.sh", ["bash: bash scripts/build.sh"]),
        ("gh pr view 12 --json title", ["bash: gh pr view"]),
        ("git checkout -b topic", ["bash: git checkout -b"]),
        ("./gradlew test", ["bash: ./gradlew test"]),
        ("curl -s https://example.com/a", ["bash: curl", "host: example.com"]),
    ],
)
def test_a_command_gets_the_narrowest_useful_rule(offered, command, rules):
    assert offered(command) == rules


@pytest.mark.parametrize(
    "command",
    [
        *("git push", "git reset --soft HEAD", "git restore --staged a", "git stash", "git checkout main"),
        *("npm install", "gh api repos/a/b", "gh pr -R a/b view", "gh repo delete a/b", "aws --region r s3 ls s3://b"),
        *("make", "make -j4 test", "deploy --env test status", "kill 12", "docker compose -f a.yml up", "patch -p1"),
    ],
)
def test_where_more_words_would_do_something_else_the_rule_allows_none(offered, command):
    assert offered(command) == [f"bash: {command} (exactly)"]


@pytest.mark.parametrize(
    "command",
    [
        *("python", "python3.12 -c 'print(1)'", "python - <<EOF\nprint(1)\nEOF", "node -e 1", "perl -pi -e s/a/b/ f"),
        *("bash", "cat x | sh", "eval $x", "$tool build", "python /tmp/x.py", "python -m", "sh -e build.sh"),
        *("rm -r build", "/bin/rm x", "ls | xargs rm", "find . -delete", "mv a b", "sed -i s/a/b/ f", "git rm -r ."),
        *("npm run $script", "npm exec", "uv run python -c 1", "npx", "uv run", "docker run -it x", "git -c a=b"),
        *("npm test > log.txt", "NODE_OPTIONS=-x npm test", "npm test && rm x", "npm test; if"),
        *("pip install 'a>=1'", "ssh example.com 'ls -l'", "psql -c 'select 1'", "gh api repos/a/b --jq '.[] | .id'"),
        *("npm publish", "npm test && npm publish", "curl https://asked.example.com"),
    ],
)
def test_no_rule_is_offered_that_would_allow_too_much_or_settle_nothing(offered, command):
    assert offered(command) == []


def made(path):
    return change(path, "created", folder=not os.path.splitext(path)[1])


@pytest.mark.parametrize(
    ("changes", "rules"),
    [
        ([made("dist"), made("dist/a.js"), made("dist/css"), made("dist/css/b.css")], ["edit: dist/**"]),
        ([made("dist"), made("dist/a.js")], ["edit: dist/**"]),
        ([change("web/out/a.js"), change("web/out/b.js"), change("docs/x.md")], ["edit: web/out/**"]),
        ([change("src/app.py"), change("uv.lock")], ["edit: src/app.py", "edit: /uv.lock"]),
        ([change("*"), change("a[1]/b.txt")], ["edit: /\\*", "edit: a\\[1\\]/b.txt"]),
        ([change("out", "deleted", folder=True), change("out/a.o", "deleted")], ["edit: /out"]),
        ([change("dist/a.js"), change("migrations/1.sql")], []),
        ([change("dist/link", "link", points_outside=True)], []),
        ([change("a\nb")], []),
        ([change(".", "mode", folder=True)], []),
        ([change("src", "mode", folder=True), change("src/app", "mode", folder=True)], []),
        ([change(f"f{n}.txt") for n in range(30)], []),
    ],
)
def test_changes_get_rules_for_their_paths_and_never_for_the_command(offered, changes, rules):
    assert offered(changes=changes) == rules


def test_a_connection_gets_a_rule_for_that_one_host(offered):
    assert offered(host="api.example.com", port=443) == ["host: api.example.com"]
    assert offered(host="api.example.com", port=22) == ["host: api.example.com:22"]
    assert offered(host="*.com", port=443) == []
    assert offered(host="asked.example.com", port=443) == []


def test_no_rule_is_offered_if_the_call_would_be_asked_about_all_the_same(workspace):
    """A line in which another program would share git's credential asks, whatever the rules allow."""
    git(workspace, "init", "-q")
    asked = []
    with Sandbox(workspace, approver=lambda request: bool(asked.append(request)), backend="bubblewrap") as box:
        for url in ("https://example.com/r", "https://me:marker-0123456789@example.com/r"):
            git(workspace, "config", "remote.origin.url", url)
            assert box.call("bash", {"command": "git fetch; sh other.sh"}).status == "denied"
    assert [bool(request.grants) for request in asked] == [True, False]
