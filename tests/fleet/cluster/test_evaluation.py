"""`python -m benchmarks samples` runs the same with 200 samples."""

import pytest

from tests.fleet.samples import check, run_samples
from tests.images import busybox


@pytest.mark.anyio
async def test_inspects_samples_finish_on_both_nodes_while_one_is_killed(cluster, served, tmp_path):
    run = await run_samples(served, cluster.pack(busybox()), tmp_path, count=12, at_once=4, kill_after=3)
    check(run, served, count=12)
