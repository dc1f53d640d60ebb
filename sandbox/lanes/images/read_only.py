"""Starts a lane on a policy's `image`, which it has read-only. An engine runs the image itself."""

from contextlib import ExitStack
from pathlib import Path

from sandbox.lanes.backends.backend import Backend, Connection
from sandbox.lanes.backends.bubblewrap import Bubblewrap
from sandbox.lanes.images.store import open_image
from sandbox.lanes.plan import Plan
from sandbox.model import Limits


def connect(backend: Backend, plan: Plan, limits: Limits, scratch: Path) -> Connection:
    if not plan.image or not isinstance(backend, Bubblewrap):
        return backend.connect(plan, limits, scratch)
    with ExitStack() as on_failure:
        image = on_failure.enter_context(open_image(plan.image, many_ids=False))
        connection = backend.connect(plan, limits, scratch, image)
        on_failure.pop_all()
    return connection
