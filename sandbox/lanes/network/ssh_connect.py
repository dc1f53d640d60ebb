"""ssh's ProxyCommand: `PROXY_PORT HOST PORT`. It runs in the lane, on the standard library alone."""

import os
import socket
import sys
import threading
from contextlib import suppress


def main(proxy_port: str, host: str, port: str) -> None:
    target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    sock = socket.create_connection(("127.0.0.1", int(proxy_port)))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.sendall(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n".encode())
    answer = sock.makefile("rb")
    accepted = answer.readline().startswith(b"HTTP/1.1 200")
    while answer.readline().strip():
        pass
    if not accepted:
        sys.exit(answer.read().decode(errors="replace").strip())

    def send() -> None:
        with suppress(OSError):
            while data := os.read(0, 1 << 16):
                sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)

    threading.Thread(target=send, daemon=True).start()
    with suppress(OSError), open(1, "wb") as out:
        while data := answer.read1(1 << 16):
            out.write(data)
            out.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # To end the other thread in the usual way, glibc would load a library that an image may lack.
