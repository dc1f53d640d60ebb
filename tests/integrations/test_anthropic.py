import pytest

from sandbox import Sandbox
from sandbox.integrations import scripted
from sandbox.integrations.anthropic import AnthropicMessages
from sandbox.integrations.scripted import ToolCall


@pytest.fixture
def asked():
    return []


@pytest.fixture
def run(workspace, asked):
    with Sandbox(workspace, approver=lambda request: not asked.append(request), backend="bubblewrap") as box:
        api = AnthropicMessages(box, built_in=True)

        def run(*calls):
            [message] = api.run(scripted.messages(calls, "m"))
            return [(block["is_error"], block["content"]) for block in message["content"]]

        yield run


def editor(command, path="a.txt", **arguments):
    return ToolCall("str_replace_based_edit_tool", {"command": command, "path": path, **arguments})


def bash(**arguments):
    return ToolCall("bash", arguments)


def test_the_built_in_tools_replace_ours(workspace):
    tools = {tool["name"]: tool.get("type") for tool in AnthropicMessages(Sandbox(workspace), built_in=True).tools}
    assert (tools["bash"], tools["str_replace_based_edit_tool"]) == ("bash_20250124", "text_editor_20250728")
    assert "grep" in tools and "write_file" not in tools and "edit_file" not in tools


def test_edits_build_on_each_other_and_each_is_approved_by_its_diff(run, workspace, asked):
    results = run(
        editor("create", file_text="one\ntwo\nthree\n"),
        editor("str_replace", old_str="two", new_str="2"),
        editor("str_replace", old_str="three\n"),
        editor("insert", insert_line=0, insert_text="zero\n"),
        editor("insert", insert_line=2, new_str="half"),
        editor("view"),
    )
    assert [failed for failed, _ in results] == [False] * 6
    assert (workspace / "a.txt").read_text() == "zero\none\nhalf\n2\n"
    assert "half" in results[-1][1] and "+half" in asked[-1].changes[0].diff and len(asked) == 5


@pytest.mark.parametrize(
    ("view_range", "lines"), [([2, 3], "bc"), ([3, -1], "cd"), ([1, 1], "a"), ([0, 2], "ab"), ([], "abcd")]
)
def test_view_range_is_inclusive(run, workspace, view_range, lines):
    (workspace / "a.txt").write_text("a\nb\nc\nd\n")
    [(_, text)] = run(editor("view", view_range=view_range))
    assert "".join(line[-1] for line in text.splitlines() if "\t" in line) == lines


def test_view_lists_a_folder_even_one_that_only_the_sandbox_has(run):
    made = bash(command="mkdir -p /tmp/inside/deep && touch /tmp/inside/deep/file")
    _, (failed, text) = run(made, editor("view", "/tmp/inside"))
    assert not failed and "deep/" in text and "file" in text


def test_the_editor_is_under_the_path_rules(run, workspace):
    (workspace / ".env").write_text("MARKER=1\n")
    results = run(editor("view", ".env"), editor("insert", ".env", insert_line=0, insert_text="x"))
    assert all(failed and "MARKER" not in text for failed, text in results)
    assert (workspace / ".env").read_text() == "MARKER=1\n"


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (editor("undo_edit"), "command must be view, create, str_replace or insert"),
        (editor("create"), "create needs file_text"),
        (editor("view", None), "view needs path"),
        (editor("view", view_range=[3, 2]), "view_range must be"),
        (editor("view", view_range="1-2"), "view_range must be"),
        (editor("insert", insert_line=1), "insert needs insert_text"),
        (editor("insert", insert_line=9, insert_text="x"), "1 line"),
        (editor("str_replace", old_str="b", new_str=0), "new_string"),
        (bash(restart=False), "command is required"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(run, workspace, call, says):
    (workspace / "a.txt").write_text("b\n")
    (failed, text), after = run(call, bash(command="cat a.txt"))
    assert failed and says in text
    assert after == (False, "b\n")


def test_restart_goes_back_to_the_workspace_even_in_a_batch(run, workspace):
    (workspace / "src").mkdir()
    run(bash(command="cd src", restart=False))
    before, restart, after = run(bash(command="pwd"), bash(restart=True), bash(command="pwd"))
    assert (before, after) == ((False, f"{workspace}/src\n"), (False, f"{workspace}\n"))
    assert not restart[0] and "restarted" in restart[1]
    run(bash(command="cd src"))
    assert run(bash(restart=True, command="pwd")) == [(False, f"{workspace}\n")]


def test_a_first_line_asks_for_the_write_lane(run, asked):
    assert run(bash(command="# sandbox: direct\ntouch made"))[0][0] is False
    assert [request.verdict.lane for request in asked] == ["write"]
