import pytest

from sandbox.errors import ToolError
from sandbox.model import Access, Job, Lane, Remedy
from tests.support import sleep_marker, sleepers, until


def test_a_job_gives_only_its_new_output_and_at_last_its_exit_code(driver):
    command = "echo one; until [ -e go-on ]; do sleep 0.02; done; rm go-on; echo two >&2; exit 3"
    job = driver.start(command)
    assert driver.read_until(job, b"one\n") == b"one\n"
    assert driver.jobs.output(job, 0, 100)[1].size == 0
    assert driver.jobs.get(job) == Job(job, command, True, None)
    (driver.workspace / "go-on").touch()
    until(lambda: not driver.jobs.get(job).running)
    state, output = driver.jobs.output(job, 5, 100)
    assert (state, output.head) == (Job(job, command, False, 3), b"two\n")
    assert driver.jobs.output(job, 5, 100)[1].size == 0


def test_a_trailing_ampersand_makes_a_job_that_later_calls_can_reach(driver):
    (driver.workspace / "page.txt").write_text("hello")
    python = driver.door.mounts.plan(Lane.WRITE).python
    finished = driver.write(f"echo starting; {python} -u -m http.server 8765 --bind 127.0.0.1 &")
    assert (finished.exit_code, finished.stdout.head[:9]) == (0, b"starting\n")
    fetch = "exec 3<>/dev/tcp/127.0.0.1/8765 && printf 'GET /page.txt HTTP/1.0\\r\\n\\r\\n' >&3 && cat <&3"
    until(lambda: driver.write(fetch).stdout.head.endswith(b"hello"))
    assert b'"GET /page.txt' in driver.read_until(finished.job, b"200")
    assert driver.run(fetch).exit_code == 1  # the read lane has a loopback of its own


def test_stopping_a_job_kills_its_tree_and_no_other(driver):
    mine, other = sleep_marker(), sleep_marker()
    job = driver.start(f"trap '' TERM; (setsid sleep {mine} &); echo last; sleep {mine}")
    driver.start(f"sleep {other}")
    until(lambda: len(sleepers(mine)) == 2 and sleepers(other))
    assert not driver.jobs.stop(job).running
    assert (len(sleepers(mine)), len(sleepers(other))) == (0, 1)
    assert driver.jobs.output(job, 0, 100)[1].head == b"last\n"


def test_a_later_command_may_kill_a_job(driver):
    finished = driver.write("sleep 600 & echo $!")
    driver.write(f"kill {int(finished.stdout.head)}")
    until(lambda: not driver.jobs.get(finished.job).running)
    assert driver.jobs.get(finished.job).exit_code == 143


def test_what_a_job_starts_later_is_never_taken_for_a_calls_child(driver):
    marker = sleep_marker()
    driver.start(f"until [ -e spawn ]; do sleep 0.02; done; (setsid sleep {marker} &); rm spawn; sleep 600")
    assert driver.write("touch spawn; while [ -e spawn ]; do sleep 0.02; done").job is None
    assert until(lambda: sleepers(marker))


@pytest.mark.parametrize("then", ["touch written; sleep 600", "touch written"])
def test_a_jobs_long_output_keeps_its_head_and_tail(driver, then):
    job = driver.start(f"seq 100000; sleep 0.2; {then}")
    until((driver.workspace / "written").exists)
    (driver.workspace / "written").unlink()
    until(lambda: driver.jobs.get(job).running == ("sleep" in then))
    output = driver.jobs.output(job, 0, 14)[1]
    assert (output.head, output.tail, output.size) == (b"1\n2\n3\n4", b"100000\n", 588895)
    assert driver.say(f"wc -l < {output.file}") == "100000"


def test_a_character_that_a_job_writes_in_two_steps_arrives_whole(driver):
    job = driver.start(r"printf 'a\342\202'; until [ -e rest ]; do sleep 0.02; done; rm rest; printf '\254'; sleep 600")
    assert driver.read_until(job, b"a") == b"a"
    (driver.workspace / "rest").touch()
    assert driver.read_until(job, b"\xac").decode() == "€"


def test_an_unknown_job_is_the_models_mistake_and_starts_no_lane(new_driver):
    with pytest.raises(ToolError, match=r"There is no job '7'\. This sandbox has started none"):
        new_driver().jobs.stop("7")


def test_the_read_lane_keeps_no_job(driver):
    with driver.lanes.lease(Lane.READ) as lease, pytest.raises(ToolError) as refusal:
        lease.start(driver.process("sleep 600"))
    assert refusal.value.remedy is Remedy.DIRECT


def test_a_one_off_lane_lives_as_long_as_its_job(driver):
    with driver.lanes.lease(Lane.WRITE, Access(env=("TOKEN",))) as lease:
        job = lease.start(driver.process("echo $TOKEN; sleep 600", env={"TOKEN": "marker"})).id
    assert driver.read_until(job, b"\n") == b"marker\n"
    assert "marker" not in driver.say("cat /proc/[0-9]*/environ; true", Lane.WRITE)
    driver.jobs.stop(job)
    until(lambda: not lease.lane.alive)


def test_a_call_with_the_network_has_a_loopback_of_its_own(driver):
    python = driver.door.mounts.plan(Lane.WRITE).python
    listen = f'{python} -c \'import socket; s = socket.create_server(("127.0.0.1", 8123)); print("up", flush=True); '
    driver.read_until(driver.start(listen + "import time; time.sleep(600)'"), b"up")
    assert driver.run(listen + "'", Lane.WRITE).exit_code == 1
    assert driver.say(listen + "'", Lane.WRITE, access=Access(network=True)) == "up"


def test_closing_the_sandbox_ends_its_jobs(new_driver):
    driver = new_driver()
    marker = sleep_marker()
    driver.start(f"setsid sleep {marker}")
    until(lambda: sleepers(marker))
    driver.door.close()
    assert not sleepers(marker)
