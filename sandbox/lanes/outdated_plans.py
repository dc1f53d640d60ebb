"""Whether jobs may go on in a write lane whose plan is no longer the current one."""

import os

from sandbox.fs.paths import beneath, parents
from sandbox.lanes.plan import Mode, Plan


def newly_protected(old: Plan, new: Plan) -> list[str] | None:
    """The paths that jobs under the old plan must be kept from writing, in order to go on.

    None if they must stop, because their lane shows something that a new one would hide, or lack.
    """
    shown, still = ({m.target: m.mode for m in plan.mounts if m.source == m.target} for plan in (old, new))
    masked, masks = ({m.target for m in plan.mounts if m.source != m.target} for plan in (old, new))
    if (old.image, old.runtime) != (new.image, new.runtime) or any(beneath(path, shown) for path in masks - masked):
        return None
    for path, mode in shown.items():
        holder = next((still[step] for step in (path, *parents(path)) if step in still), None)
        if os.path.lexists(path) and (holder is None or (mode is Mode.WRITE and holder is not Mode.WRITE)):
            return None
    writable = {path for path, mode in shown.items() if mode is Mode.WRITE}
    return [path for path, mode in still.items() if mode is Mode.READ and path not in shown and beneath(path, writable)]
