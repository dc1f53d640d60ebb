import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from sandbox.errors import ChangeError, ConflictError
from sandbox.fs import linux
from sandbox.workspace.changes.history import ChangeHistory
from sandbox.workspace.changes.transaction import ConflictChecker
from tests.support import running
from tests.workspace.changes.overlays import snapshot, write_as_tool

KILLED_BEFORE_COMMIT = """if True:
    import os, sys
    from tests.workspace.changes.overlays import OverlayProject
    sys.addaudithook(lambda event, args: event == "os.rename" and "/done/" in str(args[1]) and os.kill(os.getpid(), 9))
    OverlayProject(sys.argv[1]).store.held(sys.argv[2]).apply()
"""


@pytest.mark.parametrize(("what", "layout"), [("apply", "shared"), ("apply", "apart"), ("undo", "shared")])
@pytest.mark.parametrize("how", ["kill", "fill"])
@pytest.mark.slow
def test_a_kill_or_a_full_disk_at_any_step_leaves_all_or_nothing(tmp_path, how, what, layout):
    command = [
        "unshare",
        "--user",
        "--map-root-user",
        "--mount",
        sys.executable,
        "-m",
        "tests.workspace.changes.interruptions",
    ]
    run = subprocess.run([*command, tmp_path, how, what, layout], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_rolling_back_keeps_work_that_was_done_after_the_kill(project):
    project.sh("echo old | tee a b")
    held = project.hold("echo new | tee a b; mkdir d; touch d/f")
    assert subprocess.run([sys.executable, "-c", KILLED_BEFORE_COMMIT, project.workspace, held.id]).returncode == -9
    project.sh("echo later >> a; echo later > d/mine")
    rolled_back, kept_a, kept_d = (note.text for note in project.store.recover())
    assert "rolled back" in rolled_back
    (original,) = project.workspace.glob(".sandbox-*")
    assert original.name in kept_a
    assert kept_d.startswith("d was changed meanwhile")
    texts = [(project.workspace / name).read_text() for name in ("a", "b", "d/mine", original.name)]
    assert texts == ["new\nlater\n", "old\n", "later\n", "old\n"]
    assert project.store.recover() == ()


def test_recovery_follows_no_link_that_appeared_after_the_kill(project, tmp_path):
    project.sh("mkdir d; echo old > d/a")
    held = project.hold("echo new > d/a")
    assert subprocess.run([sys.executable, "-c", KILLED_BEFORE_COMMIT, project.workspace, held.id]).returncode == -9
    project.sh("mv d ../outside; ln -s ../outside d")
    outside = snapshot(tmp_path / "outside")
    project.store.recover()
    assert snapshot(tmp_path / "outside") == outside
    assert os.listdir(project.workspace) == ["d"]


@pytest.fixture(params=["exchange", "plain renames"])
def renames(request, monkeypatch):
    if request.param != "exchange":
        monkeypatch.setattr(linux, "_renameat2", None)


def after_the_last_check(monkeypatch, path, action):
    """Run `action` between the check of a path and its rename."""
    check = ConflictChecker.check_group

    def check_and_act(self, group):
        check(self, group)
        if group[0].path == path:
            action()

    monkeypatch.setattr(ConflictChecker, "check_group", check_and_act)


def changing(project, how):
    """Returns the apply or the undo that changes `a` and `f`, creates `new`, and deletes `d` and `gone`."""
    old, new = "echo 1 | tee a f gone; mkdir d; echo 1 > d/f", "echo 2 | tee a f new"
    if how == "apply":
        project.sh(old)
        return project.hold(f"rm -r d gone; {new}").apply
    project.sh(new)
    project.apply(f"rm new; {old}")
    return project.store.undo


@pytest.mark.parametrize("how", ["apply", "undo"])
@pytest.mark.parametrize(
    ("path", "host"),
    [
        ("f", "echo host >> f"),
        ("f", "echo host > t; mv t f"),
        ("f", "rm f"),
        ("new", "echo host > new"),
        ("gone", "echo host >> gone"),
        ("d", "echo host >> d/f"),
        ("d", "echo host > d/late"),
    ],
)
def test_what_the_host_writes_just_before_the_rename_is_a_conflict(project, monkeypatch, renames, how, path, host):
    work = changing(project, how)
    project.sh(f"cp -a . ../twin; cd ../twin; {host}")
    after_the_last_check(monkeypatch, path, lambda: project.sh(host))
    with pytest.raises(ConflictError) as caught:
        work()
    assert [found.partition("/")[0] for found in caught.value.paths] == [path]
    assert snapshot(project.workspace) == snapshot(project.workspace.parent / "twin")


@pytest.mark.parametrize("how", ["apply", "undo"])
def test_a_file_that_is_opened_just_before_the_rename_keeps_its_name(project, monkeypatch, renames, how):
    work = changing(project, how)
    with ExitStack() as programs:
        code = "import atexit; f = open('f', 'ab', 0); atexit.register(f.write, b'host')"
        after_the_last_check(monkeypatch, "f", lambda: programs.enter_context(running(project.workspace, code)))
        with pytest.raises(ChangeError, match="f is open for writing"):
            work()
    assert (project.workspace / "f").read_text() == "1\nhost"


@pytest.mark.parametrize("how", ["apply", "undo"])
@pytest.mark.parametrize("path", ["f", "gone", "d/f"])
def test_a_file_in_use_stops_everything_until_its_program_has_ended(project, how, path):
    work = changing(project, how)
    before = snapshot(project.workspace, times=True)
    with running(project.workspace, f"f = open({path!r}, 'a')") as program, pytest.raises(ChangeError) as caught:
        work()
    assert f"{path} is open for writing or locked by " in str(caught.value)
    assert f"(pid {program.pid})" in str(caught.value)
    assert snapshot(project.workspace, times=True) == before
    if how == "undo":
        assert work().changes


def test_when_the_host_wrote_to_both_versions_both_stay_and_the_error_says_where(project, monkeypatch):
    work, check = changing(project, "apply"), ConflictChecker.check_set_aside

    def write_and_check(self, group, aside):
        project.sh(f"echo first >> {aside}; echo second >> a")
        check(self, group, aside)

    monkeypatch.setattr(ConflictChecker, "check_set_aside", write_and_check)
    with pytest.raises(ConflictError) as caught:
        work()
    (kept,) = project.workspace.glob(".sandbox-*")
    assert kept.name in str(caught.value)
    assert (kept.read_text(), (project.workspace / "a").read_text()) == ("1\nfirst\n", "2\nsecond\n")


def test_a_copy_is_on_disk_before_its_original_is_given_up(project, monkeypatch):
    flushed, fsync, rename = set(), os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda fd: (flushed.add(os.fstat(fd).st_ino), fsync(fd)))

    def commit(source, target):
        if "/done/" in str(target):
            at_commit.update(flushed)
        rename(source, target)

    def unflushed(places, among):
        places = list(places)
        return [place for place in places if place.stat().st_ino not in among] if places else "nothing to check"

    monkeypatch.setattr(os, "rename", commit)
    done, at_commit = ChangeHistory(str(project.workspace)).root / "done", set()
    project.sh("echo 1 | tee a b g; ln b ../twin")
    project.apply("rm a b")
    assert unflushed(done.rglob("*"), at_commit) == []
    flushed.clear()
    at_commit.clear()
    project.store.undo()
    assert unflushed([project.workspace / name for name in ("", "a", "b")], at_commit) == []
    flushed.clear()
    write_as_tool(project, "edit", "g", b"2")
    assert unflushed(done.glob("*-edit/**/*"), flushed) == []


@pytest.mark.parametrize("committed", [False, True])
def test_a_journal_of_release_0_2_is_rolled_back_or_finished_with_its_copies(project, committed):
    project.sh("echo old > a")
    held, root = project.hold("echo new > a"), ChangeHistory(str(project.workspace)).root
    places = {"record": f"held/{held.id}", "committed": f"done/{time.time_ns()}-5000-applied-{held.id}"}
    steps = (places | {"version": 1, "token": "t", "keep": True}, {"entries": held.record.entries}, {"staged": True})
    (root / "journal").write_text("\n".join(map(json.dumps, steps)))
    project.sh("mv a .sandbox-t-0.old; echo new > a")
    if committed:
        (root / places["record"]).rename(root / places["committed"])
    project.store.recover()
    if committed:
        project.store.undo()
    assert {file.name: file.read_text() for file in project.workspace.iterdir()} == {"a": "old\n"}
