"""Asking a person: prompts, pending requests and saved answers.

The thin client loads this package to show a prompt, so `approvals` and `grants`, which need the policy, are left out.
"""

from sandbox.approval.approvers import AnyApprover, Approver, Callback, Queued, defer, yes
from sandbox.approval.pending import Pending, PendingError, PendingRequest
from sandbox.approval.rendering import headline, label, render
from sandbox.approval.request import NO_CHANNEL, Answer, Choice, Grant, Request
from sandbox.approval.terminal import Terminal

__all__ = [
    "NO_CHANNEL",
    "Answer",
    "AnyApprover",
    "Approver",
    "Callback",
    "Choice",
    "Grant",
    "Pending",
    "PendingError",
    "PendingRequest",
    "Queued",
    "Request",
    "Terminal",
    "defer",
    "headline",
    "label",
    "render",
    "yes",
]
