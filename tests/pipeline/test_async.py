import asyncio
import subprocess
import sys
import threading

import pytest

from sandbox import AsyncSandbox, tool


def test_async_approvers_and_tools_run_on_the_callers_loop(workspace):
    threads = []

    async def approve(request):
        threads.append(threading.get_ident())
        return True

    @tool
    async def notify(text: str):
        threads.append(threading.get_ident())
        return text.upper()

    async def main():
        async with AsyncSandbox(workspace, approver=approve, backend="bubblewrap", tools=[notify]) as box:
            assert (await box.check("notify", {"text": "hi"})).action == "ask"
            return await box.call_many([("notify", {"text": "hi"}), ("bash", {"command": "echo ho"})])

    assert [result.output for result in asyncio.run(main())] == ["HI", "ho\n"]
    assert threads == [threading.get_ident()] * 2


def test_cancelling_a_call_stops_its_command(workspace, backend):
    async def main():
        started, loop = asyncio.Event(), asyncio.get_running_loop()
        async with AsyncSandbox(workspace, approver=lambda request: True, backend=backend) as box:
            args = {"command": "echo started; sleep 170; touch late", "direct": True, "timeout": 175}
            call = asyncio.create_task(
                box.call("bash", args, on_output=lambda *_: loop.call_soon_threadsafe(started.set))
            )
            await started.wait()
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call
            return await box.call("bash", {"command": "ls; pgrep -x sleep", "direct": True})

    assert asyncio.run(main()).stdout == ""


FORKING = """
import asyncio, multiprocessing, sys
from sandbox import AsyncSandbox

async def greet(word):
    async with AsyncSandbox(sys.argv[1], backend="bubblewrap") as box:
        return (await box.call("bash", {"command": f"echo {word}"})).stdout

def work(word):
    return asyncio.run(greet(word))

print(work("parent"), end="")
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(work, ["child"]).get(30), end="")
"""


def test_a_forked_worker_can_make_a_sandbox_of_its_own(workspace):
    done = subprocess.run([sys.executable, "-c", FORKING, workspace], capture_output=True, text=True)
    assert done.stdout == "parent\nchild\n", done.stderr
