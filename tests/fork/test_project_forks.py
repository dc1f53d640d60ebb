"""A fork of an ordinary workspace, and an image's work folder under a policy that asks: both have an alias."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox import AsyncSandbox, Sandbox, SandboxError, SetupError, places, tool
from sandbox.audit.query.logs import log_of
from sandbox.fs import tree_copy
from sandbox.policy.layers import Loader, record_trust, trust_record
from sandbox.workspace.changes.change_store import ChangeStore
from tests.support import Person, bash, git, on_each_backend, on_host, running, until, write

SECRET = "sk-live-4f9a8c7e6d5b4a3f2e1d"


def tree(folder):
    """Everything in a folder that a command could change."""
    paths = (path for path in Path(folder).rglob("*") if not path.is_dir())
    return {str(path): os.readlink(path) if path.is_symlink() else path.read_bytes() for path in paths}


def repository(folder):
    write(folder / "a.txt", "one\n")
    on_host(folder, "git init -q -b main; git add .; git commit -qm first")


COMMIT = "git -c user.name=t -c user.email=t@example.com commit -q"


@on_each_backend
def test_previews_approvals_and_history_work_in_a_twin_at_the_parents_path(workspace, backend):
    repository(workspace)
    before, person = tree(workspace), Person(True)
    with Sandbox(workspace, approver=person, backend=backend) as box, box.fork() as twin:
        assert twin.workdir == twin.cwd == str(workspace) != twin.workspace
        assert bash(twin, "pwd -P; git status --short").output == f"{workspace}\n"
        mark = twin.checkpoint()
        previewed = bash(twin, f"echo two >> {workspace}/a.txt")
        assert previewed.applied, previewed.output
        assert [change.path for change in person.asked[0].changes] == ["a.txt"]
        direct = bash(twin, f"mkdir d && echo new > {workspace}/d/b.txt && cd d", direct=True)
        assert [change.path for change in direct.changes] == ["d", "d/b.txt"]
        assert (direct.cwd, twin.cwd) == (f"{workspace}/d",) * 2
        assert twin.call("edit_file", {"path": f"{workspace}/a.txt", "old_string": "one", "new_string": "1"}).applied
        assert "a.txt" in twin.call("grep", {"pattern": "two", "path": str(workspace)}).output
        assert bash(twin, f"cat {twin.workspace}/a.txt").stdout == "1\ntwo\n"
        assert {change.path for change in twin.diff(mark.id)} == {"a.txt", "d", "d/b.txt"}
        assert twin.rewind(mark.id).status == "ok"
        assert bash(twin, "cat a.txt; ls").stdout == "one\na.txt\n"
        assert [entry.kind for entry in box.history()] == []
    assert tree(workspace) == before


@on_each_backend
def test_git_moves_a_folder_in_a_twins_preview(workspace, backend):
    write(workspace / "old/b.txt", "b\n")
    repository(workspace)
    with Sandbox(workspace, approver=Person(True), backend=backend) as box, box.fork() as twin:
        moved = bash(twin, f"cd {workspace} && git mv old new")
        assert (moved.status, moved.lane) == ("ok", "preview")


def test_no_link_leads_from_a_twin_to_its_parent_or_back(workspace):
    write(workspace / "src/lib.py", "VALUE = 'parent'\n")
    (workspace / "absolute").symlink_to(workspace / "src")
    os.link(workspace / "src/lib.py", workspace / "hard")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", workspace / ".venv"], check=True)
    write(next(workspace.glob(".venv/lib/*/site-packages")) / "editable.pth", f"{workspace}/src\n")
    read = ".venv/bin/python -B -c 'import lib; print(lib.VALUE)'; cat hard"
    with Sandbox(workspace, "evaluation") as box, box.fork() as twin:
        before = tree(workspace)
        assert bash(twin, "echo \"VALUE = 'twin'\" > absolute/lib.py").status == "ok"
        assert twin.call("write_file", {"path": "absolute/new.py", "content": ""}).changes[0].path == "src/new.py"
        assert tree(workspace) == before
        write(workspace / "src/lib.py", "VALUE = 'later'\n")
        assert bash(twin, read).output == "twin\nVALUE = 'twin'\n"
        assert bash(box, read).output == "later\nVALUE = 'later'\n"


def test_what_the_parent_hides_stays_hidden_and_masked(workspace, tmp_path):
    write(workspace / "settings/local", f"TOKEN={SECRET}\n")
    (workspace / ".env").symlink_to(workspace / "settings/local")
    write(workspace / "notes.txt", f"it is {SECRET}\n")
    for name in ("relative/x", "by-path/x", "by-glob/x"):
        write(workspace / name, "private")
    rules = f"deny: [read: relative/, read: /{workspace}/by-path, read: /{tmp_path}/*/by-glob/**]"
    with Sandbox(workspace, write(tmp_path / "policy.yaml", rules)) as box, box.fork() as first, first.fork() as twin:
        for path in (".env", "settings/local", "relative/x", f"{workspace}/by-path/x", "by-glob/x"):
            assert twin.call("read_file", {"path": path}).status == "denied"
        everything = bash(twin, "find . -type f -exec cat {} +").output
        assert "it is " in everything and SECRET not in everything and "private" not in everything


def test_no_other_sandbox_can_read_a_twins_copy(workspace):
    write(workspace / "a.txt", "one\n")
    with Sandbox(workspace, approver=Person(True)) as box, box.fork() as twin, box.fork() as sibling:
        for other in (box, sibling):
            assert other.call("read_file", {"path": f"{twin.workspace}/a.txt"}).status == "denied"


def test_a_twin_keeps_the_projects_trusted_policy_and_its_parents_shell_and_tools(workspace):
    @tool(read_only=True)
    def greet() -> str:
        """Say hello."""
        return "hello"

    write(workspace / ".sandbox/policy.yaml", "allow: [bash: touch]\ndeny: [edit: locked]")
    record_trust(str(workspace), trust_record(Loader(str(workspace)).workspace_chain()))
    (workspace / "sub").mkdir()
    with Sandbox(workspace, tools=[greet]) as box:
        bash(box, "cd sub; export NAME=kept")
        with box.fork() as twin:
            assert bash(twin, "echo $NAME $PWD").stdout == f"kept {workspace}/sub\n"
            assert [change.path for change in bash(twin, "touch made").changes if change] == ["sub/made"]
            assert bash(twin, f"touch {workspace}/locked").status == "denied"
            assert twin.call("greet").output == "hello"


def test_a_path_beside_the_project_means_the_same_in_a_twin(workspace, tmp_path):
    write(tmp_path / "lib/x.txt", "beside\n")
    with Sandbox(workspace) as box, box.fork() as twin:
        assert twin.resolve(f"{twin.workspace}/../lib/x.txt") == f"{tmp_path}/lib/x.txt"
        assert twin.check("bash", {"command": "cat ../lib/x.txt"}) == box.check("bash", {"command": "cat ../lib/x.txt"})


@pytest.mark.parametrize("kind", ["worktree", "subfolder", "separate", "with a worktree"])
@pytest.mark.slow
def test_git_in_a_twin_is_its_own(tmp_path, kind):
    main = tmp_path / "main"
    write(main / "sub/b.txt", "b\n")
    repository(main)
    write(main / "untracked.txt", "beside the workspace")
    setup, folder = {
        "worktree": ("git worktree add -q ../linked", tmp_path / "linked"),
        "subfolder": ("true", main / "sub"),
        "separate": ("git init -q --separate-git-dir ../store", main),
        "with a worktree": ("git worktree add -q inner; git worktree add -q ../outer", main),
    }[kind]
    on_host(main, setup)
    inner = "cd inner && " * (kind == "with a worktree")
    with Sandbox(folder, "evaluation") as box, box.fork() as first, first.fork() as twin:
        before = tree(tmp_path)
        made = bash(
            twin, f"{inner}echo x > x && git add x && {COMMIT} -m second && git branch new && git log --format=%s"
        )
        assert made.stdout == "second\nfirst\n", made.output
        assert tree(tmp_path) == before
        assert git(Path(twin.workspace, "inner" * bool(inner)), "log", "-1", "--format=%s") == "second"
        assert bash(first, f"{inner}git log --format=%s").stdout == "first\n"
        assert kind != "subfolder" or not os.path.exists(f"{twin.workspace}/../untracked.txt")


@pytest.mark.slow
def test_a_worktrees_submodule_is_the_twins_own(tmp_path):
    for name in ("main", "module"):
        repository(tmp_path / name)
    add = "git -c protocol.file.allow=always submodule -q"
    on_host(tmp_path / "main", f"{add} add ../module; git commit -qm module; git worktree add -q ../linked")
    on_host(tmp_path / "linked", f"{add} update --init")
    with Sandbox(tmp_path / "linked", "evaluation") as box, box.fork() as twin:
        before = tree(tmp_path)
        made = bash(twin, f"cd module && {COMMIT} --allow-empty -m more && cd .. && git status --short")
        assert made.stdout == " M module\n", made.output
        assert tree(tmp_path) == before


def test_a_twin_runs_no_program_from_its_parent_on_the_host(workspace, tmp_path, monkeypatch):
    repository(workspace)
    for name in ("git", "bwrap"):
        write(workspace / "bin" / name, f"#!/bin/sh\ntouch {tmp_path}/ran\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{workspace}/bin:{os.environ['PATH']}")
    with Sandbox(workspace, backend="bubblewrap") as box, box.fork() as twin:
        assert bash(twin, "command -v git").stdout == f"{workspace}/bin/git\n"
    assert not (tmp_path / "ran").exists()


def test_a_fork_is_in_both_logs_and_either_can_be_closed_first(workspace, audit):
    write(workspace / "a.txt", "one\n")
    with Sandbox(workspace, "evaluation") as box:
        job = bash(box, "sleep 600", background=True).job
        first = box.fork()
        assert [(each.id, each.running) for each in box.jobs] == [(job, True)] and first.jobs == ()
    with first.fork() as second:
        first.close()
        assert not os.path.exists(first.workspace)
        assert bash(second, "cat a.txt").stdout == "one\n"
    assert os.listdir(places.throwaway_dir()) == [] and (workspace / "a.txt").exists()
    forks = [(call["workspace"], call["args"]) for call in audit("log", "--all", "--json", "--tool", "fork").objects]
    pairs = [(box.workspace, first.workspace), (first.workspace, second.workspace)]
    assert sorted(forks, key=str) == sorted(
        ((log, {"parent": a, "twin": b}) for a, b in pairs for log in (a, b)), key=str
    )


@pytest.mark.slow
def test_the_copies_of_a_killed_process_are_removed_by_the_next_sandbox(workspace, busybox_image):
    code = f"""
import os, sandbox
boxes = [sandbox.Sandbox({str(workspace)!r}).fork(), sandbox.Sandbox.from_image({busybox_image!r})]
boxes[1].call("bash", {{"command": "echo x > /x"}})
print(*(box.workspace for box in [*boxes, boxes.append(boxes[1].fork()) or boxes[2]]), flush=True)
os.kill(os.getpid(), 9)
"""
    left = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True).stdout.split()
    assert len(left) == 3 and all(map(os.path.isdir, left))
    with Sandbox(workspace):
        until(lambda: not os.listdir(places.throwaway_dir()))
    assert os.listdir(places.state_dir() / "layers") == []
    assert all(log_of(each) for each in left)


def test_an_async_sandbox_forks(busybox_image):
    async def main():
        async with AsyncSandbox.from_image(busybox_image) as box, await box.fork() as twin:
            return await twin.call("bash", {"command": "cat hello.txt"}, cwd="/app")

    assert asyncio.run(main()).stdout == "hello\n"


@on_each_backend
def test_an_images_work_folder_is_gated_like_any_workspace(busybox_image, backend, tmp_path):
    person, policy = Person(False, True), write(tmp_path / "policy.yaml", "deny: [edit: //app/locked]")
    with Sandbox.from_image(busybox_image, policy=policy, approver=person, backend=backend) as box:
        assert bash(box, "pwd; cat /app/hello.txt; echo $FROM_IMAGE").output == "/app\nhello\nyes\n"
        assert [bash(box, "echo more >> /app/hello.txt").status for _ in range(2)] == ["denied", "ok"]
        assert person.asked[1].changes[0].diff.endswith("+more\n")
        assert box.call("write_file", {"path": "/app/locked", "content": ""}).status == "denied"
        with box.fork() as twin:
            assert box.undo().status == "ok"
            assert [bash(each, "cat /app/hello.txt").stdout for each in (box, twin)] == ["hello\n", "hello\nmore\n"]


@pytest.mark.parametrize(
    ("workdir", "policy", "said"),
    [
        ("app", "task", "absolute path"),
        ("/app/hello.txt", "task", "cannot be the work folder"),
        ("/proc/x", "task", "cannot be the work folder"),
        ("/", "default", "Name the folder to work in"),
    ],
)
def test_a_folder_that_cannot_be_worked_in_is_refused_and_leaves_nothing(busybox_image, workdir, policy, said):
    with pytest.raises(SetupError, match=said):
        Sandbox.from_image(busybox_image, workdir, policy)
    assert os.listdir(places.throwaway_dir()) == []


def test_a_closed_twins_copy_is_reused_and_shows_nothing_of_that_twin(workspace, monkeypatch):
    monkeypatch.setattr("sandbox.workspace.forking.MIN_FILES_TO_REUSE", 1)
    monkeypatch.setattr("sandbox.fs.reusable_copy._COARSEST_CLOCK", 0)
    for name in ("same", "theirs", "ours", "mode", "linked", "mapped", "gone", "a/x", "b/x", "d/x"):
        os.utime(write(workspace / name, name.ljust(8)), (1000, 1000))
    listing = "find . -printf '%p %y %m %n\\n' | sort; grep -r . | sort"
    disguised = "printf changed. > {0}; touch -d @1000 {0}".format
    with (
        running(workspace, "f = open('mapped', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0] = 65"),
        Sandbox(workspace, "evaluation") as box,
    ):
        with box.fork() as twin:
            before = {name: os.stat(f"{twin.workspace}/{name}").st_ctime_ns for name in ("same", "mapped")}
            bash(twin, f"{disguised('theirs')}; chmod 700 mode; ln linked more; rm -r d; ln -s a d; chmod 0 a")
            os.setxattr(f"{twin.workspace}/b", "user.note", b"left by the twin")
        assert not os.path.exists(twin.workspace)
        on_host(workspace, f"{disguised('ours')}; rm gone; mv a c; mv b a; mv c b; echo > new")
        with box.fork() as twin:
            assert bash(twin, listing).output == bash(box, listing).output
            assert os.listxattr(f"{twin.workspace}/b") == []
            reused = [name for name, was in before.items() if os.stat(f"{twin.workspace}/{name}").st_ctime_ns == was]
            assert reused == ["same"]
    assert os.listdir(places.throwaway_dir()) == []


@pytest.mark.parametrize(
    ("read", "owner", "step"),
    [(Sandbox.fork, tree_copy, "set_status"), (lambda box: box.diff("start"), ChangeStore, "changes_since")],
    ids=["fork", "diff"],
)
def test_closing_a_twin_fails_whatever_is_reading_its_files(workspace, monkeypatch, read, owner, step):
    for name in "abc":
        write(workspace / name / "file", name)
    with Sandbox(workspace, "auto") as box, box.fork() as twin:
        twin.checkpoint("start")
        assert twin.call("write_file", {"path": "new", "content": "x"}).applied
        real = getattr(owner, step)
        monkeypatch.setattr(owner, step, lambda *args: twin.close() or real(*args))
        with pytest.raises(SandboxError, match="This sandbox is closed"):
            read(twin)
    assert os.listdir(places.throwaway_dir()) == []
