"""What `layer_program.py` does beside comparing: it merges, copies, sends, receives and measures layers."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from sandbox.fs import nofollow
from sandbox.fs.tree_copy import copy_tree, folder_entry, pack_tree, set_status, unpack_tree
from sandbox.lanes.roots.layer_trees import OPAQUE, Listing, top_of


def merge(target: str, count: str, *stack: str) -> None:
    """Make one layer that does what the first `count` of a stack do. Files are linked, and not copied.

    The mark of a deletion is left out where nothing below has that name: in a folder that joins no other, the kernel
    would list it as a file that cannot be opened.
    """
    pending, made = [(target, top_of(stack[: int(count)]), stack[int(count) :])], []
    while pending:
        folder, shown, below = pending.pop()
        os.mkdir(folder)
        made.append((folder, entry := folder_entry(shown.path)))
        if shown.opaque:
            entry.attributes[OPAQUE] = b"y".hex()
        listing, beneath = Listing(shown.stack), Listing(() if shown.opaque else below)
        for name in set().union(*listing.names.values()):
            found = listing.find(name)
            assert found
            if found.stack:
                joined = beneath.find(name)
                pending.append((f"{folder}/{name}", found, joined.stack if joined else ()))
            elif not found.is_deletion or beneath.find_existing(name):
                os.link(found.path, f"{folder}/{name}", follow_symlinks=False)
    for folder, entry in reversed(made):
        set_status(folder, entry, owners=True)


def _made(folder: str) -> str:
    os.mkdir(folder)
    return folder


OPERATIONS: dict[str, Callable[..., object]] = {
    "merge": merge,
    "copy": lambda target, source: copy_tree(source, _made(target), owners=True),
    "pack": lambda source: pack_tree(source, sys.stdout.buffer),
    "unpack": lambda target, room: unpack_tree(sys.stdin.buffer, _made(target), int(room), owners=True),
    "measure": lambda *folders: print(*map(nofollow.usage, folders)),
}
