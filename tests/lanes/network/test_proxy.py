import json
import random
import threading
import time

from sandbox.approval import Choice
from sandbox.cli.commands import run as cli
from tests.approval.tmux import terminal
from tests.lanes.network.servers import OUTSIDE, CompanyProxy, free_port
from tests.support import on_each_backend, until

SITE = "allow: [{host: site.test}]"


def fetch(workspace, *urls):
    """A command whose hosts cannot be read from its text."""
    (workspace / "fetch.sh").write_text("".join(f"curl -sS {url}; echo\n" for url in urls))
    return "sh fetch.sh"


def audit(capsys, workspace, *words):
    capsys.readouterr()
    cli(["audit", *words, "--workspace", str(workspace)])
    return capsys.readouterr().out


def connections(capsys, workspace):
    calls = map(json.loads, audit(capsys, workspace, "log", "--json").splitlines())
    return {(each["host"], each["outcome"]) for call in calls for each in call["connections"]}


@on_each_backend
def test_http_and_https_reach_an_allowed_host_and_are_on_record(
    proxied_box, web, secure_web, workspace, capsys, looked_up
):
    box = proxied_box(SITE)
    plain = box.bash(f"curl -sS http://site.test:{web.port}/")
    secure = box.bash(f"curl -sS --cacert ca.crt https://site.test:{secure_web.port}/")
    assert (plain.output, secure.output, box.hosts_asked) == ("hello", "hello", [])
    assert looked_up == ["site.test"] * 2
    assert connections(capsys, workspace) == {("site.test", "allowed")}


@on_each_backend
def test_large_bodies_cross_whole(proxied_box, web, workspace):
    (workspace / "sent").write_bytes(random.Random(1).randbytes(5_000_000))
    post = f"curl -sS --data-binary @sent http://site.test:{web.port}/"
    ways = ("", "--proxytunnel", "-H 'Transfer-Encoding: chunked'")
    result = proxied_box(SITE).bash(" && ".join(f"{post} {way} | cmp - sent" for way in ways))
    assert (result.status, len(web.seen)) == ("ok", 3), result.output


def test_one_prompt_covers_a_call_and_the_host_that_it_names(proxied_box, web):
    box = proxied_box()
    assert box.bash(f"curl -sS http://site.test:{web.port}/").output == "hello"
    assert [request.verdict.hosts for request in box.asked] == [("site.test",)]


def test_allowing_one_port_of_a_host_allows_no_other(proxied_box, web):
    box = proxied_box("allow: [{bash: curl}, {host: 'site.test:1'}]")
    box.bash(f"curl -sS http://site.test:{web.port}/")
    assert (box.hosts_asked, web.seen) == (["site.test"], [])


def test_a_new_host_is_asked_about_once_a_call(proxied_box, web, workspace, capsys, looked_up):
    box = proxied_box(on_host=lambda request: request.host == "good.test")
    command = fetch(workspace, *[f"http://{host}.test:{web.port}/" for host in ("good", "bad") * 2])
    result = box.online(f"{command} 2>/dev/null | grep -c hello")
    assert (result.status, result.stdout, box.hosts_asked) == ("ok", "2\n", ["good.test", "bad.test"])
    assert [note for note in result.notes if "bad.test" in note and "declined" in note] == list(result.notes) != []
    assert "bad.test" not in looked_up
    assert connections(capsys, workspace) == {("good.test", "approved"), ("bad.test", "declined")}
    box.online(command)
    assert len(box.hosts_asked) == 4


def test_connections_at_once_share_a_question_and_a_session_answer_lasts(proxied_box, web, workspace):
    box = proxied_box(on_host=lambda request: Choice.SESSION)
    command = fetch(workspace, f"http://site.test:{web.port}/")
    for _ in range(2):
        assert box.online(f"for n in 1 2 3 4 5; do {command} & done; wait").stdout.count("hello") == 5
    assert box.hosts_asked == ["site.test"]


def test_a_denied_host_and_a_private_address_are_refused_unasked(proxied_box, web, workspace):
    rules = "allow: [{host: '*.test'}]\ndeny: [{host: bad.test, reason: Use the mirror.}]"
    box = proxied_box(rules, lambda request: True, opened=False)
    hosts = ("bad.test", "site.test", OUTSIDE)
    result = box.online(fetch(workspace, *[f"http://{host}:{web.port}/" for host in hosts]))
    assert (web.seen, box.hosts_asked) == ([], [])
    denied, by_name, by_address = result.notes
    assert "Use the mirror." in denied
    assert all(f"{OUTSIDE} is a loopback address" in note for note in (by_name, by_address))


def test_a_rule_against_an_address_holds_under_any_name(proxied_box, web):
    result = proxied_box(f"{SITE}\ndeny: [{{host: {OUTSIDE}}}]").bash(f"curl -s http://site.test:{web.port}/")
    assert (web.seen, "Denied by the policy" in result.notes[0]) == ([], True)


def test_a_connection_kept_alive_reaches_no_second_host(proxied_box, web, workspace):
    (workspace / "client.py").write_text(f"""
import http.client, os
connection = http.client.HTTPConnection(os.environ["http_proxy"].removeprefix("http://"))
for host in ("site", "site", "other"):
    connection.request("GET", f"http://{{host}}.test:{web.port}/", headers={{"Host": "other.test"}})
    port = connection.sock.getsockname()[1]
    response = connection.getresponse()
    print(port, response.status, len(response.read()) > 0)
""")
    rows = [line.split() for line in proxied_box(SITE).online("python3 client.py").stdout.splitlines()]
    assert rows == [[rows[0][0], status, "True"] for status in ("200", "200", "403")]
    assert [request.headers["Host"] for request in web.seen] == [f"site.test:{web.port}"] * 2


def test_what_is_not_http_gets_a_clear_answer(proxied_box):
    script = "exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:}; printf '%s\\r\\nHost: a\\r\\n\\r\\n' \"$line\" >&3; cat <&3"
    lines = "'hello' 'GET / HTTP/1.1' 'CONNECT nowhere HTTP/1.1'"
    assert proxied_box().online(f"for line in {lines}; do {script}; done").stdout.count("400 Bad Request") == 3


def test_a_host_that_does_not_answer_is_named(proxied_box, workspace):
    box = proxied_box(on_host=lambda request: True)
    result = box.online(fetch(workspace, f"http://site.test:{free_port(OUTSIDE)}/", "http://nowhere.invalid/"))
    assert "could not connect to site.test" in result.notes[0] and "Connection refused" in result.notes[0]
    assert "could not connect to nowhere.invalid:80" in result.notes[1]


def test_the_timeout_stands_still_while_a_person_thinks_and_then_runs_on(proxied_box, web, workspace):
    box = proxied_box(on_host=lambda request: time.sleep(2.2) or True)
    result = box.online(fetch(workspace, f"http://site.test:{web.port}/") + "; sleep 600", timeout=2)
    assert (result.status, result.stdout) == ("timeout", "hello\n")
    assert "Timed out after 2 s" in result.output


def test_a_deferred_answer_is_no(proxied_box, web, workspace):
    result = proxied_box(on_host=lambda request: Choice.LATER).online(fetch(workspace, f"http://site.test:{web.port}/"))
    assert web.seen == []
    assert "cannot wait for a later answer" in result.notes[0] and "`host: site.test`" in result.notes[0]


def test_a_question_is_withdrawn_when_its_command_ends(proxied_box, web, workspace):
    answered = threading.Event()
    box = proxied_box(on_host=lambda request: (workspace / "asked").touch() or answered.wait(60))
    command = fetch(workspace, f"-m 60 http://site.test:{web.port}/")
    result = box.online(f"setsid {command} & until [ -e asked ]; do sleep 0.05; done; kill -- -$!; wait")
    answered.set()
    assert (web.seen, "ended before anybody had answered" in result.output) == ([], True)


@on_each_backend
def test_a_job_keeps_its_network_and_no_other_call_or_job_has_it(proxied_box, web, workspace):
    box = proxied_box(SITE, lambda request: True)
    command = fetch(workspace, f"http://site.test:{web.port}/", f"http://new.test:{web.port}/")
    waiting = f"echo $http_proxy; until [ -e go ]; do sleep 0.05; done; {command}; echo done; sleep 600"
    job = box.online(waiting, background=True).data["job"]
    proxy = "".join(result.stdout for result in box.read_until(job, "\n")).strip()
    attempt = f'curl -s -x {proxy} http://site.test:{web.port}/; echo "exit $?"'
    (workspace / "attempt.sh").write_text(attempt)
    assert box.bash("sh attempt.sh", direct=True).stdout == "exit 7\n"
    box.read_until(box.bash("sh attempt.sh", background=True).data["job"], "exit 7")
    assert web.seen == []
    (workspace / "go").touch()
    results = box.read_until(job, "done")
    assert (len(web.seen), box.hosts_asked) == (1, [])
    assert any("new.test" in note and "call had ended" in note for result in results for note in result.notes)


@on_each_backend
def test_the_hosts_localhost_needs_a_rule(proxied_box, serve):
    web = serve(address="127.0.0.1")
    plain, forced = (f"curl -sf {flag} http://localhost:{web.port}/" for flag in ("", "--noproxy ''"))
    closed = proxied_box(on_host=lambda request: True)
    assert (closed.online(plain).exit_code, closed.online(forced).exit_code, web.seen) == (7, 22, [])
    assert proxied_box(f"allow: [{{host: 'localhost:{web.port}'}}]").online(plain).output == "hello"


def test_the_users_own_proxy_is_used_but_for_what_it_exempts(proxied_box, serve, web, workspace, capsys):
    company = serve(CompanyProxy, "127.0.0.1")
    company.pages["http://far.invalid/"] = b"relayed"
    url = f"http://me:p%40ss@127.0.0.1:{company.port}"
    box = proxied_box("", lambda request: True, http_proxy=url, HTTPS_PROXY=url, no_proxy="near.test")
    urls = ("http://far.invalid/", f"-p http://far.invalid:{web.port}/", f"http://near.test:{web.port}/")
    result = box.online(fetch(workspace, *urls) + "; env | grep -c me:p")
    assert result.stdout.split() == ["relayed", "hello", "hello", "0"]
    assert [(seen.command, seen.headers["Proxy-Authorization"]) for seen in company.seen] == [
        ("GET", "Basic bWU6cEBzcw=="),
        ("CONNECT", "Basic bWU6cEBzcw=="),
    ]
    assert not any("Proxy-Authorization" in seen.headers for seen in web.seen)
    nameless = proxied_box(https_proxy=f"127.0.0.1:{company.port}").bash("curl -s https://far.invalid/")
    assert "proxy answered 407" in nameless.output


def test_the_users_own_proxy_may_speak_tls(proxied_box, serve, web, tls, workspace, monkeypatch):
    company = serve(CompanyProxy, tls=tls)
    box = proxied_box(https_proxy=f"https://me:pass@site.test:{company.port}")
    (workspace / "sent").write_bytes(random.Random(1).randbytes(2_000_000))
    post = f"curl -sSp --data-binary @sent http://far.invalid:{web.port}/ | cmp - sent"
    assert "certificate verify failed" in box.bash(post).output
    monkeypatch.setenv("SSL_CERT_FILE", str(workspace / "ca.crt"))
    assert box.bash(post).status == "ok"


def test_the_log_suggests_and_replays_rules_for_hosts(proxied_box, web, workspace, tmp_path, capsys):
    box = proxied_box(SITE, lambda request: True)
    for _ in range(3):
        box.online(fetch(workspace, f"http://site.test:{web.port}/", f"http://new.test:{web.port}/"))
    assert f"new.test:{web.port}" in audit(capsys, workspace, "suggest")

    def replay(rules):
        (tmp_path / "new.yaml").write_text(rules)
        return audit(capsys, workspace, "replay", "--policy", str(tmp_path / "new.yaml"))

    assert ".test" not in replay(SITE)
    assert "approved -> deny" in replay(SITE + "\ndeny: [{host: new.test}]")
    assert "approved -> allow" in replay("allow: [{host: '*.test'}]")
    assert "allowed -> ask" in replay("extends: default")


def test_calls_leave_no_threads_behind(proxied_box, web):
    box = proxied_box(SITE)
    for _ in range(3):
        assert box.bash(f"curl -sp http://site.test:{web.port}/").output == "hello"
    until(lambda: not {thread.name for thread in threading.enumerate()} & {"sandbox-network", "sandbox-clock"})


def test_a_person_answers_for_a_host_in_the_terminal_while_the_command_runs(web, workspace, tmp_path):
    (tmp_path / "policy.yaml").write_text(f"allow: [{{bash: sh fetch.sh}}]\nask: [{{host: {OUTSIDE}}}]")
    (workspace / "fetch.sh").write_text(f"echo before; curl -s http://{OUTSIDE}:{web.port}/; echo ' after'")
    with terminal(workspace) as screen:
        screen.enter("sandbox run --backend bubblewrap --policy ../policy.yaml --network 'sh fetch.sh'")
        screen.prompt(f"Let this running command connect to {OUTSIDE}:{web.port}?")
        assert web.seen == []
        screen.enter("y")
        screen.wait("hello after")
