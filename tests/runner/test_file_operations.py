"""The runner's file operations, called directly so that the machine can be made to fail under them."""

import errno
import hashlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import pytest

from sandbox.runner import file_operations
from tests.machine import same_machine


def write(path, before, after):
    return file_operations.write({"path": str(path), "expect": before and hashlib.sha256(before).hexdigest()}, after)


def write_in_a_child(path, prelude, prefix=()):
    code = f"""
import hashlib, os
from sandbox.runner.file_operations import OPERATIONS as operations
{prelude}
try:
    operations["write"]({{"path": {str(path)!r}, "expect": hashlib.sha256(b"old").hexdigest()}}, bytes(1 << 20))
except OSError as error:
    print(error.errno, os.listdir({str(path.parent)!r}), open({str(path)!r}).read())
"""
    return subprocess.run([*prefix, sys.executable, "-c", code], capture_output=True, text=True)


def test_a_full_disk_leaves_the_old_file_whole(workspace):
    small_disk = ["bwrap", *same_machine(), "--size", "65536", "--tmpfs", str(workspace)]
    child = write_in_a_child(workspace / "a", f"open({str(workspace / 'a')!r}, 'w').write('old')", small_disk)
    assert child.stdout == f"{errno.ENOSPC} ['a'] old\n", child.stderr


def test_a_kill_in_mid_write_leaves_the_old_file_whole_and_nothing_else(workspace):
    (workspace / "a").write_bytes(b"old")
    child = write_in_a_child(workspace / "a", "os.fsync = lambda _: os.kill(os.getpid(), 9)")
    assert child.returncode == -signal.SIGKILL
    assert (os.listdir(workspace), (workspace / "a").read_bytes()) == (["a"], b"old")


def test_of_writers_that_saw_the_same_file_exactly_one_wins(workspace):
    def attempt(number):
        try:
            write(workspace / "a", b"old", b"%d" % number)
        except OSError as error:
            return error.errno
        return 0

    for _ in range(10):
        (workspace / "a").write_bytes(b"old")
        with ThreadPoolExecutor(4) as pool:
            outcomes = list(pool.map(attempt, range(4)))
        assert sorted(outcomes) == [0, errno.ESTALE, errno.ESTALE, errno.ESTALE]
        assert (workspace / "a").read_bytes() == b"%d" % outcomes.index(0)


def test_a_file_system_without_unnamed_files_gets_the_same_writes(workspace, monkeypatch):
    monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # what a kernel that lacks the flag makes of it
    write(workspace / "a", None, b"one")
    write(workspace / "a", b"one", b"two")
    with pytest.raises(OSError, match="changed"):
        write(workspace / "a", b"one", b"three")
    assert (os.listdir(workspace), (workspace / "a").read_bytes()) == (["a"], b"two")


def test_another_users_file_is_refused(workspace, monkeypatch):
    (workspace / "a").write_bytes(b"old")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(PermissionError, match="another user"):
        write(workspace / "a", b"old", b"new")


@pytest.mark.parametrize("name", ["link", "folder-link/a"])
def test_no_operation_follows_a_symlink(workspace, name):
    (workspace / "a").write_bytes(b"old")
    (workspace / "link").symlink_to("a")
    (workspace / "folder-link").symlink_to(".")
    fields = {"path": str(workspace / name), "line": 1, "skip": 0, "length": 9, "limit": 9, "expect": "0"}
    for operation in ("read", "load", "write", "entries"):
        with pytest.raises(OSError, match="symbolic links"):
            file_operations.OPERATIONS[operation](fields, b"")


def test_no_descriptor_is_left_open(workspace):
    (workspace / "a").write_bytes(b"old")
    before = len(os.listdir("/proc/self/fd"))
    for name in ("a", "a/b", "missing/b", "."):
        path = str(workspace / name)
        fields = {"path": path, "line": 1, "skip": 0, "length": 9, "limit": 9, "expect": "0", "sniff": True}
        for operation in file_operations.OPERATIONS.values():
            with suppress(OSError):
                operation(fields, os.fsencode(path) + b"\0")
    assert len(os.listdir("/proc/self/fd")) <= before


def append(path):
    with open(path, "ab") as file:
        file.write(b"+mine")


def save_by_rename(path):
    path.with_name("draft").write_bytes(b"old+mine")
    path.with_name("draft").replace(path)


@pytest.mark.parametrize("save", [append, save_by_rename])
def test_what_is_saved_between_the_check_and_the_swap_is_kept(workspace, monkeypatch, save):
    (workspace / "a").write_bytes(b"old")
    exchange, saving = file_operations._exchange, []

    def late(*names):
        if not saving:
            saving.append(pool.submit(save, workspace / "a"))
            wait(saving, 0.2)  # One that opens the file is held up by our lease.
        return exchange(*names)

    monkeypatch.setattr(file_operations, "_exchange", late)
    with ThreadPoolExecutor(1) as pool, pytest.raises(OSError, match="changed"):
        write(workspace / "a", b"old", b"new")
    assert (os.listdir(workspace), (workspace / "a").read_bytes()) == (["a"], b"old+mine")


def test_a_file_that_stays_open_for_writing_is_not_replaced(workspace):
    (workspace / "a").write_bytes(b"old")
    with open(workspace / "a", "ab"), pytest.raises(OSError, match="busy"):
        write(workspace / "a", b"old", b"new")
    assert (os.listdir(workspace), (workspace / "a").read_bytes()) == (["a"], b"old")


def test_the_walk_for_links_reads_again_only_the_folders_that_changed(workspace, monkeypatch):
    for name in ("a", "b"):
        (workspace / name).mkdir()
        (workspace / name / "link").symlink_to("../target")
        os.utime(workspace / name, (1, 1))
    read, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: read.append(folder) or scandir(folder))

    def walk():
        read.clear()
        return sorted(file_operations.links({"path": str(workspace), "effort": 9}, b".\0")[0]["links"]), len(read)

    monkeypatch.setattr(file_operations, "_COARSEST_CLOCK", 1 << 62)
    assert [walk(), walk()] == [(["./a/link", "./b/link"], 3)] * 2
    monkeypatch.setattr(file_operations, "_COARSEST_CLOCK", 0)
    assert [walk()[1], walk()[1]] == [3, 0]
    (workspace / "a/link").rename(workspace / "a/moved")
    assert walk() == (["./a/moved", "./b/link"], 1)
    (workspace / "target").mkdir()
    assert walk()[0] == []
