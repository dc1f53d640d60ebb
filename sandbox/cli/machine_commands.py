"""`doctor` and `image`: trying the backends on this machine, and building Docker images for lanes and tasks."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from sandbox import __version__
from sandbox.cli import options
from sandbox.errors import FAILED, SetupError
from sandbox.integrations.evaluation import compose
from sandbox.lanes import backends
from sandbox.lanes.backends.backend import DEFAULT_IMAGE
from sandbox.lanes.backends.docker import client_of, describe_engine, find_socket
from sandbox.lanes.backends.images import build
from sandbox.lanes.images.pack import pack
from sandbox.policy import PolicySource
from sandbox.text import visible
from sandbox.workspace.checkup import BackendFinding, examine, examine_task_images

_MARKS = {"ok": "ok", "limited": "note", "broken": "FAIL"}


def configure_doctor(parser: ArgumentParser) -> None:
    options.add(parser, "workspace", "policy", "backend", "json")
    parser.set_defaults(run=_doctor)


def _doctor(args: Namespace) -> int:
    """Exits with 125 unless the backend that a call would use works."""
    workspace = options.workspace(args)
    policy = PolicySource(workspace, args.policy).current()
    names = backends.NAMES if args.backend == "auto" else (args.backend,)
    with ThreadPoolExecutor() as pool:
        trials = pool.map(lambda name: examine(name, workspace, policy), names)
        task_images, reports = examine_task_images(), list(trials)
    chosen = None
    with suppress(SetupError):
        chosen = reports[names.index(backends.choose(args.backend, workspace, policy.image, policy.runtime).name)]
    works = chosen is not None and chosen.works
    if args.json:
        found = {report.backend: {"works": report.works, **asdict(report)} for report in reports}
        summary = {"works": works, "backend": chosen and chosen.backend}
        print(json.dumps({**summary, "backends": found, "task_images": list(map(asdict, task_images))}))
        return 0 if works else FAILED
    for report in reports:
        print(visible(f"{report.backend} {report.version}".strip()), *map(_finding_line, report.findings), "", sep="\n")
    print("task images", *map(_finding_line, task_images), "", sep="\n")
    spare = next((report for report in reports if report.works), None)
    if chosen and works:
        print(f"Calls will use {chosen.backend}.")
    elif chosen and spare:
        print(f"Calls would use {chosen.backend}, and fail. Mend it, or pass --backend {spare.backend}.")
    else:
        print("Nothing can run until a backend is mended.")
    return 0 if works else FAILED


def _finding_line(finding: BackendFinding) -> str:
    return f"  {_MARKS[finding.state]:<4}  {finding.subject:<9}  {visible(finding.text, one_line=True)}"


def configure_image(parser: ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    text = "Add what the lanes need to a Debian-like base."
    command = commands.add_parser("build", help=text, description=text)
    command.add_argument("--base", metavar="IMAGE", help="the image to start from (default: debian:stable-slim)")
    command.add_argument("-t", "--tag", default=DEFAULT_IMAGE, help="the new image's name (default: %(default)s)")
    command.add_argument(
        "--package", action="extend", nargs="+", default=[], metavar="NAME", help="more Debian packages"
    )
    command.add_argument("--network", metavar="NAME", help="the Docker network to build in, such as host")
    command.add_argument("--no-cache", action="store_true", help="install afresh, even if nothing has changed")
    command.set_defaults(run=_build_image)
    text = "Build the images of Inspect or Harbor tasks, and print the names under which a server must offer them."
    command = commands.add_parser("task", help=text, description=text)
    command.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="a task's folder, Dockerfile or compose file"
    )
    command.add_argument("--no-build", action="store_true", help="only print the names")
    command.set_defaults(run=_build_task_images)
    text = "For Kubernetes, put each task image into a copy of the workers' image, and print that one's name."
    command = commands.add_parser("pack", help=text, description=text)
    command.add_argument("images", nargs="+", metavar="IMAGE", help="a task image, by the name that clients ask for")
    command.add_argument("--base", metavar="IMAGE", required=True, help="the workers' image")
    command.add_argument("--prefix", default="", help="what goes before each name, such as registry.example.com/")
    command.set_defaults(run=_pack_images)


def _pack_images(args: Namespace) -> int:
    for name in args.images:
        tag = f"{args.prefix}{name}-sandbox-{__version__}"  # As the chart spells it: the image holds a worker.
        pack(name, args.base, tag)
        print(visible(tag), flush=True)
    return 0


def _build_task_images(args: Namespace) -> int:
    for path in args.paths:
        container = compose.from_path(path)
        if container.build and not args.no_build:
            container.build.run()
        print(visible(container.build.image if container.build else str(container.image)), flush=True)
    return 0


def _build_image(args: Namespace) -> int:
    packages = " ".join(args.package).replace(",", " ").split()
    with client_of(describe_engine(find_socket()), "build the image") as client:
        for line in build(client, args.tag, args.base, packages, os.environ, args.network, args.no_cache):
            print(visible(line), file=sys.stderr, flush=True)
    print(f"Built {visible(args.tag)}. To use it, add this to your policy:\n\nimage: {json.dumps(args.tag)}\n")
    print("A service that already uses this name keeps the old image until `sandbox stop`.")
    return 0
