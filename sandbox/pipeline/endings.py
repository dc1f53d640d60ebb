"""However a call ends, it has a result, and that goes on record."""

from contextlib import suppress

from sandbox.cancel import Cancelled
from sandbox.errors import AuditError, SandboxError, ToolError, explained
from sandbox.model import Lane, Result, Status, Verdict
from sandbox.pipeline import wording
from sandbox.pipeline.judged import outcome_of
from sandbox.pipeline.parts import Parts

INTERRUPTED = Result(Status.ERROR, "The call was interrupted.")
_MASKED = "[masked: NAME] stands for a secret. Files and commands have the real value, so never write the mask."


def failed(error: Exception) -> Result:
    if isinstance(error, ToolError):
        outcome = outcome_of(error)
        return Result(outcome.status, outcome.output, data=outcome.data)
    if isinstance(error, Cancelled):
        return Result(Status.ERROR, str(error))
    if not isinstance(error, SandboxError):
        with suppress(OSError):  # The import needs a file descriptor.
            import logging

            logging.getLogger("sandbox").debug("A call failed unexpectedly.", exc_info=error)
    return Result(Status.ERROR, explained(error), fault=True)


def recorded(parts: Parts, result: Result, touched: tuple[str, ...] | None, decided: Verdict | None) -> Result:
    """Mask the result and close the call's record. It is too late to refuse, so a failure here is only told."""
    if result.lane is not Lane.READ:
        parts.secrets.refresh()
    result = parts.secrets.masked(result)
    if parts.secrets.masks_in(result.output):
        result = wording.noted(result, (_MASKED,))
    try:
        parts.audit.finish(result, touched, decided)
    except AuditError as error:
        return wording.noted(result, (f"The outcome of this call could not be recorded. {error}",))
    return result
