import json
import os
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sandbox.errors import ChangeError, ConflictError
from sandbox.pipeline import timeline
from sandbox.workspace.changes.change_store import ChangeStore
from sandbox.workspace.changes.history import ChangeHistory, ProjectIdentity
from sandbox.workspace.repository import Repository
from sandbox.workspace.secrets.masking import Masking
from tests.machine import ORDINARY_USER
from tests.workspace.changes.overlays import OverlayProject, snapshot, summary, write_as_tool

TREE = "mkdir d keep; echo one > a; echo two > d/b; echo three > keep/c"
SCRIPT = "echo more >> a; rm -r d; echo new > keep/n; chmod 700 keep"
HOST_CHANGES = [
    ("echo host >> a", "a"),
    ("cp -p a ../ref; echo ONE > a; touch -r ../ref a", "a"),
    ("chmod 600 a", "a"),
    ("rm a", "a"),
    ("echo host > d/b", "d/b"),
    ("touch d/late", "d/late"),
    ("echo host > keep/n", "keep/n"),
    ("chmod 750 keep", "keep"),
    ("mv keep ../elsewhere; ln -s ../elsewhere keep", "keep"),
]


@pytest.mark.parametrize(("host", "path"), HOST_CHANGES)
def test_a_host_change_while_changes_are_held_is_a_conflict(project, tmp_path, host, path):
    project.sh(TREE)
    held = project.hold(SCRIPT)
    project.sh(host)
    expected = snapshot(project.workspace, times=True)
    with pytest.raises(ChangeError, match=f"Nothing was applied: {path}[ ,]"):
        held.apply()
    assert snapshot(project.workspace, times=True) == expected
    assert not (tmp_path / "elsewhere/n").exists()
    assert project.store.held(held.id) is None


@pytest.mark.parametrize("observed", [True, False])
@pytest.mark.parametrize(("host", "path"), HOST_CHANGES)
def test_a_host_change_while_the_command_runs_is_a_conflict(project, host, path, observed):
    project.sh(TREE)
    view = project.view(SCRIPT)
    time.sleep(0.02)  # File times lag the clock.
    project.sh(host)
    view.touched = (path,) if observed else None
    with pytest.raises(ChangeError, match=f"Nothing was applied: (.*, )?{path}[ ,]"):
        project.hold(view)


def test_host_changes_to_other_files_are_no_conflict(project):
    project.sh(TREE)
    view = project.view(SCRIPT)
    project.sh("touch other keep/other")
    view.touched = ("other", "keep/other")
    held = project.hold(view)
    project.sh("echo host >> keep/c")
    held.apply()
    assert (project.workspace / "keep/c").read_text() == "three\nhost\n"
    assert (project.workspace / "keep/n").exists()


@pytest.mark.parametrize("host", ["rm node_modules/p/l/f", "rm -r node_modules/p/l", "mv node_modules/p/{l,m}"])
def test_a_deletion_in_a_dependency_is_a_conflict_although_nothing_watches_there(project, host):
    project.sh("mkdir -p node_modules/{p,q}/l; touch node_modules/{p,q}/l/f")
    view, elsewhere = project.view("echo x >> node_modules/p/l/f"), project.view("touch node_modules/q/l/new new")
    time.sleep(0.02)  # File times lag the clock.
    project.sh(host)
    with pytest.raises(ConflictError) as caught:
        project.hold(view)
    assert "node_modules/p/l/f" in caught.value.paths
    assert project.hold(elsewhere)


def test_held_changes_are_frozen(project):
    view = project.view("echo shown > f")
    held = project.hold(view)
    Path(view.upper, "f").write_text("other\n")
    Path(view.upper, "g").touch()
    held.apply()
    assert snapshot(project.workspace).keys() == {"", "f"}
    assert (project.workspace / "f").read_text() == "shown\n"


def test_a_damaged_copy_is_not_applied(project):
    held = project.hold("echo shown > f")
    (copy,) = (ChangeHistory(str(project.workspace)).held(held.id) / "after").iterdir()
    copy.write_text("other\n")
    with pytest.raises(ChangeError, match="saved copy of f is damaged"):
        held.apply()
    assert os.listdir(project.workspace) == []


def test_another_store_finds_held_changes_and_they_apply_once(project):
    held = project.hold("echo x > $'odd\\xff'")
    again = ChangeStore(Repository(str(project.workspace)), project.policy, Masking().excerpt).held(held.id)
    assert (again.changes, again.digest) == (held.changes, held.digest)
    assert project.hold("echo y > $'odd\\xff'").digest != held.digest
    again.apply()
    with pytest.raises(ChangeError, match="no longer held"):
        held.apply()


def test_the_start_of_an_id_shows_changes_that_still_wait(project):
    held = project.store.hold("abc123", project.view("touch f"))
    assert ChangeHistory(str(project.workspace)).diff("abc") == ("abc123", held.changes)
    write_as_tool(project, "abd456", "g", b"1\n")
    with pytest.raises(ChangeError, match="More than one"):
        project.diff("ab")


def test_a_new_file_inherits_its_folders_access_list(project):
    entries = ((1, 7, -1), (4, 5, -1), (8, 7, 1234), (16, 7, -1), (32, 5, -1))  # Also lets group 1234 write.
    project.sh("mkdir shared")
    held = project.hold("touch plain shared/f")
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(project.workspace / "shared", "system.posix_acl_default", access)
    held.apply()
    assert os.listxattr(project.workspace / "shared/f") == ["system.posix_acl_access"]
    assert (project.workspace / "plain").stat().st_nlink == 1


def test_held_changes_expire(workspace):
    project = OverlayProject(workspace, "approvals: {timeout: 1m, expiry: 1m}")
    old, young = project.hold("touch a"), project.hold("touch b")
    folder = ChangeHistory(str(workspace)).held(old.id)
    for place in (*folder.iterdir(), folder):
        os.utime(place, (time.time() - 200,) * 2)
    assert project.store.held(old.id) is None
    assert not folder.exists()
    assert project.store.held(young.id)


def test_of_processes_that_race_to_change_one_file_just_one_wins(project):
    project.sh("echo start > shared")
    ids = [project.hold(f"echo {n} >> shared; mkdir d{n}; cd d{n}; touch $(seq 50)").id for n in range(3)]
    code = (
        "import sys; from tests.workspace.changes.overlays import OverlayProject;"
        "held = OverlayProject(sys.argv[1]).store.held(sys.argv[2]);"
        "print(flush=True); sys.stdin.read(); held.apply()"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    racers = [subprocess.Popen([sys.executable, "-c", code, project.workspace, call], **pipes) for call in ids]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    (winner,) = [n for n, racer in enumerate(racers) if racer.wait() == 0]
    assert sum(b"Nothing was applied: shared" in racer.stderr.read() for racer in racers) == 2
    assert sorted(os.listdir(project.workspace)) == [f"d{winner}", "shared"]
    assert (project.workspace / "shared").read_text() == f"start\n{winner}\n"


def test_undo_walks_back_through_previews_and_file_tools(project):
    project.sh(TREE)
    states = [snapshot(project.workspace, times=True)]
    steps = (
        lambda: project.apply(SCRIPT),
        lambda: write_as_tool(project, "edit", "a", b"edited\n"),
        lambda: write_as_tool(project, "create", "x/y/new", b"new\n"),
        lambda: write_as_tool(project, "delete", "keep/c", None),
        lambda: project.apply("rm -r x a"),
    )
    for step in steps:
        step()
        states.append(snapshot(project.workspace, times=True))
    for expected in reversed(states[:-1]):
        project.store.undo()
        assert snapshot(project.workspace, times=True) == expected
    with pytest.raises(ChangeError, match="nothing to undo"):
        project.store.undo()


@pytest.mark.parametrize(
    ("later", "path"),
    [
        ("echo later >> a", "a"),
        ("rm a", "a"),
        ("chmod +x a", "a"),
        ("echo later > x/f", "x/f"),
        ("touch x/later", "x/later"),
        ("mkdir d; echo later > d/b", "d/b"),
        ("ln -s keep d", "d"),
        ("mv keep ../elsewhere; ln -s ../elsewhere keep", "keep"),
    ],
)
def test_undo_refuses_to_overwrite_later_work(project, later, path):
    project.sh(TREE)
    project.apply("echo more >> a; rm -r d keep/c; mkdir x; echo new > x/f")
    project.sh(later)
    expected = snapshot(project.workspace, times=True)
    with pytest.raises(ChangeError, match=f"Nothing was undone: {path} changed"):
        project.store.undo()
    assert snapshot(project.workspace, times=True) == expected


def test_undo_passes_over_caches_and_what_was_put_back_by_hand(project):
    project.sh(TREE)
    before = snapshot(project.workspace)
    project.apply("echo more >> a; rm -r d; mkdir x; touch x/f x/g")
    project.sh("echo one > a; mkdir d x/__pycache__; touch x/__pycache__/f.pyc; rm x/g")
    assert summary(project.store.undo().changes) == ["created d/b", "deleted x/", "deleted x/f"]
    assert snapshot(project.workspace) == before


@pytest.mark.parametrize("folder", [".", "part"])
def test_a_source_that_an_undo_brought_back_is_newer_than_what_was_built_meanwhile(project, folder):
    project.sh(f"mkdir -p {folder}/src; cd {folder}; touch Makefile; echo old | tee src/a.c > src/b.c")
    project.apply(f"cd {folder}; echo new > src/a.c; rm src/b.c")
    project.sh(f"cp {folder}/src/a.c program")
    assert project.store.undo().notes == ()
    built, *sources = (os.stat(project.workspace / p) for p in ("program", f"{folder}/src/a.c", f"{folder}/src/b.c"))
    assert all(source.st_mtime_ns > built.st_mtime_ns for source in sources)


@pytest.mark.parametrize(("build", "renewed"), [(":", True), ("printf 'a\\0' > a.o", False)])
def test_a_previewed_edit_is_newer_than_what_was_built_while_it_waited(project, build, renewed):
    project.sh("touch Makefile; echo old > a.c")
    held = project.hold(f"sleep 0.05; echo new > a.c; {build}")
    project.sh("cp a.c program")
    held.apply()
    source, built = (os.stat(project.workspace / name).st_mtime_ns for name in ("a.c", "program"))
    assert (source > built) == renewed


def test_build_output_that_an_undo_brought_back_keeps_its_old_time(project):
    project.sh("touch Makefile; mkdir build; echo old > build/CMakeCache.txt; printf 'old\\0' > program")
    before = snapshot(project.workspace)
    project.apply("echo new | tee program > build/CMakeCache.txt")
    project.store.undo()
    assert snapshot(project.workspace) == before


def test_undo_by_id_leaves_later_calls_and_happens_once(project):
    write_as_tool(project, "abc123", "first", b"1\n")
    write_as_tool(project, "abd456", "second", b"2\n")
    with pytest.raises(ChangeError, match="More than one"):
        project.store.undo("ab")
    assert project.store.undo("abc").id == "abc123"
    assert os.listdir(project.workspace) == ["second"]
    assert project.diff("abc123")[0].diff == "@@ -0,0 +1 @@\n+1\n"
    for call_id, message in (("abc", "undone already"), ("nope", "No changes are on record"), ("", "No changes")):
        with pytest.raises(ChangeError, match=message):
            project.store.undo(call_id)
    with pytest.raises(ChangeError, match="not the id of a call"):
        project.store.held("../done")


def test_undo_says_that_a_call_with_no_copies_cannot_be_undone(project):
    write_as_tool(project, "edit", "f", b"1\n")
    project.store.remember_direct("build")
    project.store.remember_direct("idle", changed=False)
    with pytest.raises(
        ChangeError, match=r"Call build ran with no copies kept.*cannot be undone.*can be undone is edit"
    ):
        project.store.undo()
    with pytest.raises(ChangeError, match="Call idle ran with no copies kept"):
        project.store.undo("idle")
    assert project.store.undo("edit").id == "edit"


def test_undo_follows_no_link_that_took_the_place_of_a_saved_copy(project, tmp_path):
    project.sh("echo old > f; echo marker > ../outside")
    project.apply("rm f")
    (copy,) = ChangeHistory(str(project.workspace)).root.glob("done/*/before/*")
    project.sh(f"ln -sf {tmp_path}/outside {copy}")
    with pytest.raises(ChangeError, match="Nothing was changed"):
        project.store.undo()
    assert os.listdir(project.workspace) == []


@pytest.mark.parametrize("repository", [".", "sub"])
@pytest.mark.parametrize("packed", [False, True])
def test_undo_leaves_the_git_objects_that_a_later_commit_relies_on(project, repository, packed):
    git = f"git -C {repository} -c user.name=t -c user.email=t@example.com"
    project.sh(f"git init -q {repository}; echo work > {repository}/a; {git} add a")
    tree = f"cp {repository}/.git/index i; GIT_INDEX_FILE=$PWD/i {git} write-tree"
    pack = f"| {git} pack-objects -q .git/objects/pack/pack; {git} prune-packed"
    project.apply(f"{tree} {pack if packed else ''}; mkdir -p objects/ab")
    project.sh(f"{git} commit -qm mine")
    assert summary(project.store.undo().changes) == ["deleted i", "deleted objects/", "deleted objects/ab/"]
    project.sh(f"{git} fsck")


def test_undo_removes_a_repository_that_the_call_made(project):
    project.apply("git init -q; echo work > a; git add a")
    project.store.undo()
    assert os.listdir(project.workspace) == []


@pytest.mark.parametrize(
    ("replacement", "format_of_0_2"),
    [
        ("cd ..; rm -r $OLDPWD; mkdir $OLDPWD", False),
        ("cd ..; rm -r $OLDPWD; mkdir $OLDPWD", True),
        ("cd ..; mv $OLDPWD old; mv older $OLDPWD", False),
        ("rm -r .git; git init -q", False),
    ],
)
def test_nothing_of_an_old_project_goes_into_a_new_one_at_its_path(project, replacement, format_of_0_2):
    project.sh("git init -q; mkdir ../older; echo old > f")
    project.apply("rm f")
    held = project.hold("touch g")
    for record in ChangeHistory(str(project.workspace)).root.glob("*/*/record.json") if format_of_0_2 else ():
        stored = json.loads(record.read_text())
        record.write_text(json.dumps({key: stored[key] for key in ("version", "entries", "retimes", "changes")}))
    time.sleep(0.02)  # File times lag the clock.
    project.sh(replacement)
    for work in (project.store.undo, project.store.held(held.id).apply):
        with pytest.raises(ChangeError, match="another project"):
            work()
    assert set(os.listdir(project.workspace)) <= {".git"}


def test_a_project_whose_repository_a_call_replaced_is_still_the_same(project):
    project.sh("git init -q")
    before = snapshot(project.workspace)
    for script in ("touch f", "rm -r .git", "git init -q"):
        project.apply(script)
    for _ in range(3):
        project.store.undo()
    assert snapshot(project.workspace) == before


def test_a_saved_copy_that_was_cut_short_is_not_restored(project):
    project.sh("echo old > f")
    project.apply("echo longer > f")
    (copy,) = ChangeHistory(str(project.workspace)).root.glob("done/*/before/*")
    copy.write_text("")
    with pytest.raises(ChangeError, match="saved copy of f is damaged"):
        project.store.undo()


def test_a_write_that_failed_is_forgotten(project):
    write_as_tool(project, "edit", "f", b"1\n")
    project.store.forget("edit")
    with pytest.raises(ChangeError, match="nothing to undo"):
        project.store.undo()


def test_saved_copies_are_capped_by_size(workspace):
    project = OverlayProject(workspace, "undo: {size: 1MiB}")
    project.sh("for f in a b c; do head -c 400K /dev/urandom > $f; done; head -c 2M /dev/urandom > big")
    first, _, third = (project.apply(f"rm {name}") for name in "abc")
    with pytest.raises(ChangeError, match="No changes are on record"):
        project.store.undo(first.id)
    held = project.hold("rm big")
    assert "cannot be undone" in held.changes[0].detail
    assert "cannot be undone" in held.apply()[0].text
    with pytest.raises(ChangeError, match="No copy of big was kept"):
        project.store.undo()
    assert sum(file.stat().st_size for file in ChangeHistory(str(workspace)).root.rglob("*")) < 1 << 20
    project.store.undo(third.id)
    assert os.listdir(workspace) == ["c"]


def test_saved_copies_are_capped_by_age(project):
    write_as_tool(project, "edit", "f", b"1\n")
    history = ChangeHistory(str(project.workspace))
    (past,) = history.done()
    history.folder(past).rename(history.folder(past._replace(time=past.time - 15 * 86400 * 10**9)))
    ChangeStore(Repository(str(project.workspace)), project.policy, Masking().excerpt).recover()
    assert history.done() == []


def test_format_1_can_be_shown_and_undone_and_a_newer_one_is_refused(project):
    history = ChangeHistory(str(project.workspace))
    folder = history.root / f"done/{time.time_ns()}-5000-applied-stored"
    shutil.copytree(Path(__file__).parent / "format_1", folder)
    project.sh("echo new > a; mkdir x; ln -s ../a x/l")
    assert summary(project.diff("stored")) == ["modified a", "link x/l"]
    project.store.undo()
    assert snapshot(project.workspace) == {"": snapshot(project.workspace)[""], "a": ("file", "0o644", b"old\n")}
    (record,) = history.root.glob("done/*-applied-stored/record.json")
    record.write_text(json.dumps({"version": 2}))
    with pytest.raises(ChangeError, match="format 2, from a newer release"):
        project.diff("stored")
    record.write_text("{")
    with pytest.raises(ChangeError, match="cannot be read"):
        project.diff("stored")


def test_all_that_release_0_3_stored_can_be_listed_applied_undone_and_rewound(workspace):
    project = OverlayProject(workspace, "undo: {age: 36500d}")
    root = project.store.history.root
    shutil.copytree(Path(__file__).parent / "release_0_3", root, dirs_exist_ok=True, copy_function=shutil.copy)
    for record in root.glob("*/*/record.json"):  # They were made in a folder that is long gone.
        record.write_text(json.dumps(json.loads(record.read_text()) | {"project": ProjectIdentity.at(str(workspace))}))
        record.parent.touch()
    project.sh("echo new | tee a c; touch direct")
    listed = [(summary(entry.changes), entry.undone) for entry in timeline.entries(project.store.history)]
    stored = [["modified a", "deleted b"], ["modified c"], ["created undone"]]
    assert listed == [([], False), *zip(stored, (False, False, True), strict=True)]
    project.store.held("1c29bbe7c926").apply()
    assert project.store.undo("33aea").changes[0].diff == "@@ -1 +1 @@\n-new\n+old\n"
    project.store.rewind("2bb56")
    texts = {file.name: file.read_text() for file in workspace.iterdir()}
    assert texts == {"a": "old\n", "b": "old\n", "c": "old\n", "direct": ""}


@pytest.mark.parametrize(
    "script",
    [
        "mkdir -p n/m; echo x > n/m/f; chmod 0 n/m/f n/m n",
        "chmod u+w ro; echo x > ro/n; rm -f ro/f; chmod u-w ro",
        "chmod -R u+w ro; rm -r ro",
        "echo more >> a; chmod 200 a; chmod 500 .",
        "chmod 644 closed",
        "rm -f closed",
        "chmod 0 ro/sub ro",
    ],
)
def test_modes_that_shut_an_ordinary_user_out_are_applied_and_undone(workspace, script):
    code = """if True:
        import os, sys
        from tests.workspace.changes.overlays import OverlayProject, snapshot
        assert os.geteuid() != 0
        workspace, script = sys.argv[1:]
        setup = "mkdir -p ro/sub; echo 1 | tee a closed ro/f ro/sub/g; chmod -R a-w ro; chmod 0 closed"
        project = OverlayProject(workspace)
        project.sh(f"{setup}; mkdir ../twin; cd ../twin; {setup}; {script}")
        before = snapshot(workspace, times=True)
        project.apply(script)
        project.store.undo()
        assert snapshot(workspace, times=True) == before
        project.apply(script)
        assert snapshot(workspace) == snapshot(workspace + "/../twin")
    """
    run = subprocess.run(
        [*ORDINARY_USER, sys.executable, "-c", code, workspace, script], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr


def test_an_ordinary_user_cannot_lose_a_folder_whose_content_nobody_could_be_shown(workspace):
    code = """if True:
        import os, sys, pytest
        from sandbox.errors import ChangeError
        from tests.workspace.changes.overlays import OverlayProject, snapshot
        project = OverlayProject(sys.argv[1])
        project.sh("mkdir shut; echo 1 > shut/f; chmod 0 shut")
        before = snapshot(project.workspace)
        with pytest.raises(ChangeError, match=r"Permission denied: shut") as refused:
            project.apply("chmod 700 shut; rm -r shut")
        assert refused.value.remedy == "direct"
        assert snapshot(project.workspace) == before
    """
    run = subprocess.run([*ORDINARY_USER, sys.executable, "-c", code, workspace], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
