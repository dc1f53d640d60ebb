"""Workspaces that are a worktree, a submodule or a subfolder of a repository."""

from sandbox.model import Access, Lane
from sandbox.workspace.mounts.guarded_paths import GuardedPathFinder
from sandbox.workspace.repository import Repository
from tests.support import on_each_backend

COMMIT = "echo two >> a.txt && git add -A && git commit -qm second"


@on_each_backend
def test_git_works_in_a_worktree_whose_hooks_and_config_stay_read_only(open_lanes, repo, host, tmp_path):
    host("git worktree add -q ../tree -b side")
    lanes = open_lanes(folder=tmp_path / "tree")
    assert lanes.read("git status --short")[:2] == (0, "")
    assert lanes.write(COMMIT)[:2] == (0, "")
    assert host("git log -1 --format='%s %an %ae' side") == "second Test User test@example.com\n"
    for path in (".git", *(f"{repo}/.git/{name}" for name in ("config", "hooks/x", "worktrees/tree/commondir"))):
        assert "Read-only" in lanes.write(f"echo x >> {path}").out, path
    assert lanes.read(f"cat {repo}/a.txt").code == 1
    assert lanes.write("git config a.b c", Access(writable=(f"{tmp_path}/tree/.git/config",))).code == 0


def test_git_works_in_a_submodule_and_in_its_parent(open_lanes, repo, host, tmp_path):
    host(f"git init -q top && cd top && git -c protocol.file.allow=always submodule -q add {repo} vendor/lib", tmp_path)
    inner = open_lanes(folder=tmp_path / "top/vendor/lib")
    assert inner.write(COMMIT)[:2] == (0, "")
    assert inner.write("git config core.pager x").code != 0
    outer = open_lanes(folder=tmp_path / "top")
    assert outer.write("git commit -qam first && git status --short")[:2] == (0, "")
    for attempt in ("git -C vendor/lib config core.pager x", "echo x > vendor/lib/.git", "mv vendor v"):
        assert outer.write(attempt).code != 0, attempt


def test_a_call_that_may_write_gits_config_can_update_submodules(open_lanes, repo, host, tmp_path):
    host(f"git init -q top && cd top && git -c protocol.file.allow=always submodule -q add {repo} vendor/lib", tmp_path)
    config = Access(writable=(f"{tmp_path}/top/.git/config",))
    lanes = open_lanes(folder=tmp_path / "top")
    assert lanes.write("git submodule -q update --init", config)[:3] == (0, "", "")
    assert lanes.write("touch .git/modules/vendor/lib/hooks/x", config).code != 0


@on_each_backend
def test_git_does_not_take_the_worktrees_that_a_lane_cannot_see_for_deleted(open_lanes, repo, host, tmp_path):
    host("mkdir app && touch app/a && git add . && git commit -qm more")
    lanes = open_lanes(folder=repo / "app")
    assert lanes.write("true").code == 0
    host("""
        for tree in ../beside untracked/below; do git worktree add -q $tree; echo marker > $tree/new; done
        git worktree move ../beside ../moved && git -C ../moved add new
    """)
    assert "prunable" not in lanes.read("git worktree list").out
    assert lanes.write("git worktree prune")[:2] == (0, "")
    assert lanes.write(f"git worktree remove --force {tmp_path}/moved").code != 0
    assert lanes.write(f"grep -rs marker {tmp_path}/moved ../untracked/below/new").out == ""
    assert host("git -C ../moved status -s; git -C untracked/below status -s") == "A  new\n?? new\n"
    host("rm -r ../moved")
    assert lanes.read("git worktree list").out.count("prunable") == 1


def test_a_worktree_that_goes_while_the_workspace_is_searched_is_noticed(
    open_supervisor, repo, host, tmp_path, monkeypatch
):
    host("git worktree add -q ../beside")
    find = GuardedPathFinder.find

    def slow(*arguments):
        found = find(*arguments)
        host("rm -rf ../beside")
        return found

    monkeypatch.setattr(GuardedPathFinder, "find", slow)
    assert f"{tmp_path}/beside/.git" not in [mount.target for mount in open_supervisor().plan(Lane.READ).mounts]


def test_an_empty_git_folder_is_no_repository(repo, host):
    host("mkdir sub && echo x > sub/a && git add . && mkdir sub/.git")
    assert Repository(str(repo)).tracked(f"{repo}/sub/a")


def test_a_subfolder_sees_its_repositorys_tracked_neighbours_read_only(open_lanes, repo, host):
    host("""
        mkdir app lib && echo x | tee app/a.txt > lib/code && git add . && git commit -qm more
        mkdir private && echo marker | tee private/f lib/.env > notes.txt
    """)
    lanes = open_lanes(folder=repo / "app")
    assert lanes.read("git status --short; grep -rs --exclude-dir=.git marker ..").out == ""
    assert lanes.write(COMMIT)[:2] == (0, "")
    assert host("git show --name-status --format= HEAD").split() == ["M", "app/a.txt"]
    assert "Read-only" in lanes.write("echo y >> ../lib/code").out


def test_a_repository_that_does_not_own_the_workspace_is_not_shown(open_lanes, repo, host, tmp_path):
    host(f"mkdir untracked ../stray && echo 'gitdir: {repo}/.git' > ../stray/.git")
    for folder in (tmp_path / "stray", repo / "untracked"):
        assert open_lanes(folder=folder).read(f"ls {repo}/.git || ls {repo}/a.txt").code != 0


@on_each_backend
def test_no_lane_can_move_the_workspaces_parents_in_the_shared_tmp(open_lanes, workspace):
    assert workspace.is_relative_to("/tmp")
    lanes = open_lanes()
    assert "busy" in lanes.read(f"mv {workspace.parent} {workspace.parent}-moved").out
    assert lanes.read(f"echo shared | tee /tmp/note > {workspace.parent}/note").code == 0
    assert lanes.read("cat /tmp/note ../note").out == "shared\nshared\n"
    assert "busy" in lanes.write(f"mv {workspace.parent} {workspace.parent}-moved").out
    assert not (workspace.parent / "note").exists()
