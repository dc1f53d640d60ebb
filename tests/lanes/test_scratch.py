import pytest

from sandbox import places
from sandbox.errors import SandboxError
from sandbox.lanes.scratch import Scratch


def test_no_folder_is_made_before_it_is_needed_or_after_closing():
    scratch = Scratch()
    scratch.close()
    with pytest.raises(SandboxError, match="closed"):
        _ = scratch.path
    assert not (places.state_dir() / "scratch").exists()


def test_a_sweep_removes_a_dead_sandboxs_folder_and_follows_no_link(workspace):
    root = places.state_dir() / "scratch"
    (root / "dead/tmp").mkdir(parents=True)
    (workspace / "marker").touch()
    (root / "link").symlink_to(workspace)
    (root / "dead/link").symlink_to(workspace)
    scratch = Scratch()
    assert scratch.path.parent == root
    scratch.close()
    assert [path.name for path in (*root.iterdir(), *workspace.iterdir())] == ["link", "marker"]
