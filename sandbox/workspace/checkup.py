"""What the backends and task images really do on this machine, found by trials that leave the workspace as it is."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sandbox import places
from sandbox.errors import SandboxError, ToolError
from sandbox.lanes import backends, roots
from sandbox.lanes.backends.docker import describe_engine, find_socket
from sandbox.lanes.backends.user_namespace import UserNamespace
from sandbox.lanes.images import store, store_entries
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
_ONE_ID = (
    "A root has one id, so `su`, `run_as` and an image's USER do not work. For more, install newuidmap (Debian's "
    "`uidmap`), and give your user 65,536 ids in /etc/subuid and /etc/subgid."
)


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


def examine_task_images() -> tuple[BackendFinding, ...]:
    """Whether an image can be had and given a writable root. Neither depends on the backend or the policy."""
    return _find_image_source(), *_try_a_root()


def _find_image_source() -> BackendFinding:
    try:
        if packed := store.packed_image_name():
            return BackendFinding("images", "ok", f"Only {packed}, which is packed in this container.")
        return BackendFinding("images", "ok", f"They come from the engine at {describe_engine(find_socket()).path}.")
    except SandboxError as error:
        return BackendFinding("images", "limited", f"Nothing supplies them: {error}")


def _try_a_root() -> Iterator[BackendFinding]:
    try:
        namespace = store_entries.namespace(many_ids=not store.packed_image_name())
        _mount_empty_root(namespace)
    except (SandboxError, OSError) as error:
        yield BackendFinding("root", "limited", f"`root: writable` does not work here: {error}")
        return
    yield BackendFinding("root", "ok", "A writable root can be mounted.")
    if namespace.size > 1:
        yield BackendFinding("users", "ok", f"A root has {namespace.size:,} ids.")
    else:
        yield BackendFinding("users", "limited", _ONE_ID)


def _mount_empty_root(namespace: UserNamespace) -> None:
    """In the state folder, since its file system has to hold the layers."""
    folder = tempfile.mkdtemp(prefix="trial-root-", dir=places.state_dir())
    try:
        upper, work, lower = (f"{folder}/{name}" for name in ("upper", "work", "lower"))
        os.mkdir(lower)
        program = Path(roots.__file__).with_name("mount_root.py")
        namespace.run([program, lower, "", ",volatile", upper, work, lower], "mount a trial root")
    finally:
        namespace.remove(folder)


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
