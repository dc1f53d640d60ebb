"""`worker`: the program of a sandbox's pod."""

from __future__ import annotations

import gc
import os
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

from sandbox.cli.server_commands import _argument, offered_policies
from sandbox.errors import SetupError
from sandbox.lanes.network.addresses import Target
from sandbox.lanes.network.reserved_ports import ANY_PRIVATE_HOST, reserved
from sandbox.policy.schema import parse_duration

POD_UID = "SANDBOX_POD_UID"


def configure_worker(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--listen", default="0.0.0.0:8400", metavar="HOST:PORT", help="default: %(default)s; it opens once all is warm")
    add("--root", required=True, type=Path, metavar="DIR", help="the volume that holds the workspace and its state")
    add("--gateway", required=True, type=_argument(_https), metavar="URL", help="the gateway's port for workers")
    add("--gateway-cert", required=True, type=Path, metavar="FILE", help="the certificate of the only one to obey")
    add(
        "--gateway-wait",
        type=_argument(parse_duration),
        default="60s",
        metavar="TIME",
        help="how long a call waits for the gateway to have its record (default: %(default)s)",
    )
    add("--policy", action="append", metavar="[NAME=]POLICY", help="as for `sandbox serve`; the first is kept warm")
    add("--workdir", metavar="DIR", help="the folder of the pod's task image to wait in (default: its WORKDIR)")
    add(
        "--reserve",
        action="append",
        default=[],
        type=_argument(Target.parse),
        metavar="HOST:PORT",
        help="another address of the gateway, which no command may reach",
    )
    parser.set_defaults(run=_work)


def _work(args: Namespace) -> int:
    if not (pod_uid := os.environ.pop(POD_UID, "")):
        raise SetupError(f"Set ${POD_UID} to the pod's metadata.uid. The chart does that.")
    root = args.root.resolve()
    os.environ["XDG_STATE_HOME"] = str(root / "state")
    gc.disable()  # What the start makes stays for good, so searching it for garbage would only slow the start.
    try:
        from sandbox.fleet import trust
        from sandbox.fleet.memory_guard import guarding_memory
        from sandbox.fleet.pod_filter import filter_system_calls
        from sandbox.fleet.quiet_output import silence_output
        from sandbox.fleet.worker import Worker, WorkerSettings
        from sandbox.fleet.worker_routes import rehearse, worker_app
        from sandbox.server.listener import HttpListener, Tls
    except ImportError as error:
        raise SetupError(f"This needs the kubernetes extra ({error}): pip install '.[kubernetes]'") from None
    filter_system_calls()
    certificate = args.gateway_cert.read_text(errors="replace")
    try:
        gateway_tls = trust.pinning(certificate)
    except (OSError, ValueError, TypeError):
        raise SetupError(f"{args.gateway_cert} has no certificate in PEM.") from None
    policies = offered_policies(args.policy or ["default", "read-only"])
    settings = WorkerSettings(
        root, pod_uid, args.gateway, gateway_tls, policies, args.workdir or None, args.gateway_wait
    )
    with closing(Worker(settings)) as worker, guarding_memory(worker.add_note), ExitStack() as stack:
        rehearse(app := worker_app(worker))
        gc.freeze()
        gc.enable()
        listener = HttpListener(args.listen, Tls(str(worker.identity), clients=str(args.gateway_cert)))
        # The gateway's pod and the other workers have addresses that we are never told.
        ports = {args.gateway.port, listener.socket.getsockname()[1]}
        for target in (args.gateway, *args.reserve, *(Target(ANY_PRIVATE_HOST, port) for port in ports)):
            stack.enter_context(reserved(target))

        def started() -> None:
            print(f"Listening on {listener.url}", flush=True)
            silence_output()

        listener.serve(app, started, worker.cancel_calls)
    return 0


def _https(url: str) -> Target:
    if (parts := urlsplit(url)).scheme != "https":
        raise ValueError("expected an address such as https://gateway.example.com:8401")
    return Target.parse(parts.netloc, 443)
