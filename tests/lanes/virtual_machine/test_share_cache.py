"""What the host does about a share that stays behind. `../conformance/test_host_edits.py` meets a real one."""

import os
import stat
from types import SimpleNamespace

import pytest

from sandbox.errors import LaneError, SetupError
from sandbox.lanes import pool
from sandbox.lanes.plan import Mount, Plan
from sandbox.lanes.virtual_machine import share_cache
from sandbox.lanes.virtual_machine.share_cache import ShareCache, fallen_mount
from sandbox.model import Lane
from tests.support import door_for, write


def lane_that_shows(workspace, *versions):
    """It gives each version in turn, repeating the last. The workspace is at /seen, and its .env has a mask."""
    versions, asked = list(versions), []

    def request(op, fields):
        asked.append(fields["paths"])
        return {"seen": [versions.pop(0) if len(versions) > 1 else versions[0]]}, b""

    plan = Plan((Mount(str(workspace), "/seen"), Mount("/mask", "/seen/.env")), (), "python3")
    return SimpleNamespace(plan=plan, request=request, asked=asked)


@pytest.mark.parametrize("rounding", [1, 1_000_000_000])
def test_a_call_waits_until_the_lane_sees_the_new_file_and_asks_about_nothing_else(workspace, rounding):
    mtime = write(workspace / "f", "new").stat().st_mtime_ns
    lane = lane_that_shows(workspace, [], [stat.S_IFREG, 3, 1], [stat.S_IFREG, 3, mtime // rounding * rounding])
    share = ShareCache()
    share.note_changed([f"{workspace}/f", f"{workspace}/.env", "/elsewhere"])
    share.catch_up(lane)
    share.catch_up(lane)
    assert lane.asked == [["/seen/f"]] * 3


def test_nothing_runs_on_a_share_that_never_catches_up(workspace, monkeypatch):
    share, lane = ShareCache(), lane_that_shows(workspace, [stat.S_IFREG, 3, 1])
    share.note_changed([f"{workspace}/removed"])
    answer = lane.request
    lane.request = lambda *asked: monkeypatch.setattr(share_cache, "MAX_WAIT", 0) or answer(*asked)
    with pytest.raises(LaneError, match="still shows an old /seen/removed, so nothing ran"):
        share.catch_up(lane)


def test_a_mask_that_fell_off_is_found_and_no_lane_is_used_without_it(workspace, monkeypatch):
    write(workspace / ".env", "marker")
    with door_for(workspace, "bubblewrap") as door:
        with door.lease(Lane.READ) as lease:
            assert fallen_mount(lease.lane) is None
            os.replace(write(workspace / "draft", "marker"), workspace / ".env")
            assert fallen_mount(lease.lane) == f"{workspace}/.env"
        door.lanes.backend.on_this_kernel = False
        monkeypatch.setattr(pool, "fallen_mount", lambda lane: f"{workspace}/.env")
        with pytest.raises(SetupError, match=r"keeps no mount on .*\.env"):
            door.start_read_lane()
