"""A private view of this machine, for tests that need a small disk, another user or no route."""

import os

from sandbox.isolation.backends import engine


def same_machine():
    """bubblewrap's options for it. Binding all of / would fail whenever a container's mounts vanish meanwhile."""
    shown = [f"/{name}" for name in os.listdir("/") if name not in ("var", "run")]
    options = ["--dir", "/var", "--dir", "/var/run", "--dir", "/run"]
    for path in (*shown, "/var/tmp", engine.find_socket()):
        options += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--dev-bind-try", path, path]
    return options
