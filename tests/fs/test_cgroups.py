import os
import subprocess
import sys
from math import inf

import pytest

from sandbox.fs.cgroups import CgroupLimits, limits_of
from sandbox.policy.merging import machine_limits
from tests.machine import ROOT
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


@pytest.mark.slow
@pytest.mark.parametrize("namespace", ["host", "private"])
def test_default_limits_follow_a_real_container(namespace):
    """It has this machine's Python. With the host's namespace, its cgroup's path is the host's."""
    code = "from sandbox.policy.merging import machine_limits as m; print(m().memory >> 20, m().cpus, m().processes)"
    folders = {"/usr", "/lib", "/lib64", str(ROOT), sys.prefix, sys.base_prefix}
    mounts = [f"--volume={folder}:{folder}:ro" for folder in folders if os.path.exists(folder)]
    limits = ("--memory=600m", "--cpus=0.5", "--pids-limit=300", f"--cgroupns={namespace}")
    tag = f"sandbox-test-empty:{os.urandom(4).hex()}"
    subprocess.run(["docker", "import", "-", tag], input=bytes(1024), check=True, capture_output=True)
    try:
        run = ["docker", "run", "--rm", "--pull=never", "--network=none", f"--workdir={ROOT}", *limits, *mounts, tag]
        assert subprocess.check_output([*run, sys.executable, "-c", code], text=True).split() == ["300", "0.5", "150"]
    finally:
        subprocess.run(["docker", "rmi", tag], capture_output=True)
