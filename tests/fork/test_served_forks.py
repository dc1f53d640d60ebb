"""Images and forks through `sandbox serve`, and the stream by which a fork goes to another machine."""

import io
import json
import os
from pathlib import Path

import pytest

from sandbox import RemoteError, SetupError, places
from sandbox.server.hosted import ServedSandbox, confinement, start_workspace
from sandbox.workspace.forking import receive
from sandbox.workspace.throwaway import remove_workspace
from tests import images
from tests.server.serving import Served
from tests.support import bash


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    offered = [f"--policy={policy}" for policy in ("default", "task", "evaluation")]
    options = (*offered, f"--image={images.busybox()}", "--max-sandboxes-per-token=3")
    server = Served(tmp_path_factory.mktemp("served"), *options)
    (images.CACHE / "images").mkdir(mode=0o700, exist_ok=True)
    Path(server.env["XDG_STATE_HOME"], "sandbox/images").symlink_to(images.CACHE / "images")
    with server:
        yield server


@pytest.fixture
def client(served):
    yield served.client()
    with served.client("admin") as admin:
        for info in admin.sandboxes():
            admin.remove(info.id)
    assert list(Path(served.env["XDG_STATE_HOME"]).glob("sandbox/layers/*")) == []


@pytest.mark.slow
def test_a_private_root_and_its_fork_outlast_a_kill(served, client):
    files = {"hello.txt": "replaced\n", "bin/run": "#!/bin/sh\nid -u\n"}
    box = client.create(files, image=images.busybox(), policy="task", restrict={"limits": {"processes": 77}})
    assert box.workdir == "/app"
    assert box.call("bash", {"command": "/app/bin/run; pwd"}, run_as="agent", cwd="/etc").stdout == "1000\n/etc\n"
    box.checkpoint("start")
    assert box.upload("/etc/new", b"new\n").status == "ok"
    twin = box.fork(name="twin")
    assert (twin.info.forked_from, twin.info.name, twin.workdir) == (box.id, "twin", "/app")
    bash(twin, "echo twin >> /etc/new")
    served.kill()
    served.start()
    assert "Files lasted" in bash(twin, "true").output
    assert box.rewind("start").applied and bash(box, "cat hello.txt /etc/new").stdout == "replaced\n"
    box.remove()
    assert twin.download("/etc/new") == b"new\ntwin\n" and twin.policy.limits.processes == 77
    forks = [(call["user"], call["args"]) for call in client.audit(tool="fork")]
    assert forks == [("agent", {"parent": box.id, "twin": twin.id})] * 2


@pytest.mark.slow
def test_a_twin_of_an_ordinary_sandbox_asks_as_its_parent_does_and_counts_as_one(served, client):
    box = client.create({"a.txt": "one\n", ".env": "KEY=abc123def456"}, expires_after_idle=600)
    twin = box.fork()
    assert (twin.workdir, twin.info.expires_after_idle) == (box.workspace, 600)
    waiting = bash(twin, f"echo two >> {box.workspace}/a.txt")
    served.client("approver").answer(waiting.id, True)
    assert twin.resume(waiting.id).applied and box.download("a.txt") == b"one\n"
    box.remove()
    third = twin.fork()
    assert bash(third, "cat a.txt; pwd").stdout == f"one\ntwo\n{box.workspace}\n"
    assert third.call("read_file", {"path": ".env"}).status == "denied"
    third.fork()
    with pytest.raises(RemoteError) as refused:
        third.fork()
    assert refused.value.status == 429


def test_an_images_folder_is_copied_only_if_it_is_named(client):
    named, plain = (client.create(image=images.busybox(), policy="evaluation", workdir=at) for at in ("/app", None))
    assert [bash(box, "pwd; ls").stdout for box in (named, plain)] == ["/app\nhello.txt\n", f"{plain.workspace}\n"]


@pytest.mark.parametrize(
    "asked", [{"policy": "task"}, {"workdir": "/app"}, {"workdir": "app"}, {"restrict": {"limts": 1}}], ids=str
)
def test_what_cannot_be_created_is_refused(client, asked):
    with pytest.raises(RemoteError) as refused:
        client.create(**asked)
    assert (refused.value.status, client.sandboxes()) == (422, [])


@pytest.fixture
def machine(tmp_path, busybox_image):
    """Gives a new folder that is a sandbox on the image, and opens sandboxes on such folders."""

    class Machine:
        def folder(self, policy):
            os.mkdir(folder := str(tmp_path / os.urandom(4).hex()))
            start_workspace(folder, policy, busybox_image, "/app")
            return folder

        def open(self, folder, policy):
            return ServedSandbox(folder, policy, "bubblewrap", confinement(folder, [], None))

    return Machine()


@pytest.mark.parametrize("policy", ["task", "evaluation"])
@pytest.mark.slow
def test_a_stream_carries_a_sandbox_to_another_machine(machine, policy):
    stream, listing = (
        io.BytesIO(),
        "echo $A $PWD; cd /app; find . -exec stat -c '%n %F %a %u %Y' {} + | sort; stat -c %h z",
    )
    with machine.open(machine.folder(policy), policy) as box:
        bash(box, "mkdir -p d/gone; echo x > d/gone/x; echo x > 'd/\xff'; export A=1")
        box.checkpoint()
        bash(box, "rm -r hello.txt d/gone; echo y > y; ln y z; ln -s /y l; truncate -s 1G sparse; chmod 500 d; cd d")
        box.export_files(stream, "parent", "twin")
        expected = bash(box, listing).output
    assert len(stream.getvalue()) < 10_000, "it has the image's own files, or a hole's zeros"
    handover = receive(io.BytesIO(stream.getvalue()), folder := machine.folder(policy), 1 << 20)
    with machine.open(folder, policy) as twin:
        twin.continue_from(handover)
        assert bash(twin, listing).output == expected and expected.startswith("1 /app/d\n")
    for damaged, room in ((stream.getvalue()[:-1], 1 << 20), (stream.getvalue(), 5000), (b"junk", 1 << 20)):
        with pytest.raises((SetupError, OSError)):
            receive(io.BytesIO(damaged), folder, room)
    remove_workspace(folder)


@pytest.mark.parametrize("path", ["../outside", "link/outside", "link"])
def test_a_forged_stream_writes_nothing_outside_the_workspace(workspace, tmp_path, path):
    origin = {"private_root": False, "workdir": str(workspace), "hidden": []}
    handover = {"parent": "", "twin": "", "shells": {"cwd": "/", "variables": {}}}
    target = str(tmp_path / "outside") if path == "link" else str(tmp_path)
    entries = [["link", 0o120777, 0, 0, 0, 0, target, {}], [path, 0o100644, 0, 0, 0, 0, "", {}]]
    lines = [{"version": 1, "origin": origin, "handover": handover}, *entries]
    with pytest.raises(OSError):
        receive(
            io.BytesIO("".join(f"{json.dumps(line)}\n" for line in lines).encode() + b"\n"), str(workspace), 1 << 20
        )
    assert os.listdir(tmp_path) == ["project"]


def test_stored_state_that_cannot_be_read_is_refused_with_its_name(machine):
    with machine.open(folder := machine.folder("task"), "task") as box:
        box.checkpoint()
    for name in ("origin.json", "root/root.json", "root/history.json"):
        whole = (file := places.workspace_state_dir(folder) / name).read_text()
        for text, said in (("{", "is damaged"), ('{"version": 2}', "is from a newer release")):
            file.write_text(text)
            with pytest.raises(SetupError, match=f"{name} {said}"):
                machine.open(folder, "task")
        file.write_text(whole)
    machine.open(folder, "task").close()
