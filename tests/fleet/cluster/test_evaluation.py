"""`python -m benchmarks samples` runs the same with 200 samples."""

import pytest

from tests.fleet.samples import check, release_for_samples, run_samples


@pytest.mark.anyio
async def test_inspects_samples_finish_on_both_nodes_while_one_is_killed(cluster, tmp_path):
    with release_for_samples(cluster, warm=1) as release:
        check(await run_samples(release, tmp_path, count=10, at_once=3, kill_after=3), release, count=10)
