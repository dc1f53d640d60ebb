"""What programs in a lane need in order to connect out: the proxy's variables, SSH's settings and the SSH agent."""

from __future__ import annotations

import os
import re
import shlex
import socket
from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files

from sandbox.errors import LaneError
from sandbox.fs.paths import read_regular
from sandbox.lanes.lane import LiveLane
from sandbox.lanes.network.relay import Acceptor, End, SocketEnd
from sandbox.model import Process

FOLDER = "/dev/shm/.sandbox"
"""Each lane has its own, and it goes with the lane. The lanes' /etc/ssh/ssh_config includes `ssh_config` from here."""
LOCALHOST = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
MAX_SSH_FILE = 16 << 20
MAX_AGENT_MESSAGE = 256 << 10

_URLS = (
    *("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"),
    *("npm_config_proxy", "npm_config_https_proxy", "YARN_HTTP_PROXY", "YARN_HTTPS_PROXY", "CARGO_HTTP_PROXY"),
)
_TIMEOUTS = ("PIP_TIMEOUT", "UV_HTTP_TIMEOUT", "CARGO_HTTP_TIMEOUT")
"""These clients would give up after half a minute or less, while a person is still reading the prompt."""
_RETRIES = {"NPM_CONFIG_FETCH_RETRIES": "2", "PIP_RETRIES": "5", "CARGO_NET_RETRY": "3"}
"""The clients' own defaults. Lanes without the network have none."""
_SSH_SETTING = re.compile(r"\s*(host|match|hostname|hostkeyalias|user|port)[\s=]+(\S.*)", re.IGNORECASE)
_LIST, _SIGN = b"\x0b", b"\x0d"
_BIND_SESSION = b"\x1b\0\0\0\x18session-bind@openssh.com"
_FAILURE = b"\0\0\0\x01\x05"


def variables(port: int, direct: Iterable[str], timeout: float, env: Mapping[str, str]) -> dict[str, str]:
    """`direct` are the hosts that bypass the proxy, and `env` is what the policy sets."""
    java = [f"-D{kind}.proxy{key}" for kind in ("http", "https") for key in ("Host=127.0.0.1", f"Port={port}")]
    return {
        **dict.fromkeys(_URLS, f"http://127.0.0.1:{port}"),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(direct)),
        **{name: env.get(name, str(max(round(timeout), 30))) for name in _TIMEOUTS},
        **{name: " ".join([*java, env.get(name, "")]).strip() for name in ("MAVEN_OPTS", "GRADLE_OPTS")},
        "NODE_USE_ENV_PROXY": "1",
        **{name: env.get(name, usual) for name, usual in _RETRIES.items()},
    }


def set_up_ssh(lane: LiveLane, port: int, home: str | None) -> None:
    """Send SSH through the proxy. With the user's `home`, it also knows their hosts' keys and short names."""
    command = shlex.join((lane.plan.python, "-I", "-S", f"{FOLDER}/connect.py", str(port))).replace("%", "%%")
    own = f"Host *\nProxyCommand {command} %h %p\nGlobalKnownHostsFile {FOLDER}/known_hosts\n"
    keys = (f"{home}/.ssh/known_hosts", "/etc/ssh/ssh_known_hosts") if home else ()
    names = ssh_names(os.fsdecode(_read(f"{home}/.ssh/config"))) if home else ""
    contents = {
        "connect.py": files(__package__).joinpath("ssh_connect.py").read_bytes(),
        "known_hosts": b"\n".join(map(_read, keys)),
        "ssh_config": os.fsencode(own + names),
    }
    place(lane, contents)


def ssh_names(config: str) -> str:
    """What an SSH configuration says about where a host is and who logs in there, and nothing else."""
    kept, matching = [], False
    for key, value in (found.groups() for line in config.splitlines() if (found := _SSH_SETTING.match(line))):
        if key.lower() in ("host", "match"):
            matching = key.lower() == "match"
        if not matching:
            kept.append(f"{key} {value}\n")
    return "".join(kept)


def place(lane: LiveLane, contents: Mapping[str, bytes]) -> None:
    """Make `FOLDER`, with these text files in it."""
    texts = {name: shlex.quote(os.fsdecode(data.replace(b"\0", b""))) for name, data in contents.items()}
    steps = [f"umask 077 && mkdir -p {FOLDER}", *(f"printf %s {text} >{FOLDER}/{name}" for name, text in texts.items())]
    finished = lane.run(Process("PATH=/usr/bin:/bin:$PATH; " + " && ".join(steps), "/", 60))
    if finished.exit_code != 0:
        cause = finished.stderr.head.decode(errors="replace").strip() or finished.ending
        raise LaneError(f"The lane could not be prepared for the network ({cause}). The command did not run.")


def _read(path: str) -> bytes:
    return read_regular(path, MAX_SSH_FILE) or b""


def serve_ssh_agent(near: End, acceptor: Acceptor, path: str) -> None:
    """Let a lane list keys and sign with the user's agent. It cannot lock the agent, or add, load or drop keys."""
    sock = socket.socket(socket.AF_UNIX)
    with acceptor.holding(SocketEnd(sock)) as agent:
        sock.connect(path)
        replies = _messages(agent)
        for request in _messages(near):
            if request[4:].startswith((_LIST, _SIGN, _BIND_SESSION)):
                agent.sendall(request)
                near.sendall(next(replies, _FAILURE))
            else:
                near.sendall(_FAILURE)


def _messages(end: End) -> Iterator[bytes]:
    """Each with the four bytes that give its length."""
    buffer = b""
    while data := end.recv():
        buffer += data
        while len(buffer) >= (length := 4 + int.from_bytes(buffer[:4])):
            yield buffer[:length]
            buffer = buffer[length:]
        if len(buffer) > MAX_AGENT_MESSAGE:
            return
