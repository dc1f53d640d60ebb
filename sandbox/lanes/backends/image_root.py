"""The root of a bubblewrap lane on an image: the image's files, under a layer that holds the lane's mount points.

bubblewrap would follow an image's links while it makes a mount point, with the host's files still in its reach. So all
are made beforehand, in the upper layer, where a folder covers any link that the image has in its place.
"""

import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol

from sandbox.fs.paths import outermost, parents, status
from sandbox.lanes.plan import Mode, Mount


class ImageFiles(Protocol):
    """An unpacked image whose files are all this user's."""

    @property
    def root(self) -> Path: ...

    @property
    def env(self) -> Mapping[str, str]: ...

    def close(self) -> None: ...


def root_mount(image: ImageFiles, mounts: Iterable[Mount], folder: Path) -> Mount:
    """An overlay for `/`, with its own layers in `folder`. It is to be made read-only once the mounts are in place."""
    upper, work = folder / "upper", folder / "work"
    work.mkdir(parents=True)
    upper.mkdir()
    by_target = {mount.target: mount for mount in mounts}
    for target in outermost(by_target):
        os.makedirs(f"{upper}{os.path.dirname(target)}", exist_ok=True)
        if by_target[target].is_folder:
            os.mkdir(f"{upper}{target}")
        else:
            Path(f"{upper}{target}").touch()
        for path in ("", *parents(target)):  # An overlay shows a folder as its topmost layer has it.
            theirs = status(f"{image.root}{path}")
            mode = stat.S_IMODE(theirs.st_mode) if theirs and stat.S_ISDIR(theirs.st_mode) else 0o755
            os.chmod(f"{upper}{path}", mode | stat.S_IRWXU)
    return Mount(str(image.root), "/", Mode.CACHE, str(upper), str(work))
