"""The client's patience with a server that has gone."""

import pytest

from sandbox import Cancel, RemoteError
from sandbox.remote.transport import Transport


@pytest.mark.timeout(45)  # Without the cancellation it would go on for a minute.
def test_a_cancelled_request_does_not_wait_for_the_server_to_come_back(monkeypatch):
    transport, cancel = Transport("http://127.0.0.1:1", "token", None), Cancel()

    def lose_the_connection(*_):
        raise transport._lost(ConnectionResetError())

    monkeypatch.setattr(transport, "_once", lose_the_connection)
    cancel.cancel()
    with pytest.raises(RemoteError, match="may have run"):
        transport.request("POST", "/sandboxes", {}, cancel=cancel)
