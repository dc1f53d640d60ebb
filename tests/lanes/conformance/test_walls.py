"""What a lane is, seen from inside."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue

import pytest

from sandbox.cancel import Cancel
from sandbox.fs import linux
from sandbox.lanes.plan import Mode
from sandbox.model import Lane
from tests.support import GVISOR, OWN_KERNEL, beside_the_engine, not_under_gvisor, sleep_marker, sleepers, until

both_lanes = pytest.mark.parametrize("lane", [Lane.READ, Lane.WRITE])


@both_lanes
def test_a_command_has_no_capabilities_and_can_gain_none(driver, lane):
    assert set(driver.say("grep ^Cap /proc/self/status | cut -f2", lane).split()) == {"0" * 16}
    no_new_privileges = "import ctypes; print(ctypes.CDLL(None).prctl(39, *[ctypes.c_ulong(0)] * 4))"
    assert driver.say((driver.door.mounts.plan(lane).python, "-c", no_new_privileges), lane) == "1"
    assert driver.run("unshare --user true", lane).exit_code == 1


@both_lanes
def test_the_root_file_system_is_read_only(driver, lane):
    places = "/ /usr /etc" + ("" if GVISOR else " /dev /proc/sys/kernel/core_pattern /proc/sysrq-trigger")
    command = f"for place in {places}; do [ -w $place ] && echo $place; done; true"
    assert driver.say(command, lane) == ""


@both_lanes
def test_devices_terminals_and_shared_memory_work(driver, lane):
    command = "echo >/dev/null && echo a >/dev/shm/a && rm /dev/shm/a && script -qec tty /dev/null"
    assert driver.say(command, lane).startswith("/dev/pts/")


def test_root_does_not_get_the_hosts_own_device_nodes(driver):
    node = os.stat("/dev/null")
    assert driver.say("stat -c '%d %i' /dev/null") != f"{node.st_dev} {node.st_ino}" or node.st_uid != os.getuid()


def test_only_the_write_lane_changes_the_workspace_and_what_it_makes_is_the_callers(driver):
    assert b"Read-only file system" in driver.run("mkdir out").stderr.head
    driver.say("mkdir out && echo x > out/f", Lane.WRITE)
    (driver.workspace / "by-host").write_text("x")
    ours, hosts = (driver.workspace / "out/f").stat(), (driver.workspace / "by-host").stat()
    assert (ours.st_uid, ours.st_gid, ours.st_mode) == (hosts.st_uid, hosts.st_gid, hosts.st_mode)


@both_lanes
def test_the_hosts_loopback_is_out_of_reach(driver, lane):
    with socket.create_server(("127.0.0.1", 0)) as server:
        finished = driver.run(f"echo hi > /dev/tcp/127.0.0.1/{server.getsockname()[1]}", lane)
    assert b"Connection refused" in finished.stderr.head
    assert driver.say("tail -n +2 /proc/net/route", lane) == ""


def test_the_hosts_variables_stay_outside(new_driver, monkeypatch):
    monkeypatch.setenv("MARKER_OF_THE_HOST", "1")
    assert "MARKER_OF_THE_HOST" not in new_driver().say("env; cat /proc/[0-9]*/environ; true")


def test_no_signal_disturbs_the_runner(driver):
    before = driver.runner_pid()
    assert driver.say("for n in {1..64}; do kill -$n 1; done 2>/dev/null; kill -KILL -1; echo sent") == "sent"
    by_other_ways = """if True:
        import contextlib, fcntl, os, signal, time
        with contextlib.suppress(OSError):
            reader, writer = os.pipe()
            fcntl.fcntl(reader, fcntl.F_SETOWN, 1), fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
            os.write(writer, b"x")
        with contextlib.suppress(OSError):
            signal.signal(signal.SIGUSR1, signal.SIG_IGN), os.setpgid(0, 1), os.kill(0, signal.SIGUSR1)
        time.sleep(0.1)
    """
    driver.say((driver.door.mounts.plan(Lane.READ).python, "-c", by_other_ways))
    assert driver.runner_pid() == before


def test_the_runner_cannot_be_read_traced_fed_or_starved(driver):
    # gVisor shows the engine's variables, and opens the streams that the runner has done with (see the next test).
    tries = [
        *([] if GVISOR else ["echo garbage >/proc/1/fd/1", "echo garbage >/proc/1/fd/0", "cat /proc/1/environ"]),
        "exec 5< /proc/1/mem",
        "prlimit --pid 1 --nofile=0:0",
        f"{driver.door.mounts.plan(Lane.READ).python} "
        "-c 'import ctypes; exit(ctypes.CDLL(None).ptrace(0x4206, 1, 0, 0))'",
    ]
    assert [command for command in tries if driver.run(command).exit_code in (0, 127)] == []


def test_what_a_command_writes_to_the_runners_descriptors_is_not_taken_for_a_reply(driver):
    forge = "for fd in /proc/1/fd/*; do [ -S $fd ] || [ ${fd##*/} -le 1 ] && echo garbage > $fd; done 2>&-; echo real"
    assert [driver.say(forge), driver.say("echo next")] == ["real", "next"]


@not_under_gvisor
def test_no_shell_waits_for_a_call_while_a_command_could_reach_it(driver):
    assert driver.say("sleep 0.1; set -- /proc/[0-9]*; echo $#") == "2"  # the runner and this shell
    marker, cancel = sleep_marker(), Cancel()
    with ThreadPoolExecutor() as pool:
        pool.submit(driver.run, f"exec sleep {marker}", cancel=cancel)
        (sleeper,) = until(lambda: sleepers(marker))
        driver.say("true")
        alone = beside_the_engine(f"ls /proc/{sleeper}/root/proc")
        cancel.cancel()
    assert len([name for name in alone if name.isdigit()]) == 2


def test_file_operations_are_served_and_their_errors_cross(driver):
    (driver.workspace / "odd\udcff").write_bytes(b"\0\xff" * 5_000_000)
    with driver.lanes.lease(Lane.READ) as lease:
        assert (
            lease.request("load", {"path": f"{driver.workspace}/odd\udcff", "limit": 1 << 30})[1]
            == b"\0\xff" * 5_000_000
        )
        with pytest.raises(FileNotFoundError, match="No such file"):
            lease.request("load", {"path": f"{driver.workspace}/missing", "limit": 1})
        with pytest.raises(OSError, match="Read-only"):
            lease.request("write", {"path": f"{driver.workspace}/new", "expect": None}, b"x" * 5_000_000)


def test_file_operations_are_served_beside_a_running_command(driver):
    marker = sleep_marker()
    driver.start(f"sleep {marker}")
    with driver.lanes.lease(Lane.WRITE) as lease:
        lease.request("write", {"path": f"{driver.workspace}/beside", "expect": None}, b"written")
    assert (driver.workspace / "beside").read_bytes() == b"written"


def test_a_view_takes_the_changes_and_leaves_the_workspace_alone(tmp_path, backend, shared_drivers):
    name = "a,b\\d e" if shared_drivers(backend).on_podman else "a,b:c\\d e"
    workspace, upper, work = (tmp_path / name for name in (name, "up,per", "wo:rk"))
    for folder in (workspace, upper, work):
        folder.mkdir()
    (workspace / "old").write_text("old")
    driver = type(shared_drivers(backend))(workspace, backend)
    assert driver.door.views.why_unavailable() is None
    plan, marker = driver.door.mounts.plan(Lane.PREVIEW), sleep_marker()
    layers = {"upper": str(upper), "work": str(work)}
    mounts = tuple(
        replace(mount, **layers) if mount.target == str(workspace) else mount
        for mount in plan.mounts
        if mount.target == str(workspace) or mount.mode not in (Mode.VIEW, Mode.CACHE)
    )
    lane = driver.lanes.launch(replace(plan, mounts=mounts))
    finished = lane.run(driver.process(f"cat old; echo new > new; setsid sleep {marker} &", keep_children=True))
    assert not sleepers(marker)
    lane.close()
    driver.door.close()
    assert (finished.stdout.head, finished.job, lane.alive) == (b"old", None, False)
    on_the_guests_disk = not driver.lanes.backend.on_this_kernel
    assert (os.listdir(workspace), os.listdir(upper)) == (["old"], [] if on_the_guests_disk else ["new"])


@pytest.mark.skipif(OWN_KERNEL or not linux.has_landlock(), reason="the lanes' kernel has no Landlock that can")
def test_calls_in_the_read_lane_are_kept_from_each_other_and_not_from_their_own_children(driver):
    stop, pids = Cancel(), SimpleQueue()
    with ThreadPoolExecutor() as pool:
        other = pool.submit(
            driver.run, "echo $$; sleep 600", cancel=stop, on_output=lambda _, text: pids.put(int(text))
        )
        try:
            pid = pids.get(timeout=30)
            assert driver.run(f"test -d /proc/{pid}").exit_code == 0
            for attempt in (f"kill {pid}", f"cat /proc/{pid}/environ", f"prlimit --pid {pid} --nofile=1"):
                assert driver.run(attempt).exit_code == 1, attempt
            assert driver.say("ulimit -n 99; sleep 600 & kill $! && ulimit -n") == "99"
            assert driver.run("cd $(mktemp -d) && mkdir a && touch f && ln f a/").exit_code == 0
            assert not other.done()
        finally:
            stop.cancel()
