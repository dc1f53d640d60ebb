"""`serve`, `gateway` and `token`: the HTTP service, on one machine or on Kubernetes, and who may use it."""

from __future__ import annotations

import json
import os
import resource
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from sandbox.cli import options
from sandbox.errors import SetupError
from sandbox.lanes import backends
from sandbox.policy.layers import SHIPPED
from sandbox.policy.schema import byte_count, parse_duration
from sandbox.server.tokens import TokenRole, TokenStore

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from sandbox.server.workspaces import Workspaces

T = TypeVar("T")


def configure_serve(parser: ArgumentParser) -> None:
    limits = _add_service_options(parser, "the workspaces", "a Docker image that this machine has")
    meaning = "auto takes bubblewrap, and Docker for an image"
    parser.add_argument("--backend", default="auto", choices=backends.CHOICES, help=meaning)
    limits("--idle", parse_duration, "5m", "TIME", "an unused sandbox gives up its lanes after this")
    parser.set_defaults(run=_serve)


def configure_gateway(parser: ArgumentParser) -> None:
    limits = _add_service_options(parser, "the records of sandboxes", "a task's image, or a pattern with *")
    limits("--expire-idle", parse_duration, None, "TIME", "remove an unused sandbox that names no expiry after this")
    limits("--expire-idle-volumes", parse_duration, None, "TIME", "the same for one on a volume")
    limits("--start-timeout", parse_duration, "5m", "TIME", "for a new pod")
    limits("--silence-timeout", parse_duration, "5s", "TIME", "cut off the calls of a pod that is silent for this")
    parser.add_argument("--tokens", type=Path, metavar="DIR", help="first tokens, each in a file named for its role")
    add = parser.add_argument_group("the cluster, as the chart sets it").add_argument
    add("--release", required=True, metavar="NAME", help="the label that tells this gateway's pods from another's")
    add("--namespace", metavar="NAME", help="default: the gateway's own")
    add("--templates", required=True, type=Path, metavar="DIR", help="with pod.yaml, image-pod.yaml and volume.yaml")
    add("--owner", metavar="CONFIGMAP", help="pods are deleted with this")
    add("--worker-listen", default="0.0.0.0:8401", metavar="HOST:PORT", help="where workers send their audit logs")
    add("--worker-cert", required=True, metavar="FILE", help="the certificate by which workers know the gateway")
    add("--worker-key", metavar="FILE", help="its private key, if that is not in the same file")
    parser.set_defaults(run=_gateway)


def _add_service_options(parser: ArgumentParser, in_root: str, image: str) -> Callable[..., None]:
    """Those that `serve` and `gateway` share. Gives the function that adds one more limit."""
    add = parser.add_argument
    add("--listen", default="127.0.0.1:8400", metavar="HOST:PORT", help="default: %(default)s; port 0 takes a free one")
    add("--root", required=True, type=Path, metavar="DIR", help=f"the folder that holds {in_root}")
    add(
        "--policy",
        action="append",
        metavar="[NAME=]POLICY",
        help="offer a shipped policy or a file; the first is the default (default: default and read-only)",
    )
    add("--image", action="append", default=[], help=f"offer {image}")
    add("--tls-cert", metavar="FILE", help="the certificate chain, as PEM")
    add("--tls-key", metavar="FILE", help="its private key, if that is not in the same file")
    add("--tls-proxy", metavar="URL", help="declare that a proxy at this https:// address ends TLS")
    group = parser.add_argument_group("limits")

    def limit(flag: str, kind: Callable[[str], object], default: str | None, metavar: str, meaning: str) -> None:
        told = f"{meaning} (default: {default or 'never'})"
        group.add_argument(flag, type=_argument(kind), default=default, metavar=metavar, help=told)

    limit("--max-body", byte_count, "64MiB", "SIZE", "of one request")
    limit("--max-rate", _count, "1000", "N", "requests a second, for each token")
    limit("--max-open", _count, "512", "N", "requests at a time, for each token")
    limit("--max-sandboxes", _count, "2000", "N", "in all")
    limit("--max-sandboxes-per-token", _count, "1000", "N", "for each token")
    return limit


def _serve(args: Namespace) -> int:
    with _needing("server"):
        from sandbox.server.assembly import service_app
        from sandbox.server.sandboxes import HostedSandboxes, HostingSettings
    keys = tuple(os.path.realpath(file) for file in (args.tls_cert, args.tls_key) if file)
    settings = HostingSettings(**_registry_settings(args), backend=args.backend, idle=args.idle, private_files=keys)
    with _listening(args) as serve, closing(HostedSandboxes(settings)) as sandboxes:
        serve(sandboxes, partial(service_app, sandboxes), sandboxes.cancel_calls)
    return 0


def _gateway(args: Namespace) -> int:
    with _needing("kubernetes"):
        from sandbox.fleet.gateway import gateway_app
        from sandbox.fleet.kubernetes_api import Kubernetes, PodTemplates
        from sandbox.fleet.pod_sandboxes import GatewaySettings, PodSandboxes
        from sandbox.fleet.trust import GatewayIdentity
        from sandbox.server.listener import HttpListener, Tls
    settings = GatewaySettings(
        **_registry_settings(args),
        expire_idle=args.expire_idle,
        expire_idle_volumes=args.expire_idle_volumes,
        start_timeout=args.start_timeout,
        silence=args.silence_timeout,
    )
    for role in TokenRole:
        if args.tokens and (file := args.tokens / role).exists():
            TokenStore().adopt(str(role), role, file.read_text().strip())
    identity = GatewayIdentity(args.worker_cert, args.worker_key)
    kubernetes = Kubernetes(args.release, args.namespace, PodTemplates(args.templates), args.owner)
    with (
        closing(PodSandboxes(settings, kubernetes, identity)) as sandboxes,
        HttpListener(args.worker_listen, Tls(args.worker_cert, args.worker_key)).serving(sandboxes.replicas.app),
        _listening(args) as serve,
    ):
        serve(sandboxes, partial(gateway_app, sandboxes), sandboxes.stop)
    return 0


@contextmanager
def _needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise SetupError(f"This needs the {extra} extra ({error}). In a checkout: pip install '.[{extra}]'") from None


def _registry_settings(args: Namespace) -> dict[str, Any]:
    return {
        "root": args.root.expanduser(),
        "policies": offered_policies(args.policy or ["default", "read-only"]),
        "images": tuple(args.image),
        "max_sandboxes": args.max_sandboxes,
        "max_per_token": args.max_sandboxes_per_token,
    }


@contextmanager
def _listening(args: Namespace) -> Iterator[Callable[..., None]]:
    """Bind the port. Gives the function that serves there until a signal comes."""
    from sandbox.server.authentication import RequestLimits
    from sandbox.server.listener import HttpListener, Tls
    from sandbox.server.review.webhook import Webhook, announcing

    if args.tls_key and not args.tls_cert:
        raise SetupError("--tls-key needs --tls-cert.")
    webhook = Webhook.configured(os.environ)
    listener = HttpListener(args.listen, Tls(args.tls_cert, args.tls_key, args.tls_proxy))
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # Each open sandbox takes about ten descriptors.

    def serve(sandboxes: Workspaces, app: Callable[[RequestLimits], ASGIApp], stopping: Callable[[], None]) -> None:
        served = app(RequestLimits(args.max_body, args.max_rate, args.max_open))
        with announcing(webhook, sandboxes, listener.public_url):
            listener.serve(served, lambda: print(f"Listening on {listener.url}", flush=True), stopping)

    with listener.socket:
        yield serve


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
