"""A private view of this machine, for tests that need a small disk, another user or no route."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from sandbox.lanes.backends import docker
from tests.support import write

ROOT = Path(__file__).parents[1]
USER = 4321
"""The id of a user who is not root and has no name."""
ORDINARY_USER = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
"""Runs a command with no privilege over file modes, whoever runs the tests."""


def same_machine():
    """bubblewrap's options for it. Binding all of / would fail whenever a container's mounts vanish meanwhile."""
    shown = [f"/{name}" for name in os.listdir("/") if name not in ("var", "run")]
    options = ["--dir", "/run"]
    needed = map(os.path.realpath, (ROOT, sys.prefix, sys.base_prefix, tempfile.gettempdir(), "/var/tmp"))
    shown += sorted({path for path in needed if path.startswith(("/var/", "/run/"))})
    for path in (*shown, docker.find_socket()):
        for parent in reversed(Path(path).parents[:-1]):
            options += ["--dir", str(parent)]
        options += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--dev-bind-try", path, path]
    return options


def reachable(needed):
    """bubblewrap's options for a private view in which anyone can reach these folders, as they cannot under /root."""
    needed = sorted({Path(path).resolve() for path in needed})
    options, opened = [], set()
    for folder in needed:
        closed = [parent for parent in reversed(folder.parents) if not parent.stat().st_mode & 0o001]
        if closed:
            options += [] if closed[0] in opened else ["--tmpfs", closed[0]]
            opened.add(closed[0])
            for parent in reversed(folder.parents):
                options += ["--dir", parent] if closed[0] in parent.parents else []
            options += ["--ro-bind", folder, folder]
    return options


def run_as_user_with_ids(folder, ranges, *command):
    """Run a command as `USER`, with the engine, a home of its own and these `ranges` in /etc/subuid. It needs root."""
    for name in ("subuid", "subgid"):
        write(folder / "etc" / name, f"{USER}:{ranges}\n")
    write(folder / "etc/passwd", f"user:x:{USER}:{USER}::/:/bin/sh\n")
    (folder / "open").mkdir()
    # Not in bubblewrap, where newuidmap would not be setuid. An overlay's folder has the mode of its top layer.
    closed = {p for path in (ROOT, sys.base_prefix) for p in Path(path).resolve().parents if not p.stat().st_mode & 1}
    layers = {"/etc": folder / "etc"} | dict.fromkeys(sorted(closed), folder / "open")
    script = "".join(f"mount -t overlay -o lowerdir={top}:{under} none {under} && " for under, top in layers.items())
    socket = docker.find_socket()
    become = ["setpriv", f"--reuid={USER}", f"--regid={USER}", f"--groups={os.stat(socket).st_gid}"]
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, USER, USER)
        env = {"PATH": "/usr/bin:/bin", "HOME": home, "DOCKER_HOST": f"unix://{socket}"}
        whole = ["unshare", "-m", "sh", "-c", script + 'exec "$@"', "sh", *become, *command]
        return subprocess.run(whole, env=env, cwd=ROOT, capture_output=True, text=True)
