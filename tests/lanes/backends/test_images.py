"""`sandbox image build` and `image:`, on a real Debian base."""

import os
from contextlib import contextmanager

import pytest

from sandbox import Sandbox
from sandbox.cli.commands import run as cli
from sandbox.lanes.backends.images import progress
from tests.images import base_archive, docker
from tests.lanes.network.servers import OUTSIDE, Handler, Web, marker
from tests.support import git


@contextmanager
def own_tags():
    tags = [f"sandbox-test-{kind}:{marker()}" for kind in ("built", "base")]
    try:
        yield tags
    finally:
        docker("rmi", "--force", *tags)


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_an_image_is_built_and_every_kind_of_call_works_in_it(workspace, tmp_path, capsys):
    with own_tags() as (tag, base), Web(Handler, OUTSIDE, None) as web:
        docker("import", "--change", "ENV FROM_IMAGE=yes", base_archive(), base, check=True)
        assert cli(["image", "build", "--base", base, "--tag", tag, "--network", "host"]) == 0
        said = capsys.readouterr()
        assert "Installing: ripgrep\n" in said.err and "Step 2/" in said.err
        policy = tmp_path / "policy.yaml"
        advice = next(line for line in said.out.splitlines() if line.startswith("image:"))
        policy.write_text(f"{advice}\nallow: [{{host: {OUTSIDE}}}]")
        (workspace / ".env").write_text("KEY=hidden-value")
        git(workspace, "init", "-q")

        with Sandbox(workspace, policy, lambda request: True, "docker") as box:

            def bash(command, **arguments):
                return box.call("bash", {"command": command, **arguments})

            assert bash("echo $FROM_IMAGE; id -u; command -v rg").stdout == f"yes\n{os.getuid()}\n/usr/bin/rg\n"
            assert "Commands run in the image" in bash("tmux -V").output

            preview = bash("python3 -c \"open('made.txt', 'w').write('one')\"")
            assert (preview.lane, preview.applied, (workspace / "made.txt").read_text()) == ("preview", True, "one")
            assert "one" in box.call("read_file", {"path": "made.txt"}).output
            box.call("edit_file", {"path": "made.txt", "old_string": "one", "new_string": "two"})
            box.call("write_file", {"path": "sub/new.txt", "content": "two\n"})
            for tool, arguments in (("grep", {"pattern": "two"}), ("glob", {"pattern": "**/*.txt"})):
                found = box.call(tool, arguments).output
                assert "made.txt" in found and "sub/new.txt" in found
            box.call("write_file", {"path": "/tmp/a.py", "content": "def f(): pass\n"})
            assert box.call("read_file", {"path": "/tmp/a.py", "outline": True}).data["outline"][0]["name"] == "f"
            assert "Permission denied" in bash("python3 -c \"open('.' + 'env')\"").stderr

            commit = "git add -A && git -c user.name=t -c user.email=t@example.com commit -qm first && git ls-files"
            assert bash(commit).stdout == "made.txt\nsub/new.txt\n"
            assert bash(f"curl -s http://{OUTSIDE}:{web.port}/", network=True).stdout == "hello"
            assert "connect.py" in bash("ssh -G example.com | grep proxycommand", network=True).stdout
        web.shutdown()


def test_a_base_that_cannot_be_added_to_fails_the_build(capsys):
    with own_tags() as (tag, base):
        docker("import", "-", base, input=bytes(1024), check=True)
        assert cli(["image", "build", "--base", base, "--tag", tag]) == 125
        assert "The image was not built" in capsys.readouterr().err
        assert docker("inspect", tag).returncode != 0


def test_a_package_name_is_not_an_option_or_a_command(capsys):
    assert cli(["image", "build", "--package", "make,$(id)"]) == 125
    assert "'$(id)' is not the name of a Debian package" in capsys.readouterr().err


@pytest.mark.parametrize("bar", [{"progress": "[=>  ]"}, {}], ids=["old engine", "new engine"])
def test_a_pull_shows_its_steps_and_not_each_byte_count(bar):
    events = [
        {"status": "Downloading", "id": "ab", "progressDetail": {"current": 1, "total": 9}, **bar},
        {"status": "Pull complete", "id": "ab", "progressDetail": {}},
    ]
    assert list(progress(iter(events))) == ["ab: Pull complete"]
