import json
import random
import subprocess
import sys
import unicodedata

import pytest

from sandbox import places
from sandbox.errors import PolicyError
from sandbox.policy import PolicySource, escape_pattern
from sandbox.workspace.policy_context import resolver
from tests.support import git


@pytest.mark.parametrize(
    "name",
    [
        *(".env", "api/deep/.env", ".env.local", ".env.production", "prod.env", "line\nbreak/.env", "vendor/.env"),
        *("id_rsa", "keys/id_ed25519_work", "server.pem", "tls/cert-key.pem", "ca-key.pem", "master.key", "a.p12"),
        *(".npmrc", "app/.netrc", "credentials.json", ".aws/credentials", "~/.ssh/config", "~/.config/gh/hosts.yml"),
        *("~/other/.env", "~/.bash_history", "~/.cargo/credentials.toml"),
        *("src/vendor/acme/.env", "gems/ours/.env", "pkg/mod/ours/.env"),
        *(".env~", "#.env#", "..env.swp", "a.key.orig", ".a.key.swo", ".npmrc.bak~", "a.p12.~2~", ".netrc.swp"),
    ],
)
def test_secrets_are_hidden_by_default(project, name):
    assert project.hidden(name)
    assert project.read(name).action == project.edit(name).action == "deny"


@pytest.mark.parametrize(
    "name",
    [
        *(".env.example", ".env.local.sample", ".env.template", "example.env", ".envrc", "env.py", ".environment"),
        *("id_rsa.pub", "cacert.pem", "certs/ca-bundle.pem", "fullchain.pem", "public_key.pem", "keys.py"),
        *("node_modules/tls/test/key.pem", ".venv/lib/python3.12/site-packages/x/.env", "a.py~", ".swp", "#"),
        *("vendor/bundle/ruby/3.3.0/gems/a-1.0/a.key", "cache/pkg/mod/example.com/a@v1.0.0/a.key", "cacert.pem~"),
        *(".env/bin/python", ".env/lib/python3.12/os.py", ".env/pyvenv.cfg", "/usr/share/doc/x/key.pem", "/tmp/.env"),
    ],
)
def test_samples_bundles_and_fixtures_are_not(project, name):
    assert not project.hidden(name)


def test_shipped_patterns_spare_tracked_files_and_dependencies_but_a_users_own_never_do(project):
    project.tracked.add(project.path(".env"))
    assert not project.hidden(".env")
    project.use("deny: [{read: .env}]")
    assert project.hidden(".env")
    assert project.hidden("node_modules/a/.env")


def test_a_rule_hides_the_backups_of_what_it_hides_and_does_nothing_more_to_backups(project):
    project.use("""
        exempt: [.npmrc]
        deny: [{read: conf/db.yml, except: ["*.old"]}, {edit: plan.md}]
        ask: [{read: "*.bak"}]
    """)
    for name in ("db.yml~", "#db.yml#", ".db.yml.swp", ".db.yml.un~", "db.yml.orig", "db.yml.bak"):
        assert project.read("conf/" + name).action == "deny", name
    assert not any(map(project.hidden, ("conf/db.yml.old", "db.yml~", "conf/.db.yml~", ".npmrc~")))
    assert not project.protected("plan.md~")


def test_exempt_lifts_only_shipped_rules_and_an_allow_rule_lifts_none(project):
    project.use("{exempt: [.env.test, .vscode/, own], allow: [{read: .env}], deny: [{read: own}]}")
    assert [project.hidden(name) for name in (".env.test", ".env", "own")] == [False, True, True]
    assert not project.protected(".vscode/settings.json")


def test_a_folder_is_hidden_whole_only_if_nothing_in_it_may_be_spared(project):
    project.use("deny: [{read: a/**}, {read: b/**, except: [b/docs/README.md]}, {read: c/, except: ['*.md']}]")
    folders = {name: project.hidden(name, folder=True) for name in ("a", "b", "b/docs", "b/keys", "c", ".env")}
    assert folders == {"a": True, "b": False, "b/docs": False, "b/keys": True, "c": False, ".env": False}
    files = {name: project.hidden(name) for name in ("b/x", "b/docs/README.md", "c/x", "c/x.md", "c")}
    assert files == {"b/x": True, "b/docs/README.md": False, "c/x": True, "c/x.md": False, "c": False}


def test_an_exception_belongs_to_its_own_rule(project):
    project.use("deny: [{read: '*', except: [.env]}]")
    assert project.hidden(".env")


@pytest.mark.parametrize(
    "name",
    [
        *(
            ".git/config",
            ".git/hooks/pre-commit",
            "lib/.git/config",
            ".git/modules/a/b/hooks/x",
            "vendor/a/.git/config",
        ),
        *(".sandbox/policy.yaml", ".envrc", "web/.envrc", ".mcp.json", ".vscode/tasks.json", ".claude/settings.json"),
        *(".codex/config.toml", ".gemini/settings.json"),
    ],
)
def test_what_the_host_runs_is_protected_by_default(project, name):
    assert project.protected(name)


@pytest.mark.parametrize(
    "name", [".git/index", ".git/refs/heads/config", "config", "src/hooks/use.ts", "node_modules/a/.vscode/x.json"]
)
def test_other_paths_are_not(project, name):
    assert not project.protected(name)


def test_a_workspace_is_not_judged_by_the_names_of_the_folders_above_it(project, tmp_path):
    inner = tmp_path / "home" / ".claude" / "worktrees" / "a"
    inner.mkdir(parents=True)
    assert PolicySource(inner).current().protected(str(inner / "main.py")) is None


def test_our_own_folders_are_hidden_even_where_the_workspace_holds_them(project, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", project.path("st[a]te"))
    monkeypatch.setenv("XDG_CONFIG_HOME", project.path("config"))
    project.use("{exempt: ['**'], allow: [{read: '**'}, {edit: '**'}]}")
    for folder in (places.state_dir(), places.config_dir()):
        project.tracked.add(str(folder / "x"))
        assert project.hidden(str(folder), folder=True)
        assert project.read(str(folder / "x")).action == project.edit(str(folder / "x")).action == "deny"
        assert project.changes(str((folder / "x").relative_to(project.folder))).action == "deny"


def test_the_environment_that_we_run_from_is_protected_whole(project, monkeypatch):
    monkeypatch.setattr(sys, "prefix", project.path(".venv"))
    project.choose("accept-edits")
    assert project.protected(".venv", folder=True)
    assert project.changes(".venv/lib/python3.12/site-packages/pkg/a.pth").action == "ask"
    assert project.changes("other/lib/python3.12/site-packages/a.pth").action == "allow"


def test_a_policy_file_in_the_workspace_is_protected(project):
    (project.folder / "team.yaml").write_text("extends: [accept-edits, base.yaml]")
    (project.folder / "base.yaml").write_text("")
    project.choose(project.folder / "team.yaml")
    assert [project.edit(name).action for name in ("team.yaml", "base.yaml", "other.yaml")] == ["ask", "ask", "allow"]


@pytest.mark.parametrize(
    ("pattern", "inside", "outside"),
    [
        ("./notes", "notes", "sub/notes"),
        ("/notes", "notes/a", "sub/notes"),
        ("/opt/data", "/opt/data/a", "/opt/database"),
        ("//opt/data/*.csv", "/opt/data/a.csv", "opt/data/a.csv"),
        ("~/taxes", "~/taxes/a.pdf", "taxes/a.pdf"),
        ("$HOME/taxes/**", "~/taxes/a.pdf", "~/taxes2/a.pdf"),
        ("../home/a", "~/a", "a"),
        ("*.sql", "/srv/dump.sql", "a.sql\n"),
        ("/" + escape_pattern("“a\xa0b” "), "“a\xa0b” ", "“a b”"),
        ("*.sql", "deep/" * 50_000 + "a.sql", "deep/" * 50_000 + "a.txt"),
        ("#draft", "a/#draft", "draft"),
        ("café/**", unicodedata.normalize("NFD", "café/menu"), "cafe/menu"),
        ("/" + escape_pattern("app/[id]/a*{b,c}.ts"), "app/[id]/a*{b,c}.ts", "app/i/ab.ts"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_patterns_start_where_people_expect(project, pattern, inside, outside):
    project.use(json.dumps({"deny": [{"read": pattern}]}))
    assert project.hidden(inside)
    assert not project.hidden(outside)


def test_a_pattern_in_the_home_folder_follows_a_link(project, tmp_path):
    (tmp_path / "home" / ".kube").symlink_to("dotfiles/kube")
    assert project.hidden("~/dotfiles/kube/cluster")


def test_patterns_mean_what_they_mean_to_git(project, tmp_path):
    pick = random.Random(3)
    names = ["a", "b", "ab", "a.x", "b.x"]
    pieces = [*names, "*", "**", "a*", "*.x", "?", "[ab]", "*b*", "a[!x]b", "[^a]", "[a-b]*", "*a*.?", "a\\/b", "\\.x"]
    paths = sorted({"/".join(pick.choices(names, k=pick.randint(1, 4))) for _ in range(80)})
    git(project.workspace, "init", "-q")
    for _ in range(120):
        patterns = [
            pick.choice(["", "", "/"])
            + "/".join(pick.choices(pieces, k=pick.randint(1, 3)))
            + pick.choice(["", "", "/"])
            for _ in range(3)
        ]
        # To git, `a/**/` is only the folders in `a`. A rule takes it for all of `a`.
        patterns = [pattern.removesuffix("/") if pattern.endswith("/**/") else pattern for pattern in patterns]
        (project.folder / ".gitignore").write_text("\n".join(patterns))
        command = ["git", "-C", project.workspace, "check-ignore", "--stdin"]
        ignored = subprocess.run(command, input="\n".join(paths), capture_output=True, text=True).stdout.split()
        policy = project.use(json.dumps({"deny": [{"edit": pattern} for pattern in patterns]})).policy
        assert [path for path in paths if policy.protected(project.path(path))] == ignored, patterns


def test_no_path_makes_a_pattern_backtrack(project):
    """With a regex that backtracks, this would not end."""
    project.use("deny: [{read: '*a*a*a*a*a*a*a*a*b'}, {read: '**/a/**/a/**/a/**/a/**/a/**/a/**/*b'}]")
    assert not project.hidden("b" + "a" * 250)
    assert not project.hidden("ba/" + "a/" * 2000 + "c")
    assert project.hidden("a" * 250 + "b")
    assert project.hidden("a/" * 2000 + "b")


@pytest.mark.parametrize("pattern", ["a[b", "a[b/c]", "[z-a]", "[!]"])
def test_broken_brackets_are_refused(project, pattern):
    with pytest.raises(PolicyError, match=r":1: a `\[` is not closed, or its range runs backwards"):
        project.use(json.dumps({"deny": [{"read": pattern}]})).hidden("a")


def test_caches_are_the_shipped_ones_and_the_policys_own(project):
    policy = project.use("caches: [/target/]").policy
    assert all(map(policy.is_cache, ["a/__pycache__/b.pyc", ".pytest_cache", "target/debug/x"]))
    assert not any(map(policy.is_cache, ["cache.py", "a/target/x", "target"]))
    assert policy.is_cache("target", folder=True)


def test_the_resolver_does_not_take_the_callers_descriptors_for_a_commands(project):
    with open(project.path("log"), "w") as file:
        paths = ["/dev/stdout", f"/dev/fd/{file.fileno()}", f"/proc/self/fd/{file.fileno()}"]
        assert list(map(resolver(project.workspace), paths)) == paths


def test_the_resolver_follows_links_except_in_the_sandboxs_own_tmp(project, tmp_path):
    (project.folder / "out").symlink_to("/usr/share")
    (tmp_path / "link").symlink_to("/usr/share")
    resolve = resolver(project.workspace)
    assert resolve(project.path("out/new")) == "/usr/share/new"
    assert resolve(project.path("out") + "/../lib") == "/usr/lib"
    assert resolve(project.path("a/b")) == project.path("a/b")
    assert resolve("//tmp/x/../y") == "/tmp/y"
    assert resolve(f"{tmp_path}/link") == (f"{tmp_path}/link" if str(tmp_path).startswith("/tmp/") else "/usr/share")
