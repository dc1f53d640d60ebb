"""Says where git in a lane did less than the user's git would have, so that it skips nothing in silence."""

import os
import re
from collections.abc import Callable, Iterator

from sandbox import shell
from sandbox.fs.paths import names_in, within
from sandbox.model import Access, Effect, Note
from sandbox.text import first_few
from sandbox.workspace.git import HOOKS, checkout_around
from sandbox.workspace.git_needs import signing_key
from sandbox.workspace.repository import Repository

_NOT_SIGNED = re.compile(
    r"failed to sign the data|unable to sign the tag|Couldn't load public key|get a key for ssh sign"
)
_ASK_TO_SIGN = Note(
    "git signs here, and this command was not given the user's key. To ask, make `# sandbox: signing` the first line."
)
_NO_PUBLIC_KEYS = Note("The sandbox has none of the user's GPG keys, so it cannot check that signature.")
_OWN_GLOBAL = Note("`--global` is the sandbox's own file. Without it, `git config` shows the user's settings too.")
_UNSIGNED_IN_TMP = Note("In a repository in /tmp, git does not sign as the user's settings say.")


def git_notes(
    script: shell.Script, output: str, access: Access, repository: Repository, lacks: Callable[[str], bool]
) -> Iterator[Note]:
    """`lacks` tells whether the lane is without a file of the host's."""
    if not access.signing and script.effect is not Effect.READ_ONLY and _NOT_SIGNED.search(output):
        yield _ASK_TO_SIGN
    if "\ngpg: Can't check signature: No public key" in output:
        yield _NO_PUBLIC_KEYS
    for command in script.commands:
        if command.program != "git" or not command.cwd:
            continue
        if {"config", "--global"} <= {word.text for word in command.words}:
            yield _OWN_GLOBAL
        inside = within(command.cwd, repository.workspace)
        if inside and command.git_state and (skipped := sorted(filter(lacks, _hooks(repository, command.cwd)))):
            yield Note(f"git could not run these hooks, which the sandbox does not show: {first_few(skipped)}.")
        elif not inside and within(command.cwd, "/tmp") and not command.git_state:
            as_if_inside = command._replace(git_state=True, cwd=repository.workspace)
            if any(word.text == "commit" for word in command.words) and signing_key(repository, as_if_inside):
                yield _UNSIGNED_IN_TMP


def _hooks(repository: Repository, folder: str) -> Iterator[str]:
    """The programs that git on the host would run as hooks in a folder, resolved."""
    if checkout := checkout_around(folder):
        named = [value for _, key, value in repository.settings(checkout) if key == "core.hookspath"]
        hooks = os.path.join(checkout.root, os.path.expanduser(named[-1])) if named else checkout.common_dir + "/hooks"
        programs = (os.path.realpath(f"{hooks}/{name}") for name in names_in(hooks) if name in HOOKS)
        yield from (program for program in programs if os.access(program, os.X_OK))
