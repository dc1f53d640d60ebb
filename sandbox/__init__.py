"""A policy-enforcing executor for AI agents' tool calls.

The command line's thin client imports this module, so it imports nothing: each name loads when first used.
"""

__version__ = "0.2.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.api import AsyncSandbox, Sandbox
    from sandbox.approval import Answer, Choice, Request, Terminal, defer
    from sandbox.cancel import Cancel
    from sandbox.errors import PolicyError, SandboxError, SetupError, ToolError
    from sandbox.model import Action, Change, Effect, Image, Result, Status, Verdict
    from sandbox.tools.custom import tool

__all__ = [
    "Action",
    "Answer",
    "AsyncSandbox",
    "Cancel",
    "Change",
    "Choice",
    "Effect",
    "Image",
    "PolicyError",
    "Request",
    "Result",
    "Sandbox",
    "SandboxError",
    "SetupError",
    "Status",
    "Terminal",
    "ToolError",
    "Verdict",
    "defer",
    "tool",
]

_HOMES = {
    "api": ("AsyncSandbox", "Sandbox"),
    "approval": ("Answer", "Choice", "Request", "Terminal", "defer"),
    "cancel": ("Cancel",),
    "errors": ("PolicyError", "SandboxError", "SetupError", "ToolError"),
    "model": ("Action", "Change", "Effect", "Image", "Result", "Status", "Verdict"),
    "tools.custom": ("tool",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in __all__:
            from sandbox.lazy import exports

            return exports(__name__, _HOMES)(name)
        raise AttributeError(f"module 'sandbox' has no attribute {name!r}")
