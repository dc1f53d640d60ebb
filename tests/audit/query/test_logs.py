from contextlib import closing

from sandbox.approval import Answer
from sandbox.audit.query.filters import Filter
from sandbox.audit.query.logs import Follower


def new_entries(follower):
    return [(entry.command, entry.status) for entry in follower.poll()]


def test_each_change_of_status_is_reported_once_even_if_the_log_starts_later(recorder):
    with closing(Follower.of(recorder.workspace)) as follower:
        assert new_entries(follower) == []
        call = recorder.begin("make", action="ask")
        recorder.call("ls")
        assert (new_entries(follower), new_entries(follower)) == ([("make", "running"), ("ls", "ok")], [])
        recorder.finish(call, "pending")
        assert new_entries(follower) == [("make", "pending")]
        recorder.log.approval(call, Answer("once"), 1, None)
        assert new_entries(follower) == [("make", "running")]
        recorder.finish(call)
        assert new_entries(follower) == [("make", "ok")]
        recorder.log.connection(call, "example.com", 443, "allowed", None)
        assert new_entries(follower) == []


def test_a_call_that_was_already_running_is_reported_when_its_writer_goes(recorder):
    recorder.call("ls")
    recorder.begin("sleep 9")
    with closing(Follower.of(recorder.workspace, Filter(statuses=("interrupted",)))) as follower:
        assert new_entries(follower) == []
        recorder.log.close()
        assert (new_entries(follower), new_entries(follower)) == ([("sleep 9", "interrupted")], [])


def test_a_log_that_is_started_anew_is_followed_from_its_start(recorder):
    recorder.call("echo old")
    with closing(Follower.of(recorder.workspace)) as follower:
        recorder.path.unlink()
        recorder.call("echo new")
        assert new_entries(follower) == [("echo new", "ok")]
