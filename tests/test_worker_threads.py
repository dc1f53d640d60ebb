import asyncio
import gc
import threading

import pytest

from sandbox.cancel import Cancel
from sandbox.errors import SetupError
from sandbox.worker_threads import in_worker_thread


def test_work_that_raises_because_it_was_cancelled_logs_nothing(caplog):
    cancel = Cancel()

    def work():
        stopped = threading.Event()
        with cancel.calling(stopped.set):
            stopped.wait(60)
        raise SetupError("No fork was made.")

    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(in_worker_thread(work, cancel), 0.01)

    asyncio.run(give_up())
    gc.collect()
    assert "No fork was made" not in caplog.text
