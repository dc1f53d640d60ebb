import random

import pytest

from sandbox.workspace import git as gitfiles
from tests.support import git, write


def reader(workspace):
    files = {file.name: file.read_bytes() for file in (workspace / ".git").glob("*index*")}
    return files.__getitem__


@pytest.mark.parametrize("hashes", ["sha1", "sha256"])
@pytest.mark.parametrize("form", ["--index-version=2", "--index-version=4", "--split-index"])
def test_only_what_was_staged_anew_differs_for_names_of_every_length(workspace, hashes, form):
    names, chance = ["n" * length for length in range(1, 20)], random.Random(5)
    git(workspace, "init", "--quiet", f"--object-format={hashes}")
    for name in names:
        write(workspace / name, name)
    git(workspace, "add", ".")
    git(workspace, "update-index", form)
    git(workspace, "update-index", "--skip-worktree", *names[::2])  # This gives their entries two more bytes.
    for step in range(4):
        before, changed, new = reader(workspace), chance.sample(names[1::2], 2), "n" * step + "x"
        for name in (*changed, new):
            write(workspace / name, f"step {step}")
        git(workspace, "add", *changed, new)
        assert gitfiles.staged_difference(before, reader(workspace)) == {name.encode() for name in (*changed, new)}
    if form == "--index-version=2":
        digits = {"sha1": 40, "sha256": 64}[hashes]
        _, rest = gitfiles.without_shared_entries(before, reader(workspace), digits // 2)
        assert {*changed, new} <= gitfiles.staged_blobs(rest, digits).keys() <= {*names[1::2], new, "x", "nx", "nnx"}


def test_a_damaged_index_is_no_index():
    damaged = b"DIRC\0\0\0\2\0\0\0\1" + b"\xff" * 5_000_000
    assert gitfiles.staged_difference(lambda _: damaged, lambda _: damaged + b"\1") is None
