"""However a call ends, it has a result, and that goes on record."""

from sandbox.errors import AuditError, SandboxError, ToolError
from sandbox.model import Result, Status, Verdict
from sandbox.pipeline import wording
from sandbox.pipeline.judged import outcome_of
from sandbox.pipeline.parts import Parts
from sandbox.waiting import Cancelled

INTERRUPTED = Result(Status.ERROR, "The call was interrupted.")


def failed(error: Exception) -> Result:
    if isinstance(error, ToolError):
        outcome = outcome_of(error)
        return Result(outcome.status, outcome.output, data=outcome.data)
    if isinstance(error, Cancelled):
        return Result(Status.ERROR, str(error))
    if isinstance(error, SandboxError):
        return Result(Status.ERROR, str(error), fault=True)
    import logging

    logging.getLogger("sandbox").debug("A call failed unexpectedly.", exc_info=error)
    return Result(Status.ERROR, f"The sandbox failed: {type(error).__name__}: {error}", fault=True)


def recorded(parts: Parts, result: Result, touched: tuple[str, ...] | None, decided: Verdict | None) -> Result:
    """Close the call's record. What has happened cannot be refused any more, so a failure here is only told."""
    try:
        parts.audit.finish(result, touched, decided)
    except AuditError as error:
        return wording.noted(result, (f"The outcome of this call could not be recorded. {error}",))
    return result
