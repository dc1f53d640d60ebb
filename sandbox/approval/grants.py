"""Saved answers: one policy file for each workspace, outside it."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from sandbox.approval.request import Grant
from sandbox.policy import Rule, dump_rules, grants_file, read_rules

if TYPE_CHECKING:
    from pathlib import Path

_HEADER = "# Answers of `always`. `sandbox grants` lists and revokes them.\n"


class Grants:
    def __init__(self, workspace: str) -> None:
        self.file: Path = grants_file(workspace)

    def all(self) -> list[Rule]:
        return read_rules(self.file)

    def add(self, rules: Iterable[Rule]) -> None:
        self._rewrite(lambda saved: list(dict.fromkeys([*saved, *rules])))

    def revoke(self, rules: Iterable[Rule]) -> None:
        revoked = set(rules)
        self._rewrite(lambda saved: [rule for rule in saved if rule not in revoked])

    def _rewrite(self, change: Callable[[list[Rule]], list[Rule]]) -> None:
        folder = os.open(self.file.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            text = _HEADER + dump_rules(change(self.all()))
            draft = self.file.with_suffix(".new")
            with open(draft, "w", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.file)
        finally:
            os.close(folder)


def as_rules(grants: Iterable[Grant]) -> list[Rule]:
    return [Rule.model_validate({g.kind: g.pattern} | ({"exact": True} if g.exact else {})) for g in grants]
