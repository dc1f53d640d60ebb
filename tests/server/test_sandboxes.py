"""Creating, confining, expiring and removing sandboxes, and their files."""

import os
import subprocess
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from sandbox import RemoteError
from sandbox.errors import SetupError
from sandbox.remote.wire import NewSandbox
from sandbox.server.sandboxes import SPARES, HostedSandboxes, HostingSettings
from tests.server.serving import InThread, Served
from tests.support import Person, bash, git, on_host, sleep_marker, sleepers, until, write

MARKER = "marker-2718281828459045"


def refusal(action):
    with pytest.raises(RemoteError) as raised:
        action()
    return raised.value.status, str(raised.value)


def test_a_sandbox_starts_with_its_files_and_is_found_again(served, create):
    data = bytes(range(256)) * 1000
    box = create({"src/deep/a.bin": data, "run.sh": "#!/bin/sh\necho ran\n", "é": b""}, name="fix the parser")
    again = served.client().open(box.id)
    assert (again.download("src/deep/a.bin"), again.download("é"), again.info.name) == (data, b"", "fix the parser")
    assert bash(again, "./run.sh").stdout == "ran\n"


@pytest.mark.parametrize(
    "path",
    ["/etc/x", "../x", "a/../../x", "", ".", "a//b", "a/", "a\0", "x" * 256, "a/" * 100 + "b", "\ud800", "taken/x",
     ".git", ".git/config", "sub/.GIT/hooks/x", ".git/commondir", ".git/objects/info/alternates", ".git/refs/x/.git"],
)  # fmt: skip
def test_a_first_file_cannot_name_anything_but_a_new_file(served, create, path):
    status, text = refusal(lambda: create({"taken": b"", path: b"x"}))
    assert (status, served.client().sandboxes()) == (422, [])
    assert "cannot start with the file" in text or "files" in text


@pytest.mark.parametrize("policy", ["default", "evaluation"])
def test_a_checkout_can_be_sent_whole_unless_its_config_names_a_path_or_a_program(create, workspace, policy):
    on_host(workspace, "git init -q; echo one > a; git add a; git commit -qm first; git gc -q; echo two > a")
    files = {str(path.relative_to(workspace)): path.read_bytes() for path in workspace.rglob("*") if path.is_file()}
    box = create(files, policy=policy)
    assert bash(box, "git log --format=%s; git status --short").stdout == "first\n M a\n"
    assert not bash(box, "echo '[alias]' >> .git/config").applied
    for line in ("worktree = /var", "fsmonitor = true", "[include]", "[core] hooksPath = x", "name = x\\"):
        more = {".git/config": files[".git/config"] + line.encode()}
        assert refusal(lambda more=more: create(files | more))[0] == 422


def test_only_what_the_operator_offers_can_be_chosen(served, create, strict_policy):
    assert served.client().offer().policies[:4] == ("default", "evaluation", "accept-edits", "strict")
    for options in ({"policy": "ci"}, {"policy": str(strict_policy)}, {"policy": ""}, {"image": "example"}):
        assert refusal(lambda options=options: create(**options))[0] == 403
    assert refusal(lambda: create(workspace="/"))[0] == 422
    for folder in ("../" * 20 + "etc", "/", "/proc/self/cwd"):
        assert refusal(lambda folder=folder: create().call("bash", {"command": "ls"}, cwd=folder))[0] == 422


def test_a_policy_among_the_first_files_only_tightens(served, create):
    text = "defaults: {mutating: allow}\nallow: [{edit: '**'}]\ndeny: [{bash: date}]\nmounts: [/var]\n"
    box = create({".sandbox/policy.yaml": text})
    assert [bash(box, command).status for command in ("touch x", "date")] == ["pending", "denied"]
    assert refusal(lambda: create({".sandbox/policy.yaml": "deny: 5"}))[0] == 409
    assert len(served.client().sandboxes()) == 1


def test_files_in_and_out_obey_the_policy(served, create, tmp_path):
    box = create({".env": f"TOKEN={MARKER}\n", "copy": f"is {MARKER}\n", "notes/a": "asked"}, policy="strict")
    folder, outside = served.folder_of(box), write(tmp_path / "outside", MARKER)
    (folder / "to-hidden").symlink_to(".env")
    (folder / "to-outside").symlink_to(outside)
    (folder / "to-folder").symlink_to(tmp_path)
    for path in (".env", "./x/../.env", "to-hidden", "to-outside", "notes/a", str(outside), "missing", "."):
        status, text = refusal(lambda path=path: box.download(path))
        assert status in (403, 404) and MARKER not in text
    assert MARKER.encode() not in served.http("GET", f"/v1/sandboxes/{box.id}/file?path=copy").content

    def put(path):
        return served.http("PUT", f"/v1/sandboxes/{box.id}/file", params={"path": path}, content=b"\xff").json()

    assert {put(path)["status"] for path in ("a.lock", "to-outside", "to-folder/new", ".env")} <= {"denied", "error"}
    waiting = put("new.bin")
    assert (waiting["status"], (folder / "new.bin").exists()) == ("pending", False)
    served.client("approver").answer(waiting["id"], True)
    assert box.resume(waiting["id"]).applied
    assert (box.download("new.bin"), box.upload("b", b"").status) == (b"\xff", "pending")
    assert (outside.read_text(), (tmp_path / "new").exists()) == (MARKER, False)


@pytest.fixture
def outside_tmp(tmp_path_factory):
    """A lane has its own /tmp, which would hide a server's root there whatever the policy said."""
    folder = Path("/var/tmp", f"sandbox-test-{os.urandom(6).hex()}")
    folder.mkdir()
    yield folder
    subprocess.run(["rm", "-rf", folder], check=True)


@pytest.mark.slow
def test_no_rule_mount_or_answer_shows_one_sandbox_anothers_files(outside_tmp):
    loose = write(outside_tmp / "loose.yaml", "extends: evaluation\nprompts: true\nallow: [{read: //**}]\n")
    mounting = write(outside_tmp / "mounting.yaml", f"mounts: [{outside_tmp}]\n")
    write(outside_tmp / "elsewhere/notes", MARKER)
    with Served(outside_tmp, "--policy=default", f"--policy={loose}", f"--policy={mounting}") as served:
        theirs = served.client("other").create({"secret.txt": MARKER, ".venv/lib/x": MARKER, ".venv/bin/python": ""})
        files = {"own.txt": "own\n", ".venv/pyvenv.cfg": f"home = {theirs.workspace}/.venv/bin\n"}
        for policy in ("default", "loose", "mounting"):
            box = served.client("admin").create(files, policy=policy, approver=Person(lambda request: not request.host))
            assert bash(box, "cat own.txt").stdout == "own\n"
            secret, root = f"{theirs.workspace}/secret.txt", served.root
            results = [
                box.call("read_file", {"path": secret}),
                box.call("grep", {"pattern": "mark", "path": str(root)}),
            ]
            for direct in (False, True):
                commands = [f"cat {secret}", f"cat ../{theirs.id}/secret.txt", f"x={root}; grep -rs marker- $x"]
                commands += [f"ln -s {secret} link; cat link", f"x={secret}; echo changed > $x"]
                results += [bash(box, command, direct=direct) for command in commands]
            assert [result.output for result in results if MARKER in result.output] == []
            assert theirs.download("secret.txt") == MARKER.encode()
            assert bash(box, "echo new > made", direct=True).status == "ok"
        box = served.client().create()
        assert box.call("read_file", {"path": f"{outside_tmp}/elsewhere/notes"}).status == "denied"


def test_removing_ends_calls_and_leaves_only_the_audit_log(served, create):
    box, marker = create({"a": ""}), sleep_marker()
    waiting = bash(box, "touch x")
    call = InThread(lambda: bash(box, f"sleep {marker}", timeout=170))
    until(lambda: sleepers(marker))
    folder = served.folder_of(box)
    served.client().remove(box.id)
    assert (call.outcome().ending, sleepers(marker)) == ("cancelled", [])
    until(lambda: not folder.exists())
    assert refusal(lambda: bash(box, "true"))[0] == refusal(lambda: served.client().open(box.id))[0] == 404
    assert served.client("approver").pending() == []
    assert waiting.id in [call["id"] for call in served.client().audit(sandbox=box.id)]
    assert refusal(lambda: served.client("other").audit(sandbox=box.id))[0] == 404


def test_a_sandbox_expires_when_its_creator_said(served, create):
    kept = [create(), create(expires_after=3600, expires_after_idle=3600)]
    gone = [served.folder_of(create(**{limit: 0.2})) for limit in ("expires_after", "expires_after_idle")]
    until(lambda: not any(folder.exists() for folder in gone))
    assert [info.id for info in served.client().sandboxes()] == [box.id for box in kept]


def test_a_sandbox_with_a_running_job_is_not_idle(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: clock.now, time=time.time, now=0)
    monkeypatch.setattr("sandbox.server.hosted.time", clock)
    with closing(HostedSandboxes(HostingSettings(tmp_path / "root", {"default": "evaluation"}))) as sandboxes:
        busy, idle = (sandboxes.create("agent", NewSandbox(expires_after_idle=60)) for _ in range(2))
        with sandboxes.opened(busy.served) as box:
            assert bash(box, "sleep 170", background=True).job
        clock.now = 61
        assert (busy.has_expired(), idle.has_expired()) == (False, True)


def lanes_of(served):
    tasks = Path(f"/proc/{served.process.pid}/task")
    return [name for path in tasks.glob("*/children") for name in read(path).split()]


def read(path):
    try:
        return path.read_text()
    except OSError:  # The thread has ended.
        return ""


@pytest.mark.slow
def test_an_idle_sandbox_gives_up_its_lanes_and_keeps_its_state(tmp_path):
    with Served(tmp_path, "--idle=0.2", "--policy=default", "--policy=accept-edits") as served:
        box = served.client().create({"sub/a": ""}, policy="accept-edits")
        assert bash(box, "touch b; echo kept > /tmp/c").applied
        bash(box, "cd sub")
        until(lambda: "sandbox_sandboxes_awake 0.0" in served.http("GET", "/metrics", "approver").text)
        until(lambda: len(lanes_of(served)) == SPARES)
        assert bash(box, "cat /tmp/c; ls").output == "kept\na\n"


def test_a_root_is_refused_inside_a_repository_or_in_use(tmp_path, served):
    git(tmp_path, "init", "--quiet")
    with pytest.raises(SetupError, match="inside the git repository"):
        HostedSandboxes(HostingSettings(tmp_path / "data"))
    with pytest.raises(SetupError, match="Another server"):
        HostedSandboxes(HostingSettings(served.root))


def test_an_offered_image_becomes_the_policys(tmp_path):
    with closing(HostedSandboxes(HostingSettings(tmp_path / "root", images=("sandbox-test:none",)))) as sandboxes:
        with sandboxes.opened(sandboxes.create("agent", NewSandbox(image="sandbox-test:none")).served) as box:
            assert (box.policy.image, box.backend) == ("sandbox-test:none", "bubblewrap")
        with sandboxes.opened(sandboxes.create("agent", NewSandbox()).served) as box:
            assert (box.policy.image, box.backend) == (None, "bubblewrap")


@pytest.mark.slow
def test_docker_serves_too(tmp_path):
    with Served(tmp_path, "--backend=docker") as served:
        box = served.client("admin").create({"a": "one\n"}, approver=Person(True))
        assert (bash(box, "cat a; echo two > a").stdout, box.backend, box.download("a")) == (
            "one\n",
            "docker",
            b"two\n",
        )
