"""Asking for a hidden file, a port or a folder by name, and what an answer of "always" then covers."""

import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

import pytest

from sandbox import Choice, places
from sandbox.approval import yes
from sandbox.policy import grants_file
from tests.support import Person, bash, on_each_backend, write

LOADS = "# sandbox: files=.env\npython3 load.py"


@pytest.fixture(autouse=True)
def project(workspace):
    write(workspace / ".env", "API_TOKEN=marker-0123456789\n")
    write(workspace / "load.py", "print(open('.env').read())")
    write(workspace / "main.py", "mine\n")


@pytest.fixture
def port(tmp_path):
    """A server of the user's, which has a main.py of its own."""
    handler = partial(SimpleHTTPRequestHandler, directory=write(tmp_path / "served/main.py", "theirs\n").parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.server_port
        server.shutdown()


@on_each_backend
def test_a_hidden_file_is_given_once_and_stays_masked(open_box, backend):
    person = Person(True)
    box = open_box(person, backend=backend)
    assert bash(box, LOADS).stdout.strip() == "API_TOKEN=[masked: API_TOKEN]"
    assert "PermissionError" in bash(box, "python3 load.py").stderr
    assert len(person.asked) == 1


def test_always_gives_the_file_to_that_command_alone_until_a_deny_rule_is_written(open_box):
    person = Person("always", False)
    bash(open_box(person), LOADS)
    box = open_box(person)
    assert [bash(box, command).status for command in (LOADS, "python3 load.py")] == ["ok", "ok"]
    assert "PermissionError" in bash(box, "python3 ./load.py more").stderr
    assert len(person.asked) == 1
    box = open_box(person, "deny: [{read: .env}]")
    assert "PermissionError" in bash(box, "python3 load.py").stderr
    assert (bash(box, LOADS).status, len(person.asked)) == ("denied", 1)


@pytest.mark.parametrize(
    ("rules", "asked"),
    [
        ("deny: [{read: .env}]", "files=.env"),
        ("deny: [{read: .env}]", "files=link"),
        ("deny: [{read: .aws/credentials}]", "files=.aws"),
        ("extends: read-only", "files=.env"),
        ("extends: evaluation", "files=.env"),
        ("defaults: {outside: deny}", "files=/opt/library"),
        ("deny: [{host: 'localhost:5432'}]", "ports=5432"),
        ("defaults: {host: deny}", "ports=5432"),
        ("defaults: {outside: deny}", "ports=5432"),
        (None, "files=~"),
        (None, "files=/proc/1"),
        (None, "files={state}/x"),
    ],
)
def test_what_the_user_or_the_sandbox_denies_cannot_be_asked_for(open_box, workspace, rules, asked):
    write(workspace / ".aws/credentials", "marker")
    (workspace / "link").symlink_to(".env")
    person = Person(True)
    result = bash(open_box(person, rules), f"# sandbox: {asked.format(state=places.state_dir())}\nls")
    assert (result.status, person.asked) == ("denied", [])


@pytest.mark.parametrize("asked", ["files=.env", "ports=5432"])
def test_the_yes_flag_gives_no_secret_and_no_port(open_box, asked):
    result = bash(open_box(yes), f"# sandbox: {asked}\npython3 load.py")
    assert result.status == "denied" and "--yes cannot" in result.output


@pytest.mark.parametrize("asked", ["files=", "ports=db", "ports=70000", "files=" + ",".join("abcdefghijklmnopq")])
def test_a_malformed_request_says_what_is_wrong(open_box, asked):
    result = bash(open_box(Person(True)), f"# sandbox: {asked}\nls")
    assert (result.status, result.fault) == ("error", False) and (
        "takes" in result.output or "at most" in result.output
    )


def test_a_folder_outside_is_given_read_only(open_box, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path / "shared lib/dep.py", "N = 7")
    person = Person(True)
    code = "import sys; sys.path.append('../shared lib'); import dep; print(dep.N); open(dep.__file__, 'w')"
    result = bash(open_box(person), f'# sandbox: files="../shared lib"\npython3 -c "{code}"')
    assert result.stdout == "7\n" and "Read-only" in result.stderr
    assert person.asked[0].verdict.access.readable == (str(tmp_path / "shared lib"),)


def test_always_to_a_folder_shows_it_to_later_commands_and_leaves_them_their_preview(open_box, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path / "lib/dep.py", "print(7)")
    write(tmp_path / "lib/.env", "API_TOKEN=other-0123456789")
    person, code = Person("always", False), "python3 -c \"exec(open('../lib/dep.py').read())\""
    box = open_box(person)
    results = [bash(box, command) for command in (f"# sandbox: files=../lib\n{code}",) * 2 + (code,)]
    assert [(result.stdout, result.lane) for result in results] == [("7\n", "write"), *[("7\n", "preview")] * 2]
    assert [[grant.kind for grant in request.grants] for request in person.asked] == [["read"]]
    assert "PermissionError" in bash(box, "python3 -c \"open('../lib/.env')\"").stderr


@on_each_backend
@pytest.mark.parametrize("by", ["ports", "host rule"])
def test_a_yes_to_curl_does_not_let_curl_overwrite_source(open_box, workspace, port, backend, by):
    person, url = Person("always", False), f"localhost:{port}/main.py"
    rules, first = (None, f"ports={port}") if by == "ports" else (f"allow: [{{host: 'localhost:{port}'}}]", "network")
    box = open_box(person, rules, backend)

    def curl(words):
        return bash(box, f"# sandbox: {first}\ncurl -s {words}")

    assert [curl(url).stdout, curl(f"-f {url}?again").stdout, len(person.asked)] == ["theirs\n", "theirs\n", 1]
    for words in ("-o main.py", "-O", "> main.py", "-D main.py", "--stderr main.py -v", "--libcurl main.py"):
        curl(f"{url} {words}")
        assert (workspace / "main.py").read_text() == "mine\n", words
    assert box.check("bash", {"command": "python3 load.py; curl localhost:9"}).lane == "preview"


def test_always_to_the_write_lane_gives_no_network_no_job_and_no_further_words(open_box, workspace):
    write(workspace / "build.sh", 'echo built > "${1:-out}"')
    person = Person("always", False)
    box = open_box(person)
    assert [bash(box, "sh build.sh", direct=True).status for _ in range(2)] == ["ok", "ok"]
    assert len(person.asked) == 1
    assert bash(box, "sh build.sh main.py", direct=True).status == "denied"
    assert [bash(box, "sh build.sh", **{more: True}).status for more in ("network", "background")] == ["denied"] * 2
    assert bash(box, "sh build.sh").lane == "preview"


def test_answers_saved_by_earlier_releases_still_count(open_box, workspace):
    saved = "version: 1\nallow:\n  - bash: curl\n  - host: example.com\n  - {bash: git stash, exact: true}\n"
    write(grants_file(str(workspace)), saved)
    box = open_box()
    commands = ("curl example.com", "git stash", "curl example.com -o main.py")
    assert [box.check("bash", {"command": command}).action for command in commands] == ["allow", "allow", "ask"]


def test_once_is_not_offered_for_an_address_that_only_a_rule_opens(open_box):
    person = Person(False)
    bash(open_box(person), "curl -s http://10.1.2.3/ > page.html")
    (request,) = person.asked
    assert request.choices == (Choice.SESSION, Choice.ALWAYS, Choice.NO)
    assert list(map(str, request.grants)) == ["host: 10.1.2.3"]


def test_a_name_that_leads_to_a_private_address_gets_a_second_question_without_once(open_box, monkeypatch):
    monkeypatch.setattr("sandbox.pipeline.egress._resolve", lambda target, needed: [ip_address("10.1.2.3")])
    person = Person(True, False)
    assert "private address" in bash(open_box(person), "curl -s http://nas.example.com:8080/").output
    assert person.asked[1].choices == (Choice.SESSION, Choice.ALWAYS, Choice.NO)
    assert list(map(str, person.asked[1].grants)) == ["host: nas.example.com:8080"]


def test_the_yes_flag_does_not_answer_what_the_managed_policy_asks(open_box, monkeypatch):
    monkeypatch.setattr("sandbox.policy.layers._ADMINISTRATORS", (0, os.getuid()))
    write(places.MANAGED_POLICY, "ask: [{bash: make}, {edit: main.py}, {read: load.py}]")
    box = open_box(yes)
    refused = [bash(box, "make"), bash(box, "echo > main.py"), box.call("read_file", {"path": "load.py"})]
    refused.append(bash(box, "python3 -c \"open('main.py', 'w')\""))
    assert all("managed policy needs a person" in result.output for result in refused)
    assert bash(box, "echo > other.py").applied


def test_a_credential_in_the_home_folder_is_given_without_what_lies_beside_it(open_box, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path / ".aws/credentials", "aws_secret_access_key = marker-9876543210\n")
    write(tmp_path / ".aws/other", "beside")
    result = bash(open_box(Person(True)), "cat ~/.aws/credentials; ls ~/.aws/*", files=["~/.aws/credentials"])
    assert "[masked" in result.stdout and "other" not in result.stdout
