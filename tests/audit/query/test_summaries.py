"""The page, in a real headless Chromium."""

import sqlite3
from contextlib import closing

import pytest
from playwright.sync_api import expect

from sandbox.approval import Answer
from sandbox.model import Change, ChangeKind, Lane
from tests.browser import chromium

MARKUP = "</script><!--<script><img src=x onerror=\"document.title='run'\"> $data \u202e\udcff"


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def opened(browser, audit, tmp_path):
    """Opens a new report, and afterwards checks that it neither failed nor fetched anything."""
    page, troubles, target = browser.new_page(), [], tmp_path / "report.html"
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda request: request.url == target.as_uri() or troubles.append(request.url))

    def open_report(*words):
        assert audit("report", target, *words).code == 0
        assert target.stat().st_mode & 0o777 == 0o600
        page.goto(target.as_uri())
        return page

    yield open_report
    page.close()
    assert troubles == []


def test_the_page_counts_filters_and_shows_diffs(opened, recorder, recorders, tmp_path):
    for _ in range(210):
        recorder.call("ls")
    recorder.call("sudo ls", {"status": "denied", "lane": None}, action="deny")
    call = recorder.begin("sed -i s/old/new/ a.txt", action="preview")
    recorder.log.approval(call, Answer("once", by="user", channel="terminal"), 2, None)
    change = Change("a.txt", ChangeKind.MODIFIED, "@@ -1 +1 @@\n same\n-old\n+needle\n")
    recorder.finish(call, changes=(change,), applied=True, lane=Lane.PREVIEW)
    recorders(tmp_path / "ci").call("make")
    page = opened("--all")
    rows = page.locator("details")

    expect(page.locator("#chains b")).to_have_text(["Chain verified"] * 2)
    expect(page.locator("#counts button")).to_have_text(["213calls", "212ok", "1denied", "1asked", "1made changes"])
    expect(rows).to_have_count(200)
    page.click("#more")
    expect(rows).to_have_count(213)

    page.click("#counts .denied")
    expect(rows).to_contain_text(["sudo ls"])
    expect(page.locator("#timeline i")).to_have_class(["denied"])
    page.click("#clear")
    page.select_option("[name=source]", index=1)
    expect(page.locator("details code")).to_have_text(["bash make"])
    page.click("#clear")
    page.locator("#timeline button").last.click()
    expect(page.locator("#shown")).to_contain_text(", from ")
    expect(rows.first).to_contain_text("make")
    page.click("#clear")

    page.fill("[name=text]", "NEEDLE")
    expect(rows).to_have_count(1)
    page.click("summary")
    expect(page.locator(".diff .ok")).to_have_text("+needle")
    expect(page.locator(".diff span", has_text="same")).to_have_css("color", "rgb(27, 35, 48)")
    expect(page.locator("dl")).to_contain_text("approved by user via terminal")


def test_an_agents_markup_stays_text(opened, recorder):
    change = Change(MARKUP, ChangeKind.CREATED, MARKUP, MARKUP)
    recorder.call(
        tool=MARKUP, args={MARKUP: MARKUP}, result={"output": MARKUP, "changes": (change,), "notes": (MARKUP,)}
    )
    page = opened()
    page.click("summary")
    shown = MARKUP.replace("\u202e", "\\u202e").replace("\udcff", "\\udcff")
    expect(page.locator("pre")).to_have_text([shown] * 3)
    assert (page.title(), page.locator("img").count()) == ("Sandbox audit report", 0)


def test_the_page_owns_up_to_a_broken_chain_and_to_calls_left_out(opened, recorder):
    for number in range(3):
        recorder.call(f"echo {number}")
    with closing(sqlite3.connect(recorder.path)) as db, db:
        db.execute("UPDATE records SET body = replace(body, 'echo 1', 'echo 7')")
    page = opened("--limit", 2)
    expect(page.locator("#chains")).to_contain_text("record 3 was edited")
    expect(page.locator("#scope")).to_contain_text("The latest 2 of 3 calls")


def test_an_empty_report_says_so(opened):
    expect(opened().locator("#shown")).to_have_text("No calls match.")
