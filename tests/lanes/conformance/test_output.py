import threading
import tracemalloc

import pytest

from sandbox.cancel import Cancel
from sandbox.model import Access, Lane
from tests.support import sleep_marker, sleepers, until


def test_output_that_fits_is_whole_and_is_not_saved(driver):
    stdout = driver.run("head -c 1000 /dev/zero", keep=1000).stdout
    assert (stdout.head, stdout.tail, stdout.size, stdout.file) == (bytes(1000), b"", 1000, None)


@pytest.mark.parametrize("lane", [Lane.READ, Lane.WRITE])
def test_long_output_keeps_its_head_and_tail_and_the_read_lane_finds_the_whole(driver, lane):
    whole = "".join(f"{n}\n" for n in range(1, 200_001)).encode()
    finished = driver.run("seq 200000; seq 200000 >&2", lane, keep=100)
    for stream in (finished.stdout, finished.stderr):
        assert (stream.head, stream.tail, stream.size) == (whole[:50], whole[-50:], len(whole))
        assert driver.say(f"seq 200000 | cmp - {stream.file} && echo same") == "same"


def test_a_cut_never_splits_a_character(driver):
    for keep in (100, 102, 104):
        stdout = driver.run("printf '€%.0s' {1..1000}", keep=keep).stdout
        assert set(stdout.head.decode() + stdout.tail.decode()) == {"€"}


def test_much_output_can_be_brought_back_whole(driver):
    stdout = driver.run("head -c 20000000 /dev/zero", keep=64 << 20, spill=False).stdout
    assert stdout.head == bytes(20_000_000)


def test_endless_output_fills_neither_memory_nor_the_disk(shared_drivers, backend):
    driver = shared_drivers(backend, memory="128MiB", processes=48, scratch="16MiB")
    driver.say("true")
    tracemalloc.start()
    for _ in range(5):
        finished = driver.run("yes | head -c 40000000", on_output=None)
    streamed = driver.run("yes | head -c 40000000", on_output=lambda *_: None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20
    assert (finished.ending, finished.stdout.size, streamed.stdout.size) == ("exit", 40_000_000, 40_000_000)
    assert int(driver.say("du -sb /tmp/sandbox-output | cut -f1; rm -r /tmp/sandbox-output")) < 7 << 20


def test_a_link_planted_in_tmp_does_not_lead_saved_output_into_the_workspace(driver):
    (driver.workspace / "target").mkdir()
    driver.say(f"rm -rf /tmp/sandbox-output; ln -s {driver.workspace}/target /tmp/sandbox-output", Lane.WRITE)
    stdout = driver.write("seq 100000").stdout
    driver.say("rm /tmp/sandbox-output", Lane.WRITE)
    assert stdout.tail.endswith(b"100000\n")
    assert not list((driver.workspace / "target").iterdir())


def test_a_lane_with_secrets_saves_no_output(driver):
    stdout = driver.run("seq 100000", Lane.WRITE, Access(env=("TOKEN",))).stdout
    assert (stdout.size, stdout.file) == (588895, None)


def test_output_is_streamed_as_whole_characters_before_the_command_ends(driver):
    pieces, cancel = [], Cancel()

    def on_output(stream, text):
        pieces.append((stream, text))
        if stream == "stderr":
            cancel.cancel()

    command = r"printf '\342\202'; sleep 0.1; printf '\254'; sleep 0.1; printf 'a\377b' >&2; exec sleep 600"
    finished = driver.run(command, on_output=on_output, cancel=cancel)
    assert pieces == [("stdout", "€"), ("stderr", "a\ufffdb")]
    assert (finished.ending, finished.stdout.head) == ("cancelled", "€".encode())


def test_a_stalled_callback_holds_up_only_its_own_command_and_loses_nothing(driver):
    stalled, go_on, pieces = threading.Event(), threading.Event(), []

    def on_output(_, text):
        stalled.set()
        go_on.wait()
        pieces.append(text)

    thread = threading.Thread(target=driver.run, args=["seq 500000"], kwargs={"on_output": on_output})
    thread.start()
    stalled.wait()
    try:
        assert driver.say("echo free") == "free"
        assert driver.run("sleep 600", timeout=0.1).ending == "timeout"
    finally:
        go_on.set()
        thread.join()
    assert "".join(pieces).split() == [str(n) for n in range(1, 500_001)]


@pytest.mark.parametrize("error", [ValueError, OSError, KeyboardInterrupt])
def test_an_exception_in_the_caller_kills_the_command_and_spares_the_lane(driver, error):
    marker, before = sleep_marker(), driver.say("readlink /proc/self/ns/pid")

    def on_output(*_):
        until(lambda: sleepers(marker))
        raise error("mine")

    with pytest.raises(error, match="mine"):
        driver.run(f"echo go; sleep {marker}", on_output=on_output)
    assert not sleepers(marker)
    assert driver.say("readlink /proc/self/ns/pid") == before
