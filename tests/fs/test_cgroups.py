from math import inf

import pytest

from sandbox.fs.cgroups import CgroupLimits, limits_of
from sandbox.policy.merging import machine_limits
from tests.support import write

GIB = 1 << 30


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"memory.max": "1073741824", "cpu.max": "50000 100000", "pids.max": "300"}, (GIB, 0.5, 300)),
        ("0::/\n", {"memory.max": "max", "cpu.max": "max 100000", "pids.max": "max"}, (inf, inf, inf)),
        (
            "0::/pod/app\n",
            {"pod/memory.max": "1024", "pod/app/memory.max": "4096", "x/pids.max": "1"},
            (1024, inf, inf),
        ),
        (
            "5:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n2:pids:/docker/1\n1:name=systemd:/\n",
            {
                "memory/memory.limit_in_bytes": "2048",
                "cpu,cpuacct/cpu.cfs_quota_us": "150000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            (2048, 1.5, inf),
        ),
        ("3:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, (inf, inf, inf)),
    ],
)
def test_the_tightest_limit_of_either_version_counts(tmp_path, membership, files, expected):
    for name, text in files.items():
        write(tmp_path / name, text + "\n")
    assert limits_of(tmp_path, membership) == expected


def test_default_limits_leave_half_of_a_containers_to_the_sandbox_itself(monkeypatch):
    monkeypatch.setattr("sandbox.fs.cgroups.own_limits", lambda: CgroupLimits(GIB, 0.5, 300))
    limits = machine_limits()
    assert (limits.memory, limits.cpus, limits.processes) == (GIB // 2, 0.5, 150)
