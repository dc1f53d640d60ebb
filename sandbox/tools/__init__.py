"""The registry, and one module a tool."""
