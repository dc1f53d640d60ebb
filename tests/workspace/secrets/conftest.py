"""Secrets also go to calls that have the network, so these tests use the servers and the sandbox of the proxy's."""

from tests.lanes.network.conftest import backend, looked_up, proxied_box, serve

__all__ = ["backend", "looked_up", "proxied_box", "serve"]
