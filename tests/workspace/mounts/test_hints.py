import pytest

from sandbox import Sandbox
from sandbox.model import NO_ACCESS, Access, Action, Effect, Lane, Verdict
from tests.support import on_each_backend

USERS = {"API_TOKEN": "marker", "MY_VAR(": "marker", "DATABASE_URL": "marker", "MY_DIR": "x", "A_B": "x"}


@pytest.fixture
def explain(open_supervisor, repo, host, home):
    host("""
        mkdir -p src conf/.ssh; touch src/a.py conf/server.key conf/.ssh/k ~/diary; mkfifo pipe; mkdir .vscode
        echo PORT=1 > .env; echo .env > .gitignore; ln -s ~/diary link
    """)

    def run(command, output="", lane=Lane.READ, access=NO_ACCESS, jobs=False):
        one = open_supervisor(jobs_running=lambda: jobs)
        one.plan(lane, access)
        verdict = Verdict(Effect.UNKNOWN, Action.ALLOW, "", lane=lane, access=access)
        return "\n".join(note.worded() for note in one.explain(verdict, command, str(repo), output, USERS))

    return run


SHAPED = [
    ("grep PORT .e* 2>/dev/null || echo unset", "unset", ".env is hidden"),
    ("cd src && cat ../.env | wc -l", "0", ".env is hidden"),
    ("wc -l < .env", "", ".env is hidden"),
    ("for f in .e*; do cat $f; done 2>/dev/null", "", ".env is hidden"),
    ("[ -r .env ] && echo yes", "", ".env is hidden"),
    ("python3 -c \"import os; print(os.access('.env', 4))\"", "False", ".env is hidden"),
    ("python3 app.py", "PermissionError: [Errno 13] Permission denied: '.env'", ".env is hidden"),
    ("node app.js", "Error: DATABASE_URL is not set", ".env is hidden"),
    ("ls -la", "---------- 1 u u 22 Jan 1 00:00 .env", ".env is hidden"),
    ("grep -rs PORT .", "", "conf/server.key, pipe are hidden"),
    ("rg BEGIN conf 2>/dev/null", "", "conf/server.key is hidden"),
    ("find . -name '*.key' | xargs cat 2>/dev/null", "", "conf/server.key are hidden"),
    ("find . -not -name '*.py' | xargs cat 2>/dev/null", "", "conf/server.key"),
    ("tar cf /tmp/a.tar conf 2>/dev/null", "", "conf/.ssh, conf/server.key are hidden"),
    ("ls conf/.ssh 2>/dev/null", "", "conf/.ssh is hidden"),
    ("git status -s", "", "conf/server.key are hidden"),
    ("cat pipe", "", "FIFO). To use it, run bash with direct=true"),
    ("cat .env", "", "(the rule `read: .env`). To ask for it, run bash with files=[PATH]"),
    ("python3 app.py", "File \"lib/dotenv/main.py\"\nPermission denied: '/x/.env'", "PYTHON_DOTENV_DISABLED=1"),
    ("python3 app.py", "KeyError: 'DATABASE_URL'", "without the user's DATABASE_URL"),
    ("git add .", "", "conf/server.key are hidden, so left out by git"),
    ("sh release.sh", "error: gpg failed to sign the data", "# sandbox: signing"),
    (
        "cat ~/diary 2>/dev/null",
        "",
        "diary is outside the workspace, and not shown. To ask for it, run bash with files",
    ),
    ("cat link 2>/dev/null", "", "diary is outside the workspace"),
    ("ls /var 2>/dev/null | wc -l", "0", "/var is outside the workspace"),
    ("cat /etc/hosts", "", "/etc/hosts is outside the workspace"),
    ("sh hook.sh", "hook.sh: 1: .: cannot open /sandbox/home/diary: No such file", "diary is outside the workspace"),
    ("git config --global user.name", "", "`--global` is the sandbox's own"),
    ("ls /tmp", "", "its own /tmp"),
    ("lsof -i :3000 | head", "", "own processes and ports"),
    ("timeout 5 ps aux | grep node", "", "own processes and ports"),
    ("docker ps | head", "", "`docker` in the sandbox cannot see"),
    ("curl -s localhost:3000 | head", "", "To ask for port 3000 of the user's machine, run bash with ports"),
    ("curl -s https://example.com || true", "", "network was off"),
    ("python3 fetch.py | tail -1", "[Errno -3] Temporary failure in name resolution", "network was off"),
    ("python3 -m build", "[Errno -2] Name or\n  service not known", "network was off"),
    ("echo ${API_TOKEN:-none}", "none", "clean environment"),
    ("printenv 'MY_VAR('", "", "clean environment"),
    ("env | grep -i proxy", "", "clean environment"),
    ("sort src/a.py", "sort: cannot create x: Read-only file system", "direct=true"),
]
UNSHAPED = [
    ("echo hi", "hi"),
    ("echo .env >> .gitignore", ""),
    ("cat .gitignore src/*.py", ".env"),
    ("grep -n .env .gitignore", "1:.env"),
    ("cat src/a.py", "open('.env'): Permission denied\nRead-only file system\nCould not resolve host"),
    ("ls -a . src; [ -f .env ]; test -e .env", ".env"),
    ("grep -r PORT src", ""),
    ("grep -r --include='*.py' PORT src", ""),
    ("rg PORT src", ""),
    ("find src -name '*.py' | xargs wc -l", ""),
    ("python3 -m http.server 8123 >/dev/null 2>&1 & sleep 1; curl -sI localhost:8123", "HTTP/1.0 200 OK"),
    ("node server.js & until curl localhost:8123; do sleep 1; done", "curl: (7) Failed to connect to localhost\nup"),
    ("git log --oneline | head; git diff", ""),
    ("python3 -c 'print(1)'", "1"),
    ("python3 -m pytest -q", "1 failed: assert 1 == 2"),
    ("cat /etc/os-release /usr/include/stdio.h missing 2>/dev/null", ""),
    ("echo x > /tmp/new-scratch-file; cat /tmp/new-scratch-file", "x"),
    ("MY_DIR=src; echo $MY_DIR $HOME $PWD $RANDOM", ""),
    ("for A_B in 1; do read -r C_D E_F; G_H+=1; echo $A_B $E_F $G_H; done", ""),
    ("printenv '*' '['", ""),
    ("docker --version", ""),
    ("echo $NOT_SET_OUTSIDE; df -h .", ""),
    ("git add src/a.py; git stash; git commit -am x", ""),
    ("python3 src/a.py", "ModuleNotFoundError: No module named 'flask'"),
    ("env CI=1 python3 src/a.py", ""),
]


@pytest.mark.parametrize(("command", "output", "expected"), SHAPED)
def test_a_result_that_the_sandbox_may_have_shaped_says_so(explain, command, output, expected):
    assert expected in explain(command, output)


@pytest.mark.parametrize(("command", "output"), UNSHAPED)
def test_a_result_that_it_cannot_have_shaped_has_no_note(explain, command, output):
    assert explain(command, output) == ""


def test_files_that_a_command_only_passed_by_share_one_short_note(explain):
    assert explain("grep -r PORT . --exclude=pipe", "grep: ./.env: Permission denied") == (
        ".env, conf/.ssh, conf/server.key are hidden and unreadable."
    )


@pytest.mark.parametrize(("rules", "command"), [("deny: [{read: .env}]", "cat .env"), ("", "cat .ssh/k"), ("", "ls /")])
def test_no_way_to_ask_is_offered_where_asking_cannot_work(open_supervisor, workspace, host, rules, command):
    host("mkdir .ssh; touch .env .ssh/k")
    one = open_supervisor(rules)
    one.plan(Lane.READ)
    notes = one.explain(Verdict(Effect.READ_ONLY, Action.ALLOW, "", lane=Lane.READ), command, str(workspace), "")
    assert [note.remedy for note in notes] == [None]


def test_a_variable_that_an_earlier_call_set_is_not_missed(open_supervisor, workspace):
    one, verdict = open_supervisor(), Verdict(Effect.READ_ONLY, Action.ALLOW, "", lane=Lane.READ)
    one.plan(Lane.READ)
    assert one.explain(verdict, "echo $API_TOKEN", str(workspace), "", USERS)
    assert not one.explain(verdict, "echo $API_TOKEN", str(workspace), "", USERS, "export API_TOKEN=own")


def test_a_find_that_leaves_out_a_folder_still_goes_by_its_names(explain):
    assert ".env" not in explain("find . -name '*.py' -not -path './venv/*' | xargs wc -l")
    assert ".env" in explain("find . -name '*.py' -o -not -path './venv/*' | xargs wc -l")


@pytest.mark.parametrize(
    ("script", "noted"),
    [("true", True), ("git init -q; git add .", True), ("git init -q; echo '*.csv' > .gitignore", False)],
)
def test_a_search_passes_a_hidden_file_by_only_if_git_ignores_it(open_supervisor, workspace, host, script, noted):
    host(f"touch pay.csv; {script}")
    one = open_supervisor("deny: [{read: '*.csv'}]")
    one.plan(Lane.READ)
    verdict = Verdict(Effect.READ_ONLY, Action.ALLOW, "", lane=Lane.READ)
    assert bool(one.explain(verdict, "rg name 2>/dev/null", str(workspace), "")) == noted


def test_notes_follow_the_lane_and_what_the_call_was_given(explain, repo, home):
    assert "Background jobs run in the write lane" in explain("ps aux", jobs=True)
    assert explain("curl localhost:3000", lane=Lane.WRITE, jobs=True) == ""
    assert explain("curl https://example.com", lane=Lane.WRITE, access=Access(network=True)) == ""
    assert explain("cat .env", lane=Lane.WRITE, access=Access(files=(f"{repo}/.env",))) == ""
    assert explain("cat ~/diary", access=Access(readable=(f"{home}/diary",))) == ""
    stuck = "error: could not write config file .git/config: Device or resource busy"
    assert ".git/config is protected" in explain("make setup", stuck, Lane.WRITE)
    assert "conf is held in place" in explain("make", "mv: cannot move 'conf': Device or resource busy", Lane.WRITE)


@on_each_backend
def test_the_model_gets_the_note_although_the_command_succeeded(backend, repo, host):
    host("echo PORT=marker > .env")
    with Sandbox(repo, backend=backend) as box:
        for command in ("grep PORT .e* 2>/dev/null || echo unset", "sh -c 'python3 -V; cat .e*' 2>/dev/null; true"):
            result = box.call("bash", {"command": command})
            assert result.exit_code == 0 and "marker" not in result.output and ".env is hidden" in result.output
        assert box.call("bash", {"command": "cat a.txt"}).notes == ()


@pytest.mark.parametrize("lane", [Lane.WRITE, Lane.PREVIEW])
def test_an_interrupted_system_call_is_put_down_to_tracing_only_where_there_is_some(explain, lane):
    said = explain("perl build.pl", "mkdir out: Interrupted system call", lane)
    assert ("traces file creation" in said) == (lane is Lane.WRITE)
