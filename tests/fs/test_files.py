import os

import pytest

from sandbox.fs.files import is_held, locked, replacing, stamp, try_lock, write_atomically


def test_a_stamp_tells_a_replaced_file_with_the_same_size_and_time(tmp_path):
    path = tmp_path / "a"
    assert stamp(path) is None
    path.write_bytes(b"one")
    before = stamp(path)
    assert stamp(path) == before
    write_atomically(path, b"two", durable=False)
    os.utime(path, ns=(before.mtime_ns, before.mtime_ns))
    assert stamp(path) != before


@pytest.mark.parametrize("durable", [False, True])
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, durable):
    write_atomically(tmp_path / "a", b"old", durable=durable)
    with pytest.raises(ZeroDivisionError), replacing(tmp_path / "a", durable=durable) as draft:
        os.truncate(draft, 1 // 0)
    assert (os.listdir(tmp_path), (tmp_path / "a").read_bytes()) == (["a"], b"old")
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600


def test_a_lock_excludes_others_until_it_is_released(tmp_path):
    with locked(tmp_path):
        assert is_held(tmp_path)
        assert try_lock(tmp_path, shared=True) is None
        answers = iter([False, False, True])
        with pytest.raises(BlockingIOError):
            locked(tmp_path, give_up=lambda: next(answers))
    assert not is_held(tmp_path, shared=True)
    with locked(tmp_path, shared=True):
        assert (is_held(tmp_path), is_held(tmp_path, shared=True)) == (False, True)
    assert not is_held(tmp_path / "missing")


def test_a_copy_of_the_descriptor_does_not_keep_a_released_lock(tmp_path):
    with locked(tmp_path / "lock", create=True) as lock:
        copy = os.dup(lock.descriptor)
    assert not is_held(tmp_path / "lock")
    os.close(copy)
