"""glob. Every test runs with ripgrep and with the GNU tools, and expects the same of both."""

import pytest

from sandbox.tools.search import scope, searcher

pytestmark = pytest.mark.usefixtures("engine")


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


@pytest.mark.parametrize("step", [1, scope.MAX_FOLDERS_PER_STEP])
def test_glob_lists_links_to_files_by_the_same_rules_and_follows_no_link_to_a_folder(project, monkeypatch, step):
    monkeypatch.setattr(scope, "MAX_FOLDERS_PER_STEP", step)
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


def test_glob_finds_names_as_macos_writes_them_and_mentions_deeper_files(project):
    project.put(dict.fromkeys(["menu\u0308.txt", "Shot 9\u202fAM.png", "setup.py", "src/a.py", "src/b.py"], ""))
    assert project.ok("glob", pattern="men\u00fc*").data["total"] == 1
    assert project.ok("glob", pattern="Shot * AM.png").data["total"] == 1
    assert project.ok("glob", pattern="*.py").output == (
        "setup.py\n[Subfolders hold 2 more. To match those too, use **/*.py]"
    )
    assert project.ok("glob", pattern="*.py", path="src").output == "src/a.py\nsrc/b.py"
