"""Real servers on loopback. `OUTSIDE` stands for the world: a lane has no such address of its own to reach."""

import os
import select
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OUTSIDE = "127.0.0.2"


class Handler(BaseHTTPRequestHandler):
    """Serves the server's `pages`, and echoes what is posted."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append(self)
        page = self.server.pages.get(self.path)
        self.answer(404 if page is None else 200, page or b"")

    def do_POST(self):
        self.server.seen.append(self)
        self.answer(200, self.body())

    def body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        data = bytearray()
        while length := int(self.rfile.readline(), 16):
            data += self.rfile.read(length + 2)[:-2]
        self.rfile.readline()
        return bytes(data)

    def answer(self, status, body, headers=(("Content-Type", "text/html"),)):
        self.send_response(status)
        for name, value in (*headers, ("Content-Length", len(body))):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class CompanyProxy(Handler):
    """Answers plain requests itself, and leads every tunnel to the port that it names on `OUTSIDE`."""

    def do_CONNECT(self):
        self.server.seen.append(self)
        self.close_connection = True
        if "Proxy-Authorization" not in self.headers:
            return self.answer(407, b"")
        with socket.create_connection((OUTSIDE, int(self.path.rpartition(":")[2]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)
        return None


class Web(ThreadingHTTPServer):
    def __init__(self, handler, address, tls):
        super().__init__((address, 0), handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.pages, self.seen, self.port = {"/": b"hello"}, [], self.server_port
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def server_bind(self):
        """Without the look-up of its own name."""
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]


def free_port(address="127.0.0.1"):
    with socket.create_server((address, 0)) as sock:
        return sock.getsockname()[1]


def answers(address, port):
    with socket.socket() as sock:
        return sock.connect_ex((address, port)) == 0


def marker():
    return "mk" + os.urandom(9).hex()


class GitOverHttp(Handler):
    def do_GET(self):
        body, (path, _, query) = self.body(), self.path.partition("?")
        if self.headers["Authorization"] != f"Basic {self.server.login}":
            return self.answer(401, b"", [("WWW-Authenticate", "Basic")])
        env = {"GIT_PROJECT_ROOT": self.server.root, "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "me"}
        env |= {"REQUEST_METHOD": self.command, "PATH_INFO": path, "QUERY_STRING": query, "PATH": os.environ["PATH"]}
        env["CONTENT_TYPE"] = self.headers["Content-Type"] or ""
        reply = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True, check=True).stdout
        head, _, content = reply.partition(b"\r\n\r\n")
        return self.answer(200, content, [line.split(": ", 1) for line in head.decode().splitlines()])

    do_POST = do_GET
