"""The host's side of the protocol, against a runner that says whatever it likes."""

import random
import socket
import struct
import threading

import pytest

from sandbox.errors import LaneError, SetupError
from sandbox.lanes.backends.backend import Backend, Connection
from sandbox.lanes.backends.docker import _Container
from sandbox.lanes.lane import open_lane
from sandbox.lanes.plan import Plan
from sandbox.lanes.scratch import Scratch
from sandbox.lanes.stream import LaneStream
from sandbox.model import Limits, Process
from sandbox.runner import protocol

READY = protocol.encode(0, {"ready": {}})
STREAM = {"head": 2, "tail": 0, "size": 2, "saved": 0, "file": None}
RESULT = {"result": "exit", "exit_code": 0, "streams": [STREAM], "cwd": "/", "killed": 0, "job": False}


class Liar(Backend, Connection):
    """Greets with one string of bytes, and answers the first request with another."""

    name = "lying"

    def __init__(self, greeting, answer):
        self.socket, theirs = socket.socketpair()
        self.disposed = False
        threading.Thread(target=self._talk, args=(theirs, greeting, answer), daemon=True).start()

    def _talk(self, sock, greeting, answer):
        with sock:
            sock.sendall(greeting)
            heard = b""
            while data := sock.recv(1 << 20):
                heard = heard[-20:] + data
                if b"the-request" in heard:
                    sock.sendall(answer)
                    return

    has_cgroups = False

    def can_run(self, image, runtime):
        return True

    def why_no_view(self):
        return None

    def connect(self, plan, limits, scratch):
        return self

    def stderr_tail(self):
        return "\x1b[2Jgoodbye"

    def dispose(self, timeout):
        self.disposed = True


@pytest.fixture
def ask():
    scratch = Scratch()

    def ask(liar):
        lane = open_lane(liar, Plan((), (), "python3"), Limits(), scratch)
        return lane.run(Process("the-request", "/", 30, keep=100))

    yield ask
    scratch.close()


def result(payload=b"hi", stream=(), **fields):
    return protocol.encode(1, {**RESULT, "streams": [{**STREAM, **dict(stream)}], **fields}, payload)


def raw(text):
    return struct.pack("<QII", 1, len(text), 0) + text


def test_an_honest_answer_is_believed_and_frames_for_nobody_are_dropped(ask):
    assert ask(Liar(READY, protocol.encode(99, RESULT) + result())).stdout.head == b"hi"


LIES = {
    "noise": b"\xff" * 64,
    "not JSON": raw(b"{oops"),
    "not an object": raw(b"[1]"),
    "nested without end": raw(b"[" * 100_000),
    "no fields": protocol.encode(1, {}),
    "unknown ending": result(result="fine"),
    "exit code as text": result(exit_code="0"),
    "exit code out of range": result(exit_code=-1),
    "streams as numbers": result(streams=[1]),
    "more than was sent": result(stream={"head": 3, "size": 3}),
    "more than was asked for": result(b"x" * 101, stream={"head": 101, "size": 101}),
    "a file elsewhere": result(stream={"file": "/tmp/sandbox-output/../../etc/passwd"}),
    "errno as a list": protocol.encode(1, {"errno": [], "message": ""}),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_malformed_answer_ends_the_lane(ask, lie):
    liar = Liar(READY, LIES[lie])
    with pytest.raises(LaneError, match="broke the protocol"):
        ask(liar)
    assert liar.disposed


def test_a_directory_that_is_no_path_is_ignored(ask):
    assert ask(Liar(READY, result(cwd="../x"))).cwd is None


def test_half_an_answer_is_an_error_that_shows_its_stderr_harmlessly(ask):
    with pytest.raises(LaneError, match=r"saying: \\x1b\[2Jgoodbye"):
        ask(Liar(READY, result()[:-1]))


def test_a_lane_that_does_not_greet_properly_is_a_set_up_error(ask):
    liar = Liar(b"bash: python3: command not found\n", b"")
    with pytest.raises(SetupError, match="A lying lane did not start"):
        ask(liar)
    assert liar.disposed


def pieces(data, chance):
    while data:
        size = chance.choice((1, 3, 8, 17, 4000))
        yield data[:size]
        data = data[size:]


@pytest.mark.parametrize("seed", range(20))
def test_frames_survive_any_splitting_and_dockers_wrapping(seed):
    chance = random.Random(seed)
    frames = [(n, {"name": "é\udcff\0" * n}, chance.randbytes(chance.choice((0, 5, 3000)))) for n in range(8)]
    wrapped = b""
    for piece in pieces(b"".join(protocol.encode(*frame) for frame in frames), chance):
        wrapped += struct.pack(">BxxxI", 1, len(piece)) + piece + struct.pack(">BxxxI", 2, 1) + b"!"
    container, decoder = _Container(None, "", [], None, None), protocol.Decoder()
    found = [frame[:3] for piece in pieces(wrapped, chance) for frame in decoder.feed(container.unwrap(piece))]
    assert found == frames
    assert set(container.stderr_tail()) == {"!"}


@pytest.mark.parametrize("end", [socket.SHUT_WR, socket.SHUT_RDWR], ids=["left unread", "closed"])
def test_a_write_to_a_container_that_has_died_fails_with_its_last_words(end):
    ours, engine = socket.socketpair()
    with ours, engine:
        engine.sendall(b"\2\0\0\0\0\0\0\4oops")
        engine.shutdown(end)
        with pytest.raises(LaneError, match="it ended, saying: oops"):
            LaneStream(_Container(None, "", [], ours, None)).write(bytes(8 << 20))
