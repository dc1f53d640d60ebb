"""Paying for a first call before it comes."""

from contextlib import suppress
from threading import Thread

from sandbox.errors import SandboxError
from sandbox.model import Lane
from sandbox.pipeline.caller import Caller
from sandbox.pipeline.entry import Pipeline


def warm(pipeline: Pipeline) -> Thread:
    """Load the parser and start the read lane, in a thread. A fault is left for the first call to report."""

    def work() -> None:
        with suppress(SandboxError), pipeline.lanes.visit(Lane.READ) as visit:
            pipeline.ready()
            pipeline.check("bash", {"command": "true"}, Caller())
            _ = visit.lane

    thread = Thread(target=work, name="sandbox-warm", daemon=True)
    thread.start()
    return thread
