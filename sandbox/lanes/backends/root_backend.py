"""Lanes on a private root. `root_launcher.py` starts the runner, and `runner/root_entry.py` makes the lane."""

from __future__ import annotations

import sys
from pathlib import Path

from sandbox.lanes.backends.backend import PYTHON_ARGUMENTS, Backend, Connection
from sandbox.lanes.backends.bubblewrap import Bubblewrap, BubblewrapProcess, create_cgroup, parent_cgroup
from sandbox.lanes.plan import Plan
from sandbox.model import Limits

_LAUNCHER = str(Path(__file__).with_name("root_launcher.py"))


class PrivateRootBackend(Backend):
    """Nobody chooses it: a sandbox that has a private root has this backend."""

    name = "private-root"
    version = ""
    cgroup_advice = Bubblewrap.cgroup_advice

    @property
    def has_cgroups(self) -> bool:
        return parent_cgroup() is not None

    def can_run(self, image: str | None, runtime: str | None) -> bool:
        return not runtime

    def why_no_view(self) -> str | None:
        return "A writable root has no previews."

    def connect(self, plan: Plan, limits: Limits, scratch: Path) -> Connection:
        assert plan.root
        namespaces = [plan.root.mount.user_namespace, plan.root.mount.mount_namespace]
        cgroup = create_cgroup(limits, scratch.name)
        process = BubblewrapProcess(cgroup, scratch / "no-devices")
        command = [sys.executable, *PYTHON_ARGUMENTS, cgroup or ""]
        process.start([sys.executable, "-I", "-S", _LAUNCHER], namespaces, list(map(str, namespaces)), command, [])
        return process
