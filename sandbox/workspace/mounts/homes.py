"""Each lane's HOME and TMPDIR, which are folders in scratch.

Once a lane has had one of these, the host follows no link in it.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from sandbox.fs.paths import opened_folder, outermost, within
from sandbox.lanes.plan import Mode, Mount
from sandbox.workspace.mounts.environment import TMPDIR
from sandbox.workspace.mounts.system import HOME


class Homes:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._numbers: dict[object, int] = {}

    def private(self, lane: str, key: object, links: dict[str, str], seed: Callable[[Path], None]) -> list[Mount]:
        """HOME and TMPDIR. Calls with another `key` than None get their own. `links` go by their path in HOME."""
        name = lane if key is None else f"{lane}-{self._numbers.setdefault(key, len(self._numbers))}"
        home, tmp = self._scratch / name / "home", self._scratch / name / "tmp"
        if not home.exists():
            tmp.mkdir(parents=True, exist_ok=True)
            home.mkdir()
            seed(home)
        for path, target in links.items():
            with suppress(OSError), opened_folder(str((home / path).parent), create=True) as folder:
                os.symlink(target, os.path.basename(path), dir_fd=folder)
        return [Mount(str(home), HOME, Mode.WRITE), Mount(str(tmp), TMPDIR, Mode.WRITE)]


def home_links(home: str, paths: Iterable[str]) -> dict[str, str]:
    """Links that let `~/x` mean in a lane what it means on the host."""
    return {path[len(home) + 1 :]: path for path in outermost(paths) if within(path, home) and path != home}
