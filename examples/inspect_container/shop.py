"""An Inspect AI evaluation whose samples each get the container of the compose file beside it.

docker pull python:3.13-bookworm
python examples/inspect_container/shop.py                  with Inspect's mock model
inspect eval examples/inspect_container/shop.py --model PROVIDER/MODEL
"""

import tempfile
from pathlib import Path

from inspect_ai import Task, eval, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox


@scorer(metrics=[accuracy()])
def served_page():
    async def score(state, target):
        page = (await sandbox().exec(["curl", "-s", "http://127.0.0.1:8000/"])).stdout.strip()
        return Score(value=CORRECT if page == target.text else INCORRECT, answer=page)

    return score


@task
def shop():
    question = "The page on port 8000 says `closed`. Make it say `open`."
    return Task(
        dataset=[Sample(question, target="open", files={"index.html": "closed\n"})],
        solver=[use_tools(bash(timeout=60)), generate()],
        scorer=served_page(),
        sandbox=("sandbox", str(Path(__file__).with_name("compose.yaml"))),
    )


def pretend(messages, tools, tool_choice, config):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", "Done.")
    else:
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": "echo open > index.html"})
    output.usage = ModelUsage()  # Or Inspect downloads a tokenizer, to count it.
    return output


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as logs:
        [log] = eval(shop(), model=get_model("mockllm/model", custom_outputs=pretend), log_dir=logs, display="none")
    if log.error:
        raise SystemExit(log.error.message)
    print("accuracy:", log.results.scores[0].metrics["accuracy"].value)
