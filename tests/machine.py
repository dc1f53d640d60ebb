"""A private view of this machine, for tests that need a small disk, another user or no route."""

import os
import sys
import tempfile
from pathlib import Path

from sandbox.lanes.backends import docker


def same_machine():
    """bubblewrap's options for it. Binding all of / would fail whenever a container's mounts vanish meanwhile."""
    shown = [f"/{name}" for name in os.listdir("/") if name not in ("var", "run")]
    options = ["--dir", "/run"]
    checkout = os.path.dirname(os.path.dirname(__file__))
    needed = map(os.path.realpath, (checkout, sys.prefix, sys.base_prefix, tempfile.gettempdir(), "/var/tmp"))
    shown += sorted({path for path in needed if path.startswith(("/var/", "/run/"))})
    for path in (*shown, docker.find_socket()):
        for parent in reversed(Path(path).parents[:-1]):
            options += ["--dir", str(parent)]
        options += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--dev-bind-try", path, path]
    return options
