from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox.cancel import Cancel
from sandbox.model import Lane
from tests.support import sleep_marker, sleepers, until


def tree(marker):
    """Five sleepers, each of which escapes some way of finding a command's children."""
    return (
        f"(sleep {marker} &); setsid sh -c 'trap \"\" TERM; sleep {marker}; true' & "
        f"(env -i setsid sleep {marker} >/dev/null 2>&1 &); (ulimit -x 5; setsid sleep {marker} &); "
        f"set -m; sleep {marker} & "
    )


@pytest.mark.parametrize("lane", [Lane.READ, Lane.WRITE])
def test_a_timeout_kills_the_whole_tree_and_keeps_the_output_so_far(driver, lane):
    marker = sleep_marker()
    finished = driver.run(f"echo started; {tree(marker)} sleep {marker}", lane, timeout=1, keep_children=True)
    assert (finished.ending, finished.exit_code, finished.job) == ("timeout", None, None)
    assert finished.stdout.head == b"started\n"
    assert not sleepers(marker)


def test_a_cancellation_kills_its_own_tree_and_spares_other_calls_and_jobs(driver):
    mine, theirs, jobs = sleep_marker(), sleep_marker(), sleep_marker()
    cancels = Cancel(), Cancel()
    driver.write(f"(setsid sleep {jobs} &)")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(driver.write, f"{tree(mine)} wait", cancel=cancels[0])
        second = pool.submit(driver.write, f"(setsid sleep {theirs} &); sleep {theirs}", cancel=cancels[1])
        until(lambda: (len(sleepers(mine)), len(sleepers(theirs))) == (5, 2))
        cancels[0].cancel()
        assert first.result().ending == "cancelled"
        left = [len(sleepers(marker)) for marker in (mine, theirs, jobs)]
        cancels[1].cancel()
    assert left == [0, 2, 1]
    assert second.result().ending == "cancelled"


def test_a_call_that_is_already_cancelled_never_starts(driver):
    cancel = Cancel()
    cancel.cancel()
    assert driver.write("touch never", cancel=cancel).ending == "cancelled"
    assert not (driver.workspace / "never").exists()


def test_a_command_gets_a_moment_to_tidy_up_when_it_is_ended(driver):
    cancel = Cancel()
    command = "trap 'echo tidied; exit' TERM; echo ready; while :; do :; done"
    assert driver.run(command, cancel=cancel, on_output=lambda *_: cancel.cancel()).stdout.head == b"ready\ntidied\n"


def test_nothing_outlives_a_call_in_the_read_lane(driver):
    marker = sleep_marker()
    finished = driver.run(f"{tree(marker)} echo done", keep_children=True)
    assert (finished.ending, finished.exit_code, finished.job) == ("exit", 0, None)
    assert finished.killed_children >= 5
    assert not sleepers(marker)


def test_a_process_that_keeps_forking_away_does_not_outlive_its_call(driver):
    driver.run("hop() { ((left--)) && setsid true && hop & }; left=100000; hop")
    assert driver.say("set -- /proc/[0-9]*; echo $#") == "2"  # the runner and this shell


def test_a_stopped_command_still_times_out(driver):
    assert driver.run("kill -STOP $$", timeout=0.1).ending == "timeout"


def test_calls_run_side_by_side_and_each_gets_its_own_result(driver):
    folder = driver.say("mktemp -d")
    meet = f"touch {folder}/%d; until set -- {folder}/*; [ $# = 16 ]; do sleep 0.05; done; echo %d; exit %d"
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda n: driver.run(meet % (n, n, n)), range(16)))
    assert [(each.exit_code, int(each.stdout.head)) for each in results] == [(n, n) for n in range(16)]


def test_many_threads_share_a_lane_without_mixing_anything_up(driver):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: driver.say(f"echo {n}"), range(300))) == [str(n) for n in range(300)]


def test_the_locale_is_the_lanes_own_in_every_category(driver):
    assert driver.say("echo ${!LC_*}; locale | grep -v C.UTF-8") == "LANGUAGE=\nLC_ALL="
