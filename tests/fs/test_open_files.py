import fcntl
import os
import subprocess
import sys

import pytest

from sandbox.fs import open_files, system
from sandbox.fs.nofollow import NoFollowDir
from tests.support import running

HOLDS = {
    "appending": "f = open('f', 'a')",
    "flock": "f = open('f'); fcntl.flock(f, fcntl.LOCK_SH)",
    "record lock": "f = open('f'); fcntl.lockf(f, fcntl.LOCK_SH, 1, 1 << 30)",
    "mapping alone": "f = open('f', 'r+'); m = mmap.mmap(f.fileno(), 0); os.closerange(3, 20)",
}


@pytest.mark.parametrize("leases", [True, False])
@pytest.mark.parametrize("hold", HOLDS)
def test_a_writer_or_a_lock_is_found_and_named_and_a_reader_is_not(tmp_path, monkeypatch, hold, leases):
    if not leases:
        monkeypatch.setattr(open_files, "_ask_kernel", lambda *_: None)
    for name in "fg":
        (tmp_path / name).write_text("text")
    with running(tmp_path, f"{HOLDS[hold]}; g = open('g')") as program:
        held = open_files.holders(str(tmp_path), ["f", "g", "missing", "f/below", ""])
    assert list(held) == ["f"]
    assert open_files.describe_holders(held).endswith(f"(pid {program.pid})")
    assert open_files.holders(str(tmp_path), ["f"]) == {}


@pytest.mark.parametrize("hold", HOLDS)
def test_a_holder_that_proc_does_not_show_is_found(tmp_path, monkeypatch, hold):
    monkeypatch.setattr(system, "writers_and_lockers", lambda *_: ())
    (tmp_path / "f").write_text("text")
    with running(tmp_path, HOLDS[hold]):
        assert open_files.holders(str(tmp_path), ["f"]) == {"f": "another program"}


def test_looking_at_a_file_leaves_the_locks_of_this_process_alone(tmp_path):
    (tmp_path / "f").write_text("text")
    with open(tmp_path / "f", "r+") as file, NoFollowDir(tmp_path) as tree:
        fcntl.lockf(file, fcntl.LOCK_EX)
        assert f"pid {os.getpid()}" in open_files.holders(tree, ["f"])["f"]
        with open(tree.open("f")) as copy:
            assert copy.read() == "text"
        take = "import fcntl; fcntl.lockf(open('f', 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        assert b"BlockingIOError" in subprocess.run([sys.executable, "-c", take], cwd=tmp_path, stderr=-1).stderr
