"""The order of calls. Reads run side by side, anything else runs alone, and each sees all that came before it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context

from sandbox.model import Action, Effect, Lane, Result
from sandbox.pipeline.caller import Caller
from sandbox.pipeline.flight import Flight
from sandbox.pipeline.parts import Parts
from sandbox.tools.base import EditingTool
from sandbox.workspace.tmp import named_in

Asked = tuple[str, object]
"""A tool's name and its arguments, as a mapping or as JSON text."""

MOST_AT_ONCE = 32


def fly(parts: Parts, caller: Caller, flight: Flight, others: Callable[[], list[Flight]] = list) -> Result:
    """Take one call to its result. If it has a question, those of `others` are put with it."""
    flight.can_ask = True
    try:
        with file_turn(parts, caller, flight):
            flight.start()
            if flight.question:
                Flight.ask([flight, *others()])
            return flight.land()
    finally:
        flight.abandon()


def file_turn(parts: Parts, caller: Caller, flight: Flight) -> AbstractContextManager[None]:
    """Edits of one file go one after another from draft to write, so that each builds on the last."""
    if flight.judged and flight.judged.intent.edits and not parts.turns.held:
        return parts.turns_at(flight.judged.intent.edits[0]).queue(caller.cancel)
    return nullcontext()


class Batch:
    def __init__(self, parts: Parts, caller: Caller, calls: Sequence[Asked]) -> None:
        self._parts, self._caller, self._calls = parts, caller, calls
        self._early: dict[int, Flight] = {}
        """Calls that were started before their turn, so that their questions could be put with an earlier one."""
        self._foreseen: dict[int, Flight] = {}
        """Later calls as they were judged at the first question. These only tell which are worth judging again."""

    def run(self) -> list[Result]:
        results: list[Result] = []
        reads: list[Flight] = []
        try:
            for index in range(len(self._calls)):
                flight = self._early.pop(index, None) or self._judge(index)
                if _runs_beside_others(flight):
                    reads.append(flight)
                    continue
                results += self._side_by_side(reads)
                reads = []
                results.append(self._alone(index, flight))
            return results + self._side_by_side(reads)
        finally:
            for flight in self._early.values():
                flight.abandon()

    def _judge(self, index: int) -> Flight:
        return Flight(self._parts, self._caller, *self._calls[index])

    def _alone(self, index: int, flight: Flight) -> Result:
        return fly(self._parts, self._caller, flight, lambda: self._later_questions(index, flight))

    def _side_by_side(self, flights: list[Flight]) -> list[Result]:
        if len(flights) < 2:
            return [fly(self._parts, self._caller, flight) for flight in flights]
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(MOST_AT_ONCE, "sandbox-batch") as threads:
            try:
                futures = [threads.submit(copy_context().run, fly, self._parts, self._caller, f) for f in flights]
                return [future.result() for future in futures]
            except BaseException:
                self._caller.cancel.cancel()
                raise

    def _later_questions(self, first: int, asking: Flight) -> list[Flight]:
        """Start the later calls whose question does not depend on what the calls before them will do."""
        assert asking.step is not None
        written = {f"{self._parts.workspace}/{change.path}" for change in asking.step.changes}
        foreseeable = bool(asking.step.changes) or _writes_nothing(asking)
        asked = []
        for index in range(first + 1, len(self._calls)):
            looked_before = index in self._foreseen
            if not looked_before:
                self._foreseen[index] = self._judge(index)
            judged = self._foreseen[index].judged
            if judged is None:
                continue
            if isinstance(judged.tool, EditingTool):
                known = foreseeable and written.isdisjoint(judged.intent.edits)
                written.update(judged.intent.edits)
            else:
                known = judged.verdict.action is Action.ASK and not named_in(judged.intent, judged.scene).paths
                foreseeable = foreseeable and _writes_nothing(self._foreseen[index])
            if known and judged.verdict.action in (Action.ASK, Action.PREVIEW) and index not in self._early:
                if looked_before:
                    self._foreseen[index] = self._judge(index)
                flight = self._foreseen[index]
                if flight.verdict and flight.verdict.action is judged.verdict.action:
                    self._early[index] = flight
                    flight.start()
                    if flight.question:
                        asked.append(flight)
        return asked


def _writes_nothing(flight: Flight) -> bool:
    verdict = flight.verdict
    return verdict is None or verdict.action is Action.DENY or verdict.effect is Effect.READ_ONLY


def _runs_beside_others(flight: Flight) -> bool:
    if flight.judged is None or flight.judged.verdict.action is Action.DENY:
        return True
    verdict = flight.judged.verdict
    return (
        verdict.action is Action.ALLOW
        and verdict.effect is Effect.READ_ONLY
        and verdict.lane in (Lane.READ, Lane.HOST)
        and flight.judged.tool.concurrent
        and not verdict.scratch
    )
