import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox.approval import Answer, Choice, Pending, Queued, defer, yes
from sandbox.approval.grants import Grants
from sandbox.cancel import Cancel
from sandbox.pipeline.services import Services
from sandbox.policy import PolicySource, Rule
from tests.approval.samples import asking, change
from tests.support import until


def approvals_under(source):
    return Services(source, "bubblewrap", ()).approvals


@pytest.fixture
def source(workspace):
    return PolicySource(workspace)


@pytest.fixture
def approvals(source):
    return approvals_under(source)


@pytest.fixture
def hasty(workspace, tmp_path):
    (tmp_path / "p.yaml").write_text("approvals: {timeout: 0.2s, expiry: 2m}")
    return approvals_under(PolicySource(workspace, tmp_path / "p.yaml"))


@pytest.fixture
def request_(workspace):
    return asking("curl x", workspace=workspace, host="example.com", port=443)


async def agree(request):
    await asyncio.sleep(0)
    return True


def fail(request):
    raise ValueError("boom")


def leave(request):
    raise SystemExit


@pytest.mark.parametrize(
    ("approver", "choice", "message"),
    [
        (lambda request: True, "once", ""),
        (lambda request: False, "no", ""),
        (lambda request: Answer("no", "use a branch"), "no", "use a branch"),
        (lambda request: Choice.DIRECT, "once", ""),
        (agree, "once", ""),
        (yes, "once", ""),
        (None, "no", "no approver"),
        (fail, "no", "ValueError: boom"),
        (leave, "no", "SystemExit"),
        (lambda request: None, "no", "returned None"),
        (lambda request: "nope", "no", "returned 'nope'"),
        (lambda request: 1, "no", "returned 1"),
        (defer, "no", "cannot wait"),
    ],
)
def test_only_a_clear_yes_approves(approvals, request_, approver, choice, message):
    (answer,) = approvals.ask([request_], approver)
    assert answer.choice == choice and message in answer.message and answer.channel


def test_an_approver_that_takes_too_long_means_no_even_if_it_agrees_later(hasty, request_, workspace):
    release = threading.Event()
    (answer,) = hasty.ask([request_], lambda request: release.wait() and Choice.ALWAYS)
    release.set()
    assert answer.choice == "no" and "within 0.2 s" in answer.message
    assert answer.channel == "none"  # So the log does not say that a person declined.
    assert Grants(str(workspace)).all() == []


def test_a_timeout_takes_the_request_off_the_queue(hasty, request_, workspace):
    assert not hasty.ask([request_], Queued())[0].approved
    until(lambda: Pending(str(workspace)).all() == [])


def test_an_async_approver_runs_on_the_callers_loop_and_is_cancelled_with_the_call(approvals, request_):
    async def main():
        loop, cancel, stopped = asyncio.get_running_loop(), Cancel(), asyncio.Event()

        async def approver(request):
            assert asyncio.get_running_loop() is loop
            loop.call_soon(cancel.cancel)
            try:
                await asyncio.Event().wait()
            finally:
                stopped.set()

        (answer,) = await asyncio.to_thread(approvals.ask, [request_], approver, cancel, loop)
        assert answer.message == "The call was cancelled."
        await stopped.wait()

    asyncio.run(main())


def test_one_failure_in_a_batch_spares_the_other_answers(approvals, workspace):
    requests = [asking(id=id, workspace=workspace, host="example.com") for id in "abc"]
    answers = approvals.ask(requests, lambda request: fail(request) if request.id == "b" else True)
    assert [answer.approved for answer in answers] == [True, False, True]


def test_a_session_rule_ends_with_the_sandbox_and_a_saved_one_does_not(approvals, source, request_, workspace):
    approvals.ask([request_], lambda request: Choice.SESSION)
    assert source.current().judge_host("example.com", 443).action == "allow"
    assert PolicySource(workspace).current().judge_host("example.com", 443).action == "ask"
    approvals.ask([request_], lambda request: Choice.ALWAYS)
    assert PolicySource(workspace).current().judge_host("example.com", 443).action == "allow"
    assert PolicySource(workspace).current().judge_host("www.example.com", 443).action == "ask"
    file = Grants(str(workspace)).file
    assert file.read_text().endswith("version: 1\nallow:\n- host: example.com\n")
    assert file.stat().st_mode & 0o777 == 0o600 and list(workspace.iterdir()) == []


def test_a_deferred_request_keeps_its_rules_and_the_policys_expiry(hasty, workspace):
    hasty.defer(asking("make", workspace=workspace, changes=(change("a.txt"),)))
    entry = Pending(str(workspace)).entry("c1")
    assert [str(grant) for grant in entry.request.grants] == ["edit: /a.txt"]
    assert entry.expires - entry.created == pytest.approx(120)


def test_rules_saved_at_the_same_time_are_all_kept(workspace):
    rules = [Rule(host=f"h{n}.example.com") for n in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda rule: Grants(str(workspace)).add([rule, rules[0]]), rules))
    assert sorted(rule.text for rule in Grants(str(workspace)).all()) == sorted(rule.text for rule in rules)


def test_a_policy_that_breaks_during_a_call_means_no(hasty, request_, tmp_path):
    (tmp_path / "p.yaml").write_text("deny: [")
    (answer,) = hasty.ask([request_], lambda request: True)
    assert not answer.approved and "p.yaml" in answer.message
