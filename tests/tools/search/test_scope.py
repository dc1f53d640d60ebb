"""What glob, grep and directory_tree skip. Every test expects the same of ripgrep and of the GNU tools."""

import pytest

pytestmark = pytest.mark.usefixtures("engine")


def found(project, **args):
    """The files that glob gives, having checked that grep covers the same where it can be asked to."""
    files = project.ok("glob", pattern="**/*", **args).data["files"]
    assert project.ok("grep", pattern="", output_mode="files_with_matches", **args).data["files"] == files
    rows = project.ok("directory_tree", depth=20, **args).data["entries"]
    assert sorted(row["path"] for row in rows if row["kind"] == "file") == files
    return files


def test_ignored_files_and_generated_folders_are_skipped_even_outside_git(project):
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
