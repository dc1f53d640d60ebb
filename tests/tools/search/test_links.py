import os

from sandbox.runner import file_operations


def test_the_walk_for_links_reads_again_only_the_folders_that_changed(workspace, monkeypatch):
    for name in ("a", "b"):
        (workspace / name).mkdir()
        (workspace / name / "link").symlink_to("../target")
        os.utime(workspace / name, (1, 1))
    read, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: read.append(folder) or scandir(folder))

    def walk():
        read.clear()
        return sorted(file_operations.links({"path": str(workspace), "effort": 9}, b".\0")[0]["links"]), len(read)

    monkeypatch.setattr(file_operations, "_COARSEST_CLOCK", 1 << 62)
    assert [walk(), walk()] == [(["./a/link", "./b/link"], 3)] * 2
    monkeypatch.setattr(file_operations, "_COARSEST_CLOCK", 0)
    assert [walk()[1], walk()[1]] == [3, 0]
    (workspace / "a/link").rename(workspace / "a/moved")
    assert walk() == (["./a/moved", "./b/link"], 1)
    (workspace / "target").mkdir()
    assert walk()[0] == []
