"""The part of a preview that can be applied when a person approves only some of its changes.

It never holds more than was approved, except for the new folders on the way. What only makes sense together is taken
whole or not at all: git's state, a SQLite database with its side files, and a folder that goes with all that it holds.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sandbox.fs.paths import parents
from sandbox.model import Change, Role
from sandbox.summary import repository_folder
from sandbox.workspace.changes import sqlite
from sandbox.workspace.changes.entries import PathChange, is_folder


class ApprovedPart(NamedTuple):
    entries: tuple[PathChange, ...]
    taken: tuple[Change, ...]
    left: tuple[Change, ...]


def approved_part(entries: Sequence[PathChange], changes: Sequence[Change], paths: Collection[str]) -> ApprovedPart:
    """`paths` are those of the approved changes."""
    repositories = {repository_folder(change) for change in changes if change.role == Role.GIT}

    def unit(path: str) -> str:
        return next((each for each in (path, *parents(path)) if each in repositories), sqlite.database_of(path))

    refused = {unit(change.path) for change in changes if change.path not in paths}
    approved = {unit(change.path) for change in changes} - refused
    chosen = {entry.path for entry in entries if unit(entry.path or ".") in approved}
    # A folder stays for as long as something in it does.
    staying = {
        folder for entry in entries if entry.before and entry.path not in chosen for folder in parents(entry.path)
    }
    chosen -= {
        path for path, before, after in entries if is_folder(before) and not is_folder(after) and path in staying
    }
    # Nothing can be put in a folder that would replace a file which stays.
    new_folders = {path: before for path, before, after in entries if is_folder(after) and not is_folder(before)}
    blocked = {path for path, before in new_folders.items() if before and path not in chosen}
    chosen = {path for path in chosen if blocked.isdisjoint(parents(path))}
    chosen |= {folder for path in chosen for folder in parents(path) if folder in new_folders}

    units = {unit(path or ".") for path in chosen}
    taken = tuple(change for change in changes if unit(change.path) in units)
    left = tuple(change for change in changes if unit(change.path) not in units)
    return ApprovedPart(tuple(entry for entry in entries if entry.path in chosen), taken, left)
