import asyncio

import pytest
from deepagents import create_deep_agent
from langchain_openai import ChatOpenAI

from sandbox import AsyncSandbox, Sandbox, SetupError
from sandbox.integrations.deepagents import MAX_OUTPUT, SandboxBackend
from sandbox.integrations.scripted import ScriptedModel, ToolCall


@pytest.fixture
def asked():
    return []


@pytest.fixture
def ours(workspace, asked):
    """Its approver says yes to all but a change of keep.txt."""

    def approve(request):
        asked.append([change.path for change in request.changes])
        return "keep.txt" not in asked[-1]

    with Sandbox(workspace, approver=approve, backend="bubblewrap") as box:
        yield SandboxBackend(box)


def run_agent(backend, *script):
    with ScriptedModel([*script, "Done."]) as model:
        chat = ChatOpenAI(model="scripted", base_url=model.openai_url, api_key="none")
        create_deep_agent(chat, backend=backend, system_prompt=backend.system_prompt).invoke({"messages": "Go."})
        return model.results


def test_an_agents_tools_are_judged_and_recorded_by_their_paths(ours, workspace, asked, audit_entries):
    (workspace / ".env").write_text("MARKER=hidden\n")
    results = run_agent(
        ours,
        ToolCall("write_file", {"file_path": "src/app.py", "content": "MARKER = 1\n"}),
        ToolCall("edit_file", {"file_path": f"{workspace}/src/app.py", "old_string": "1", "new_string": "2"}),
        ToolCall("read_file", {"file_path": "/.env"}),
        ToolCall("grep", {"pattern": "MARKER", "output_mode": "content"}),
        ToolCall("glob", {"pattern": "*.py"}),
        ToolCall("ls", {"path": "/"}),
        ToolCall("execute", {"command": "cat src/app.py"}),
    )
    assert asked == [["src/app.py"]] * 2
    assert "is hidden" in results[2] and "MARKER=hidden" not in "".join(results)
    assert "MARKER = 2" in results[3] and f"{workspace}/src/app.py" in results[4] and f"{workspace}/src" in results[5]
    assert results[6].startswith("MARKER = 2\n")
    tools = ["write_file", "edit_file", "read_file", "grep", "glob", "list_directory", "bash"]
    assert [(entry.tool, entry.via) for entry in audit_entries(workspace)] == [(tool, "deepagents") for tool in tools]


def test_a_large_result_is_set_aside_in_scratch_with_no_prompt(ours, workspace, asked):
    results = run_agent(
        ours,
        ToolCall("execute", {"command": "seq 100000"}, id="big"),
        ToolCall("read_file", {"file_path": "/large_tool_results/big", "offset": 54320, "limit": 1}),
    )
    assert "/large_tool_results/big" in results[0] and "54321" in results[1]
    assert asked == [] and list(workspace.iterdir()) == []


def test_a_refusal_is_never_taken_for_success(ours, workspace):
    keep = workspace / "keep.txt"
    keep.write_text("mine\n")
    response = ours.execute("echo done; echo theirs > keep.txt")
    assert response.exit_code == 126 and response.output.startswith(
        "done\n[sandbox: The command's changes were dropped"
    )
    assert ours.execute("sudo true").exit_code == ours.execute("echo theirs > keep.txt; exit 3").exit_code == 126
    assert "Not approved" in ours.write(str(keep), "theirs").error
    assert "Not approved" in ours.edit(str(keep), "mine", "theirs").error
    assert "Not approved" in ours.delete(str(keep)).error
    assert ours.upload_files([(str(keep), b"theirs")])[0].error == "permission_denied"
    assert keep.read_text() == "mine\n"


def test_a_deletion_can_be_undone(ours, workspace):
    (workspace / "-old dir").mkdir()
    (workspace / "-old dir/a").write_text("a")
    assert ours.delete("/-old dir").path == f"{workspace}/-old dir" and list(workspace.iterdir()) == []
    ours.box.undo()
    assert (workspace / "-old dir/a").read_text() == "a"
    assert "No such file" in ours.delete("/missing").error


def test_a_timeout_and_a_cut_are_told(ours):
    late = ours.execute("echo start; sleep 60", timeout=1)
    assert late.exit_code == 124 and "Timed out" in late.output
    cut = ours.execute(f"head -c {MAX_OUTPUT + 1} /dev/zero | tr '\\0' x")
    assert cut.truncated and "cut here" in cut.output


def test_glob_follows_deepagents_rules_and_gives_absolute_paths(ours, workspace):
    for name in ("top.py", "src/a.py", "src/b1.py", ".ci/c.py", ".dot.py"):
        (workspace / name).parent.mkdir(exist_ok=True)
        (workspace / name).touch()

    def found(pattern, path=None):
        return [match["path"].replace(f"{workspace}/", "@") for match in ours.glob(pattern, path).matches]

    assert found("*.py") == ["@.ci/c.py", "@src/a.py", "@src/b1.py", "@top.py"]
    assert found("**/*.py") == ["@src/a.py", "@src/b1.py", "@top.py"]
    assert found("/*.py") == found(f"{workspace}/*.py") == ["@top.py"]
    assert found(".*") == ["@.dot.py"]
    assert found("b?.py", "/src") == found("src/b[0-9].py") == ["@src/b1.py"]
    assert "traversal" in ours.glob("../*").error
    assert "path" in ours.glob("*", "/\ud83d").error


def test_searches_and_listings_go_past_one_page(ours, workspace):
    for number in range(1500):
        (workspace / f"{number:04}{'x' * 80}.txt").write_text("needle\n" * 7 if number < 200 else "")
    assert len(ours.ls("/").entries) == len(ours.glob("*.txt").matches) == 1500
    for most, count, truncated in [(None, 1400, False), (1400, 1400, False), (10, 10, True)]:
        result = ours.grep("needle", max_count=most)
        assert (len(result.matches), result.truncated) == (count, truncated)


def test_long_lines_are_read_whole_in_the_files_encoding(ours, workspace):
    (workspace / "wide.txt").write_text(f"first\n{'é' * 5000}\nlast\n", encoding="utf-16")
    page = ours.read("/wide.txt", offset=1, limit=1)
    assert (page.file_data["content"], page.next_offset, page.total_lines) == ("é" * 5000, 2, 3)


def test_only_an_edit_that_matches_several_places_is_said_to(ours, workspace):
    (workspace / "a.txt").write_text("one one")
    assert ours.edit("/a.txt", "one", "two").error.startswith("The string appears multiple times.")
    assert "multiple times" not in ours.edit("/a.txt", "three", "two").error


def test_a_download_is_never_of_a_look_alike(ours, workspace):
    (workspace / "it’s.txt").write_text("other")
    assert ours.download_files([f"{workspace}/it's.txt"])[0].error == "file_not_found"


@pytest.mark.anyio
async def test_cancelling_stops_the_command(ours, workspace, audit_entries):
    running = asyncio.ensure_future(ours.aexecute("sleep 600", timeout=600))
    while not audit_entries(workspace):
        await asyncio.sleep(0.02)
    running.cancel()
    while audit_entries(workspace)[0].duration is None:
        await asyncio.sleep(0.02)
    assert "cancelled" in audit_entries(workspace)[0].output_excerpt


def test_an_async_sandbox_is_refused_by_name(workspace):
    with pytest.raises(SetupError, match="takes a Sandbox"):
        SandboxBackend(AsyncSandbox(workspace))


def test_a_projects_own_lib_comes_before_the_hosts(ours, workspace):
    for name in ("lib", "usr"):
        (workspace / name).mkdir()
    assert ours.write("/lib/a.rb", "1").path == f"{workspace}/lib/a.rb"
    assert [entry["path"] for entry in ours.ls("/lib").entries] == [f"{workspace}/lib/a.rb"]
    assert ours.read("/usr/bin").error.startswith("Cannot read /usr/bin: it is a directory")
