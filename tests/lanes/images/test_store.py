"""The image store, on a real engine and in real user namespaces."""

import io
import json
import os
import shutil
import stat
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox import __version__
from sandbox.errors import SetupError
from sandbox.lanes.backends.user_namespace import IDS
from sandbox.lanes.images import store, store_entries
from sandbox.lanes.images.store import open_image
from tests.images import archive_of, busybox, docker, imported_image, link
from tests.lanes.network.servers import marker
from tests.machine import USER, run_as_user_with_ids
from tests.support import write

FILES = {
    "etc/passwd": "agent:x:1000:1000::/home/agent:/bin/sh\n",
    "home/agent/": {"uid": 1000, "gid": 1001, "mode": 0o700, "mtime": 12345},
    "home/agent/closed": {"content": "kept", "uid": 1000, "mode": 0},
    "bin/su": {"content": "x", "mode": 0o4755, "mtime": 54321},
    "bin/same": {"type": tarfile.LNKTYPE, "linkname": "bin/su", "mode": 0o4755, "mtime": 54321},
    "work": link("/home/agent"),
    "dev/disk": {"type": tarfile.BLKTYPE, "devmajor": 240},
}
CHANGES = ("ENV A=b=c", "WORKDIR /work", "USER agent")


def inside(image, script):
    return image.namespace.run(["/bin/sh", "-c", f"cd {image.root} && {script}"], "look").decode()


def stored():
    return {entry.name for entry in store_entries.store_dir().iterdir()}


@pytest.mark.parametrize("many_ids", [True, False])
def test_an_image_keeps_its_owners_modes_links_and_settings(many_ids):
    with open_image(imported_image(FILES, CHANGES), many_ids) as image:
        assert (image.env["A"], image.workdir, image.user, image.home) == ("b=c", "/work", "agent", "/home/agent")
        assert image.resolve("/work/../../..") == image.root
        assert image.resolve("/work") == image.root / "home/agent"
        owner = "1000:1001" if image.namespace.size > 1 else "0:0"
        said = inside(image, "stat -c '%u:%g %a %Y' home/agent bin/su; stat -c %h bin/same; cat home/agent/closed")
        assert said.splitlines() == [f"{owner} 700 12345", "0:0 4755 54321", "2", "kept"]
        assert not os.path.lexists(image.root / "dev/disk")
        assert stat.S_IMODE((image.root / "tmp").stat().st_mode) == 0o1777


@pytest.mark.skipif(os.getuid() != 0, reason="only root has ids to spare without asking")
def test_the_images_root_is_not_the_hosts():
    with open_image(imported_image(FILES, CHANGES)) as image:
        assert image.namespace.size == IDS and image.root.stat().st_uid == image.namespace.root[0] > IDS


@pytest.mark.skipif(os.getuid() != 0, reason="it takes root to give a user ids")
@pytest.mark.parametrize(("ranges", "expected"), [("200000:65536", [IDS, 200999]), ("200000:10", [1, USER])])
@pytest.mark.slow
def test_an_ordinary_user_gets_the_ids_of_subuid_or_else_one(tmp_path, ranges, expected):
    code = (
        "import json, sys; from sandbox.lanes.images import store_entries, store;"
        "image = store.open_image(sys.argv[1]);"
        "print(json.dumps([image.namespace.size, image.resolve('/work').stat().st_uid]));"
        "image.close(); store_entries.make_room(1 << 60); assert not image.root.exists()"
    )
    said = run_as_user_with_ids(tmp_path, ranges, sys.executable, "-c", code, imported_image(FILES, CHANGES))
    assert (said.stderr, json.loads(said.stdout or "null")) == ("", expected)


def test_an_image_is_unpacked_once_for_all_who_ask_at_once(monkeypatch):
    exported, export = [], store._export
    monkeypatch.setattr(store, "_export", lambda image, folder: exported.append(image) or export(image, folder))
    with ThreadPoolExecutor(8) as pool:
        images = list(pool.map(open_image, [busybox()] * 8))
    assert exported == [images[0].id] and {image.root for image in images} == {images[0].root}
    monkeypatch.setenv("DOCKER_HOST", "unix:///nonexistent")
    with open_image(images[0].id) as again:
        assert (again.root / "app/hello.txt").read_text() == "hello\n"
    for image in images:
        image.close()


@pytest.mark.slow
def test_only_images_that_are_unused_and_old_or_in_the_way_are_removed():
    held, old, recent, new = (imported_image({"name": name}) for name in ("held", "old", "recent", "new"))
    with open_image(held) as first, first.hold() as second:
        first.close()
        for name in (old, recent):
            open_image(name).close()
        (gone := open_image(old)).close()
        for image in (second, gone):
            os.utime(image.root.parent, (0, time.time() - (store_entries.KEPT_DAYS + 1) * 86400))
        (unfinished := store_entries.entry_for("left by a crash") / "root").mkdir(parents=True)

        open_image(new).close()
        assert len(stored()) == 3 and not gone.root.exists() and not unfinished.exists()
        store_entries.make_room(1 << 60)
        assert stored() == {second.root.parent.name} and (second.root / "name").read_text() == "held"


def hostile_archives(outside):
    hard = {"type": tarfile.LNKTYPE}
    return {
        "climbing": archive_of({"a/../../../../../../../../../.." + f"{outside}/made": "x"}),
        "through a link": archive_of({"a": link(str(outside)), "a/made": "x"}),
        "a folder over a link": archive_of({"a": link(str(outside)), "a/": {"mode": 0o777}}),
        "a file over a link": archive_of({"a": link(f"{outside}/marker"), "./a": "changed"}),
        "a hard link through a link": archive_of({"a": link(str(outside)), "b": hard | {"linkname": "a/marker"}}),
        "a hard link to the host": archive_of({"b": hard | {"linkname": f"{outside}/marker"}}),
        "cut in a file": archive_of({"a": "x" * 5000})[:2048],
        "cut between files": archive_of({"a": "x", "b": "y"})[:1024],
        "damaged": archive_of({"a": "x"})[:1024] + b"\1" * 2048,
        "a huge header": archive_of({"a" * (2 << 20): "x"}),
    }


def test_a_hostile_or_broken_archive_is_refused_and_leaves_nothing(tmp_path, monkeypatch):
    untouched = write(tmp_path / "outside/marker", "marker")
    before = untouched.stat(), untouched.parent.stat()
    for archive in hostile_archives(untouched.parent).values():
        monkeypatch.setattr(store, "_export", lambda *_, archive=archive: (piece for piece in [archive]))
        with pytest.raises(SetupError, match="Cannot unpack the image"):
            open_image(busybox())
        assert stored() == set()
    assert (untouched.stat(), untouched.parent.stat()) == before and os.listdir(untouched.parent) == ["marker"]


def test_what_a_container_has_is_never_added_through_an_images_link(tmp_path, monkeypatch):
    archive = archive_of({name: link(str(tmp_path)) for name in ("etc", "proc", "sandbox", "tmp")})
    monkeypatch.setattr(store, "_export", lambda *_: (piece for piece in [archive]))
    with open_image(busybox()) as image:
        assert [(image.root / name).is_symlink() for name in ("etc", "proc", "sandbox")] == [True, False, False]
    assert os.listdir(tmp_path) == []


def test_an_image_that_would_fill_the_disk_is_refused(monkeypatch):
    monkeypatch.setattr(store_entries, "_SPARE_BYTES", shutil.disk_usage(store_entries.store_dir()).total)
    with pytest.raises(SetupError, match="it would fill the disk"):
        open_image(busybox())


def test_links_in_a_loop_lead_nowhere():
    with open_image(imported_image({"a": link("/b"), "b": link("/a")})) as image, pytest.raises(SetupError):
        image.resolve("/a/x")


@pytest.mark.slow
def test_a_packed_image_has_every_file_for_the_pods_user_and_needs_no_engine(command_line, tmp_path, monkeypatch):
    task, prefix = imported_image(FILES, CHANGES), f"localhost/{marker()}/"
    assert "is not the workers' image" in command_line("image", "pack", task, "--base", busybox()).err
    base = imported_image({"worker": "x"}, ("USER 1000:1000", 'ENTRYPOINT ["/worker"]'))
    tag = command_line("image", "pack", task, "--base", base, "--prefix", prefix).out.strip()
    assert tag == f"{prefix}{task}-sandbox-{__version__}"
    try:
        container = docker("create", "--pull=never", tag, check=True, text=True).stdout.strip()
        archive = docker("export", container, check=True).stdout
    finally:
        docker("rm", container)
        docker("rmi", tag)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        packed = [entry for entry in files if entry.name.startswith("opt/sandbox-image/root")]
        assert {(entry.uid, entry.gid) for entry in packed} == {(1000, 1000)}
    subprocess.run(["tar", "-x", "--no-same-owner", "-C", tmp_path, "opt"], input=archive, check=True)

    monkeypatch.setattr(store, "PACKED", tmp_path / "opt/sandbox-image")
    monkeypatch.setenv("DOCKER_HOST", "unix:///nonexistent")
    assert store.packed_image_name() == task
    with open_image(task) as image:
        assert (image.env["A"], image.workdir, image.namespace.size) == ("b=c", "/work", 1)
        assert inside(image, "readlink work; stat -c %h bin/same; cat home/agent/closed") == "/home/agent\n2\nkept"
    with pytest.raises(SetupError, match=f"This pod has the image {task}"):
        open_image("another")
