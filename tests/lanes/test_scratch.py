import pytest

from sandbox import places
from sandbox.errors import SandboxError
from sandbox.fs import nofollow
from sandbox.lanes.scratch import TMP_SIDES, Quota, Scratch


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


MIB = 1 << 20


def test_a_quick_command_that_overfills_the_folder_is_noticed_on_a_real_disk(tmp_path):
    """There are three tries, since another program may free just as much in the same moment."""
    noticed = []
    for number in range(3):
        (folder := tmp_path / str(number)).mkdir()
        with Quota(folder).watch(4 * MIB) as watch:
            (folder / "flood").write_bytes(bytes((7 + 2 * number) * MIB))
            noticed.append(watch.overfilled())
    assert any(noticed)


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """A quota on a disk whose free space only the test moves."""

    class Disk:
        free = 1 << 40

        def take(self, mebibytes):
            with open(tmp_path / "flood", "ab") as flood:
                flood.write(bytes(mebibytes * MIB))
            self.free -= mebibytes * MIB

    disk = Disk()
    monkeypatch.setattr(Quota, "_free_space", lambda _: disk.free)
    disk.quota = Quota(tmp_path)
    return disk


@pytest.mark.parametrize(("before", "meanwhile"), [(8, 0), (0, 7), (0, 9)])
def test_space_that_other_programs_free_does_not_hide_what_a_command_takes(disk, before, meanwhile):
    disk.free += before * MIB
    with disk.quota.watch(4 * MIB) as watch:
        disk.take(8)
        disk.free += meanwhile * MIB
        assert watch.overfilled()


def test_what_a_command_writes_as_it_is_killed_is_not_put_down_to_the_next(disk):
    with disk.quota.watch(4 * MIB) as killed:
        disk.take(5)
        assert killed.has_grown_too_far()
        assert not killed.has_grown_too_far()
        disk.take(3)
        disk.free += 3 * MIB
    with disk.quota.watch(4 * MIB) as innocent:
        disk.free += 8 * MIB
        assert not innocent.has_grown_too_far()
        assert not innocent.overfilled()


def test_a_command_is_not_blamed_for_a_job_that_began_and_ended_beside_it(disk):
    with disk.quota.watch(4 * MIB) as innocent:
        with disk.quota.watch(4 * MIB):
            disk.take(8)
        assert not innocent.overfilled()


def test_a_file_that_is_copied_to_the_other_tmp_during_the_walk_counts_once(disk, tmp_path, monkeypatch):
    for side in TMP_SIDES:
        (tmp_path / side).mkdir(parents=True)
    usage = nofollow.usage

    def usage_beside_a_copy(path, **options):
        found = usage(path, **options)
        (tmp_path / TMP_SIDES[0] / "file").write_bytes(bytes(3 * MIB))
        return found

    with disk.quota.watch(4 * MIB) as watch:
        (tmp_path / TMP_SIDES[1] / "file").write_bytes(bytes(3 * MIB))
        disk.free -= 3 * MIB
        monkeypatch.setattr(nofollow, "usage", usage_beside_a_copy)
        assert not watch.overfilled()
        assert disk.quota.used(4 * MIB) > 3 * MIB
