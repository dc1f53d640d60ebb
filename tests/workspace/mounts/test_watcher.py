"""Plans stay true however the changes are learned of."""

import errno
import os
import random
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from sandbox.errors import SetupError
from sandbox.fs import linux, system
from sandbox.model import Lane


@pytest.fixture(params=["inotify", "few watches", "no inotify", "a network file system"])
def watching(request, monkeypatch, workspace):
    if request.param == "no inotify":
        monkeypatch.setattr(linux.Inotify, "open", lambda: None)
    elif request.param == "a network file system":
        monkeypatch.setattr("sandbox.fs.linux.mount_types", lambda: {"/": "ext4", str(workspace): "fuse.sshfs"})
    elif request.param == "few watches":
        watch = linux.Inotify.watch
        monkeypatch.setattr(linux.Inotify, "watch", lambda self, path: None if len(path) % 2 else watch(self, path))
    return request.param


def guarded(plan, workspace):
    inside = f"{workspace}/"
    return sorted(mount.target.removeprefix(inside) for mount in plan.mounts if mount.target.startswith(inside))


def change_something(workspace, chance):
    names = ["a", "bb", "ccc", ".env", "x.pem", ".vscode", ".ssh", ".envrc", "node_modules"]
    paths = sorted(workspace.rglob("*"))
    new = chance.choice([workspace, *filter(Path.is_dir, paths)]) / chance.choice(names)
    old = chance.choice(paths) if paths else new
    creations = [new.mkdir, new.mkdir, lambda: os.mknod(new), lambda: os.mkfifo(new)]
    creations.append(lambda: os.link(old, new))
    chance.choice([*creations, lambda: old.rename(new), lambda: shutil.rmtree(old) if old.is_dir() else old.unlink()])()


def test_after_any_changes_the_plan_guards_what_a_new_scan_would(open_supervisor, workspace, watching):
    chance = random.Random(3)
    kept = open_supervisor()
    seen = set()
    for _ in range(30):
        for _ in range(chance.randint(1, 10)):
            with suppress(OSError):
                change_something(workspace, chance)
        fresh = open_supervisor()
        for lane in (Lane.READ, Lane.WRITE):
            assert guarded(kept.plan(lane), workspace) == guarded(fresh.plan(lane), workspace)
        seen.update(guarded(fresh.plan(Lane.WRITE), workspace))
        fresh.close()
    assert len(seen) > 10


def test_the_plan_is_the_same_object_until_a_mount_must_change(open_supervisor, repo, host, watching):
    host("echo a > .env")
    one = open_supervisor()
    read, write = one.plan(Lane.READ), one.plan(Lane.WRITE)
    host("mkdir src; touch src/x; git add src; git commit -qm more; echo b >> .env")
    assert one.plan(Lane.READ) is read and one.plan(Lane.WRITE) is write
    host("git config a.b c")
    assert one.plan(Lane.READ) is read and one.plan(Lane.WRITE) != write
    assert one.why(Lane.WRITE) == ".git/config was replaced, and had to be guarded anew"
    host("sleep 0.02; rm .env; echo c > .env")
    assert one.plan(Lane.READ) != read


def test_a_protected_path_is_quarantined_however_it_is_noticed(open_supervisor, workspace, watching):
    one = open_supervisor()
    with one.observe():
        (workspace / "a/b").mkdir(parents=True)
        (workspace / "a/b/.envrc").touch()
    assert not (workspace / "a/b/.envrc").exists() and sum("was moved" in n.text for n in one.take_notes()) == 1


def test_what_a_call_touched_is_named_only_if_inotify_covers_every_folder(open_supervisor, workspace, host, watching):
    host("mkdir a bb; touch a/old bb/old")
    with open_supervisor().observe() as seen:
        host("echo x > a/old; touch bb/new bb/brief; rm bb/brief")
    assert seen.touched == (("a/old", "bb/new") if watching == "inotify" else None)


def test_lost_events_cause_a_new_scan(open_supervisor, workspace):
    one = open_supervisor()
    with one.recording_changes() as seen:
        with open(workspace / "a", "wb", 0) as a, open(workspace / "b", "wb", 0) as b:
            for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) // 2 + 1):
                a.write(b"x"), b.write(b"x")
        (workspace / ".env").touch()
    assert seen.touched is None and guarded(one.plan(Lane.READ), workspace) == [".env"]


def test_a_workspace_that_is_replaced_is_scanned_again_and_one_that_is_gone_is_an_error(open_supervisor, workspace):
    one = open_supervisor()
    one.plan(Lane.READ)
    workspace.rename(workspace.with_name("old"))
    with pytest.raises(SetupError, match="is gone"):
        one.plan(Lane.READ)
    workspace.mkdir()
    (workspace / ".env").touch()
    assert guarded(one.plan(Lane.READ), workspace) == [".env"]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("'*.txt'", ["docs/a/n.txt", "node_modules/pkg/n.txt"]),
        ("docs/**/*.txt", ["docs/a/n.txt"]),
        ("'*/*/?.[t]xt'", ["docs/a/n.txt", "node_modules/pkg/n.txt"]),
        ("docs/*/*", ["docs/a/keep", "docs/a/n.txt"]),
        ("docs", ["docs"]),
        ("docs, except: [keep]", ["docs/a/n.txt"]),
        ("node_modules/pkg/n.txt", ["node_modules/pkg/n.txt"]),
    ],
)
def test_a_new_rule_applies_at_once_wherever_it_reaches(open_supervisor, workspace, host, policy_for, rule, expected):
    host("mkdir -p docs/a node_modules/pkg; touch docs/a/{n.txt,keep} node_modules/pkg/n.txt")
    one = open_supervisor()
    before = one.plan(Lane.READ)
    one.use(policy_for(workspace, "allow: [{bash: make}]"))
    assert one.plan(Lane.READ) is before
    one.use(policy_for(workspace, f"deny: [{{read: {rule}}}]"))
    assert guarded(one.plan(Lane.READ), workspace) == expected


def test_with_landlock_dependencies_are_not_searched(open_supervisor, monkeypatch):
    monkeypatch.setattr(system, "has_landlock", lambda: True)
    listed, scandir = [], os.scandir
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, monkeypatch.context() as counting:
        os.makedirs(folder + "/node_modules/pkg/lib")
        counting.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
        open_supervisor(folder=folder).plan(Lane.READ)
    assert [path.removeprefix(folder) for path in listed if path.startswith(folder)] == ["", "/node_modules"]


def test_hard_links_cost_a_few_looks_each(open_supervisor, workspace, host, monkeypatch):
    host("mkdir keys; touch keys/{1..100}.pem; cp -al keys backup; ln keys/1.pem plain")
    looks = []
    monkeypatch.setattr(
        "sandbox.workspace.mounts.guarded_paths.identity", lambda path: looks.append(path) or linux.identity(path)
    )
    assert len(guarded(open_supervisor().plan(Lane.READ), workspace)) == 201 and len(looks) < 1000


def test_a_new_name_for_a_file_in_a_hidden_folder_is_noticed(open_supervisor, workspace, host, watching):
    host("mkdir -p vault/deep d; touch vault/deep/a")
    one = open_supervisor("deny: [{read: vault}]")
    assert guarded(one.plan(Lane.READ), workspace) == ["vault"]
    host("ln vault/deep/a d/b")
    assert guarded(one.plan(Lane.READ), workspace) == ["d/b", "vault"]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("mkdir -p a/b/c; touch a/b/c/{1..40}.key a/.env", ["a/.env", "a/b/c"]),
        (f"mkdir -p {'a/' * 20}; touch {'a/' * 20}.env", ["/".join("a" * 10)]),
        ("mkdir -p a/{1..40}; touch a/{1..40}/.env", ["a"]),
        ("mkdir a b c; touch {a,b}/{1..40}.key c/{1,2}.key", ["a", "b", "c/1.key", "c/2.key"]),
        (
            "mkdir a b; touch a/{1..20}.key a/code b/{1..15}.key; git add a/code",
            [*(f"a/{n}.key" for n in range(1, 21)), "b"],
        ),
        ("mkdir a; touch a/{1..40}.key a/code; git add a/code", ["a"]),
    ],
)
def test_crowded_folders_are_hidden_whole_and_tracked_ones_last(
    open_supervisor, repo, host, monkeypatch, script, expected
):
    monkeypatch.setattr("sandbox.workspace.mounts.guarded_paths.MAX_MASK_MOUNTS", 30)
    host(script)
    one = open_supervisor()
    assert guarded(one.plan(Lane.READ), repo) == sorted(expected)
    host("find . -name '*.key' -delete -o -name .env -delete")
    assert guarded(one.plan(Lane.READ), repo) == []


def test_sandboxes_in_all_processes_share_a_part_of_the_watches_and_say_when_it_is_used_up(
    open_supervisor, workspace, host, monkeypatch
):
    def watches(one):
        return Path(f"/proc/self/fdinfo/{one._watcher.inotify.descriptor}").read_text().count("inotify wd:")

    monkeypatch.setattr(linux, "_our_share", lambda limit: 256)
    host("mkdir {1..99}")
    holder = (
        "from sandbox.fs import linux; linux._our_share = lambda limit: 256; held = linux.Inotify.open(); "
        "held.watch('.'); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        first, second = open_supervisor(), open_supervisor()
        first.plan(Lane.READ), second.plan(Lane.READ)
        other.kill()
    assert (watches(first), watches(second), first.take_notes()) == (100, 64, ())
    assert "slower" in second.take_notes()[0].text and second.take_notes() == ()
    host("touch {1..99}/.env")
    assert len(guarded(second.plan(Lane.READ), workspace)) == 99
    second.close()
    third = open_supervisor()
    third.plan(Lane.READ)
    assert (watches(third), third.take_notes()) == (100, ())


def test_too_many_protected_paths_are_refused_with_the_rule_to_blame(open_supervisor, host):
    host("touch {1..2001}.csv")
    with pytest.raises(SetupError, match=r"more than 2,000 mounts.*edit: \*\.csv"):
        open_supervisor("deny: [{edit: '*.csv'}]").plan(Lane.WRITE)


def test_a_fault_refuses_the_call_and_blesses_nothing(open_supervisor, workspace, monkeypatch):
    def fail(path):
        raise OSError(errno.EMFILE, "Too many open files")

    one = open_supervisor()
    with one.observe():
        with monkeypatch.context() as broken:
            broken.setattr(os, "scandir", fail)
            (workspace / "a").mkdir()
            (workspace / "a/.envrc").touch()
            with pytest.raises(SetupError, match="Too many open files"):
                one.plan(Lane.WRITE)
        assert guarded(one.plan(Lane.WRITE), workspace) == []
    assert not (workspace / "a/.envrc").exists()
