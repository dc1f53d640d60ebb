"""`image:` in a policy, on each backend, with images that have nothing but a shell."""

import os
import shutil

import pytest

from tests.images import busybox, busybox_files, derived_image, imported_image, link
from tests.lanes.network.servers import OUTSIDE, Handler, Web, marker
from tests.support import bash, until

pytestmark = pytest.mark.usefixtures("shared_image_store")


@pytest.fixture(params=["bubblewrap", pytest.param("docker", marks=pytest.mark.slow)])
def backend(request):
    return request.param


@pytest.fixture
def box_on(open_box, backend):
    return lambda image, rules="": open_box(lambda request: not request.host, f"image: {image}\n{rules}", backend)


def variables(box):
    return dict(line.split("=", 1) for line in bash(box, "env").stdout.splitlines())


def test_every_kind_of_call_works_with_no_python_bash_or_libc(box_on, workspace):
    (workspace / ".env").write_text("KEY=hidden-value")
    with Web(Handler, OUTSIDE, None) as web:
        box = box_on(busybox(), f"allow: [{{host: {OUTSIDE}}}]")
        assert bash(box, "words=(é b); echo ${#words[0]} {1..2}; cat /app/hello.txt").stdout == "1 1 2\nhello\n"
        assert "Read-only file system" in bash(box, "sh -c 'echo > /app/hello.txt'").stderr
        assert "Permission denied" in bash(box, "sh -c 'cat .e*v'").stderr

        preview = bash(box, "sh -c 'echo Été > made.txt'")
        assert (preview.lane, preview.applied, (workspace / "made.txt").read_text()) == ("preview", True, "Été\n")
        box.call("write_file", {"path": "sub/new.txt", "content": "one\n"})
        box.call("edit_file", {"path": "sub/new.txt", "old_string": "one", "new_string": "été"})
        assert "été" in box.call("read_file", {"path": "sub/new.txt"}).output
        for tool, arguments in (
            ("grep", {"pattern": "ÉTÉ", "case_insensitive": True}),
            ("glob", {"pattern": "**/*.txt"}),
        ):
            found = box.call(tool, arguments).output
            assert "made.txt" in found and "sub/new.txt" in found

        assert bash(box, f"wget -qO- http://{OUTSIDE}:{web.port}/", network=True).stdout == "hello"
        as_ssh_would = "$(sed -n 's/^ProxyCommand \\(.*\\) %h %p/\\1/p' /dev/shm/.sandbox/ssh_config)"
        tunnelled = bash(
            box, f"printf 'GET / HTTP/1.0\\r\\n\\r\\n' | {as_ssh_would} {OUTSIDE} {web.port}", network=True
        )
        assert tunnelled.stdout.endswith("hello") and tunnelled.stderr == ""
        said = [bash(box, "test -t 0 && echo on a $((1 + 1))nd terminal", background=True, tty=True).output]
        until(
            lambda: said.append(box.call("job_output", {"job": 1}).output) or "2nd terminal" in "".join(said), said.copy
        )
        web.shutdown()


def test_commands_get_the_images_variables_and_programs_and_none_of_ours(box_on):
    files = {"opt/bin/python3": "#!/bin/sh\necho too old\n", "opt/bin/ls": "#!/bin/sh\necho its own\n"}
    given = {"PATH": "/opt/bin:/bin", "LANG": "de_DE.UTF-8", "LC_ALL": "en_US.UTF-8", "PYTHONHOME": "/nowhere"}
    given |= {"LD_LIBRARY_PATH": "/opt/lib", "TWO": "a b"}
    files["opt/lib/libc.so.6"] = "not a library"
    box = box_on(derived_image(busybox(), files, tuple(f'ENV {name}="{value}"' for name, value in given.items())))

    found = variables(box)
    assert {name: found.get(name) for name in given} == given
    assert (found["FROM_IMAGE"], found["SHELL"]) == ("yes", "/bin/sh")
    assert not [name for name, value in found.items() if "/sandbox/tools" in value or "LOCPATH" in name]
    result = bash(box, "python3; ls; command -v bash rg python grep find")
    assert (result.stdout, result.stderr) == ("too old\nits own\n/bin/grep\n/bin/find\n", "")


def test_a_bash_that_is_only_a_link_to_sh_runs_no_command(box_on):
    box = box_on(derived_image(busybox(), {"bin/bash": link("sh")}))
    assert bash(box, "echo {1..3}").stdout == "1 2 3\n"


def test_the_policys_variables_win_over_the_images(box_on):
    found = variables(box_on(busybox(), "env: {FROM_IMAGE: policy, PATH: /first}"))
    assert (found["FROM_IMAGE"], found["LANG"]) == ("policy", "C.UTF-8")
    assert found["PATH"].startswith("/first:") and found["PATH"].endswith(":/bin")


def test_searching_needs_no_ripgrep_here_or_in_the_image(open_box, workspace, monkeypatch):
    from sandbox.lanes.images import tools

    monkeypatch.setattr(tools, "_SYSTEM_PROGRAMS", ("bash", "grep", "find"))
    monkeypatch.setattr(tools, "_identity", tools._identity.__wrapped__)
    (workspace / "a.txt").write_text("Été\n")
    box = open_box(rules=f"image: {busybox()}")
    assert bash(box, "ls /sandbox/tools/bin").stdout.split() == ["bash", "find", "grep", "python"]
    assert "a.txt" in box.call("grep", {"pattern": r"^é\wÉ$", "case_insensitive": True}).output


@pytest.mark.slow
def test_an_images_own_bash_runs_the_commands(box_on, debian_image):
    assert bash(box_on(debian_image), "readlink /proc/$$/exe; echo $SHELL").stdout == "/usr/bin/bash\n/bin/bash\n"


def test_an_images_link_never_leads_a_mount_point_to_the_host(open_box, tmp_path):
    lured = tmp_path / "lured"
    lured.mkdir()
    links = {"var": link(f"/oldroot{lured}"), "sandbox": link(str(lured)), "etc/ssh": link(f"../../oldroot{lured}")}
    box = open_box(rules=f"image: {imported_image(busybox_files() | links)}")
    try:
        assert bash(box, "ls /var /etc/ssh").stdout.split() == ["/etc/ssh:", "ssh_config", "/var:", "tmp"]
        assert os.listdir(lured) == []
    finally:
        shutil.rmtree(lured)


def test_a_missing_image_says_what_to_do(box_on):
    result = bash(box_on(f"sandbox-test-missing:{marker()}"), "ls")
    assert result.fault and "no image called" in result.output and "sandbox image build" in result.output


def test_an_image_with_no_shell_says_so(box_on):
    result = bash(box_on(imported_image({"a": "b"})), "ls")
    assert result.fault and "has no /bin/sh" in result.output
