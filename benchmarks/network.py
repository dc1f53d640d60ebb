"""What the network and masking cost: a call's start, a request and a download through the proxy, and masked output."""

import os
import statistics
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from sandbox import Sandbox
from sandbox.isolation.secrets.masking import MaskedStream, Masking

ADDRESS = "127.0.0.2"
BLOCK, BLOCKS, REQUESTS = bytes(1 << 20), 200, 200


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        for _ in range(BLOCKS if self.path == "/big" else 0):
            self.wfile.write(BLOCK)

    def log_message(self, *_):
        pass


def seconds(box, command, times=1, **arguments):
    results = [box.call("bash", {"command": command, **arguments}) for _ in range(times)]
    assert all(result.status == "ok" for result in results), results
    return statistics.median(result.duration for result in results)


def measure(backend, folder, url):
    (folder / backend).mkdir()
    with Sandbox(folder / backend, folder / "policy.yaml", lambda request: True, backend, environ={}) as box:
        direct, start = seconds(box, "true", 9, direct=True), seconds(box, "true", 9, network=True)
        print(f"{backend}: `true` takes {direct * 1000:.1f} ms directly, and {start * 1000:.0f} ms with the network")
        for kind, flag in (("plain HTTP", ""), ("CONNECT", "--proxytunnel")):

            def transfer(path, flag=flag):
                command = f"curl -sf {flag} -w '%{{stderr}}%{{time_total}}\\n' '{url}/{path}' >/dev/null"
                result = box.call("bash", {"command": command, "network": True})
                assert result.status == "ok", result
                return statistics.median(map(float, result.stderr.split()))

            each, big = transfer(f"[1-{REQUESTS}]"), transfer("big")
            print(f"  {kind}: {each * 1000:.1f} ms a connection, {BLOCKS / big:.0f} MiB/s")


def measure_masking():
    chunk = (b"collected 120 items; tests/test_shop.py passed\n" * 2000)[: 1 << 16]
    for count in (1, 30):
        stream = MaskedStream(Masking({os.urandom(16).hex(): "NAME" for _ in range(count)}))
        began = time.perf_counter()
        for _ in range(160):
            stream.feed(chunk)
        print(f"masking a stream, {count} secrets: {10 / (time.perf_counter() - began):.0f} MiB/s")


def main():
    with tempfile.TemporaryDirectory() as name, ThreadingHTTPServer((ADDRESS, 0), Handler) as server:
        folder = Path(name)
        os.environ["XDG_STATE_HOME"] = str(folder / "state")
        (folder / "policy.yaml").write_text(f"allow: [{{host: {ADDRESS}}}]")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for backend in sys.argv[1:] or ("bubblewrap", "docker"):
            measure(backend, folder, f"http://{ADDRESS}:{server.server_port}")
        server.shutdown()
    measure_masking()


if __name__ == "__main__":
    main()
