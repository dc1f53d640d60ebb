"""Protected paths: those that exist are read-only, and new ones are moved away."""

from sandbox import Sandbox
from sandbox.model import Access
from sandbox.workspace.mounts.quarantine import permit
from sandbox.workspace.repository import Repository
from tests.support import on_each_backend, quarantined, until


def writable(*paths):
    return Access(writable=tuple(map(str, paths)))


@on_each_backend
def test_protected_paths_cannot_be_written_moved_or_replaced(open_lanes, repo, host):
    host("""
        mkdir -p .vscode hooks scripts pkg/.claude && touch .vscode/tasks.json .envrc extra.cfg scripts/check
        ln -s ../../scripts/check .git/hooks/pre-commit && ln .envrc alias
        git config core.hooksPath hooks && git config include.path ../extra.cfg
    """)
    lanes = open_lanes()
    for attempt in (
        *(f"echo x >> {path}" for path in (".git/config", ".git/hooks/post-commit", ".vscode/new", ".envrc", "alias")),
        *(f"echo x >> {path}" for path in ("hooks/pre-push", "extra.cfg", "scripts/check")),
        *("mv .git g", "mv pkg p", "mv scripts s", "rm .envrc", "git config core.pager x", "ln .git/config c"),
    ):
        assert lanes.write(attempt).code != 0, attempt
    host("git config user.name Other")
    assert lanes.write("echo x >> .git/config").code != 0
    assert lanes.write("git switch -qc side && git mv a.txt pkg/ && git commit -qm moved")[:2] == (0, "")


@on_each_backend
def test_no_placeholder_is_left_and_the_changed_paths_are_reported(open_lanes, repo, host):
    host("echo new > b.txt; mkdir src; touch src/old src/gone")
    before = host("find . -path ./.git/objects -prune -o -print | sort")
    lanes = open_lanes()
    assert lanes.write("git add b.txt && git status --porcelain -uno").out == "A  b.txt\n"
    assert host("find . -path ./.git/objects -prune -o -print | sort") == before
    ran = lanes.write("echo x >> src/old; rm src/gone; mkdir -p n/m; touch n/m/f t; rm t; git add a.txt src; cat a.txt")
    assert ran.touched == (".git", "n", "n/m", "n/m/f", "src/gone", "src/old")
    assert lanes.write("cat a.txt").touched == ()


@on_each_backend
def test_a_protected_path_created_unasked_is_moved_while_the_command_runs(open_lanes, workspace):
    lanes = open_lanes()
    ran = lanes.write("""
        mkdir -p node_modules/dep/.vscode x sub; echo kept > x/tasks.json; mv x sub/.vscode; echo x > .envrc
        while [ -e .envrc -o -e sub/.vscode ]; do sleep 0.01; done
    """)
    assert ran.code == 0 and ".envrc is protected" in ran.notes and "sub/.vscode is protected" in ran.notes
    assert quarantined(workspace) == [".envrc", "sub/.vscode/tasks.json"]
    assert (workspace / "node_modules/dep/.vscode").is_dir()


def test_nothing_can_be_planted_for_the_hosts_git(open_lanes, repo, host, tmp_path):
    marker = tmp_path / "ran"
    config = f"printf '[core]\\n\\tfsmonitor = touch {marker}; false\\n\\tworktree = %s\\n' "
    make = "git init -q {0} && git -C {0} commit -qm x --allow-empty && " + config + "$PWD/{0} >> {0}/.git/config"
    host("mkdir -p web/hooks && touch web/hooks/use.js")
    lanes = open_lanes()
    for attempt in (
        "mkdir -p node_modules/e && cp -r .git node_modules/e/g && " + config + "$PWD >> node_modules/e/g/config"
        " && echo ../node_modules/e/g > .git/commondir",
        "mkdir f && echo 'gitdir: ../node_modules/e/g' > f/.git",
        "mkdir l && ln -s ../node_modules/e/g l/.git",
        make.format("nested") + " && git add nested",
        make.format("node_modules/d/sub") + " && git add -f node_modules/d/sub",
        "mkdir web/objects web/refs && " + config + "$PWD/web > web/config && cp .git/HEAD web/",
        "mkdir -m 300 blind && mkdir blind/.git && cp -r node_modules/e/g/* blind/.git && chmod 100 blind",
        "git init -q hooked && echo 'touch ran' > hooked/.git/hooks/post-index-change",
    ):
        assert "was moved to" in lanes.write(attempt).notes, attempt
    host("chmod 700 blind; for d in . f l nested web blind hooked; do git -C $d status || true; done")
    assert not marker.exists()
    assert (repo / "web/hooks/use.js").exists() and (repo / "web/config").exists()


def test_repositories_that_a_build_makes_are_left_alone_and_then_protected(open_lanes, repo):
    lanes = open_lanes()
    ran = lanes.write("""
        git clone -q . copy && git -C copy config user.name t && git init -q --bare remote.git &&
        git -C copy push -qu ../remote.git main && git worktree add -q tree -b side && git -C tree status -s
    """)
    assert (ran.code, ran.notes, quarantined(repo)) == (0, "", [])
    for path in ("copy/.git/config", "remote.git/hooks/update", "tree/.git", ".git/worktrees/tree/commondir"):
        assert "Read-only" in lanes.write(f"echo x >> {path}").out


def test_a_link_cannot_stand_in_for_a_protected_path_or_its_parent(open_lanes, workspace, host):
    host("mkdir env && touch env/real && ln -s env/real .envrc")
    lanes = open_lanes("ask: [{edit: .github/workflows/**}]")
    assert "Read-only" in lanes.write("echo x >> .envrc").out
    assert ".envrc is protected" in lanes.write("echo x > other && ln -sfn other .envrc").notes
    assert str((workspace / ".envrc").readlink()) == "env/real"
    assert ".github is protected" in lanes.write("mkdir -p x/workflows && ln -s x .github").notes
    assert not (workspace / ".github").is_symlink()


def test_approved_git_commands_get_the_config_and_nothing_more(open_lanes, workspace, host):
    lanes = open_lanes()
    assert lanes.write("git init -q && git config core.editor vi", writable(workspace / ".git"))[::2] == (0, "")
    host(
        "mkdir .vscode; touch .vscode/a; git add .; git commit -qm a; git init -q --bare r.git; git remote add o r.git"
    )
    config = writable(workspace / ".git/config")
    assert lanes.write("git push -qu o main", config).code == 0
    assert host("git config branch.main.remote") == "o\n"
    assert lanes.write("touch .git/hooks/x || touch .vscode/b", config).code != 0
    assert lanes.write("git config core.pager x").code != 0
    assert lanes.write("git clone -q . copy", writable(workspace / "copy"))[::2] == (0, "")
    assert (workspace / "copy/.vscode/a").exists()


def test_switching_to_a_branch_whose_protected_files_differ_opens_only_those(open_lanes, repo, host):
    host("""
        git switch -qc side && mkdir -p .vscode/deep && echo 1 | tee .vscode/a .vscode/same > .vscode/deep/gone
        git add . && git commit -qm one && git switch -qc other && echo 2 | tee .vscode/a > .vscode/new
        git rm -q .vscode/deep/gone && git add . && git commit -qm two && git switch -q main
    """)
    lanes = open_lanes()
    for branch in ("side", "other", "main", "side"):
        access = writable(*Repository(str(repo)).rewrites(str(repo), (branch,)))
        assert lanes.write(f"git switch -q {branch}", access)[:3] == (0, "", "")
        assert host("git status --porcelain") == ""
    ran = lanes.write("echo 3 > .vscode/a; echo 3 > .vscode/stray; echo 3 > .vscode/same", writable(repo / ".vscode/a"))
    assert "same: Read-only" in ran.out and quarantined(repo) == [".vscode/stray"]
    assert host("git status --porcelain") == " M .vscode/a\n"


def test_a_background_job_is_watched_between_calls_and_stopped_with_a_reason(open_lanes, repo, host):
    lanes = open_lanes()
    lanes.write("(until [ -e go ]; do sleep 0.02; done; echo x > .mcp.json; sleep 60) &", keep=True)
    host("touch go")
    until(lambda: quarantined(repo) == [".mcp.json"])
    assert ".mcp.json is protected" in lanes.read("true").notes
    with permit(str(repo), [".vscode/a"]):
        host("mkdir .vscode && touch .vscode/a")
    assert lanes.write("true").notes == "" and lanes.lanes.jobs.any_running()
    lanes.write("echo A=1 > .env")
    assert "stopped, because .env has to be guarded now" in lanes.write("true").notes
    host("touch .envrc")
    assert lanes.write("true").notes == "" and (repo / ".envrc").exists()


def test_what_a_deny_rule_protects_stays_so_inside_an_approved_folder(open_lanes, workspace, host):
    host("mkdir -p db/old && touch db/a.sql db/old/a.lock")
    lanes = open_lanes("ask: [{edit: db/**}]\ndeny: [{edit: '*.lock'}]")
    ran = lanes.write("echo x | tee db/a.sql db/b.sql db/b.lock db/old/a.lock; mv db/old x", writable(workspace / "db"))
    assert "a.lock: Read-only" in ran.out and "busy" in ran.out and quarantined(workspace) == ["db/b.lock"]
    assert host("cat db/a.sql db/b.sql db/old/a.lock") == "x\nx\n"


def test_an_agents_git_commands_are_asked_for_what_they_need_and_work(backend, repo, host):
    host("""
        git switch -qc side && mkdir .vscode && echo 1 > .vscode/a && git add . && git commit -qm side
        git switch -q main && git init -q --bare r.git && git remote add o r.git && git config core.hooksPath hooks
    """)
    reasons = []
    with Sandbox(repo, backend=backend, approver=lambda request: not reasons.append(request.verdict.reason)) as box:
        for command, named in (
            ("git switch side", ".vscode"),
            ("git clone . copy", "copy"),
            ("git switch main", ".vscode"),
            ("git worktree add tree side", "tree"),
            ("git worktree remove tree", "tree"),
            ("git push -u o main", ".git/config"),
            ("mkdir hooks && touch hooks/pre-commit", "hooks"),
        ):
            result = box.call("bash", {"command": command})
            assert result.status == "ok" and named in reasons.pop(), (command, result.output)
    assert quarantined(repo) == [] and (repo / "copy/.vscode/a").exists() and not (repo / ".vscode").exists()
    assert host("git config branch.main.remote") == "o\n"


def test_the_script_of_a_configured_hook_cannot_be_changed_or_planted(open_lanes, repo, host):
    host("mkdir tools; echo true > tools/lint; git config hook.a.command 'sh tools/lint; tools/later'")
    ran = open_lanes().write("echo false > tools/lint; echo false > tools/later; echo ok > tools/other")
    assert "Read-only file system" in ran.out and "tools/later is protected" in ran.notes
    assert host("cat tools/*") == "true\nok\n"
