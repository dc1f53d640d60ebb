"""Where our state and settings live, which no lane may see, and facts about the user who runs the sandbox."""

import hashlib
import os
import pwd
from pathlib import Path

import platformdirs

from sandbox.errors import SetupError

_APP = "sandbox"
SYSTEM_CONFIG_DIR = Path("/etc/xdg", _APP)
MANAGED_POLICY = Path("/etc", _APP, "managed.yaml")
"""No variable moves it, and no option leaves it out."""


def state_dir() -> Path:
    return _private(platformdirs.user_state_path(_APP))


def config_dir() -> Path:
    """The user's settings. The folder may not exist yet."""
    return platformdirs.user_config_path(_APP)


def system_config_dirs() -> list[Path]:
    """The administrator's settings, most important first. XDG_CONFIG_DIRS can add folders, and never removes one."""
    named = map(Path, platformdirs.site_config_dir(_APP, multipath=True).split(os.pathsep))
    return [folder for folder in dict.fromkeys([*named, SYSTEM_CONFIG_DIR]) if folder.is_absolute()]


def find_workspace(path: str | os.PathLike[str]) -> str:
    workspace = os.path.realpath(os.path.expanduser(path))
    if not os.path.isdir(workspace):
        what = "is not a folder" if os.path.exists(workspace) else "does not exist"
        raise SetupError(f"The workspace {workspace} {what}. Name the folder that the agent should work in.")
    if workspace == "/":
        raise SetupError("The workspace cannot be /. Name the folder that the agent should work in.")
    return workspace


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
    return os.path.realpath(os.path.expanduser("~"))


def wants_colour() -> bool:
    return os.environ.get("TERM", "dumb") != "dumb" and not os.environ.get("NO_COLOR")
