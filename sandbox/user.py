"""The person who runs the sandbox."""

import os
import pwd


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
