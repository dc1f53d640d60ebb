import os
import random
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest


def test_write_file_makes_folders_and_reports_what_it_did(project):
    assert project.ok("write_file", path="a/b/c.txt", content="one\ntwo\n").output == (
        "Created a/b/c.txt (8 bytes, 2 lines added, 0 removed).\n[Made the folder a/]"
    )
    assert project.ok("write_file", path="a/b/c.txt", content="one\n2\n3\n").output == (
        "a/b/c.txt was overwritten (8 bytes, 2 lines added, 1 removed)."
    )
    assert project.bytes("a/b/c.txt") == b"one\n2\n3\n"
    assert [change.diff for change in project.requests[1].changes] == ["@@ -1,2 +1,3 @@\n one\n-two\n+2\n+3\n"]
    assert os.listdir(project.root / "a/b") == ["c.txt"]


def test_write_file_refuses_a_file_that_changed_since_it_was_read(project):
    project.put({"a.txt": "one\n"})
    project.ok("read_file", path="a.txt")
    project.put({"a.txt": "one\ntheirs\n"})
    assert "changed since you last read it" in project.error("write_file", path="a.txt", content="mine\n")
    assert "had changed" in project.ok("edit_file", path="a.txt", old_string="one", new_string="1").output
    assert "changed since you last read it" in project.error("write_file", path="a.txt", content="mine\n")
    project.ok("read_file", path="a.txt")
    project.ok("edit_file", path="a.txt", old_string="1", new_string="2")
    os.utime(project.root / "a.txt", (1, 1))
    project.ok("write_file", path="a.txt", content="mine\n")


def test_write_file_keeps_what_read_file_hides_unless_told_not_to(project):
    for codec in ("utf-8", "utf-16-le", "utf-16-be"):
        project.put({codec: "\ufeffa=1\r\n".encode(codec)})
        assert "Kept" in project.ok("write_file", path=codec, content="a=2\nb=é\n").output
        assert project.bytes(codec) == "\ufeffa=2\r\nb=é\r\n".encode(codec)
        project.ok("write_file", path=codec, content="a=3\n", encoding="utf-8")
        assert project.bytes(codec) == b"a=3\n"


def test_a_legacy_file_written_back_as_it_was_read_keeps_its_bytes(project):
    project.put({"a.pas": b"// caf\xe9\nn := 1;\n"})
    seen = project.ok("read_file", path="a.pas").data["content"]
    project.ok("write_file", path="a.pas", content=seen.replace("1", "2"))
    assert project.bytes("a.pas") == b"// caf\xe9\nn := 2;\n"


def test_bytes_outside_an_edit_stay_as_they_were(project):
    chance = random.Random(4)
    for _ in range(40):
        before, after = (b"".join(chance.choices([b"\r\n", b"\n", b"\r", chance.randbytes(9)], k=9)) for _ in "ab")
        project.put({"a.bin": b"#" + before + b"<old>" + after})
        project.ok("edit_file", path="a.bin", old_string="<old>", new_string="<$1 \\1>")
        assert project.bytes("a.bin") == b"#" + before + b"<$1 \\1>" + after


def test_an_edit_shows_the_changed_lines_and_discloses_an_inexact_match(project):
    project.put({"a.go": "func f() {\n\tgo1()\n}\n".encode("utf-16")})
    assert project.ok("edit_file", path="a.go", old_string="    go1()", new_string="    go2()").output == (
        "Edited a.go: 1 replacement.\n[Not an exact match: it matched once, ignoring whitespace and indentation.]\n"
        "@@ -1,3 +1,3 @@\n func f() {\n-\tgo1()\n+\tgo2()\n }"
    )
    assert project.bytes("a.go") == "func f() {\n\tgo2()\n}\n".encode("utf-16")
    assert "not found" in project.error("edit_file", path="a.go", old_string="  go2()", new_string="x", fuzzy=False)


def test_the_changed_lines_are_shown_in_a_large_file_and_on_a_long_line(project):
    project.put({"big.txt": b"".join(b"%015d\n" % n for n in range(1, 300_001)), "wide.txt": "x" * 5000 + "old\n"})
    output = project.ok("edit_file", path="big.txt", old_string="000000000200000\n", new_string="new\n").output
    assert "@@ -199997,7 +199997,7 @@" in output
    assert "-000000000200000\n+new\n" in project.requests[0].changes[0].diff
    assert project.ok("edit_file", path="wide.txt", old_string="old", new_string="new").output.endswith("xxnew")


def test_inserted_lines_take_the_files_line_ending(project):
    for before, line, after in [
        ("\ufeffa\r\nb\r\n", 0, "\ufeffx\r\ny\r\na\r\nb\r\n"),
        ("a\nb\r\n", 1, "a\nx\ny\nb\r\n"),
        ("a\nb\r\n", 2, "a\nb\r\nx\r\ny\r\n"),
        ("a\r\nb", 2, "a\r\nb\r\nx\r\ny"),
        ("", 0, "x\ny\n"),
    ]:
        project.put({"a.txt": before})
        project.ok("edit_file", path="a.txt", insert_line=line, new_string="x\ny")
        assert project.bytes("a.txt") == after.encode()
    assert "has 2 lines" in project.error("edit_file", path="a.txt", insert_line=3, new_string="z")


def test_several_edits_are_made_all_or_none(project):
    project.put({"a.txt": "a b b\n"})
    edits = [{"old_string": "a", "new_string": "c"}, {"old_string": "b", "new_string": "d"}]
    assert "Edit 2 of 2: old_string matches 2 places" in project.error("edit_file", path="a.txt", edits=edits)
    assert (project.bytes("a.txt"), project.requests) == (b"a b b\n", [])
    edits[1]["replace_all"] = True
    assert project.ok("edit_file", path="a.txt", edits=edits).data["replacements"] == 3
    assert project.bytes("a.txt") == b"c d d\n"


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
    assert "hard link" in project.error("edit_file", path="a.txt", old_string="v1", new_string="v2")
    assert "read-only" in project.error("write_file", path="locked.txt", content="v2")
    assert "directory" in project.error("write_file", path="dir", content="v2")
    for path in ("new/", "new/.", "new/deep/.."):
        assert "directory" in project.error("write_file", path=path, content="v2")
    assert "not a directory" in project.error("write_file", path="a.txt/x", content="v2")
    assert (project.bytes("b.txt"), project.bytes("locked.txt"), project.requests) == (b"v1", b"v1", [])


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


def test_a_new_folder_is_shown_with_the_file_that_needs_it(project):
    project.put({"src/a": ""})
    assert "Made the folder src/new/" in project.ok("write_file", path="src/new/deep/b", content="x").output
    assert "folder" not in project.ok("write_file", path="src/new/c", content="x").output
    assert [request.changes[0].detail for request in project.requests] == ["makes the folder src/new/", ""]


def test_what_the_model_cannot_see_in_a_line_is_kept_or_named(project):
    project.put({"table": "  price\u00a0:\t1\nend\n", "nfd": "menu\u0308 = 1\n", "mac": "one\rtwo\r"})
    project.ok("edit_file", path="table", old_string="price : 1", new_string="price : 2")
    assert project.bytes("table").decode() == "  price\u00a0:\t2\nend\n"
    assert r'(NFD): "menu\u0308 = 1"' in project.error("edit_file", path="nfd", old_string="menü = 1", new_string="")
    assert r"end in a lone \r" in project.error("edit_file", path="mac", old_string="one\ntwo", new_string="")
