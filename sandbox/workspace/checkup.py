"""What one backend really does on this machine, found out by starting lanes that leave the workspace as it is."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from sandbox.errors import SandboxError, ToolError
from sandbox.lanes import backends
from sandbox.lanes.pool import LanePool
from sandbox.model import Lane, Process
from sandbox.policy import Policy
from sandbox.text import size
from sandbox.workspace.door import Workspace

_PROBE = """
[ -w . ] && echo writable
grep -q '^CapEff:\\s*0*$' /proc/self/status || echo capable
for program in git rg; do PATH=$PATH:/sandbox/tools/bin type -P $program >/dev/null || echo no-$program; done
"""
_BROKEN = {
    "writable": "The read lane can write in the workspace. Use the other backend.",
    "capable": "Commands keep capabilities. Use the other backend.",
}
_MISSING = {
    "no-git": "git is not in the lanes. Install it, on the host or in the image.",
    "no-rg": "ripgrep is not in the lanes. Install it, on the host or in the image, for the search tools.",
}


@dataclass(frozen=True, slots=True)
class BackendFinding:
    subject: str
    state: Literal["ok", "limited", "broken"]
    text: str


@dataclass(frozen=True, slots=True)
class BackendReport:
    backend: str
    version: str
    """Empty if the backend is not there."""
    findings: tuple[BackendFinding, ...]

    @property
    def works(self) -> bool:
        return all(finding.state != "broken" for finding in self.findings)


def examine(backend: str, workspace: str, policy: Policy) -> BackendReport:
    """Run a trial command in a read lane and in a view, for `sandbox doctor`."""
    version = ""
    findings: list[BackendFinding] = []
    try:
        version = backends.choose(backend, workspace).version
        with closing(Workspace(workspace, policy, backend)) as door, ThreadPoolExecutor() as pool:
            view = pool.submit(_try_a_view, door)
            findings += _try_a_lane(door.lanes)
            findings.append(view.result())
    except (SandboxError, ToolError) as error:
        findings.append(BackendFinding("lanes", "broken", str(error)))
    return BackendReport(backend, version, tuple(findings))


def _try_a_lane(lanes: LanePool) -> Iterator[BackendFinding]:
    with lanes.lease(Lane.READ) as lease:
        finished = lease.run(Process(_PROBE, lanes.workspace, 30))
        enforcers, image = lease.lane.enforcers, lease.lane.plan.image
    said = finished.stdout.head.decode(errors="replace").split()
    if finished.exit_code != 0 or finished.stderr.size:
        cause = finished.stderr.head.decode(errors="replace").strip() or f"it ended by {finished.ending}"
        yield BackendFinding("lanes", "broken", f"A trial command failed: {cause}")
    elif broken := [_BROKEN[word] for word in said if word in _BROKEN]:
        yield BackendFinding("lanes", "broken", " ".join(broken))
    else:
        root = f"the image {image}" if image else "the host's toolchain"
        root += f", under {lanes.policy.runtime}" if lanes.policy.runtime else ""
        yield BackendFinding("lanes", "ok", f"Commands run on {root}, with no capabilities.")
    limits, advice = lanes.policy.limits, f" {lanes.backend.cgroup_advice}"
    for subject, amount, otherwise in (
        ("memory", size(limits.memory), "by the runner, which measures it and may let it overshoot for a moment"),
        (
            "processes",
            str(limits.processes),
            "by the runner, which counts them and may let them overshoot for a moment",
        ),
        ("cpus", f"{limits.cpus:g}", "only by CPU affinity, in whole cores, which a command can undo"),
    ):
        if enforcers.get(subject) == "cgroup":
            yield BackendFinding(subject, "ok", f"{amount}, enforced by a cgroup.")
        else:
            yield BackendFinding(subject, "limited", f"{amount}, enforced {otherwise}.{advice}")
            advice = ""
    yield BackendFinding("scratch", "ok", f"{size(limits.scratch)}, measured from the host.")
    yield from (BackendFinding("programs", "limited", _MISSING[word]) for word in said if word in _MISSING)


def _try_a_view(door: Workspace) -> BackendFinding:
    why = door.views.why_unavailable()
    if why is None:
        try:
            with closing(door.views) as views, views.lease() as lease:  # A first lease proves its view.
                finished = lease.run(Process("ls", door.path, 30, spill=False))
            if finished.exit_code != 0:
                why = f"the workspace cannot be listed in one: {finished.stderr.head.decode(errors='replace').strip()}"
        except (SandboxError, ToolError) as error:
            why = str(error)
    if why:
        return BackendFinding(
            "previews", "limited", f"With no copy-on-write view, unknown commands are asked about: {why}"
        )
    return BackendFinding("previews", "ok", "Unknown commands run on a copy-on-write view.")
