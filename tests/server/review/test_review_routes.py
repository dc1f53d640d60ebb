"""The routes behind the page, and the webhook, on one person's workspaces."""

import base64
import os
import shutil
import signal
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
import standardwebhooks
from starlette.testclient import TestClient

from sandbox import places
from sandbox.approval import Pending
from sandbox.errors import SetupError
from sandbox.server.review import webhook
from sandbox.server.review.personal import OwnWorkspaces, personal_app
from sandbox.server.review.views import change_views
from tests.approval.samples import asking, change
from tests.audit.conftest import CallRecorder
from tests.receivers import Receiver
from tests.support import until, write

SECRET = base64.b64encode(b"a secret that is long enough").decode()


@pytest.fixture
def folders(tmp_path):
    """Three workspaces, each with a call on record."""
    made = [CallRecorder(write(tmp_path / name / "file", "").parent) for name in "abc"]
    for recorder in made:
        recorder.call("echo first")
    yield made
    for recorder in made:
        recorder.log.close()


@pytest.fixture
def http():
    app, token = personal_app(OwnWorkspaces())
    with TestClient(app, headers={"Authorization": f"Bearer {token}"}) as client:
        yield client


def queue(recorder, id="c1", **fields):
    pending = Pending(recorder.workspace)
    pending.add(asking(id=id, workspace=recorder.workspace, **fields))
    return pending


def test_an_answer_fits_only_the_request_that_was_shown_and_counts_once(http, folders):
    pending = queue(folders[1], context={"private": 1})
    [shown] = http.get("/v1/requests").json()
    assert (shown["request"]["context"], shown["choices"]) == ({}, ["once", "no"])
    pending.withdraw("c1")
    queue(folders[1], command="something else")

    def answer(id="c1", digest=None, **fields):
        return http.post(f"/v1/requests/{id}/answer", json={"answer": {"choice": "once"} | fields, "digest": digest})

    refused = answer(digest=shown["digest"]), answer(choice="always"), answer(paths=["a"]), answer("c")
    assert [each.status_code for each in refused] == [409, 409, 409, 404]
    assert pending.entry("c1").answer is None
    assert [answer(by="someone else", channel="none").status_code, answer(choice="no").status_code] == [204, 409]
    given = pending.entry("c1").answer
    assert (given.choice, given.by, given.channel) == ("once", places.user_name(), "http")
    assert (http.get("/v1/requests").json(), http.get("/v1/inbox/c1").status_code) == ([], 409)


def test_one_damaged_queue_or_log_hides_nothing_else(http, folders):
    queue(folders[0])
    write(places.workspace_state_dir(folders[1].workspace) / "pending" / "x.request", "{")
    inbox = http.get("/v1/inbox").json()
    assert [each["id"] for each in inbox["requests"]] == ["c1"] and "x.request is damaged" in inbox["problems"][0]
    folders[2].log.close()
    folders[2].path.write_bytes(b"not a database" * 100)
    found = http.get("/v1/audit").json()
    assert len(found["calls"]) == 2 and str(folders[2].path) in found["problems"][0]


def test_the_audit_is_searched_across_workspaces_a_page_at_a_time(http, folders):
    for number in range(10):
        folders[number % 3].call(f"make {number}", run=f"run-{number % 2}")
    shutil.rmtree(folders[0].workspace)

    def search(**query):
        return http.get("/v1/audit", params=query).json()["calls"]

    seen, page = [], search(text="MAKE", limit=4)
    while page and len(seen) < 20:
        seen += [call["args"]["command"] for call in page]
        page = search(text="MAKE", limit=1, until=page[-1]["time"])
    assert seen == [f"make {number}" for number in reversed(range(10))]
    one = places.workspace_key(folders[1].workspace)
    assert [call["args"]["command"] for call in search(sandbox=one, run="run-1")] == ["make 7", "make 1"]
    assert http.get("/v1/audit", params={"sandbox": "other"}).status_code == 404
    assert len(http.get("/v1/workspaces").json()) == 2


def test_only_the_pages_own_files_are_served(http):
    assert "default-src 'none'" in http.get("/").headers["Content-Security-Policy"]
    assert http.get("/ui/calls.js").headers["Content-Type"].startswith("text/javascript")
    assert {http.get(f"/ui/{name}").status_code for name in ("report.html", "..%2Fviews.py", "%00", "")} == {404}


def test_folders_and_gits_state_have_one_tick_which_covers_what_is_flagged_in_them():
    changes = [
        change("src", "created", folder=True),
        change("src/a.py", "created"),
        change("build/a.o", "created", "output", group="build"),
        change("build/link", "link", "output", group="build", points_outside=True),
        change(".git/refs/heads/main", role="git", group=".git", detail="branch main: 1 commit made", diff="+ab Fix\n"),
        change(".git/config", protected=True),
    ]
    assert [(each.name, each.flags, each.paths, each.within) for each in change_views(changes, tickable=True)] == [
        ("build/link", ["points outside"], ["build/link"], 3),
        (".git/config", ["protected"], [], 4),
        ("src/a.py", [], ["src/a.py"], None),
        ("build/", [], ["build"], None),
        (".git/", [], [".git"], None),
    ]
    assert change_views(changes)[4].listing == [("branch main: 1 commit made", "bold"), ("  +ab Fix", "added")]


def test_two_changes_of_one_path_share_a_tick():
    views = change_views([change("x", "deleted", folder=True), change("x", "created"), change("y")], tickable=True)
    assert [(each.paths, each.within) for each in views] == [(["x"], None), ([], 0), (["y"], None)]


def test_the_webhook_is_signed_has_no_content_and_is_sent_until_it_is_taken(folders, monkeypatch):
    monkeypatch.setattr(webhook, "POLL", 0.01)
    with Receiver() as receiver:
        hook = webhook.Webhook.configured({webhook.URL_VARIABLE: receiver.url, webhook.SECRET_VARIABLE: SECRET})
        with webhook.announcing(hook, OwnWorkspaces(), "https://sandbox.example.com"):
            receiver.status = 500
            queue(folders[0], command="a-marker", changes=(change("a-marker", diff="+a-marker"),))
            until(lambda: len(receiver.refused) > 1)
            receiver.status = 200
            until(lambda: receiver.posts)
            queue(folders[1], id="c2")
            until(lambda: len(receiver.posts) > 1)
    messages = [standardwebhooks.Webhook(SECRET).verify(body, dict(headers)) for _, headers, body in receiver.posts]
    assert [each["data"]["url"] for each in messages] == [f"https://sandbox.example.com/#/inbox/c{n}" for n in (1, 2)]
    _, headers, body = receiver.posts[0]
    assert b"a-marker" not in body and os.fsencode(folders[0].workspace) not in body
    assert {each["webhook-id"] for _, each, _ in receiver.refused} == {headers["webhook-id"]}


@pytest.mark.parametrize(
    ("url", "secret", "why"),
    [
        ("https://example.com/hook", "", "SANDBOX_WEBHOOK_SECRET"),
        ("https://example.com/hook", "c2hvcnQ=", "SANDBOX_WEBHOOK_SECRET"),
        ("http://example.com/hook", SECRET, "needs https"),
    ],
)
def test_a_webhook_is_never_sent_unsigned_or_in_the_clear(url, secret, why):
    with pytest.raises(SetupError, match=why):
        webhook.Webhook.configured({webhook.URL_VARIABLE: url, webhook.SECRET_VARIABLE: secret})


def test_ui_hands_the_browser_its_token_in_a_private_file_and_counts_as_watching(sandbox, folders, tmp_path):
    browser = write(
        tmp_path / "browser", f'#!/bin/sh\necho "$1" > {tmp_path}/draft; mv {tmp_path}/draft {tmp_path}/opened'
    )
    browser.chmod(0o755)
    with Receiver() as receiver:
        env = {"BROWSER": str(browser), webhook.URL_VARIABLE: receiver.url, webhook.SECRET_VARIABLE: SECRET}
        process = sandbox.start("ui", env=env)
        link = process.stdout.readline().strip()
        base, _, token = link.partition("#token=")
        until((tmp_path / "opened").exists)
        file = Path(urlsplit((tmp_path / "opened").read_text().strip()).path)
        assert (link in file.read_text(), token in str(file), file.stat().st_mode & 0o077) == (True, False, 0)
        pending = queue(folders[0])
        body = until(lambda: receiver.posts)[0][2].decode()
        assert f"{base}#/inbox/c1" in body and token not in body
    until(pending.watched)
    with httpx.Client(base_url=base, headers={"Authorization": f"Bearer {token}"}, trust_env=False) as client:
        assert client.post("/v1/sandboxes", json={}).status_code == 404
    process.send_signal(signal.SIGINT)
    assert (process.wait(), file.exists(), pending.watched()) == (0, False, False)
