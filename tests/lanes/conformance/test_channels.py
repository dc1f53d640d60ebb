import hashlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox.model import Lane
from tests.support import until

ECHO = """
import socket
server = socket.create_server(("127.0.0.1", 8800))
print("ready", flush=True)
client, _ = server.accept()
while data := client.recv(65536):
    client.sendall(data)
"""


def test_bytes_cross_both_ways_to_a_server_in_the_lane(driver):
    data = random.Random(1).randbytes(5_000_000)
    with driver.lanes.lease(Lane.WRITE) as lease, ThreadPoolExecutor() as pool:
        driver.read_until(lease.start(driver.process((lease.lane.plan.python, "-c", ECHO))).id, b"ready")
        channel = lease.lane.connect(8800)
        pool.submit(lambda: (channel.sendall(data), channel.shutdown()))
        echoed = b"".join(iter(channel.recv, b""))
        channel.close()
    assert hashlib.sha256(echoed).digest() == hashlib.sha256(data).digest()


def test_a_connection_made_in_the_lane_arrives_on_the_host(driver):
    with driver.lanes.lease(Lane.WRITE) as lease, ThreadPoolExecutor() as pool:
        listener = lease.lane.listen(0)
        call = pool.submit(
            driver.say, f"exec 3<>/dev/tcp/127.0.0.1/{listener.address}; echo ping >&3; cat <&3", Lane.WRITE
        )
        channel = listener.accept()
        assert channel.recv() == b"ping\n"
        channel.sendall(b"pong")
        channel.close()
        assert call.result() == "pong"
        waiting = pool.submit(listener.accept)
        driver.say("true", Lane.WRITE)
        listener.close()
        assert waiting.result(30) is None


def test_a_channel_that_nobody_reads_holds_up_no_call(driver):
    with driver.lanes.lease(Lane.WRITE) as lease:
        listener = lease.lane.listen(0)
        job = driver.start(f"yes > /dev/tcp/127.0.0.1/{listener.address}")
        channel = listener.accept()
        assert driver.say("sleep 0.2; echo free", Lane.WRITE) == "free"
        assert channel.recv().startswith(b"y\n")
        channel.close()
        listener.close()
        until(lambda: not driver.jobs.get(job).running)


def test_a_port_that_nothing_listens_on_refuses(driver):
    with driver.lanes.lease(Lane.WRITE) as lease, pytest.raises(ConnectionRefusedError):
        lease.lane.connect(8801)
