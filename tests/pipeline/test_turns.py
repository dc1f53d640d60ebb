import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox.cancel import Cancel, Cancelled
from sandbox.pipeline.turns import Turns


def until_waiting(turns, count):
    while len(turns._queue) < count:
        time.sleep(0.001)


def test_a_waiting_writer_goes_before_later_readers():
    turns, order = Turns(), []

    def work(name, alone):
        with turns.take(Cancel(), alone=alone):
            order.append(name)

    with ThreadPoolExecutor(2) as threads, turns.take(Cancel(), alone=False):
        threads.submit(work, "writer", True)
        until_waiting(turns, 1)
        threads.submit(work, "reader", False)
        until_waiting(turns, 2)
        assert order == []
    assert order == ["writer", "reader"]


def test_a_cancelled_writer_lets_the_readers_behind_it_in():
    turns, cancel = Turns(), Cancel()

    def work(cancel, alone):
        with turns.take(cancel, alone=alone):
            return "ran"

    with ThreadPoolExecutor(2) as threads, turns.take(Cancel(), alone=False):
        writer = threads.submit(work, cancel, True)
        until_waiting(turns, 1)
        reader = threads.submit(work, Cancel(), False)
        until_waiting(turns, 2)
        cancel.cancel()
        assert reader.result(30) == "ran"
        with pytest.raises(Cancelled):
            writer.result(30)


def test_a_writer_is_never_beside_anyone():
    turns, inside, lock, seen = Turns(), [], threading.Lock(), set()

    def work(n):
        alone = n % 5 == 0
        with turns.take(Cancel(), alone=alone):
            with lock:
                inside.append(alone)
                seen.add((any(inside), len(inside) > 1))
            time.sleep(0.001)
            with lock:
                inside.remove(alone)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(400)))
    assert seen == {(True, False), (False, False), (False, True)}
