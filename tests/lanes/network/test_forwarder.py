import socket
import urllib.request

from tests.lanes.network.servers import answers, free_port
from tests.support import on_each_backend

SERVER = """
import socket, sys
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print("ready", flush=True)
while True:
    with server.accept()[0] as client:
        client.recv(4096)
        client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + sys.argv[2].encode())
"""


def start(box, port, page, **arguments):
    with open(f"{box.workspace}/server.py", "w") as file:
        file.write(SERVER)
    result = box.bash(f"python3 server.py {port} {page}", background=True, **arguments)
    box.read_until(result.data["job"], "ready")
    return result


@on_each_backend
def test_a_rule_opens_a_port_of_the_hosts_to_one_command(proxied_box, serve, workspace):
    web, unused = serve(address="127.0.0.1"), free_port()
    (workspace / "job.sh").write_text("curl -s localhost:$1")
    box = proxied_box(f"allow: [{{bash: sh job.sh, with: {{ports: [{web.port}, {unused}]}}}}]")
    assert box.bash(f"sh job.sh {web.port}").output == "hello"
    assert f"Port {unused} leads to the user's machine" in box.bash(f"sh job.sh {unused}").output
    assert box.bash(f"curl -s localhost:{web.port}", direct=True).exit_code == 7


@on_each_backend
def test_jobs_share_one_localhost_whatever_each_was_given(proxied_box):
    box = proxied_box()
    start(box, 8801, "plain")
    online = start(box, 8802, "online", network=True)
    both = "curl -sS localhost:8801 localhost:8802"
    assert box.bash(both, direct=True).stdout == box.online(both).stdout == "plainonline"
    box.call("stop_job", {"job": online.data["job"]})
    start(box, 8802, "again")
    assert box.online(both).stdout == "plainagain"


def test_a_server_that_comes_up_during_a_call_is_reached(proxied_box, workspace):
    box = proxied_box()
    (workspace / "server.py").write_text(SERVER)
    box.online("until [ -e go ]; do sleep 0.05; done; python3 server.py 8803 late", background=True)
    assert box.bash("touch go; until curl -s localhost:8803; do sleep 0.05; done", direct=True).stdout == "late"


def test_a_published_port_answers_on_the_host_while_jobs_run(proxied_box):
    port, other = free_port(), free_port()
    box, opener = proxied_box(f"publish: [{port}]"), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for network in (False, True):
        assert not answers("127.0.0.1", port)
        started = start(box, port, "published", network=network)
        assert f"127.0.0.1:{port}" in started.output
        assert opener.open(f"http://127.0.0.1:{port}/", timeout=30).read() == b"published"
        assert not answers("127.0.0.2", port)
        box.call("stop_job", {"job": started.data["job"]})
    start(box, other, "unpublished")
    assert not answers("127.0.0.1", other)
    box.close()
    assert not answers("127.0.0.1", port)


def test_a_port_that_is_taken_on_the_host_is_reported(proxied_box):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} could not be published" in start(proxied_box(f"publish: [{port}]"), port, "x").output
