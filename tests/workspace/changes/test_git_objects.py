"""Our reader of git's objects agrees with git, and gives up on what is damaged."""

import random
import subprocess
import zlib
from contextlib import ExitStack

import pytest

from sandbox.fs.nofollow import NoFollowDir
from sandbox.workspace.changes.git_objects import MAX_OBJECT, UNREADABLE, ObjectFolder, ObjectGraph
from sandbox.workspace.changes.versions import TreeVersion
from sandbox.workspace.git import object_id
from tests.support import git


@pytest.fixture
def read_graph(workspace):
    with ExitStack() as opened:
        tree = TreeVersion.unchanged(opened.enter_context(NoFollowDir(workspace)))
        yield lambda: ObjectGraph([ObjectFolder(tree, ".git/objects", 40, opened)], 40)


@pytest.fixture
def commits(workspace):
    """A tangled history in which many commits share their second, and one file changes a little each time."""
    rng, lines, stream = random.Random(1), [f"line {number}\n" for number in range(9000)], ""
    for number in range(1, 61):
        lines[rng.randrange(len(lines))] = f"changed in {number}\n"
        parents = rng.sample(range(max(1, number - 6), number), min(number - 1, rng.choice((1, 1, 2))))
        stream += (
            f"commit refs/heads/b{number}\nmark :{number}\ncommitter t <t@example.com> {number // 8} +0000\ndata 0\n"
        )
        stream += "".join(f"{word} :{parent}\n" for word, parent in zip(("from", "merge"), parents, strict=False))
        stream += f"M 644 inline d/{number % 3}\ndata <<END\n{''.join(lines)}END\n"
    git(workspace, "init", "-q")
    subprocess.run(["git", "fast-import", "--quiet"], cwd=workspace, input=stream, text=True, check=True)
    return git(workspace, "rev-parse", "--branches").split()


@pytest.mark.parametrize("by_offset", ["true", "false"])
def test_every_packed_object_is_read_as_git_stored_it(workspace, commits, read_graph, by_offset):
    git(workspace, "-c", f"repack.useDeltaBaseOffset={by_offset}", "repack", "-adfq")
    graph, ids = read_graph(), git(workspace, "rev-list", "--all", "--objects", "--no-object-names").split()
    assert len(ids) > 200
    assert [object_id(*graph.read(id), 40) for id in ids] == ids


def test_commits_and_trees_are_compared_as_git_compares_them(workspace, commits, read_graph):
    graph, rng = read_graph(), random.Random(2)
    for _ in range(40):
        tip, *others = rng.sample(commits, rng.randint(2, 4))
        reached, excluded = (set(git(workspace, "rev-list", *ids).split()) for ids in ([tip], others))
        assert {commit.id for commit in graph.only_from([tip], others)} == reached - excluded
        differing = graph.differences(graph.commit(tip).tree, graph.commit(others[0]).tree)
        assert [row[0] for row in differing] == git(workspace, "diff", "--name-only", tip, others[0]).split()


def test_a_damaged_pack_raises_only_what_callers_expect(workspace, commits, read_graph):
    rng, files = random.Random(3), sorted(workspace.glob(".git/objects/pack/*.[ip][da]*"))
    failures = 0
    for _ in range(30):
        file = rng.choice(files)
        whole = file.read_bytes()
        file.chmod(0o600)
        file.write_bytes(bytes(rng.randrange(256) if rng.random() < 0.02 else byte for byte in whole))
        try:
            graph = read_graph()
            [list(graph.differences(None, commit.tree)) for commit in graph.only_from(commits, [])]
        except UNREADABLE:
            failures += 1
        file.write_bytes(whole)
    assert failures


def test_an_object_that_inflates_past_the_limit_is_refused(workspace, read_graph):
    (workspace / ".git/objects/00").mkdir(parents=True)
    (workspace / ".git/objects/00" / ("0" * 38)).write_bytes(zlib.compress(bytes(MAX_OBJECT + 1)))
    with pytest.raises(ValueError, match="too large"):
        read_graph().read("0" * 40)
