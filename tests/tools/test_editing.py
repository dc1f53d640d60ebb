import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest


def test_the_mode_is_kept_and_a_link_stays_a_link(project):
    project.put({"bin/run.sh": "echo 1\n"})
    (project.root / "bin/run.sh").chmod(0o750)
    (project.root / "run").symlink_to("bin/run.sh")
    project.ok("edit_file", path="run", old_string="1", new_string="2")
    project.ok("write_file", path="run", content="echo 3\n")
    assert (project.root / "run").is_symlink()
    assert project.bytes("bin/run.sh") == b"echo 3\n"
    assert stat.S_IMODE((project.root / "bin/run.sh").stat().st_mode) == 0o750


def test_what_cannot_be_replaced_is_refused_with_the_reason_before_anyone_is_asked(project):
    project.put({"a.txt": "v1", "locked.txt": "v1", "dir/x": ""})
    os.link(project.root / "a.txt", project.root / "b.txt")
    (project.root / "locked.txt").chmod(0o444)
    said = project.error("edit_file", path="a.txt", old_string="v1", new_string="v2")
    assert "hard link" in said and "in place: run bash with direct=true" in said
    assert "read-only" in project.error("write_file", path="locked.txt", content="v2")
    assert "directory" in project.error("write_file", path="dir", content="v2")
    for path in ("new/", "new/.", "new/deep/.."):
        assert "directory" in project.error("write_file", path=path, content="v2")
    assert "not a directory" in project.error("write_file", path="a.txt/x", content="v2")
    assert (project.bytes("b.txt"), project.bytes("locked.txt"), project.person.asked) == (b"v1", b"v1", [])


@pytest.mark.parametrize("existed", [True, False])
def test_a_file_that_changes_while_the_prompt_is_open_is_not_overwritten(project, existed):
    project.put({"a.txt": "first\n"} if existed else {})
    project.while_asking = lambda: project.put({"a.txt": "their\n"})
    assert "changed" in project.error("write_file", path="a.txt", content="mine\n")
    assert project.bytes("a.txt") == b"their\n"
    assert os.listdir(project.root) == ["a.txt"]


def test_no_parallel_edit_is_lost(project):
    project.put({"a.txt": "".join(f"<{n}>\n" for n in range(24))})
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: project.ok("edit_file", path="a.txt", old_string=f"<{n}>", new_string="ok"), range(24)))
    assert project.bytes("a.txt") == b"ok\n" * 24


def test_an_edit_can_be_undone(project):
    project.put({"a.txt": b"one\r\n"})
    project.ok("edit_file", path="a.txt", old_string="one", new_string="two")
    project.box.undo()
    assert project.bytes("a.txt") == b"one\r\n"


def test_bad_input_names_its_cause_and_changes_nothing(project):
    project.put({"a.txt": "a"})
    for tool, args, cause in [
        ("edit_file", {"old_string": "a"}, "new_string"),
        ("edit_file", {"old_string": "a", "new_string": "a"}, "the same"),
        ("edit_file", {"old_string": "", "new_string": "b"}, "empty"),
        ("edit_file", {"old_string": "a", "new_string": "\ud83d"}, "surrogate"),
        ("write_file", {"content": "\ud83d"}, "surrogate"),
        ("write_file", {"content": "", "path": "a\0b"}, "NUL"),
        ("write_file", {"content": "", "path": "new/" + "n" * 300}, "too long"),
    ]:
        assert cause in project.error(tool, **{"path": "a.txt", **args})
        assert (os.listdir(project.root), project.bytes("a.txt")) == (["a.txt"], b"a"), args
