"""An Inspect evaluation on the cluster, during which node 2 loses its power. A test and a benchmark run it."""

import asyncio
import json
import os
import socket
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

from inspect_ai import Task, eval_async
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import tool
from inspect_ai.util import sandbox

from sandbox.integrations.evaluation.sandbox_placement import SERVER, TOKEN
from sandbox.integrations.inspect_ai import Environment
from tests.fleet.clusters import ON_NODE_1
from tests.images import busybox
from tests.support import until

IN_FLIGHT = "touch /began && sleep 600"


@dataclass
class Run:
    """All but `seconds` are by sample."""

    sandboxes: dict[int, str] = field(default_factory=dict)
    nodes: dict[int, int] = field(default_factory=dict)
    scores: dict[int, str] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)
    cut_off: int | None = None
    """The one that was in the middle of a command when its node died."""
    seconds: float = 0

    @property
    def scored_by_node(self):
        return Counter(self.nodes[id] for id in self.scores)


def pretend(messages, tools, tool_choice, config):
    """A model that runs its prompt as a command."""
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", "Done.")
    else:
        output = ModelOutput.for_tool_call("mockllm", "sh", {"command": messages[0].text})
    output.usage = ModelUsage()  # Or Inspect downloads a tokenizer, to count it.
    return output


@tool
def sh():
    async def execute(command: str):
        """Run a command. The image is too small to have the bash that Inspect's own tool needs.

        Args:
            command: Its text.
        """
        return (await sandbox().exec(["sh", "-c", command])).stdout

    return execute


@scorer(metrics=[accuracy()])
def answer_file():
    async def score(state, target):
        return Score(value=CORRECT if await sandbox().read_file("/answer") == f"{target.text}\n" else INCORRECT)

    return score


@solver
def power_cut(release, run, after, until_the_end):
    """Notes each sample's node. Once `after` have begun, the next on node 2 has that node killed under a command."""

    async def kill_when_it_has_begun(box):
        while (await box.call("bash", {"command": "test -e /began"})).status != "ok":
            await asyncio.sleep(0.1)
        await asyncio.to_thread(until_the_end.enter_context, release.cluster.killed(2))

    async def solve(state, generate):
        id, box = state.sample_id, sandbox().as_type(Environment).box
        run.sandboxes[id], run.nodes[id] = box.id, await asyncio.to_thread(release.node_of, box)
        if len(run.nodes) > after and run.nodes[id] == 2 and run.cut_off is None:
            run.cut_off, state.user_prompt.text = id, IN_FLIGHT
            killing = asyncio.create_task(kill_when_it_has_begun(box))
            try:
                return await generate(state)
            finally:
                await killing
        return state

    return solve


def only_loopback(host, *more, look_up=socket.getaddrinfo, **options):
    assert host == "127.0.0.1", f"It looked up {host}."
    return look_up(host, *more, **options)


@contextmanager
def release_for_samples(cluster, warm):
    """One of its own, since a gateway that has seen node 2 die keeps sandboxes away from it for a while."""
    until(lambda: not cluster.kubectl("get", "node/node2", "--output=jsonpath={.spec.taints}"), timeout=150)
    images = [{"name": cluster.pack(busybox()), "warm": warm}]
    with cluster.release(policies=["task"], warm=0, images=images, gateway=ON_NODE_1) as release:
        yield release


async def run_samples(release, folder, count, at_once, kill_after):
    """The task has only a compose file, and the environment the release's address and a token."""
    image = release.values["images"][0]["name"]
    (compose := folder / "compose.yaml").write_text(json.dumps({"services": {"default": {"image": image}}}))
    environ = {SERVER: release.url, TOKEN: release.tokens["agent"], "XDG_DATA_HOME": str(folder)}
    run, began = Run(), time.monotonic()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, environ))
        stack.enter_context(mock.patch("socket.getaddrinfo", only_loopback))
        # Appending shows a command that ran twice.
        samples = [Sample(f"echo $(({n} * {n})) >>/answer", target=str(n * n), id=n) for n in range(1, count + 1)]
        steps = [use_tools(sh()), power_cut(release, run, kill_after, stack), generate()]
        task = Task(samples, solver=steps, scorer=answer_file(), sandbox=("sandbox", str(compose)), name="squares")
        model = get_model("mockllm/model", custom_outputs=pretend)
        [log] = await eval_async(task, model, log_dir=str(folder), max_sandboxes=at_once, fail_on_error=False)
        run.seconds = time.monotonic() - began
    assert log.status == "success", log.error
    for sample in log.samples:
        if sample.error:
            run.faults[sample.id] = sample.error.message
        else:
            run.scores[sample.id] = sample.scores["answer_file"].value
    return run


def check(run, release, count):
    """Every sample is right or has a clear fault, only the dead node's have faults, and all is on record."""
    assert sorted([*run.scores, *run.faults]) == list(range(1, count + 1))
    assert set(run.scores.values()) == {CORRECT} and set(run.nodes.values()) == {1, 2}
    assert run.cut_off in run.faults
    for id, fault in run.faults.items():
        assert fault.startswith("SandboxLostError") and run.nodes.get(id, 2) == 2, (id, fault)
    release.in_gateway("sandbox", "audit", "verify", "--all")
    with release.client() as client:
        assert not {info.id for info in client.sandboxes()} & set(run.sandboxes.values())
        for id in (*run.scores, run.cut_off):
            command = IN_FLIGHT if id == run.cut_off else f"{id} * {id}"
            calls = client.audit(sandbox=run.sandboxes[id], limit=1000)
            assert sum(command in call["args"].get("command", "") for call in calls) == 1, (id, calls)
