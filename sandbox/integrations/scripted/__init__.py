"""A model server on loopback that replays a script, to run an agent offline. It needs only the standard library."""

from sandbox.integrations.scripted.server import ScriptedModel
from sandbox.integrations.scripted.turns import ToolCall, Turn

__all__ = ["ScriptedModel", "ToolCall", "Turn"]
