"""A batch of calls. Reads run side by side, anything else runs alone, and each sees all that came before it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

from sandbox.model import Action, Effect, Lane, Result
from sandbox.pipeline.call import CallExecution
from sandbox.pipeline.services import Caller, Services
from sandbox.shell.exports import may_change_variables
from sandbox.tools.base import EditingTool
from sandbox.workspace.tmp import named_in

ToolCall = tuple[str, object]
"""A tool's name and its arguments, as a mapping or as JSON text."""

MAX_AT_ONCE = 32


class Batch:
    def __init__(self, services: Services, caller: Caller, calls: Sequence[ToolCall]) -> None:
        self._services, self._caller, self._calls = services, caller, calls
        self._early: dict[int, CallExecution] = {}
        """Calls that were prepared out of order, so that their questions could be put with an earlier one."""
        self._foreseen: dict[int, CallExecution] = {}
        """Later calls as they were decided at the first question. These only tell which are worth deciding again."""

    def run(self) -> list[Result]:
        results: list[Result] = []
        reads: list[CallExecution] = []
        try:
            for index in range(len(self._calls)):
                execution = self._early.pop(index, None) or self._decided(index)
                if _runs_beside_others(execution):
                    reads.append(execution)
                    continue
                results += self._side_by_side(reads)
                reads = []
                results.append(self._alone(index, execution))
            return results + self._side_by_side(reads)
        finally:
            for execution in self._early.values():
                execution.abandon()

    def _decided(self, index: int) -> CallExecution:
        tool, arguments = self._calls[index]
        execution = CallExecution(self._services, self._caller, str(tool), arguments)
        execution.decide()
        return execution

    def _alone(self, index: int, execution: CallExecution) -> Result:
        return execution.execute(lambda: self._later_questions(index, execution))

    def _side_by_side(self, executions: list[CallExecution]) -> list[Result]:
        if len(executions) < 2:
            return [execution.execute() for execution in executions]
        with ThreadPoolExecutor(MAX_AT_ONCE, "sandbox-batch") as threads:
            try:
                futures = [threads.submit(copy_context().run, execution.execute) for execution in executions]
                return [future.result() for future in futures]
            except BaseException:
                self._caller.cancel.cancel()
                raise

    def _later_questions(self, first: int, asking: CallExecution) -> list[CallExecution]:
        """Prepare the later calls whose question does not depend on what the calls before them will do."""
        assert asking.step is not None
        written = {os.path.join(self._services.workspace.workdir, change.path) for change in asking.step.changes}
        writes_are_known = bool(asking.step.changes) or _writes_nothing(asking)
        questions, intents = [], [asking.step.decision.intent]
        for index in range(first + 1, len(self._calls)):
            decided_before = index in self._foreseen
            if not decided_before:
                self._foreseen[index] = self._decided(index)
            decision = self._foreseen[index].decision
            if decision is None:
                continue
            if any(may_change_variables(each.command or "") for each in intents):
                break
            intents = [decision.intent]
            action = decision.verdict.action
            if isinstance(decision.tool, EditingTool):
                independent = writes_are_known and written.isdisjoint(decision.intent.edits)
                written.update(decision.intent.edits)
            else:
                independent = action is Action.ASK and not named_in(decision.intent, decision.context).paths
                writes_are_known = writes_are_known and _writes_nothing(self._foreseen[index])
            if independent and action in (Action.ASK, Action.PREVIEW) and index not in self._early:
                if decided_before:
                    self._foreseen[index] = self._decided(index)
                execution = self._foreseen[index]
                if execution.decision and execution.decision.verdict.action is action:
                    self._early[index] = execution
                    execution.prepare()
                    if execution.needs_answer:
                        questions.append(execution)
        return questions


def _writes_nothing(execution: CallExecution) -> bool:
    verdict = execution.decide()
    return verdict is None or verdict.action is Action.DENY or verdict.effect is Effect.READ_ONLY


def _runs_beside_others(execution: CallExecution) -> bool:
    decision = execution.decision
    if decision is None or decision.verdict.action is Action.DENY:
        return True
    verdict = decision.verdict
    return (
        verdict.action is Action.ALLOW
        and verdict.effect is Effect.READ_ONLY
        and verdict.lane in (Lane.READ, Lane.HOST)
        and decision.tool.concurrent
        and not verdict.scratch
        and not may_change_variables(decision.intent.command or "")
    )
