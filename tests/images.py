"""Small real images, made with no registry. Each is named for its content, so it is built once and then kept."""

import hashlib
import io
import os
import shutil
import subprocess
import tarfile
import tempfile
from functools import cache
from pathlib import Path

import platformdirs
import pytest

from sandbox import places
from sandbox.fs.files import locked

INCLUDED = "ca-certificates,curl,git,openssh-client,procps,python3"
"""All but ripgrep, which is left for a test to install."""
CACHE = platformdirs.user_cache_path("sandbox-tests", ensure_exists=True)


def docker(*words, **options):
    return subprocess.run(["docker", *words], capture_output=True, **options)


def base_archive():
    """Debian 12 as a tar. Making that takes a minute, so it is kept."""
    archive = CACHE / f"bookworm-{INCLUDED}.tar"
    with locked(CACHE / "lock", create=True):
        if not archive.exists():
            options = ["--quiet", "--variant=minbase", f"--include={INCLUDED}"]
            subprocess.run(["mmdebstrap", *options, "bookworm", CACHE / "unfinished.tar"], check=True)
            (CACHE / "unfinished.tar").rename(archive)
    return archive


def archive_of(files):
    """A tar. A value is the content, or a dictionary of `TarInfo`'s attributes with any `content`.

    A name that ends in a slash is a folder, and content that starts with `#!` is executable.
    """
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, given in files.items():
            attributes = dict(given) if isinstance(given, dict) else {"content": given}
            content = os.fsencode(attributes.pop("content", None) or b"")
            entry = tarfile.TarInfo(name.lstrip("/"))
            entry.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            entry.size, entry.mode = len(content), 0o755 if entry.isdir() or content.startswith(b"#!") else 0o644
            for attribute, value in attributes.items():
                setattr(entry, attribute, value)
            archive.addfile(entry, io.BytesIO(content))
    return data.getvalue()


def link(text):
    return {"type": tarfile.SYMTYPE, "linkname": text}


def _built(kind, content, build):
    tag = f"sandbox-test-{kind}:{hashlib.sha256(repr(content).encode()).hexdigest()[:12]}"
    with locked(CACHE / f"{kind}.lock", create=True):
        if docker("image", "inspect", tag).returncode:
            build(tag)
    return tag


def _options(changes):
    return [word for change in changes for word in ("--change", change)]


def imported_image(files, changes=(), kind="files"):
    """An image of nothing but `files`, as `archive_of` takes them. `changes` are Dockerfile lines, such as ENV."""
    archive = archive_of(files)
    return _built(
        kind, (archive, changes), lambda tag: docker("import", *_options(changes), "-", tag, input=archive, check=True)
    )


def derived_image(base, files=None, changes=()):
    """`base` with more files. Each is unpacked anew, so `busybox()` is a far quicker base than `debian()`."""
    archive = archive_of(files or {})

    def build(tag):
        container = docker("create", "--pull=never", base, "/bin/sh", check=True, text=True).stdout.strip()
        try:
            docker("cp", "-", f"{container}:/", input=archive, check=True)
            docker("commit", *_options(changes), container, tag, check=True)
        finally:
            docker("rm", container)

    return _built("derived", (base, archive, changes), build)


@cache
def debian():
    """Debian with apt, bash, git and Python, which works in an empty /app."""
    changes = ("ENV FROM_IMAGE=yes", "WORKDIR /app", 'CMD ["/bin/bash"]')

    def build(tag):
        with tempfile.TemporaryDirectory() as folder:
            archive = shutil.copy(base_archive(), folder)
            Path(folder, "app").mkdir(mode=0o755)
            subprocess.run(["tar", "-rf", archive, "--owner=0", "--group=0", "-C", folder, "./app"], check=True)
            docker("import", *_options(changes), archive, tag, check=True)

    return _built("debian", (INCLUDED, changes), build)


@cache
def busybox_files():
    """A static busybox: `sh` and its other programs, with no libc, bash or Python. It has a user, and a work folder."""
    program = shutil.which("busybox")
    assert program, "scripts/system-packages installs busybox-static"
    names = subprocess.check_output([program, "--list"], text=True).split()
    return {
        "bin/busybox": {"content": Path(program).read_bytes(), "mode": 0o755},
        **{f"bin/{name}": link("busybox") for name in names if name != "busybox"},
        "usr/bin/env": link("/bin/busybox"),
        "etc/passwd": "root:x:0:0::/root:/bin/sh\nagent:x:1000:1000::/home/agent:/bin/sh\n",
        "etc/group": "root:x:0:\nagent:x:1000:\n",
        "etc/shadow": {"content": "root:*:::::::\n", "mode": 0o600},
        "root/": {"mode": 0o700},
        "home/agent/": {"uid": 1000, "gid": 1000},
        "tmp/": {"mode": 0o1777},
        "app/hello.txt": "hello\n",
    }


@cache
def busybox():
    return imported_image(busybox_files(), ("ENV FROM_IMAGE=yes", "WORKDIR /app", 'CMD ["/bin/sh"]'), "busybox")


@pytest.fixture
def shared_image_store(private_state):
    """Each test has its own state, but an image is unpacked once for all of them."""
    (CACHE / "images").mkdir(mode=0o700, exist_ok=True)
    (places.state_dir() / "images").symlink_to(CACHE / "images")


@pytest.fixture
def debian_image(shared_image_store):
    return debian()


@pytest.fixture
def busybox_image(shared_image_store):
    return busybox()
