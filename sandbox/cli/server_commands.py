"""`serve` and `token`: the HTTP service, and who may use it."""

from __future__ import annotations

import json
import os
import resource
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

from sandbox.cli import options
from sandbox.errors import SetupError
from sandbox.lanes import backends
from sandbox.policy.layers import SHIPPED
from sandbox.policy.schema import byte_count, parse_duration
from sandbox.server.tokens import TokenRole, TokenStore

T = TypeVar("T")


def configure_serve(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--listen", default="127.0.0.1:8400", metavar="HOST:PORT", help="default: %(default)s; port 0 takes a free one")
    add("--root", required=True, type=Path, metavar="DIR", help="the folder that holds the workspaces")
    add(
        "--policy",
        action="append",
        metavar="[NAME=]POLICY",
        help="offer a shipped policy or a file; the first is the default (default: default and read-only)",
    )
    add("--image", action="append", default=[], help="offer a Docker image that this machine has")
    add("--backend", default="auto", choices=backends.CHOICES, help="auto takes bubblewrap, and Docker for an image")
    add("--tls-cert", metavar="FILE", help="the certificate chain, as PEM")
    add("--tls-key", metavar="FILE", help="its private key, if that is not in the same file")
    add("--tls-proxy", metavar="URL", help="declare that a proxy at this https:// address ends TLS")
    limit = parser.add_argument_group("limits").add_argument
    for flag, kind, default, metavar, meaning in (
        ("--idle", parse_duration, "5m", "TIME", "an unused sandbox gives up its lanes after this"),
        ("--max-body", byte_count, "64MiB", "SIZE", "of one request"),
        ("--max-rate", _count, "1000", "N", "requests a second, for each token"),
        ("--max-open", _count, "512", "N", "requests at a time, for each token"),
        ("--max-sandboxes", _count, "2000", "N", "in all"),
        ("--max-sandboxes-per-token", _count, "1000", "N", "for each token"),
    ):
        limit(flag, type=_argument(kind), default=default, metavar=metavar, help=f"{meaning} (default: {default})")
    parser.set_defaults(run=_serve)


def _serve(args: Namespace) -> int:
    try:
        from sandbox.server.assembly import service_app
        from sandbox.server.authentication import RequestLimits
        from sandbox.server.listener import HttpListener, Tls
        from sandbox.server.review.webhook import Webhook, announcing
        from sandbox.server.sandboxes import HostedSandboxes, HostingSettings
    except ImportError as error:
        raise SetupError(f"This needs the server extra ({error}). In a checkout: pip install '.[server]'") from None
    if args.tls_key and not args.tls_cert:
        raise SetupError("--tls-key needs --tls-cert.")
    settings = HostingSettings(
        root=args.root.expanduser(),
        policies=offered_policies(args.policy or ["default", "read-only"]),
        images=tuple(args.image),
        max_sandboxes=args.max_sandboxes,
        max_per_token=args.max_sandboxes_per_token,
        backend=args.backend,
        idle=args.idle,
        private_files=tuple(os.path.realpath(file) for file in (args.tls_cert, args.tls_key) if file),
    )
    webhook = Webhook.configured(os.environ)
    listener = HttpListener(args.listen, Tls(args.tls_cert, args.tls_key, args.tls_proxy))
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # Each open sandbox takes about ten descriptors.
    with listener.socket, closing(HostedSandboxes(settings)) as sandboxes:
        app = service_app(sandboxes, RequestLimits(args.max_body, args.max_rate, args.max_open))
        with announcing(webhook, sandboxes, listener.public_url):
            listener.serve(app, lambda: print(f"Listening on {listener.url}", flush=True), sandboxes.cancel_calls)
    return 0


def offered_policies(given: list[str]) -> dict[str, str]:
    """A file that is given no name is offered under its own, without the folder or the ending."""
    offered: dict[str, str] = {}
    for text in given:
        name, named, policy = text.partition("=")
        name, policy = (name, policy) if named else (Path(text).stem, text)
        if not name or name in offered:
            raise SetupError(f"Each offered policy needs a name of its own, as in --policy NAME={policy}.")
        offered[name] = policy if policy in SHIPPED else os.path.abspath(os.path.expanduser(policy))
    return offered


def configure_token(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def action(name: str, summary: str) -> ArgumentParser:
        return actions.add_parser(name, help=summary, description=summary)

    create = action("create", "Print a new token. It cannot be shown again.")
    create.add_argument("name", metavar="NAME", help="what the audit log calls its holder")
    create.add_argument("--role", required=True, choices=[str(role) for role in TokenRole], help="what it may do")
    create.add_argument("--expires", type=_argument(parse_duration), metavar="TIME", help="such as 12h or 90d")
    create.set_defaults(run=_create)
    listing = action("list", "List the tokens' names, roles and times.")
    options.add(listing, "json")
    listing.set_defaults(run=_list)
    revoke = action("revoke", "End a token at once. Its sandboxes stay.")
    revoke.add_argument("name", metavar="NAME", help="from `sandbox token list`")
    revoke.set_defaults(run=_revoke)


def _create(args: Namespace) -> int:
    print(TokenStore().create(args.name, TokenRole(args.role), args.expires))
    return 0


def _list(args: Namespace) -> int:
    tokens = TokenStore().all()
    width = max((len(token.name) for token in tokens), default=0)
    for token in tokens:
        end = f"{'expired' if token.expired else 'expires'} {_day(token.expires)}" if token.expires else "never expires"
        row = f"{token.name:<{width}}  {token.role:<8}  created {_day(token.created)}  {end}"
        print(json.dumps(asdict(token)) if args.json else row)
    return 0


def _revoke(args: Namespace) -> int:
    TokenStore().revoke(args.name)
    print(f"Revoked {args.name}.")
    return 0


def _day(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(when))


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ValueError("expected a whole number above zero")
    return int(text)


def _argument(parse: Callable[[str], T]) -> Callable[[str], T]:
    """argparse shows the message only of its own kind of error."""

    def parsed(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise ArgumentTypeError(str(error)) from None

    return parsed
