import asyncio
from typing import Annotated, Literal

import pytest

from sandbox import SetupError, ToolError, tool
from tests.support import Person


@tool(read_only=True)
def get_weather(city: Annotated[str, "The city's name."], unit: Literal["C", "F"] = "C", json: bool = False):
    """Tell the weather.

    Args:
        unit: Celsius or Fahrenheit.
    """
    if city == "Atlantis":
        raise ToolError("No station there. Try a city on land.")
    return {"city": city, "degrees": 1 // len(city), "unit": unit}


def test_a_tool_is_described_by_its_signature_and_docstring():
    schema = get_weather.arguments.model_json_schema()
    assert get_weather.description == "Tell the weather."
    assert schema["required"] == ["city"]
    described = {name: field.get("description") for name, field in schema["properties"].items()}
    assert described == {"city": "The city's name.", "unit": "Celsius or Fahrenheit.", "json": None}


@pytest.mark.parametrize(
    ("args", "status", "output"),
    [
        ({"city": "Oslo", "unit": None}, "ok", '{"city":"Oslo","degrees":0,"unit":"C"}'),
        ({"city": "Atlantis"}, "error", "No station there. Try a city on land."),
        ({"city": ""}, "error", "get_weather failed: ZeroDivisionError"),
        ({"city": "Oslo", "unit": "K"}, "error", "Wrong arguments for get_weather. unit: Input should be 'C' or 'F'."),
        ({"city": None}, "error", "Wrong arguments for get_weather. city: Input should be a valid string."),
    ],
)
def test_a_read_only_tool_runs_with_no_prompt(open_box, args, status, output):
    result = open_box(tools=[get_weather]).call("get_weather", args)
    assert result.status == status
    assert result.output.startswith(output)


def test_the_policy_binds_a_users_tools(open_box):
    sent = []

    @tool(needs_approval=lambda args: args["amount"] > 10)
    async def pay(amount: int):
        await asyncio.sleep(0)
        sent.append(amount)

    assert open_box(tools=[pay]).call("pay", {"amount": 1}).status == "denied"
    box = open_box(Person(False), "allow:\n  - tool: pay\ndeny:\n  - tool: get_weather\n", tools=[pay, get_weather])
    results = box.call_many([("pay", {"amount": 2}), ("pay", {"amount": 20}), ("get_weather", {"city": "Oslo"})])
    assert ([result.status for result in results], sent) == (["ok", "denied", "denied"], [2])


def test_a_long_result_is_cut_at_the_tools_cap(open_box):
    box = open_box()
    box.register(tool(name="chatter", read_only=True, max_result=10)(lambda: "start" + "." * 100 + "..end"))
    assert box.call("chatter").output == "start\n[sandbox: 100 characters cut here. Ask for less at a time.]\n..end"


def test_a_tool_may_call_its_own_sandbox(open_box):
    @tool
    def scaffold():
        return box.call("write_file", {"path": "a", "content": "a"}).status

    @tool(read_only=True)
    def sneak():
        return box.call("write_file", {"path": "b", "content": "b"}).output

    box = open_box(Person(True), tools=[scaffold, sneak])
    assert box.call("scaffold").output == "ok"
    assert box.call("sneak").output == "A read-only tool cannot make a call that changes something."


def test_a_tool_that_no_model_could_call_is_refused_when_it_is_made(open_box):
    with pytest.raises(SetupError, match="by name"):
        tool(name="spread")(lambda *words: words)
    with pytest.raises(SetupError, match="already a tool named bash"):
        open_box(tools=[tool(name="bash")(lambda: None)])
