"""The test cluster's load balancer: forward.py NETWORK_NAMESPACE_FILE KUBERNETES_NAMESPACE SERVICE CERTIFICATE

It listens on this machine's loopback, prints the port, and carries each connection to the gateway over TLS that it
verifies. So a client needs no certificate, and the machine needs no route into the cluster.
"""

import asyncio
import ctypes
import os
import socket
import ssl
import sys
from contextlib import closing, suppress

CLONE_NEWNET = 0x40000000


class Forwarder:
    def __init__(self, namespace: str, service: str, certificate: str) -> None:
        self._namespace, self._service, self._certificate = namespace, service, certificate
        self._address, self._lookup = "", asyncio.Lock()

    async def serve(self, listener: socket.socket) -> None:
        await (await asyncio.start_server(self._carry, sock=listener, backlog=1024)).serve_forever()

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            known = self._address
            try:
                far_reader, far_writer = await self._connect()
            except OSError:
                await self._find_gateway(instead_of=known)
                far_reader, far_writer = await self._connect()
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if not self._address:
            raise ConnectionRefusedError
        reader, writer = await asyncio.wait_for(asyncio.open_connection(self._address, 8400), 2)
        # A node that is lost sends nothing, so only probes can end its connections.
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in {socket.TCP_KEEPIDLE: 2, socket.TCP_KEEPINTVL: 1, socket.TCP_USER_TIMEOUT: 15_000}.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        await writer.start_tls(self._tls, server_hostname=f"{self._service}.{self._namespace}.svc")
        return reader, writer

    async def _find_gateway(self, instead_of: str) -> None:
        async with self._lookup:
            if self._address != instead_of:
                return
            kubectl = await asyncio.create_subprocess_exec(
                *("kubectl", "get", "endpointslices", "--namespace", self._namespace),
                *("--selector", f"kubernetes.io/service-name={self._service}", "--output"),
                "jsonpath={.items[*].endpoints[?(@.conditions.ready==true)].addresses[0]}",
                stdout=asyncio.subprocess.PIPE,
            )
            self._address = (await kubectl.communicate())[0].decode().partition(" ")[0]
            self._tls = ssl.create_default_context(cafile=self._certificate)


async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 18):
            writer.write(data)
            await writer.drain()


def main(network: str, *gateway: str) -> None:
    # asyncio sets TCP_NODELAY only on a socket that names its protocol.
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    with open(network) as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "Cannot enter the cluster's network")
    print(listener.getsockname()[1], flush=True)
    if os.fork() == 0:
        os.setsid()
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        asyncio.run(Forwarder(*gateway).serve(listener))


if __name__ == "__main__":
    main(*sys.argv[1:])
