"""Let the workspace's policy loosen as well as tighten, until it is next edited."""

from __future__ import annotations

import os
from argparse import SUPPRESS, ArgumentParser, Namespace

from sandbox.cli import options
from sandbox.errors import SetupError
from sandbox.policy import workspace_file
from sandbox.policy.examples import require_examples
from sandbox.policy.layers import Layer, Loader, enclosing_folders, record_trust, trust_record, withdraw_trust
from sandbox.policy.policy_file import inline
from sandbox.text import visible


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--revoke", action="store_true", help="withdraw the trust")
    options.add(parser, "workspace")
    parser.add_argument("--yes", action="store_true", help=SUPPRESS)  # Scripts pass it, but nothing is asked.


def run(args: Namespace) -> int:
    start = options.workspace(args)
    workspace = next((f for f in (start, *enclosing_folders(start)) if os.path.lexists(workspace_file(f))), start)
    name = visible(str(workspace_file(workspace)))
    if args.revoke:
        withdraw_trust(workspace)
        print(f"{name} can now only tighten.")
        return 0
    layers = Loader(workspace).workspace_chain()
    if not layers:
        raise SetupError(f"There is no {name} to trust. `sandbox init` writes one.")
    require_examples(layers, workspace)
    record_trust(workspace, trust_record(layers))
    print(f"Trusted {name}. Any edit to it, or to a file that it extends, withdraws the trust.")
    for line in (line for layer in layers if not layer.shipped for line in _loosenings(layer)):
        print(f"  {visible(line, one_line=True)}")
    return 0


def _loosenings(layer: Layer) -> list[str]:
    """All that a file says, but for the rules that bound already."""
    data = layer.file.document.data()
    lines = [f"allow {inline(rule)}" for rule in data.pop("allow", ())]
    lines += [f"ask {inline(rule)}" for rule in data.pop("ask", ()) if "with" in rule]
    return lines + [f"{key} {inline(value)}" for key, value in data.items() if key != "deny"]
