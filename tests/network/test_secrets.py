import os

from tests.backends import on_each_backend
from tests.network.servers import marker

TOKEN = marker()
GIVES = "allow: [{bash: sh job.sh, with: {env: [TOKEN], files: [.env]}}]"


def assert_not_stored(state, *secrets):
    files = [path for path in state.rglob("*") if path.is_file() and os.access(path, os.R_OK)]
    assert any(b"job.sh" in path.read_bytes() for path in files)
    assert not [path for path in files for secret in secrets if secret.encode() in path.read_bytes()]


@on_each_backend
def test_a_command_gets_its_secrets_and_neither_the_model_nor_the_next_call_does(open_box, workspace, private_state):
    password = marker()
    (workspace / ".env").write_text(f"PASSWORD={password}\nDEBUG=true\nHOST=localhost\n")
    (workspace / "job.sh").write_text('echo "$TOKEN" ${#TOKEN}; cat .env >&2; echo "$TOKEN" > ~/token')
    box = open_box(GIVES, TOKEN=TOKEN)
    result = box.bash("sh job.sh")
    assert result.stdout == f"[masked: TOKEN] {len(TOKEN)}\n"
    assert result.stderr == "PASSWORD=[masked: PASSWORD]\nDEBUG=true\nHOST=localhost\n"
    assert box.asked == []
    seen = repr(result) + box.look_around()
    assert TOKEN not in seen and password not in seen
    box.close()
    assert_not_stored(private_state, TOKEN, password)


def test_a_secret_is_masked_across_chunks_and_cuts(open_box, workspace, private_state):
    halves = 'printf %.9s "$TOKEN"; sleep 0.2; echo "${TOKEN#?????????}"'
    (workspace / "job.sh").write_text(f'{halves}; yes "$TOKEN" | head -n 9000; printf end')
    chunks = []
    box = open_box(GIVES, TOKEN=TOKEN)
    result = box.call("bash", {"command": "sh job.sh"}, on_output=lambda name, text: chunks.append(text))
    assert "".join(chunks) == "[masked: TOKEN]\n" * 9001 + "end"
    assert [line for line in set(result.stdout.splitlines()) if "cut here" not in line and len(line) > 3] == [
        "[masked: TOKEN]"
    ]
    assert "cut here" in result.stdout and result.data["stdout_file"] is None
    box.close()
    assert_not_stored(private_state, TOKEN)


def test_a_callback_that_wants_the_exact_bytes_gets_them_round_the_masks(open_box, workspace):
    def show(name, text):
        chunks.append(text)

    chunks, show.errors = [], "surrogateescape"
    (workspace / "job.sh").write_text(r'printf "\377$TOKEN\376"')
    open_box(GIVES, TOKEN=TOKEN).call("bash", {"command": "sh job.sh"}, on_output=show)
    assert os.fsencode("".join(chunks)) == b"\xff[masked: TOKEN]\xfe"


def test_a_jobs_output_is_masked_across_readings(open_box, workspace):
    wait = "until [ -e go ]; do sleep 0.05; done"
    (workspace / "job.sh").write_text(f'printf "one %.9s" "$TOKEN"; {wait}; echo "${{TOKEN#?????????}}" two')
    box = open_box(GIVES, TOKEN=TOKEN)
    for command, background in (("sh job.sh", True), ("sh job.sh &", False)):
        first = box.bash(command, background=background)
        job = first.data["job"]
        results = [first] if "one " in first.stdout else box.read_until(job, "one ")
        (workspace / "go").touch()
        text = "".join(result.stdout for result in results + box.read_until(job, "two\n"))
        assert text.replace("[masked: TOKEN]" * 2, "[masked: TOKEN]") == "one [masked: TOKEN] two\n"
        (workspace / "go").unlink()


def test_each_call_takes_its_values_from_its_own_caller(open_box):
    box = open_box("allow: [{bash: printenv TOKEN, with: {env: [TOKEN]}}]")
    given = box.call("bash", {"command": "printenv TOKEN"}, environ={"TOKEN": TOKEN})
    assert (given.stdout, given.lane) == ("[masked: TOKEN]\n", "read")
    assert "has not set" in box.bash("printenv TOKEN").output


def test_a_file_that_a_person_agreed_to_show_is_not_masked(open_box, workspace):
    (workspace / "plans.txt").write_text(TOKEN)
    box = open_box("ask: [{read: plans.txt}]")
    assert (box.bash("cat plans.txt").stdout, len(box.asked)) == (TOKEN, 1)
