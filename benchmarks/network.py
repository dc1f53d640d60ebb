"""What the network and masking cost: a call's start, a request and a download through the proxy, and masked output."""

import os
import statistics
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.harness import call, each, figure, heading
from sandbox.workspace.secrets.masking import Literals, MaskedStream, Masking, needles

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


def transfer(box, flag, url):
    """The median seconds that curl reports."""
    command = f"curl -sf {flag} -w '%{{stderr}}%{{time_total}}\\n' '{url}' >/dev/null"
    return statistics.median(map(float, call(box, "bash", command=command, network=True).stderr.split()))


async def run(bench):
    server = bench.stack.enter_context(ThreadingHTTPServer((ADDRESS, 0), Handler))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    bench.stack.callback(server.shutdown)
    url, policy = f"http://{ADDRESS}:{server.server_port}", bench.policy(f"allow: [{{host: {ADDRESS}}}]")
    boxes = bench.boxes(bench.workspace(), policy, approver=lambda _: True, environ={})
    ours = each(boxes, lambda box, n: call(box, "bash", command=f"true {n}", network=True))
    await bench.compare("A call with the network", {}, ours, rounds=5)

    heading("Through the proxy")
    for name, box in boxes.items():
        for kind, flag in (("plain HTTP", ""), ("CONNECT", "--proxytunnel")):
            small, big = transfer(box, flag, f"{url}/[1-{REQUESTS}]"), transfer(box, flag, f"{url}/big")
            figure(f"{name}, {kind}", f"{small * 1000:10.1f} ms a connection, {BLOCKS / big:.0f} MiB/s")

    chunk = (b"collected 120 items; tests/test_shop.py passed\n" * 2000)[: 1 << 16]
    secrets = {f"{count} secrets": {os.urandom(16).hex(): "NAME" for _ in range(count)} for count in (1, 30)}
    streams = {name: MaskedStream(Masking(Literals(needles(values)))) for name, values in secrets.items()}
    await bench.compare("Masking 64 KiB", {}, each(streams, lambda stream, _: stream.feed(chunk)), rounds=160)
