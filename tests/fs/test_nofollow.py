import os
import subprocess
import sys

import pytest

from sandbox.fs import nofollow
from tests.machine import ORDINARY_USER


def test_a_tree_follows_no_link_and_takes_only_plain_paths(tmp_path, workspace):
    (tmp_path / "outside").write_text("marker")
    (workspace / "up").symlink_to(tmp_path)
    (workspace / "file").symlink_to(tmp_path / "outside")
    os.mkfifo(workspace / "pipe")
    with nofollow.NoFollowDir(workspace) as tree:
        assert tree.stat("up/outside") is None
        for attempt in (lambda: tree.names("up"), lambda: tree.open("file"), lambda: tree.open("pipe")):
            with pytest.raises(nofollow.ABSENT):
                attempt()
        for path in ("..", "../outside", "up/../outside"):
            with pytest.raises(ValueError, match="plain relative"):
                tree.stat(path)


def test_an_ordinary_user_removes_a_tree_of_any_depth_and_modes_but_nothing_that_it_links_to(tmp_path, workspace):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/marker").touch()
    code = """if True:
        import os, sys
        from sandbox.fs import nofollow
        os.chdir(sys.argv[1])
        for _ in range(3000):
            os.symlink(sys.argv[2], "link")
            os.mkdir("d")
            os.chdir("d")
            os.chmod("..", 0)
        nofollow.remove(sys.argv[1])
    """
    subprocess.run([*ORDINARY_USER, sys.executable, "-c", code, workspace, tmp_path / "outside"], check=True)
    assert not workspace.exists()
    assert (tmp_path / "outside/marker").exists()


def test_usage_counts_blocks_once_and_every_name(workspace):
    subprocess.run(
        "head -c 1M /dev/urandom > f; mkdir d; ln f d/g; truncate -s 1G hole; ln -s /usr link",
        shell=True,
        cwd=workspace,
    )
    assert 1 << 20 < nofollow.usage(workspace) < 1.1 * (1 << 20)
