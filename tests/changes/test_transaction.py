import os
import subprocess
import sys

import pytest

from tests.changes.support import snapshot

KILLED_BEFORE_COMMIT = """if True:
    import os, sys
    from tests.changes.support import Bench
    sys.addaudithook(lambda event, args: event == "os.rename" and "/done/" in str(args[1]) and os.kill(os.getpid(), 9))
    Bench(sys.argv[1]).store.held(sys.argv[2]).apply()
"""


@pytest.mark.parametrize(("what", "layout"), [("apply", "shared"), ("apply", "apart"), ("undo", "shared")])
@pytest.mark.parametrize("how", ["kill", "fill"])
def test_a_kill_or_a_full_disk_at_any_step_leaves_all_or_nothing(tmp_path, how, what, layout):
    command = ["unshare", "--user", "--map-root-user", "--mount", sys.executable, "-m", "tests.changes.interruptions"]
    run = subprocess.run([*command, tmp_path, how, what, layout], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_rolling_back_keeps_work_that_was_done_after_the_kill(bench):
    bench.sh("echo old | tee a b")
    held = bench.hold("echo new | tee a b; mkdir d; touch d/f")
    assert subprocess.run([sys.executable, "-c", KILLED_BEFORE_COMMIT, bench.workspace, held.id]).returncode == -9
    bench.sh("echo later >> a; echo later > d/mine")
    rolled_back, kept_a, kept_d = bench.store.recover()
    assert "rolled back" in rolled_back
    (original,) = bench.workspace.glob(".sandbox-*")
    assert original.name in kept_a
    assert kept_d.startswith("d was changed meanwhile")
    texts = [(bench.workspace / name).read_text() for name in ("a", "b", "d/mine", original.name)]
    assert texts == ["new\nlater\n", "old\n", "later\n", "old\n"]
    assert bench.store.recover() == ()


def test_recovery_follows_no_link_that_appeared_after_the_kill(bench, tmp_path):
    bench.sh("mkdir d; echo old > d/a")
    held = bench.hold("echo new > d/a")
    assert subprocess.run([sys.executable, "-c", KILLED_BEFORE_COMMIT, bench.workspace, held.id]).returncode == -9
    bench.sh("mv d ../outside; ln -s ../outside d")
    outside = snapshot(tmp_path / "outside")
    bench.store.recover()
    assert snapshot(tmp_path / "outside") == outside
    assert os.listdir(bench.workspace) == ["d"]
