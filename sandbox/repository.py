"""What we need to know about the git repository round a workspace."""

import os
import subprocess


class Repository:
    def __init__(self, workspace: str) -> None:
        self.workspace = workspace

    @property
    def root(self) -> str | None:
        folder = self.workspace
        while not os.path.lexists(folder + "/.git"):
            if folder == "/":
                return None
            folder = os.path.dirname(folder)
        return folder

    def tracked(self, path: str) -> bool:
        command = [
            "git",
            "-c",
            "core.fsmonitor=false",
            "--literal-pathspecs",
            "ls-files",
            "--error-unmatch",
            "--",
            path,
        ]
        return subprocess.run(command, cwd=self.workspace, capture_output=True).returncode == 0

    def branch(self) -> str | None:
        command = ["git", "symbolic-ref", "--short", "-q", "HEAD"]
        return subprocess.run(command, cwd=self.workspace, capture_output=True, text=True).stdout.strip() or None
