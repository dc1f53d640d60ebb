"""The read-only mounts by which the write lane cannot change what is protected."""

import os

from sandbox.fs.paths import beneath, covered, is_folder, names_in, outermost, parents, within
from sandbox.lanes.plan import Mode, Mount
from sandbox.workspace.mounts.guarded_paths import GuardedPaths


def protecting_mounts(guarded: GuardedPaths, granted: frozenset[str]) -> dict[str, Mount]:
    """Read-only mounts over all that is protected but `granted`.

    Files are replaced by rename, so a granted path's folder must be writable. Its other entries are then protected one
    by one.
    """
    opened = {next(filter(is_folder, parents(path)), "") for path in granted}
    opened = {folder for folder in opened if covered(folder, guarded.protected)}
    locked = [*outermost(guarded.protected), *(f"{folder}/{name}" for folder in opened for name in names_in(folder))]
    locked = [path for path in locked if path not in opened and not covered(path, granted) and not os.path.islink(path)]
    mounts = {path: Mount(path, path) for path in locked}
    mounts |= {folder: Mount(folder, folder, Mode.WRITE) for folder in opened if beneath(folder, mounts)}
    for folder, source in guarded.around_source.items():
        opens = any(within(path, folder) and not (is_folder(source) and within(path, source)) for path in granted)
        if not opens and not covered(folder, granted) and not covered(source, guarded.hidden):
            mounts = {path: mount for path, mount in mounts.items() if os.path.dirname(path) != folder}
            mounts[folder] = Mount(folder, folder)
            if is_folder(source):
                mounts[source] = Mount(source, source, Mode.WRITE)
    forbidden = (path for path in outermost(guarded.forbidden) if covered(path, granted) and path not in guarded.links)
    return mounts | {path: Mount(path, path) for path in forbidden}
