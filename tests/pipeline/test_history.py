"""Checkpoints, net diffs and rewinds, over what calls of every kind changed."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox import AsyncSandbox, Cancel, SandboxError
from sandbox.approval import Answer, Choice, Pending, defer
from tests.machine import ORDINARY_USER
from tests.support import Person, bash, git, on_each_backend, on_host, until
from tests.workspace.changes.overlays import snapshot, summary

PROJECT = """
git init -q -b main; mkdir -p src/deep; echo one > src/a; echo two > src/deep/b; echo '*.log' > .gitignore
git add .; git commit -qm first; git branch other; echo stashed >> src/a; git stash -q
echo staged > staged; git add staged; echo work >> src/deep/b; echo new > untracked; echo ignored > run.log
"""
GIT = "git -c user.name=agent -c user.email=agent@example.com"


def files(folder):
    return {path: facts for path, facts in snapshot(folder).items() if not path.startswith(".git")}


def repository(folder):
    git(folder, "fsck", "--no-dangling")
    asked = ("for-each-ref", "stash list", "ls-files -s", "symbolic-ref HEAD", "reflog --all", "status --porcelain")
    return [git(folder, *words.split()) for words in asked]


def direct(box, command, **arguments):
    result = bash(box, command, direct=True, **arguments)
    assert result.status == "ok", result.output
    return result


@on_each_backend
def test_a_command_on_the_real_workspace_has_a_diff_and_is_undone(open_box, workspace, backend, audit):
    on_host(workspace, PROJECT)
    before, box = (files(workspace), repository(workspace)), open_box(Person(True), backend=backend)
    result = direct(box, "git stash drop; git branch -D other; git reset --hard && git clean -fdx")
    assert result.applied and {"deleted untracked", "deleted run.log"} <= set(summary(result.changes))
    (record,) = audit("log", "--json").objects
    assert {change["path"]: change["diff"] for change in record["changes"]}["src/deep/b"].endswith("two\n-work\n")
    assert box.undo().status == "ok"
    assert (files(workspace), repository(workspace)) == before


@pytest.mark.parametrize(
    "command",
    [
        "rm -rf .git/objects/* .git/refs/* .git/index",
        "for f in $(find .git/objects -type f); do chmod +w $f; echo broken > $f; done",
        f"{GIT} commit -qam mine; git checkout -qb new; git reflog expire --expire=now --all; git gc -q --prune=now",
        "git mv src lib; mv lib/deep deep; ln -s deep src; echo more >> src/b",
        "chmod -R go= . 2>/dev/null; chmod 555 src; chmod 0 untracked",
        "ln src/a twin; echo through >> twin; truncate -s 2 untracked",
        "python3 -c \"import mmap; f = open('untracked', 'r+b'); mmap.mmap(f.fileno(), 0)[:1] = b'N'\"",
        "python3 -c \"import ctypes, os; ctypes.CDLL(None).prctl(4, 0); os.remove('untracked')\"",
        "python3 -c \"import ctypes; assert ctypes.CDLL(None).renameat2(-100, b'src', -100, b'staged', 2) == 0\"",
        "exec 3< untracked; echo reopened > /dev/fd/3; ln -s $PWD/run.log /tmp/l; echo linked > /tmp/l",
        "tar cf /tmp/t src; rm -r src; mkdir src; echo x > $'src/odd\\xff\\n'; tar xf /tmp/t; cp -a src copy",
        "echo 'x = 1' > m.py; python3 -c 'import m'",
    ],
)
def test_a_rewind_gives_back_the_tree_and_the_repository_and_can_be_undone(open_box, workspace, command):
    on_host(workspace, PROJECT)
    box = open_box(Person(True))
    before, mark = (files(workspace), repository(workspace)), box.checkpoint()
    direct(box, command + "; true")
    after = files(workspace)
    assert box.diff(since=mark.id)
    rewound = box.rewind(mark.id)
    assert (rewound.status, rewound.notes, box.diff(since=mark.id)) == ("ok", (), [])
    assert (files(workspace), repository(workspace)) == before
    assert box.undo().data == {"undone": rewound.id}
    assert files(workspace) == after


def test_modes_that_shut_an_ordinary_user_out_are_rewound(workspace):
    code = """if True:
        import sys
        from sandbox import Sandbox
        from tests.workspace.changes.overlays import sh, snapshot
        sh(sys.argv[1], "mkdir -p ro/sub d; echo 1 | tee a closed ro/f ro/sub/g d/f; chmod -R a-w ro; chmod 0 closed")
        with Sandbox(sys.argv[1], approver=lambda request: True, backend="bubblewrap") as box:
            for script in ("rm -f closed", "chmod -R u+w ro; rm -r ro", "echo 2 > a; echo 2 > d/f; chmod 0 a d"):
                before, mark = snapshot(sys.argv[1]), box.checkpoint()
                assert box.call("bash", {"command": script, "direct": True}).applied, script
                assert (box.rewind(mark.id).notes, snapshot(sys.argv[1])) == ((), before), script
    """
    run = subprocess.run([*ORDINARY_USER, sys.executable, "-c", code, workspace], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_git_is_rewound_where_its_folder_lies_outside_the_workspace(open_box, workspace):
    on_host(workspace.parent, f"mkdir main; cd main; {PROJECT}git worktree add -q {workspace} other")
    box = open_box(Person(True))
    before, mark = (files(workspace), repository(workspace)), box.checkpoint()
    direct(box, f"echo more >> src/a; {GIT} commit -qam mine; git checkout -qb new; git stash drop")
    assert box.rewind(mark.id).status == "ok"
    assert (files(workspace), repository(workspace)) == before


def test_the_diff_is_net_and_a_rewind_crosses_undos_and_rewinds(open_box, workspace):
    box = open_box(Person(True), run="task")
    box.call("write_file", {"path": "a", "content": "1\n"})
    first = box.checkpoint("first")
    box.undo()
    bash(box, "echo 2 > a; touch gone")
    direct(box, "echo 3 > a; rm gone")
    second = box.checkpoint()
    assert [(change.path, change.diff) for change in box.diff(since="first")] == [("a", "@@ -1 +1 @@\n-1\n+3\n")]
    for point, text in ((first, "1\n"), (second, "3\n"), (first, "1\n")):
        box.rewind(point.id)
        assert (workspace / "a").read_text() == text
    history = box.history()
    kinds = "checkpoint change checkpoint undo change change checkpoint rewind rewind rewind"
    assert [entry.kind for entry in history] == kinds.split()
    assert {entry.run for entry in history} == {"task"}
    assert (history[1].undone, history[4].summary) == (True, "echo 2 > a; touch gone")
    box.rewind(history[0].id)
    assert os.listdir(workspace) == []
    assert box.rewind("nope").status == "error"
    with pytest.raises(SandboxError, match="no checkpoint or call 'nope'"):
        box.diff(since="nope")


def test_a_rewind_keeps_what_the_user_changed_and_both_versions_of_a_shared_file(open_box, workspace):
    on_host(workspace, "echo old | tee ours theirs_last ours_last mine theirs_first")
    box = open_box(Person(True))
    mark = box.checkpoint()
    direct(box, "echo agent | tee ours theirs_last ours_last; mkdir new; touch new/ours")
    on_host(workspace, "echo user | tee -a theirs_last ours_last mine new/mine theirs_first")
    direct(box, "echo again | tee ours_last theirs_first")
    shared = {change.path for change in box.diff(since=mark.id) if "outside the sandbox" in change.detail}
    rewound = box.rewind(mark.id)
    assert {path: facts[2] for path, facts in snapshot(workspace).items() if facts[0] == "file"} == {
        "ours": b"old\n",
        "mine": b"old\nuser\n",
        "theirs_first": b"old\nuser\n",
        "new/mine": b"user\n",
        "theirs_last": b"agent\nuser\n",
        f"theirs_last.{mark.id}.kept": b"old\n",
        "ours_last": b"agent\nuser\n",
        f"ours_last.{mark.id}.kept": b"old\n",
    }
    assert shared == {"theirs_last", "ours_last"}
    assert rewound.notes[0].endswith(": theirs_last.") and rewound.notes[1].endswith(": ours_last, theirs_first.")


def test_the_users_commit_stays_and_their_git_status_is_no_obstacle(open_box, workspace):
    on_host(workspace, PROJECT)
    box = open_box(Person(True))
    before, mark = repository(workspace), box.checkpoint()
    direct(box, f"{GIT} commit -qam mine")
    on_host(workspace, "touch src/a; git status")
    assert box.rewind(mark.id).notes == ()
    assert repository(workspace) == before

    direct(box, f"git checkout -qb new; git branch -D other; {GIT} commit -qam mine")
    on_host(workspace, "echo theirs > theirs; git add theirs; git commit -qm theirs")
    head = git(workspace, "rev-parse", "HEAD")
    assert "git was also used elsewhere" in box.rewind(mark.id).output
    assert (git(workspace, "rev-parse", "HEAD"), git(workspace, "diff", "--cached")) == (head, "")
    assert "other" in git(workspace, "branch")


@on_each_backend
def test_a_job_is_in_the_history_and_what_the_user_wrote_beside_it_is_not(open_box, workspace, backend, audit):
    on_host(workspace, "echo old | tee log done")
    box = open_box(Person(True), backend=backend)
    start = box.checkpoint()
    script = "exec 3>> log; echo 1 >&3; mkdir out; echo 1 | tee done out/f; until [ -e go ]; do sleep 0.01; done"
    job = bash(box, f"{script}; echo 2 >&3; touch second; sleep 600", background=True)
    until(lambda: (workspace / "out/f").exists() and (workspace / "out/f").read_text())
    middle = open_box().checkpoint()
    edit = direct(box, "touch by_a_call")
    on_host(workspace, "echo user > out/mine; touch go")
    until((workspace / "second").exists)
    assert box.undo().data == {"undone": edit.id}
    box.call("stop_job", {"job": job.job})
    record = next(record for record in audit("log", "--json").objects if record["id"] == job.id)
    assert {change["path"]: change["diff"] for change in record["changes"]}["log"].endswith(" old\n+1\n+2\n")
    assert sorted(record["changed_paths"]) == ["done", "log", "out", "out/f", "second"]
    box.rewind(middle.id)
    assert ((workspace / "log").read_text(), (workspace / "second").exists()) == ("old\n1\n", False)
    box.rewind(start.id)
    assert sorted(snapshot(workspace)) == ["", "done", "go", "log", "out", "out/mine"]
    assert (workspace / "log").read_text() == (workspace / "done").read_text() == "old\n"


def test_the_users_edit_of_a_file_that_a_running_command_has_written_is_theirs(open_box, workspace, private_state):
    box = open_box(Person(True))
    mark = box.checkpoint()
    job = bash(box, "echo agent > f; sleep 600", background=True)
    until(lambda: any(b'"closed"' in log.read_bytes() for log in private_state.rglob("logs/*/*/log")))
    on_host(workspace, "echo user >> f")
    box.call("stop_job", {"job": job.job})
    assert box.undo().status == "error"
    assert box.rewind(mark.id).notes[0].endswith(": f.")
    assert (workspace / "f").read_text() == "agent\nuser\n"


def test_hidden_files_are_never_copied(open_box, workspace, private_state):
    on_host(workspace, "mkdir conf; echo TOKEN=marker-of-a-secret | tee .env conf/.env; echo x > conf/plain")
    box = open_box(Person(True), "allow: [{bash: rm, with: {files: [.env]}}]")
    bash(box, "rm .env")
    before, mark = snapshot(workspace), box.checkpoint("marker-of-a-secret")
    bash(box, "chmod 600 .env; echo > .env; mv conf moved; rm -rf conf; echo marker-of-a-$'key' > new.key", direct=True)
    box.rewind(mark.id)
    assert snapshot(workspace) == before
    stored = b"".join(path.read_bytes() for path in private_state.rglob("changes/**/*") if path.is_file())
    assert b"conf/plain" in stored
    assert b"marker-of-a-secret" not in stored and b"marker-of-a-key" not in stored


def test_what_the_quarantine_took_is_not_listed_as_a_change(open_box):
    result = direct(open_box(Person(True)), "touch plain; python3 -c \"open('.' + 'envrc', 'w').close()\"")
    assert summary(result.changes) == ["created plain"]


SMALL = "undo: {size: 1MiB}\nallow: [{bash: rm}]"


def test_an_allowed_command_that_would_lose_something_is_previewed_instead(open_box, workspace):
    on_host(workspace, "echo x | tee a b; head -c 2M /dev/urandom > big")
    box = open_box(person := Person(False), SMALL)
    assert (bash(box, "rm a").status, person.asked) == ("ok", [])
    before = snapshot(workspace)
    for _ in range(2):
        assert bash(box, "rm b big").status == "denied"
        assert snapshot(workspace) == before
    marked = [{change.path: "cannot be undone" in change.detail for change in asked.changes} for asked in person.asked]
    assert marked == [{"b": False, "big": True}] * 2
    assert [entry.summary for entry in box.history() if entry.kind != "checkpoint"] == ["rm a"]


def test_a_prompt_says_beforehand_that_not_all_can_be_kept(open_box, workspace):
    on_host(workspace, "echo x > small; head -c 2M /dev/urandom > big")
    box = open_box(person := Person(True), "undo: {size: 1MiB}")
    mark = box.checkpoint()
    assert "No copy of big could be kept" in direct(box, "rm big small").output
    assert "the rest cannot be undone" in person.asked[0].verdict.reason
    assert "No copy of big was kept" in box.undo().output
    assert box.rewind(mark.id).notes[0].endswith(": big.")
    assert os.listdir(workspace) == ["small"]


def test_a_command_whose_prompt_did_not_warn_loses_nothing_until_one_has(open_box, workspace):
    def once_nothing_is_lost(request):
        return sorted(os.listdir(workspace)) == ["a", "big"]

    box = open_box(person := Person(True, True, once_nothing_is_lost), "undo: {size: 1MiB}")
    direct(box, "echo x > a; head -c 2M /dev/urandom > big")
    removal = direct(box, "rm a big")
    assert ["change to big cannot be undone" in asked.verdict.reason for asked in person.asked] == [False, False, True]
    box.rewind(removal.id)
    assert os.listdir(workspace) == ["a"]


def test_where_a_lane_cannot_save_files_commands_run_on_a_view_or_are_warned_of(open_box, workspace, monkeypatch):
    monkeypatch.setattr("sandbox.workspace.mounts.activity.system.boot_id", lambda: b"another machine")
    on_host(workspace, "touch a b")
    box = open_box(person := Person(True), "allow: [{bash: rm}]")
    assert (bash(box, "rm a").applied, person.asked) == (True, [])
    monkeypatch.setattr("sandbox.workspace.view_pool.Views.why_unavailable", lambda _: "there are no overlays")
    direct(box, "rm b")
    assert "cannot save a file" in person.asked[-1].verdict.reason
    assert "whose changes stay" in box.rewind(box.history()[0].id).output
    assert os.listdir(workspace) == ["a"]


def test_the_store_keeps_to_its_cap_and_drops_the_checkpoints_that_it_cannot_serve(open_box, workspace, private_state):
    box = open_box(Person(True), "undo: {size: 1MiB}")
    marks = []
    for _ in range(8):
        marks.append(box.checkpoint())
        before = snapshot(workspace)
        direct(box, "head -c 300K /dev/urandom | split -b 30K")
        assert sum(path.lstat().st_size for path in private_state.rglob("changes/**/*") if path.is_file()) < 1 << 20
    assert box.rewind(marks[0].id).status == "error"
    box.rewind(marks[-1].id)
    assert snapshot(workspace) == before


def test_large_files_do_not_cost_a_run_the_way_back_for_its_small_ones(open_box, workspace):
    on_host(workspace, "echo work > notes; for n in 1 2 3; do head -c 400K /dev/urandom > data$n; done")
    box = open_box(Person(False), "extends: auto\nundo: {size: 1MiB}")
    mark = box.checkpoint()
    for name in ("notes", "data1", "data2", "data3"):
        assert bash(box, f"rm {name}").status == "ok"
    (note,) = box.rewind(mark.id).notes
    assert "No copy was kept" in note and "data1" in note
    assert sorted(os.listdir(workspace)) == ["data2", "data3", "notes"]


def test_a_commit_whose_branch_the_user_has_packed_since_is_not_half_rewound(open_box, workspace):
    on_host(workspace, PROJECT + "git pack-refs --all")
    box = open_box(Person(True))
    mark = box.checkpoint()
    direct(box, f"{GIT} commit -qam mine")
    git(workspace, "pack-refs", "--all")
    after = repository(workspace)
    assert ".git/refs/heads/main" in box.rewind(mark.id).notes[0]
    assert repository(workspace) == after


@pytest.mark.parametrize(
    ("command", "users"), [("git branch new", "git checkout -q new"), ("git stash drop", "git prune")]
)
def test_a_rewind_breaks_no_repository_in_which_the_user_went_on(open_box, workspace, command, users):
    on_host(workspace, PROJECT)
    box = open_box(Person(True))
    mark = box.checkpoint()
    direct(box, command)
    on_host(workspace, users)
    after = repository(workspace)
    assert "git was also used elsewhere" in box.rewind(mark.id).notes[0]
    assert repository(workspace) == after


def test_repeated_builds_do_not_push_the_start_of_a_run_out_of_the_history(open_box, workspace):
    (workspace / "source").write_text("old\n")
    box = open_box(Person(True), "undo: {size: 1MiB}")
    before, mark = snapshot(workspace), box.checkpoint()
    for _ in range(8):
        direct(box, "echo more >> source; head -c 300K /dev/urandom > output")
    assert box.undo().status == "ok"
    assert (box.rewind(mark.id).notes, snapshot(workspace)) == ((), before)


def test_a_model_sees_and_takes_back_only_its_own_changes_and_is_asked_as_for_any(open_box, workspace):
    box = open_box(person := Person(True, True, True, False, True), run="mine")
    first = bash(box, "echo 1 > a")
    other = box.call("bash", {"command": "touch theirs"}, run="another")
    direct(box, "echo 2 > b")
    listed = box.call("changes").output
    assert first.id in listed and other.id not in listed
    assert (
        box.call("changes", {"action": "diff"}).output == "created a\n@@ -0,0 +1 @@\n+1\ncreated b\n@@ -0,0 +1 @@\n+2"
    )
    assert box.call("changes", {"action": "undo", "id": other.id}).status == "error"
    assert len(person.asked) == 3
    assert box.call("changes", {"action": "undo"}).status == "denied"
    assert (summary(person.asked[-1].changes), len(os.listdir(workspace))) == (["deleted b"], 3)
    assert box.call("changes", {"action": "rewind"}).applied
    assert os.listdir(workspace) == ["theirs"]
    box.undo()
    assert len(os.listdir(workspace)) == 3


def test_a_models_rewind_follows_edit_rules_and_can_wait_for_its_answer(open_box, workspace):
    box = open_box(defer, "allow: [{edit: '*.txt'}, {bash: touch}]")
    bash(box, "touch a.py")
    bash(box, "touch b.txt")
    assert box.call("changes", {"action": "undo"}).applied
    waiting = box.call("changes", {"action": "undo"})
    assert (waiting.status, os.listdir(workspace)) == ("pending", ["a.py"])
    Pending(str(workspace)).answer(waiting.id, Answer(Choice.ONCE))
    assert (open_box().resume(waiting.id).applied, os.listdir(workspace)) == (True, [])


def test_the_async_sandbox_has_the_same_history(workspace):
    async def work():
        async with AsyncSandbox(workspace, "accept-edits", backend="bubblewrap") as box:
            mark = await box.checkpoint("start")
            await box.call("write_file", {"path": "a", "content": "1\n"})
            changes, rewound = await box.diff(since=mark.id), await box.rewind(mark.id)
            return summary(changes), rewound.applied, [entry.kind for entry in await box.history()]

    assert asyncio.run(work()) == (["created a"], True, ["checkpoint", "change", "rewind"])
    assert os.listdir(workspace) == []


@on_each_backend
def test_a_slow_preview_holds_up_no_read_no_preview_and_no_write(open_box, workspace, backend):
    box, started, cancel = open_box(Person(True), backend=backend), threading.Event(), Cancel()
    with ThreadPoolExecutor() as threads:
        options = {"on_output": lambda *_: started.set(), "cancel": cancel}
        slow = threads.submit(box.call, "bash", {"command": "python3 -c 'print(1)'; sleep 50"}, **options)
        try:
            assert started.wait(60)
            assert bash(box, "echo 1 > a").applied
            assert box.call("write_file", {"path": "b", "content": "2\n"}).applied
            assert bash(box, "cat a b").stdout == "1\n2\n"
            assert not slow.done()
        finally:
            cancel.cancel()
    assert slow.result().lane == "preview"


def test_previews_that_run_side_by_side_lose_no_update(open_box, workspace):
    (workspace / "count").write_text("0\n")
    box, add = open_box(Person(True)), "n=$(cat count); sleep 0.0$RANDOM; echo $((n + 1)) > count"
    with ThreadPoolExecutor() as threads:
        assert all(threads.map(lambda _: bash(box, add).applied, range(5)))
    assert (workspace / "count").read_text() == "5\n"
