import random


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
    assert "-000000000200000\n+new\n" in project.person.asked[0].changes[0].diff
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
    assert (project.bytes("a.txt"), project.person.asked) == (b"a b b\n", [])
    edits[1]["replace_all"] = True
    assert project.ok("edit_file", path="a.txt", edits=edits).data["replacements"] == 3
    assert project.bytes("a.txt") == b"c d d\n"


def test_what_the_model_cannot_see_in_a_line_is_kept_or_named(project):
    project.put({"table": "  price\u00a0:\t1\nend\n", "nfd": "menu\u0308 = 1\n", "mac": "one\rtwo\r"})
    project.ok("edit_file", path="table", old_string="price : 1", new_string="price : 2")
    assert project.bytes("table").decode() == "  price\u00a0:\t2\nend\n"
    assert r'(NFD): "menu\u0308 = 1"' in project.error("edit_file", path="nfd", old_string="menü = 1", new_string="")
    assert r"end in a lone \r" in project.error("edit_file", path="mac", old_string="one\ntwo", new_string="")
