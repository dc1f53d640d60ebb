"""Interrupts an apply or an undo before each of its steps, for real, and checks what the next start makes of it.

It runs in a mount namespace of its own: `interruptions.py FOLDER kill|fill apply|undo shared|apart`.
"""

import errno
import os
import signal
import subprocess
import sys
import time
import traceback
from itertools import count
from pathlib import Path

from sandbox import places
from sandbox.errors import ChangeError
from sandbox.fs import nofollow
from sandbox.workspace.changes.history import ChangeHistory
from tests.machine import ORDINARY_USER
from tests.workspace.changes.overlays import OverlayProject, snapshot

SETUP = "mkdir -p d/e ro; seq 3000 > a; echo b > d/e/b; echo f > f; ln -s a l; chmod 555 ro; touch -d @1 a f d/e/b"
SCRIPT = "seq 9 >> a; rm -r d f; mkdir f; echo g > f/g; ln -sfn f l; chmod 755 ro; touch ro/n; chmod 500 ro"
STEPS = {"open", "os.rename", "os.link", "os.symlink", "os.mkdir", "os.remove", "os.rmdir", "os.chmod", "os.utime"}
REFUSED = 3


def interrupted(work, step, interrupt):
    """Run `work` in a child that is interrupted before its step-th call. Returns whether it got there, and its end."""
    reached, tell = os.pipe()
    child = os.fork()
    if child == 0:
        steps = count()

        def hook(event, args):
            looks_only = event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR)
            if event in STEPS and not looks_only and next(steps) == step:
                os.write(tell, b"!")
                interrupt()

        sys.addaudithook(hook)
        try:
            work()
        except ChangeError:
            os._exit(REFUSED)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(tell)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, REFUSED, -signal.SIGKILL), (step, code)
    with open(reached, "rb") as pipe:
        return bool(pipe.read()), code


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill(disk):
    """Use up every block and every inode."""
    for number in count():
        try:
            fd = os.open(f"{disk}/ballast/{number}", os.O_WRONLY | os.O_CREAT)
        except OSError as error:
            assert error.errno == errno.ENOSPC
            return
        if number == 0:
            os.write(fd, bytes(1 << 20))
        os.close(fd)


def main(folder, how, what, layout):
    disks = [f"{folder}/one", f"{folder}/two"][: 1 + (layout == "apart")]
    os.environ.update(XDG_STATE_HOME=f"{disks[-1]}/state", LAYERS=folder)
    workspace = Path(disks[0], "project")
    workspace.mkdir()
    project = OverlayProject(workspace)
    history = ChangeHistory(str(workspace))

    def reset():
        for place in (
            workspace,
            places.state_dir() / "permits",
            *history.root.glob("*/*"),
            *(f"{disk}/ballast" for disk in disks),
        ):
            nofollow.remove(place)
        for place in (workspace, *(f"{disk}/ballast" for disk in disks)):
            os.mkdir(place)
        project.sh(SETUP)

    reset()
    view, old = project.view(SCRIPT), snapshot(workspace, times=True)
    project.hold(view).apply()
    new = snapshot(workspace, times=True)
    start, goal = (old, new) if what == "apply" else (new, old)
    outcomes = set()
    for interrupt in [kill] if how == "kill" else [lambda disk=disk: fill(disk) for disk in disks]:
        for step in count():
            reset()
            view.started = time.time_ns()
            os.chmod(f"{view.upper}/ro", 0o500)  # Reading the layer opens it up.
            held = project.hold(view)
            if what == "undo":
                held.apply()
            reached, code = interrupted(held.apply if what == "apply" else project.store.undo, step, interrupt)
            if not reached:
                break
            if how == "kill":
                saved = {copy.stat().st_ino for copy in history.root.glob("*/*/before/*")}
                live = (path for path in workspace.rglob("*") if ".sandbox-" not in str(path))
                assert saved.isdisjoint(path.lstat().st_ino for path in live), step
                # Recovery is killed too, later each time, until it comes through.
                any(not interrupted(project.store.recover, later, kill)[0] for later in count(1 + step % 7, 7))
            found = snapshot(workspace, times=True)
            assert found in (start, goal), (step, found.items() ^ start.items(), found.items() ^ goal.items())
            assert how == "kill" or (code == 0) == (found == goal), (step, code)
            outcomes.add(found == goal)
            if found == new:
                for disk in disks:
                    nofollow.remove(f"{disk}/ballast")
                project.store.undo()
                assert snapshot(workspace, times=True) == old, step
        assert step > 20
    assert outcomes == {False, True}


if __name__ == "__main__":
    if os.geteuid() == 0:
        for name in ("one", "two"):
            disk = f"{sys.argv[1]}/{name}"
            os.mkdir(disk)
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512k,nr_inodes=100", "tmpfs", disk], check=True)
        os.execvp(ORDINARY_USER[0], [*ORDINARY_USER, *sys.orig_argv])
    main(*sys.argv[1:])
