"""A sandbox provider for Inspect AI. Inspect loads this through an entry point, so `sandbox="sandbox"` is enough."""

from sandbox.integrations.extras import extra

with extra("inspect"):
    from sandbox.integrations.inspect_ai.provider import Config, Environment

__all__ = ["Config", "Environment"]
