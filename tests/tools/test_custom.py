from sandbox import Sandbox, tool


def test_a_result_that_json_cannot_hold_is_the_tools_failure_and_not_the_sandboxs(workspace):
    @tool(read_only=True)
    def circular():
        rows = []
        rows.append(rows)
        return rows

    with Sandbox(workspace, tools=[circular]) as box:
        result = box.call("circular", {})
    assert (result.status, result.fault) == ("error", False)
    assert result.output.startswith("circular failed: ValueError")
