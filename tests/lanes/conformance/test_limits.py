from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox.cancel import Cancel
from sandbox.fs import nofollow
from sandbox.lanes.scratch import Quota
from sandbox.model import Lane
from tests.support import GVISOR, sleep_marker, sleepers, until

HOG = "head -c 1000000000 /dev/zero | tail"
SWARM = "for n in {1..200}; do sleep 600 & done; wait"
FLOOD = "while :; do head -c 1000000 /dev/zero >> {}/flood; sleep 0.002; done"


@pytest.fixture
def small(shared_drivers, backend, monkeypatch):
    # As on a disk of its own. On the shared one, another test can free just as much as a command takes.
    monkeypatch.setattr(Quota, "_free_space", lambda quota: -nofollow.usage(quota.path))
    driver = shared_drivers(backend, memory="128MiB", processes=48, scratch="16MiB")
    yield driver
    driver.say("rm -f /tmp/flood ~/flood")


def python(driver, code):
    return (driver.door.mounts.plan(Lane.READ).python, "-c", code)


def test_an_engine_really_applies_the_limits_and_elsewhere_the_runner_watches(small):
    with small.lanes.lease(Lane.READ) as lease:
        enforcers = lease.lane.enforcers
    by_engine = small.backend == "docker" and small.lanes.backend.has_cgroups and not GVISOR
    allowed = {"cgroup"} if by_engine else {"cgroup", "runner"}
    assert {enforcers["memory"], enforcers["processes"]} <= allowed


@pytest.mark.parametrize(
    ("command", "ending"),
    [
        (HOG, "memory"),
        (f"({HOG}) 2>/dev/null | cat; true", "memory"),
        (SWARM, "processes"),
        (FLOOD.format("/tmp"), "scratch"),
        (FLOOD.format("~"), "scratch"),
    ],
)
def test_a_limit_ends_only_the_command_that_hit_it(small, command, ending):
    marker, cancel = sleep_marker(), Cancel()
    with ThreadPoolExecutor() as pool:
        bystander = pool.submit(small.run, f"sleep {marker}", cancel=cancel)
        until(lambda: sleepers(marker))
        finished = small.run(f"echo before; {command}")
        cancel.cancel()
    assert (finished.ending, finished.exit_code, finished.stdout.head[:7]) == (ending, None, b"before\n")
    assert bystander.result().ending == "cancelled"
    assert small.say("echo next > /tmp/next; cat /tmp/next") == "next"


def test_threads_count_as_processes(small):
    code = "import threading as t, time\nfor _ in range(80): t.Thread(target=time.sleep, args=[600]).start()"
    assert small.run(python(small, code)).ending == "processes"


def test_address_space_and_shared_pages_are_not_memory(small):
    code = (
        "import mmap, os, time\n"
        "reserved, shared = mmap.mmap(-1, 4 << 30, flags=mmap.MAP_PRIVATE, prot=0), b'x' * (40 << 20)\n"
        "os.fork(); os.fork(); time.sleep(0.3)"
    )
    assert small.run(python(small, code)).ending == "exit"


def test_a_command_that_overfills_the_scratch_space_at_once_is_named(small):
    assert small.run("fallocate -l 32M /tmp/flood").ending == "scratch"
    assert small.say("rm /tmp/flood; echo cleared") == "cleared"
    assert small.run("fallocate -l 32M /tmp/flood").ending == "scratch"


@pytest.mark.parametrize("earlier", [0, 20], ids=["under the limit", "over the limit"])
def test_a_command_is_not_blamed_for_what_filled_the_scratch_space_before_it_began(small, earlier):
    """A job writes on between the measuring that ends it and its death, and file tools write with no command."""
    small.run(f"head -c {earlier}M /dev/zero > /tmp/flood")
    with open(small.door._scratch.path / "tmp/shared/flood", "ab") as flood:
        flood.write(bytes(20 << 20))
    assert small.say("echo quick") == "quick"
    assert small.say("sleep 0.3; echo slow") == "slow"


@pytest.mark.parametrize("lane", [Lane.READ, Lane.WRITE])
@pytest.mark.parametrize("command", ["fallocate -l 32M /tmp/flood", FLOOD.format("/tmp")])
def test_a_job_is_not_ended_for_the_scratch_space_that_a_command_beside_it_filled(small, command, lane):
    job = small.start("head -c 64M /dev/zero > built; rm built; echo ready; sleep 600")
    small.read_until(job, b"ready")
    small.run(command, lane)
    small.jobs.output(job, 0.5, 100)
    assert small.jobs.get(job).running
    small.jobs.stop(job)


def test_space_that_is_taken_without_writing_is_limited_beside_a_job_too(small):
    job = small.start("sleep 600")
    grow = "for n in {1..1000}; do fallocate -l ${n}M /tmp/flood; sleep 0.02; done"
    assert small.run(grow).ending == "scratch"
    small.jobs.stop(job)


def test_the_workspace_is_not_scratch_space(small):
    small.say("head -c 32000000 /dev/zero > big; sleep 0.2; rm big", Lane.WRITE)


@pytest.mark.parametrize(("command", "key"), [(HOG, "memory"), (FLOOD.format("/tmp"), "scratch")])
def test_a_job_that_hits_a_limit_is_ended_and_the_next_result_says_so(small, command, key):
    job = small.start(command)
    until(lambda: not small.jobs.get(job).running)
    small.say("true")
    assert small.notes == (f"Job {job} was ended because it went over the policy's `limits.{key}`.",)


def test_cpus_are_limited(new_driver):
    driver = new_driver(cpus=1)
    quota = "cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us 2>/dev/null || true"
    with driver.lanes.lease(Lane.READ) as lease:
        by_cgroup = lease.lane.enforcers["cpus"] == "cgroup"
    assert driver.say(quota).split()[0] == "100000" if by_cgroup else driver.say("nproc") == "1"
