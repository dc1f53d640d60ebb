"""What a sandbox's shells remember from one call to the next: the variables that were exported or unset.

Every command starts a new bash. Before a call is judged, its shell's variables are put among its arguments, so the
verdict, the prompt, the record and a pending request's binding all have them. See `shell.exports`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from threading import Lock

from sandbox.model import Access, Note
from sandbox.shell import exports
from sandbox.shell.exports import Variables
from sandbox.text import first_few, size

MAX_SHELLS = 100
"""The one that was changed longest ago is forgotten first."""

_TOO_MUCH = Note(
    f"The variables that this command set do not carry over: a shell keeps at most {exports.MAX_VARIABLES}, of "
    f"{size(exports.MAX_SIZE)} in all. Set them in each command that needs them."
)


class ShellMemory:
    """Thread-safe. A shell's name is the caller's choice, such as an agent's session."""

    def __init__(self, shells: Mapping[str, Variables] = {}) -> None:
        self._shells = dict(shells)
        self._lock = Lock()

    def __bool__(self) -> bool:
        return bool(self._shells)

    def all(self) -> dict[str, Variables]:
        return self._shells.copy()

    def variables(self, shell: str | None) -> Variables:
        return {} if shell is None else self._shells.get(shell, {})

    def update(self, shell: str, before: Variables, after: Variables) -> tuple[Note, ...]:
        """Take over what one command changed, and leave alone what other calls have changed meanwhile."""
        changed = {name: value for name, value in after.items() if name not in before or before[name] != value}
        with self._lock:
            now = self.variables(shell)
            merged = {name: value for name, value in now.items() if name in after or name not in before} | changed
            if exports.is_too_much(merged):
                return (_TOO_MUCH,)
            self._shells.pop(shell, None)
            if merged:
                self._shells[shell] = merged
            if len(self._shells) > MAX_SHELLS:
                del self._shells[next(iter(self._shells))]
        return ()


def without_secrets(
    before: Variables, after: Variables, access: Access, mask: Callable[[str], str]
) -> tuple[Variables, tuple[Note, ...]]:
    """What may carry over of a command's variables. A secret that it was given could be in any, in any form."""
    given = bool(access.env or access.files or access.ssh_agent)
    changed = {name: value for name, value in after.items() if name not in before or before[name] != value}
    withheld = [name for name, value in changed.items() if given or (value and mask(value) != value)]
    if not withheld:
        return after, ()
    kept = {name: value for name, value in after.items() if name not in withheld}
    kept |= {name: before[name] for name in withheld if name in before}
    # Even a name could spell out a secret.
    which = "this command was given a secret" if given else f"{first_few(withheld)} would hold a secret"
    return kept, (Note(f"Not all variables carry over to the next command, since {which}."),)
