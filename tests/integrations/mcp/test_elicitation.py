import asyncio
import os

import pytest
from mcp_types import ElicitResult, ErrorData

from sandbox.audit.query.logs import Logs

pytestmark = pytest.mark.anyio

NEWER = pytest.mark.parametrize("protocol", ["2026-07-28"])
OLDER = pytest.mark.parametrize("protocol", ["2025-11-25"])
ONCE = {"approval": ElicitResult(action="accept", content={"choice": "once"})}


def write(path, content="new\n"):
    return "write_file", {"path": path, "content": content}


async def test_the_form_shows_the_diff_and_a_yes_applies_it_without_a_second_run(connect, person, workspace):
    (workspace / "src").mkdir()
    async with connect(person=person) as client:
        await client.call_tool("bash", {"command": "ls; mkdir -p src"})
        assert person.forms == []

        person.answers = ["once"]
        result = await client.call_tool("bash", {"command": "echo run >> /tmp/runs; cd src; echo $RANDOM$$ > a.txt"})
        [form] = person.forms
        assert not result.is_error and result.meta["sandbox"]["applied"]
        assert "src/a.txt" in form.message and f"+{(workspace / 'src/a.txt').read_text()}" in form.message
        assert form.requested_schema["required"] == ["choice"]
        assert "default" not in form.requested_schema["properties"]["choice"]
        after = await client.call_tool("bash", {"command": "cat /tmp/runs; pwd"})
        assert after.content[0].text == f"run\n{workspace}/src\n"

        person.answers = ["session"]
        for content in ("one", "two"):
            await client.call_tool(*write("b.txt", content))
        assert len(person.forms) == 2 and "edit: src/b.txt" in person.forms[1].message
        assert (workspace / "src/b.txt").read_text() == "two"
    with Logs.of(str(workspace)) as logs:
        assert [entry.approval_channel for entry in logs.entries()] == [None, "mcp", None, "mcp", None]


async def test_all_but_an_explicit_yes_is_a_no(connect, person, workspace):
    async with connect(person=person) as client:
        for answer, says in [
            ("no", "The user declined"),
            (ElicitResult(action="accept", content={"choice": "no", "message": "Use b.txt"}), "Use b.txt"),
            (ElicitResult(action="decline", content={"choice": "once"}), "The user declined"),
            (ElicitResult(action="cancel"), "dismissed"),
            (ElicitResult(action="accept"), "without one of its choices"),
            (ElicitResult(action="accept", content={"choice": True}), "without one of its choices"),
            ("direct", "without one of its choices"),
        ]:
            person.answers = [answer]
            result = await client.call_tool(*write("a.txt"))
            assert result.meta["sandbox"]["status"] == "denied" and says in result.content[0].text
    assert os.listdir(workspace) == []


async def test_an_open_form_holds_up_no_read_and_covers_no_later_change(connect, person, workspace):
    (workspace / "a.txt").write_text("old\n")
    async with connect(person=person) as client:

        async def meanwhile():
            assert (await client.call_tool("bash", {"command": "cat a.txt"})).content[0].text == "old\n"
            (workspace / "a.txt").write_text("mine\n")
            return "once"

        person.answers = [meanwhile]
        assert (await client.call_tool(*write("a.txt"))).is_error
        assert (workspace / "a.txt").read_text() == "mine\n"

        person.answers = ["once"] * 3
        await asyncio.gather(*(client.call_tool(*write(name, name)) for name in "xyz"))
        assert [(workspace / name).read_text() for name in "xyz"] == list("xyz")

        person.answers = ["later"]
        assert (await client.call_tool(*write("b.txt"))).meta["sandbox"]["status"] == "pending"


@NEWER
async def test_a_state_fits_only_its_own_call_and_only_once(connect, person, workspace):
    async with connect(person=person) as client:

        async def send(call, state=None, answers=None):
            options = {"request_state": state, "input_responses": answers, "allow_input_required": True}
            return await client.session.call_tool(*call, **options)

        call = "bash", {"command": "echo line >> a.txt"}
        state = (await send(call)).request_state
        for other, key in [(("bash", {"command": "touch b"}), state), (write("b"), state), (call, "made-up")]:
            assert "Nothing ran" in (await send(other, key, ONCE)).content[0].text
        unasked = await send(write("b"), None, ONCE)
        assert unasked.input_requests and os.listdir(workspace) == []
        assert (await send(write("b"), unasked.request_state)).meta["sandbox"]["status"] == "denied"

        twice = await asyncio.gather(send(call, state, ONCE), send(call, state, ONCE))
        assert sorted(result.is_error for result in twice) == [False, True]
    assert os.listdir(workspace) == ["a.txt"] and (workspace / "a.txt").read_text() == "line\n"


@NEWER
async def test_a_form_that_was_dropped_neither_holds_up_the_next_edit_nor_works_later(connect, person, workspace):
    async with connect(person=person) as client:
        dropped = await client.session.call_tool(*write("a.txt", "first"), allow_input_required=True)
        person.answers = ["once"]
        assert not (await client.call_tool(*write("./a.txt", "second"))).is_error
        late = await client.call_tool(
            *write("a.txt", "first"), request_state=dropped.request_state, input_responses=ONCE
        )
        assert "A later edit" in late.content[0].text
        await client.session.call_tool("bash", {"command": "touch left-open"}, allow_input_required=True)
    assert os.listdir(workspace) == ["a.txt"] and (workspace / "a.txt").read_text() == "second"
    with Logs.of(str(workspace)) as logs:
        assert [entry.status for entry in logs.entries()] == ["denied", "ok", "denied"]


async def test_a_yes_after_the_policys_timeout_does_nothing(connect, person, workspace, tmp_path, eventually):
    (tmp_path / "policy.yaml").write_text("extends: default\napprovals: {timeout: 1s}\n")

    def given_up():
        with Logs.of(str(workspace)) as logs:
            return [entry.status for entry in logs.entries()] == ["denied"]

    async def too_late():
        await eventually(given_up)
        return "once"

    person.answers = [too_late]
    async with connect("--policy", tmp_path / "policy.yaml", person=person) as client:
        assert "Nobody answered" in (await client.call_tool(*write("a.txt"))).content[0].text
    assert os.listdir(workspace) == []


@OLDER
async def test_a_client_that_fails_to_show_the_form_gets_the_queue(connect, person):
    person.answers = [ErrorData(code=-32603, message="No window")]
    async with connect(person=person) as client:
        assert (await client.call_tool(*write("a.txt"))).meta["sandbox"]["status"] == "pending"
