"""Asking a person: prompts, pending requests and saved answers."""

from typing import TYPE_CHECKING

from sandbox import lazy

__all__ = [
    "Answer",
    "AnyApprover",
    "Approvals",
    "Approver",
    "Callback",
    "Choice",
    "Entry",
    "Grant",
    "Pending",
    "PendingError",
    "Queued",
    "Request",
    "Terminal",
    "defer",
    "headline",
    "label",
    "render",
    "yes",
]

if TYPE_CHECKING:
    from sandbox.approval.approvals import Approvals
    from sandbox.approval.approvers import AnyApprover, Approver, Callback, Queued, defer, yes
    from sandbox.approval.pending import Entry, Pending, PendingError
    from sandbox.approval.rendering import headline, label, render
    from sandbox.approval.request import Answer, Choice, Grant, Request
    from sandbox.approval.terminal import Terminal
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            "approvals": ("Approvals",),
            "approvers": ("AnyApprover", "Approver", "Callback", "Queued", "defer", "yes"),
            "pending": ("Entry", "Pending", "PendingError"),
            "rendering": ("headline", "label", "render"),
            "request": ("Answer", "Choice", "Grant", "Request"),
            "terminal": ("Terminal",),
        },
    )
