"""The old name of `worker_protocol.py`."""

from sandbox.fleet.worker_protocol import Claim, Introduction, authorization

__all__ = ["Claim", "Introduction", "authorization"]
