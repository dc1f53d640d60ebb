"""Calls that come back to back alternate between two read lanes."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox import places
from sandbox.cancel import Cancel
from sandbox.lanes import pool as lanes

WHERE = "readlink /proc/self/ns/pid"


@pytest.fixture
def hurried(new_rig, one_read_lane, monkeypatch):
    monkeypatch.setattr(lanes, "_SHELL_START", 600)
    return new_rig()


@pytest.fixture
def paired(hurried):
    hurried.until(lambda: hurried.say(WHERE) != hurried.say(WHERE))
    return hurried


def test_calls_that_come_apart_keep_to_one_lane(new_rig):
    rig = new_rig()
    assert len({rig.say(f"sleep 0.02; {WHERE}") for _ in range(40)}) == 1


def test_hurried_calls_alternate_and_share_their_folders(paired):
    first, second, third, fourth = (paired.say(WHERE) for _ in range(4))
    assert first == third != second == fourth
    paired.say("echo a > /tmp/a; echo b > ~/b; echo c > $TMPDIR/c")
    assert paired.say("cat /tmp/a ~/b $TMPDIR/c").split() == ["a", "b", "c"]


def test_calls_that_overlap_share_one_lane_and_its_limits(paired):
    marker, cancel = paired.marker(), Cancel()
    with ThreadPoolExecutor() as pool:
        pool.submit(paired.run, f"exec sleep {marker}", cancel=cancel)
        paired.until(lambda: paired.sleepers(marker))
        seen = [paired.run("pgrep -c -x sleep").stdout.head for _ in range(4)]
        cancel.cancel()
    assert seen == [b"1\n"] * 4


def test_a_newly_hidden_file_is_hidden_in_both(paired):
    (paired.workspace / ".env").write_text("MARKER=1")
    assert [paired.run("cat .env").stdout.size for _ in range(40)] == [0] * 40


def test_a_standby_that_died_costs_no_call(paired):
    os.kill(pid := paired.runner_pid(), signal.SIGKILL)
    paired.until(lambda: not os.path.exists(f"/proc/{pid}"))
    paired.until(lambda: not all(lane.alive for lane in paired.lanes._open))
    assert [paired.say(f"echo {n}") for n in range(4)] == ["0", "1", "2", "3"]


def test_closing_while_the_standby_starts_leaves_nothing(hurried):
    for _ in range(lanes._HURRIED + 1):
        hurried.say("true")
    (owner,) = os.listdir(places.state_dir() / "scratch")
    hurried.lanes.close()
    assert os.listdir(places.state_dir() / "scratch") == []
    if hurried.backend == "docker":
        assert hurried.docker("ps", "-aq", "--filter", f"label=agent-tool-sandbox.owner={owner}") == []
