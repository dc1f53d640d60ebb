"""The shell's memory and a job's terminal, through a real client."""

import pytest

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def test_a_variable_carries_over_into_a_repl_that_can_be_driven(connect, person):
    person.answers = ["once", "once"]
    async with connect(person=person) as client:
        await client.call_tool("bash", {"command": "export STAGE=test"})
        await client.call_tool("bash", {"command": "python3 -qi", "background": True, "tty": True})
        await client.call_tool("job_output", {"job": "1", "wait": 30})
        typed = {"job": "1", "text": "import os; os.environ['STAGE']\n", "wait": 30}
        assert "'test'" in (await client.call_tool("job_input", typed)).content[0].text
    assert "export STAGE=test" in person.forms[0].message
