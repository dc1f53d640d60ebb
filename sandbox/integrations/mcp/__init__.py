"""A sandbox's tools as an MCP server. It needs the `mcp` extra."""

from sandbox.integrations.extras import extra

with extra("mcp"):
    from sandbox.integrations.mcp.handlers import make_server
    from sandbox.integrations.mcp.stdio import serve

__all__ = ["make_server", "serve"]
