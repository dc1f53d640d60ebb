"""A policy-enforcing executor for AI agents' tool calls.

The command line's thin client imports this module, so it imports nothing: each name loads when first used.
"""

__version__ = "0.4.1"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.api import AsyncSandbox, Checkpoint, HistoryEntry, Sandbox
    from sandbox.approval import Answer, Choice, Request, Terminal, defer
    from sandbox.cancel import Cancel
    from sandbox.errors import PolicyError, SandboxError, SetupError, ToolError
    from sandbox.model import Action, Change, Effect, Image, Result, Status, Verdict
    from sandbox.remote.connecting import RemoteError, connect, connect_async
    from sandbox.tools.custom import tool

__all__ = [
    "Action",
    "Answer",
    "AsyncSandbox",
    "Cancel",
    "Change",
    "Checkpoint",
    "Choice",
    "Effect",
    "HistoryEntry",
    "Image",
    "PolicyError",
    "RemoteError",
    "Request",
    "Result",
    "Sandbox",
    "SandboxError",
    "SetupError",
    "Status",
    "Terminal",
    "ToolError",
    "Verdict",
    "connect",
    "connect_async",
    "defer",
    "tool",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'sandbox' has no attribute {name!r}")
        from importlib import import_module

        try:
            # The cheapest come first.
            for module in ("errors", "cancel", "model", "approval", "api", "tools.custom", "remote.connecting"):
                if name in vars(found := import_module(f"sandbox.{module}")):
                    break
        except AttributeError as error:  # Python would report only that the name is missing.
            raise ImportError(f"sandbox cannot be loaded on this system: {error}") from error
        globals()[name] = value = getattr(found, name)
        return value
