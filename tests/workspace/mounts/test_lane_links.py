"""Links and neighbouring folders lead where they do outside, as far as the rules allow."""

import sys

import pytest

from sandbox import Answer, Sandbox
from tests.support import Person, bash, on_each_backend, write


@pytest.fixture
def workspace(home):
    (folder := home / "disk/code/app").mkdir(parents=True)
    return folder


@on_each_backend
def test_links_to_the_workspace_and_to_a_mount_lead_there(backend, workspace, host, home, tmp_path):
    host("""
        echo one > f; echo marker > .env; ln -s app ../alias; ln -s disk/code ~/code; echo private > ../notes
        mkdir -p ~/disk/data ~/far/away; echo two > ~/disk/data/f; ln -s disk/data ~/data; ln -s $PWD ~/far/away/here
    """)
    policy = write(tmp_path / "policy.yaml", "mounts: [~/data]")
    with Sandbox(home / "far/away/here", policy, Person(True), backend) as box:
        paths = f"../alias/f {home}/code/alias/f ~/code/app/f {home}/far/away/here/f {home}/data/f"
        for direct in (False, True):
            assert bash(box, f"cat {paths}", direct=direct).output == "one\n" * 4 + "two\n"
        box.call("write_file", {"path": f"{home}/code/app/run.sh", "content": f"echo three > {home}/code/alias/g"})
        assert bash(box, "sh run.sh").applied and (workspace / "g").read_text() == "three\n"
        result = bash(box, f"grep -Rs -e marker -e private {home}/code/; ln -sfn / {home}/code/alias")
        assert result.stdout == "" and "Read-only" in result.stderr


@on_each_backend
@pytest.mark.slow
def test_a_home_folder_behind_a_link_keeps_its_programs_and_its_project(open_lanes, host, home, tmp_path, monkeypatch):
    host("mkdir ~/bin; echo 'echo ran' > ~/bin/tool; chmod +x ~/bin/tool; echo one > f")
    (linked := tmp_path / "linked").symlink_to(home)
    monkeypatch.setenv("HOME", str(linked))
    monkeypatch.setenv("PATH", f"{linked}/bin:/usr/bin:/bin")
    assert open_lanes().read(f"tool; cat {linked}/disk/code/app/f ~/disk/code/app/f").out == "ran\none\none\n"


def test_file_tools_take_the_path_by_which_the_workspace_was_opened(workspace, tmp_path):
    (alias := tmp_path / "alias").symlink_to(workspace)
    with Sandbox(alias, approver=Person(True), backend="bubblewrap") as box:
        box.call("write_file", {"path": f"{alias}/f", "content": "one\n"})
        assert (workspace / "f").read_text() == bash(box, f"cat {alias}/f").output == "one\n"


def test_a_link_that_only_a_command_names_works_the_second_time(open_box, workspace, host, home):
    host("echo one > f; mkdir -p ~/far/away; ln -s $PWD ~/far/away/here")
    box = open_box()
    assert "Run it again" in bash(box, f"cat {home}/far/away/here/f").output
    assert bash(box, f"cat {home}/far/away/here/f").output == "one\n"


DEPENDENCIES = {
    "editable install": (
        f"{sys.executable} -m venv --without-pip .venv; realpath ../lib > $(echo .venv/lib/*/site-packages)/dep.pth",
        ".venv/bin/python -c 'import dep; print(dep.N)'",
    ),
    "npm link": (
        "mkdir -p node_modules/@my; ln -s ../../../lib node_modules/@my/dep",
        "node -p 'require(\"@my/dep\")'",
    ),
    "link": ("ln -s ../lib data", "cat data/seven"),
    "manifest": (
        """mkdir a; echo 'dep = { path = "../../lib" }' > a/Cargo.toml""",
        "cat ../lib/seven",
    ),
}


@pytest.fixture
def lib(host):
    host("mkdir ../lib; cd ../lib; echo 'N = 7' > dep.py; echo 'module.exports = 7' > index.js; echo 7 > seven")


@pytest.mark.parametrize(("setup", "script"), DEPENDENCIES.values(), ids=DEPENDENCIES)
def test_a_dependency_in_a_sibling_folder_is_one_question(open_box, lib, workspace, host, setup, script):
    host(setup)
    write(workspace / "run.sh", script)
    command = "sh run.sh"
    box, folder = open_box(person := Person(Answer("always"))), workspace.parent / "lib"
    assert f"{folder} is outside the workspace, and not shown. To ask for it" in bash(box, command).output
    assert bash(box, f"# sandbox: files={folder}\n{command}").stdout == "7\n"
    assert bash(box, command).output == "7\n" and len(person.asked) == 1


@on_each_backend
def test_an_allowed_dependency_is_read_only_and_keeps_its_secrets(open_lanes, lib, host):
    host("ln -s ../lib data; echo marker > ../lib/.env; mkfifo ../lib/pipe")
    host("mkdir ../more ../private; ln -s ../more ../lib/more")
    host("echo 8 > ../more/eight; echo marker > ../private/f; ln -s ../private; ln -s ~ home")
    lanes = open_lanes("allow: [{read: ~/disk/code/lib}, {read: ~/disk/code/more}]")
    assert lanes.read("cat data/seven data/more/eight").out == "7\n8\n"
    ran = lanes.write("cat data/.env private/f home/.gitconfig; touch data/x; exec 3<> data/pipe")
    assert "marker" not in ran.out and "Test User" not in ran.out and "pipe: Permission denied" in ran.out


@pytest.mark.slow
def test_a_dependency_that_a_rule_allows_and_that_is_linked_later_needs_no_question(open_box, lib, workspace, host):
    box = open_box(rules="allow: [{read: ~/disk/code/lib}]")
    assert bash(box, "true").exit_code == 0
    host("ln -s ../lib data; echo 'cat data/seven' > run.sh")
    (note,) = bash(box, "sh run.sh").notes
    assert "Run it again" in note and bash(box, "sh run.sh").output == "7\n"


@pytest.mark.parametrize(
    "setup", ["mv .git ../meta.git; ln -s ../meta.git .git", "git init -q --separate-git-dir ../meta"]
)
def test_git_works_with_its_folder_moved_away(open_box, repo, host, setup):
    host(setup)
    box = open_box(Person(True))
    assert bash(box, "echo two > a.txt; git commit -qam second && git log --format=%s").stdout == "second\nfirst\n"
    assert host("git log -1 --format=%s") == "second\n"
    write(repo / "try.sh", "git config core.pager planted")
    assert bash(box, "sh try.sh", direct=True).exit_code != 0


def test_another_projects_separate_git_folder_is_not_shown(open_lanes, repo, host, workspace):
    host("git init -q --separate-git-dir ../meta; mkdir ../stray; cp a.txt .git ../stray")
    assert open_lanes(folder=workspace.parent / "stray").read("ls ../meta").code != 0
