import os


def test_write_file_makes_folders_and_reports_what_it_did(project):
    assert project.ok("write_file", path="a/b/c.txt", content="one\ntwo\n").output == (
        "Created a/b/c.txt (8 bytes, 2 lines added, 0 removed).\n[Made the folder a/]"
    )
    assert project.ok("write_file", path="a/b/c.txt", content="one\n2\n3\n").output == (
        "a/b/c.txt was overwritten (8 bytes, 2 lines added, 1 removed)."
    )
    assert project.bytes("a/b/c.txt") == b"one\n2\n3\n"
    assert [change.diff for change in project.person.asked[1].changes] == ["@@ -1,2 +1,3 @@\n one\n-two\n+2\n+3\n"]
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


def test_a_new_folder_is_shown_with_the_file_that_needs_it(project):
    project.put({"src/a": ""})
    assert "Made the folder src/new/" in project.ok("write_file", path="src/new/deep/b", content="x").output
    assert "folder" not in project.ok("write_file", path="src/new/c", content="x").output
    assert [request.changes[0].detail for request in project.person.asked] == ["makes the folder src/new/", ""]
