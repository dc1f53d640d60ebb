"""A call that has been validated and judged, and how its tool is run."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from sandbox.errors import ToolDenied, ToolError
from sandbox.model import Action, Call, Effect, Lane, Result, Status, Verdict
from sandbox.pipeline import wording
from sandbox.tools.base import BaseTool, Outcome, Tool, ToolContext
from sandbox.tools.registry import validate

if TYPE_CHECKING:
    from pydantic import BaseModel

    from sandbox.model import Runner
    from sandbox.pipeline.caller import Caller
    from sandbox.pipeline.parts import Parts
    from sandbox.policy import Intent, Policy, PolicyContext
    from sandbox.workspace.secrets.masking import Masking


@dataclass(frozen=True, slots=True)
class Judged:
    parts: Parts
    caller: Caller
    call: Call
    tool: BaseTool[Any]
    args: BaseModel
    policy: Policy
    scene: PolicyContext
    intent: Intent
    verdict: Verdict

    @classmethod
    def of(cls, parts: Parts, caller: Caller, call: Call, policy: Policy) -> Judged:
        """Raises `ToolError` for a call that is not valid."""
        tool = parts.registry[call.tool]
        args = validate(tool, call.args)
        scene = parts.scene(call.cwd)
        intent = tool.intent(args, scene)
        verdict = policy.judge(intent, scene)
        if verdict.access.network and verdict.action is not Action.DENY:
            from sandbox.pipeline.remotes import with_credentials, with_remotes

            verdict = with_credentials(verdict, intent, scene, parts.secrets)
        if verdict.access.network and verdict.action is Action.ASK:
            verdict = with_remotes(verdict, intent, policy, scene, parts.repository)
        judged = cls(parts, caller, call, tool, args, policy, scene, intent, verdict)
        return (verdict.action is Action.DENY and judged.without(Action.DENY)) or judged

    def without(self, *actions: Action) -> Judged | None:
        """The call less the reads that get one of these actions, if it can be split and the rest gets none of them."""
        if not self.tool.separable(self.args):
            return None
        judge, scene = self.policy.judge, self.scene
        reads = (p for p in self.intent.reads if judge(replace(self.intent, reads=(p,)), scene).action not in actions)
        intent = replace(self.intent, reads=tuple(reads))
        verdict = judge(intent, scene)
        return None if verdict.action in actions else replace(self, intent=intent, verdict=verdict)

    def binding(self, *details: bytes | None) -> str:
        """A digest of the call and of what it would be given, so that an approval fits nothing else."""
        verdict = self.verdict
        what = (self.call.tool, self.args.model_dump(), self.intent, verdict.lane, verdict.access, verdict.hosts)
        digests = [detail and hashlib.sha256(detail).hexdigest() for detail in details]
        return hashlib.sha256(ascii((what, digests)).encode()).hexdigest()

    def context(self, runner: Runner, lane: Lane, own: Masking | None = None) -> ToolContext:
        parts, caller, command = self.parts, self.caller, self.intent.command
        if command is not None:
            may_run_git = "git" in command or self.verdict.effect is not Effect.READ_ONLY
            runner = parts.secrets.runner(runner, may_run_git, own)
        return ToolContext(
            self.scene,
            self.policy,
            self.intent,
            lane,
            runner,
            parts.jobs,
            parts.seen,
            caller.on_output,
            caller.cancel,
            caller.loop,
            caller.exact_output,
        )

    def run(self, runner: Runner, lane: Lane, own: Masking | None = None) -> Outcome:
        """`own` is masked in this call's output, beside the secrets that are masked in every call's."""
        assert isinstance(self.tool, Tool)
        try:
            outcome = self.tool.run(self.args, self.context(runner, lane, own))
            self.parts.secrets.refuse_bytes(outcome.data)
            return outcome
        except ToolError as error:
            return outcome_of(error)

    def explained(self, outcome: Outcome, lane: Lane, notes: tuple[str, ...]) -> Outcome:
        """Add the lane's notes, and say where the sandbox may have shaped what a command printed."""
        if self.intent.command is not None and (outcome.exit_code is not None or outcome.cut_short):
            verdict = self.verdict if self.verdict.lane is lane else replace(self.verdict, lane=lane)
            if outcome.host_ports:
                verdict = replace(verdict, access=replace(verdict.access, ports=outcome.host_ports))
            cwd = self.intent.cwd or self.call.cwd
            notes += self.parts.lanes.guard.explain(verdict, self.intent.command, cwd, outcome.stdout + outcome.stderr)
        return replace(outcome, notes=outcome.notes + notes) if notes else outcome

    def result(self, outcome: Outcome, lane: Lane | None, *notes: str, **fields: Any) -> Result:
        """The outcome as a result. The working directory moves unless the call was refused."""
        status = fields.pop("status", outcome.status)
        if outcome.cwd and self.caller.cwd is None and status not in (Status.DENIED, Status.PENDING):
            self.parts.cwd = outcome.cwd if outcome.cwd == self.call.cwd else self.scene.resolve(outcome.cwd)
        notes = tuple(note if isinstance(note, str) else note.worded() for note in outcome.notes) + notes
        return Result(
            status,
            wording.with_notes(wording.clipped(outcome.output, self.tool.max_result), notes),
            outcome.exit_code,
            stdout=outcome.stdout,
            stderr=outcome.stderr,
            notes=notes,
            data=outcome.data,
            images=outcome.images,
            lane=lane,
            ending=outcome.ending,
            job=outcome.job,
            cwd=outcome.cwd,
            **fields,
        )


def outcome_of(error: ToolError) -> Outcome:
    return Outcome(str(error), Status.DENIED if isinstance(error, ToolDenied) else Status.ERROR, dict(error.data))
