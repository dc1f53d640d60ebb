"""Moved to `sandbox_registry.py`."""

from sandbox.server.sandbox_registry import *  # noqa: F403
