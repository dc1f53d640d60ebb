"""The file tools under the policy and the mounts."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support import on_each_backend

MARKER = "marker-4711"


@pytest.fixture
def outside():
    """A folder that is neither in the workspace nor in /tmp, of which the sandbox has its own."""
    folder = Path(tempfile.mkdtemp(dir="/var/tmp")).resolve()
    (folder / "note.txt").write_text(MARKER)
    yield folder
    shutil.rmtree(folder)


@on_each_backend
def test_a_hidden_file_is_hidden_however_it_is_named(project):
    project.put({".env": MARKER, "sub/a.txt": "", "my keys/.env": MARKER})
    (project.root / "link").symlink_to(".env")
    (project.root / "a\u202fb").symlink_to(".env")
    project.ok("bash", command=f"ln -s {project.root}/.env /tmp/link", direct=True)
    for path in (".env", "sub/../.env", "link", f"{project.root}/.env", "/tmp/link", "a b", "my\u00a0keys/.env"):
        for tool, args in (
            ("read_file", {}),
            ("read_file", {"encoding": "base64"}),
            ("grep", {"pattern": "marker"}),
            ("edit_file", {"old_string": "marker", "new_string": "x"}),
        ):
            result = project.call(tool, path=path, **args)
            assert (result.status, MARKER in result.output) == ("denied", False), (tool, path, result.output)
    assert project.call("write_file", path="/tmp/link", content="x").status == "denied"
    searched = project.ok("grep", pattern="marker", include_ignored=True).output
    assert MARKER not in searched
    assert "2 unreadable paths hidden by the policy" in searched
    assert ".env  (hidden by the policy)" in project.ok("list_directory").output
    assert project.bytes(".env") == MARKER.encode()


@on_each_backend
def test_a_path_outside_asks_first_and_is_readable_but_not_writable(project, outside):
    (outside / ".env").write_text("hidden-" + MARKER)
    (project.root / "out-link").symlink_to(outside)
    assert "No matches" in project.ok("grep", pattern=MARKER).output
    assert not project.person.asked
    assert MARKER in project.ok("read_file", path="out-link/note.txt").output
    assert [m["text"] for m in project.ok("grep", pattern=MARKER, path=str(outside)).data["matches"]] == [MARKER]
    assert project.ok("glob", pattern=f"{outside}/*.txt").data["files"] == [f"{outside}/note.txt"]
    assert len(project.person.asked) == 3
    assert project.call("read_file", path=f"{outside}/.env").status == "denied"
    for path in ("out-link/note.txt", f"{outside}/new.txt", os.path.relpath(outside / "note.txt", project.root)):
        assert project.call("write_file", path=path, content="x").status == "denied"
    assert (outside / "note.txt").read_text() == MARKER


def test_a_write_does_not_slip_out_of_the_workspace_into_tmp(project):
    (project.root / "link").symlink_to("/tmp/elsewhere.txt")
    for path in ("link", "../beside.txt", f"{project.root}/../beside.txt"):
        assert project.call("write_file", path=path, content="x").status == "denied"
    assert "its own /tmp" in project.error("read_file", path="link")


def test_outside_too_a_look_alike_is_found_and_judged_by_its_real_name(project, outside):
    (outside / "Shot 9\u202fAM.txt").write_text(MARKER)
    output = project.ok("read_file", path=f"{outside}/Shot 9 AM.txt").output
    assert MARKER in output
    assert "look-alike" in output
    assert project.person.asked[0].verdict.access.readable == (f"{outside}/Shot 9\u202fAM.txt",)


@pytest.mark.parametrize("swapped", ["dir/a.txt", "dir"])
def test_a_link_that_appears_after_the_verdict_is_not_followed(project, swapped):
    project.put({"dir/a.txt": "same", "other/a.txt": "same"})

    def swap():
        os.rename(project.root / swapped, project.root / "moved")
        (project.root / swapped).symlink_to(project.root / swapped.replace("dir", "other"))

    project.while_asking = swap
    assert project.call("write_file", path="dir/a.txt", content="new").status == "error"
    assert project.bytes("other/a.txt") == b"same"


def test_fifos_and_devices_never_block_a_call(project):
    os.mkfifo(project.root / "pipe")
    project.ok("bash", command="mkfifo /tmp/pipe", direct=True)
    for path in ("pipe", "/tmp/pipe", "/dev/zero"):
        for tool, args in (("read_file", {}), ("grep", {"pattern": "x"}), ("write_file", {"content": "x"})):
            assert project.call(tool, path=path, **args).status in ("error", "denied"), (tool, path)
    assert "FIFO" in project.error("read_file", path="/tmp/pipe")
    assert "No matches" in project.ok("grep", pattern="x").output
    assert "No matches" in project.ok("grep", pattern=os.urandom(8).hex(), path="/tmp").output


@on_each_backend
def test_tmp_is_the_sandboxs_own_and_needs_no_approval(project):
    name = f"/tmp/{os.urandom(8).hex()}"
    project.ok("write_file", path=f"{name}/a.txt", content="one\n")
    project.ok("edit_file", path=f"{name}/a.txt", old_string="one", new_string="two")
    assert project.ok("bash", command=f"cat {name}/a.txt").stdout == "two\n"
    assert project.ok("grep", pattern="two", path=name).output == f"{name}/a.txt:1: two"
    assert not project.person.asked
    assert not os.path.exists(name)
    project.put({"real.txt": "real\n"})
    project.ok("bash", command=f"cd {name}; ln -s a.txt near; ln -s {project.root}/real.txt far", direct=True)
    project.ok("write_file", path=f"{name}/near", content="three\n")
    assert project.ok("read_file", path=f"{name}/a.txt").data["content"] == "three\n"
    assert project.ok("read_file", path=f"{name}/far").data["content"] == "real\n"
    assert project.call("write_file", path=f"{name}/far", content="x").status == "denied"


def test_a_protected_file_is_replaced_or_made_once_approved(project):
    project.git("init")
    project.put({".envrc": "a\n", ".vscode/settings.json": "a\n"})
    for path in (".envrc", ".vscode/settings.json"):
        project.ok("edit_file", path=path, old_string="a", new_string="b")
        assert project.bytes(path) == b"b\n"
    for path in (".vscode/tasks.json", ".mcp.json", "sub/.vscode/deep/x.json"):
        project.ok("write_file", path=path, content="c\n")
    project.ok("list_directory")
    assert [project.bytes(p) for p in (".vscode/tasks.json", ".mcp.json", "sub/.vscode/deep/x.json")] == [b"c\n"] * 3
    assert [request.changes[0].protected for request in project.person.asked] == [True] * 5


@on_each_backend
def test_a_new_file_and_its_folders_belong_to_the_caller(project):
    project.ok("write_file", path="made/a.txt", content="x")
    assert {(project.root / name).stat().st_uid for name in ("made", "made/a.txt")} == {os.getuid()}
