import os

import pytest

from sandbox.errors import ChangeError
from sandbox.workspace.changes import describe, scan
from tests.workspace.changes.overlays import OverlayProject, snapshot, summary

TREE = "mkdir -p d/e; echo one > a; echo two > d/b; echo three > d/e/c; ln -s a l"
GIT = "git init -q {0} .; git add -A; git -c user.name=t -c user.email=t@example.com commit -qm first"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo more >> a", ["modified a"]),
        ("echo ONE > a", ["modified a"]),
        ("rm a", ["deleted a"]),
        ("mv a z", ["deleted a", "created z"]),
        ("chmod +x a; chmod 700 d", ["mode a", "mode d/"]),
        ("chmod 750 .", ["mode ./"]),
        ("ln -sfn d l; ln -s a m", ["link l", "link m"]),
        ("mkdir -p x/y empty; touch x/y/z", ["created empty/", "created x/", "created x/y/z"]),
        ("rm -r d", ["deleted d/", "deleted d/b", "deleted d/e/", "deleted d/e/c"]),
        ("rm -r d; mkdir d; echo two > d/b; touch d/n", ["deleted d/e/", "deleted d/e/c", "created d/n"]),
        ("rm -r d; mkdir -p d/e", ["deleted d/b", "deleted d/e/c"]),
        ("rm a; mkdir a; touch a/x", ["deleted a", "created a/", "created a/x"]),
        ("rm -r d/e; touch d/e", ["deleted d/e/", "created d/e", "deleted d/e/c"]),
        ("rm -r d/e; ln -s .. d/e", ["deleted d/e/", "link d/e", "deleted d/e/c"]),
        ("touch $'new\\nline' $'\\xff' -- -rf", ["created -rf", "created new\nline", "created \udcff"]),
        ("touch $(printf %0255d 0)", ["created " + "0" * 255]),
    ],
)
def test_each_kind_of_change_is_listed_applied_and_undone(project, tmp_path, script, expected):
    project.sh(TREE + f"; cp -a . {tmp_path}/twin; cd {tmp_path}/twin; {script}")
    before = snapshot(project.workspace, times=True)
    held = project.hold(script)
    assert summary(held.changes) == expected
    assert snapshot(project.workspace, times=True) == before
    held.apply()
    assert snapshot(project.workspace) == snapshot(tmp_path / "twin")
    project.store.undo()
    assert snapshot(project.workspace, times=True) == before


@pytest.mark.parametrize(
    "script",
    ["cat a", ": >> a", "touch d/tmp; rm d/tmp", "chmod 644 a", "ln -sfn a l", "mv d x; mv x d", "sed -i s/x/y/ a"],
)
def test_what_ends_up_the_same_is_no_change(project, script):
    project.sh(TREE)
    assert project.hold(script) is None


def test_changes_carry_diffs_and_details(project):
    project.sh(TREE)
    held = project.hold("echo uno > a; chmod 755 a; rm d/b; head -c 2048 /dev/zero > bin; ln -sfn d l")
    assert [(change.path, change.diff, change.detail) for change in held.changes] == [
        ("a", "@@ -1 +1 @@\n-one\n+uno\n", "0644 -> 0755"),
        ("bin", "", "binary, 2 KiB"),
        ("d/b", "@@ -1 +0,0 @@\n-two\n", ""),
        ("l", "", "-> d (was a)"),
    ]


def test_links_are_followed_as_they_will_be_to_see_if_they_lead_outside(project, tmp_path):
    project.sh(f"mkdir d; ln -s {tmp_path} old")
    held = project.hold(
        "ln -s .. d/top; ln -s d/top/.. sly; ln -s old/x through; ln -s ../.. d/out; "
        "ln -s $PWD/d absolute; ln -s loop loop; ln -s missing dangling"
    )
    assert {change.path for change in held.changes if change.points_outside} == {"sly", "through", "d/out"}


def test_caches_are_no_change(project):
    project.sh("mkdir -p p/__pycache__; echo old > p/__pycache__/m.pyc")
    caches = "mkdir -p .pytest_cache/v; touch .pytest_cache/v/x; echo new > p/__pycache__/m.pyc"
    assert project.hold(caches) is None
    assert project.notes == ()
    assert project.hold("rm -r p/__pycache__") is None
    assert "still there: p/__pycache__" in project.notes[0]
    assert summary(project.apply(caches + "; touch p/real").changes) == ["created p/real"]
    assert not (project.workspace / ".pytest_cache").exists()


def test_the_policy_can_add_caches(workspace):
    assert OverlayProject(workspace, "caches: [.tox]").hold("mkdir .tox; touch .tox/log") is None


def test_a_cache_hides_neither_tracked_files_nor_gits_own_nor_what_was_moved_into_it(project):
    project.sh("mkdir .hypothesis; echo kept > .hypothesis/example; echo work > a; " + GIT.format(""))
    held = project.hold(
        "echo x >> .hypothesis/example; touch .hypothesis/new; git branch __pycache__; "
        "rm -r .git/logs/refs/heads/__pycache__; mkdir __pycache__; mv a __pycache__"
    )
    assert summary(held.changes) == [
        "modified .hypothesis/example",
        "created __pycache__/",
        "created __pycache__/a",
        "deleted a",
        "created .git/refs/heads/__pycache__",
    ]


@pytest.mark.parametrize(
    "script",
    [
        "mv pkg lib",
        "mv pkg lib; echo edited >> lib/.hypothesis/tracked",
        "mv pkg x; mv x pkg; touch new",
        "mv pkg x; mv other pkg; mv x other",
        "mv pkg/.hypothesis/tracked pkg/.hypothesis/renamed",
        "mkdir .mypy_cache; mv pkg/code .mypy_cache/renamed",
        "git checkout -q pkg/.hypothesis/missing",
        "mkdir .mypy_cache; echo new > .mypy_cache/staged; git add -f .mypy_cache",
    ],
)
def test_what_is_tracked_or_only_moved_is_no_cache(project, tmp_path, script):
    project.sh("mkdir -p pkg/.hypothesis; echo 1 | tee pkg/code pkg/.hypothesis/{tracked,missing}; " + GIT.format(""))
    project.sh(
        "rm pkg/.hypothesis/missing; echo uncommitted >> pkg/.hypothesis/tracked; mkdir -p {pkg,other}/.ruff_cache/d; "
        "echo mine > pkg/.ruff_cache/d/notes; echo also > other/.ruff_cache/d/more; touch pkg/.ruff_cache/empty; "
        f"ln -s d pkg/.ruff_cache/link; cp -a . {tmp_path}/twin; cd {tmp_path}/twin; {script}"
    )
    before = snapshot(project.workspace / "pkg")
    project.apply(f"{script}; mkdir -p __pycache__/d; echo 1 > __pycache__/d/fresh; touch __pycache__/fresh")
    found, wanted = (
        {path: facts for path, facts in snapshot(root).items() if not path.startswith(".git")}
        for root in (project.workspace, tmp_path / "twin")
    )
    assert found == wanted
    assert project.notes == ()
    project.store.undo()
    assert snapshot(project.workspace / "pkg") == before


def test_caches_do_not_keep_a_folder_from_being_deleted(project):
    project.sh("mkdir -p p/__pycache__ p/q; touch p/m.py p/__pycache__/m.pyc")
    held = project.hold("rm -r p")
    assert "deleted p/__pycache__/m.pyc" in summary(held.changes)
    project.sh("echo new > p/__pycache__/m.pyc; touch p/__pycache__/n.pyc; mkdir p/q/__pycache__")
    held.apply()
    assert os.listdir(project.workspace) == []


@pytest.mark.parametrize("setup", ["", "git update-index --index-version 4", "git add -N later"])
@pytest.mark.parametrize("objects", ["sha1", "sha256"])
def test_refreshing_gits_index_is_no_change_but_staging_is(project, setup, objects):
    project.sh(f"{TREE}; {GIT.format('--object-format=' + objects)}; touch later; {setup}")
    project.sh("touch -d 2001-01-01 a d/b")
    view = project.view("git status >/dev/null")
    assert os.path.exists(view.upper + "/.git/index")
    assert project.hold(view) is None
    for script in ("git rm -q --cached a", "git update-index --chmod=+x a", "git update-index --skip-worktree a"):
        (change,) = project.hold(script).changes
        assert change.path == ".git/index"
        assert change.detail == ("staged the removal of a" if "rm" in script else "staged a new mode or flag for a")
    for script in ("echo junk >> .git/index", "rm .git/index", "chmod 600 .git/index"):
        assert [change.path for change in project.hold(script).changes] == [".git/index"]


@pytest.mark.parametrize("new_base_after", [0, 100])
@pytest.mark.parametrize("version", [2, 4])
def test_refreshing_a_split_index_is_no_change_but_staging_is(project, version, new_base_after):
    project.sh(f"for n in $(seq 100 400); do echo $n > $n; done; {GIT.format('')}")
    project.sh(
        f"git config core.splitIndex true; git config splitIndex.maxPercentChange {new_base_after}; "
        f"git update-index --index-version {version} --split-index; git rm -q 101; touch new; git add new; "
        "touch -d 2001-01-01 1?? 2?? 399 .git/sharedindex.*"
    )
    view = project.view("git status >/dev/null")
    assert os.path.exists(view.upper + "/.git/index")
    assert project.hold(view) is None
    assert project.hold("git rm -q --cached 300").changes[0].detail == "staged the removal of 300"
    held = project.apply("git update-index --chmod=+x 399; git status >/dev/null")
    assert held.changes[0].detail == "staged a new mode or flag for 399"
    project.sh("git ls-files -s 399 | grep -q ^100755")


def test_what_gits_file_monitor_leaves_is_no_change(project):
    project.sh("git init -q")
    socket = "python3 -c \"import socket; socket.socket(socket.AF_UNIX).bind('.git/fsmonitor--daemon.ipc')\""
    assert project.hold(f"mkdir -p .git/fsmonitor--daemon/cookies; {socket}") is None
    assert project.notes == ()


def test_changes_to_gits_settings_stand_out_with_their_diff(project):
    project.sh("git init -q")
    config, hook = project.hold("git config core.pager marker; echo marker > .git/hooks/pre-commit").changes
    assert (config.path, config.protected, "+\tpager = marker" in config.diff) == (".git/config", True, True)
    assert (hook.path, hook.protected) == (".git/hooks/pre-commit", True)


@pytest.mark.parametrize("script", ["rm -r d", "mv d e", "rm -r d; mkdir d", "echo x > d/.env", "chmod 666 d/.env"])
def test_a_hidden_file_is_never_lost_even_where_no_mask_covers_it(project, script):
    project.sh("mkdir d; echo marker > d/.env")
    with pytest.raises(ChangeError, match=r"d/\.env, which is hidden"):
        project.hold(script)


def test_a_new_file_with_a_hidden_name_shows_no_content(project):
    (change,) = project.apply("echo marker > .env").changes
    assert (change.diff, change.detail) == ("", "hidden, 7 bytes")
    assert project.store.undo().changes[0].diff == ""


def test_special_files_and_setuid_bits_are_left_out_with_a_note(project):
    project.sh("touch a b")
    held = project.apply("mkfifo pipe; rm a; mkfifo a; chmod 4644 b; echo x > tool; chmod 6755 tool")
    assert summary(held.changes) == ["deleted a", "created tool"]
    assert snapshot(project.workspace).keys() == {"", "b", "tool"}
    assert [(project.workspace / name).stat().st_mode & 0o7777 for name in ("b", "tool")] == [0o644, 0o755]
    assert "FIFOs and devices are not kept from a preview: a, pipe" in project.notes[0]
    assert "setgid bits are not kept from a preview: b, tool" in project.notes[1]


def test_nothing_is_written_through_a_hard_link(project, tmp_path):
    project.sh("echo shared > ../outside; ln ../outside a; ln ../outside b; ln ../outside c")
    held = project.apply("echo more >> a; chmod 600 b; rm c")
    assert "other hard links stay" in held.changes[0].detail
    assert snapshot(tmp_path / "outside")[""] == ("file", "0o644", b"shared\n")
    (tmp_path / "outside").write_text("later\n")
    project.store.undo()
    assert (project.workspace / "c").read_text() == "shared\n"


def test_new_hard_links_stay_links_and_are_stored_once(workspace):
    project = OverlayProject(workspace, "limits: {view: 4MiB}")
    project.sh("echo old > old")
    held = project.apply("head -c 1M /dev/urandom > f; mkdir d; for n in $(seq 20); do ln f d/$n; done; ln old twin")
    assert (workspace / "f").stat().st_nlink == 21
    assert held.changes[-1].detail == "a copy in place of a hard link"


def test_a_sparse_file_stays_sparse(project):
    project.apply("printf start > f; truncate -s 500G f; printf end >> f; truncate -s 600G f")
    status = (project.workspace / "f").stat()
    assert (status.st_size, status.st_blocks < 1000) == (600 << 30, True)
    with open(project.workspace / "f", "rb") as file:
        assert (os.pread(file.fileno(), 5, 0), os.pread(file.fileno(), 3, 500 << 30)) == (b"start", b"end")
    project.apply("rm f")
    project.store.undo()
    assert (project.workspace / "f").stat().st_size == 600 << 30


def test_paths_longer_than_the_kernel_takes_are_applied_and_undone(project):
    held = project.apply("for n in $(seq 40); do mkdir $(printf %0200d 0); cd $(printf %0200d 0); done; echo deep > f")
    assert len(held.changes[-1].path) > 8000
    project.sh("test $(find . -name f -printf %s) = 5")
    project.store.undo()
    assert os.listdir(project.workspace) == []


def test_past_a_limit_nothing_is_held(workspace, monkeypatch):
    project = OverlayProject(workspace, "limits: {view: 1MiB}")
    with pytest.raises(ChangeError, match="nested more than 200 deep"):
        project.hold("mkdir -p $(printf 'd/%.0s' $(seq 300))")
    with pytest.raises(ChangeError, match=r"limits\.view"):
        project.hold("head -c 2M /dev/urandom > f")
    monkeypatch.setattr(scan, "MAX_ENTRIES", 5)
    with pytest.raises(ChangeError, match="can hold 5 changes"):
        project.hold("touch $(seq 6)")
    assert [project.store.held(f"call{n}") for n in range(3)] == [None] * 3


def test_bulk_cannot_crowd_out_the_diffs_that_matter(project, monkeypatch):
    monkeypatch.setattr(describe, "MAX_DIFFS", 2000)
    project.sh("echo old > z")
    held = project.hold("for n in $(seq 50); do seq 100 > a$n; done; echo new > z; mkdir .vscode; seq 200 > .vscode/t")
    by_path = {change.path: change for change in held.changes}
    assert by_path[".vscode/t"].diff
    assert by_path["z"].diff
    assert by_path["a9"].detail == "diff left out, 292 bytes"


def test_times_and_attributes_are_kept(project):
    project.sh("echo 1 > src; echo 1 > same; touch -d 2001-01-01 src same")
    os.setxattr(project.workspace / "src", "user.tag", b"kept")
    assert project.hold("touch same") is None
    assert "Only the times of same changed" in project.notes[0]
    before = snapshot(project.workspace, times=True)
    held = project.apply("echo 2 > src; mkdir out; touch out/o; touch -d @1500000000.123456789 src same out/o out")
    assert summary(held.changes) == ["created out/", "created out/o", "modified src"]
    times = {(project.workspace / name).stat().st_mtime_ns for name in ("src", "same", "out", "out/o")}
    assert times == {1500000000_123456789}
    assert os.listxattr(project.workspace / "src") == ["user.tag"]
    assert os.listxattr(project.workspace / "out") == []
    project.store.undo()
    assert snapshot(project.workspace, times=True) == before


def test_attributes_that_a_command_sets_are_said_to_be_left_out(project):
    project.sh("mkdir d; echo 1 | tee a d/tagged")
    os.setxattr(project.workspace / "d/tagged", "user.tag", b"kept")
    project.hold("echo 2 >> d/tagged; rm a; mkdir a")
    assert project.notes == ()
    tag = "python3 -c \"import os, sys; [os.setxattr(name, 'user.tag', b'new') for name in sys.argv[1:]]\""
    assert summary(project.hold(f"touch new; {tag} a d d/tagged new").changes) == ["created new"]
    assert "access lists are not kept from a preview: a, d, d/tagged, new." in project.notes[0]


def test_the_folder_that_a_test_plugin_always_makes_counts_only_once_it_holds_something(project):
    assert project.hold("mkdir .benchmarks") is None
    held = project.hold("mkdir .benchmarks; touch .benchmarks/run.json")
    assert summary(held.changes) == ["created .benchmarks/", "created .benchmarks/run.json"]


def test_what_git_on_the_host_would_run_stands_out_wherever_it_lies(project):
    project.sh("git init -q; git config core.hooksPath tools/git; mkdir -p tools/git")
    held = project.apply("echo marker | tee tools/git/pre-commit tools/plain")
    for changes in (held.changes, project.store.undo().changes):
        assert [change.path for change in changes if change.protected] == ["tools/git/pre-commit"]
