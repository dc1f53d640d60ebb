import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from sandbox import Sandbox, places
from sandbox.lanes.plan import Mode, Mount
from sandbox.lanes.pool import LanePool
from sandbox.model import Ending, Process, Remedy
from sandbox.policy import PolicySource
from sandbox.workspace.checkup import examine
from sandbox.workspace.door import Workspace
from sandbox.workspace.view_pool import NoView
from tests.machine import ORDINARY_USER, same_machine
from tests.workspace.changes.overlays import policy_file, sh


@pytest.fixture
def views(workspace, backend):
    policy = PolicySource(str(workspace), policy_file(workspace, "limits: {view: 8MiB}")).current()
    door = Workspace(str(workspace), policy, backend)
    yield door.views
    door.close()


@pytest.fixture
def layers(workspace):
    return places.workspace_state_dir(str(workspace)) / "views"


def run(views, workspace, command):
    with views.lease() as lease:
        finished = lease.run(Process(command, str(workspace), 60))
    lease.release()
    return finished, lease


def spare(views):
    """The folder of the spare view, once it is ready."""
    deadline = time.monotonic() + 60
    while not ((view := views._spare) and view.is_current()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return view.folder


def test_a_view_is_used_once_and_the_next_was_started_ahead(views, workspace):
    run(views, workspace, "touch left")
    ready = spare(views)
    finished, lease = run(views, workspace, "ls")
    assert finished.stdout.head == b""
    assert os.path.dirname(lease.upper) == str(ready)
    assert os.listdir(workspace) == []


def test_a_host_edit_just_before_a_call_is_always_seen(views, workspace):
    sh(workspace, "mkdir -p src/deep conf; echo 0 | tee top src/deep/f conf/f conf/.env; git init -q")
    look = "cat top src/deep/f conf/f 2>&1; ls . src src/deep conf 2>&1; stat -c %a . conf"
    run(views, workspace, look)
    for edit in (
        "echo 1 > src/deep/f; echo 1 >> top; echo 1 > conf/f",
        "echo 2 > src/deep/new; mv src/deep/new src/deep/f; mv src/deep src/old; cp -r src/old src/deep",
        "echo 3 > new; mv new top; chmod 750 .",
        "mv conf old; cp -r old conf; echo 4 > conf/f; rm -r old; chmod 700 conf",
    ):
        spare(views)
        sh(workspace, edit)
        seen = run(views, workspace, look)[0].stdout.head
        sh(workspace, f"({look}) > ../expected")
        assert seen == (workspace.parent / "expected").read_bytes(), edit


def test_a_secret_that_appears_after_the_spare_started_is_hidden(views, workspace):
    sh(workspace, "mkdir -p a/b")
    run(views, workspace, "true")
    spare(views)
    sh(workspace, "echo marker > a/b/.env")
    finished, _ = run(views, workspace, "cat a/b/.env")
    assert (finished.stdout.head, finished.exit_code) == (b"", 1)


def test_a_stale_spare_is_replaced_before_the_next_call(views, workspace):
    run(views, workspace, "true")
    old = spare(views)
    (workspace / "new").touch()
    assert spare(views) != old


@pytest.mark.parametrize(
    "command", ["while :; do head -c 1M /dev/urandom >> big; sleep 0.01; done", "head -c 9M /dev/urandom > big"]
)
def test_a_view_that_outgrows_its_limit_ends_the_command(views, workspace, command):
    finished, lease = run(views, workspace, command)
    assert (finished.ending, lease.overflowed) == (Ending.VIEW, True)
    assert "8 MiB of `limits.view`" in lease.notes[0].text and lease.notes[0].remedy is Remedy.DIRECT


def test_no_layer_is_left_after_closing_not_even_an_abandoned_one(workspace, layers, request, backend):
    (layers / "abandoned/upper/d").mkdir(parents=True)
    os.utime(layers / "abandoned", (0, 0))
    views = request.getfixturevalue("views")
    sh(workspace, "touch a b")
    run(views, workspace, "rm a b; mkdir -p d/e; chmod 0 d/e d; sleep 100 &")
    spare(views)
    views.close()
    assert os.listdir(layers) == []


def test_a_view_that_cannot_be_made_says_so_before_anything_runs(views, workspace, layers):
    layers.write_text("in the way")
    with pytest.raises(NoView, match="No copy-on-write view"):
        run(views, workspace, "true")
    assert "Not a directory" in views.why_unavailable()


def test_there_is_no_preview_when_the_state_folder_is_in_the_workspace(workspace, backend, monkeypatch, request):
    monkeypatch.setenv("XDG_STATE_HOME", str(workspace / "state"))
    assert "is inside the workspace" in request.getfixturevalue("views").why_unavailable()


@pytest.fixture
def mount_instead(workspace, monkeypatch):
    """Has the real backend mount something else where a plan has the workspace's view."""
    launch = LanePool.launch

    def install(wrong):
        def launch_wrongly(lanes, plan, access=None):
            mounts = (wrong(m) if m.mode is Mode.VIEW and m.target == str(workspace) else m for m in plan.mounts)
            return launch(lanes, replace(plan, mounts=tuple(mounts)), access)

        monkeypatch.setattr(LanePool, "launch", launch_wrongly)

    return install


@pytest.mark.parametrize(
    ("files", "fault", "says"),
    [
        ("mkdir src; echo real > src/a", "an empty volume", "loses what is written"),
        ("", "an empty volume", "loses what is written"),
        ("mkdir src; echo real > src/a", "an overlay on nothing", "does not show the workspace's files"),
    ],
)
def test_a_view_that_is_wrong_is_reported_and_the_call_is_asked_about(
    workspace, tmp_path, backend, mount_instead, files, fault, says
):
    sh(workspace, f"mkdir ../empty; {files}")
    empty, asked = str(tmp_path / "empty"), []
    mount_instead(
        lambda view: Mount(empty, view.target, Mode.WRITE) if "volume" in fault else replace(view, source=empty)
    )
    with Sandbox(workspace, backend=backend, approver=lambda request: not asked.append(request)) as box:
        result = box.call("bash", {"command": "echo kept > made"})
        previews = examine(backend, str(workspace), box.policy).findings[-1]
    assert (result.lane, [request.previewed for request in asked]) == ("write", [False])
    assert (workspace / "made").read_text() == "kept\n"
    assert (previews.subject, previews.state) == ("previews", "limited") and says in previews.text


def test_a_view_of_an_empty_workspace_does_not_vouch_for_later_ones(views, workspace, tmp_path, mount_instead):
    (tmp_path / "empty").mkdir()
    mount_instead(lambda view: replace(view, source=str(tmp_path / "empty")))
    run(views, workspace, "true")
    (workspace / "a").touch()
    with pytest.raises(NoView, match="does not show"):
        run(views, workspace, "true")


@pytest.mark.parametrize("files", ["echo x > .env; touch locked; chmod 0 locked", "echo x > a; chmod 555 ."])
def test_the_proof_leaves_no_trace(views, workspace, files):
    sh(workspace, files)
    with views.lease() as lease:
        seen = lease.run(Process("stat -c %a .; ls -A", str(workspace), 60)).stdout.head.decode().split()
    assert seen == [f"{workspace.stat().st_mode & 0o777:o}", *sorted(os.listdir(workspace))]
    assert os.listdir(lease.upper) == []


def test_a_file_with_no_name_cannot_fill_the_disk(workspace, tmp_path):
    code = """if True:
        import sys
        from sandbox import Sandbox
        fill = "exec 3> f; rm f; while head -c 1M /dev/zero >&3; do sleep 0.02; done; sleep 30"
        with Sandbox(sys.argv[1], sys.argv[2], backend="bubblewrap") as box:
            print(box.call("bash", {"command": fill}).output)
    """
    disk, policy = tmp_path / "disk", policy_file(workspace, "limits: {view: 8MiB}")
    disk.mkdir()
    small = ["bwrap", "--unshare-user", *same_machine(), "--size", str(32 << 20), "--tmpfs", disk]
    command = [
        *small,
        "--setenv",
        "XDG_STATE_HOME",
        disk,
        *ORDINARY_USER,
        sys.executable,
        "-c",
        code,
        workspace,
        policy,
    ]
    assert "8 MiB of `limits.view`" in subprocess.check_output(command, text=True)
