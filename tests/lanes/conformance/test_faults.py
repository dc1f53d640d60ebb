import gc
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from sandbox import places
from sandbox.errors import LaneError, SandboxError, SetupError
from sandbox.lanes import lane as live
from sandbox.lanes.backends import docker
from sandbox.lanes.backends.docker import LABEL, OWNER_LABEL
from sandbox.model import Lane
from tests.support import GUEST, GVISOR, OWN_KERNEL, beside_the_engine, not_under_gvisor, sleep_marker, sleepers, until

HOST = """
import sys
from sandbox import Sandbox
box = Sandbox(sys.argv[1], backend=sys.argv[2], approver=lambda request: True)
box.call("bash", {"command": "true"})
box.call("bash", {"command": f"sleep {sys.argv[3]}", "background": True})
box.call("bash", {"command": f"sh -c 'touch x; sleep {sys.argv[3]}; $0' true"})
"""


def owners():
    return set(os.listdir(places.state_dir() / "scratch"))


def on_engine(driver, owner, volumes=True):
    if driver.backend != "docker":
        return []
    theirs = ("-q", "--filter", f"label={OWNER_LABEL}={owner}")
    return driver.docker("ps", "-a", *theirs) + (driver.docker("volume", "ls", *theirs) if volumes else [])


def test_a_killed_host_leaves_nothing_running_and_the_next_start_clears_its_scratch(new_driver, workspace, backend):
    survivor = new_driver()
    survivor.say("echo mine > /tmp/note")
    marker, ours = sleep_marker(), owners()
    with subprocess.Popen([sys.executable, "-c", HOST, workspace, backend, marker]) as host:
        try:
            until(lambda: len(sleepers(marker)) == 2)
            (dead,) = owners() - ours
            assert len(on_engine(survivor, dead)) >= (4 if backend == "docker" else 0)
        finally:
            host.kill()
    until(lambda: not sleepers(marker))
    if GUEST:  # A spare view may have been made and never started. Only the next start removes that, or a named volume.
        until(lambda: not survivor.docker("ps", "-q", "--filter", f"label={OWNER_LABEL}={dead}"))
    else:
        until(lambda: not on_engine(survivor, dead, volumes=not survivor.on_podman))
    successor = new_driver()
    successor.say("true")
    successor.door.close()
    assert (owners(), on_engine(survivor, dead)) == (ours, [])
    assert survivor.say("cat /tmp/note") == "mine"


@pytest.mark.parametrize("backend", ["docker"])
def test_a_sweep_removes_what_a_dead_sandbox_never_started_and_nothing_else(new_driver):
    driver = new_driver()
    driver.say("true")
    (living,) = owners()
    ours = on_engine(driver, living)
    image = driver.docker("inspect", "--format", "{{.Image}}", ours[0])[0]
    dead, stranger = os.urandom(6).hex(), os.urandom(6).hex()
    for owner in (dead, stranger):
        labels = ("--label", LABEL, "--label", f"{OWNER_LABEL}={owner}")
        driver.docker("create", *labels, image, "true")
        driver.docker("volume", "create", *labels)
    folder = places.state_dir() / "scratch" / dead
    (folder / "tmp/locked").mkdir(mode=0, parents=True)
    (folder / "engine").symlink_to(docker.find_socket())
    sweeper = new_driver()
    assert sweeper.door.mounts
    sweeper.door.close()
    left = {owner: on_engine(driver, owner) for owner in (dead, stranger, living)}
    driver.docker("rm", left[stranger][0])
    driver.docker("volume", "rm", left[stranger][1])
    assert (left[dead], len(left[stranger]), set(left[living]), owners()) == ([], 2, set(ours), {living})


def test_a_lane_that_dies_in_mid_call_is_an_error_and_the_call_is_not_repeated(new_driver):
    driver = new_driver()
    runner, marker = driver.runner_pid(Lane.WRITE), sleep_marker()
    job = driver.start("sleep 600")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(driver.write, f"echo ran >> count; sleep {marker}")
        until(lambda: sleepers(marker))
        beside_the_engine(f"kill -KILL {runner}")
        with pytest.raises(LaneError, match=r"lane failed: it was killed.* not tried again"):
            call.result()
    until(lambda: not driver.jobs.get(job).running)
    assert driver.say("cat count", Lane.WRITE) == "ran"
    assert driver.notes == (f"Job {job} ended because its lane failed. Start it again if you need it.",)


def test_a_lane_that_died_while_idle_is_replaced_without_an_error(new_driver):
    driver = new_driver()
    with driver.lanes.lease(Lane.READ) as lease:
        lane = lease.lane
    beside_the_engine(f"kill -KILL {driver.runner_pid()}")
    until(lambda: not lane.alive)
    assert driver.say("echo back") == "back"


@not_under_gvisor
def test_the_host_keeps_its_own_deadline_when_the_runner_hangs(new_driver, monkeypatch):
    monkeypatch.setattr(live, "GRACE", 0.3)
    driver = new_driver()
    runner, marker = driver.runner_pid(), sleep_marker()

    def freeze(*_):
        beside_the_engine(f"kill -STOP {runner}")

    with pytest.raises(LaneError, match="stopped answering"):
        driver.run(f"echo go; sleep {marker}", timeout=1, on_output=freeze)
    assert not sleepers(marker)
    assert driver.say("echo back") == "back"


class Relay:
    """A socket in front of the engine, to be cut."""

    def __init__(self, path, target):
        self.path, self._target, self._sockets = path, target, []
        self.mend()

    def mend(self):
        server = socket.socket(socket.AF_UNIX)
        server.bind(self.path)
        server.listen()
        self._sockets.append(server)
        threading.Thread(target=self._serve, args=[server], daemon=True).start()

    def cut(self):
        os.unlink(self.path)
        while self._sockets:
            with self._sockets.pop() as each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _serve(self, server):
        with suppress(OSError):
            while True:
                client, upstream = server.accept()[0], socket.socket(socket.AF_UNIX)
                self._sockets += [client, upstream]
                upstream.connect(self._target)
                for pair in ((client, upstream), (upstream, client)):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


@pytest.mark.parametrize("backend", ["docker"])
def test_losing_the_engine_in_mid_call_is_an_error_and_its_return_is_a_recovery(
    new_driver, tmp_path_factory, monkeypatch
):
    relay = Relay(str(tmp_path_factory.mktemp("e") / "s"), docker.find_socket())
    monkeypatch.setenv("DOCKER_HOST", f"unix://{relay.path}")
    driver = new_driver()
    marker = sleep_marker()
    with pytest.raises(LaneError, match="engine went away"):
        driver.write(f"echo ran >> count; echo go; sleep {marker}", on_output=lambda *_: relay.cut())
    with pytest.raises(SetupError, match="does not answer"):
        driver.write("true")
    relay.mend()
    assert driver.say("cat count", Lane.WRITE) == "ran"
    until(lambda: not sleepers(marker))
    driver.door.close()
    relay.cut()


RUNNERS_OWN_PAIR = 2


def unix_sockets(driver):
    return int(driver.say("tail -n +2 /proc/net/unix | wc -l"))


@pytest.mark.skipif(OWN_KERNEL, reason="a guest's runner has no such socket, and gVisor does not list it")
@pytest.mark.parametrize("backend", ["docker"])
def test_a_command_finds_no_trace_of_the_runners_socket(driver):
    assert driver.say("ls -A /sandbox/shortcut; find /proc/self/fd/ -lname 'socket:*'") == ""
    assert driver.say("grep -c shortcut- /proc/self/mountinfo") == "1"
    assert unix_sockets(driver) == RUNNERS_OWN_PAIR + 2


@pytest.mark.parametrize("backend", ["docker"])
def test_a_runner_that_cannot_reach_its_socket_serves_through_the_engine_where_that_is_safe(new_driver, monkeypatch):
    monkeypatch.setattr(docker._SocketOffer, "added_to", lambda _, plan: plan)
    if GVISOR:
        with pytest.raises(SetupError, match="--host-uds=open"):
            new_driver().say("true")
    else:
        assert unix_sockets(new_driver()) == RUNNERS_OWN_PAIR


def test_a_lane_outlives_the_thread_that_started_it(new_driver):
    driver = new_driver()
    with ThreadPoolExecutor() as pool:
        pool.submit(driver.say, "touch /dev/shm/first").result()
    assert driver.say("sleep 0.1; ls /dev/shm") == "first"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_end_its_parents_lane(driver):
    with driver.lanes.lease(Lane.READ) as lease:
        lane = lease.lane
        if (child := os.fork()) == 0:
            try:
                alive = lane.alive
                lane.close()
                os._exit(int(alive))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert lane.run(driver.process("true")).exit_code == 0


def test_a_newly_hidden_file_stops_jobs_before_the_next_call_which_says_why(new_driver):
    driver = new_driver()
    job = driver.start("sleep 600")
    (driver.workspace / ".env").write_text("MARKER=1")
    assert driver.run("cat .env").stdout.size == 0
    (note,) = driver.notes
    assert note.startswith(f"Background job {job} was stopped, because") and ".env" in note
    assert not driver.jobs.get(job).running


def test_what_a_call_that_broke_off_left_in_quarantine_is_told_by_the_next(new_driver):
    driver = new_driver()
    with pytest.raises(ZeroDivisionError):
        driver.write("touch .envrc; echo go; sleep 600", on_output=lambda *_: 1 / 0)
    assert driver.say("ls -A") == ""
    (note,) = driver.notes
    assert ".envrc is protected" in note


def test_new_limits_replace_a_lane_without_breaking_a_call_in_flight_and_jobs_are_told_why(new_driver):
    driver = new_driver()
    marker = sleep_marker()
    job = driver.start(f"echo last words; sleep {marker}")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(
            driver.say, "touch /dev/shm/old /tmp/waiting; until [ -e /tmp/go ]; do sleep 0.02; done; echo ok"
        )
        until(lambda: driver.run("test -e /tmp/waiting").exit_code == 0 and sleepers(marker))
        driver.door.use(driver.policy(processes=99))
        assert driver.say("ls /dev/shm") == ""
        (note,) = driver.notes
        driver.say("touch /tmp/go")
        assert call.result() == "ok"
    assert note.startswith(f"Background job {job} was stopped, because the policy's limits changed")
    assert not sleepers(marker)
    assert driver.jobs.output(job, 0, 100)[1].head == b"last words\n"


def test_closing_interrupts_a_call_in_flight_and_leaves_nothing(new_driver):
    driver = new_driver()
    marker = sleep_marker()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(driver.run, f"mkdir -m 0 /tmp/locked; sleep {marker}")
        until(lambda: sleepers(marker))
        (owner,) = owners()
        driver.door.close()
        with pytest.raises(LaneError, match="it was closed"):
            call.result()
    assert (sleepers(marker), owners(), on_engine(driver, owner)) == ([], set(), [])
    with pytest.raises(SandboxError, match="closed"):
        driver.run("true")


def test_two_sandboxes_share_a_workspace_and_nothing_else(new_driver):
    one, two = new_driver(), new_driver()
    one.say("echo shared > file; touch /tmp/private", Lane.WRITE)
    assert two.say("cat file; test ! -e /tmp/private") == "shared"
    one.door.close()
    assert two.say("cat file") == "shared"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_fifty_sandboxes_are_open_at_once(new_driver):
    drivers = [new_driver() for _ in range(50)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: drivers[n].say(f"echo {n} > /tmp/mine"), range(50)))
        assert [driver.say("cat /tmp/mine") for driver in drivers] == [str(n) for n in range(50)]
        list(pool.map(lambda driver: driver.door.close(), drivers))
    assert owners() == set()


@pytest.mark.skipif(OWN_KERNEL, reason="it measures the runners through this kernel")
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_memory_descriptors_and_processes_are_flat_after_ten_thousand_mixed_calls(new_driver):
    driver = new_driver()
    (driver.workspace / "file").write_text("text")
    runners = [driver.runner_pid(lane) for lane in (Lane.READ, Lane.WRITE)]

    def calls(count):
        for n in range(count):
            lane = Lane.READ if n % 3 else Lane.WRITE
            if n % 1000 == 0:
                driver.jobs.stop(driver.start("sleep 600"))
                driver.run("sleep 600", timeout=0.01)
                driver.run("seq 20000", on_output=lambda *_: None, stdin=b"")
            elif n % 5 == 0:
                driver.run(f"echo {n}; exit {n % 2}", lane)
            else:
                with driver.lanes.lease(lane) as lease, suppress(FileNotFoundError):
                    lease.request("load", {"path": f"{driver.workspace}/{'file' if n % 7 else 'gone'}", "limit": 99})

    def measure():
        gc.collect()
        inside = [driver.say("set -- /proc/[0-9]* /dev/shm/.[a-z]*; echo $#", lane) for lane in (Lane.READ, Lane.WRITE)]
        tables = [Path(f"/proc/{pid}/status").read_text().split("FDSize:")[1].split()[0] for pid in runners]
        resident = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in runners) * 4096
        return (inside, tables), len(os.listdir("/proc/self/fd")), resident, sys.getallocatedblocks()

    calls(1001)
    before = measure()
    calls(10_000)
    after = measure()
    assert after[0] == before[0]
    assert after[1] <= before[1]
    assert after[2] - before[2] < 1 << 20
    assert after[3] - before[3] < 2000
