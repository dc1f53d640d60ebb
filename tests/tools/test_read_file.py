import base64
import codecs
import os
import random

import pytest

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(20)


def test_a_page_has_numbers_the_total_and_the_next_call(project):
    project.put({"a.txt": "".join(f"row {n}\n" for n in range(1, 2501))})
    assert project.ok("read_file", path="a.txt", offset=9, limit=2).output == (
        '     9\trow 9\n    10\trow 10\n[Lines 9-10 of 2500. Next: read_file(path="a.txt", offset=11, limit=2)]'
    )
    assert project.ok("read_file", path="a.txt").data["next"] == {"path": "a.txt", "offset": 2001}
    assert "has 2,500 lines" in project.error("read_file", path="a.txt", offset=2501)


def test_only_a_newline_ends_a_line(project):
    project.put({"a.txt": "a\fb\rc\u2028d\x85e\nneedle\n"})
    assert project.ok("read_file", path="a.txt", offset=2).output.startswith("     2\tneedle")
    assert project.ok("grep", pattern="needle").output == "a.txt:2: needle"


def test_a_bom_names_the_encoding_and_is_not_shown(project):
    for codec in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        project.put({"a.txt": "\ufeffid=é\r\n\u0a05\u4e00\r\nend".encode(codec), "empty.txt": "\ufeff".encode(codec)})
        assert project.ok("read_file", path="a.txt").output.startswith(
            "     1\tid=é\n     2\t\u0a05\u4e00\n     3\tend\n["
        )
        assert project.ok("read_file", path="a.txt", offset=3).data["content"] == "end"
        assert "empty" in project.ok("read_file", path="empty.txt").output


def test_bytes_that_are_not_utf8_are_spelled_out(project):
    project.put({"a.pas": b"caf\xe9\n"})
    assert project.ok("read_file", path="a.pas").output == (
        "     1\tcaf\\xe9\n[Lines 1-1 of 1 (not UTF-8: other bytes are shown as \\xNN).]"
    )


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_pages_joined_are_the_whole(project, codec):
    chance = random.Random(codec)
    for _ in range(12):
        widths = chance.choices([0, 1, 30, 1999, 2000, 2001, 45_000, 200_000], [9, 9, 9, 1, 1, 1, 1, 0.3], k=20)
        lines = ["".join(chance.choices("ab \té€😀\f", k=width)) + chance.choice(["\n", "\r\n"]) for width in widths]
        text = "".join(lines) + chance.choice(["", "last"])
        project.put({"a.txt": text.encode(codec)})
        joined = ""
        for page in project.pages("read_file", path="a.txt", limit=chance.choice([1, 3, 2000])):
            rows = page.data["content"].split("\n")
            for rest in page.data["clipped"]:
                row = rest["offset"] - page.data["start_line"]
                last = row == len(rows) - 1
                while rest:
                    piece = project.ok("read_file", **rest).data
                    rows[row] += piece["content"] if last else piece["content"].removesuffix("\n")
                    rest = next(iter(piece["clipped"]), None)
            joined += "\n".join(rows)
        assert joined == text


def test_a_long_line_is_clipped_and_shows_its_end_and_the_way_to_its_rest(project):
    project.put({"a.json": "x" * 30_000 + "TAIL\nnext\n"})
    output = project.ok("read_file", path="a.json").output
    assert len(output) < 2500
    assert 'read_file(path="a.json", offset=1, byte_offset=2000)' in output
    assert "xTAIL\n     2\tnext" in output
    assert "has 30,004 bytes" in project.error("read_file", path="a.json", byte_offset=40_000)


def test_a_huge_file_gives_its_size_and_any_of_its_lines(project):
    project.put({"big.log": b"".join(b"%019d\n" % n for n in range(1, 600_001))})
    first = project.ok("read_file", path="big.log", limit=1)
    assert "of a file of 11.4 MiB" in first.output
    assert first.data["total_lines"] is None
    last = project.ok("read_file", path="big.log", offset=600_000)
    assert (int(last.data["content"]), last.data["next"]) == (600_000, None)


def test_one_unreadable_file_does_not_fail_the_others(project):
    project.put({"a.txt": "alpha\n", ".env": "KEY=marker\n", "b.txt": "beta\n"})
    result = project.ok("read_file", paths=["a.txt", "gone.txt", ".env", ".", "b.txt"])
    assert [file.get("content") for file in result.data["files"]] == ["alpha\n", None, None, None, "beta\n"]
    assert "hidden" in result.data["files"][2]["error"]
    assert "marker" not in result.output
    assert project.call("read_file", paths=["gone.txt", "lost.txt"]).status == "error"


def test_several_files_share_one_budget_and_the_rest_can_be_asked_for(project):
    names = [f"{n}.txt" for n in range(5)]
    project.put(dict.fromkeys(names, ("y" * 99 + "\n") * 700))
    pages = list(project.pages("read_file", paths=names))
    assert len(pages) > 1
    assert [file["path"] for page in pages for file in page.data["files"]] == names


def test_an_image_comes_back_as_an_image_whatever_its_name(project):
    project.put({"shot.jpg": PNG, "words.png": "just text\n", "big.png": PNG + bytes(6 << 20)})
    [image] = project.ok("read_file", path="shot.jpg").images
    assert (image.mime_type, image.data) == ("image/png", PNG)
    assert "just text" in project.ok("read_file", path="words.png").output
    assert not project.ok("read_file", path="big.png").images


def test_other_binary_files_give_their_type_and_size(project):
    project.put({"a.pdf": b"%PDF-1.7\nno nul here", "blob": bytes(2048)})
    assert "application/pdf, 20 bytes" in project.ok("read_file", path="a.pdf").output
    assert project.ok("read_file", path="blob").output == (
        "blob is a binary file (application/octet-stream, 2 KiB), so it is not shown."
    )


def test_reading_an_unchanged_file_again_says_so_and_still_returns_it(project):
    project.put({"a.txt": "one\n"})
    assert "unchanged" not in project.ok("read_file", path="a.txt").output
    again = project.ok("read_file", path="a.txt").output
    assert "unchanged" in again
    assert "\tone" in again
    project.put({"a.txt": "two\n"})
    assert "unchanged" not in project.ok("read_file", path="a.txt").output


@pytest.mark.parametrize(
    ("real", "typed"),
    [
        ("Photo 1.02\u202fPM.txt", "Photo 1.02 PM.txt"),
        ("re\u0301sume\u0301/cv.txt", "résumé/cv.txt"),
        ("é.txt", "e\u0301.txt"),
        ("设计v2文档.md", "设计 v2 文档.md"),
        ("caf\udce9.txt", "caf\\xe9.txt"),
    ],
)
def test_one_look_alike_is_accepted_and_named(project, real, typed):
    project.put({real: "inside\n"})
    result = project.ok("read_file", path=typed)
    assert "look-alike" in result.output
    assert result.data["content"] == "inside\n"
    project.ok("edit_file", path=typed, old_string="inside", new_string="edited")
    project.ok("write_file", path=typed, content="written\n")
    assert project.bytes(real) == b"written\n"
    assert len(os.listdir(project.root)) == 1


def test_the_exact_name_wins_and_two_look_alikes_are_only_suggested(project):
    project.put({"a\u202fb.txt": "narrow", "a\u00a0b.txt": "wide"})
    assert "Did you mean" in project.error("read_file", path="a b.txt")
    project.put({"a b.txt": "exact"})
    assert project.ok("read_file", path="a b.txt").data["content"] == "exact"


def test_near_names_are_suggested(project):
    project.put({"source/parser.py": "", "README.md": ""})
    assert "Did you mean source/parser.py?" in project.error("read_file", path="source/praser.py")
    assert "Did you mean source/parser.py?" in project.error("read_file", path="sources/parser.py")
    assert "Did you mean README.md?" in project.error("read_file", path="readme.txt")
    assert project.call("read_file", path="nothing").data == {"errno": "ENOENT"}


def test_search_shows_the_matching_parts_and_can_go_on(project, engine):
    project.put({"a.txt": "".join(f"{'hit' if n in (10, 40) else 'row'} {n}\n" for n in range(1, 51))})
    assert project.ok("read_file", path="a.txt", search="^hit", context_lines=1).output == (
        "     9\trow 9\n    10\thit 10\n    11\trow 11\n--\n    39\trow 39\n    40\thit 40\n    41\trow 41\n"
        "[2 matching lines in the file.]"
    )
    assert project.ok("read_file", path="a.txt", search="hit").output.count("\t") == 22
    pages = list(project.pages("read_file", path="a.txt", search="hit", limit=4))
    assert [line for page in pages for line in page.data["match_lines"]] == [10, 40]
    assert sum(page.output.count("\t") for page in pages) == 22
    assert "pattern" in project.error("read_file", path="a.txt", search="(")


def test_outline_lists_definitions_with_their_lines(project):
    source = "class A:\r\n    def f(self):\r\n        pass\r\n\r\ndef g(x): ...\r\n"
    project.put({"a.py": codecs.BOM_UTF8 + source.encode(), "notes.xyz": "words"})
    assert project.ok("read_file", path="a.py", outline=True).output == (
        "     1\tclass A:  [to line 3]\n     2\t  def f(self):  [to line 3]\n     5\tdef g(x): ...  [to line 5]\n"
        "[Outline of 5 lines.]"
    )
    pages = project.pages("read_file", path="a.py", outline=True, limit=2)
    assert [found["name"] for page in pages for found in page.data["outline"]] == ["A", "f", "g"]
    assert "use search" in project.error("read_file", path="notes.xyz", outline=True)


def test_base64_carries_any_bytes_both_ways(project):
    data = random.Random(1).randbytes(3 << 20)
    project.ok("write_file", path="blob", content=base64.b64encode(data).decode(), encoding="base64")
    assert project.bytes("blob") == data
    result = project.ok("read_file", path="blob", encoding="base64")
    assert base64.b64decode(result.data["content"]) == data
    assert len(result.output) < 100
    assert "not base64" in project.error("write_file", path="blob", content="no!", encoding="base64")
    os.truncate(project.root / "blob", (100 << 20) + 1)
    assert project.call("read_file", path="blob", encoding="base64").data == {"errno": "EFBIG"}


def test_paths_start_from_the_working_directory(project):
    project.put({"sub/a.txt": "inner\n"})
    project.ok("bash", command="cd sub")
    assert project.ok("read_file", path="a.txt").data["content"] == "inner\n"
    assert project.ok("glob", pattern="*").output == "a.txt"
