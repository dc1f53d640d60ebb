import pytest

from tests.support import Person, bash


@pytest.mark.parametrize(
    ("command", "status", "output"),
    [
        ("true", "ok", "(no output)"),
        ("false", "error", "(no output)\n[exit code 1]"),
        ("printf out; echo err >&2; exit 124", "error", "out\n[stderr]\nerr\n[exit code 124]"),
        (r"printf 'a\377b'", "ok", "a\ufffdb"),
        ("cat; echo done", "ok", "done\n"),
    ],
)
def test_a_result_reads_plainly(open_box, command, status, output):
    result = bash(open_box(), command)
    assert (result.status, result.output) == (status, output)


def test_a_timeout_keeps_the_output_so_far(open_box, backend):
    result = bash(open_box(backend=backend), "echo started; sleep 30", timeout=1)
    assert (result.status, result.stdout, result.exit_code) == ("timeout", "started\n", None)
    assert "Timed out after 1 s" in result.output


def test_a_timeout_is_held_to_the_policys_most(open_box):
    result = bash(open_box(rules="limits: {timeout: 1s, max_timeout: 1s}\n"), "sleep 30", timeout=100)
    assert result.status == "timeout"
    assert "limits.max_timeout" in result.output


def test_long_output_keeps_head_and_tail_and_the_whole_can_be_searched(open_box, backend):
    box = open_box(backend=backend)
    result = bash(box, "seq 200000")
    assert result.output.startswith("1\n2\n")
    assert result.output.endswith("199999\n200000\n")
    file = result.data["stdout_file"]
    assert file.startswith("/tmp/")
    assert file in result.output
    assert "100000" in box.call("read_file", {"path": file, "offset": 100000, "limit": 1}).output
    assert ":123456:" in box.call("grep", {"pattern": "^123456$", "path": file}).output


@pytest.mark.parametrize("lead", ["", "a", "ab"])
def test_no_character_is_split_where_output_is_cut(open_box, lead):
    result = bash(open_box(), f"printf '{lead}'; printf '€%.0s' {{1..50000}}; printf '{lead}'")
    assert "cut here" in result.output
    assert "\ufffd" not in result.output


def test_a_job_is_listed_read_and_stopped(open_box, backend):
    you = Person(True)
    box = open_box(you, backend=backend)
    job = bash(box, "echo ready; sleep 100", background=True).data["job"]
    assert box.call("job_output", {"job": job, "wait": 30}).stdout == "ready\n"
    assert "(no new output)" in box.call("job_output", {"job": job}).output
    assert "running" in box.call("list_jobs").output
    assert box.call("stop_job", {"job": job}).data["running"] is False
    assert box.call("job_output", {"job": "nope"}).status == "error"
    assert len(you.asked) == 1
