"""A real terminal: a shell in a tmux server of its own."""

import os
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

from tests.support import until

ROOT = Path(__file__).parents[2]


class Screen:
    def __init__(self):
        self._name = f"sandbox-test-{uuid.uuid4().hex[:12]}"

    def tmux(self, *words, **options):
        command = ["tmux", "-u", "-f", "/dev/null", "-L", self._name, *words]
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout

    def text(self, *flags):
        """What is on the screen now."""
        return self.tmux("capture-pane", "-p", *flags).rstrip()

    def enter(self, line=""):
        self.tmux("send-keys", "-l", "--", line + "\r")

    def press(self, key):
        self.tmux("send-keys", key)

    def wait(self, text):
        return until(lambda: text in (shown := self.text()) and shown, self.text)

    def prompt(self, after=""):
        """Wait until a question takes answers, with `after` on the screen."""
        return until(lambda: (shown := self.text()).endswith("\n>") and after in shown and shown, self.text)


@contextmanager
def terminal(cwd, columns=100, lines=40):
    screen = Screen()
    environ = {name: value for name, value in os.environ.items() if name not in ("TMUX", "NO_COLOR")}
    # tmux would start a login shell's PATH; the tests' own interpreter must come first.
    path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"
    shell = ["env", path, "PS1=$ ", "HISTFILE=", "bash", "--norc", "--noprofile"]
    screen.tmux("new-session", "-d", "-x", str(columns), "-y", str(lines), "-c", str(cwd), *shell, env=environ)
    socket = screen.tmux("display-message", "-p", "#{socket_path}").strip()
    try:
        screen.wait("$")
        yield screen
    finally:
        screen.tmux("kill-server")
        Path(socket).unlink(missing_ok=True)
