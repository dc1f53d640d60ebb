import os
import shlex

import pytest

import sandbox
from sandbox.workspace.git import checkout_at
from sandbox.workspace.repository import Repository


def test_outside_git_nothing_is_tracked(workspace):
    repository = Repository(str(workspace))
    assert (repository.checkout, repository.branch(), repository.git_dirs) == (None, None, ())
    assert not repository.tracked(f"{workspace}/a") and repository.rewrites(str(workspace), ("main",)) == ()


@pytest.mark.parametrize("form", ["--index-version 2", "--index-version 4", "--split-index"])
def test_tracked_follows_the_index_of_the_nearest_repository(repo, host, form):
    repository = Repository(str(repo))
    assert not repository.tracked(f"{repo}/d/é\tb")
    host(f"""
        mkdir d; echo x | tee 'd/é\tb' d/untracked > b; git add 'd/é\tb'; git update-index {form}
        git init -q --object-format=sha256 inner; cd inner; echo x > f; git add f
    """)
    names = ["a.txt", "a", "b", "d", "d/é\tb", "d/untracked", "inner/f"]
    assert [name for name in names if repository.tracked(f"{repo}/{name}")] == ["a.txt", "d", "d/é\tb", "inner/f"]


def test_a_name_is_told_from_those_that_sort_beside_it(repo, host):
    host("mkdir d d.x e; echo x | tee d/a d/z d.x/a d-a d0 e.a e0 > e/untracked; git add d* e.a e0")
    repository = Repository(str(repo))
    assert [entry.path for entry in repository.entries(f"{repo}/d")] == [f"{repo}/d/a", f"{repo}/d/z"]
    assert not repository.tracked(f"{repo}/e")


def test_an_index_out_of_order_lends_no_entry_to_another_name(repo, host):
    host("echo x | tee b1 b2 b3 b4 b5 > b6; git add b[1-5]")
    index = repo / ".git/index"
    index.write_bytes(index.read_bytes().replace(b"b3\0", b"c3\0").replace(b"b5\0", b"a5\0"))
    assert host("git ls-files").split() == ["a.txt", "b1", "b2", "c3", "b4", "a5"]
    assert not any(Repository(str(repo)).tracked(f"{repo}/{name}") for name in ("b3", "b5", "b6", "c"))


def test_unignored_asks_each_repository_about_its_own(repo, host):
    host("mkdir -p d/e; git init -q inner; echo '*.log' > .gitignore; touch d/e/f d/e/x.log 'o*' inner/y.log")
    names = ["a.txt", "d/e", "d/e/x.log", "o*", "inner/y.log"]
    found = Repository(str(repo)).unignored(f"{repo}/{name}" for name in names)
    assert found == {f"{repo}/{name}" for name in ("d/e", "o*", "inner/y.log")}


def test_the_branch_follows_head(repo, host):
    repository = Repository(str(repo))
    host("git switch -qc feature/x")
    assert repository.branch() == "feature/x"
    host("git switch -q --detach")
    assert repository.branch() is None


def test_rewrites_are_what_a_switch_or_a_stash_would_touch(repo, host):
    host("""
        git switch -qc side; echo x > only-side; git add .; git commit -qm side
        git update-ref refs/remotes/origin/theirs side; git switch -q main
    """)
    repository = Repository(str(repo))
    for words in (("side",), ("theirs",), ("-",), ("--output=x", "no-such", "side")):
        assert repository.rewrites(str(repo), words) == (f"{repo}/only-side",)
    assert repository.rewrites(str(repo), ("*",)) == (f"{repo}/a.txt",)
    host("echo two >> a.txt")
    assert repository.rewrites(str(repo), ()) == (f"{repo}/a.txt",)


def test_nothing_that_the_workspace_configures_is_run(repo, host, tmp_path, monkeypatch):
    marker = tmp_path / "ran"
    host(f"""
        mkdir tools; printf '#!/bin/sh\ntouch {marker}\n' > tools/git; chmod +x tools/git
        touch -d tomorrow a.txt; git add a.txt; echo '* filter=f diff=d' > .gitattributes
        cp tools/git .git/hooks/post-index-change
        for key in core.fsmonitor core.pager filter.f.clean diff.external diff.d.textconv; do
            git config $key $PWD/tools/git
        done
    """)
    path = os.environ["PATH"]
    monkeypatch.setenv("PATH", f"{repo}/tools:{path}")
    repository = Repository(str(repo))
    assert repository.tracked(f"{repo}/a.txt") and repository.entries(f"{repo}/a.txt")
    assert repository.unignored([f"{repo}/tools"]) and repository.rewrites(str(repo), ("main",)) == ()
    assert not marker.exists()
    monkeypatch.setenv("PATH", path)
    host("git -c core.fsmonitor= diff-index HEAD")
    assert marker.exists(), "plain git runs the filter here"


def test_host_runs_names_what_git_would_obey(repo, host):
    host("""
        git config core.hooksPath .husky/_; git config include.path ../shared.cfg; git init -q --bare store
        ln -s ../../scripts/check .git/hooks/pre-commit
    """)
    obeyed = [".husky/pre-commit", "shared.cfg", "scripts/check", "sub/.git", ".git/commondir", "x/HEAD"]
    obeyed += [".git/modules/a/b/config", "store/hooks/update"]
    plain = [
        "a.txt",
        "config",
        "src/hooks/use.js",
        "scripts/other",
        ".git/index",
        ".git/HEAD",
        ".git/logs/HEAD",
        ".git",
    ]
    repository = Repository(str(repo))
    assert [name for name in obeyed + plain if repository.host_runs(f"{repo}/{name}")] == obeyed


@pytest.mark.parametrize(
    ("key", "value", "programs"),
    [
        ("hook.lint.command", "tools/lint --fix src/a.py", ["tools/lint"]),
        ("hook.lint.command", "A=1 python3 -u check.py a.txt && sh go", ["check.py", "go"]),
        ("hook.lint.command", '"$(git rev-parse --show-toplevel)/my tools/lint" "$@"', ["my tools/lint"]),
        ("hook.lint.command", "bash -ec 'make; uv run check.py a.txt'", ["check.py"]),
        ("hook.lint.command", "python -m pytest tests/a.py; node src; npm run lint; echo 'odd", []),
        ("hook.lint.event", "tools/lint", []),
        ("filter.strip.clean", ".venv/bin/python tools/strip.py %f", [".venv/bin/python", "tools/strip.py"]),
        ("merge.lock.driver", "./merge %O %A %B", ["merge"]),
        ("diff.pdf.textconv", "tools/text", ["tools/text"]),
        ("gpg.ssh.program", "my tools/sign", ["my tools/sign"]),
        ("core.fsmonitor", "tools/monitor", ["tools/monitor"]),
        ("core.sshCommand", "ssh -i keys/a", []),
        ("credential.https://example.com.helper", "!tools/token", ["tools/token"]),
        ("alias.ship", "!f() { git add a.txt; ./ship; }; f", ["ship"]),
        ("alias.log-src", "src/a.py", []),
        ("branch.main.merge", "refs/heads/main", []),
    ],
)
@pytest.mark.parametrize("folder", ["", "/nested"])
def test_the_programs_that_gits_config_names_are_found_and_their_data_is_not(repo, host, folder, key, value, programs):
    root = f"{repo}{folder}"
    host(f"git init -q {root}; cd {root}; mkdir src 'my tools'; touch 'my tools/sign'")
    repository, checkout = Repository(str(repo)), checkout_at(root)
    before = repository.configured(checkout)
    host(shlex.join(["git", "config", key, value]), root)
    found = {os.path.relpath(path, root) for path in repository.configured(checkout) - before}
    assert sorted(found - {".git/config"}) == programs
    assert all(repository.host_runs(f"{root}/{name}") for name in programs)


def test_a_workspace_that_holds_the_running_package_cannot_change_any_of_it():
    package = os.path.dirname(os.path.realpath(sandbox.__file__))
    repository = Repository(os.path.dirname(package))
    assert all(repository.host_runs(f"{package}/{name}") for name in ("api.py", "policy/new.py", "workspace/git.py"))
    assert not repository.host_runs(f"{repository.workspace}/other.py")
