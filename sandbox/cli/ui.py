"""`sandbox ui`: open the web page for this user's workspaces."""

import os
import sys
import webbrowser
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from html import escape
from tempfile import NamedTemporaryFile
from threading import Thread

from sandbox.errors import SetupError
from sandbox.places import state_dir


def configure_ui(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=0, help="the port on loopback (default: any that is free)")
    parser.add_argument("--no-open", action="store_true", help="only print the link, and start no browser")
    parser.set_defaults(run=_ui)


def _ui(args: Namespace) -> int:
    try:
        from sandbox.server.listener import HttpListener
        from sandbox.server.review.personal import OwnWorkspaces, personal_app
        from sandbox.server.review.webhook import Webhook, announcing
    except ImportError as error:
        raise SetupError(f"This needs the server extra ({error}). In a checkout: pip install '.[server]'") from None
    webhook, workspaces = Webhook.configured(os.environ), OwnWorkspaces()
    listener = HttpListener(f"127.0.0.1:{args.port}")
    app, token = personal_app(workspaces)
    link = f"{listener.url}/#token={token}"

    def started() -> None:
        print(link, flush=True)
        print("Whoever has this link can answer for you. Ctrl-C ends it.", file=sys.stderr)
        if not args.no_open and _has_desktop():
            Thread(target=webbrowser.open, args=[redirect], name="sandbox-browser", daemon=True).start()

    with (
        _redirect_to(link) as redirect,
        workspaces.watched(),
        announcing(webhook, workspaces, listener.url),
        suppress(KeyboardInterrupt),
    ):
        listener.serve(app, started)
    return 0


def _has_desktop() -> bool:
    """Without one, Python would start a text browser in this terminal."""
    return any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))


@contextmanager
def _redirect_to(link: str) -> Iterator[str]:
    """The address of a private file that leads to the link. Every user can read a browser's command line."""
    with NamedTemporaryFile("w", dir=state_dir(), prefix="ui-", suffix=".html") as file:
        print(f'<!doctype html><meta http-equiv="refresh" content="0; url={escape(link)}">', file=file, flush=True)
        yield (state_dir() / file.name).as_uri()
