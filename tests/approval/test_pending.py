import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from sandbox.approval import Answer, Choice, Grant, Pending, PendingError, Queued
from sandbox.model import Access, Origin
from sandbox.places import workspace_state_dir
from tests.approval.samples import asking, change
from tests.approval.tmux import ROOT
from tests.support import until

YES = Answer(Choice.ONCE, by="tester", channel="queue")
FIXTURE = Path(__file__).parent / "pending-v1"
RICH = asking(
    "make \udcff",
    id="v1",
    verdict={"access": Access(env=("TOKEN",), ports=(80,)), "rule": Origin("bash: make", "p.yaml", 2), "hosts": ("h",)},
    changes=(change("a", diff="+x\n", protected=True),),
    exit_code=0,
    binding="b1",
    grants=(Grant("edit", "dist/**"),),
    context={"policy": "default"},
)


@pytest.fixture
def pending():
    return Pending("/ws")


@pytest.fixture
def folder():
    return workspace_state_dir("/ws") / "pending"


def test_a_request_comes_back_as_it_went_in_and_is_private(pending, folder):
    pending.add(RICH)
    assert Pending("/ws").all() == [RICH]
    assert Pending("/other").all() == []
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o600]


def test_format_1_opens_and_a_newer_format_is_refused(pending, folder):
    shutil.copytree(FIXTURE, folder)
    stored = (folder / "v1.request").read_text()
    assert pending.take("v1") == (RICH, YES)
    (folder / "v1.request").write_text(stored.replace('"version": 1', '"version": 2'))
    with pytest.raises(PendingError, match="newer release"):
        pending.get("v1")


def test_a_damaged_file_is_named(pending, folder):
    pending.add(asking())
    (folder / "c1.request").write_text("{")
    with pytest.raises(PendingError, match=r"c1\.request is damaged"):
        pending.all()


def test_an_unanswered_request_cannot_be_taken(pending):
    pending.add(asking())
    assert pending.take("c1") is None
    assert pending.wait("c1", timeout=0) is None
    assert pending.get("c1") == asking()


def test_among_rivals_one_answer_wins_and_one_taker(pending):
    def answer(number):
        with suppress(PendingError):
            Pending("/ws").answer("c1", Answer(Choice.ONCE, str(number)))
            return str(number)

    pending.add(asking())
    with ThreadPoolExecutor(8) as pool:
        (winner,) = filter(None, pool.map(answer, range(8)))
        (taken,) = filter(None, pool.map(lambda _: Pending("/ws").take("c1"), range(8)))
    assert taken[1].message == winner
    assert pending.get("c1") is None


def test_an_approval_expires(pending, monkeypatch):
    pending.add(asking(), expiry=60)
    pending.add(asking(id="c2"), expiry=60)
    pending.answer("c1", YES)
    later = pending.entry("c2").expires + 1
    monkeypatch.setattr("time.time", lambda: later)
    with pytest.raises(PendingError, match="expired"):
        pending.answer("c2", YES)
    _, answer = pending.take("c1")
    assert not answer.approved and "expired" in answer.message


def test_polling_reads_an_expired_request_only_once_and_its_id_can_be_used_again(pending, folder):
    pending.add(asking(), expiry=-1)
    os.utime(folder / "c1.request", (1, 1))
    assert pending.all() == []
    (folder / "c1.request").write_text("{")
    os.utime(folder / "c1.request", (1, 1))
    assert pending.all() == []
    pending.withdraw("c1")
    pending.add(asking())
    assert pending.all() == [asking()]


def test_an_answer_fits_only_the_request_that_was_shown(pending, folder):
    pending.add(asking("git push"))
    shown = pending.entry("c1")
    pending.answer(shown, YES)
    file = folder / "c1.request"
    file.write_text(file.read_text().replace("git push", "git push --force"))
    assert pending.take("c1") is None
    with pytest.raises(PendingError, match="meanwhile"):
        pending.answer(shown, YES)


def test_ids_may_be_shortened_but_not_guessed_at(pending):
    pending.add(asking(id="ab12"))
    pending.add(asking(id="ab34"))
    assert pending.find("ab3").request.id == "ab34"
    for typed, complaint in (("ab", "several"), ("", "No request"), ("../x", "No request"), ("*", "No request")):
        with pytest.raises(PendingError, match=complaint):
            pending.answer(typed, YES)


def test_an_answer_that_was_not_offered_is_refused(pending):
    pending.add(asking())
    with pytest.raises(PendingError, match="once, no"):
        pending.answer("c1", Answer(Choice.ALWAYS))


def test_a_queued_approver_waits_for_the_answer_and_clears_up(pending, folder):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(Queued(), asking())
        until(pending.all)
        assert pending.entry("c1").awaited
        pending.answer("c1", YES)
        assert waiting.result() == YES
    assert list(folder.iterdir()) == []


def test_a_request_goes_when_its_waiting_caller_dies(pending):
    code = "from sandbox.approval import Queued; from tests.approval.samples import asking; Queued()(asking())"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as caller:
        try:
            until(pending.all)
        finally:
            caller.kill()
    assert pending.all() == []


def test_callers_can_tell_whether_someone_is_watching(pending):
    assert not pending.watched()
    with Pending("/ws").watching():
        assert pending.watched()
    assert not pending.watched()
