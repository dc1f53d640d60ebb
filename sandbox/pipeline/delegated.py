"""Calls of an agent that has its own tools and its own prompt. They are judged and recorded now, and end later."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from sandbox.approval import Answer, Choice, Request
from sandbox.errors import ToolError
from sandbox.fs.paths import covered
from sandbox.model import Action, Call, Change, Effect, Lane, Part, Result, Status, Verdict
from sandbox.pipeline import wording
from sandbox.pipeline.flight import Flight, new_id
from sandbox.pipeline.judged import Judged
from sandbox.policy import Intent, Policy, PolicyContext
from sandbox.policy.judge_paths import shown
from sandbox.workspace.mounts.quarantine import permit

if TYPE_CHECKING:
    from sandbox.pipeline.caller import Caller
    from sandbox.pipeline.parts import Parts
    from sandbox.tools.base import Outcome

_PIECE = 1 << 20
_FOLLOW = 0.25


class Command(Flight):
    """A bash call that has done all that needs no approval, and waits for the agent to go on with it."""

    def __init__(self, parts: Parts, caller: Caller, args: Mapping[str, Any]) -> None:
        parts.ready()
        super().__init__(parts, caller, "bash", args)
        if judged := self.judged:
            self.judged = _Tracked(**{field.name: getattr(judged, field.name) for field in fields(Judged)})
        self.start()
        self._since = time.monotonic()

    @property
    def request(self) -> Request | None:
        """What a person has yet to be asked."""
        return self.step.request() if self.step and self.question else None

    def refusal(self) -> str:
        """If the call cannot go on, close its record and say why."""
        if self._result:
            goes_on = "ending" in self._result.data and not self._result.fault  # a preview that changed nothing
        elif self._answer:
            goes_on = self._answer.approved
        else:
            goes_on = self.question or (self.step is not None and self.step.verdict.action is Action.ALLOW)
        return "" if goes_on else self.land().output

    def consult(self) -> None:
        """Put the question to the caller's approver."""
        Flight.ask([self])

    def carry_on(self, answer: Answer) -> Result:
        """Take the last step. `answer` counts if the question is still open. `data["cwd"]` is where bash ended."""
        if request := self.request:
            self._attempt(self._answered, request, answer, time.monotonic() - self._since)
        self._attempt(self._judge_again)
        return self.land()

    def drop(self, status: Status, why: str) -> None:
        if self._result is None and self.step:
            self._result = replace(self.step.refuse(why), status=status)
        self.land()

    def follow(self, job: str, write: Callable[[bytes], None]) -> int | None:
        """Pass on a job's output until it ends, and return its exit code. Cancelling the call stops it."""
        jobs = self._parts.jobs
        while not self._caller.cancel.cancelled:
            state, output = jobs.output(job, _FOLLOW, _PIECE)
            cut = b"\n[sandbox: output was cut here.]\n" if output.size > len(output.head) + len(output.tail) else b""
            write(output.head + cut + output.tail)
            if not state.running:
                return state.exit_code
        return jobs.stop(job).exit_code

    def _judge_again(self) -> None:
        """Also a call that needed no answer, since the agent may have held it at a prompt of its own."""
        if self.step and not self._result and (verdict := self._denial_since(self.step)):
            self._result = self.step.refuse(wording.denied(verdict))


class _Tracked(Judged):
    def result(self, outcome: Outcome, lane: Lane | None, *notes: str, **fields: Any) -> Result:
        return super().result(replace(outcome, data={**outcome.data, "cwd": outcome.cwd}), lane, *notes, **fields)


@dataclass(frozen=True, slots=True)
class Use:
    """What an agent's own tool would do on the host. Paths are absolute, and resolved as the host does."""

    tool: str
    """Our name for it where we have one, so that `tool` rules bind it."""
    args: Mapping[str, Any]
    reads: tuple[str, ...] = ()
    edits: tuple[str, ...] = ()
    changes: Callable[[], tuple[Change, ...]] = tuple
    """What to record, and to show if a person is asked."""
    hosts: tuple[str, ...] = ()
    understood: bool = True
    """If not, only a rule that denies it or asks about it applies."""
    strangers: frozenset[str] = frozenset()
    """Those of its paths in /tmp that are the host's own, and no copy of the sandbox's."""
    obstacle: str = ""
    """Why the tool cannot be held to the rules, if it cannot."""


class Delegated:
    """A call that the agent's own tool carries out. What it then changes is not observed."""

    def __init__(self, parts: Parts, caller: Caller, use: Use) -> None:
        parts.ready()
        self._policy = parts.policy()
        parts.secrets.refresh()
        try:
            if use.edits:
                parts.secrets.refuse_masks(use.args)
        except ToolError as error:
            use = replace(use, obstacle=str(error))
        self._parts, self._caller, self._use = parts, caller, use
        self._since = time.monotonic()
        self._answer: Answer | None = None
        self._permits = ExitStack()
        self._proposed: tuple[Change, ...] = ()
        cwd = caller.cwd or parts.workspace
        self.call = Call(new_id(), use.tool, use.args, cwd, caller.run, caller.agent, caller.via)
        self.verdict = _judge(use, parts, self._policy, parts.scene(cwd))
        parts.audit.begin(self.call, self.verdict, self._policy, False)

    @property
    def question(self) -> bool:
        return self._answer is None and self.verdict.action in (Action.ASK, Action.PREVIEW) and self._policy.prompts

    @property
    def request(self) -> Request | None:
        if not self.question:
            return None
        call, workspace, changes = self.call, self._parts.workspace, self._propose()
        binding = hashlib.sha256(ascii((call, self._use.reads, self._use.edits)).encode()).hexdigest()
        return Request(call.id, workspace, call.tool, call.args, call.cwd, self.verdict, changes, binding=binding)

    def refusal(self) -> str:
        """If the call cannot go on, close its record and say why."""
        if self.verdict.action is Action.DENY:
            why = self._use.obstacle if self.verdict.reason == self._use.obstacle else wording.denied(self.verdict)
        elif self._answer:
            why = "" if self._answer.approved else wording.declined(self.verdict, self._answer)
        else:
            why = "" if self.question or self.verdict.action is Action.ALLOW else wording.NEVER_ASKS
        if why:
            self.drop(Status.DENIED, why)
        return why

    def consult(self) -> None:
        """Put the question to the caller's approver. A rule that forbids the call by then has the last word."""
        parts, caller = self._parts, self._caller
        try:
            request = self.request
            assert request
            self._answered(parts.approvals.ask([request], caller.approver, caller.cancel)[0])
            verdict = _judge(self._use, parts, parts.policy(), parts.scene(self.call.cwd))
        except Exception as error:
            self.drop(Status.ERROR, str(error))
            raise
        if verdict.action is Action.DENY:
            self.verdict = verdict

    def release(self) -> None:
        """Call just before the agent is told to go on."""
        if self.verdict.effect is not Effect.READ_ONLY:
            self._propose()
            self._parts.audit.sync()
        if protected := self.verdict.access.writable:  # or a job's guard would quarantine what appears there
            self._permits.enter_context(permit(self._parts.workspace, protected))

    def complete(self, status: Status, output: str, answer: Answer) -> None:
        """The agent's tool has run. `answer` counts if the question was still open."""
        if self.question:
            self._answered(answer)
        if status is Status.OK and self.verdict.effect is Effect.MUTATING and self._use.edits:
            self._parts.store.remember_direct(self.call.id)
        self.drop(status, output)

    def drop(self, status: Status, why: str) -> None:
        with self._permits:
            result = Result(status, why, id=self.call.id, verdict=self.verdict, duration=time.monotonic() - self._since)
            self._parts.audit.finish(replace(result, changes=self._proposed), () if status is Status.DENIED else None)

    def _propose(self) -> tuple[Change, ...]:
        """What the tool means to change. It goes on record, and can be worked out only before the tool runs."""
        scene = self._parts.scene(self.call.cwd)
        self._proposed = self._proposed or tuple(
            replace(change, protected=self._policy.protects(os.path.join(scene.workspace, change.path), scene))
            for change in self._use.changes()
        )
        return self._proposed

    def _answered(self, answer: Answer) -> None:
        self._answer = replace(answer, choice=Choice.NO) if answer.choice is Choice.LATER else answer
        self._parts.audit.approval(self.call.id, self._answer, time.monotonic() - self._since, self.verdict)


class _HostScene(PolicyContext):
    """Where /tmp is a folder like any other outside the workspace."""

    def in_scratch(self, path: str) -> bool:
        return False


def _judge(use: Use, parts: Parts, policy: Policy, scene: PolicyContext) -> Verdict:
    book = policy.book
    if not use.understood:
        rule = book.tool_rule(use.tool, Action.ASK)
        found = [rule.part(use.tool, Effect.UNKNOWN)] if rule else []
        found += (part for host in use.hosts if (part := book.host_part(host, None)).rule)
        found.append(Part(use.tool, Effect.UNKNOWN, Action.ALLOW, "it is left to the agent's own permissions"))
        if use.obstacle:
            found.append(Part(use.tool, Effect.UNKNOWN, Action.DENY, use.obstacle))
        return book.verdict(found, Lane.HOST, hosts=use.hosts, effect=Effect.UNKNOWN)

    # No mount stands behind this verdict, so it takes in what the mounts would add: other names of guarded files.
    survey, host_runs = parts.lanes.guard.survey(), scene.host_runs
    scene = replace(scene, host_runs=lambda path: host_runs(path) or covered(path, survey.protected))
    effect = Effect.MUTATING if use.edits else Effect.READ_ONLY
    intent = Intent(use.tool, effect, reads=use.reads, edits=use.edits)
    verdict = policy.judge(intent, scene)
    more = []
    for path in (*use.reads, *use.edits):
        if covered(path, survey.hidden) and not book.hiding_either(path, scene):
            why = next(why for hidden, why in survey.hidden.items() if covered(path, (hidden,)))
            more.append(Part(shown(path, scene), effect, Action.DENY, f"{shown(path, scene)} is hidden: {why}"))
    if use.strangers:
        host = _HostScene(**{field.name: getattr(scene, field.name) for field in fields(PolicyContext)})
        more += policy.judge(Intent(use.tool, Effect.READ_ONLY, reads=tuple(use.strangers)), host).parts
    if changed := sorted(use.strangers.intersection(use.edits)):
        action = Action.DENY if book.defaults[Effect.MUTATING] is Action.DENY else Action.ASK
        why = "lies among the host's own files in /tmp. A new name at the top of /tmp needs no approval"
        more += (Part(path, Effect.MUTATING, action, f"{path} {why}") for path in changed)
    if use.obstacle and verdict.action is not Action.DENY:
        return book.verdict([Part(use.tool, effect, Action.DENY, use.obstacle)], verdict.lane)
    return book.verdict([*more, *verdict.parts], verdict.lane, verdict.access) if more else verdict
