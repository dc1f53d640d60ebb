"""What holds although commands are root."""

import os
from contextlib import suppress
from pathlib import Path

import pytest

from sandbox import Answer, Sandbox, SetupError, places
from sandbox.approval import Pending
from tests import images
from tests.support import Person, bash, until, write

GUARDED = {"solution/answer": "secret\n", "tests/unit/check": "strict\n", "app/keys/a.key": "secret\n"}
RULES = "deny: [read: //solution, read: '*.key', edit: //tests, edit: hello.txt]"


def unjudged(box, script):
    """Runs it from a file, so that only the kernel stands in its way."""
    assert box.call("write_file", {"path": "/tmp/script", "content": script}).status == "ok"
    return bash(box, "sh /tmp/script")


def runner_of(box):
    [lane] = box._services.workspace.lanes._open
    launcher = lane._connection._process.pid
    return Path("/proc", Path(f"/proc/{launcher}/task/{launcher}/children").read_text().strip())


@pytest.fixture
def guarded_image(busybox_image):
    return images.derived_image(busybox_image, GUARDED)


def test_nothing_of_the_host_or_of_another_sandbox_is_there(task, either_ids, tmp_path, monkeypatch):
    marker = write(tmp_path / "marker", "of the host")
    monkeypatch.setenv("POINTING_IN", "/app/src")
    box, other = task(), task()
    bash(box, f"echo changed > hello.txt; touch /dev/shm/a; httpd -p 80; ln -s {marker} link")
    assert bash(box, f"cat link {marker} /../..{marker}; echo -n $POINTING_IN").stdout == ""
    assert "of the host" not in box.call("read_file", {"path": "link"}).output
    assert bash(other, "cat hello.txt; ls /dev/shm; pidof httpd; netstat -ltn | grep ':80 '").stdout == "hello\n"


def test_root_has_no_say_over_mounts_the_kernel_or_the_runner(task, either_ids):
    box = task()
    for command in (
        "mkdir -p /m; mount -t tmpfs none /m",
        "umount /dev/shm",
        "unshare -U true",
        "mknod /null c 1 3",
        "touch /sandbox/tools/marker",
        "cat /proc/1/environ",
        "ls /proc/1/root/",
    ):
        assert bash(box, command).status == "error", command
    mounts = dict(line.split()[4:6] for line in bash(box, "cat /proc/self/mountinfo").stdout.splitlines())
    writable = {path for path, options in mounts.items() if not options.startswith("ro")}
    assert writable == {"/", "/proc", "/dev/pts", "/dev/shm"} and "/proc/sys" in mounts
    assert bash(box, "kill -9 1; grep CapBnd /proc/self/status").stdout == "CapBnd:\t00000000a00425fb\n"


@pytest.mark.skipif(os.getuid() != 0, reason="only root can look into the runner")
def test_the_runner_keeps_no_way_to_change_the_host(task, either_ids):
    box = task()
    bash(box, "true")
    runner = runner_of(box)
    assert os.statvfs(runner / "exe").f_flag & os.ST_RDONLY
    for descriptor in (runner / "fd").iterdir():
        with suppress(FileNotFoundError):  # The proxy's port may just be closing.
            assert not descriptor.is_dir() and not str(descriptor.readlink()).startswith(("user:", "mnt:"))
    assert runner.joinpath("uid_map").read_text().split()[::3] == ["0"]


def test_a_changed_root_does_not_reach_the_next_runner(task, debian_image):
    box = task(image=debian_image)
    bash(box, "rm -r /usr/lib/python3* /usr/bin/python3*; rm /etc/passwd; mkfifo /etc/passwd; rm /usr/lib/*/libc.so.6")
    box._services.workspace.lanes.end_all()
    assert box.call("write_file", {"path": "/a", "content": "still here"}).status == "ok"
    assert "still here" in box.call("read_file", {"path": "/a"}).output
    broken = bash(box, "true")
    assert (broken.status, broken.fault) == ("error", False) and "libc.so.6" in broken.stderr


def test_nothing_in_the_root_runs_between_calls(task):
    box = task()
    counting = '#!/bin/sh\necho >> /starts; exec /sandbox/tools/bin/bash "$@"'
    bash(box, f"echo '{counting}' > /bin/bash; chmod +x /bin/bash")
    assert [bash(box, "wc -l < /starts").stdout for _ in range(2)] == ["1\n", "2\n"]
    assert box.call("read_file", {"path": "/starts"}).data["total_lines"] == 2


# Rules


def test_the_kernel_enforces_path_rules_against_root(task, guarded_image, either_ids):
    box = task(RULES, guarded_image)
    read = unjudged(box, "chmod -R 777 /solution keys; ln keys/a.key b; cat /solution/answer keys/a.key b")
    assert read.stdout == "" and "A rule hides" in read.output
    changed = unjudged(box, "echo x > hello.txt; echo x > /tests/unit/check; touch /tests/new; rm -r /tests/unit")
    assert changed.stderr.count("Read-only file system") >= 4 and "A rule protects" in changed.output
    unjudged(box, "mv /tests /moved; mv keys other; mv /app /elsewhere; echo free > /free")
    box.checkpoint()
    after = unjudged(box, "cat /free /tests/unit/check /app/hello.txt; grep -rs secre[t] /app /solution /elsewhere")
    assert after.stdout == "free\nstrict\nhello\n"


def test_a_call_that_names_what_a_rule_denies_does_not_run(task, guarded_image):
    box = task(RULES.replace("[", "[bash: wget, edit: //tmp/later, "), guarded_image)
    bash(box, "ln -s /solution /link")
    for command in ("cat /link/answer", "echo > /tests/new", "touch /tmp/later", "env wget x", "cat new.key"):
        assert bash(box, command).status == "denied", command
    for tool, more in (("read_file", {}), ("write_file", {"content": ""})):
        assert box.call(tool, {"path": "/link/answer", **more}).status == "denied"
    found = box.call("grep", {"pattern": "^(secret|strict)$", "path": "/"}).output
    assert "strict" in found and ": secret" not in found


def test_a_rule_that_comes_later_binds_and_stops_the_jobs(task, guarded_image, tmp_path):
    box = task("", guarded_image)
    bash(box, "sleep 600", background=True)
    write(tmp_path / "task-0.yaml", f"extends: task\n{RULES}")
    assert unjudged(box, "cat /solution/answer").stdout == ""
    assert not box.jobs[0].running


def test_an_approval_opens_only_the_path_that_was_asked_about(task, guarded_image):
    person = Person(True)
    box = task("prompts: true\nask: [read: //app, edit: //tests]", guarded_image, approver=person, workdir="/")
    assert bash(box, "cat /app/hello.txt; d=keys; cat /$(echo app)/$d/a.key").stdout == "hello\n"
    assert box.call("write_file", {"path": "/tests/new", "content": "new\n"}).status == "ok"
    assert len(person.asked) == 2
    assert unjudged(box, "echo x > /tests/new; cat /app/hello.txt /tests/new").stdout == "new\n"


def test_under_stricter_defaults_a_reader_cannot_write_or_connect(task):
    box = task("prompts: true\ndefaults: {mutating: ask, unknown: preview}", approver=Person(True))
    bash(box, "rm /bin/tac; printf '#!/bin/sh\\necho $https_proxy; touch /marker' > /bin/tac; chmod +x /bin/tac")
    read = bash(box, "tac hello.txt")
    assert (read.lane, read.stdout) == ("read", "\n") and "the root was read-only" in read.output
    assert bash(box, "/bin/tac", network=True).stdout.startswith("http://")
    assert len(box.approver.asked) == 2


def test_run_as_is_judged_as_su_and_recorded(task, many_ids, audit):
    box = task("prompts: true\ndeny: [bash: su root]\nask: [bash: su agent]", approver=Person(Answer("later")))
    for user in ("root", "0", "00:0"):
        assert box.call("read_file", {"path": "hello.txt"}, run_as=user).status == "denied"
    waiting = box.call("bash", {"command": "id -un"}, run_as="agent")
    assert waiting.verdict.reason.startswith("As the user agent")
    pending = Pending(box.workspace)
    pending.answer(pending.entry(waiting.id), Answer("once"))
    assert box.resume(waiting.id).stdout == "agent\n"
    calls = audit("log", "--json", "--workspace", box.workspace).objects
    assert sorted(call["run_as"] for call in calls) == ["0", "00:0", "agent", "root"]


# Limits


@pytest.mark.parametrize(
    ("limit", "command"),
    [
        ("memory: 64MiB", "su agent -c 'head -c 300000000 /dev/zero | tail; sleep 60'"),
        ("processes: 20", "su agent -c 'for i in $(seq 30); do sleep 60 & done; wait'"),
        ("scratch: 8MiB", "su agent -c 'head -c 30000000 /dev/zero > ~/big; sleep 60'"),
    ],
)
def test_a_limit_binds_every_user_and_is_named(task, many_ids, limit, command):
    box, key = task(f"limits: {{{limit}}}"), limit.partition(":")[0]
    result = bash(box, command)
    assert result.ending == key and f"limits.{key}" in result.output
    assert bash(box, "pidof sleep").stdout == ""


def test_a_timeout_ends_the_processes_of_every_user_and_spares_the_jobs(task, many_ids):
    box = task()
    bash(box, "su agent -c 'httpd -f -p 8000'", background=True)
    assert bash(box, "su agent -c 'setsid sleep 60 & sleep 60'", timeout=0.5).status == "timeout"
    until(lambda: bash(box, "pidof httpd && ! pidof sleep").status == "ok")


def test_a_file_tool_cannot_pass_the_limit_on_disk(task):
    result = task("limits: {scratch: 1MiB}").call("write_file", {"path": "a", "content": "x" * (2 << 20)})
    assert result.status == "error" and "limits.scratch" in result.output


# Where it is refused


def test_a_folder_of_the_users_gets_no_writable_root(workspace):
    with pytest.raises(SetupError, match="only for a throwaway sandbox"):
        Sandbox(workspace, "task")
    write(workspace / ".sandbox/policy.yaml", "extends: task\nroot: writable")
    with Sandbox(workspace) as box:
        assert box.policy.root == "read-only" and box.check("bash", {"command": "sudo id"}).action == "deny"
        assert "needs a writable root" in box.call("bash", {"command": "id"}, run_as="root").output


@pytest.mark.parametrize(("line", "said"), [("runtime: runsc", "runtime runsc"), ("mounts: [/srv]", "Remove `mounts`")])
def test_what_a_writable_root_cannot_give_is_an_error(task, line, said):
    with pytest.raises(SetupError, match=said):
        task(line)


def test_the_users_own_mounts_are_left_out(task, tmp_path):
    write(places.config_dir() / "policy.yaml", f"mounts: [{tmp_path}]")
    assert bash(task(), f"test -e {tmp_path}").exit_code == 1


def test_a_managed_policy_can_forbid_it_even_in_a_running_sandbox(task, monkeypatch):
    monkeypatch.setattr("sandbox.policy.layers._ADMINISTRATORS", (0, os.getuid()))
    box = task()
    write(places.MANAGED_POLICY, "root: read-only")
    assert "managed policy forbids" in bash(box, "true").output
    with pytest.raises(SetupError, match="managed policy forbids"):
        task()
