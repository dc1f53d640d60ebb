"""Where our state and settings live, which no lane may see, and facts about the user who runs the sandbox."""

import fcntl
import hashlib
import os
import pwd
import sys
from contextlib import suppress
from pathlib import Path

from platformdirs.unix import Unix

from sandbox.errors import SetupError

_APP = "sandbox"
_FOLDERS = Unix(_APP, multipath=True)
"""On macOS too, whose own layout has one folder for state and settings, with a long path for a socket."""
SYSTEM_CONFIG_DIR = Path("/etc/xdg", _APP)
MANAGED_POLICY = Path("/etc", _APP, "managed.yaml")
"""No variable moves it, and no option leaves it out."""


def state_dir() -> Path:
    return _private(_FOLDERS.user_state_path)


def throwaway_dir() -> Path:
    """For the workspaces of forks and images. It may not exist. It is beside the state, which can hold none."""
    return Path(os.path.realpath(f"{_FOLDERS.user_state_path}-workspaces"))


def config_dir() -> Path:
    """The user's settings. The folder may not exist yet."""
    return _FOLDERS.user_config_path


def system_config_dirs() -> list[Path]:
    """The administrator's settings, most important first. XDG_CONFIG_DIRS can add folders, and never removes one."""
    named = map(Path, _FOLDERS.site_config_dir.split(os.pathsep))
    return [folder for folder in dict.fromkeys([*named, SYSTEM_CONFIG_DIR]) if folder.is_absolute()]


def find_workspace(path: str | os.PathLike[str]) -> str:
    workspace = _as_stored(os.path.expanduser(path))
    if not os.path.isdir(workspace):
        what = "is not a folder" if os.path.exists(workspace) else "does not exist"
        raise SetupError(f"The workspace {workspace} {what}. Name the folder that the agent should work in.")
    if workspace == "/":
        raise SetupError("The workspace cannot be /. Name the folder that the agent should work in.")
    return workspace


def _as_stored(folder: str) -> str:
    """`realpath`, and on macOS in the disk's own spelling, as `system.real_path` gives the paths inside it."""
    if sys.platform == "darwin":
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
            finally:
                os.close(descriptor)
    return os.path.realpath(folder)


def workspace_key(workspace: str) -> str:
    """A short name for a workspace, given its resolved path."""
    return hashlib.sha256(os.fsencode(workspace)).hexdigest()[:16]


def workspace_state_dir(workspace: str) -> Path:
    return _private(state_dir() / "workspaces" / workspace_key(workspace))


def shipped_dir(name: str) -> Path:
    """`policies` or `images`: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    packed = package / "shipped" / name
    return packed if packed.is_dir() else package.parent / name


def _private(folder: Path) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def user_name(unlisted: str = "") -> str:
    """The environment has no say in it. `unlisted` stands in for a user whom the system does not know."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return unlisted or f"uid {os.getuid()}"


def host_home() -> str:
    return _as_stored(os.path.expanduser("~"))


def wants_colour() -> bool:
    return os.environ.get("TERM", "dumb") != "dumb" and not os.environ.get("NO_COLOR")
