from threading import Event

import pytest

from sandbox import Sandbox
from sandbox.fleet import memory_guard
from sandbox.fs import cgroups
from sandbox.runner import processes
from tests.server.serving import InThread
from tests.support import bash, until, write

MIB = 1 << 20


def holding(mebibytes):
    return f"""python3 -c 'import time; held = b"x" * ({mebibytes} << 20); open("{mebibytes}", "w"); time.sleep(600)'"""


def test_the_largest_command_is_ended_before_all_together_pass_the_limit(workspace):
    def in_use():
        return sum(processes.memory_and_threads(pids)[0] for pids in memory_guard._commands())

    stop = Event()
    with Sandbox(workspace, "evaluation", backend="bubblewrap") as box:
        guarding = InThread(lambda: memory_guard.guard(200 * MIB, in_use, box._services.workspace.add_note, stop))
        try:
            bash(box, holding(30), background=True)
            until((workspace / "30").exists)
            result = bash(box, holding(150))
        finally:
            stop.set()
        assert guarding.outcome() is None
        assert result.exit_code == 137 and "close to the 200 MiB of memory" in result.output
        assert [job.running for job in box.jobs] == [True]
        assert bash(box, "echo alive").output == "alive\n"


@pytest.mark.parametrize(
    "table",
    [
        "anon 100\nfile 9000\nshmem 20\nslab_unreclaimable 2\npagetables 1\n",
        "cache 9000\nrss 7\nshmem 7\ntotal_cache 9000\ntotal_rss 100\ntotal_shmem 23\n",
    ],
)
def test_the_cache_of_files_does_not_count_as_memory_in_use(tmp_path, table):
    write(tmp_path / "memory.stat", table)
    assert cgroups.memory_use(tmp_path) == 123
