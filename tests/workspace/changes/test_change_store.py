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
from sandbox.fs.diffs import describe
from sandbox.workspace.changes.change_store import ChangeStore
from sandbox.workspace.changes.history import ChangeHistory
from sandbox.workspace.repository import Repository
from tests.workspace.changes.support import ORDINARY_USER, Bench, snapshot, summary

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


def write(bench, call_id, path, after):
    """What the pipeline does round a file tool."""
    file = bench.workspace / path
    before = file.read_bytes() if file.exists() else None
    bench.store.remember(call_id, str(file), before, after, describe(path, before, after))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink() if after is None else file.write_bytes(after)


@pytest.mark.parametrize(("host", "path"), HOST_CHANGES)
def test_a_host_change_while_changes_are_held_is_a_conflict(bench, tmp_path, host, path):
    bench.sh(TREE)
    held = bench.hold(SCRIPT)
    bench.sh(host)
    expected = snapshot(bench.workspace, times=True)
    with pytest.raises(ChangeError, match=f"Nothing was applied: {path}[ ,]"):
        held.apply()
    assert snapshot(bench.workspace, times=True) == expected
    assert not (tmp_path / "elsewhere/n").exists()
    assert bench.store.held(held.id) is None


@pytest.mark.parametrize("observed", [True, False])
@pytest.mark.parametrize(("host", "path"), HOST_CHANGES)
def test_a_host_change_while_the_command_runs_is_a_conflict(bench, host, path, observed):
    bench.sh(TREE)
    visit = bench.view(SCRIPT)
    time.sleep(0.02)  # File times lag the clock.
    bench.sh(host)
    visit.touched = (path,) if observed else None
    with pytest.raises(ChangeError, match=f"Nothing was applied: (.*, )?{path}[ ,]"):
        bench.hold(visit)


def test_host_changes_to_other_files_are_no_conflict(bench):
    bench.sh(TREE)
    visit = bench.view(SCRIPT)
    bench.sh("touch other keep/other")
    visit.touched = ("other", "keep/other")
    held = bench.hold(visit)
    bench.sh("echo host >> keep/c")
    held.apply()
    assert (bench.workspace / "keep/c").read_text() == "three\nhost\n"
    assert (bench.workspace / "keep/n").exists()


@pytest.mark.parametrize("host", ["rm node_modules/p/l/f", "rm -r node_modules/p/l", "mv node_modules/p/{l,m}"])
def test_a_deletion_in_a_dependency_is_a_conflict_although_nothing_watches_there(bench, host):
    bench.sh("mkdir -p node_modules/{p,q}/l; touch node_modules/{p,q}/l/f")
    visit, elsewhere = bench.view("echo x >> node_modules/p/l/f"), bench.view("touch node_modules/q/l/new new")
    time.sleep(0.02)  # File times lag the clock.
    bench.sh(host)
    with pytest.raises(ConflictError) as caught:
        bench.hold(visit)
    assert "node_modules/p/l/f" in caught.value.paths
    assert bench.hold(elsewhere)


def test_held_changes_are_frozen(bench):
    visit = bench.view("echo shown > f")
    held = bench.hold(visit)
    Path(visit.upper, "f").write_text("other\n")
    Path(visit.upper, "g").touch()
    held.apply()
    assert snapshot(bench.workspace).keys() == {"", "f"}
    assert (bench.workspace / "f").read_text() == "shown\n"


def test_a_damaged_copy_is_not_applied(bench):
    held = bench.hold("echo shown > f")
    (copy,) = (ChangeHistory(str(bench.workspace)).held(held.id) / "after").iterdir()
    copy.write_text("other\n")
    with pytest.raises(ChangeError, match="saved copy of f is damaged"):
        held.apply()
    assert os.listdir(bench.workspace) == []


def test_another_store_finds_held_changes_and_they_apply_once(bench):
    held = bench.hold("echo x > $'odd\\xff'")
    again = ChangeStore(Repository(str(bench.workspace)), bench.policy).held(held.id)
    assert (again.changes, again.digest) == (held.changes, held.digest)
    assert bench.hold("echo y > $'odd\\xff'").digest != held.digest
    again.apply()
    with pytest.raises(ChangeError, match="no longer held"):
        held.apply()


def test_the_start_of_an_id_shows_changes_that_still_wait(bench):
    held = bench.store.hold("abc123", bench.view("touch f"))
    assert ChangeHistory(str(bench.workspace)).diff("abc") == ("abc123", held.changes)
    write(bench, "abd456", "g", b"1\n")
    with pytest.raises(ChangeError, match="More than one"):
        bench.diff("ab")


def test_a_new_file_inherits_its_folders_access_list(bench):
    entries = ((1, 7, -1), (4, 5, -1), (8, 7, 1234), (16, 7, -1), (32, 5, -1))  # Also lets group 1234 write.
    bench.sh("mkdir shared")
    held = bench.hold("touch plain shared/f")
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(bench.workspace / "shared", "system.posix_acl_default", access)
    held.apply()
    assert os.listxattr(bench.workspace / "shared/f") == ["system.posix_acl_access"]
    assert (bench.workspace / "plain").stat().st_nlink == 1


def test_held_changes_expire(workspace):
    bench = Bench(workspace, "approvals: {timeout: 1m, expiry: 1m}")
    old, young = bench.hold("touch a"), bench.hold("touch b")
    folder = ChangeHistory(str(workspace)).held(old.id)
    for place in (*folder.iterdir(), folder):
        os.utime(place, (time.time() - 200,) * 2)
    assert bench.store.held(old.id) is None
    assert not folder.exists()
    assert bench.store.held(young.id)


def test_of_processes_that_race_to_change_one_file_just_one_wins(bench):
    bench.sh("echo start > shared")
    ids = [bench.hold(f"echo {n} >> shared; mkdir d{n}; cd d{n}; touch $(seq 50)").id for n in range(3)]
    code = (
        "import sys; from tests.workspace.changes.support import Bench;"
        "held = Bench(sys.argv[1]).store.held(sys.argv[2]);"
        "print(flush=True); sys.stdin.read(); held.apply()"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    racers = [subprocess.Popen([sys.executable, "-c", code, bench.workspace, call], **pipes) for call in ids]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    (winner,) = [n for n, racer in enumerate(racers) if racer.wait() == 0]
    assert sum(b"Nothing was applied: shared" in racer.stderr.read() for racer in racers) == 2
    assert sorted(os.listdir(bench.workspace)) == [f"d{winner}", "shared"]
    assert (bench.workspace / "shared").read_text() == f"start\n{winner}\n"


def test_undo_walks_back_through_previews_and_file_tools(bench):
    bench.sh(TREE)
    states = [snapshot(bench.workspace, times=True)]
    steps = (
        lambda: bench.apply(SCRIPT),
        lambda: write(bench, "edit", "a", b"edited\n"),
        lambda: write(bench, "create", "x/y/new", b"new\n"),
        lambda: write(bench, "delete", "keep/c", None),
        lambda: bench.apply("rm -r x a"),
    )
    for step in steps:
        step()
        states.append(snapshot(bench.workspace, times=True))
    for expected in reversed(states[:-1]):
        bench.store.undo()
        assert snapshot(bench.workspace, times=True) == expected
    with pytest.raises(ChangeError, match="nothing to undo"):
        bench.store.undo()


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
def test_undo_refuses_to_overwrite_later_work(bench, later, path):
    bench.sh(TREE)
    bench.apply("echo more >> a; rm -r d keep/c; mkdir x; echo new > x/f")
    bench.sh(later)
    expected = snapshot(bench.workspace, times=True)
    with pytest.raises(ChangeError, match=f"Nothing was undone: {path} changed"):
        bench.store.undo()
    assert snapshot(bench.workspace, times=True) == expected


def test_undo_passes_over_caches_and_what_was_put_back_by_hand(bench):
    bench.sh(TREE)
    before = snapshot(bench.workspace)
    bench.apply("echo more >> a; rm -r d; mkdir x; touch x/f x/g")
    bench.sh("echo one > a; mkdir d x/__pycache__; touch x/__pycache__/f.pyc; rm x/g")
    assert summary(bench.store.undo().changes) == ["created d/b", "deleted x/", "deleted x/f"]
    assert snapshot(bench.workspace) == before


def test_undo_warns_that_a_build_may_miss_a_file_whose_old_time_is_back(bench):
    bench.sh("echo old > main.c")
    bench.apply("echo new > main.c")
    assert bench.store.undo().notes == ()
    bench.sh("touch Makefile")
    bench.apply("echo new | tee main.c > other.c")
    assert "may take main.c for unchanged" in bench.store.undo().notes[0].text


def test_undo_by_id_leaves_later_calls_and_happens_once(bench):
    write(bench, "abc123", "first", b"1\n")
    write(bench, "abd456", "second", b"2\n")
    with pytest.raises(ChangeError, match="More than one"):
        bench.store.undo("ab")
    assert bench.store.undo("abc").id == "abc123"
    assert os.listdir(bench.workspace) == ["second"]
    assert bench.diff("abc123")[0].diff == "@@ -0,0 +1 @@\n+1\n"
    for call_id, message in (("abc", "undone already"), ("nope", "No changes are on record"), ("", "No changes")):
        with pytest.raises(ChangeError, match=message):
            bench.store.undo(call_id)
    with pytest.raises(ChangeError, match="not the id of a call"):
        bench.store.held("../done")


def test_undo_says_that_a_write_lane_call_cannot_be_undone(bench):
    write(bench, "edit", "f", b"1\n")
    bench.store.remember_direct("build")
    bench.store.remember_direct("idle", changed=False)
    with pytest.raises(ChangeError, match=r"Call build ran in the write lane.*cannot be undone.*can be undone is edit"):
        bench.store.undo()
    with pytest.raises(ChangeError, match="Call idle ran in the write lane"):
        bench.store.undo("idle")
    assert bench.store.undo("edit").id == "edit"


def test_undo_follows_no_link_that_took_the_place_of_a_saved_copy(bench, tmp_path):
    bench.sh("echo old > f; echo marker > ../outside")
    bench.apply("rm f")
    (copy,) = ChangeHistory(str(bench.workspace)).root.glob("done/*/before/*")
    bench.sh(f"ln -sf {tmp_path}/outside {copy}")
    with pytest.raises(ChangeError, match="Nothing was changed"):
        bench.store.undo()
    assert os.listdir(bench.workspace) == []


@pytest.mark.parametrize("repository", [".", "sub"])
@pytest.mark.parametrize("packed", [False, True])
def test_undo_leaves_the_git_objects_that_a_later_commit_relies_on(bench, repository, packed):
    git = f"git -C {repository} -c user.name=t -c user.email=t@example.com"
    bench.sh(f"git init -q {repository}; echo work > {repository}/a; {git} add a")
    tree = f"cp {repository}/.git/index i; GIT_INDEX_FILE=$PWD/i {git} write-tree"
    pack = f"| {git} pack-objects -q .git/objects/pack/pack; {git} prune-packed"
    bench.apply(f"{tree} {pack if packed else ''}; mkdir -p objects/ab")
    bench.sh(f"{git} commit -qm mine")
    assert summary(bench.store.undo().changes) == ["deleted i", "deleted objects/", "deleted objects/ab/"]
    bench.sh(f"{git} fsck")


def test_undo_removes_a_repository_that_the_call_made(bench):
    bench.apply("git init -q; echo work > a; git add a")
    bench.store.undo()
    assert os.listdir(bench.workspace) == []


@pytest.mark.parametrize(
    ("replacement", "format_of_0_2"),
    [
        ("cd ..; rm -r $OLDPWD; mkdir $OLDPWD", False),
        ("cd ..; rm -r $OLDPWD; mkdir $OLDPWD", True),
        ("cd ..; mv $OLDPWD old; mv older $OLDPWD", False),
        ("rm -r .git; git init -q", False),
    ],
)
def test_nothing_of_an_old_project_goes_into_a_new_one_at_its_path(bench, replacement, format_of_0_2):
    bench.sh("git init -q; mkdir ../older; echo old > f")
    bench.apply("rm f")
    held = bench.hold("touch g")
    for record in ChangeHistory(str(bench.workspace)).root.glob("*/*/record.json") if format_of_0_2 else ():
        stored = json.loads(record.read_text())
        record.write_text(json.dumps({key: stored[key] for key in ("version", "entries", "retimes", "changes")}))
    time.sleep(0.02)  # File times lag the clock.
    bench.sh(replacement)
    for work in (bench.store.undo, bench.store.held(held.id).apply):
        with pytest.raises(ChangeError, match="another project"):
            work()
    assert set(os.listdir(bench.workspace)) <= {".git"}


def test_a_project_whose_repository_a_call_replaced_is_still_the_same(bench):
    bench.sh("git init -q")
    before = snapshot(bench.workspace)
    for script in ("touch f", "rm -r .git", "git init -q"):
        bench.apply(script)
    for _ in range(3):
        bench.store.undo()
    assert snapshot(bench.workspace) == before


def test_a_saved_copy_that_was_cut_short_is_not_restored(bench):
    bench.sh("echo old > f")
    bench.apply("echo longer > f")
    (copy,) = ChangeHistory(str(bench.workspace)).root.glob("done/*/before/*")
    copy.write_text("")
    with pytest.raises(ChangeError, match="saved copy of f is damaged"):
        bench.store.undo()


def test_a_write_that_failed_is_forgotten(bench):
    write(bench, "edit", "f", b"1\n")
    bench.store.forget("edit")
    with pytest.raises(ChangeError, match="nothing to undo"):
        bench.store.undo()


def test_saved_copies_are_capped_by_size(workspace):
    bench = Bench(workspace, "undo: {size: 1MiB}")
    bench.sh("for f in a b c; do head -c 400K /dev/urandom > $f; done; head -c 2M /dev/urandom > big")
    first, _, third = (bench.apply(f"rm {name}") for name in "abc")
    with pytest.raises(ChangeError, match="No changes are on record"):
        bench.store.undo(first.id)
    held = bench.hold("rm big")
    assert "cannot be undone" in held.changes[0].detail
    assert "cannot be undone" in held.apply()[0].text
    with pytest.raises(ChangeError, match="No copy of big was kept"):
        bench.store.undo()
    assert sum(file.stat().st_size for file in ChangeHistory(str(workspace)).root.rglob("*")) < 1 << 20
    bench.store.undo(third.id)
    assert os.listdir(workspace) == ["c"]


def test_saved_copies_are_capped_by_age(bench):
    write(bench, "edit", "f", b"1\n")
    history = ChangeHistory(str(bench.workspace))
    (past,) = history.done()
    history.folder(past).rename(history.folder(past._replace(time=past.time - 15 * 86400 * 10**9)))
    ChangeStore(Repository(str(bench.workspace)), bench.policy).recover()
    assert history.done() == []


def test_format_1_can_be_shown_and_undone_and_a_newer_one_is_refused(bench):
    history = ChangeHistory(str(bench.workspace))
    folder = history.root / f"done/{time.time_ns()}-5000-applied-stored"
    shutil.copytree(Path(__file__).parent / "format_1", folder)
    bench.sh("echo new > a; mkdir x; ln -s ../a x/l")
    assert summary(bench.diff("stored")) == ["modified a", "link x/l"]
    bench.store.undo()
    assert snapshot(bench.workspace) == {"": snapshot(bench.workspace)[""], "a": ("file", "0o644", b"old\n")}
    (record,) = history.root.glob("done/*/record.json")
    record.write_text(json.dumps({"version": 2}))
    with pytest.raises(ChangeError, match="format 2, from a newer release"):
        bench.diff("stored")
    record.write_text("{")
    with pytest.raises(ChangeError, match="cannot be read"):
        bench.diff("stored")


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
        from tests.workspace.changes.support import Bench, snapshot
        assert os.geteuid() != 0
        workspace, script = sys.argv[1:]
        setup = "mkdir -p ro/sub; echo 1 | tee a closed ro/f ro/sub/g; chmod -R a-w ro; chmod 0 closed"
        bench = Bench(workspace)
        bench.sh(f"{setup}; mkdir ../twin; cd ../twin; {setup}; {script}")
        before = snapshot(workspace, times=True)
        bench.apply(script)
        bench.store.undo()
        assert snapshot(workspace, times=True) == before
        bench.apply(script)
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
        from tests.workspace.changes.support import Bench, snapshot
        bench = Bench(sys.argv[1])
        bench.sh("mkdir shut; echo 1 > shut/f; chmod 0 shut")
        before = snapshot(bench.workspace)
        with pytest.raises(ChangeError, match=r"Permission denied: shut") as refused:
            bench.apply("chmod 700 shut; rm -r shut")
        assert refused.value.remedy == "direct"
        assert snapshot(bench.workspace) == before
    """
    run = subprocess.run([*ORDINARY_USER, sys.executable, "-c", code, workspace], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
