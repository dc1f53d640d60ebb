"""grep. Every test runs with ripgrep and with the GNU tools, and expects the same of both."""

import pytest

from sandbox.lanes.lane_files import Files
from sandbox.tools.search import programs

pytestmark = pytest.mark.usefixtures("engine")


def test_grep_options(project):
    project.put({"a.py": "one\nNeedle (x)\nthree\nfour\nfive\nneedle --gap\n", "sub/b.ts": "=needle été\r\nend"})
    for args, output in [
        ({"pattern": "needle"}, "a.py:6: needle --gap\nsub/b.ts:1: =needle été"),
        ({"pattern": "NEEDLE \\(", "case_insensitive": True}, "a.py:2: Needle (x)"),
        ({"pattern": "(x)", "literal": True}, "a.py:2: Needle (x)"),
        ({"pattern": "--gap"}, "a.py:6: needle --gap"),
        ({"pattern": "=n"}, "sub/b.ts:1: =needle été"),
        ({"pattern": r"e \w{3}$"}, "sub/b.ts:1: =needle été"),
        ({"pattern": "needle", "glob": "*.{ts,tsx}"}, "sub/b.ts:1: =needle été"),
        ({"pattern": "needle", "glob": "*.c, *.ts"}, "sub/b.ts:1: =needle été"),
        ({"pattern": "needle", "glob": "sub/*.ts", "path": "sub"}, "sub/b.ts:1: =needle été"),
        ({"pattern": "needle", "glob": "!sub"}, "a.py:6: needle --gap"),
        ({"pattern": "needle", "file_type": "python"}, "a.py:6: needle --gap"),
        ({"pattern": "three.f", "multiline": True}, "a.py:3: three\na.py:4: four"),
        ({"pattern": "four\\n", "multiline": True, "context_after": 1}, "a.py:4: four\na.py-5- five"),
        (
            {"pattern": "^end|one", "context": 1},
            "a.py:1: one\na.py-2- Needle (x)\n--\nsub/b.ts-1- =needle été\nsub/b.ts:2: end",
        ),
        ({"pattern": "four", "context_before": 1}, "a.py-3- three\na.py:4: four"),
        ({"pattern": "eedle", "output_mode": "files_with_matches"}, "a.py\nsub/b.ts"),
        ({"pattern": "eedle", "output_mode": "count"}, "a.py: 2\nsub/b.ts: 1\n[3 matching lines in all.]"),
    ]:
        assert project.ok("grep", **args).output == output, args


def test_no_pattern_reaches_a_shell(project):
    project.put({"a.txt": "$(echo hi); `x` --version\n"})
    for pattern in ("$(echo hi); `x`", "--version"):
        assert project.ok("grep", pattern=pattern, literal=True).data["total"] == 1


@pytest.mark.parametrize("keep", [programs.MAX_OUTPUT, 4000])
def test_one_file_cannot_crowd_out_the_rest(project, monkeypatch, keep):
    monkeypatch.setattr(programs, "MAX_OUTPUT", keep)
    project.put({"a.txt": "hit\n" * 500, "b.txt": "hit\n" * 2})
    result = project.ok("grep", pattern="hit")
    assert result.output.split("\n")[4:8] == ["a.txt:5: hit", "a.txt: +495 more", "b.txt:1: hit", "b.txt:2: hit"]
    assert (result.data["total"], result.data["truncated"]) == (502, True)
    assert 'grep(pattern="hit", path="a.txt", offset=5)' in result.output
    assert project.ok("grep", pattern="hit", path="a.txt", offset=5).data["matches"][-1]["line"] == 105


def test_grep_pages_joined_are_the_whole(project):
    project.put({f"{n:02}.txt": "hit\nrow\n" * 3 for n in range(20)})
    pages = list(project.pages("grep", pattern="hit", limit=7, context=2))
    assert [(m["path"], m["line"]) for page in pages for m in page.data["matches"]] == [
        (f"{n:02}.txt", line) for n in range(20) for line in (1, 3, 5)
    ]


def test_a_page_that_fills_up_goes_on_where_it_stopped(project):
    project.put({"a.txt": ("hit" + "w" * 280 + "\n") * 700})
    pages = list(project.pages("grep", pattern="hit", path="a.txt", limit=1000))
    assert len(pages) > 1
    assert [match["line"] for page in pages for match in page.data["matches"]] == list(range(1, 701))


def test_a_long_line_is_clipped_around_the_match(project):
    for lead in (0, 130, 260, 290, 50_000):
        project.put({"a.js": "first\n" + "é" * lead + "NEEDLE" + "€" * 9000 + "\n"})
        output = project.ok("grep", pattern="NEEDLE").output
        assert "é" * min(lead, 40) + "NEEDLE" + "€" * 20 in output
        assert len(output) < 400
        assert "\\x" not in output


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig"])
def test_many_long_lines_take_one_pass_over_their_file(project, monkeypatch, codec):
    rows = (f"{'x' * (900 + 40 * n)}<{n}>{'y' * (n % 2 * 500)}\r\n" + "short\n" * (n % 3) for n in range(150))
    project.put({"a.jsonl": "".join(rows).encode(codec)})
    passes, pieces = [], Files.pieces
    monkeypatch.setattr(Files, "pieces", lambda *args: passes.append(args) or pieces(*args))
    texts = [match["text"] for match in project.ok("grep", pattern="<", path="a.jsonl", limit=150).data["matches"]]
    endings = [f"<{n}>".ljust(200, "y") + " [...]" if n % 2 else f"<{n}>" for n in range(150)]
    assert texts[0].endswith("x" * 90 + "<0>")
    assert texts[1:] == ["[...] " + "x" * 100 + ending for ending in endings[1:]]
    assert len(passes) == 1


def test_binary_and_unreadable_files_are_skipped_and_counted(project):
    project.put({"a.bin": b"\0hit\n", "b.txt": "hit\n", "c.txt": b"hit caf\xe9\n", "z.bin": b"hit\0"})
    (project.root / "b.txt").chmod(0)
    for mode in ("content", "count", "files_with_matches"):
        assert project.ok("grep", pattern="hit", output_mode=mode).data["skipped"] == {"binary": 2, "unreadable": 1}
    assert project.ok("grep", pattern="hit").output == (
        "c.txt:1: hit caf\\xe9\n[Skipped 2 binary files that matched (a.bin, z.bin); 1 unreadable path (b.txt).]"
    )
    assert "1 binary file" in project.ok("grep", pattern="hit", path="a.bin").output


def test_no_match_suggests_files_whose_names_fit(project):
    project.put({"src/user_service.py": "pass\n"})
    assert "Files whose names fit: src/user_service.py" in project.ok("grep", pattern=r"\bUserService").output


def test_a_bad_regex_names_its_fault(project, engine):
    fault = {"ripgrep": "unclosed group", "gnu": "missing closing parenthesis"}[engine]
    assert fault in project.error("grep", pattern="f(x")
    assert "multiline=true" in project.error("grep", pattern="a\nb")


def test_no_pattern_hangs_the_call(project, monkeypatch):
    project.put({"a" * 200: "a" * 5000 + "!\n", ".gitignore": "*a" * 30 + "*b\n"})
    assert project.call("grep", pattern="(a+)+$").status in ("ok", "error")
    assert project.ok("glob", pattern="*a" * 30 + "*b").data["total"] == 0
    assert project.ok("directory_tree").data["entries"]
    assert "alternatives" in project.error("glob", pattern="{a,b}" * 40)
    monkeypatch.setattr(programs, "MAX_SECONDS", 1e-6)
    assert "was stopped" in project.error("grep", pattern="a")


def test_a_line_break_in_a_pattern_matches_crlf_too(project):
    project.put({"dos": "f(a)\r\nb\r\n", "unix": "f(a)\nb\n"})
    for args in ({"pattern": r"a\)\nb$"}, {"pattern": r"f[^\n]+\n+b"}, {"pattern": "(a)\nb", "literal": True}):
        output = project.ok("grep", multiline=True, **args).output
        assert output == "dos:1: f(a)\ndos:2: b\nunix:1: f(a)\nunix:2: b", args
