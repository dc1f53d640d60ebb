"""Putting requests to an approver, whichever it is, and acting on the answers.

Only a clear yes approves: an approver that fails, is too slow or is missing counts as a no. An answer of `session` or
`always` adds the request's grants to the policy.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from sandbox.approval.approvers import AnyApprover, Approver, Callback, approver_failed
from sandbox.approval.grants import Grants, as_rules, asked_by_name, closed_addresses, host_grant, propose
from sandbox.approval.pending import Pending
from sandbox.approval.request import Answer, Choice, Grant, Request
from sandbox.cancel import Cancel
from sandbox.errors import PolicyError
from sandbox.places import host_home
from sandbox.policy import Policy, PolicySource

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

NO_APPROVER = "It needs a person's approval, and this sandbox has no approver."
MANAGED = "The managed policy needs a person for this; --yes cannot answer it."
BY_NAME = "Only a person or a rule's `with` can give a hidden file or a port of this machine; --yes cannot."
_ALL_EDITS = (Grant("edit", "**"),)


class Approvals:
    def __init__(self, source: PolicySource, would_allow: Callable[[Request, Policy], bool]) -> None:
        """`would_allow` judges a request again under another policy, as the pipeline would judge its call."""
        self._source = source
        self._would_allow = would_allow

    def with_grants(self, request: Request) -> Request:
        """Attach the rules that `session` and `always` would add, and take away the answers that cannot work."""
        policy, grants, futile = self._source.current(), propose(request, host_home()), []
        if not self._settled_by(grants, request, policy):
            grants = ()
        if Choice.ACCEPT_EDITS in request.choices and not self._settled_by(_ALL_EDITS, request, policy):
            futile.append(Choice.ACCEPT_EDITS)
        if closed := closed_addresses(request, policy):
            futile.append(Choice.ONCE)
            grants = tuple(dict.fromkeys((*grants, *(host_grant(host, request.port) for host in closed))))
            if closed_addresses(request, policy.granting(as_rules(grants))):  # The managed policy sets them aside.
                grants = ()
        return replace(request, grants=grants, futile=tuple(futile))

    def _settled_by(self, grants: Sequence[Grant], request: Request, policy: Policy) -> bool:
        try:
            return bool(grants) and self._would_allow(request, policy.granting(as_rules(grants)))
        except ValueError:  # A pattern is too long for a rule.
            return False

    def _from_a_flag(self, request: Request, answer: Answer) -> Answer:
        """A yes that was given before anything was asked opens no secret, and does not overrule an administrator."""
        if not answer.approved:
            return answer
        if any(asked_by_name(request)):
            return Answer.unanswered(BY_NAME)
        managed = self._source.current().managed_alone
        return answer if managed is None or self._would_allow(request, managed) else Answer.unanswered(MANAGED)

    def defer(self, request: Request) -> None:
        """Queue a request that was answered with `later`."""
        Pending(request.workspace).add(self.with_grants(request), self._source.current().approvals.expiry)

    def ask(
        self,
        requests: Sequence[Request],
        approver: AnyApprover | None,
        cancel: Cancel | None = None,
        loop: AbstractEventLoop | None = None,
    ) -> list[Answer]:
        """One answer a request. It holds no lock, and raises nothing that an approver did."""
        if approver is None or not requests:
            return [Answer.unanswered(NO_APPROVER)] * len(requests)
        asked = approver if isinstance(approver, Approver) else Callback(approver, loop)
        if asked.prompt:
            try:
                requests = [self.with_grants(request) for request in requests]
                timeout = self._source.current().approvals.timeout
            except PolicyError as error:  # It was edited during the call.
                return [Answer.unanswered(str(error))] * len(requests)
            answers = _ask_with_timeout(asked, requests, timeout, cancel or Cancel())
        else:
            answers = list(map(self._from_a_flag, requests, asked.ask(requests, cancel or Cancel())))
        answers = [replace(answer, channel=answer.channel or asked.channel) for answer in answers]
        return [self.apply_answer(request, answer) for request, answer in zip(requests, answers, strict=True)]

    def apply_answer(self, request: Request, answer: Answer) -> Answer:
        """Add the rules that an answer gives, and return the answer as it counts. `ask` does this by itself."""
        if answer.choice == Choice.LATER and request.host:
            return replace(answer, choice=Choice.NO, message="A connection cannot wait for a later answer.")
        try:
            answer = request.resolve(answer)
        except ValueError as error:
            return replace(answer, choice=Choice.NO, message=f"{error} {answer.message}".strip(), paths=None)
        if answer.approved and answer.choice not in request.choices:
            return replace(answer, choice=Choice.ONCE)
        if answer.choice == Choice.ACCEPT_EDITS:
            self._source.accept_edits_for_session()
        elif answer.choice in (Choice.SESSION, Choice.ALWAYS):
            keep = self._source.allow_for_session if answer.choice == Choice.SESSION else Grants(request.workspace).add
            try:
                keep(as_rules(request.grants))
            except (OSError, PolicyError) as error:
                return replace(answer, choice=Choice.ONCE, message=f"The rule could not be saved: {error}.")
        return answer


def _ask_with_timeout(approver: Approver, requests: Sequence[Request], timeout: float, cancel: Cancel) -> list[Answer]:
    """Ask in a thread, which is left behind if it will not stop."""
    done, stop = threading.Event(), Cancel()
    outcome: list[list[Answer]] = []

    def ask() -> None:
        try:
            answers = list(approver.ask(requests, stop))
            if len(answers) != len(requests) or not all(isinstance(answer, Answer) for answer in answers):
                raise TypeError(f"expected {len(requests)} answers")
        except BaseException as error:
            answers = [approver_failed(error)] * len(requests)
        outcome.append(answers)
        done.set()

    thread = threading.Thread(target=contextvars.copy_context().run, args=(ask,), name="sandbox-approver", daemon=True)
    thread.start()
    try:
        with cancel.calling(done.set):
            done.wait(timeout)
        if outcome and not cancel.cancelled:
            return outcome[0]
    finally:
        stop.cancel()
        if not isinstance(approver, Callback):
            thread.join(1)  # Let it restore the terminal, or take its request off the queue.
    why = "The call was cancelled." if cancel.cancelled else f"Nobody answered within {timeout:g} s."
    return [Answer.unanswered(why)] * len(requests)
