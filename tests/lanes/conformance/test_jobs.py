import pytest

from sandbox.errors import ToolError
from sandbox.model import Access, Job, Lane, Remedy
from tests.waiting import until


def test_a_job_gives_only_its_new_output_and_at_last_its_exit_code(rig):
    command = "echo one; until [ -e go-on ]; do sleep 0.02; done; rm go-on; echo two >&2; exit 3"
    job = rig.start(command)
    assert rig.read_until(job, b"one\n") == b"one\n"
    assert rig.jobs.output(job, 0, 100)[1].size == 0
    assert rig.jobs.get(job) == Job(job, command, True, None)
    (rig.workspace / "go-on").touch()
    until(lambda: not rig.jobs.get(job).running)
    state, output = rig.jobs.output(job, 5, 100)
    assert (state, output.head) == (Job(job, command, False, 3), b"two\n")
    assert rig.jobs.output(job, 5, 100)[1].size == 0


def test_a_trailing_ampersand_makes_a_job_that_later_calls_can_reach(rig):
    (rig.workspace / "page.txt").write_text("hello")
    python = rig.door.mounts.plan(Lane.WRITE).python
    finished = rig.write(f"echo starting; {python} -u -m http.server 8765 --bind 127.0.0.1 &")
    assert (finished.exit_code, finished.stdout.head[:9]) == (0, b"starting\n")
    fetch = "exec 3<>/dev/tcp/127.0.0.1/8765 && printf 'GET /page.txt HTTP/1.0\\r\\n\\r\\n' >&3 && cat <&3"
    until(lambda: rig.write(fetch).stdout.head.endswith(b"hello"))
    assert b'"GET /page.txt' in rig.read_until(finished.job, b"200")
    assert rig.run(fetch).exit_code == 1  # the read lane has a loopback of its own


def test_stopping_a_job_kills_its_tree_and_no_other(rig):
    mine, other = rig.marker(), rig.marker()
    job = rig.start(f"trap '' TERM; (setsid sleep {mine} &); echo last; sleep {mine}")
    rig.start(f"sleep {other}")
    until(lambda: len(rig.sleepers(mine)) == 2 and rig.sleepers(other))
    assert not rig.jobs.stop(job).running
    assert (len(rig.sleepers(mine)), len(rig.sleepers(other))) == (0, 1)
    assert rig.jobs.output(job, 0, 100)[1].head == b"last\n"


def test_a_later_command_may_kill_a_job(rig):
    finished = rig.write("sleep 600 & echo $!")
    rig.write(f"kill {int(finished.stdout.head)}")
    until(lambda: not rig.jobs.get(finished.job).running)
    assert rig.jobs.get(finished.job).exit_code == 143


def test_what_a_job_starts_later_is_never_taken_for_a_calls_child(rig):
    marker = rig.marker()
    rig.start(f"until [ -e spawn ]; do sleep 0.02; done; (setsid sleep {marker} &); rm spawn; sleep 600")
    assert rig.write("touch spawn; while [ -e spawn ]; do sleep 0.02; done").job is None
    assert until(lambda: rig.sleepers(marker))


@pytest.mark.parametrize("then", ["touch written; sleep 600", "touch written"])
def test_a_jobs_long_output_keeps_its_head_and_tail(rig, then):
    job = rig.start(f"seq 100000; sleep 0.2; {then}")
    until((rig.workspace / "written").exists)
    (rig.workspace / "written").unlink()
    until(lambda: rig.jobs.get(job).running == ("sleep" in then))
    output = rig.jobs.output(job, 0, 14)[1]
    assert (output.head, output.tail, output.size) == (b"1\n2\n3\n4", b"100000\n", 588895)
    assert rig.say(f"wc -l < {output.file}") == "100000"


def test_a_character_that_a_job_writes_in_two_steps_arrives_whole(rig):
    job = rig.start(r"printf 'a\342\202'; until [ -e rest ]; do sleep 0.02; done; rm rest; printf '\254'; sleep 600")
    assert rig.read_until(job, b"a") == b"a"
    (rig.workspace / "rest").touch()
    assert rig.read_until(job, b"\xac").decode() == "€"


def test_an_unknown_job_is_the_models_mistake_and_starts_no_lane(new_rig):
    with pytest.raises(ToolError, match=r"There is no job '7'\. This sandbox has started none"):
        new_rig().jobs.stop("7")


def test_the_read_lane_keeps_no_job(rig):
    with rig.lanes.lease(Lane.READ) as lease, pytest.raises(ToolError) as refusal:
        lease.start(rig.process("sleep 600"))
    assert refusal.value.remedy is Remedy.DIRECT


def test_a_one_off_lane_lives_as_long_as_its_job(rig):
    with rig.lanes.lease(Lane.WRITE, Access(env=("TOKEN",))) as lease:
        job = lease.start(rig.process("echo $TOKEN; sleep 600", env={"TOKEN": "marker"})).id
    assert rig.read_until(job, b"\n") == b"marker\n"
    assert "marker" not in rig.say("cat /proc/[0-9]*/environ; true", Lane.WRITE)
    rig.jobs.stop(job)
    until(lambda: not lease.lane.alive)


def test_a_call_with_the_network_has_a_loopback_of_its_own(rig):
    namespace = "readlink /proc/self/ns/net"
    assert rig.say(namespace, Lane.WRITE) != rig.say(namespace, Lane.WRITE, access=Access(network=True))


def test_closing_the_sandbox_ends_its_jobs(new_rig):
    rig = new_rig()
    marker = rig.marker()
    rig.start(f"setsid sleep {marker}")
    until(lambda: rig.sleepers(marker))
    rig.door.close()
    assert not rig.sleepers(marker)
