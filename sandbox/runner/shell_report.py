"""What a shell says as it ends: the directory that it is in, and the variables that it exports."""

from __future__ import annotations

import os

COMMAND = "{ [[ ${OLDPWD-} ]] && builtin pwd -P; builtin printf \\\\0; builtin export -p; } >|FILE"
"""Writes the report. OLDPWD has a value only after a `cd`."""

MAX_REPORT = 1 << 20
_ALWAYS_DIFFERENT = ("PWD", "OLDPWD", "SHLVL", "_")


def read(path: str, env: dict[str, str]) -> tuple[str | None, dict[str, str | None] | None]:
    """Remove the report, and give its directory and how its variables differ from `env`. Each is None if unknown."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb", buffering=0) as file:
            os.unlink(path)
            line, mark, listing = (file.read(MAX_REPORT) or b"").partition(b"\0")
    except OSError:
        return None, None
    cwd = os.fsdecode(line[:-1]) if line.startswith(b"/") and line.endswith(b"\n") else None
    return cwd, _differences(_parse(listing), env) if mark and listing.endswith(b"\n") else None


def _differences(now: dict[str, str], env: dict[str, str]) -> dict[str, str | None]:
    found: dict[str, str | None] = {name: None for name in env if name not in now and name.isidentifier()}
    for name, value in now.items():
        if value != env.get(name):
            found[name] = _abbreviated(name, value, env.get(name)) if name.endswith("PATH") else value
    return {name: value for name, value in found.items() if name not in _ALWAYS_DIFFERENT}


def _abbreviated(name: str, value: str, original: str | None) -> str:
    """A list of folders with `$NAME` in place of those that it began with, and with no folder twice."""
    if original:
        value = f":{value}:".replace(f":{original}:", f":${name}:", 1)[1:-1]
    return ":".join(dict.fromkeys(value.split(":"))) if name == "PATH" else value


def _parse(listing: bytes) -> dict[str, str]:
    """The output of `export -p`. A value stands in double quotes, or in `$'...'` if it has a control character."""
    found = {}
    lines = iter(listing.split(b"\n"))
    for line in lines:
        head, _, value = line.partition(b"=")
        if value.startswith(b"$'"):
            value = value[2:-1].replace(b"\\\\", b"\\134").replace(b"\\E", b"\\033")
            value = value.decode("unicode_escape", "replace").encode("latin-1", "replace")
        elif value.startswith(b'"'):
            # A value holds no NUL, so that can stand for an escaped backslash. Before 5.1, bash leaves line breaks in.
            pieces = [value[1:].replace(b"\\\\", b"\0")]
            while not pieces[-1].endswith(b'"') or pieces[-1].endswith(b'\\"'):
                pieces.append(next(lines, b'"').replace(b"\\\\", b"\0"))
            value = b"\n".join(pieces)[:-1].replace(b"\\", b"").replace(b"\0", b"\\")
        else:
            continue  # an array, or a name with no value
        found[os.fsdecode(head.rpartition(b" ")[2])] = os.fsdecode(value)
    return found
