"""Fork, checkpoint, rewind and diff on a private root."""

import multiprocessing
import os
import random
from pathlib import PurePosixPath

import pytest

from sandbox import PolicyError, Sandbox, SandboxError, places
from sandbox.lanes.roots import private_root
from sandbox.workspace import root_history
from tests.support import bash, until

pytestmark = pytest.mark.usefixtures("nothing_is_left")

LISTING = r"""cd / && find app opt home tmp -exec stat -c '%n %F %a %u:%g' {} + 2>&1 | sort
find app opt home tmp -type f -exec md5sum {} + 2>&1 | sort; find app -type l -exec readlink {} \; | sort"""


@pytest.fixture
def nothing_is_left():
    yield
    assert os.listdir(places.throwaway_dir()) == []
    assert list(places.state_dir().glob("layers/*")) == []


@pytest.fixture
def box(busybox_image, nothing_is_left):
    with Sandbox.from_image(busybox_image) as box:
        yield box


def said(box, command):
    result = bash(box, command)
    assert result.status == "ok", result.output
    return result.stdout


def layers():
    return {path.stem for path in places.state_dir().glob("layers/*.held")}


def test_a_twin_has_the_whole_root_and_then_goes_its_own_way(box):
    said(box, "echo a > /etc/a; echo t > /tmp/t; rm /app/hello.txt; chown 1000 /etc/a; cd /etc; export NAME=kept")
    inode = said(box, "stat -c %i /etc/a")
    with box.fork() as twin:
        assert said(twin, "pwd; echo $NAME; cat a /tmp/t; stat -c %u a; ls /app") == "/etc\nkept\na\nt\n1000\n"
        assert said(twin, "stat -c %i /etc/a") == inode, "the file was copied"
        said(twin, "echo twin >> /etc/a")
        said(box, "echo parent >> /etc/a")
        assert said(box, "cat /etc/a") == "a\nparent\n"
        box.close()
        assert said(twin, "cat /etc/a /tmp/t") == "a\ntwin\nt\n"


def test_the_parents_jobs_go_on_and_their_later_writes_are_not_the_twins(box):
    loop = "exec 3> /log; echo early >&3; until [ -e /go ]; do sleep 0.02; done; echo late >&3; sleep 600"
    said(box, "rm -r /home/agent; mkdir /home/agent; rm /app/hello.txt")
    bash(box, loop, background=True)
    until(lambda: bash(box, "cat /log").stdout)
    mark = box.checkpoint()
    with box.fork() as twin:
        said(box, "touch /go")
        until(lambda: "late" in said(box, "cat /log"))
        assert said(twin, "cat /log; ls /app") == "early\n" and twin.jobs == ()
    assert [change.path for change in box.diff(mark.id)] == ["/go", "/log"]
    assert "jobs were stopped" in box.rewind(mark.id).output
    assert said(box, "cat /log") == "early\n" and not any(job.running for job in box.jobs)


def test_a_rewind_resets_an_episode_and_can_be_undone(box):
    said(box, "mkdir /opt; echo set up > /opt/state")
    mark = box.checkpoint("ready")
    episode = bash(box, "echo more >> hello.txt; rm -r /opt; chmod 700 /bin; ln -s /x /app/l; cd /etc; export A=1")
    assert [(c.path, c.kind, c.detail, c.diff) for c in box.diff("ready")] == [
        ("hello.txt", "modified", "", "@@ -1 +1,2 @@\n hello\n+more\n"),
        ("l", "link", "-> /x", ""),
        ("/bin", "mode", "0755 -> 0700", ""),
        ("/opt", "deleted", "", ""),
        ("/opt/state", "deleted", "", "@@ -1 +0,0 @@\n-set up\n"),
    ]
    rewound = box.rewind("ready")
    assert rewound.applied and len(rewound.changes) == 5 and box.diff(mark.id) == []
    assert said(box, 'pwd; echo "[$A]"; cat /opt/state hello.txt') == "/app\n[]\nset up\nhello\n"
    history = {entry.id: (entry.kind, entry.undone) for entry in box.history()}
    assert [history[each.id] for each in (mark, episode, rewound)] == [
        ("checkpoint", False),
        ("change", True),
        ("rewind", False),
    ]
    assert box.undo().data == {"undone": rewound.id}
    assert said(box, "echo $A $PWD; cat /app/hello.txt") == "1 /etc\nhello\nmore\n"
    assert [entry.undone for entry in box.history() if entry.id in (episode.id, rewound.id)] == [False, True]


def test_undo_refuses_to_lose_work_and_says_how_to_go_back(box):
    assert "only the last rewind" in box.undo().output
    said(box, "echo first > /a")
    rewound = box.rewind("start of the run")
    said(box, "echo second > /b")
    assert f"rewind to {rewound.id}" in box.undo().output and said(box, "cat /b") == "second\n"
    assert box.rewind(rewound.id).status == "ok" and said(box, "cat /a; ls /b || true") == "first\n"
    assert box.rewind("unknown").status == "error"
    with pytest.raises(SandboxError, match="no checkpoint"):
        box.diff("unknown")
    assert box.call("changes", {"action": "diff"}).status == "error"


def test_a_diff_withholds_a_hidden_file_and_sums_up_a_large_folder(busybox_image, monkeypatch):
    monkeypatch.setattr(root_history, "MAX_IN_DIFF", 10)
    with Sandbox.from_image(busybox_image, restrict={"deny": [{"read": "*.key"}]}) as box:
        mark = box.checkpoint()
        said(box, "name=a.k; echo private > ${name}ey; mkdir many; cd many; seq 20 | xargs touch")
        found = [(change.path, change.diff, change.detail) for change in box.diff(mark.id)]
        assert found == [("a.key", "", "8 bytes"), ("many", "", "with all that is in it")]
        with box.fork() as twin:
            assert twin.call("read_file", {"path": "/app/a.key"}).status == "denied"


@pytest.mark.slow
def test_episodes_leave_a_bounded_amount_of_disk(busybox_image, monkeypatch):
    monkeypatch.setattr(root_history, "UNDOABLE_REWINDS", 3)
    with Sandbox.from_image(busybox_image, restrict={"limits": {"scratch": "8MiB"}}) as box:
        mark, rewinds = box.checkpoint(), []
        for megabytes in (1, 1, 1, 1, 7, 7, 7):
            said(box, f"head -c {megabytes << 20} /dev/zero > /big")
            rewinds.append(box.rewind(mark.id).id)
            if len(rewinds) == 4:
                until(lambda: len(layers()) == 1 + 3)
        until(lambda: len(layers()) == 1 + 2)
        assert box.rewind(rewinds[-3]).status == "error" and box.undo().status == "ok"


def test_a_restriction_can_only_tighten(busybox_image):
    with Sandbox.from_image(busybox_image, restrict={"limits": {"processes": 50, "memory": "1TiB"}}) as box:
        assert box.policy.limits.processes == 50 and box.policy.limits.memory < 1 << 40
    for wrong in ({"limts": {}}, {"extends": "task"}, {"deny": [object()]}, {"allow": [{"host": "example.com"}]}):
        with pytest.raises(PolicyError):
            Sandbox.from_image(busybox_image, restrict=wrong)


def test_a_work_folder_of_the_wrong_type_is_told_so(busybox_image):
    with pytest.raises(SandboxError, match="must be a string, and not a PurePosixPath"):
        Sandbox.from_image(busybox_image, workdir=PurePosixPath("/app"))


def test_a_forked_process_cannot_switch_or_remove_its_parents_layers(box):
    said(box, "echo 1 > score")
    box.checkpoint("start")
    said(box, "echo 2 > score")
    context = multiprocessing.get_context("fork")
    moved_on = context.Event()

    def in_child():
        assert moved_on.wait(120)
        for use in (box.fork, box.checkpoint, lambda: box.diff("start")):
            with pytest.raises(SandboxError, match="was forked from"):
                use()
        assert "was forked from" in bash(box, "echo child > score").output
        assert not box.rewind("start").applied
        box.close()

    child = context.Process(target=in_child)
    child.start()
    box.checkpoint("later")
    said(box, "echo 3 >> score")
    moved_on.set()
    child.join()
    assert child.exitcode == 0
    assert said(box, "echo more >> hello.txt; cat score") == "2\n3\n"
    assert box.rewind("later").applied and said(box, "cat score") == "2\n"


def test_a_missing_work_folder_is_made(busybox_image):
    with Sandbox.from_image(busybox_image, "/srv/task/") as box:
        assert box.workdir == "/srv/task" and said(box, "pwd; ls") == "/srv/task\n"


@pytest.mark.slow
def test_layers_are_merged_so_that_forks_of_forks_can_go_on_for_ever(box, monkeypatch):
    monkeypatch.setattr(private_root, "MERGED_AT_ONCE", 2)
    parent = box
    for generation in range(8):
        parent.call("write_file", {"path": f"/count/{generation}", "content": ""})
        twin = parent.fork()
        parent.close()
        parent = twin
    with parent:
        assert said(parent, "ls /count | wc -l").strip() == "8"
        until(lambda: len(layers()) == 3)  # One for all eight, the upper layer, and the overlay's work folder.


def edits(choice):
    """A few commands on a small set of paths, so that they keep deleting, replacing and remaking each other's."""

    def path():
        return choice.choice(["/app", "/opt", "/home/agent", "/tmp"]) + choice.choice(
            ["/a", "/a/b", "/a/b/c", "/hello.txt"]
        )

    forms = [
        lambda p: f"mkdir -p $(dirname {p}); echo {choice.random()} >> {p}",
        lambda p: f"rm -rf {p}",
        lambda p: f"rm -rf {p}; mkdir -p {p}",
        lambda p: f"rm -rf {os.path.dirname(p)}; mkdir -p {p}",
        lambda p: f"rm -rf {p}; ln -s nowhere{choice.randrange(9)} {p}",
        lambda p: f"mv {p} {path()}",
        lambda p: f"chmod {choice.choice([700, 755, 1777])} {p}",
        lambda p: f"chown -h {choice.choice([0, 1000])} {p}",
    ]
    return "cd /; { " + "; ".join(choice.choice(forms)(path()) for _ in range(4)) + "; } 2> /dev/null\n"


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, *range(int(os.environ.get("MORE_SEEDS", "0")))])
def test_any_mix_of_forks_and_rewinds_keeps_each_sandboxs_own_files(box, monkeypatch, seed):
    """What a sandbox showed at a moment is what its twin, a rewind or an undo must show later, whatever others did."""
    monkeypatch.setattr(private_root, "MERGED_AT_ONCE", 2)
    choice, shown, marks = random.Random(seed), {box: said(box, LISTING)}, {box: {}}
    try:
        for _ in range(20):
            one = choice.choice(list(shown))
            assert said(one, LISTING) == shown[one]
            before = shown[one] = said(one, edits(choice) + LISTING)
            if choice.random() < 0.2:
                bash(one, "sleep 600", background=True)
            match choice.choice(["checkpoint", "checkpoint", "fork", "rewind", "rewind", "close"]):
                case "fork":
                    twin = one.fork()
                    shown[twin], marks[twin] = before, {}
                case "close" if len(shown) > 1:
                    one.close()
                    del shown[one]
                case "rewind" if marks[one]:
                    mark, shown[one] = choice.choice(list(marks[one].items()))
                    assert bool(one.diff(mark)) == (before != shown[one])
                    assert one.rewind(mark).status == "ok" and said(one, LISTING) == shown[one]
                    if choice.random() < 0.3:
                        assert one.undo().status == "ok"
                        shown[one] = before
                case _:
                    marks[one][one.checkpoint().id] = before
        assert {each: said(each, LISTING) for each in shown} == shown
    finally:
        for each in shown:
            each.close()
