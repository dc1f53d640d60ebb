"""Whole loops through the official SDKs. What is checked is what reached the model's server."""

import asyncio
import base64
import os
import threading

import anthropic
import openai
import pytest
from anthropic.types import MessageParam, ToolUnionParam
from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionMessageParam
from openai.types.responses import FunctionToolParam
from openai.types.responses.response_input_param import FunctionCallOutput
from pydantic import TypeAdapter

from sandbox import AsyncSandbox, Image, Sandbox, defer, tool
from sandbox.audit.query.logs import Logs
from sandbox.integrations import scripted
from sandbox.integrations.anthropic import AnthropicMessages
from sandbox.integrations.openai import OpenAIChat, OpenAIResponses
from sandbox.integrations.scripted import ScriptedModel, ToolCall
from sandbox.tools.registry import BUILT_IN_TOOLS

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
APIS = (OpenAIChat, OpenAIResponses, AnthropicMessages)
SPELL = dict(zip(APIS, (scripted.chat, scripted.responses, scripted.messages), strict=True))


def ask(api, model, history):
    """One request by the SDK. The model's turn joins the history as the SDK's own objects."""
    if isinstance(api, AnthropicMessages):
        client = anthropic.Anthropic(base_url=model.url, api_key="unused")
        response = client.messages.create(model="m", max_tokens=9, tools=api.tools, messages=history)
        history.append({"role": "assistant", "content": response.content})
        return response
    client = openai.OpenAI(base_url=model.openai_url, api_key="unused")
    if isinstance(api, OpenAIChat):
        response = client.chat.completions.create(model="m", tools=api.tools, messages=history)
        history.append(response.choices[0].message)
    else:
        response = client.responses.create(model="m", tools=api.tools, input=history)
        history += response.output
    return response


def converse(api, *script):
    history = [{"role": "user", "content": "Go."}]
    with ScriptedModel([*script, "Done."]) as model:
        while replies := api.run(ask(api, model, history)):
            history += replies
    assert not model.script
    return model


def conforms(kind, value):
    """Checks against one of the SDK's request types, whose iterables pydantic only checks when they are read."""

    def read(checked):
        if isinstance(checked, dict):
            return {name: read(inner) for name, inner in checked.items()}
        return list(map(read, checked)) if hasattr(checked, "__iter__") and not isinstance(checked, str) else checked

    adapter = TypeAdapter(kind)
    return read(adapter.validate_python(value)) == value


@pytest.fixture
def box(workspace):
    with Sandbox(workspace, approver=lambda request: True, backend="bubblewrap") as box:
        yield box


@pytest.fixture(params=APIS)
def api(request, box):
    return request.param(box)


def test_the_tools_fit_the_sdks_types(box):
    @box.register
    @tool
    def tag(labels: dict[str, str]):
        """Has no strict form."""

    chat, responses = OpenAIChat(box).tools, OpenAIResponses(box).tools
    assert all(conforms(ChatCompletionFunctionToolParam, each) for each in chat)
    assert all(conforms(FunctionToolParam, each) for each in responses)
    assert {each["name"]: each["strict"] for each in responses} == dict.fromkeys(BUILT_IN_TOOLS, True) | {"tag": False}
    assert [{"type": "function", **each["function"]} for each in chat] == responses
    assert {each["strict"] for each in OpenAIResponses(box, strict=False).tools} == {False}
    for built_in in (False, True):
        tools = AnthropicMessages(box, built_in=built_in).tools
        assert all(conforms(ToolUnionParam, each) for each in tools)
        assert len({each["name"] for each in tools}) == len(tools)


def test_a_batch_is_answered_in_order_and_one_failure_spares_the_rest(api, workspace):
    model = converse(
        api,
        [
            "Working.",
            ToolCall("write_file", {"path": "a.txt", "content": "one\n", "encoding": None}),
            ToolCall("bash", {"command": "sudo ls"}),
            ToolCall("reed_file", {"path": "a.txt"}),
            ToolCall("bash", {"command": "cat a.txt"}),
        ],
    )
    created, denied, unknown, read = model.results
    assert created.startswith("Created a.txt") and "Denied by the policy" in denied
    assert "Did you mean read_file?" in unknown and read == "one\n"
    with Logs.of(str(workspace)) as logs:
        assert [entry.via for entry in logs.entries()] == [api._via] * 4


def test_reads_of_one_response_run_side_by_side(api):
    both = threading.Barrier(2)

    @api.box.register
    @tool(read_only=True)
    def meet():
        return both.wait(20)

    assert sorted(converse(api, [ToolCall("meet"), ToolCall("meet")]).results) == ["0", "1"]


def test_the_directory_carries_over_from_a_call_that_is_alone(api, workspace):
    (workspace / "src").mkdir()
    model = converse(api, ToolCall("bash", {"command": "cd src"}), ToolCall("bash", {"command": "pwd"}))
    assert model.results[1] == f"{workspace}/src\n"


def test_text_that_utf8_cannot_hold_still_reaches_the_model(api, workspace):
    (workspace / os.fsdecode(b"caf\xe9")).touch()

    @api.box.register
    @tool(read_only=True)
    def listing():
        raise ValueError(os.listdir(workspace)[0])

    model = converse(api, [ToolCall("listing"), ToolCall("list_directory"), ToolCall("bash", {"command": "ls; echo"})])
    assert model.results[0].endswith("caf\\udce9")
    assert all("caf" in text for text in model.results)


def test_blank_output_and_an_image_that_no_api_takes_are_put_in_words(api):
    @api.box.register
    @tool(read_only=True)
    def draw():
        return Image("image/svg+xml", b"<svg/>")

    model = converse(api, [ToolCall("bash", {"command": "echo"}), ToolCall("draw")])
    assert "no visible output" in model.results[0] and "image/svg+xml is left out" in model.results[1]
    assert "base64" not in str(model.requests[-1].get("messages") or model.requests[-1]["input"])


@pytest.fixture
def image_and_failure(workspace):
    (workspace / "dot.png").write_bytes(base64.b64decode(PNG))
    return [ToolCall("read_file", {"path": "dot.png"}, "look"), ToolCall("bash", {"command": "exit 3"}, "fail")]


def test_chat_gets_images_in_a_user_message_after_all_tool_messages(box, image_and_failure):
    sent = converse(OpenAIChat(box), image_and_failure).requests[-1]["messages"][2:]
    assert all(conforms(ChatCompletionMessageParam, message) for message in sent)
    look, fail, images = sent
    assert (look["tool_call_id"], images["role"]) == ("look", "user")
    assert fail == {"role": "tool", "tool_call_id": "fail", "content": "[error]\n(no output)\n[exit code 3]"}
    assert images["content"][1] == {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}


def test_responses_gets_images_inside_the_output(box, image_and_failure):
    look, fail = converse(OpenAIResponses(box), image_and_failure).requests[-1]["input"][-2:]
    assert conforms(FunctionCallOutput, look) and conforms(FunctionCallOutput, fail)
    assert look["output"][1]["image_url"] == f"data:image/png;base64,{PNG}"
    assert (fail["call_id"], fail["output"]) == ("fail", "[error]\n(no output)\n[exit code 3]")


def test_anthropic_gets_one_message_with_images_and_error_flags(box, image_and_failure):
    [sent] = converse(AnthropicMessages(box), image_and_failure).requests[-1]["messages"][2:]
    assert conforms(MessageParam, sent)
    look, fail = sent["content"]
    assert look["content"][1]["source"] == {"type": "base64", "media_type": "image/png", "data": PNG}
    assert [(each["tool_use_id"], each["is_error"]) for each in (look, fail)] == [("look", False), ("fail", True)]


@pytest.mark.parametrize("kind", APIS[:2])
def test_broken_json_is_an_error_that_the_model_can_mend(kind, box):
    [text] = converse(kind(box), ToolCall("bash", '{"command": "ls')).results
    assert text.startswith("[error]\nThe arguments are not valid JSON")


def test_a_response_its_message_its_calls_or_one_call_will_do_as_objects_or_dictionaries(api):
    with ScriptedModel([["Hm.", ToolCall("bash", {"command": "echo hi"})]]) as model:
        response = ask(api, model, [{"role": "user", "content": "Go."}])
    forms = [response]
    if isinstance(api, OpenAIChat):
        forms += [response.choices[0], response.choices[0].message, response.choices[0].message.tool_calls]
    else:
        forms.append(response.output if isinstance(api, OpenAIResponses) else response.content)
    forms.append(forms[-1][-1])
    forms += [[each.model_dump() for each in form] if isinstance(form, list) else form.model_dump() for form in forms]
    first, *others = map(api.run, forms)
    assert [result.output for result in first.results] == ["hi\n"]
    assert all(replies == first for replies in others)


@pytest.mark.parametrize("wrong", [None, "text", 3, {"id": "x"}, iter([])])
def test_what_is_no_response_raises_and_does_not_pass_for_a_last_turn(api, wrong):
    with pytest.raises(TypeError, match="Expected a"):
        api.run(wrong)


@pytest.mark.parametrize(("kind", "other"), [(a, b) for a in APIS for b in APIS if a is not b])
def test_a_response_of_another_api_raises(kind, other, box):
    with pytest.raises(TypeError, match="Expected a"):
        kind(box).run(SPELL[other]([ToolCall("list_directory")], "m"))


def test_a_call_that_the_token_limit_cut_off_does_not_run(box, workspace):
    calls = [ToolCall("write_file", {"path": name, "content": "def ma"}) for name in ("whole", "half")]
    message = scripted.messages(calls, "m") | {"stop_reason": "max_tokens"}
    response = scripted.responses(calls, "m")
    response["output"][1]["status"] = "incomplete"
    completion = scripted.chat([calls[0], ToolCall("list_directory", "")], "m")
    completion["choices"][0]["finish_reason"] = "length"
    for kind, cut in zip(APIS, (completion, response, message), strict=True):
        replies = kind(box).run(cut)
        assert [result.status for result in replies.results] == ["ok", "error"]
        assert "cut off" in replies.results[1].output
    assert os.listdir(workspace) == ["whole"]


def test_options_reach_the_pipeline_and_a_pending_result_gives_its_id(api, workspace):
    response = SPELL[type(api)]([ToolCall("write_file", {"path": "a", "content": "a"})], "m")
    [result] = api.run(response, approver=defer).results
    assert result.status == "pending" and api.box.resume(result.id).status == "pending"
    assert not (workspace / "a").exists()


@pytest.mark.parametrize("kind", APIS)
def test_an_async_sandbox_gives_the_same_messages(kind, box, workspace):
    (workspace / "a.txt").write_text("a\n")
    calls = [ToolCall("bash", {"command": "cat a.txt"}), ToolCall("grep", {"pattern": "a"})]
    responses = [SPELL[kind](turn, "m") for turn in (calls, calls[:1], ["Done."])]

    async def main():
        async with AsyncSandbox(workspace, backend="bubblewrap") as other:
            return [await kind(other).run(response) for response in responses]

    replies = asyncio.run(main())
    assert replies == list(map(kind(box).run, responses))
    assert [len(each.results) for each in replies] == [2, 1, 0]
