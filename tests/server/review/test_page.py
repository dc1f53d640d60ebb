"""The web page's flows in a real browser, against the installed `sandbox ui` and `sandbox serve`."""

import re
import threading
from contextlib import closing
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from sandbox import Sandbox, places
from sandbox.approval import Pending, defer, yes
from sandbox.approval.rendering import label
from sandbox.approval.request import Grant
from tests.approval.samples import asking, change
from tests.browser import chromium
from tests.integrations.hooks.conftest import Agent
from tests.server.serving import Served
from tests.support import bash, on_host, until, write

MARKUP = "</script><img src=x onerror=\"document.title='run'\">\u202e\x1b[2J\udcff"
MARKUP_SHOWN = MARKUP.replace("\u202e", "\\u202e").replace("\x1b", "\\x1b").replace("\udcff", "\\udcff")
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """Opens a tab. Afterwards it checks that no script failed, broke the page's policy or fetched from elsewhere."""
    contexts, troubles = [], []

    def open_tab(url, **device):
        contexts.append(browser.new_context(**device))
        contexts[-1].set_default_timeout(60_000)
        page, origin = contexts[-1].new_page(), re.match(r"\w+://[^/]+/", url)[0]
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("console", lambda said: said.text.startswith("Failed to load resource") or troubles.append(said.text))
        page.on("request", lambda request: request.url.startswith(origin) or troubles.append(request.url))
        page.goto(url)
        return page

    yield open_tab
    for context in contexts:
        context.close()
    assert troubles == []


@pytest.fixture
def link(sandbox):
    """Name it before `visit`, so that no tab is still polling when it stops."""
    process = sandbox.start("ui", "--no-open")
    yield process.stdout.readline().strip()
    process.terminate()
    assert process.communicate()[1].splitlines()[1:] == []
    assert process.returncode == 0


@pytest.fixture
def box(open_box):
    """Its workspace has a call on record, by which `sandbox ui` knows of it."""
    made = open_box(defer, run="first-run")
    bash(made, "sudo true")
    return made


def answer_button(page, name):
    return page.locator("footer").get_by_role("button", name=name, exact=True)


def press_when_armed(page, *keys):
    expect(page.locator("footer .danger")).to_be_enabled()
    for key in keys:
        page.keyboard.press(key)


def test_requests_arrive_live_and_are_answered_from_the_keyboard(link, visit, box, workspace, tmp_path):
    write(workspace / "a.py", "keep = 0\nvalue = old(1)\n")
    page = visit(link)
    expect(page.locator("main")).to_contain_text("Nothing waits")
    assert "token" not in page.url

    first = bash(box, "sed -i s/old/new/ a.py; mkdir -p d/e; echo b > d/e/b.txt; echo c > d/c.txt")
    with Sandbox(write(tmp_path / "other" / "x", "").parent, approver=defer, backend="bubblewrap") as other:
        second = bash(other, "curl https://example.com")
        expect(page.locator(".item b")).to_contain_text(["project", "other"])
        expect(page).to_have_title("(2) sandbox")
        expect(page.locator(".facts")).to_contain_text("no rule allows the change to a.py")
        expect(page.locator(".name")).to_have_text(["a.py", "d/c.txt", "d/e/b.txt"])
        changed = page.locator(".row.split", has=page.locator(".removed"))
        expect(changed.locator("code")).to_have_text(["value = old(1)", "value = new(1)"])
        expect(changed.locator(".differs")).to_have_text(["old", "new"])
        expect(changed.locator("i")).to_have_text(["2", "2"])
        offered = [label(choice) for choice in Pending(str(workspace)).get(first.id).choices]
        assert [text.lower() for text in page.locator(".choices button > span").all_text_contents()] == offered

        press_when_armed(page, "j")
        expect(page.locator(".facts .alert")).to_contain_text("example.com")
        press_when_armed(page, "m", *"Ask", "Enter")
        assert "Ask" in other.resume(second.id, 60).output

    expect(page.locator("h1").first).to_have_text("Apply this command's changes?")
    press_when_armed(page, "p", "p", "Space", "y")
    expect(answer_button(page, "Yes, only 2 of 3")).to_be_focused()
    expect(answer_button(page, "Drop these changes and run it for real")).to_be_disabled()
    assert Pending(str(workspace)).entry(first.id).answer is None
    page.keyboard.press("Enter")
    assert box.resume(first.id, 60).applied
    assert on_host(workspace, "cat a.py; find d -type f") == "keep = 0\nvalue = new(1)\nd/e/b.txt\n"
    expect(page.locator("main")).to_contain_text("Nothing waits")

    page.keyboard.press("/")
    page.keyboard.type("OLD/new")
    expect(page.locator("summary")).to_contain_text(["via web"])
    expect(page.locator("summary")).to_have_count(1)
    page.click("summary")
    expect(page.locator(".diff .ok").first).to_have_text("+value = new(1)")


def test_an_agents_text_stays_text_and_a_request_that_changes_is_shown_anew(link, visit, box, workspace):
    diff = f"@@ -1 +1 @@\n-{MARKUP}\n+{MARKUP}!\n"
    changes = (change(f"{MARKUP}.js", diff=diff, detail=MARKUP), change("b", "deleted", protected=True))
    request = asking(MARKUP, workspace=workspace, changes=changes, output=MARKUP, grants=(Grant("bash", MARKUP),))
    pending = Pending(str(workspace))
    pending.add(request)
    box.checkpoint(MARKUP, run=MARKUP)
    box.call(MARKUP, {MARKUP: MARKUP}, run=MARKUP)
    page = visit(link)

    def stays_text(*selectors):
        for selector in selectors:
            expect(page.locator(selector).last).to_contain_text(MARKUP_SHOWN)
        assert not re.search("[\u202e\x1b\ufffd]", page.locator("body").text_content())
        assert (page.locator("main img").count(), page.title()) == (0, "(1) sandbox")

    stays_text(".item code", ".command", ".name", ".detail", "code.added", "code.removed", ".output pre", ".remark")
    expect(page.locator(".file").first).to_contain_text("protected")
    expect(page.locator("footer .alert")).to_have_text(["1 deleted", "1 protected"])
    page.keyboard.press("2")
    page.locator(".event.checkpoint").last.click()
    stays_text(".event.checkpoint", ".event.call", "main h1")
    page.keyboard.press("3")
    page.locator("summary").first.click()
    stays_text(".calls pre >> nth=0", ".calls summary b >> nth=0")

    page.keyboard.press("1")
    expect(page.locator(".command")).to_be_visible()
    pending.withdraw(request.id)
    expect(page.locator("main")).to_contain_text("no longer waits")
    pending.add(replace(request, args={"command": "another"}))
    expect(page.locator(".command")).to_have_text("another")
    page.get_by_label("b", exact=True).uncheck()
    answer_button(page, "Yes, only 1 of 2").click()
    assert list(pending.wait(request.id, 60).paths) == [f"{MARKUP}.js"]


@pytest.mark.slow
def test_a_run_has_a_net_diff_and_can_be_rewound(link, visit, box, workspace):
    file = write(workspace / "a.txt", "one\n")
    box.approver = yes
    bash(box, "echo two > a.txt; touch passing")
    box.checkpoint("halfway")
    bash(box, "echo three > a.txt; rm passing")
    page = visit(link)
    page.click("text=Timeline")
    expect(page.locator(".event")).to_contain_text(["start", "sudo true", "echo two", "halfway", "echo three"])
    expect(page.locator(".row code")).to_have_text(["one", "three"])
    page.click(".event >> text=halfway")
    expect(page.locator(".row code")).to_have_text(["two", "three"])

    bash(box, "echo four > a.txt")
    page.click("text=Rewind to here")
    page.click("text=Take back 2 changes")
    expect(page.locator("#toast")).to_contain_text("More has changed")
    expect(page.locator(".row code")).to_have_text(["two", "four"])
    assert file.read_text() == "four\n"

    page.click("text=Rewind to here")
    page.click("text=Take back 2 changes")
    expect(page.locator("main")).to_contain_text("The workspace is as it was then")
    assert (file.read_text(), (workspace / "passing").exists()) == ("two\n", True)
    page.click("text=Undo the rewind")
    expect(page.locator(".row code")).to_have_text(["two", "four"])
    assert file.read_text() == "four\n"


class OtherSite(BaseHTTPRequestHandler):
    """An empty page, which notes the headers that it is sent."""

    def do_GET(self):
        self.server.seen.append(str(self.headers))
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()

    def log_message(self, *_):
        pass


ATTEMPTS = """async ([base, id]) => {
  const body = JSON.stringify({ answer: { choice: "once" } });
  const headers = { "Content-Type": "application/json" };
  const outcome = (path, options) => fetch(base + path, options).then((reply) => reply.status, () => "blocked");
  return [
    await outcome("v1/requests", { credentials: "include" }),
    await outcome(`v1/requests/${id}/answer`, { method: "POST", body, credentials: "include", mode: "no-cors" }),
    await outcome(`v1/requests/${id}/answer`, { method: "POST", body, headers }),
    localStorage.length + sessionStorage.length + document.cookie.length,
  ];
}"""


def test_another_site_in_the_same_browser_can_neither_read_nor_answer(link, visit, box, workspace):
    pending, (base, _, token) = Pending(str(workspace)), link.partition("#token=")
    pending.add(asking(workspace=workspace))
    page = visit(link)
    expect(page.locator(".command")).to_have_text("git push")
    other = page.context.new_page()
    with ThreadingHTTPServer(("127.0.0.1", 0), OtherSite) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        other.goto(f"http://127.0.0.1:{server.server_port}/")
        server.shutdown()
    assert other.evaluate(ATTEMPTS, [base, "c1"]) == ["blocked", 0, "blocked", 0]
    assert server.seen and token not in "".join(server.seen)
    with other.expect_console_message(lambda said: "frame-ancestors" in said.text):
        other.evaluate("src => document.body.append(Object.assign(document.createElement('iframe'), {src}))", base)

    rebound = base.replace("127.0.0.1", "rebound.test")
    other.goto(rebound)
    expect(other.locator("#sign-in")).to_be_visible()
    assert other.evaluate(ATTEMPTS, [rebound, "c1"]) == [401, 401, 401, 0]

    other.goto(next(places.state_dir().glob("ui-*.html")).as_uri())  # This is what `sandbox ui` opens.
    expect(other.locator(".command")).to_have_text("git push")
    other.goto("about:blank")
    other.goto(f"{base}#token=wrong")
    expect(other.locator(".command")).to_have_text("git push")
    assert pending.entry("c1").answer is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["codex", "gemini"])
def test_a_hook_waits_for_the_page(link, visit, workspace, name, monkeypatch, tmp_path):
    for variable in ("CODEX_HOME", "GEMINI_CLI_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / "agents"))
    agent, page = Agent(name, workspace), visit(link)
    hook = agent.start(agent.event(agent.shell_tool, {"command": "echo a > a.txt; echo b > b.txt"}))
    expect(page.locator(".meta")).to_contain_text("the agent is waiting")
    page.get_by_label("a.txt").uncheck()
    answer_button(page, "Yes, only 1 of 2").click()
    agent.carry_out(agent.read(hook))
    assert [path.name for path in workspace.iterdir()] == ["b.txt"]
    until(Pending(str(workspace)).watched)


@pytest.mark.slow
def test_an_approver_signs_in_on_a_phone_from_a_link_and_is_signed_out_when_revoked(visit, tmp_path):
    with Served(tmp_path, "--backend", "bubblewrap") as served, closing(served.client()) as client:
        remote = client.create(files={"a.txt": b"one\n"})
        call = bash(remote, f"echo {'two' * 100} > a.txt")
        page = visit(f"{served.url}/#/inbox/{call.id}", **PHONE)
        for name, says in (("agent", "needs the role approver"), ("approver", None)):
            page.get_by_label("Token").fill(served.tokens[name])
            page.tap("#sign-in button")
            expect(page.locator("#sign-in" if says else ".command")).to_contain_text(says or "echo two")
        expect(page.locator(".row:not(.split) code")).to_have_text(["one", "two" * 100])
        assert page.evaluate("[document.documentElement.scrollWidth, localStorage.length]") == [360, 0]
        expect(answer_button(page, "Yes, always")).to_be_hidden()
        page.tap("text=More…")
        answer_button(page, "Yes, for this session").tap()
        assert remote.resume(call.id, 60).applied
        assert bash(remote, "echo three > a.txt").applied

        for tab, sign in (("Timeline", "Rewind to here"), ("Audit", "approved by approver via web")):
            page.tap(f"nav >> text={tab}")
            expect(page.locator("main")).to_contain_text(sign)
            assert page.evaluate("document.documentElement.scrollWidth") == 360
        served.store.revoke("approver")
        expect(page.locator("#sign-in")).to_be_visible()
        expect(page.locator("main")).to_be_empty()


@pytest.mark.slow
def test_a_large_diff_is_drawn_only_where_it_is_looked_at(link, visit, box, workspace):
    diff = "@@ -1,150 +1,150 @@\n" + "".join(f"-old = {n}\n+new = {n}\n" for n in range(150))
    changes = [change(f"src/{number:04}.py", diff=diff) for number in range(2000)]
    changes.append(change("z", "deleted", folder=True))
    changes.append(change("z/hook", "deleted", protected=True))
    pending = Pending(str(workspace))
    pending.add(asking(workspace=workspace, changes=tuple(changes)))
    page = visit(link)
    expect(page.locator(".name").first).to_have_text("z/hook")
    expect(page.locator(".row").first).to_be_visible()
    assert page.locator("*").count() < 10_000

    def at_the_end():
        page.keyboard.press("End")
        return page.get_by_label("src/1999.py").count()

    until(at_the_end)
    page.get_by_label("z/hook").uncheck()
    expect(page.get_by_label("z/", exact=True)).not_to_be_checked()
    answer_button(page, "Yes, only 2000 of 2002").click()
    assert list(pending.wait("c1", 60).paths) == [each.path for each in changes[:2000]]
