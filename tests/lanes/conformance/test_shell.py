"""The shell that is started ahead of time cannot be told from `bash -c`."""

import subprocess

import pytest

from sandbox.errors import ToolError
from tests.support import GVISOR

SAME_AS_BASH = [
    "echo hi",
    "",
    "exit 7",
    "exit 124",
    "exit 137",
    "echo $0 $# $LINENO\necho $LINENO\n\necho $LINENO $- ${#BASH_SOURCE[@]} ${FUNCNAME-none}",
    "true\nno-such-program",
    "true && cat <<'END'\nline $HOME\nEND",
    "cat <<END\nnever closed",
    "echo ok # trailing comment",
    "echo trailing \\",
    "echo 'it'\\''s' \"a\\\"b\" $'\\x01\\x7f' | od -c",
    "echo \x01\x7f€ | od -c",
    "exec echo replaced; echo never",
    "exec >&2; echo moved",
    "exec 3>&1; echo three >&3",
    "trap 'echo bye $?' EXIT; (exit 3)",
    "trap 'echo bye $?' EXIT; exit 4",
    "trap 'echo failed' ERR; false",
    "trap 'echo step' DEBUG; true",
    "trap 'echo caught' USR1; kill -USR1 $$; echo after",
    "set -euo pipefail; false; echo never",
    "set -e; false && true",
    "set -u; echo $unset_variable",
    "set -C; echo noclobber",
    "set -- a b; shift; echo $@",
    "return 3",
    "no-such-program with arguments",
    "ls -d /usr/l?b no-such-file",
    "sh -c 'exit 9'",
    "printenv SHLVL OLDPWD",
    "pwd --version",
    "set -e; cd /usr",
    "trap -p INT",
    "cd -",
    "shopt -s expand_aliases; alias hi='echo hello'\nhi",
    "pwd() { echo mine; }; exit() { echo not really; }; false",
    'echo "$BASH_EXECUTION_STRING" $SECONDS $BASH_SUBSHELL $SHLVL',
    "ls /proc/self/fd",
    "cat; echo done; test -c /dev/stdin && echo chardev",
    "yes | head -1; echo ${PIPESTATUS[@]}",
    "grep -E '^Sig(Blk|Ign)' /proc/self/status | grep -o '.......$'",
    "echo out >/dev/stdout; echo err >/dev/stderr",
    "echo late > >(cat)",
    "echo later > >(sleep 0.2; cat)",
    "sleep 0.01 & wait; echo waited",
]


@pytest.mark.parametrize("command", SAME_AS_BASH)
def test_a_command_behaves_as_under_bash_c(driver, command):
    if GVISOR and "SigBlk" in command.replace("(", ""):
        pytest.skip("gVisor's /proc does not list signals")
    bare = subprocess.run(
        ["bash", "-c", command],
        capture_output=True,
        stdin=subprocess.DEVNULL,
        env={"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"},
        cwd=driver.workspace,
    )
    ours = driver.run(command)
    assert (ours.ending, ours.exit_code) == ("exit", bare.returncode)
    assert (ours.stdout.head, ours.stderr.head) == (bare.stdout, bare.stderr)


def test_a_syntax_error_names_its_line_after_the_lines_before_it_ran(driver):
    finished = driver.run("echo first\nif then\necho never")
    assert (finished.exit_code, finished.stdout.head) == (2, b"first\n")
    assert b"line 2: syntax error near unexpected token `then'" in finished.stderr.head
    assert driver.run("echo 'unclosed").exit_code == 2


def test_tracing_shows_only_the_command(driver):
    assert driver.run("set -x; true").stderr.head.lstrip(b"+") == b" true\n"


def test_a_lone_program_takes_the_shells_place(driver):
    assert driver.say("grep PPid /proc/self/status") == "PPid:\t1"


def test_a_signal_gives_128_plus_its_number(driver):
    finished = driver.run("kill -KILL $$")
    assert (finished.ending, finished.exit_code) == ("exit", 137)


def test_a_command_of_a_mebibyte_runs(driver):
    assert driver.say("wc -c <<'END'\n" + "it's €\n" * 120_000 + "END") == "1080000"


@pytest.mark.parametrize(
    "command",
    [
        "cd /usr/lib",
        "pushd /usr/lib",
        "eval c'd' /usr/lib",
        "go=c; ${go}d /usr/lib",
        "cd /usr/lib; exit 3",
        "set -e; cd /usr/lib; false",
        "trap true EXIT; cd /usr/lib",
    ],
)
def test_the_final_directory_comes_back(driver, command):
    assert driver.run(command).cwd == "/usr/lib"


def test_a_directory_may_have_any_name(driver):
    odd = driver.workspace / "it's $(x)\n\udcff"
    odd.mkdir()
    assert driver.run("true", cwd=str(odd)).cwd == str(odd)
    odd.rmdir()


def test_variables_and_options_do_not_carry_over(driver):
    driver.run("export KEEP=1; set -e; umask 777; ulimit -n 20")
    assert driver.say('false; echo "alive $KEEP"; [ $(ulimit -n) -gt 20 ]') == "alive"


def test_extra_variables_reach_only_their_own_call(driver):
    assert driver.say("echo $EXTRA", env={"EXTRA": "a 'b'"}) == "a 'b'"
    assert driver.say("echo ${EXTRA-unset}") == "unset"


def test_a_program_gets_its_arguments_and_stdin_untouched(driver):
    assert driver.say(("printf", "%s|", "$HOME", "a b", "'", "")) == "$HOME|a b|'||"
    assert driver.say(("wc", "-c"), stdin=b"\0" * 1_000_000) == "1000000"
    assert driver.say(("true",), stdin=b"\0" * 1_000_000) == ""
    assert driver.say(("pwd",), cwd="/usr/lib") == "/usr/lib"
    assert driver.run(("/usr/lib",)).exit_code == 126
    assert driver.run(("no-such-program",)).exit_code == 127


@pytest.mark.parametrize(
    ("command", "cwd", "message"),
    [
        ("echo a\0b", None, "NUL"),
        ("echo \ud800", None, "not valid Unicode"),
        pytest.param("#" * (17 << 20), None, "longer than 16 MiB", id="huge"),
        ("true", "/no/such/folder", "Cannot work in /no/such/folder: No such file"),
    ],
)
def test_what_cannot_run_is_refused_and_the_lane_lives(driver, command, cwd, message):
    with pytest.raises(ToolError, match=message):
        driver.run(command, cwd=cwd)
    assert driver.say("echo next") == "next"
