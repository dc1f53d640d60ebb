import os
import sys
from pathlib import Path

import pytest

from sandbox import Sandbox, places
from sandbox.service import ipc


@pytest.mark.parametrize("value", [None, "", "/somewhere/else"])
def test_the_client_looks_in_the_state_folder(monkeypatch, value, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME")
    if value is not None:
        monkeypatch.setenv("XDG_STATE_HOME", value and f"{tmp_path}{value}")
    assert Path(ipc.socket_folder()).parent == places.state_dir()


def test_only_what_shapes_lanes_sets_services_apart():
    name = ipc.socket_name("/ws", {"PATH": "/bin", "OLDPWD": "/a"})
    assert name == ipc.socket_name("/ws", {"GH_TOKEN": "x", "PATH": "/bin"})
    assert name != ipc.socket_name("/ws", {"PATH": "/sbin"})
    assert name != ipc.socket_name("/ws2", {"PATH": "/bin"})


def test_a_service_gets_every_variable_that_a_sandbox_reads_from_its_process(workspace, backend, monkeypatch):
    read, look_up = set(), type(os.environ).__getitem__
    spared = ("variables",)  # A policy's `env`, for which the service passes each caller's own.

    def noting(environ, name):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"] == "collections.abc":  # `get` and `in`
            frame = frame.f_back
        if frame.f_globals["__name__"].startswith("sandbox.") and frame.f_code.co_name not in spared:
            read.add(name)
        return look_up(environ, name)

    environ = dict(os.environ)
    monkeypatch.setattr(type(os.environ), "__getitem__", noting)
    with Sandbox(workspace, approver=lambda request: True, backend=backend, environ=environ) as box:
        for args in ({"command": "ls"}, {"command": "touch a"}, {"command": "true", "network": True}):
            assert box.call("bash", args).status == "ok"
    assert "PATH" in read
    assert read == set(ipc.service_environ(dict.fromkeys(read, "")))
