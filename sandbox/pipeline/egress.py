"""Where one call's connections are decision, asked about, put on record and made.

The lane's proxy asks the `EgressAuthorizer` about each target. A host that no rule names is a question for a person, in
mid-command, and the command's timeout stands still meanwhile. A name is looked up only once it is allowed, since a
look-up carries data too, and each address that it gives is checked again.
"""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from http import HTTPStatus
from ipaddress import ip_address
from time import monotonic
from typing import TYPE_CHECKING

from sandbox.approval import Answer, Choice, Request
from sandbox.cancel import Cancel
from sandbox.errors import SandboxError
from sandbox.lanes.network.addresses import Address, AddressScope, Target, name_opens, scope_of
from sandbox.lanes.network.proxy import Refused, Route, Upstream
from sandbox.lanes.network.relay import SocketEnd, dial
from sandbox.lanes.network.reserved_ports import RESERVED, is_reserved
from sandbox.model import Action, Ending, Finished, Origin, Process, Verdict
from sandbox.pipeline import messages
from sandbox.policy.hosts import canonical

if TYPE_CHECKING:
    from sandbox.lanes.lane import LiveLane
    from sandbox.pipeline.decide import Decision
    from sandbox.pipeline.services import Caller, Services
    from sandbox.policy import Policy


MAX_DECLINED = 10
_NOT_LISTENING = "Nothing in the sandbox listens there. To ask for the user's port, start with `# sandbox: ports={}`."
_CALL_IS_OVER = "Its call had ended, so nobody could be asked."


class EgressAuthorizer:
    """One call's. It serves the call's jobs too, by the policy in force at each connection."""

    def __init__(
        self,
        services: Services,
        caller: Caller,
        decision: Decision,
        lane: LiveLane,
        note: Callable[[str], None],
        hide: Callable[[str], str],
    ) -> None:
        """`hide` masks the call's secrets."""
        self.timeout = PausableTimeout()
        self.host_ports: set[int] = set()
        """Those that were reached on the host's loopback."""
        self._services, self._caller, self._decision = services, caller, decision
        self._lane, self._note, self._hide = lane, note, hide
        self._environ = dict(caller.environ)
        # An allowed call names only hosts that rules allow, and perhaps only on some ports.
        approved = decision.verdict.hosts if decision.verdict.action is Action.ASK else ()
        self._approved = frozenset(map(canonical, approved))
        self._answers: dict[tuple[str, Origin | None], Answer] = {}
        self._asking = threading.RLock()
        self._over = Cancel()

    def route(self, target: Target, tunnel: bool) -> Route:
        """The proxy's `Router`."""
        if target.is_localhost:
            with suppress(OSError):
                return Route(self._lane.connect(target.port))
        try:
            return self._route(target, tunnel)
        except Refused as refusal:
            status, why = refusal.status, str(refusal)
        except SandboxError as error:
            status, why = HTTPStatus.BAD_GATEWAY, str(error)
        raise Refused(self._tell(target, status, why), status)

    def stop_asking(self) -> None:
        """Withdraw an open question. When this returns, it is on record and in the notes."""
        self._over.cancel()
        with self._asking:
            pass

    def _route(self, target: Target, tunnel: bool) -> Route:
        policy = self._services.source.current()
        verdict = policy.judge_host(*target)
        if verdict.action is Action.DENY:
            raise self._refusal(target, "denied", verdict.rule, messages.denied(verdict))
        local = [ip_address("127.0.0.1"), ip_address("::1")] if target.is_localhost else []
        known = local if target.address is None else [target.address]
        addresses = self._guarded(policy, target, known)  # nobody is asked about what would be refused anyway
        outcome = "allowed"
        if verdict.action is not Action.ALLOW:
            verdict, outcome = self._ask(target, verdict)
        try:
            here = any(scope_of(address) is AddressScope.LOOPBACK for address in addresses)
            upstream = None if here else Upstream.choose(self._environ, target, tunnel)
            # Only now is the name looked up, for a look-up carries data too.
            if not addresses:
                found = _resolve(target, needed=upstream is None)
                if outcome == "approved":
                    self._ask_for_a_rule(target, verdict, found)
                addresses = self._guarded(self._services.source.current(), target, found)
            self._record(target, outcome, verdict.rule)
            self._services.audit.sync()
            if upstream is None:
                plug = SocketEnd(dial(addresses, target.port))
                self.host_ports.update([target.port] if here else ())
                return Route(plug)
            return Route(upstream.tunnel(target)) if tunnel else Route(upstream.connect(), upstream)
        except OSError as error:
            self._record(target, "failed", verdict.rule)
            raise Refused(f"{error.strerror or error}.", HTTPStatus.BAD_GATEWAY) from None

    def _guarded(self, policy: Policy, target: Target, addresses: list[Address]) -> list[Address]:
        """Those of a host's addresses that may be reached. If there are some, but none such, it is refused."""
        if is_reserved(target, addresses):
            raise self._refusal(target, "blocked", None, RESERVED)
        refusals = [self._against(policy, target, address) for address in addresses]
        if refusals and (first := refusals[0]) and all(refusals):
            raise self._refusal(target, "blocked", *first)
        return [address for address, refusal in zip(addresses, refusals, strict=True) if not refusal]

    def _against(self, policy: Policy, target: Target, address: Address) -> tuple[Origin | None, str] | None:
        verdict, scope = policy.judge_host(str(address), target.port), scope_of(address)
        if verdict.action is Action.DENY and verdict.rule and "*" not in verdict.rule.text:
            return verdict.rule, messages.denied(verdict)
        if scope is AddressScope.PUBLIC or policy.names_address(str(address), target.port):
            return None
        if name_opens(target, scope) and policy.names_address(*target):
            return None
        if target.is_localhost:
            return None, _NOT_LISTENING.format(target.port)
        needed = Target(target.host if name_opens(target, scope) else str(address), target.port)
        return None, f"{address} is a {scope} address, which only a rule can open. The user can allow `host: {needed}`."

    def _ask(self, target: Target, verdict: Verdict) -> tuple[Verdict, str]:
        """Once a host, and one question at a time. Gives the verdict that stands, and the outcome for the record."""
        key = (target.host, verdict.rule)
        if target.host in self._approved and (verdict.rule is None or verdict.rule in self._rules_shown()):
            return verdict, "approved"
        if (answer := self._answers.get(key)) and answer.approved:
            return verdict, "approved"
        with self._asking:
            if key not in self._answers:
                now = self._services.source.current().judge_host(*target)
                if now.action is Action.ALLOW:
                    return now, "allowed"
                self._answers[key] = self._answer(target, verdict)
            answer = self._answers[key]
            if answer.approved:
                return verdict, "approved"
            why = messages.host_declined(target.host, answer)
            self._tell(target, HTTPStatus.FORBIDDEN, why)
            raise self._refusal(target, "declined", verdict.rule, why)

    def _ask_for_a_rule(self, target: Target, verdict: Verdict, addresses: list[Address]) -> None:
        """A yes to a name does not open the private network that it turns out to lead to. Offer the rule that does."""
        if not addresses or any(scope_of(address) is not AddressScope.PRIVATE for address in addresses):
            return
        with self._asking:
            policy, key = self._services.source.current(), (str(target), None)
            refusals = [self._against(policy, target, address) for address in addresses]
            if key not in self._answers and all(refusal and refusal[0] is None for refusal in refusals):
                why = f"{target.host} is at {addresses[0]}, a private address, which only a rule can open"
                self._answers[key] = self._answer(target, replace(verdict, reason=why, parts=()), Choice.ONCE)

    def _rules_shown(self) -> set[Origin | None]:
        return {part.rule for part in self._decision.verdict.parts}

    def _answer(self, target: Target, verdict: Verdict, *futile: Choice) -> Answer:
        services, caller, call = self._services, self._caller, self._decision.call
        if self._over.cancelled:
            return Answer(Choice.NO, _CALL_IS_OVER)
        if sum(not answer.approved for answer in self._answers.values()) >= MAX_DECLINED:
            return Answer(Choice.NO, f"Nobody was asked, since {MAX_DECLINED} hosts of this call were declined.")
        request = Request(
            call.id,
            services.workspace.path,
            call.tool,
            call.args,
            call.cwd,
            verdict,
            host=target.host,
            port=target.port,
            futile=futile,
        )
        asked = time.monotonic()
        with self.timeout.paused():
            (answer,) = services.approvals.ask([request], caller.approver, self._over, caller.loop)
        if self._over.cancelled and not answer.approved:
            answer = Answer.unanswered("The command ended before anybody had answered.")
        if (hidden := self._hide(target.host)) != target.host:
            verdict = self._decision.policy.judge_host(hidden, target.port)
        services.audit.approval(call.id, answer, time.monotonic() - asked, verdict)
        return answer

    def _refusal(self, target: Target, outcome: str, rule: Origin | None, why: str) -> Refused:
        self._record(target, outcome, rule)
        return Refused(why)

    def _record(self, target: Target, outcome: str, rule: Origin | None) -> None:
        self._services.audit.connection(self._decision.call.id, self._hide(target.host), target.port, outcome, rule)

    def _tell(self, target: Target, status: HTTPStatus, why: str) -> str:
        what = "refused a connection to" if status is HTTPStatus.FORBIDDEN else "could not connect to"
        self._note(text := f"The sandbox's proxy {what} {target}. {why[:1].upper()}{why[1:]}")
        return text


def _resolve(target: Target, needed: bool) -> list[Address]:
    """Behind the user's proxy, this machine may be unable to look up outside names at all."""
    try:
        found = socket.getaddrinfo(target.host, target.port, type=socket.SOCK_STREAM)
    except OSError:
        if needed:
            raise
        return []
    return list(dict.fromkeys(ip_address(entry[4][0]) for entry in found))


MAX_PAUSE = 24 * 3600.0
"""Seconds beyond its timeout after which the lane ends the command by itself."""


class PausableTimeout:
    """For one command, with one pause at a time."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._deadline = 0.0
        self._paused = self._over = self._ran_out = False

    def run(self, run: Callable[[Process], Finished], process: Process) -> Finished:
        stop = Cancel()
        self._deadline = monotonic() + process.timeout
        threading.Thread(target=self._count, args=[stop], name="sandbox-timeout", daemon=True).start()
        with ExitStack() as stack:
            stack.callback(self._stop)
            if process.cancel:
                stack.enter_context(process.cancel.calling(stop.cancel))
            finished = run(replace(process, timeout=process.timeout + MAX_PAUSE, cancel=stop))
        timed_out = self._ran_out and finished.ending is Ending.CANCELLED
        return replace(finished, ending=Ending.TIMEOUT) if timed_out else finished

    @contextmanager
    def paused(self) -> Iterator[None]:
        began, self._paused = monotonic(), True
        try:
            yield
        finally:
            with self._changed:
                self._deadline += monotonic() - began
                self._paused = False
                self._changed.notify()

    def _stop(self) -> None:
        with self._changed:
            self._over = True
            self._changed.notify()

    def _count(self, stop: Cancel) -> None:
        with self._changed:
            while not self._over and (self._paused or monotonic() < self._deadline):
                self._changed.wait(None if self._paused else min(self._deadline - monotonic(), MAX_PAUSE))
            self._ran_out = not self._over
        if self._ran_out:
            stop.cancel()
