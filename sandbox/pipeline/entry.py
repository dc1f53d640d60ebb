"""Where every way in enters."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import replace

from sandbox import approval
from sandbox.errors import ChangeError, SandboxError
from sandbox.model import Action, Call, Effect, Lane, Result, Status, Verdict
from sandbox.pipeline import wording
from sandbox.pipeline.batch import Asked, Batch, fly
from sandbox.pipeline.caller import Caller
from sandbox.pipeline.endings import INTERRUPTED, failed, recorded
from sandbox.pipeline.flight import Flight, new_id
from sandbox.pipeline.parts import Parts
from sandbox.pipeline.warming import head_start
from sandbox.pipeline.writers import WritersLock
from sandbox.tools.registry import BUILT_IN

_UNDO = Verdict(Effect.MUTATING, Action.ALLOW, "Undo is the user's own action.", lane=Lane.HOST)


class Pipeline(Parts):
    """One workspace's sandbox. Safe to share between threads."""

    _cold = True

    def check(self, tool: str, arguments: object, caller: Caller) -> Verdict:
        flight = Flight(self, caller, tool, arguments)
        if flight.verdict:
            return flight.verdict
        if flight.result.fault:
            raise SandboxError(flight.result.output)
        return Verdict(Effect.UNKNOWN, Action.DENY, flight.result.output)

    def call(self, tool: str, arguments: object, caller: Caller) -> Result:
        self.ready()
        if self._cold and tool in BUILT_IN:
            self._cold = False
            with head_start(self):
                flight = Flight(self, caller, tool, arguments)
                _ = self.audit
        else:
            flight = Flight(self, caller, tool, arguments)
        return fly(self, caller, flight)

    def call_many(self, calls: Iterable[Asked], caller: Caller) -> list[Result]:
        self.ready()
        return Batch(self, replace(caller, cwd=caller.cwd or self.working_directory()), list(calls)).run()

    def resume(self, call_id: str, caller: Caller, wait: float = 0) -> Result:
        self.ready()
        pending = approval.Pending(self.workspace)
        pending.wait(call_id, wait, caller.cancel)
        entry = pending.entry(call_id)
        if entry and (entry.answer is None or entry.awaited):
            request = entry.request
            text = wording.waiting(call_id, request.verdict)
            return Result(Status.PENDING, text, request.exit_code, request.changes, id=call_id, verdict=request.verdict)
        taken = pending.take(call_id)
        if taken is None:
            text = f"No call {call_id[:40]!r} is pending. An approval is used once: make the call again."
            return Result(Status.ERROR, text, id=call_id)
        request, answer = taken
        # It moves the working directory only if it would have at first, and no later call has done so.
        moves = request.context.get("moves_cwd") and caller.cwd is None and request.cwd == self.cwd
        caller = replace(caller, cwd=None if moves else request.cwd)
        flight = Flight(self, caller, request.tool, request.args, call_id, request.cwd)
        try:
            flight.resume(request, self.approvals.settle(request, answer), time.time() - request.context["asked"])
            return flight.land()
        finally:
            flight.abandon()

    def undo(self, call_id: str | None, caller: Caller) -> Result:
        self.ready()
        started = time.monotonic()
        call = Call(new_id(), "undo", {"id": call_id}, self.workspace, caller.run, caller.agent, caller.via)
        try:
            self.audit.begin(call, _UNDO, self.policy(), True)
        except SandboxError as error:
            return replace(failed(error), id=call.id)
        result = INTERRUPTED
        try:
            result = self._take_back(call_id, caller)
        except Exception as error:
            result = failed(error)
        finally:
            touched = None if result.fault or result is INTERRUPTED else ()
            result = replace(result, id=call.id, verdict=_UNDO, lane=Lane.HOST, duration=time.monotonic() - started)
            result = recorded(self, result, touched, None)
        return result

    def _take_back(self, call_id: str | None, caller: Caller) -> Result:
        try:
            with self.turns.take(caller.cancel, alone=True), WritersLock(self.workspace).hold(caller.cancel):
                undone = self.store.undo(call_id)
        except ChangeError as error:
            return Result(Status.ERROR, str(error))
        text = f"Took back call {undone.id}: {wording.listing(undone.changes)}."
        result = Result(Status.OK, text, changes=undone.changes, applied=True, data={"undone": undone.id})
        return wording.noted(result, undone.notes)
