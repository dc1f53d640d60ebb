"""Write a starter policy for this workspace, with the rules that its files suggest."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace

from sandbox.cli import options
from sandbox.errors import SetupError
from sandbox.places import host_home
from sandbox.policy import SHIPPED, PolicyContext, PolicySource, resolver, workspace_file
from sandbox.policy.authoring.starter import ProjectNeeds, starter_text
from sandbox.policy.policy_file import inline
from sandbox.text import visible
from sandbox.workspace.mounts.quarantine import permit
from sandbox.workspace.repository import Repository


def configure(parser: ArgumentParser) -> None:
    options.add(parser, "workspace")
    parser.add_argument("--policy", default="default", choices=SHIPPED, help="the shipped policy to extend")


def run(args: Namespace) -> int:
    workspace = options.workspace(args)
    target = workspace_file(workspace)
    if os.path.lexists(target):
        raise SetupError(f"{visible(str(target))} already exists. Edit it, or remove it to start again.")
    repository = Repository(workspace)
    scene = PolicyContext(workspace, workspace, host_home(), False, resolver(workspace), repository.spared)
    configs = (os.path.join(folder, "config") for folder in repository.git_dirs)
    needs = ProjectNeeds(
        PolicySource(workspace).current(), scene, next(filter(os.path.isfile, configs), None), os.environ
    )
    text = starter_text(needs, args.policy)
    try:
        with permit(workspace, [str(target)]):
            target.parent.mkdir(exist_ok=True)
            with target.open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise SetupError(f"Cannot write {visible(str(target))}: {error.strerror}.") from None
    print(f"Wrote {visible(str(target))}.")
    proposals = needs.proposals()
    for proposal in proposals:
        commands = ", ".join(rule.pattern for rule in proposal.rules)
        print(f"  Proposed for {commands}: with {inline(proposal.rules[0].data()['with'])}")
    if proposals:
        print("Those commands now always ask. Remove the rules that you do not need, or move them under `allow`.")
    print("Read the file, then run `sandbox trust`. Until then it can only tighten.")
    return 0
