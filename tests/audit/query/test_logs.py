from contextlib import closing

from sandbox.approval import Answer
from sandbox.audit.query.filters import Filter
from sandbox.audit.query.logs import Follower


def news(follower):
    return [(entry.command, entry.status) for entry in follower.poll()]


def test_each_change_of_status_is_reported_once_even_if_the_log_starts_later(scribe):
    with closing(Follower.of(scribe.workspace)) as follower:
        assert news(follower) == []
        call = scribe.begin("make", action="ask")
        scribe.call("ls")
        assert (news(follower), news(follower)) == ([("make", "running"), ("ls", "ok")], [])
        scribe.finish(call, "pending")
        assert news(follower) == [("make", "pending")]
        scribe.log.approval(call, Answer("once"), 1, None)
        assert news(follower) == [("make", "running")]
        scribe.finish(call)
        assert news(follower) == [("make", "ok")]
        scribe.log.connection(call, "example.com", 443, "allowed", None)
        assert news(follower) == []


def test_a_call_that_was_already_running_is_reported_when_its_writer_goes(scribe):
    scribe.call("ls")
    scribe.begin("sleep 9")
    with closing(Follower.of(scribe.workspace, Filter(statuses=("interrupted",)))) as follower:
        assert news(follower) == []
        scribe.log.close()
        assert (news(follower), news(follower)) == ([("sleep 9", "interrupted")], [])


def test_a_log_that_is_started_anew_is_followed_from_its_start(scribe):
    scribe.call("echo old")
    with closing(Follower.of(scribe.workspace)) as follower:
        scribe.path.unlink()
        scribe.call("echo new")
        assert news(follower) == [("echo new", "ok")]
