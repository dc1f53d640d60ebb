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
DIRECT = {"direct": True}


@pytest.fixture
def offered(workspace, tmp_path):
    (tmp_path / "p.yaml").write_text(POLICY)
    source, root = PolicySource(workspace, tmp_path / "p.yaml"), str(workspace)
    context = PolicyContext(root, root, os.path.expanduser("~"), True, resolver(root), lambda path: False)
    approvals = Services(source, "bubblewrap", ()).approvals

    def rules(command="make", changes=(), host="", port=0, arguments=DIRECT):
        policy = source.current()
        if host:
            verdict = policy.judge_host(host, port)
        elif changes:
            verdict = policy.judge_changes(changes, context)
        else:
            verdict = policy.judge(Intent("bash", Effect.UNKNOWN, command, **arguments), context)
        assert verdict.action == "ask"
        args = {"command": command} | ({} if changes else arguments)
        request = Request("c1", root, "bash", args, root, verdict, tuple(changes), host=host, port=port)
        return [str(grant) for grant in approvals.with_grants(request).grants]

    return rules


@pytest.mark.parametrize(
    ("command", "arguments", "rules"),
    [
        ("npm run lint -- --fix | tail -5", DIRECT, ["bash: npm run lint -- --fix (exactly; only write)"]),
        ("CI=1 timeout 60 npm test", DIRECT, ["bash: npm test (exactly; only write)"]),
        ("bash -c 'cargo build --release'", DIRECT, ["bash: cargo build --release (exactly; only write)"]),
        ("python3 -m pytest -x tests/", DIRECT, ["bash: pytest -x tests/ (exactly; only write)"]),
        ("bash scripts/build.sh", DIRECT, ["bash: bash scripts/build.sh (exactly; only write)"]),
        (
            "git add -A && git commit -m 'Fix it'",
            DIRECT,
            ["bash: git add (only write)", "bash: git commit (only write; not git commit --amend)"],
        ),
        ("make check && git commit -m x", DIRECT, ["bash: git commit (only write; not git commit --amend)"]),
        ("git checkout -b topic", DIRECT, ["bash: git checkout -b topic (exactly; only write)"]),
        ("npm run dev", {"background": True}, ["bash: npm run dev (exactly; only jobs, write)"]),
        (
            "python -m http.server 80",
            {"background": True},
            ["bash: python -m http.server 80 (exactly; only jobs, write)"],
        ),
        ("python3 -m pip install a", {}, ["bash: python3 -m pip install a (exactly; only network, write)"]),
        ("uv run pytest -x", {"network": True}, ["bash: pytest -x (exactly; only network, write)"]),
        (
            ".venv/bin/pip install -e '.[dev]' 2>&1 | tail -3",
            {},
            ["bash: .venv/bin/pip install -e '.[dev]' (exactly; only network, write)"],
        ),
        ("cd web && npm ci", {}, ["bash: npm ci (exactly; only network, write)"]),
        ("./gradlew test", {"network": True}, ["bash: ./gradlew test (exactly; only network, write)"]),
        ("git push origin main", {}, ["bash: git push origin main (exactly; only network, write)"]),
        ("pip install -r r.txt", {}, ["bash: pip install -r r.txt (exactly; only network, write)"]),
        ("gh api repos/a/b", {}, ["bash: gh api repos/a/b (exactly; only network)"]),
        ("gh pr -R a/b view", {}, ["bash: gh pr -R a/b view (exactly; only network)"]),
        ("gh pr view 12 --json title", {}, ["bash: gh pr view (only network)"]),
        ("curl -s https://example.com/a", {}, ["bash: curl (only network)", "host: example.com"]),
        (
            "curl -O example.com/a",
            {},
            ["bash: curl -O example.com/a (exactly; only network, write)", "host: example.com"],
        ),
        ("# sandbox: files=.env ports=5432\npytest", {}, ["bash: pytest (exactly; only write; with .env, port 5432)"]),
    ],
)
def test_a_rule_lists_what_the_command_needed_and_fixes_the_words_of_one_that_may_write(
    offered, command, arguments, rules
):
    assert offered(command, arguments=arguments) == rules


@pytest.mark.parametrize(
    "command",
    [
        *(
            "git reset --hard",
            "git restore a",
            "git stash drop",
            "git checkout main",
            "git branch -D x",
            "git clean -f",
        ),
        *("git push -f", "git push origin +main", "git push origin :old", "git push --force-with-lease"),
        *("git commit --amend", "gh repo delete a/b", "docker volume prune"),
    ],
)
def test_no_rule_is_offered_for_a_command_that_may_discard_work(offered, command):
    assert offered(command) == []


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
        ([change("a.py", discards=True)], []),
        ([change("build/a/x.o", role="output", group="build")], ["edit: build/**"]),
        ([change("build", "deleted", folder=True, role="output", group="build")], ["edit: /build"]),
        ([change(path, role="output") for path in ("src/a.o", "src/b/c.o", "app")], ["edit: src/**/*.o", "edit: /app"]),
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
