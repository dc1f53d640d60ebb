"""What git needs, where that depends on the value of an argument."""

from __future__ import annotations

import re

from sandbox.shell.arguments import Arguments
from sandbox.shell.finding import ANYWHERE, Finding, Inner
from sandbox.shell.script import Word

_HARMLESS_GIT_SETTINGS = re.compile(
    r"(?i:color\.[\w.]+|advice\.\w+|user\.(?:name|email)|core\.(?:quotepath|abbrev|autocrlf)|init\.defaultbranch"
    r"|diff\.(?:renames|renamelimit|noprefix|algorithm|context|mnemonicprefix)|log\.(?:date|decorate))=.*"
    r"|(?i:safe\.directory|http\.postbuffer|pull\.(?:rebase|ff)|merge\.(?:ff|conflictstyle)|rebase\.auto\w+)=.*"
    r"|(?i:core\.pager|pager\.\w+)=(?:cat|false|)|(?i:core\.editor)=true|(?i:commit\.gpgsign|core\.fsmonitor)=false"
)


def init(arguments: Arguments, finding: Finding) -> None:
    folder = arguments.operands[0] if arguments.operands else Word(".")
    finding.paths.append(("need", folder._replace(text=f"{folder.text}/.git")))


def clone(arguments: Arguments, finding: Finding) -> None:
    if arguments.operands:
        source, *folders = arguments.operands
        name = re.split("[/:]", source.text.rstrip("/").removesuffix("/.git"))[-1].removesuffix(".git")
        folder = folders[0] if folders else Word(name, source.known)
        finding.paths += [("need", folder), ("out", folder)]
        if source.known and source.text.startswith(("/", ".", "file://")):
            finding.network, finding.reason = False, "git clone makes a repository"


def foreach(arguments: Arguments, finding: Finding) -> None:
    """One word is a script for sh, several are a command. Either runs in each submodule."""
    command = arguments.command
    finding.inner = [Inner(command[0] if len(command) == 1 else command, directory=ANYWHERE)] if command else []


def branches(arguments: Arguments, finding: Finding) -> None:
    """A branch that starts from a remote one records it in the configuration."""
    starts = [word.text for word in arguments.operands if word.text.startswith(("origin/", "upstream/"))]
    creates = arguments.row.name == "git branch" or arguments.has("-b") or arguments.has("-c") or arguments.has("-B")
    if starts and creates and finding.git_state and not arguments.has("--no-track"):
        finding.needs = [".git/config"]


def checkouts(arguments: Arguments, finding: Finding) -> None:
    """A worktree or a submodule comes and goes whole, with its `.git` file and its own .vscode."""
    branches(arguments, finding)
    folders = arguments.operands[:1] if arguments.row.name == "git worktree add" else arguments.operands
    finding.paths += [("need", folder) for folder in folders]


def settings(arguments: Arguments, finding: Finding) -> None:
    for given, _, setting in arguments.flags:
        if given == "git -c" and setting and not (setting.known and _HARMLESS_GIT_SETTINGS.fullmatch(setting.text)):
            finding.escape(f"git -c {setting.text.partition('=')[0]} can name a program to run")
            finding.opaque |= not setting.known or setting.text.lower().startswith("alias.")
