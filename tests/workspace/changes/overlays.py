"""A store on real overlays, without the lanes round them, and a way to compare whole trees."""

import hashlib
import os
import stat
import subprocess
import tempfile
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

from sandbox.fs.diffs import describe
from sandbox.policy import PolicySource
from sandbox.workspace.changes.change_store import ChangeStore
from sandbox.workspace.changes.history import ChangeHistory
from sandbox.workspace.repository import Repository
from sandbox.workspace.secrets.masking import Masking
from tests.machine import same_machine


def sh(folder, script):
    subprocess.run(["bash", "-ec", script], cwd=folder, check=True, umask=0o022)


def policy_file(workspace, text):
    if not text:
        return "default"
    path = Path(workspace).parent / "policy.yaml"
    path.write_text(text)
    return path


class OverlayProject:
    def __init__(self, workspace, policy=""):
        self.workspace = Path(workspace)
        self.policy = PolicySource(str(workspace), policy_file(workspace, policy)).current()
        self.store = ChangeStore(Repository(str(workspace)), self.policy, Masking().excerpt)
        self.notes = ()
        self._ids = (f"call{number}" for number in count())

    def sh(self, script):
        sh(self.workspace, script)

    def view(self, script):
        """Run a script on an overlay, and return what `ChangeStore.hold` needs of it."""
        layers = Path(tempfile.mkdtemp(dir=os.environ.get("LAYERS", self.workspace.parent)))
        mode = stat.S_IMODE(self.workspace.stat().st_mode)
        (layers / "work").mkdir()
        (layers / "upper").mkdir()
        (layers / "upper").chmod(mode)
        started = time.time_ns()
        overlay = ["--overlay-src", self.workspace, "--overlay", layers / "upper", layers / "work", self.workspace]
        command = ["bwrap", "--unshare-user", *same_machine(), *overlay, "--chdir", self.workspace]
        subprocess.run([*command, "bash", "-ec", script], check=True, umask=0o022)
        return SimpleNamespace(
            upper=str(layers / "upper"),
            git_layer=None,
            marks="user.overlay.",
            root_mode=mode,
            masked=frozenset(),
            started=started,
            touched=(),
            overflowed=False,
            notes=(),
            release=lambda: None,
        )

    def hold(self, view):
        view = self.view(view) if isinstance(view, str) else view
        held = self.store.hold(next(self._ids), view)
        self.notes = tuple(note.worded() for note in view.notes)
        return held

    def diff(self, call_id):
        return ChangeHistory(str(self.workspace)).diff(call_id)[1]

    def apply(self, script):
        held = self.hold(script)
        held.apply()
        return held


def summary(changes):
    return [f"{change.kind} {change.path}{'/' * change.folder}" for change in changes]


def snapshot(root, times=False):
    """Every name with its kind, mode and content. It reads what modes forbid, and puts the modes back."""
    found = {}

    def walk(place, path):
        status = os.lstat(place)
        mode = stat.S_IMODE(status.st_mode)
        if stat.S_ISLNK(status.st_mode):
            found[path] = ("link", os.readlink(place))
            return
        folder = stat.S_ISDIR(status.st_mode)
        locked = not os.access(place, os.R_OK | os.X_OK * folder)
        if locked:
            os.chmod(place, 0o700)
        if folder:
            found[path] = ("folder", oct(mode))
            for name in os.listdir(place):
                walk(os.path.join(place, name), os.path.join(path, name))
        elif stat.S_ISREG(status.st_mode):
            data = Path(place).read_bytes()
            data = data if len(data) < 100 else hashlib.sha256(data).hexdigest()
            found[path] = ("file", oct(mode), data, *[status.st_mtime_ns] * times)
        else:
            found[path] = ("special",)
        if locked:
            os.chmod(place, mode)

    walk(str(root), "")
    return found


def write_as_tool(project, call_id, path, after):
    """What the pipeline does round a file tool."""
    file = project.workspace / path
    before = file.read_bytes() if file.exists() else None
    project.store.remember(call_id, str(file), before, after, describe(path, before, after, Masking().excerpt))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink() if after is None else file.write_bytes(after)
