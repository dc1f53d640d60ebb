import pytest

from sandbox import Sandbox
from sandbox.integrations.anthropic import AnthropicMessages
from sandbox.integrations.prompt import system_prompt
from sandbox.policy import PolicySource


@pytest.mark.parametrize(
    ("policy", "said", "unsaid"),
    [
        ("default", ["on a preview", "direct=true", "pending"], []),
        ("ci", ["on a preview"], ["pending", "the user, so"]),
        ("auto", ["on the real workspace", "network=true", "pending"], ["preview", "direct=true"]),
        ("evaluation", ["on the real workspace"], ["preview", "pending"]),
        ("read-only", ["is denied"], ["preview", "network=true"]),
        ("task", ["as root", "proxy"], ["preview", "offline", "network=true", "pending"]),
    ],
)
def test_the_prompt_follows_the_policy(workspace, policy, said, unsaid):
    prompt = system_prompt(PolicySource(workspace, policy).current())
    assert [words for words in (*said, *unsaid) if words in prompt] == said


def test_an_adapter_gives_the_prompt_of_its_own_sandbox(workspace):
    with Sandbox(workspace, "auto") as box:
        assert AnthropicMessages(box).system_prompt == system_prompt(box.policy) != system_prompt()
