"""A view whose layers are in a volume. The local engine stands in here; `../test_platforms.py` has a real guest."""

import os
import stat

import pytest

from sandbox.lanes.backends import docker
from sandbox.lanes.backends.backend import is_deletion
from sandbox.lanes.plan import Mode, Mount
from sandbox.lanes.virtual_machine.guest_layers import MAX_DEPTH, LayersTooLarge, LayerUnpacker
from tests.support import Person, bash, on_host, write
from tests.workspace.changes import test_preview
from tests.workspace.changes.overlays import snapshot

ROOT, END = ["folder", "", False], ["end", 0o755, 0, -1]


@pytest.fixture
def unpack(tmp_path, workspace):
    def run(*records, data=b"", limit=1 << 30):
        mount = Mount(str(workspace), str(workspace), Mode.VIEW, str(tmp_path / "upper"))
        with LayerUnpacker([mount], limit) as unpacker:
            unpacker.add(records, data)
        return tmp_path / "upper"

    return run


@pytest.mark.slow
def test_random_changes_come_back_whole(as_if_in_a_guest, workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("ROUNDS", "1")
    test_preview.test_accepting_equals_running_directly_and_declining_or_undoing_equals_nothing(
        workspace, tmp_path, "docker"
    )


def test_closed_sparse_linked_and_large_files_come_back(as_if_in_a_guest, open_box, workspace, tmp_path):
    script = """
        mkdir -p closed/inner; echo a > closed/inner/f; ln closed/inner/f twin; chmod 0 twin closed/inner closed
        seq 1500000 > large; truncate -s 8M sparse; echo end >> sparse; truncate -s 9M sparse; mkfifo pipe
    """
    (twin := tmp_path / "twin").mkdir()
    on_host(twin, f"{script} rm pipe")
    box = open_box(Person(True), backend="docker")
    result = bash(box, script)
    assert (result.applied, "FIFOs and devices are not kept from a preview: pipe" in result.output) == (True, True)
    assert snapshot(workspace) == snapshot(twin)
    assert ((workspace / "twin").stat().st_nlink, (workspace / "sparse").stat().st_blocks < 1000) == (2, True)


def test_an_allowed_command_can_be_undone_and_tmp_keeps_its_deletions(as_if_in_a_guest, open_box, workspace):
    box = open_box(rules="allow: [{bash: 'touch *'}]", backend="docker")
    assert (bash(box, "touch f").applied, os.listdir(workspace)) == (True, ["f"])
    assert (box.undo().status, os.listdir(workspace)) == ("ok", [])
    bash(box, "mkdir -p /tmp/d/e; echo | tee /tmp/d/e/old /tmp/gone")
    bash(box, "python3 -c pass; rm -r /tmp/d /tmp/gone; mkdir -p /tmp/d/e; echo > /tmp/d/new")
    assert bash(box, "find /tmp/d /tmp/gone | sort").stdout.split() == ["/tmp/d", "/tmp/d/e", "/tmp/d/new"]


def test_gits_index_is_fresh_after_an_apply(as_if_in_a_guest, open_box, workspace):
    on_host(workspace, "git init -q; echo 1 >old; git add .; git commit -qm one")
    commit = "git -c user.name=test -c user.email=test@example.com commit -qm two"
    box = open_box(Person(True), backend="docker")
    assert bash(box, f"echo 2 | tee -a old new; ln -s old link; git add .; {commit}").applied
    assert on_host(workspace, "git diff-index --name-only HEAD") == ""


def test_changes_that_cannot_all_be_fetched_are_dropped_whole(as_if_in_a_guest, open_box, workspace):
    result = bash(open_box(Person(True), backend="docker"), f"echo >a; mkdir -p {'d/' * (MAX_DEPTH + 1)}")
    assert ("were dropped" in result.output, os.listdir(workspace)) == (True, [])


@pytest.mark.parametrize("rest", ["", "; sleep 600"])
def test_a_view_is_held_to_its_size_and_leaves_no_volume(as_if_in_a_guest, open_box, workspace, rest):
    box = open_box(Person(True), "limits: {view: 1MiB}", "docker")
    result = bash(box, f"head -c 2000000 /dev/zero > f{rest}")
    assert ("`limits.view`" in result.output, os.listdir(workspace)) == (True, [])
    owner = {"label": f"{docker.OWNER_LABEL}={box._services.workspace._scratch.path.name}"}
    box.close()
    with docker.client_of(docker.describe_engine(docker.find_socket()), "list") as client:
        assert not client.volumes(owner)["Volumes"] and not client.containers(all=True, filters=owner)


def test_a_folder_made_anew_hides_each_old_name_and_follows_no_link(unpack, workspace, tmp_path):
    on_host(workspace, "mkdir -p d/e; touch d/old d/e/old; ln -s e d/link")
    upper = unpack(ROOT, ["folder", "d", True], ["folder", "e", False], END, ["folder", "link", False], END, END, END)
    marks = [path for path in upper.rglob("*") if not stat.S_ISDIR(path.lstat().st_mode)]
    assert sorted(marks) == [upper / "d/e/old", upper / "d/old"]
    assert all(is_deletion(path.lstat()) for path in marks)


@pytest.mark.parametrize(
    "records",
    [
        [["file", "../outside/new", 0], END],
        [["folder", "..", False], END],
        [["file", "nul\0", 0], END],
        [["link", "out", "../outside"], ["folder", "out", False], ["file", "new", 0], END, END],
        [["link", "out", "../outside/marker"], ["file", "out", 1], ["data", 0, 1], END],
        [["link", "out", "../outside"], ["same", "copy", "out/marker"]],
        [["same", "copy", "../outside/marker"]],
        [["data", 0, 1]],
        [["file", "f", 1], ["data", 5, 1], END],
        [["file", "f", 1], ["file", "inner", 0], END, END],
        [["file", "f", 1 << 80], END],
        [["device", "d"]],
        [None],
        [["folder", "unfinished", False]],
        [END, ROOT],
        [["folder", "d", False]] * (MAX_DEPTH + 1) + [END] * (MAX_DEPTH + 1),
    ],
)
def test_records_that_lead_out_or_make_no_sense_are_refused(unpack, tmp_path, records):
    marker = write(tmp_path / "outside/marker", "as it was")
    with pytest.raises((ValueError, OSError)):
        unpack(ROOT, *records, END, data=b"x")
    assert (os.listdir(marker.parent), marker.read_text(), marker.stat().st_nlink) == (["marker"], "as it was", 1)


@pytest.mark.parametrize(
    "records",
    [
        [["deleted", str(number)] for number in range(20)],
        [record for number in range(20) for record in (["file", str(number), 1 << 20], END)],
        [["file", "f", 1 << 20], *(["data", number << 12, 1] for number in range(20)), END],
    ],
)
def test_each_name_and_each_block_counts_against_the_limit(unpack, records):
    with pytest.raises(LayersTooLarge):
        unpack(ROOT, *records, END, data=bytes(20), limit=10 << 12)
