"""Servers on loopback that take what the sandbox posts: any JSON, and OTLP logs as a collector does."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest


class Receiver(ThreadingHTTPServer):
    """Keeps each post that it accepts. Set `status` for an outage, and clear `answering` to make it hang."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.status, self.reply, self.reply_headers = 200, b"{}", {}
        self.posts, self.refused, self.arrived = [], [], 0
        self.answering = threading.Event()
        self.answering.set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def accept(self, path, headers, body):
        self.posts.append((path, headers, body))

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        server.arrived += 1
        server.answering.wait()
        status = server.status
        if status == 200:
            server.accept(self.path, self.headers, body)
        else:
            server.refused.append((self.path, self.headers, body))
        self.send_response(status)
        for name, value in {**server.reply_headers, "Content-Length": len(server.reply)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(server.reply)

    def log_message(self, *_):
        pass


class Collector(Receiver):
    """Parses each request strictly into OTLP's protobuf types, and stores it as a collector's file exporter does."""

    def __init__(self, file, tls=None):
        super().__init__(tls)
        self.file, self.requests = file, []

    def accept(self, path, headers, body):
        assert (path, headers["Content-Type"], headers["Content-Encoding"]) == ("/v1/logs", "application/json", "gzip")
        request = json_format.Parse(gzip.decompress(body), ExportLogsServiceRequest())
        request = ExportLogsServiceRequest.FromString(request.SerializeToString())
        with open(self.file, "a") as file:
            print(json.dumps(json_format.MessageToDict(request, use_integers_for_enums=True)), file=file)
        self.requests.append(request)
        super().accept(path, headers, body)

    def events(self, name):
        """Each as its body and its attributes."""
        return [
            (event.body.string_value, {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in event.attributes})
            for request in self.requests
            for logs in request.resource_logs
            for scope in logs.scope_logs
            for event in scope.log_records
            if event.event_name == f"sandbox.audit.{name}"
        ]

    @property
    def numbers(self):
        return [facts["sandbox.audit.record"] for _, facts in self.events("record")]
