"""Build output and installed packages get a line for their folder, and nothing else can pass for them."""

import pytest

from sandbox.summary import summarise

PROJECT = (
    "git init -q; mkdir src notes; echo code > src/a.c; echo mine > notes/n; "
    r"printf '/build/\nnotes/\ngen/\n*.o\nlocal.py\nprog\nout/*\n!out/.keep\n' > .gitignore; "
    "mkdir out; echo kept > out/.keep; git add .; git commit -qm first"
)
NODE_PACKAGE = (
    """p() { mkdir -p node_modules/$1; echo "{\\"version\\": \\"$2\\"}" > node_modules/$1/package.json; }; """
)
LOCK = r"""l() { printf '[[package]]\nname = "%s"\nversion = "%s"\n\n' "$@" > Cargo.lock; }; """


@pytest.fixture
def summary_of(project, home):
    def run(script, before=":"):
        project.sh(f"{PROJECT}; {before}")
        return summarise(project.hold(script).changes)

    return run


@pytest.mark.parametrize(
    ("before", "script", "expected"),
    [
        (":", "mkdir -p build/x; echo a > build/x/a", "build/ (build output: 2 created)"),
        ("mkdir build; echo 1 > build/log", "echo 22 > build/log", "build/ (build output: 1 modified)"),
        ("mkdir build; echo 1 > build/log", "rm -r build", "build/ (build output: deleted, with 1 entry in it)"),
        (":", "echo a > out/a; mkdir out/d; echo b > out/d/b", "out/ (build output: 3 created)"),
        (":", "mkdir gen; echo a > gen/a", "gen/ (build output: 2 created)"),
        (":", "mkdir target; touch target/CACHEDIR.TAG target/a", "target/ (build output: 3 created)"),
        (":", "echo o > src/a.o; cp /bin/true prog", "prog, src/a.o (build output: 2 created)"),
        ("echo mine/ > .git/info/exclude", "mkdir mine; echo a > mine/a", "mine/ (build output: 2 created)"),
    ],
)
def test_build_output_is_one_line_with_no_diff(summary_of, before, script, expected):
    summary = summary_of(script, before)
    assert summary.lines() == [expected]
    assert not any(change.diff or change.discards for change in summary.folders[0].changes)


@pytest.mark.parametrize(
    ("script", "path"),
    [
        ("echo marker >> notes/n", "notes/n"),
        ("echo marker > local.py", "local.py"),
        ("echo marker > out/.keep", "out/.keep"),
        ("echo src >> .gitignore; echo marker > src/b.c", "src/b.c"),
        ("touch src/pyvenv.cfg src/CACHEDIR.TAG; echo marker > src/b.c", "src/b.c"),
        ("mkdir lib; echo '*' > lib/.gitignore; echo marker > lib/b.c", "lib/b.c"),
        ("mkdir -p build/.vscode; echo marker > build/.vscode/tasks.json", "build/.vscode/tasks.json"),
    ],
)
def test_anything_else_keeps_its_diff(summary_of, script, path):
    assert "+marker\n" in next(change.diff for change in summary_of(script).files if change.path == path)


def test_an_ignored_folder_of_someones_own_is_deleted_like_any_other(summary_of):
    assert summary_of("rm -r notes").lines() == ["deleted notes/, deleted notes/n"]


def test_a_virtualenv_raises_no_alarm_for_its_python_but_does_for_another_link(summary_of):
    summary = summary_of("/usr/bin/python3 -m venv --without-pip env; ln -s /etc/passwd env/bin/python9")
    assert [(change.path, change.points_outside) for change in summary.files] == [("env/bin/python9", True)]
    assert summary.choices == ("env/bin/python9", "env")
    assert "env/bin/python" in [change.path for change in summary.folders[0].changes]


def test_an_install_names_its_packages_and_what_else_it_touched(summary_of):
    before = NODE_PACKAGE + "p old 1.0.0; p up 1.0.0; p same 2.0.0; echo {} > package-lock.json"
    script = (
        NODE_PACKAGE + "rm -r node_modules/old; p up 1.10.0; p @s/new 3.1.4; echo >> node_modules/same/package.json"
    )
    assert summary_of(f"{script}; echo >> package-lock.json; echo x >> src/a.c", before).lines() == [
        "node_modules/ (dependencies: added @s/new 3.1.4; changed up 1.0.0 -> 1.10.0; removed old 1.0.0)",
        "modified package-lock.json",
        "outside dependency folders and lock files: modified src/a.c",
    ]


def test_pythons_packages_are_named_by_their_metadata(summary_of):
    place = "v/lib/python3.11/site-packages/typing_extensions-4.1.0.dist-info"
    summary = summary_of(f"mkdir -p {place}; touch {place}/METADATA", "mkdir v; touch v/pyvenv.cfg")
    assert summary.lines() == ["v/ (dependencies: added typing_extensions 4.1.0)"]


def test_a_lock_file_names_packages_that_are_kept_outside_the_workspace(summary_of):
    summary = summary_of(LOCK + "l itoa 1.0.11 ryu 1.0.0", LOCK + "l itoa 1.0.1")
    assert summary.lines() == ["modified Cargo.lock (added ryu 1.0.0; changed itoa 1.0.1 -> 1.0.11)"]
