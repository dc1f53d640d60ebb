import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox.cancel import Cancel, Cancelled
from sandbox.workspace.locks import ReadWriteLock


def until_waiting(lock, count):
    while len(lock._queue) < count:
        time.sleep(0.001)


def test_a_waiting_writer_goes_before_later_readers():
    lock, order = ReadWriteLock(), []

    def work(name, writing):
        with lock.write(Cancel()) if writing else lock.read(Cancel()):
            order.append(name)

    with ThreadPoolExecutor(2) as threads, lock.read(Cancel()):
        threads.submit(work, "writer", True)
        until_waiting(lock, 1)
        threads.submit(work, "reader", False)
        until_waiting(lock, 2)
        assert order == []
    assert order == ["writer", "reader"]


def test_a_cancelled_writer_lets_the_readers_behind_it_in():
    lock, cancel = ReadWriteLock(), Cancel()

    def work(cancel, writing):
        with lock.write(cancel) if writing else lock.read(cancel):
            return "ran"

    with ThreadPoolExecutor(2) as threads, lock.read(Cancel()):
        writer = threads.submit(work, cancel, True)
        until_waiting(lock, 1)
        reader = threads.submit(work, Cancel(), False)
        until_waiting(lock, 2)
        cancel.cancel()
        assert reader.result(30) == "ran"
        with pytest.raises(Cancelled):
            writer.result(30)


def test_a_writer_is_never_beside_anyone():
    lock, inside, mutex, seen = ReadWriteLock(), [], threading.Lock(), set()

    def work(n):
        writing = n % 5 == 0
        with lock.write(Cancel()) if writing else lock.read(Cancel()):
            with mutex:
                inside.append(writing)
                seen.add((any(inside), len(inside) > 1))
            time.sleep(0.001)
            with mutex:
                inside.remove(writing)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(400)))
    assert seen == {(True, False), (False, False), (False, True)}
