"""glob and grep. Every test runs with ripgrep and with the fallback, and expects the same of both."""

import pytest

from sandbox.lanes.lane_files import Files
from sandbox.tools.search import programs, scope, searcher

pytestmark = pytest.mark.usefixtures("engine")


def found(project, **args):
    """The files that glob gives, having checked that grep covers the same where it can be asked to."""
    files = project.ok("glob", pattern="**/*", **args).data["files"]
    assert project.ok("grep", pattern="", output_mode="files_with_matches", **args).data["files"] == files
    rows = project.ok("directory_tree", depth=20, **args).data["entries"]
    assert sorted(row["path"] for row in rows if row["kind"] == "file") == files
    return files


def test_glob_patterns(project):
    names = ["a.ts", "b.tsx", ".c.ts", "src/d.ts", "src/deep/e.ts", "src/f.py", "-g.py", "é:1.py", "new\nline.txt"]
    project.put(dict.fromkeys(names, ""))
    for pattern, files in {
        "*.ts": [".c.ts", "a.ts"],
        "**/*.{ts,tsx}": [".c.ts", "a.ts", "b.tsx", "src/d.ts", "src/deep/e.ts"],
        "./src/**": ["src/d.ts", "src/deep/e.ts", "src/f.py"],
        "{src,missing}/*.py": ["src/f.py"],
        "*/*/?.ts": ["src/deep/e.ts"],
        "src/": ["src/d.ts", "src/f.py"],
        "*/": ["src/d.ts", "src/f.py"],
        "**/deep/": ["src/deep/e.ts"],
        "-*": ["-g.py"],
        "?:1.py": ["é:1.py"],
        "*.txt": ["new\\x0aline.txt"],
        f"{project.root}/src/[a-d].*": ["src/d.ts"],
    }.items():
        assert project.ok("glob", pattern=pattern).data["files"] == files, pattern
    assert project.ok("glob", patterns=["*.py", "**/f.*", "f.py"], path="src").output == "src/f.py"
    assert "**/e.ts would find some, such as src/deep/e.ts" in project.ok("glob", pattern="e.ts").output
    assert "Did you mean src?" in project.error("glob", pattern="*", path="srcs")


@pytest.mark.parametrize("stretch", [1, scope.MAX_FOLDERS_PER_STEP])
def test_glob_lists_links_to_files_by_the_same_rules_and_follows_no_link_to_a_folder(project, monkeypatch, stretch):
    monkeypatch.setattr(scope, "MAX_FOLDERS_PER_STEP", stretch)
    project.put({"a.md": "", ".gitignore": "gen\n", "sub/.gitignore": "no.md\n"})
    listed = ["b.md", "gen/tracked.md", "only/links/c.md", "sub/d.md"]
    for name in [*listed, "e.txt", "gen/deep/f.md", "node_modules/g.md", "sub/no.md"]:
        (project.root / name).parent.mkdir(parents=True, exist_ok=True)
        (project.root / name).symlink_to(project.root / "a.md")
    for name, target in {"folder.md": "sub", "sub/up": "..", "sub/broken.md": "gone"}.items():
        (project.root / name).symlink_to(target)
    project.git("init")
    project.git("add", "--force", "gen/tracked.md")
    assert project.ok("glob", pattern="**/*.md").data["files"] == sorted([*listed, "a.md", "sub/broken.md"])
    assert project.ok("glob", pattern="*.md").output.startswith("a.md\nb.md\n[Subfolders hold 4 more.")
    assert project.ok("glob", pattern="only/*/*").output == "only/links/c.md"
    assert project.ok("glob", pattern="**/*.md", include_ignored=True).data["total"] == 9


def test_a_hint_that_takes_too_long_does_not_fail_the_call(project, monkeypatch):
    monkeypatch.setattr(searcher, "MAX_HINT_SECONDS", 1e-6)
    project.put({"a.py": "", "src/thing.py": ""})
    assert project.ok("glob", pattern="*.py").output == "a.py"
    assert project.ok("glob", pattern="thing.py").output.startswith("No files match. ")
    assert "names fit" not in project.ok("grep", pattern="thing").output


def test_brackets_are_a_name_where_one_exists(project):
    project.put(dict.fromkeys(["app/[id]/a.ts", "app/i/a.ts", "app/[[...rest]]/a.ts", "app/[user-id]/a.js"], "x"))
    for pattern, file in {
        "app/[id]/*.[jt]s": "app/[id]/a.ts",
        "**/[[...rest]]/*": "app/[[...rest]]/a.ts",
        "app/[user-id]/a.js": "app/[user-id]/a.js",
        "app/[hi]/*": "app/i/a.ts",
    }.items():
        assert project.ok("glob", pattern=pattern).output == file
    assert project.ok("grep", pattern="x", glob="app/[user-id]/*").output == "app/[user-id]/a.js:1: x"


def test_glob_pages_joined_are_the_whole(project):
    names = sorted(f"d{n % 7}/f{n}.txt" for n in range(250))
    project.put(dict.fromkeys(names, ""))
    pages = list(project.pages("glob", pattern="**/*.txt"))
    assert [name for page in pages for name in page.data["files"]] == names
    assert [(page.data["total"], page.data["truncated"]) for page in pages] == [(250, True), (250, True), (250, False)]
    assert pages[0].output.endswith('of 250 files, truncated. Next: glob(pattern="**/*.txt", offset=100)]')


def test_ignored_files_and_bulky_folders_are_skipped_even_outside_git(project):
    kept = [".dot/a", ".gitignore", "keep.log", "src/.gitignore", "src/a", "src/build", "src/top"]
    skipped = ["a.log", "top", "src/gen/a", "src/b.tmp", "node_modules/p/a", "src/dist/a", ".venv/a", ".git/HEAD"]
    project.put(dict.fromkeys(kept + skipped, "x\n"))
    project.put({".gitignore": "*.log\r\n!keep.log\r\n/top\r\n/src/gen/\r\n", "src/.gitignore": "*.tmp  \n"})
    assert found(project) == kept
    assert found(project, path="src") == kept[3:]
    assert found(project, include_ignored=True) == sorted(kept + skipped)
    assert "include_ignored" in project.ok("glob", pattern="**/*.tmp").output
    assert "include_ignored" in project.ok("grep", pattern="absent").output


def test_a_folder_that_the_call_names_is_not_skipped(project):
    names = ["node_modules/p/dist/a.js", "gen/a.js", "logs/a.js", "pkg/dist/a.js", "pkg/target/a.js", "a.log"]
    project.put(dict.fromkeys(names, "x\n") | {".gitignore": "gen\nlogs/*\n*.log\ntarget/\nnode_modules\n"})
    for name in names[:5]:
        folder = name.rpartition("/dist")[0] if name.startswith("node") else name.rpartition("/")[0]
        assert found(project, path=folder) == [name]
        assert project.ok("glob", pattern=f"{folder}/**/*.js").output == name
        assert project.ok("grep", pattern="x", glob=f"{folder}/**").output == f"{name}:1: x"
    assert project.ok("glob", pattern="**/dist/*.js").output == "pkg/dist/a.js"
    assert project.ok("glob", pattern="*/target/*.js").output == "pkg/target/a.js"
    assert project.ok("glob", pattern="a.log").output == "a.log"
    assert project.ok("grep", pattern="x", path="a.log").output == "a.log:1: x"


def test_what_git_tracks_is_not_skipped(project):
    project.put(dict.fromkeys(["src/[x]/build/a", "dist/a", "dist/gone", "a.log"], "x\n"))
    project.git("init")
    project.git("add", ".")
    project.put(dict.fromkeys(["src/[x]/build/new", "build/a", "dist/new", "b.log"], "x\n"))
    project.put({".gitignore": "dist\n*.log\n"})
    (project.root / "dist/gone").unlink()
    assert found(project) == [".gitignore", "a.log", "dist/a", "src/[x]/build/a", "src/[x]/build/new"]
    project.git("add", "build")
    assert "build/a" in found(project)
    assert project.ok("grep", pattern="x", glob="*.log").output == "a.log:1: x"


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


def test_what_submodules_and_inner_repositories_track_is_not_skipped(project):
    tracked = ["a/build/t", "a/k.log", "a/lib/.gitignore", "a/lib/build/t", "a/lib/k.tmp", "a/lib/s.log", "a/out/t"]
    project.put(dict.fromkeys([*tracked, "a/away/sub/t"], "x\n") | {"a/lib/.gitignore": "x\n*.tmp\n"})
    for folder in ("a/lib", "a/out", "a/away/sub", "a"):
        project.git("init", folder)
        project.git("-C", folder, "add", "--force", ".")
        project.git("-C", folder, "-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "first")
    project.put(dict.fromkeys(["a/new.log", "a/lib/new.tmp", "a/lib/dist/new"], "x\n"))
    project.put({"a/.gitignore": "x\n*.log\naway/\n"})
    expected = sorted([*tracked, "a/.gitignore", "a/away/sub/t"])
    assert found(project) == expected
    assert project.ok("glob", pattern="a/lib/**/t").data["files"] == ["a/lib/build/t"]


def test_a_gitignore_counts_however_it_was_saved(project):
    for rules in ("\ufeff*.log\r\n", "# caf\udce9\n*.log\n"):
        project.put({".gitignore": rules, "a.txt": "x\n", "a.log": "x\n", "sub/b.log": "x\n"})
        assert project.ok("glob", pattern="**/*").data["files"] == [".gitignore", "a.txt"]
        assert project.ok("grep", pattern="x").output == "a.txt:1: x"


def test_a_line_break_in_a_pattern_matches_crlf_too(project):
    project.put({"dos": "f(a)\r\nb\r\n", "unix": "f(a)\nb\n"})
    for args in ({"pattern": r"a\)\nb$"}, {"pattern": r"f[^\n]+\n+b"}, {"pattern": "(a)\nb", "literal": True}):
        output = project.ok("grep", multiline=True, **args).output
        assert output == "dos:1: f(a)\ndos:2: b\nunix:1: f(a)\nunix:2: b", args


def test_glob_finds_names_as_macos_writes_them_and_owns_up_to_deeper_files(project):
    project.put(dict.fromkeys(["menu\u0308.txt", "Shot 9\u202fAM.png", "setup.py", "src/a.py", "src/b.py"], ""))
    assert project.ok("glob", pattern="men\u00fc*").data["total"] == 1
    assert project.ok("glob", pattern="Shot * AM.png").data["total"] == 1
    assert project.ok("glob", pattern="*.py").output == (
        "setup.py\n[Subfolders hold 2 more. To match those too, use **/*.py]"
    )
    assert project.ok("glob", pattern="*.py", path="src").output == "src/a.py\nsrc/b.py"
