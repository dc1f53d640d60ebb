"""The hosts that words name."""

from __future__ import annotations

import re

from sandbox.shell.script import Word

_HOST = r"(?:[^/@\s\\?#]*@)?(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9][\w.-]*)"
_URL = re.compile(rf"(?!(?:s3|gs|az|hf|docker):)(?:[a-z+]+:)?[A-Za-z][\w+.-]*://{_HOST}(?::\d*)?(?=[/?#]|$)", re.ASCII)
"""A bucket or an image is no host."""
_REMOTE_PATH = re.compile(r"[\w.-]+@([A-Za-z0-9][\w.-]*):", re.ASCII)
_BARE = re.compile(rf"{_HOST}(?::\d*)?(?=[/?#]|$)", re.ASCII)
_LOOPBACK = re.compile(r"(?:[\w.-]+\.)?localhost|127(?:\.\d+){3}|0\.0\.0\.0|::1?")


def host(text: str, *, bare: bool) -> str | None:
    """The host in a URL or in `user@host:path`. With `bare`, also in `host:port/path`."""
    match = _URL.match(text) or _REMOTE_PATH.match(text) or (_BARE.match(text) if bare and "://" not in text else None)
    return match[1].strip("[]").rstrip(".").lower() if match else None


def named_host(word: Word, *, bare: bool) -> str | None:
    """The host of a word, if nothing that is known only at run time can change it."""
    if word.known:
        return host(word.text, bare=bare)
    name = host(word.prefix, bare=bare)
    return name if name == host(word.prefix + "@elsewhere", bare=bare) else None


def is_loopback(name: str) -> bool:
    return _LOOPBACK.fullmatch(name) is not None
