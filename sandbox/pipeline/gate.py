"""Where one call's connections are judged, asked about, put on record and made."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from ipaddress import ip_address
from typing import TYPE_CHECKING

from sandbox.approval import Answer, Choice, Request
from sandbox.cancel import Cancel
from sandbox.errors import SandboxError
from sandbox.lanes.network.addresses import Address, Reach, Target, name_may_reach, reach_of
from sandbox.lanes.network.proxy import Refused, Route
from sandbox.lanes.network.relay import SocketEnd, dial
from sandbox.lanes.network.upstream import Upstream
from sandbox.model import Action, Origin, Verdict
from sandbox.pipeline import wording
from sandbox.pipeline.clock import Clock
from sandbox.policy.hosts import canonical

if TYPE_CHECKING:
    from sandbox.lanes.lane import LiveLane
    from sandbox.pipeline.judged import Judged
    from sandbox.policy import Policy

_MOST_DECLINED = 10
_NOT_LISTENING = "Nothing in the sandbox listens there. The user can open a port of theirs with `with: {ports: [...]}`."
_CALL_IS_OVER = "Its call had ended, so nobody could be asked."


class Gate:
    """It serves the call's jobs too, by the policy in force at each connection."""

    def __init__(self, judged: Judged, lane: LiveLane, note: Callable[[str], None], hide: Callable[[str], str]) -> None:
        """`hide` masks the call's secrets."""
        self.clock = Clock()
        self.host_ports: set[int] = set()
        """Those that were reached on the host's loopback."""
        self._judged, self._parts, self._lane, self._note, self._hide = judged, judged.parts, lane, note, hide
        self._environ = dict(judged.caller.environ)
        # An allowed call names only hosts that rules allow, and perhaps only on some ports.
        approved = judged.verdict.hosts if judged.verdict.action is Action.ASK else ()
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
        policy = self._parts.source.current()
        verdict = policy.judge_host(*target)
        if verdict.action is Action.DENY:
            raise self._refusal(target, "denied", verdict.rule, wording.denied(verdict))
        local = [ip_address("127.0.0.1"), ip_address("::1")] if target.is_localhost else []
        known = local if target.address is None else [target.address]
        addresses = self._guarded(policy, target, known)  # nobody is asked about what would be refused anyway
        outcome = "allowed"
        if verdict.action is not Action.ALLOW:
            verdict, outcome = self._ask(target, verdict)
        try:
            here = any(reach_of(address) is Reach.LOOPBACK for address in addresses)
            upstream = None if here else Upstream.choose(self._environ, target, tunnel)
            # Only now is the name looked up, for a look-up carries data too.
            addresses = addresses or self._guarded(policy, target, _resolve(target, needed=upstream is None))
            self._record(target, outcome, verdict.rule)
            self._parts.audit.sync()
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
        refusals = [self._against(policy, target, address) for address in addresses]
        if refusals and (first := refusals[0]) and all(refusals):
            raise self._refusal(target, "blocked", *first)
        return [address for address, refusal in zip(addresses, refusals, strict=True) if not refusal]

    def _against(self, policy: Policy, target: Target, address: Address) -> tuple[Origin | None, str] | None:
        verdict, reach = policy.judge_host(str(address), target.port), reach_of(address)
        if verdict.action is Action.DENY and verdict.rule and "*" not in verdict.rule.text:
            return verdict.rule, wording.denied(verdict)
        if reach is Reach.PUBLIC or policy.names_address(str(address), target.port):
            return None
        if name_may_reach(target, reach) and policy.names_address(*target):
            return None
        if target.is_localhost:
            return None, _NOT_LISTENING
        needed = Target(target.host if name_may_reach(target, reach) else str(address), target.port)
        return None, f"{address} is a {reach} address, which only a rule can open. The user can allow `host: {needed}`."

    def _ask(self, target: Target, verdict: Verdict) -> tuple[Verdict, str]:
        """Once a host, and one question at a time. Gives the verdict that stands, and the outcome for the record."""
        key = (target.host, verdict.rule)
        if target.host in self._approved and (verdict.rule is None or verdict.rule in self._rules_shown()):
            return verdict, "approved"
        if (answer := self._answers.get(key)) and answer.approved:
            return verdict, "approved"
        with self._asking:
            if key not in self._answers:
                now = self._parts.source.current().judge_host(*target)
                if now.action is Action.ALLOW:
                    return now, "allowed"
                self._answers[key] = self._answer(target, verdict)
            answer = self._answers[key]
            if answer.approved:
                return verdict, "approved"
            why = wording.host_declined(target.host, answer)
            self._tell(target, HTTPStatus.FORBIDDEN, why)
            raise self._refusal(target, "declined", verdict.rule, why)

    def _rules_shown(self) -> set[Origin | None]:
        return {part.rule for part in self._judged.verdict.parts}

    def _answer(self, target: Target, verdict: Verdict) -> Answer:
        parts, caller, call = self._parts, self._judged.caller, self._judged.call
        if self._over.cancelled:
            return Answer(Choice.NO, _CALL_IS_OVER)
        if sum(not answer.approved for answer in self._answers.values()) >= _MOST_DECLINED:
            return Answer(Choice.NO, f"Nobody was asked, since {_MOST_DECLINED} hosts of this call were declined.")
        request = Request(
            call.id, parts.workspace, call.tool, call.args, call.cwd, verdict, host=target.host, port=target.port
        )
        asked = time.monotonic()
        with self.clock.paused():
            (answer,) = parts.approvals.ask([request], caller.approver, self._over, caller.loop)
        if self._over.cancelled and not answer.approved:
            answer = Answer(Choice.NO, "The command ended before anybody had answered.", channel="none")
        if (hidden := self._hide(target.host)) != target.host:
            verdict = self._judged.policy.judge_host(hidden, target.port)
        parts.audit.approval(call.id, answer, time.monotonic() - asked, verdict)
        return answer

    def _refusal(self, target: Target, outcome: str, rule: Origin | None, why: str) -> Refused:
        self._record(target, outcome, rule)
        return Refused(why)

    def _record(self, target: Target, outcome: str, rule: Origin | None) -> None:
        self._parts.audit.connection(self._judged.call.id, self._hide(target.host), target.port, outcome, rule)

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
