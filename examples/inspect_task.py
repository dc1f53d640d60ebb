"""An Inspect AI evaluation whose samples run in the sandbox.

python examples/inspect_task.py                            offline, with Inspect's mock model
inspect eval examples/inspect_task.py --model PROVIDER/MODEL
"""

import tempfile

from inspect_ai import Task, eval, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, python
from inspect_ai.util import sandbox


@scorer(metrics=[accuracy()])
def answer_file():
    async def score(state, target):
        try:
            answer = (await sandbox().read_file("answer.txt")).strip()
        except FileNotFoundError:
            return Score(value=INCORRECT, explanation="There is no answer.txt.")
        return Score(value=CORRECT if answer == target.text else INCORRECT, answer=answer)

    return score


@task
def add_up():
    question = "Add up the numbers in numbers.txt, and write the sum to answer.txt."
    return Task(
        dataset=[
            Sample(question, target="6", files={"numbers.txt": "1\n2\n3\n"}),
            Sample(question, target="5050", setup="seq 100 > numbers.txt"),
        ],
        solver=[use_tools(bash(timeout=60), python(timeout=60)), generate()],
        scorer=answer_file(),
        sandbox="sandbox",
    )


def pretend(messages, tools, tool_choice, config):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", "Done.")
    else:
        code = "print(sum(map(int, open('numbers.txt'))), file=open('answer.txt', 'w'))"
        output = ModelOutput.for_tool_call("mockllm", "python", {"code": code})
    output.usage = ModelUsage()  # Or Inspect downloads a tokenizer, to count it.
    return output


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as logs:
        [log] = eval(add_up(), model=get_model("mockllm/model", custom_outputs=pretend), log_dir=logs, display="none")
    if log.error:
        raise SystemExit(log.error.message)
    print("accuracy:", log.results.scores[0].metrics["accuracy"].value)
