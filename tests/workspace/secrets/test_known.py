import base64
import fnmatch
import os
from contextlib import suppress
from pathlib import Path

import pytest

from sandbox.approval import Answer
from sandbox.workspace.git import Git
from sandbox.workspace.secrets import known
from tests.lanes.network.servers import GitOverHttp, marker
from tests.support import on_each_backend, on_host

TOKEN = marker()
GIVES = "allow: [{bash: sh job.sh, with: {env: [TOKEN], files: [.env]}}]"


def stored_in(state, pattern="*"):
    """The content of the matching files. Views are removed in the background, so a file may vanish meanwhile."""
    contents = []
    for folder, _, names in os.walk(state):
        for path in fnmatch.filter((f"{folder}/{name}" for name in names), pattern):
            with suppress(FileNotFoundError, PermissionError):
                if os.path.isfile(path):
                    contents.append(Path(path).read_bytes())
    return b"".join(contents)


def assert_not_stored(state, *secrets):
    stored = stored_in(state)
    assert b"job.sh" in stored
    assert not [secret for secret in secrets if secret.encode() in stored]


@on_each_backend
def test_a_command_gets_its_secrets_and_neither_the_model_nor_the_next_call_does(proxied_box, workspace, private_state):
    password = marker()
    (workspace / ".env").write_text(f"PASSWORD={password}\nDEBUG=true\nHOST=localhost\n")
    (workspace / "job.sh").write_text('echo "$TOKEN" ${#TOKEN}; cat .env >&2; echo "$TOKEN" > ~/token')
    box = proxied_box(GIVES, TOKEN=TOKEN)
    result = box.bash("sh job.sh")
    assert result.stdout == f"[masked: TOKEN] {len(TOKEN)}\n"
    assert result.stderr == "PASSWORD=[masked: PASSWORD]\nDEBUG=true\nHOST=localhost\n"
    assert box.asked == []
    seen = repr(result) + box.look_around()
    assert TOKEN not in seen and password not in seen
    box.close()
    assert_not_stored(private_state, TOKEN, password)


def test_a_secret_is_masked_across_chunks_and_cuts(proxied_box, workspace, private_state):
    halves = 'printf %.9s "$TOKEN"; sleep 0.2; echo "${TOKEN#?????????}"'
    (workspace / "job.sh").write_text(f'{halves}; yes "$TOKEN" | head -n 9000; printf end')
    chunks = []
    box = proxied_box(GIVES, TOKEN=TOKEN)
    result = box.call("bash", {"command": "sh job.sh"}, on_output=lambda name, text: chunks.append(text))
    assert "".join(chunks) == "[masked: TOKEN]\n" * 9001 + "end"
    assert [line for line in set(result.stdout.splitlines()) if "cut here" not in line and len(line) > 3] == [
        "[masked: TOKEN]"
    ]
    assert "cut here" in result.stdout and result.data["stdout_file"] is None
    box.close()
    assert_not_stored(private_state, TOKEN)


def test_a_callback_that_wants_the_exact_bytes_gets_them_round_the_masks(proxied_box, workspace):
    chunks = []
    (workspace / "job.sh").write_text(r'printf "\377$TOKEN\376"')
    proxied_box(GIVES, TOKEN=TOKEN).call(
        "bash", {"command": "sh job.sh"}, on_output=lambda _, text: chunks.append(text), exact_output=True
    )
    assert os.fsencode("".join(chunks)) == b"\xff[masked: TOKEN]\xfe"


def test_a_jobs_output_is_masked_across_readings(proxied_box, workspace):
    wait = "until [ -e go ]; do sleep 0.05; done"
    (workspace / "job.sh").write_text(f'printf "one %.9s" "$TOKEN"; {wait}; echo "${{TOKEN#?????????}}" two')
    box = proxied_box(GIVES, TOKEN=TOKEN)
    for command, background in (("sh job.sh", True), ("sh job.sh &", False)):
        first = box.bash(command, background=background)
        job = first.data["job"]
        results = [first] if "one " in first.stdout else box.read_until(job, "one ")
        (workspace / "go").touch()
        text = "".join(result.stdout for result in results + box.read_until(job, "two\n"))
        assert text.replace("[masked: TOKEN]" * 2, "[masked: TOKEN]") == "one [masked: TOKEN] two\n"
        (workspace / "go").unlink()


def test_each_call_takes_its_values_from_its_own_caller(proxied_box):
    box = proxied_box("allow: [{bash: printenv TOKEN, with: {env: [TOKEN]}}]")
    given = box.call("bash", {"command": "printenv TOKEN"}, environ={"TOKEN": TOKEN})
    assert (given.stdout, given.lane) == ("[masked: TOKEN]\n", "read")
    assert "has not set" in box.bash("printenv TOKEN").output


def test_a_file_that_a_person_agreed_to_show_is_not_masked(proxied_box, workspace):
    (workspace / "plans.txt").write_text(TOKEN)
    box = proxied_box("ask: [{read: plans.txt}]")
    assert (box.bash("cat plans.txt").stdout, len(box.asked)) == (TOKEN, 1)


def everything_said_about(box, name):
    """What the tools say of a file, with the live output and a job's."""
    chunks = []
    results = [
        box.call("bash", {"command": f"cat {name}"}, on_output=lambda stream, text: chunks.append(text)),
        box.call("read_file", {"path": name}),
        box.call("read_file", {"path": name, "search": "using"}),
        box.call("grep", {"pattern": "using", "path": name}),
        box.call("edit_file", {"path": name, "old_string": "using", "new_string": "with"}),
        box.bash(f"sed -i s/with/using/ {name}"),
        *box.read_until(box.bash(f"cat {name}", background=True).data["job"], "\n"),
    ]
    assert all("[masked: TOKEN]" in repr(result) for result in results[:6])
    assert "".join(chunks) == "using [masked: TOKEN]\n"
    return repr([results, box.asked])


@on_each_backend
def test_a_given_value_is_masked_wherever_it_comes_back_also_in_a_later_sandbox(proxied_box, workspace, private_state):
    (workspace / "job.sh").write_text('echo "using $TOKEN" > debug.log')
    box = proxied_box(GIVES, TOKEN=TOKEN)
    box.bash("sh job.sh")
    assert TOKEN not in box.bash("cat debug.log").output
    box.close()
    assert_not_stored(private_state, TOKEN)
    later = proxied_box()
    assert TOKEN not in everything_said_about(later, "debug.log")
    later.bash(f"echo {TOKEN}")
    later.close()
    log = stored_in(private_state, "*/audit.db*")
    assert b"echo [masked: TOKEN]" in log and TOKEN.encode() not in log


def test_a_hidden_files_value_is_masked_in_a_copy_as_soon_as_it_is_saved(proxied_box, workspace):
    (workspace / ".env").write_text("APP_NAME=shop\nLOG_DIR=logs/app\n")
    (workspace / "copy.txt").write_text(f"using {TOKEN}\n")
    box = proxied_box()
    assert TOKEN in box.bash("cat copy.txt").output
    with open(workspace / ".env", "a") as file:
        file.write(f"TOKEN={TOKEN}\n")
    assert TOKEN not in everything_said_about(box, "copy.txt")
    assert box.bash("echo shop logs/app").output == "shop logs/app\n"


def test_a_pending_request_holds_no_secret(proxied_box, workspace, private_state):
    on_host(workspace, f"echo TOKEN={TOKEN} | tee .env > copy.txt")
    box = proxied_box()
    result = box.call("bash", {"command": "cat copy.txt; echo more >> copy.txt"}, approver=lambda _: Answer("later"))
    stored = stored_in(private_state, "*/pending/*")
    assert result.status == "pending" and b"[masked: TOKEN]" in stored and TOKEN.encode() not in stored


def test_the_values_of_an_example_file_are_no_secret(proxied_box, workspace):
    on_host(workspace, f"echo SECRET_KEY=only-for-development | tee .env > .env.example; echo TOKEN={TOKEN} >> .env")
    assert proxied_box().bash(f"cat .env.example; echo {TOKEN}").stdout == (
        "SECRET_KEY=only-for-development\n[masked: TOKEN]\n"
    )


def test_a_hidden_copy_of_a_tracked_fixture_does_not_mask_the_fixture(proxied_box, workspace):
    on_host(workspace, f"git init -q; echo KEY=fixture-value-1 > .env.test; echo KEY={TOKEN} > notes; git add .")
    on_host(workspace, "git commit -qm 1; cp .env.test .env; cp notes .env.local")
    assert proxied_box().bash("cat .env.test notes").stdout == "KEY=fixture-value-1\nKEY=[masked: KEY]\n"


def test_the_search_for_new_commits_does_not_walk_the_old_ones(proxied_box, workspace, monkeypatch):
    """A commit in the middle is taken away, so that a walk through the whole history takes the first for new."""
    commit = "GIT_COMMITTER_DATE=@$((1700000000 + i)) git commit -q --allow-empty -m $i"
    on_host(workspace, f"git init -q; for i in $(seq 30); do {commit}; done; git tag first HEAD~29; rm -r .git/logs")
    box, gone = proxied_box(), on_host(workspace, "git rev-parse HEAD~15").strip()
    box.bash("git status")
    on_host(workspace, f"echo A={TOKEN} > .env; git add .env; git commit -qm new; git rm -q .env")
    (workspace / ".git/objects" / gone[:2] / gone[2:]).unlink()
    inputs, run = {}, Git.run

    def recording(git, checkout, *words, **options):
        inputs[words[0]] = options.get("stdin")
        return run(git, checkout, *words, **options)

    monkeypatch.setattr(Git, "run", recording)
    assert box.bash("git show HEAD:.env").stdout == "A=[masked: A]\n"
    assert inputs["diff-tree"].decode() == on_host(workspace, "git rev-parse HEAD")


@on_each_backend
def test_a_hidden_name_that_only_git_holds_is_masked(proxied_box, workspace, private_state):
    old, stashed, late = marker(), marker(), marker()
    on_host(
        workspace, f"git init -q; echo A={old} > .env; echo B=fixture-value-1 > .env.test; git add .; git commit -qm 1"
    )
    on_host(workspace, "git rm -q .env; echo C=1 >> .env.test; git commit -qam 2")
    on_host(workspace, f"mkdir app; echo {stashed} > app/.env.local; git stash -qu")
    box = proxied_box()
    shown = box.bash("git show HEAD~:.env HEAD~:.env.test 'stash^3:app/.env.local'").stdout
    assert shown == "A=[masked: A]\nB=fixture-value-1\n[masked: .env.local]\n"
    on_host(workspace, f"echo D={late} >> .env.test; git stash -q")
    assert "+D=[masked: D]" in box.bash("git stash show -p").stdout
    on_host(workspace, "git show HEAD~:.env > out.txt")
    assert proxied_box().call("read_file", {"path": "out.txt"}).data["content"] == "A=[masked: A]\n"


def test_many_or_huge_hidden_files_refuse_no_call(proxied_box, workspace, monkeypatch):
    monkeypatch.setattr(known, "MAX_VALUES", 50)
    (workspace / ".aws").mkdir()
    for number in range(200):
        (workspace / f".aws/{number}").write_text(marker())
    (workspace / "huge.key").write_text("x " * known.MAX_TEXT)
    on_host(workspace, f"mkdir -p a/b; echo TOKEN={TOKEN} > a/b/.env")
    assert proxied_box().bash(f"echo {TOKEN}").stdout == "[masked: TOKEN]\n"


def test_files_that_are_hidden_with_their_crowded_folder_are_masked_too(proxied_box, workspace):
    (workspace / "keys").mkdir()
    for number in range(2000):
        (workspace / f"keys/{number}.key").write_text(f"{TOKEN}-{number:04}")
    assert proxied_box().bash(f"echo {TOKEN}-1999").stdout == "[masked: 1999.key]\n"


def test_a_command_is_not_given_more_than_can_be_masked(proxied_box, workspace):
    (workspace / ".env").write_text("x " * known.MAX_TEXT)
    assert "too much to mask" in proxied_box(GIVES).bash("sh job.sh").output


MASKED = "key = [masked: TOKEN]\nport = 2\n"


@pytest.mark.parametrize(
    ("tool", "args"),
    [
        ("write_file", {"path": "app.ini", "content": MASKED}),
        (
            "write_file",
            {"path": "app.ini", "content": base64.b64encode(MASKED.encode()).decode(), "encoding": "base64"},
        ),
        ("edit_file", {"path": "app.ini", "edits": [{"old_string": "port = 1\n", "new_string": MASKED}]}),
        ("bash", {"command": f"cat > app.ini <<'EOF'\n{MASKED}EOF"}),
        ("bash", {"command": f"cat > /tmp/app.ini <<'EOF'\n{MASKED}EOF"}),
        ("bash", {"command": r"sed -i 's/key.*/key = \[masked: TOKEN\]/' app.ini", "direct": True}),
    ],
)
def test_a_mask_is_never_written(proxied_box, workspace, tool, args):
    on_host(workspace, f"echo TOKEN={TOKEN} > .env; printf 'key = {TOKEN}\\nport = 1\\n' > app.ini")
    box = proxied_box()
    result = box.call(tool, args)
    assert (result.status, box.asked) == ("error", []) and "stands for a secret" in result.output
    assert (workspace / "app.ini").read_text() == f"key = {TOKEN}\nport = 1\n"


def test_text_that_only_looks_like_a_mask_can_be_written_and_masks_can_be_searched_for(proxied_box, workspace):
    on_host(workspace, f"echo TOKEN={TOKEN} > .env")
    box = proxied_box()
    assert box.call("write_file", {"path": "notes.md", "content": "[masked: OTHER]"}).status == "ok"
    assert box.bash("grep -cF '[masked: TOKEN]' notes.md").stdout == "0\n"


def test_exact_bytes_are_whole_or_refused(proxied_box, workspace):
    on_host(workspace, f"echo TOKEN={TOKEN} | tee .env > copy.txt; echo plain > plain.txt")
    box = proxied_box()
    refused, given = (box.call("read_file", {"path": name, "encoding": "base64"}) for name in ("copy.txt", "plain.txt"))
    assert refused.status == "error" and "holds a secret" in refused.output and "content" not in refused.data
    assert base64.b64decode(given.data["content"]) == b"plain\n"


@on_each_backend
def test_no_lane_has_the_credentials_in_gits_configuration(proxied_box, workspace):
    on_host(
        workspace, f"git init -q; git init -q inner; git -C inner remote add origin https://me:{TOKEN}@example.com/i"
    )
    on_host(workspace, f"git init -q --bare .git/modules/m; git config -f .git/modules/m/config a.token {TOKEN}")
    on_host(
        workspace, f"git config include.path more; git config -f .git/more http.extraheader 'Authorization: {TOKEN}'"
    )
    (workspace / "look.sh").write_text("cat .git/config .git/more inner/.git/config .git/modules/m/config | tr -d -")
    box = proxied_box()
    for add in ("true", f"git remote add origin https://me:{TOKEN}@example.com/r", "git config a.b c"):
        on_host(workspace, add)
        read = box.bash("cat .git/config .git/more inner/.git/config .git/modules/m/config")
        for result in (read, box.bash("sh look.sh"), box.bash("sh look.sh", direct=True), box.online("sh look.sh")):
            assert "https://example.com/i" in result.stdout
            assert "[masked" not in result.stdout and TOKEN.replace("-", "") not in result.stdout
    assert box.bash("git config a.b").stdout == "c\n"
    edit = box.call("edit_file", {"path": ".git/config", "old_string": "b = c", "new_string": "b = d"})
    assert "git config" in edit.output and edit.status == "error"


@on_each_backend
@pytest.mark.parametrize("place", ["url", "insteadOf", "extraheader"])
def test_an_approved_push_uses_the_credential_and_keeps_it(proxied_box, serve, workspace, tmp_path, place):
    server = serve(GitOverHttp)
    server.root, server.login = tmp_path, base64.b64encode(f"me:{TOKEN}".encode()).decode()
    plain, secret = f"http://git.test:{server.port}/", f"http://me:{TOKEN}@git.test:{server.port}/"
    on_host(workspace, f"git init -q --bare {tmp_path}/r.git; git init -qb main; git commit -q --allow-empty -m 1")
    on_host(workspace, f"git remote add origin {secret if place == 'url' else plain}r.git")
    setting = {"url": "a.b c", "insteadOf": f"url.{secret}.insteadOf {plain}"}
    on_host(workspace, "git config " + setting.get(place, f"http.extraheader 'Authorization: Basic {server.login}'"))
    before = (workspace / ".git/config").read_text()
    box = proxied_box("allow: [{host: git.test}, {bash: git fetch}, {bash: sh other.sh}]")
    commands = ("git push origin main", "git push -u origin main; git config -l", "git config c.d e", "git fetch")
    results = [box.bash(command) for command in commands]
    assert [result.status for result in results] == ["ok"] * 4, results
    assert TOKEN not in repr(results) and server.login not in repr(results) and "[masked" in results[1].stdout
    assert on_host(tmp_path / "r.git", "git rev-parse main") == on_host(workspace, "git rev-parse main")
    after = (workspace / ".git/config").read_text()
    assert after.startswith(before) and "merge = refs/heads/main" in after and len(box.asked) == 3
    assert box.check("bash", {"command": "git fetch; sh other.sh"}).action == "ask"
    (workspace / "other.sh").write_text("git ls-remote origin")
    assert "with: {files: [.git/config]}" in box.online("sh other.sh").output


def test_a_worktree_has_its_main_repositorys_configuration_without_credentials(proxied_box, workspace, tmp_path):
    on_host(tmp_path, f"git init -q main; cd main; git commit -q --allow-empty -m 1; git worktree add -q {workspace}")
    on_host(workspace, f"git remote add origin https://me:{TOKEN}@example.com/r")
    assert proxied_box().bash("git remote get-url origin").stdout == "https://example.com/r\n"


def test_a_secret_that_is_not_utf_8_is_masked_where_a_tool_spells_its_bytes(proxied_box, workspace):
    secret = "Qz7Wk2Xv9äJp4Rm8Tn3".encode("latin-1")
    (workspace / ".env").write_bytes(b"PASSWORD=" + secret + b"\n")
    (workspace / "app.log").write_bytes(b"using " + secret + b"\n")
    box = proxied_box("allow: [{edit: app.log}]")
    for tool, args in (
        ("read_file", {"path": "app.log"}),
        ("grep", {"pattern": "using"}),
        ("edit_file", {"path": "app.log", "old_string": "using it", "new_string": "with"}),
        ("edit_file", {"path": "app.log", "old_string": "using", "new_string": "with"}),
    ):
        result = box.call(tool, args)
        assert "Qz7Wk2Xv9" not in repr(result), tool
    assert "with [masked: PASSWORD]" in result.output
    assert (workspace / "app.log").read_bytes() == b"with " + secret + b"\n"
