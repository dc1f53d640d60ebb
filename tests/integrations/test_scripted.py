"""The official SDKs read what the scripted model says, whole and streamed, with their own validation switched on."""

import json

import anthropic
import openai
import pytest

from sandbox.integrations.scripted import ScriptedModel, ToolCall

TURN = ["Looking.", ToolCall("grep", {"pattern": "é"}, id="one")]
ASK = [{"role": "user", "content": "Go."}]


def openai_client(model):
    return openai.OpenAI(base_url=model.openai_url, api_key="unused", max_retries=0, _strict_response_validation=True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_completion_holds_the_turn(stream):
    tools = [{"type": "function", "function": {"name": "grep"}}]
    with ScriptedModel([TURN]) as model:
        api, request = openai_client(model).chat.completions, {"model": "m", "messages": ASK, "tools": tools}
        if stream:
            with api.stream(**request) as events:
                response = events.get_final_completion()
        else:
            response = api.create(**request)
    message = response.choices[0].message
    [call] = message.tool_calls
    assert (message.content, call.id, json.loads(call.function.arguments)) == ("Looking.", "one", {"pattern": "é"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_holds_the_turn(stream):
    tools = [{"type": "function", "name": "grep", "parameters": {}, "strict": False}]
    with ScriptedModel([TURN]) as model:
        api, request = openai_client(model).responses, {"model": "m", "input": ASK, "tools": tools}
        if stream:
            with api.stream(**request) as events:
                response = events.get_final_response()
        else:
            response = api.create(**request)
    call = response.output[1]
    assert (response.output_text, call.call_id, json.loads(call.arguments)) == ("Looking.", "one", {"pattern": "é"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_holds_the_turn(stream):
    tools = [{"name": "grep", "input_schema": {"type": "object"}}]
    with ScriptedModel([TURN]) as model:
        api = anthropic.Anthropic(base_url=model.url, api_key="unused", _strict_response_validation=True).messages
        request = {"model": "m", "max_tokens": 9, "messages": ASK, "tools": tools}
        if stream:
            with api.stream(**request) as events:
                response = events.get_final_message()
        else:
            response = api.create(**request)
    text, call = response.content
    assert (text.text, call.id, call.input, response.stop_reason) == ("Looking.", "one", {"pattern": "é"}, "tool_use")


def test_asides_take_no_turn_and_the_end_of_the_script_is_an_error():
    tools = [{"type": "function", "name": "grep"}]
    with ScriptedModel([lambda request: request["input"].upper()]) as model:
        api = openai_client(model).responses
        assert api.create(model="m", input="a title, please").output_text == "OK"
        assert api.create(model="m", input="echo", tools=tools).output_text == "ECHO"
        with pytest.raises(openai.BadRequestError, match="no more turns"):
            api.create(model="m", input="more", tools=tools)
