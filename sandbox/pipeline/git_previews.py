"""What a preview must know of the git commands in its line, so that it ends as they would on the real workspace."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from sandbox.fs.paths import within
from sandbox.model import Change, Process
from sandbox.pipeline.decide import Decision
from sandbox.shell import Command, Word
from sandbox.workspace.changes.git_statements import ONLY_OBJECTS
from sandbox.workspace.view import ViewLease

_RENAME_FOLDERS = (("mv",), ("worktree", "move"))
"""The subcommands that call rename() on their operands, and do not copy where that fails."""
_LEAVE_OBJECTS = (
    "add",
    "am",
    "checkout",
    "cherry-pick",
    "commit",
    "merge",
    "rebase",
    "reset",
    "restore",
    "revert",
    "stash",
)
"""The subcommands that store objects only for a ref or the index. If neither changed in the end, nothing needs them."""
_RENAME_FAILED = re.compile(r"(?m)^fatal: .*: Invalid cross-device link$")
_REPLACE_BY_COPY = """
copy=$1; shift
for folder; do
    if [ -d "$folder" ] && [ ! -L "$folder" ] && cp -a "$folder" "$copy"; then
        chmod -R u+w "$folder" && rm -rf "$folder" && mv "$copy" "$folder" || exit
    fi
    rm -rf "$copy"
done
"""


def make_folders_renamable(view: ViewLease, decision: Decision) -> None:
    """On most views, only a folder that was made there can be renamed. So each that git will move is made anew.

    The copy holds the same, and so is no change. A folder with a hidden file in it cannot move in any case.
    """
    if view.renames_folders:
        return
    context = decision.context
    named = (path for command, words in _git_commands(decision) for path in _renamed(command, words))
    folders = [
        path
        for path in named
        if path.startswith(context.workspace + "/") and not any(within(masked, path) for masked in view.masked)
    ]
    if folders:
        copy = f"{context.workspace}/.sandbox-{os.urandom(8).hex()}"
        command = ("sh", "-c", _REPLACE_BY_COPY, "sh", copy, *folders)
        view.run(Process(command, context.workspace, decision.policy.limits.timeout, spill=False))


def failed_for_the_view(decision: Decision, output: str) -> bool:
    """Whether git failed to move a folder that is named only at run time, and so could not be made renamable."""
    return bool(_RENAME_FAILED.search(output)) and any(command.git_state for command, _ in _git_commands(decision))


def left_only_objects(decision: Decision, changes: Sequence[Change]) -> bool:
    """Whether all that remains is what a failed commit, or a stash that was popped again, leaves for `git gc`."""
    if not changes or any(change.detail != ONLY_OBJECTS for change in changes):
        return False
    used = [[word.text for word in words[:2]] for command, words in _git_commands(decision) if command.git_state]
    return bool(used) and all(words[0] in _LEAVE_OBJECTS and words != ["stash", "create"] for words in used)


def _git_commands(decision: Decision) -> Iterator[tuple[Command, Sequence[Word]]]:
    """Each with its words from the subcommand on."""
    for command in decision.commands_if_it_has("git"):
        if command.program == "git" and command.subcommand and (words := command.words[command.subcommand :]):
            yield command, words


def _renamed(command: Command, words: Sequence[Word]) -> Iterator[str]:
    for subcommand in _RENAME_FOLDERS:
        if command.cwd and tuple(word.text for word in words[: len(subcommand)]) == subcommand:
            sources = [word for word in words[len(subcommand) : -1] if word.known and not word.text.startswith("-")]
            yield from (os.path.normpath(os.path.join(command.cwd, word.text)) for word in sources)
