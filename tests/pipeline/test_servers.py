"""Jobs that serve: who reaches them, how a person opens them, and what their file watchers see."""

import socket
import urllib.request

import pytest

from sandbox.approval import render
from sandbox.model import Lane, Status
from tests.lanes.network.servers import answers, free_port
from tests.support import Person, bash, on_each_backend, on_host, until, write

FETCH = "python3 -c \"import urllib.request as r; print(r.urlopen('http://localhost:8000/page').read().decode())\""


def read_until(box, job, text):
    """All that the results said until the job had written this."""
    results = []

    def has_it():
        results.append(box.call("job_output", {"job": job, "wait": 1}))
        return text in "".join(result.stdout for result in results)

    until(has_it, lambda: [result.output for result in results])
    return "".join(result.output for result in results)


def serve(box, workspace, port=8000, **arguments):
    write(workspace / "page", "served")
    started = bash(box, f"python3 -m http.server -b 127.0.0.1 {port}", background=True, **arguments)
    return started.output + read_until(box, started.job, "Serving")


def browse(address):
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address + "page", timeout=30).read()


@on_each_backend
def test_any_call_reaches_a_job_unasked(open_box, workspace, backend):
    box = open_box(person := Person(True, False), "read_only: [sh fetch.sh]", backend)
    serve(box, workspace)
    assert "any later call, unasked, reaches" in render(person.asked[0])
    raw = r"exec 3<>/dev/tcp/127.0.0.1/8000; printf 'GET /page HTTP/1.0\r\n\r\n' >&3; tail -n1 <&3"
    for command in ("curl -s localhost:8000/page", FETCH, raw):
        result = bash(box, command)
        assert (result.output.strip(), result.lane) == ("served", Lane.PREVIEW)
    write(workspace / "fetch.sh", "curl -s localhost:8000/page")
    declared = bash(box, "sh fetch.sh")
    assert (declared.output, declared.lane) == ("served", Lane.READ)
    assert len(person.asked) == 1
    assert bash(box, "curl -so copy localhost:8000/page").status is Status.DENIED
    assert not (workspace / "copy").exists()


@pytest.mark.parametrize("given", ["network", "secret"])
def test_only_an_approved_call_reaches_a_job_with_a_secret_or_the_network(open_box, workspace, given):
    rules = "ask: [{bash: python3 -m http.server, with: {env: [API_KEY]}}]" if given == "secret" else None
    box = open_box(person := Person(lambda request: not request.host), rules, environ={"API_KEY": "k8Jq2LmZx94TbW"})
    serve(box, workspace, network=given == "network")
    assert "only approved calls reach" in render(person.asked[0])
    for command in ("curl -s localhost:8000/page", FETCH):
        refused = bash(box, command)
        assert (refused.status, refused.stdout) == (Status.ERROR, "")
        assert "holds a secret or the network" in refused.output
        assert "user's machine" not in refused.output
    assert bash(box, "curl -s localhost:8000/page", direct=True).stdout == "served"


@on_each_backend
def test_a_person_opens_a_jobs_port_with_one_command(open_box, workspace, command_line, backend):
    box, port = open_box(Person(True), backend=backend), free_port()
    assert "No job" in command_line("publish").err
    said = serve(box, workspace, port) + bash(box, "true").output
    assert said.count(f"`sandbox publish {port}`") == 1
    assert not answers("127.0.0.1", port)
    assert f"listens: {port}" in command_line("publish", 1).err
    for _ in range(2):
        assert command_line("publish").out == f"http://127.0.0.1:{port}/\n"
    assert browse(f"http://127.0.0.1:{port}/") == b"served"
    assert not answers("127.0.0.2", port)
    box.call("stop_job", {"job": 1})
    assert not answers("127.0.0.1", port)
    assert "No job" in command_line("publish").err


def test_a_port_that_the_host_uses_is_published_under_another_number(open_box, workspace, command_line):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        serve(open_box(Person(True)), workspace, port := taken.getsockname()[1])
        address = command_line("publish", port).out.strip()
        assert f":{port}/" not in address
        assert browse(address) == b"served"


def test_a_job_gets_the_notes_of_a_call_once(open_box, workspace):
    write(workspace / ".env", "TOKEN=k8Jq2LmZx94TbW\n")
    write(workspace / "job.sh", "cat .env; echo 'Could not resolve host: example.com'; echo end")
    box = open_box(Person(True))
    in_the_foreground = bash(box, "sh job.sh", direct=True).notes
    said = bash(box, "sh job.sh", background=True).output + read_until(box, 1, "end")
    said += box.call("job_output", {"job": 1}).output
    assert [said.count(note) for note in in_the_foreground] == [1, 1]


def test_a_server_outlives_git_and_what_a_preview_makes_it_write_is_in_the_history(open_box, workspace):
    on_host(workspace, "git init -q; git commit -q --allow-empty -m one")
    box = open_box(Person(True))
    job = bash(box, "python3 -m http.server -b 127.0.0.1 8000 2>>requests.log", background=True).job
    read_until(box, job, "Serving")
    on_host(workspace, "git config a.b c; git checkout -qb other; echo served >page; mkdir .vscode")
    mark = box.checkpoint()
    assert bash(box, "curl -s localhost:8000/page").stdout == "served\n"
    assert [change.path for change in box.diff(since=mark.id)] == ["requests.log"]


@on_each_backend
def test_a_watcher_sees_every_edit_however_it_is_made(open_box, workspace, backend):
    # Like `node --watch`, this watches the file's inode, and never looks the name up again.
    watcher = (
        "const fs = require('fs'); fs.watch('v', () => console.log(fs.readFileSync('v', 'utf8'))); console.log('up')"
    )
    write(workspace / "watch.js", watcher)
    write(workspace / "v", "zero")
    box = open_box(Person(True), backend=backend)
    job = bash(box, "node watch.js", background=True).job
    read_until(box, job, "up")
    edits = {
        "one": lambda: box.call("edit_file", {"path": "v", "old_string": "zero", "new_string": "one"}),
        "two": lambda: box.call("write_file", {"path": "v", "content": "two"}),
        "three": lambda: bash(box, "printf three >v"),
        "four": lambda: bash(box, "printf four >v", direct=True),
        "by hand": lambda: on_host(workspace, "printf 'by hand' >v"),
        "five": lambda: bash(box, "printf five >v"),
    }
    for text, edit in edits.items():
        edit()
        read_until(box, job, text)
    assert box.undo().status is Status.OK
    read_until(box, job, "by hand")


@pytest.mark.slow
def test_node_watch_restarts_after_each_applied_preview(open_box, workspace):
    write(workspace / "app.js", "console.log('run 0')")
    box = open_box(Person(True))
    job = bash(box, "node --watch app.js", background=True).job
    for number in range(3):
        if "Completed" not in read_until(box, job, f"run {number}").rpartition("run ")[2]:
            read_until(box, job, "Completed")
        assert bash(box, f"sed -i s/{number}/{number + 1}/ app.js").applied
    read_until(box, job, "run 3")
    for _ in range(3):
        assert box.undo().status is Status.OK
    assert (workspace / "app.js").read_text() == "console.log('run 0')"
