"""What a command inherits from those before and around it: its directory, its variables, its wrapper."""

import pytest

from sandbox.shell import analyse
from tests.shell.helpers import calls, last, lines, read


@pytest.mark.parametrize(
    ("text", "cwd"),
    [
        ("cd a && cd b && x", "/ws/a/b"),
        ("cd a; x", "/ws/a"),
        ("cd a || exit\nx", "/ws/a"),
        ("cd a && y && cd ../b && x", "/ws/b"),
        ("cd /other && x", "/other"),
        ("cd && x", "/home/me"),
        ("(cd a); x", "/ws"),
        ("cd a | y; x", "/ws"),
        ("y $(cd a); x", "/ws"),
        ("y=$(cd /tmp) && x", "/ws"),
        ("[[ $(cd /tmp) ]] && x", "/ws"),
        ("bash -c 'cd a'; x", "/ws"),
        ("env cd a; x", "/ws"),
        ("{ cd a; }; x", "/ws/a"),
        ("command cd a; x", "/ws/a"),
        ("eval 'cd a'; x", "/ws/a"),
        ("f() { cd a; }; f; x", "/ws/a"),
        ("env -C a x", "/ws/a"),
        ("git -C a -C b status", "/ws/a/b"),
        ("cd $d && x", None),
        ("cd /other; cd /ws/missing; x", None),
        ("cd /other; y || cd /ws && x", None),
        ("cd /other; ! cd /ws && x", None),
        ("cd /other; cd /ws && y || x", None),
        ("cd /other; if y; then cd /ws; fi; x", None),
        ("cd a; cd ..; x", None),
        ("while y; do cd ..; done; x", None),
        ("pushd a; popd; x", None),
        ("HOME=/other cd && x", None),
        ("CDPATH=/other cd a && x", None),
        ("find . -execdir x ';'", None),
    ],
)
def test_the_directory_follows_cd_and_is_unknown_where_a_failure_could_lead_astray(text, cwd):
    assert last(text).cwd == cwd


def test_a_later_round_of_a_loop_starts_where_the_last_one_ended():
    assert read("for a in b c; do x; cd ..; done").commands[0].cwd is None


@pytest.mark.parametrize(
    ("text", "names", "reads", "writes"),
    [
        ("grep -A 3 .env a ../b", ["/ws/a", "/b"], ["/ws/a", "/b"], []),
        ("jq --arg a b .env c", ["/ws/c"], ["/ws/c"], []),
        ("grep -e a .env", ["/ws/.env"], ["/ws/.env"], []),
        ("ls src/*.py", ["/ws/src/*.py"], [], []),
        ("cd a && cp b ~/c", ["/ws/a/b", "/home/me/c"], ["/ws/a/b"], ["/home/me/c"]),
        ("git -C a diff > b", ["/ws/b", "/ws/a"], [], ["/ws/b"]),
        ("git commit -m /not/a/path", [], [], []),
        ("x --config=/etc/a -I../b < c", ["/ws/c", "/etc/a", "/b"], ["/ws/c"], []),
        ("pytest --rootdir=/other", ["/other"], [], []),
        ("sed 'r .env' - 2>/dev/null", ["/ws/.env"], ["/ws/.env"], []),
    ],
)
def test_paths_are_told_from_other_words(text, names, reads, writes):
    command = last(text)

    assert (list(command.names), list(command.reads), list(command.writes)) == (names, reads, writes)
    assert not command.unplaced


@pytest.mark.parametrize("text", ['x "$f"', "cd $d; x a", "x link/../a", "cd a; x ../b", 'x --out="$f"'])
def test_a_path_that_cannot_be_placed_is_reported(text):
    assert last(text).unplaced


@pytest.mark.parametrize(
    ("text", "effect"),
    [
        ("touch a", "mutating"),
        ("touch /tmp/other", "read_only"),
        ("touch /tmp/t/project-2", "read_only"),
        ("rm -r /tmp/t", "mutating"),
        ("rm -r /tmp/*", "mutating"),
        ("rm /tmp/*.log", "mutating"),
        ("rm /tmp/log-*", "read_only"),
    ],
)
def test_a_workspace_below_tmp_is_not_scratch(text, effect):
    assert analyse(text, "/tmp/t/project/src", "/home/me", "/tmp/t/project").effect == effect


@pytest.mark.parametrize(
    ("text", "variables"),
    [
        ("CI=1 A=2 x", ("CI", "A")),
        ("A=1 y; x", ()),
        ("a=1; x", ()),
        ("export A=1; x", ("A",)),
        ("set -a; a=1; x", ("a",)),
        ("PATH=/a; x", ("PATH",)),
        ("PATH=/a$(cd .) && x", ("PATH",)),
        ("https_proxy=a; x", ("https_proxy",)),
        ("(export A=1); x", ()),
        ("A=1 env B=2 bash -c 'C=3 x'", ("A", "B", "C")),
        ("GIT_EDITOR=true x", ()),
        ("GIT_EDITOR=./y x", ("GIT_EDITOR",)),
    ],
)
def test_a_command_lists_the_variables_that_the_script_gives_it(text, variables):
    assert last(text).variables == variables


def test_an_assignment_is_seen_by_a_substitution_in_the_next_one():
    assert read("PATH=/a b=$(ls) x").commands[0].variables == ("PATH",)


def test_a_wrapper_is_followed_by_what_it_runs():
    commands = read("nohup timeout 5 sudo -u me bash -c 'a; b'").commands

    assert [(command.program, command.wrapper, command.parent) for command in commands] == [
        ("nohup", True, None),
        ("timeout", True, 0),
        ("sudo", False, 1),
        ("bash", True, 2),
        ("a", False, 3),
        ("b", False, 3),
    ]


@pytest.mark.parametrize(
    "text",
    lines(r"""
        uv run --frozen rm -rf a
        poetry run rm -rf a
        pnpm --filter web exec rm -rf a
        npx -y rm -rf a
        env -i -- A=1 rm -rf a
        exec rm -rf a
        watch -n 1 rm -rf a
        env -S 'rm -rf a'
        env -S 'A=1 rm' -rf a
        npx cross-env A=1 rm -rf a
        npm x -w web -- rm -rf a
        dotenv -f settings run -- rm -rf a
        poetry -C api run rm -rf a
        uv --color never run --no-group dev rm -rf a
        hatch run rm -rf a
        rustup run stable rm -rf a
        direnv exec . rm -rf a
        script -qc 'rm -rf a' /dev/null
        xvfb-run -s '-screen 0 1x1x8' rm -rf a
        flock lock rm -rf a
        flock lock -c 'rm -rf a'
        git rebase -x 'rm -rf a' main
        git submodule foreach --recursive rm -rf a
        git submodule foreach 'rm -rf a'
        git bisect run rm -rf a
        git filter-branch --tree-filter 'rm -rf a'
        fd -e py -x rm -rf a
        ./timeout 5 rm -rf a
    """),
)
def test_a_command_is_seen_through_its_launcher(text):
    assert ["rm", "-rf", "a"] in [call[:3] for call in calls(text)]


@pytest.mark.parametrize(
    "text",
    ["$x a", "ls | bash", 'eval "a $x"', "timeout $t a", "env $x a", "env A=$x a", "a() { b; }; a", "find . $x"],
)
def test_a_command_whose_words_may_not_say_what_runs_is_opaque(text):
    assert any(command.opaque for command in read(text).commands)


def test_a_wrapper_given_by_a_path_is_not_trusted():
    command = read("./timeout 5 ls").commands[0]

    assert (command.wrapper, command.effect) == (False, "unknown")


def test_a_command_that_was_seen_before_is_read_in_its_new_context():
    assert last("cat notes").reads == ("/ws/notes",)
    assert last("cd api && cat notes").reads == ("/ws/api/notes",)
    assert last("true; cat notes").span == (6, 15)
    assert last("cat notes > copy").effect == "mutating"
    assert last("export PATH=.; cat notes").effect == "unknown"
    assert last("bash -c 'cat notes'").parent == 0
    assert [read(f"sleep {seconds} & wait").effect for seconds in (1, 2)] == ["read_only"] * 2


def test_a_line_that_changes_the_home_folder_leaves_no_trace_in_later_ones():
    assert last("(HOME=/other); cd -L && x").cwd is None
    assert last("cd -L && x").cwd == "/home/me"
